// Each op becomes an operator or a call into runtime/portable/Vec.h. A value with one use is
// inlined into its user's expression.
#include "codegen/cpp/KernelTranslator.h"

#include <fmt/ranges.h>

#include "mlir/Dialect/EmitC/IR/EmitC.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/Verifier.h"
#include "mlir/Target/Cpp/CppEmitter.h"

namespace onnxc::cpp {
namespace {

constexpr int maxOpsPerStatement = 8;

constexpr std::array<std::pair<const char*, const char*>, 6> aliases{{{"float", "FloatVector"},
                                                                      {"double", "DoubleVector"},
                                                                      {"bool", "Mask"},
                                                                      {"int8_t", "ByteVector"},
                                                                      {"int32_t", "IntVector"},
                                                                      {"int64_t", "LongVector"}}};

/// The ops that are a function of Vec.h, whatever their types.
const char* getRuntimeFunction(Operation* op) {
  return llvm::StringSwitch<const char*>(op->getName().getStringRef())
      .Case("arith.addi", "addWrapping")
      .Case("arith.subi", "subtractWrapping")
      .Case("arith.muli", "multiplyWrapping")
      .Case("arith.shli", "shiftLeft")
      .Case("arith.shrui", "shiftRight")
      .Case("arith.andi", "bitwiseAnd")
      .Case("arith.ori", "bitwiseOr")
      .Case("arith.xori", "bitwiseXor")
      .Cases("arith.minsi", "arith.minui", "minimum")
      .Case("arith.maxsi", "maximum")
      .Case("arith.remf", "remainder")
      .Case("arith.select", "select")
      .Case("vector.reduction", "isAnyTrue")
      .Case("math.absf", "abs")
      .Case("math.floor", "floor")
      .Case("math.roundeven", "roundEven")
      .Case("math.sqrt", "sqrt")
      .Cases("math.fma", "llvm.intr.fmuladd", "fma")
      .Default(nullptr);
}

std::string formatNumber(Attribute number) {
  if (auto integer = dyn_cast<IntegerAttr>(number)) {
    int64_t value = integer.getValue().getSExtValue();
    if (integer.getType().isInteger(1)) return value ? "true" : "false";
    return value == INT64_MIN ? "INT64_MIN" : std::to_string(value);
  }
  APFloat value = cast<FloatAttr>(number).getValue();
  if (cast<FloatAttr>(number).getType().isF64())
    return fmt::format("{:#}", value.convertToDouble());
  if (value.isNormal() || value.isZero()) return fmt::format("{:#}f", value.convertToFloat());
  return fmt::format("bitcast<float>({:#010x}u)", value.bitcastToAPInt().getZExtValue());
}

class KernelTranslator {
 public:
  KernelTranslator(func::FuncOp function, const DenseMap<Value, std::string>& names, int64_t lanes)
      : builder(function.getLoc(), function.getContext()), texts(names), lanes(lanes) {
    function.walk<WalkOrder::PreOrder>([&](Operation* op) {
      auto loop = dyn_cast<scf::ForOp>(op);
      if (loop) dataValues.insert_range(loop.getRegionIterArgs());
      auto isData = [&](Value value) {
        return dataValues.contains(value) || isa<VectorType, FloatType>(value.getType());
      };
      if (!names.contains(op->getNumResults() ? op->getResult(0) : Value()) &&
          (loop || isa<LLVM::LoadOp>(op) || any_of(op->getOperands(), isData)))
        dataValues.insert_range(op->getResults());
    });
    SmallVector<Type> results =
        map_to_vector(function.getResultTypes(), [&](Type type) { return convertType(type); });
    translated = builder.create<emitc::FuncOp>("f", builder.getFunctionType({}, results));
    builder.setInsertionPointToEnd(translated->addEntryBlock());
    SmallVector<Value> returned = emitStatements(function.front());
    builder.create<emitc::ReturnOp>(returned.empty() ? Value() : returned[0]);
  }

  OwningOpRef<emitc::FuncOp> translated;

 private:
  /// EmitC requires builtin types for loops and branches, and accepts opaque types elsewhere.
  Type convertType(Type type) const {
    if (type.isIntOrFloat()) return type;
    return emitc::OpaqueType::get(type.getContext(), getCppTypeName(type, lanes));
  }

  //===- Statements --------------------------------------------------------------------------===//

  /// Returns what the block yields.
  SmallVector<Value> emitStatements(Block& block) {
    selectInlinedOps(block);
    for (Operation& op : block.without_terminator())
      TypeSwitch<Operation*>(&op)
          .Case<scf::ForOp, scf::IfOp>([&](auto typed) { emitStatement(typed); })
          .Case([&](LLVM::StoreOp store) {
            emitCall("store", {},
                     {getOperandValue(store.getAddr()), getTypedOperand(store.getValue())});
          })
          .Case([&](LLVM::Prefetch prefetch) {
            emitCall("prefetch", {}, getOperandValue(prefetch.getAddr()));
          })
          .Default([&](Operation*) {
            Value result = op.getResult(0);
            if (!inlined.contains(&op) && !isText(result) && !result.use_empty())
              values[result] = emitExpression(&op, /*isNamed=*/true);
          });
    return map_to_vector(block.getTerminator()->getOperands(),
                         [&](Value value) { return getOperandValue(value); });
  }

  /// A load moves to its user only if nothing is stored between the two.
  void selectInlinedOps(Block& block) {
    DenseMap<Operation*, Operation*> statementOf;
    DenseMap<Operation*, int> sizes;
    DenseMap<Operation*, int> storesAfter;
    int storeCount = 0;
    for (Operation& op : llvm::reverse(block)) {
      storeCount += isa<LLVM::StoreOp, scf::ForOp, scf::IfOp>(op);
      storesAfter[&op] = storeCount;
      statementOf[&op] = &op;
      if (op.getNumRegions() > 0 || !op.hasOneUse() || isText(op.getResult(0))) continue;
      // An inlined accumulation would make GCC keep the operands of several FMAs live at once.
      if (isa<LLVM::FMulAddOp>(op) && op.use_begin()->getOperandNumber() == 2) continue;
      Operation* statement = statementOf.lookup(*op.user_begin());
      if (!statement || statement->getNumRegions() > 0 ||
          (isa<LLVM::LoadOp>(op) &&
           (statement->getNumResults() == 0 || storesAfter[statement] != storeCount)) ||
          (dataValues.contains(op.getResult(0)) && ++sizes[statement] >= maxOpsPerStatement))
        continue;
      statementOf[&op] = statement;
      inlined.insert(&op);
    }
  }

  void emitStatement(scf::ForOp loop) {
    if (texts.lookup(loop.getUpperBound()) == "1" && loop.getInductionVar().use_empty()) {
      emitStatements(*loop.getBody());  // A kernel's only task.
      return;
    }
    auto carried = map_to_vector(loop.getInitArgs(), [&](Value first) -> Value {
      Value value = getOperandValue(first);
      auto variable = builder.create<emitc::VariableOp>(
          emitc::LValueType::get(value.getType()), emitc::OpaqueAttr::get(loop.getContext(), ""));
      builder.create<emitc::AssignOp>(variable, value);
      return variable;
    });
    auto loadCarriedValues = [&](ValueRange originals) {
      for (auto [original, variable] : zip(originals, carried))
        values[original] = builder.create<emitc::LoadOp>(convertType(original.getType()), variable);
    };
    auto bounds = map_to_vector(loop->getOperands().take_front(3),
                                [&](Value value) { return getOperandValue(value); });
    auto created = builder.create<emitc::ForOp>(bounds[0], bounds[1], bounds[2]);
    builder.setInsertionPointToStart(created.getBody());
    values[loop.getInductionVar()] = created.getInductionVar();
    loadCarriedValues(loop.getRegionIterArgs());
    for (auto [variable, next] : zip(carried, emitStatements(*loop.getBody())))
      builder.create<emitc::AssignOp>(variable, next);
    builder.setInsertionPointAfter(created);
    loadCarriedValues(loop.getResults());
  }

  void emitStatement(scf::IfOp branch) {
    auto created = builder.create<emitc::IfOp>(getOperandValue(branch.getCondition()),
                                               /*withElseRegion=*/false);
    builder.setInsertionPointToStart(&created.getThenRegion().front());
    emitStatements(*branch.thenBlock());
    builder.create<emitc::YieldOp>();
    builder.setInsertionPointAfter(created);
  }

  //===- Expressions -------------------------------------------------------------------------===//

  bool isText(Value value) const {
    return texts.contains(value) || value.getDefiningOp<arith::ConstantOp>();
  }

  std::string getText(Value value) const {
    if (texts.contains(value)) return texts.at(value);
    Attribute constant = value.getDefiningOp<arith::ConstantOp>().getValue();
    auto vector = dyn_cast<DenseElementsAttr>(constant);
    if (!vector) return formatNumber(constant);
    std::string type = getCppTypeName(value.getType(), lanes);
    if (vector.isSplat())
      return fmt::format("splat<{}>({})", type, formatNumber(vector.getSplatValue<Attribute>()));
    return fmt::format(
        "{}{{{{{}}}}}", type,
        fmt::join(llvm::map_range(vector.getValues<Attribute>(), formatNumber), ", "));
  }

  /// EmitC keeps literals out of an expression's region.
  Value createLiteral(Value value, const std::string& text) {
    OpBuilder::InsertionGuard guard(builder);
    if (auto enclosing = dyn_cast<emitc::ExpressionOp>(builder.getBlock()->getParentOp()))
      builder.setInsertionPoint(enclosing);
    return builder.create<emitc::LiteralOp>(convertType(value.getType()), text);
  }

  Value getOperandValue(Value value) {
    if (isText(value)) return createLiteral(value, getText(value));
    Operation* op = value.getDefiningOp();
    if (!inlined.contains(op)) return values.at(value);
    return isa<emitc::ExpressionOp>(builder.getBlock()->getParentOp())
               ? translateOp(op)
               : emitExpression(op, /*isNamed=*/false);
  }

  /// Templates deduce a type from each operand, so an integer literal must state its own.
  Value getTypedOperand(Value value) {
    Type type = value.getType();
    if (!isText(value) || !type.isInteger() || type.isInteger(1)) return getOperandValue(value);
    return createLiteral(value,
                         fmt::format("{}{{{}}}", getCppTypeName(type, lanes), getText(value)));
  }

  Value emitExpression(Operation* op, bool isNamed) {
    auto created =
        builder.create<emitc::ExpressionOp>(convertType(op->getResult(0).getType()), isNamed);
    OpBuilder::InsertionGuard guard(builder);
    builder.createBlock(&created.getRegion());
    builder.create<emitc::YieldOp>(translateOp(op));
    return created;
  }

  Value emitCall(const std::string& function, TypeRange result, ValueRange operands) {
    auto created = builder.create<emitc::CallOpaqueOp>(result, function, operands);
    return result.empty() ? Value() : created.getResult(0);
  }

  Value emitCall(const std::string& function, Operation* op) {
    return emitCall(
        function, convertType(op->getResult(0).getType()),
        map_to_vector(op->getOperands(), [&](Value value) { return getTypedOperand(value); }));
  }

  template <typename Operator, typename... Attributes>
  Value emitBinaryOp(Operation* op, Attributes... attributes) {
    Value lhs = getOperandValue(op->getOperand(0));
    return builder.create<Operator>(convertType(op->getResult(0).getType()), attributes..., lhs,
                                    getOperandValue(op->getOperand(1)));
  }

  Value translateOp(Operation* op) {
    Type type = op->getResult(0).getType();
    std::string typeName = getCppTypeName(type, lanes);
    std::string element = getCppTypeName(getElementTypeOrSelf(type), lanes);
    if (!dataValues.contains(op->getResult(0))) {  // Indices do not overflow.
      if (isa<arith::AddIOp>(op)) return emitBinaryOp<emitc::AddOp>(op);
      if (isa<arith::MulIOp>(op)) return emitBinaryOp<emitc::MulOp>(op);
    }
    if (const char* function = getRuntimeFunction(op)) return emitCall(function, op);
    if (isPolynomial(op)) return emitCall(op->getName().stripDialect().str(), op);
    return TypeSwitch<Operation*, Value>(op)
        .Case<arith::AddFOp>([&](auto) { return emitBinaryOp<emitc::AddOp>(op); })
        .Case<arith::SubFOp>([&](auto) { return emitBinaryOp<emitc::SubOp>(op); })
        .Case<arith::MulFOp>([&](auto) { return emitBinaryOp<emitc::MulOp>(op); })
        // Unsigned division is of indices alone, which are positive.
        .Case<arith::DivFOp, arith::DivSIOp, arith::DivUIOp>(
            [&](auto) { return emitBinaryOp<emitc::DivOp>(op); })
        .Case<arith::RemSIOp, arith::RemUIOp>([&](auto) { return emitBinaryOp<emitc::RemOp>(op); })
        .Case([&](arith::NegFOp) { return emitCall("negate", op); })
        .Case<arith::CmpFOp, arith::CmpIOp>([&](auto typed) { return emitComparison(typed); })
        .Case([&](arith::BitcastOp) { return emitCall("bitcast<" + element + ">", op); })
        .Case([&](CastOpInterface) { return emitCall("convert<" + element + ">", op); })
        .Case([&](LLVM::GEPOp step) { return emitPointerOffset(step); })
        .Case([&](LLVM::LoadOp) {
          return emitCall((isa<VectorType>(type) ? "loadVector<" : "load<") + typeName + ">", op);
        })
        .Case([&](vector::BroadcastOp) { return emitCall("splat<" + typeName + ">", op); })
        .Case<vector::ExtractOp, vector::InsertOp>([&](auto lane) {
          return emitCall(fmt::format("{}<{}>", op->getName().stripDialect().str(),
                                      lane.getStaticPosition()[0]),
                          op);
        })
        .Case([&](vector::ShuffleOp shuffle) {
          return emitCall(fmt::format("shuffle<{}>", fmt::join(shuffle.getMask(), ", ")), op);
        })
        .Default([&](Operation*) -> Value {
          llvm::reportFatalInternalError("there is no C++ for " + op->getName().getStringRef());
        });
  }

  Value emitPointerOffset(LLVM::GEPOp step) {
    Value base = getOperandValue(step.getBase());
    Value offset = step.getDynamicIndices().empty()
                       ? createLiteral(step, std::to_string(step.getRawConstantIndices()[0]))
                       : getOperandValue(step.getDynamicIndices()[0]);
    return builder.create<emitc::AddOp>(base.getType(), base, offset);
  }

  Value emitComparison(arith::CmpIOp op) {
    using enum arith::CmpIPredicate;
    if (op.getPredicate() == ult) return emitCall("isUnsignedLess", op);
    StringRef name = stringifyEnum(op.getPredicate());
    name.consume_front("s");
    return emitBinaryOp<emitc::CmpOp>(op, *emitc::symbolizeCmpPredicate(name));
  }

  /// C++ has the ordered comparisons, and "unordered or not equal".
  Value emitComparison(arith::CmpFOp op) {
    using enum arith::CmpFPredicate;
    if (op.getPredicate() == UNO) return emitCall("isUnordered", op);
    if (op.getPredicate() == UEQ) return emitCall("isUnorderedOrEqual", op);
    StringRef name = stringifyEnum(op.getPredicate());
    if (name[0] == 'o' || op.getPredicate() == UNE)
      return emitBinaryOp<emitc::CmpOp>(op, *emitc::symbolizeCmpPredicate(name.drop_front()));
    using Ordered = emitc::CmpPredicate;
    Ordered inverse = llvm::StringSwitch<Ordered>(name)
                          .Case("ult", Ordered::ge)
                          .Case("ule", Ordered::gt)
                          .Case("ugt", Ordered::le)
                          .Case("uge", Ordered::lt);
    Value opposite = emitBinaryOp<emitc::CmpOp>(op, inverse);
    return emitCall("logicalNot", opposite.getType(), opposite);
  }

  ImplicitLocOpBuilder builder;
  const DenseMap<Value, std::string>& texts;
  int64_t lanes;
  DenseSet<Value> dataValues;  // The values that depend on memory, and so may have any bit pattern.
  DenseSet<Operation*> inlined;
  DenseMap<Value, Value> values;
};

}  // namespace

std::string getCppTypeName(Type type, int64_t lanes) {
  if (isa<LLVM::LLVMPointerType>(type)) return "auto";
  if (auto vector = dyn_cast<VectorType>(type)) {
    std::string element = getCppTypeName(vector.getElementType(), lanes);
    for (auto [scalar, alias] : aliases)
      if (scalar == element && vector.getNumElements() == lanes) return alias;
    return fmt::format("Vec<{}, {}>", element, vector.getNumElements());
  }
  if (type.isFloat()) return type.isF32() ? "float" : "double";
  return type.isInteger(1) ? "bool" : fmt::format("int{}_t", type.getIntOrFloatBitWidth());
}

std::string emitVectorAliases(int64_t lanes) {
  std::string text;
  for (auto [scalar, alias] : aliases)
    text += fmt::format("using {} = Vec<{}, {}>;\n", alias, scalar, lanes);
  return text;
}

bool isPolynomial(Operation* op) {
  return isa<math::MathDialect>(op->getDialect()) && !getRuntimeFunction(op);
}

std::string emitFunctionBody(func::FuncOp function, const DenseMap<Value, std::string>& names,
                             int64_t lanes) {
  function.getContext()->loadDialect<emitc::EmitCDialect>();
  std::string text;
  llvm::raw_string_ostream stream(text);
  KernelTranslator translator(function, names, lanes);
  if (failed(verify(*translator.translated)) ||
      failed(emitc::translateToCpp(*translator.translated, stream)))
    llvm::reportFatalInternalError("a kernel did not translate to C++");
  return text.substr(text.find('{'));
}

}  // namespace onnxc::cpp
