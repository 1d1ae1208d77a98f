// The arithmetic behind each `Combiner`.
#include "dialects/kernel/Combine.h"

namespace onnxc::kernel {

Value combineValues(ImplicitLocOpBuilder& builder, Combiner combiner, Value a, Value b) {
  if (combiner == Combiner::Replace) return b;
  Type type = getElementTypeOrSelf(a);
  if (type.isInteger(1) || type.isInteger(8)) {  // A boolean, in a register or in memory.
    if (combiner == Combiner::Add || combiner == Combiner::Max)
      return builder.create<arith::OrIOp>(a, b);
    return builder.create<arith::AndIOp>(a, b);
  }
  if (type.isInteger()) {
    if (combiner == Combiner::Add) return builder.create<arith::AddIOp>(a, b);
    if (combiner == Combiner::Mul) return builder.create<arith::MulIOp>(a, b);
    if (combiner == Combiner::Max) return builder.create<arith::MaxSIOp>(a, b);
    return builder.create<arith::MinSIOp>(a, b);
  }
  if (combiner == Combiner::Add) return builder.create<arith::AddFOp>(a, b);
  if (combiner == Combiner::Mul) return builder.create<arith::MulFOp>(a, b);

  // arith.maximumf also orders the two zeros, which takes x86 twice as many instructions.
  using Predicate = arith::CmpFPredicate;
  Predicate isBetter = combiner == Combiner::Max ? Predicate::OGT : Predicate::OLT;
  Value best = builder.create<arith::SelectOp>(builder.create<arith::CmpFOp>(isBetter, b, a), b, a);
  Value isNaN = builder.create<arith::CmpFOp>(Predicate::UNO, b, b);
  return builder.create<arith::SelectOp>(isNaN, b, best);
}

TypedAttr getIdentity(Combiner combiner, Type type) {
  if (isa<FloatType>(type)) {
    constexpr double infinity = std::numeric_limits<double>::infinity();
    switch (combiner) {
      case Combiner::Mul: return FloatAttr::get(type, 1);
      case Combiner::Max: return FloatAttr::get(type, -infinity);
      case Combiner::Min: return FloatAttr::get(type, infinity);
      default: return FloatAttr::get(type, 0);
    }
  }
  unsigned width = type.getIntOrFloatBitWidth();
  if (width > 1 && combiner == Combiner::Max)
    return IntegerAttr::get(type, APInt::getSignedMinValue(width));
  if (width > 1 && combiner == Combiner::Min)
    return IntegerAttr::get(type, APInt::getSignedMaxValue(width));
  return IntegerAttr::get(type,
                          APInt(width, combiner == Combiner::Mul || combiner == Combiner::Min));
}

}  // namespace onnxc::kernel
