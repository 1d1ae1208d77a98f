// Registers the `kernel` dialect, and parses, prints and verifies its ops.
#include "dialects/kernel/Kernel.h"

#include "mlir/IR/DialectImplementation.h"

namespace onnxc::kernel {
namespace {

constexpr unsigned maxLoops = 64;  // A `LoopSet` is one word.

// [d0, d1 * 2 + s0](%symbol)
ParseResult parseIndices(OpAsmParser& parser, AffineMapAttr& map,
                         SmallVectorImpl<OpAsmParser::UnresolvedOperand>& symbols) {
  MLIRContext* context = parser.getContext();
  SmallVector<std::pair<StringRef, AffineExpr>> names;
  for (unsigned i = 0; i < maxLoops; ++i) {
    names.emplace_back(StringAttr::get(context, "d" + Twine(i)), getAffineDimExpr(i, context));
    names.emplace_back(StringAttr::get(context, "s" + Twine(i)), getAffineSymbolExpr(i, context));
  }
  SmallVector<AffineExpr> indices;
  auto parseIndex = [&] { return parser.parseAffineExpr(names, indices.emplace_back()); };
  if (parser.parseCommaSeparatedList(AsmParser::Delimiter::Square, parseIndex) ||
      parser.parseOperandList(symbols, AsmParser::Delimiter::OptionalParen))
    return failure();
  map = AffineMapAttr::get(AffineMap::inferFromExprList({indices}, context).front());
  return success();
}

void printIndices(OpAsmPrinter& printer, Operation*, AffineMapAttr map, ValueRange symbols) {
  printer << '[';
  llvm::interleaveComma(map.getValue().getResults(), printer.getStream());
  printer << ']';
  if (!symbols.empty()) printer << '(' << symbols << ')';
}

template <typename Op>
LogicalResult verifyIndices(Op op, int64_t rank) {
  AffineMap map = op.getMap();
  size_t loops = cast<NestOp>(op->getParentOp()).getExtents().size();
  if (map.getNumResults() != rank)
    return op.emitOpError() << "needs " << rank << " indices, but has " << map.getNumResults();
  if (map.getNumDims() > loops)
    return op.emitOpError() << "uses d" << map.getNumDims() - 1 << " in a nest of " << loops
                            << " loops";
  if (map.getNumSymbols() > op.getSymbols().size())
    return op.emitOpError() << "has no operand for s" << map.getNumSymbols() - 1;
  return success();
}

}  // namespace

Type getValueType(Type buffer) {
  Type element = cast<MemRefType>(buffer).getElementType();
  return element.isBF16() ? Float32Type::get(buffer.getContext()) : element;
}

SmallVector<int64_t> NestOp::getExtents() {
  SmallVector<int64_t> extents(getParallel());
  append_range(extents, getSerial());
  return extents;
}

LogicalResult NestOp::verify() {
  SmallVector<int64_t> extents = getExtents();
  if (extents.size() >= maxLoops)
    return emitOpError() << "has " << extents.size() << " loops; the limit is " << maxLoops - 1;
  if (any_of(extents, [](int64_t extent) { return extent < 1; }))
    return emitOpError() << "has the extents [" << extents << "]; each must be at least 1";
  return success();
}

LogicalResult IndexOp::verify() { return verifyIndices(*this, 1); }
LogicalResult BoundOp::verify() { return verifyIndices(*this, 1); }
LogicalResult LoadOp::verify() { return verifyIndices(*this, getBuffer().getType().getRank()); }
LogicalResult StoreOp::verify() { return verifyIndices(*this, getBuffer().getType().getRank()); }

LogicalResult KernelDialect::verifyOperationAttribute(Operation* op, NamedAttribute attribute) {
  return layer::verifyTypedAttribute(op, attribute);
}

LogicalResult ArenaInfoAttr::verify(layer::ErrorEmitter emitError, int64_t bytes,
                                    int64_t scratchOffset, int64_t privateOffset) {
  if (0 <= scratchOffset && scratchOffset <= privateOffset && privateOffset <= bytes)
    return success();
  return emitError() << "expected 0 <= scratchOffset <= privateOffset <= bytes, but they are "
                     << scratchOffset << ", " << privateOffset << " and " << bytes;
}

}  // namespace onnxc::kernel

#include "dialects/kernel/KernelDialect.cpp.inc"
#include "dialects/kernel/KernelEnums.cpp.inc"
#define GET_ATTRDEF_CLASSES
#include "dialects/kernel/KernelAttrs.cpp.inc"
#define GET_OP_CLASSES
#include "dialects/kernel/KernelOps.cpp.inc"

void onnxc::kernel::KernelDialect::initialize() {
  addAttributes<
#define GET_ATTRDEF_LIST
#include "dialects/kernel/KernelAttrs.cpp.inc"
      >();
  addOperations<
#define GET_OP_LIST
#include "dialects/kernel/KernelOps.cpp.inc"
      >();
}
