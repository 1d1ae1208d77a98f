// The swizzle is the one that wgmma expects, and leaves ldmatrix free of bank conflicts too.
#include "codegen/cuda/SharedTile.h"

using namespace onnxc::kernel;

namespace onnxc::cuda {
namespace {

constexpr int64_t allBanksBytes = 128;

}  // namespace

int64_t SharedLayout::getRowBytes() const {
  return std::min<int64_t>(llvm::PowerOf2Ceil(innerSize * elementBytes), allBanksBytes);
}

int64_t SharedLayout::getBytes() const {
  return divideCeilSigned(innerSize * elementBytes, getRowBytes()) * getPanelBytes();
}

Value SharedLayout::getAddress(Thread& thread, const Index& base, const Index& outer,
                               const Index& inner) const {
  int64_t rowBytes = getRowBytes();
  Index innerBytes = inner * elementBytes;
  Index swizzle = outer / (allBanksBytes / rowBytes) % (rowBytes / swizzleBytes) * swizzleBytes;
  Index inRow =
      thread.addVariable(thread.kernel.create<arith::XOrIOp>(
                             thread.emitIndex(innerBytes % rowBytes), thread.emitIndex(swizzle)),
                         rowBytes);
  return thread.getSharedAddress(base + innerBytes / rowBytes * getPanelBytes() + outer * rowBytes +
                                 inRow);
}

Values SharedLayout::loadFragment(Thread& thread, const Index& base, bool isKMajor,
                                  const Index& line, const Index& k) const {
  KernelBuilder& kernel = thread.kernel;
  auto [matrix, row] = thread.divide(thread.laneIndex, 8);
  auto [kHalf, lineHalf] = thread.divide(matrix, 2);
  Index kOffset = kHalf * (16 / elementBytes);
  Values registers;
  if (isKMajor) {
    registers = kernel.loadMatrices(
        getAddress(thread, base, line + lineHalf * 8 + row, k + kOffset), /*transposes=*/false);
  } else if (elementBytes == 2) {
    registers = kernel.loadMatrices(
        getAddress(thread, base, k + kOffset + row, line + lineHalf * 8), /*transposes=*/true);
  } else {  // ldmatrix transposes only 16-bit elements.
    auto [quad, quadLane] = thread.divide(thread.laneIndex, 4);
    for (int64_t index : seq(4))
      registers.push_back(kernel.load(
          kernel.builder.getI32Type(),
          getAddress(thread, base, k + quadLane + index / 2 * 4, line + quad + index % 2 * 8)));
  }
  if (elementBytes == 4)  // Left to itself, mma would truncate to tf32.
    for (Value& bits : registers)
      bits = kernel.packOperand(kernel.create<arith::BitcastOp>(kernel.builder.getF32Type(), bits));
  return registers;
}

void PendingCopies::finish(KernelBuilder& kernel) {
  for (auto [condition, value, address] : std::exchange(copies, {}))
    kernel.emitIf(condition, [&] { kernel.store(value, address); });
}

OperandTile::OperandTile(const NestInfo& info, const Access& access, const TileAxis& lines,
                         const TileAxis& k, int64_t elementBytes)
    : isKMajor(k.loops.isContiguousIn(access) || !lines.loops.isContiguousIn(access)),
      access(&access),
      outer(isKMajor ? lines : k),
      inner(isKMajor ? k : lines),
      isReread(info.countPoints(access.loops) > 2 * info.getFootprint(access, info.extents)) {
  layout = {outer.size, inner.size, elementBytes};
  if (inner.loops.loops.empty() || cast<LoadOp>(access.op).getSpeculative()) return;
  while (2 * vectorWidth * access.getElementBytes() <= maxAlignment &&
         isAlignedVector(info, access, inner.loops.loops.back(), 2 * vectorWidth))
    vectorWidth *= 2;
}

bool OperandTile::canCopyAsync() const {
  return access->getElementBytes() == layout.elementBytes && vectorWidth * layout.elementBytes >= 4;
}

void OperandTile::startCopy(Thread& thread, const Index& base, const Index& lineTile,
                            const Index& kTile, PendingCopies& pending) const {
  KernelBuilder& kernel = thread.kernel;
  int64_t rowVectors = inner.size / vectorWidth;
  int64_t vectorCount = outer.size * rowVectors;
  bool sharesColumn = blockThreads % rowVectors == 0;  // Among the copies of one thread.
  auto [firstRow, firstColumn] = thread.divide(thread.threadIndex, rowVectors);
  for (int64_t first = 0; first < vectorCount; first += blockThreads) {
    Thread at = thread;
    auto [row, column] = sharesColumn ? std::pair(firstRow + first / rowVectors, firstColumn)
                                      : at.divide(at.threadIndex + first, rowVectors);
    Value isRow = at.seek(outer.loops, (isKMajor ? lineTile : kTile) * outer.size + row);
    Value isColumn =
        at.seek(inner.loops, (isKMajor ? kTile : lineTile) * rowVectors + column, vectorWidth);
    Value isValid = at.conjoin(outer.padsWithZeros ? isRow : kernel.getTrue(),
                               inner.padsWithZeros ? isColumn : kernel.getTrue());
    Value isInTile = at.isLess(row, outer.size);
    Value from = at.getAddress(*access);
    Value to = layout.getAddress(at, base, row, column * vectorWidth);
    if (kernel.architecture.hasAsyncCopy() && canCopyAsync()) {
      kernel.emitIf(isInTile, [&] {
        kernel.copyAsync(to, from, vectorWidth * layout.elementBytes, isValid, isReread);
      });
      continue;
    }
    auto type = VectorType::get(vectorWidth, access->buffer.getType().getElementType());
    Value value = kernel.create<arith::SelectOp>(
        isValid, kernel.load(type, from),
        kernel.create<arith::ConstantOp>(kernel.builder.getZeroAttr(type)));
    if (access->getElementBytes() != layout.elementBytes)
      value = kernel.create<arith::TruncFOp>(type.clone(kernel.builder.getBF16Type()), value);
    pending.add(isInTile, value, to);
  }
}

}  // namespace onnxc::cuda
