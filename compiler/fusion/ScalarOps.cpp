// Each kind of `layer.map` on scalars. No input may trap or give poison, since padding elements and
// lanes hold arbitrary bits.
#include "compiler/fusion/ScalarOps.h"

#include "dialects/kernel/Combine.h"
#include "dialects/layer/Evaluator.h"

namespace onnxc {
namespace {

using FloatPredicate = arith::CmpFPredicate;
using IntegerPredicate = arith::CmpIPredicate;

class ScalarBuilder {
 public:
  ScalarBuilder(ImplicitLocOpBuilder& builder, Type type)
      : builder(builder), type(type), isFloat(isa<FloatType>(type)) {}

  template <typename Op, typename... Arguments>
  Value create(Arguments... arguments) {
    return builder.create<Op>(arguments...);
  }

  Value createConstant(double value) {
    return create<arith::ConstantOp>(
        isFloat ? TypedAttr(builder.getFloatAttr(type, value))
                : TypedAttr(builder.getIntegerAttr(type, static_cast<int64_t>(value))));
  }

  Value createSelect(Value condition, Value a, Value b) {
    return create<arith::SelectOp>(condition, a, b);
  }

  Value createComparison(FloatPredicate onFloats, IntegerPredicate onIntegers, Value a, Value b) {
    if (isFloat) return create<arith::CmpFOp>(onFloats, a, b);
    if (!type.isInteger(1)) return create<arith::CmpIOp>(onIntegers, a, b);
    Type byte = builder.getI8Type();  // As a signed bit, true would be less than false.
    return create<arith::CmpIOp>(onIntegers, create<arith::ExtUIOp>(byte, a),
                                 create<arith::ExtUIOp>(byte, b));
  }
  Value createEqual(Value a, Value b) {
    return createComparison(FloatPredicate::OEQ, IntegerPredicate::eq, a, b);
  }
  Value createNotEqual(Value a, Value b) {
    return createComparison(FloatPredicate::UNE, IntegerPredicate::ne, a, b);
  }
  Value createLess(Value a, Value b) {
    return createComparison(FloatPredicate::OLT, IntegerPredicate::slt, a, b);
  }

  Value createNegation(Value x) {
    return isFloat ? create<arith::NegFOp>(x) : create<arith::SubIOp>(createConstant(0), x);
  }

  Value createCast(Value x, Type to) {
    if (to == type) return x;
    if (to.isInteger(1)) return createNotEqual(x, createConstant(0));
    if (type.isInteger(1)) {
      ScalarBuilder result(builder, to);
      return createSelect(x, result.createConstant(1), result.createConstant(0));
    }
    if (!isFloat) return create<arith::SIToFPOp>(to, x);
    constexpr double maxInteger = 0x1p63 - 0x1p39;  // The largest float that an i64 holds.
    Value bounded =
        createSelect(createLess(createConstant(maxInteger), x), createConstant(maxInteger), x);
    bounded =
        createSelect(createLess(x, createConstant(-0x1p63)), createConstant(-0x1p63), bounded);
    return create<arith::FPToSIOp>(to, createSelect(createEqual(x, x), bounded, createConstant(0)));
  }

  /// Dividing by 0 traps, and so may dividing by -1.
  Value divideIntegers(Value a, Value b, bool remainder) {
    Value byZero = createEqual(b, createConstant(0));
    Value byMinusOne = createEqual(b, createConstant(-1));
    Value divisor = createSelect(create<arith::OrIOp>(byZero, byMinusOne), createConstant(1), b);
    if (remainder) return create<arith::RemSIOp>(a, divisor);
    return createSelect(
        byZero, createConstant(0),
        createSelect(byMinusOne, createNegation(a), create<arith::DivSIOp>(a, divisor)));
  }

  template <typename Op>
  Value createShift(Value a, Value bits) {
    return createSelect(create<arith::CmpIOp>(IntegerPredicate::ult, bits, createConstant(64)),
                        create<Op>(a, bits), createConstant(0));
  }

  Value createHash(Value x) {
    for (auto [shift, multiplier] : layer::hashRounds) {
      x = create<arith::XOrIOp>(x, create<arith::ShRUIOp>(x, createConstant(shift)));
      if (multiplier == 1) continue;
      x = create<arith::MulIOp>(
          x,
          create<arith::ConstantOp>(builder.getI64IntegerAttr(static_cast<int64_t>(multiplier))));
    }
    return x;
  }

  ImplicitLocOpBuilder& builder;
  Type type;
  bool isFloat;
};

}  // namespace

Value applyMap(ImplicitLocOpBuilder& builder, layer::Map kind, ValueRange inputs, Type result) {
  Value a = inputs.front();
  Value b = inputs.back();
  ScalarBuilder s(builder, b.getType());
  using enum layer::Map;
  switch (kind) {
    case Neg: return s.createNegation(a);
    case Abs:
      return s.isFloat ? s.create<math::AbsFOp>(a)
                       : s.create<arith::MaxSIOp>(a, s.createNegation(a));
    case Sqrt: return s.create<math::SqrtOp>(a);
    case Exp: return s.create<math::ExpOp>(a);
    case Expm1: return s.create<math::ExpM1Op>(a);
    case Log: return s.create<math::LogOp>(a);
    case Log1p: return s.create<math::Log1pOp>(a);
    case Tanh: return s.create<math::TanhOp>(a);
    case Sigmoid:
      return s.create<arith::DivFOp>(
          s.createConstant(1),
          s.create<arith::AddFOp>(s.createConstant(1), s.create<math::ExpOp>(s.createNegation(a))));
    case Erf: return s.create<math::ErfOp>(a);
    case Sin: return s.create<math::SinOp>(a);
    case Cos: return s.create<math::CosOp>(a);
    case Floor: return s.isFloat ? s.create<math::FloorOp>(a) : a;
    case Round: return s.isFloat ? s.create<math::RoundEvenOp>(a) : a;
    case Relu: return s.createSelect(s.createLess(a, s.createConstant(0)), s.createConstant(0), a);
    case Hash: return s.createHash(a);
    case Cast: return s.createCast(a, result);
    case Add: return kernel::combineValues(builder, kernel::Combiner::Add, a, b);
    case Sub: return s.isFloat ? s.create<arith::SubFOp>(a, b) : s.create<arith::SubIOp>(a, b);
    case Mul: return kernel::combineValues(builder, kernel::Combiner::Mul, a, b);
    case Div: return s.isFloat ? s.create<arith::DivFOp>(a, b) : s.divideIntegers(a, b, false);
    case Rem: return s.isFloat ? s.create<arith::RemFOp>(a, b) : s.divideIntegers(a, b, true);
    case Max: return kernel::combineValues(builder, kernel::Combiner::Max, a, b);
    case Min: return kernel::combineValues(builder, kernel::Combiner::Min, a, b);
    case And: return s.create<arith::AndIOp>(a, b);
    case Or: return s.create<arith::OrIOp>(a, b);
    case Xor: return s.create<arith::XOrIOp>(a, b);
    case ShiftLeft: return s.createShift<arith::ShLIOp>(a, b);
    case ShiftRight: return s.createShift<arith::ShRUIOp>(a, b);
    case Equal: return s.createEqual(a, b);
    case NotEqual: return s.createNotEqual(a, b);
    case Less: return s.createLess(a, b);
    case LessEqual: return s.createComparison(FloatPredicate::OLE, IntegerPredicate::sle, a, b);
    case Select: return s.createSelect(a, inputs[1], b);
  }
  llvm_unreachable("every kind is handled");
}

}  // namespace onnxc
