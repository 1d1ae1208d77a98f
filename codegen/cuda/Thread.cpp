// Turns block and thread indices into positions in a nest's loops.
#include "codegen/cuda/Thread.h"

using namespace onnxc::kernel;

namespace onnxc::cuda {

LoopGroup::LoopGroup(const NestInfo& info, ArrayRef<int64_t> loops) : loops(loops) {
  for (int64_t loop : loops) count *= info.extents[loop];
}

LoopGroup::LoopGroup(const NestInfo& info, LoopSet set, ArrayRef<const Access*> accesses)
    : count(info.countPoints(set)) {
  for (int64_t loop : seq(info.getNumLoops()))
    if (set & getLoopBit(loop)) loops.push_back(loop);
  auto getMinStride = [&](int64_t loop) {
    int64_t minimum = std::numeric_limits<int64_t>::max();
    for (const Access* access : accesses)
      if (int64_t stride = std::abs(access->getStride(loop).value_or(0)))
        minimum = std::min(minimum, stride);
    return minimum;
  };
  llvm::stable_sort(loops, [&](int64_t a, int64_t b) { return getMinStride(a) > getMinStride(b); });
}

void LoopGroup::moveInnermost(int64_t innermost) {
  std::ranges::stable_partition(loops, [&](int64_t loop) { return loop != innermost; });
}

Index LoopGroup::flatten(const NestInfo& info) const {
  Index counter;
  for (int64_t loop : loops)
    counter = counter * info.extents[loop] + Index::makeLoop(loop, info.extents[loop]);
  return counter;
}

bool isAlignedVector(const NestInfo& info, const Access& access, int64_t loop, int64_t width) {
  Index start = access.indices[0] - Index::makeLoop(loop, info.extents[loop]);
  return access.getStride(loop) == 1 && info.extents[loop] % width == 0 &&
         start % std::min(width, maxAlignment / access.getElementBytes()) == 0;
}

Thread::Thread(KernelBuilder& kernel, const NestInfo& info, const Tiling& tiling,
               ValueRange buffers)
    : TileEmitter(kernel.builder, info, tiling, buffers),
      kernel(kernel),
      origin(info.getNumLoops()),
      nestInfo(info),
      nestTiling(tiling) {
  threadIndex = addVariable(kernel.getThreadIndex(), blockThreads);
  std::tie(warpIndex, laneIndex) = divide(threadIndex, warpThreads);
}

std::pair<Index, Index> Thread::divide(const Index& dividend, int64_t divisor) {
  if (dividend.getMax() < divisor) return {0, dividend};
  if (divisor == 1) return {dividend, 0};
  return {addVariable(emitIndex(dividend / divisor), dividend.getMax() / divisor + 1),
          addVariable(emitIndex(dividend % divisor), divisor)};
}

Value Thread::seek(const LoopGroup& group, const Index& counter, int64_t unit) {
  int64_t unitCount = group.count / unit;
  Index position = counter;
  if (counter.getMax() >= unitCount)
    position = addVariable(
        kernel.create<arith::MinUIOp>(emitIndex(counter), emitInteger(unitCount - 1)), unitCount);
  int64_t below = 1;
  for (int64_t loop : llvm::reverse(group.loops)) {
    int64_t step = loop == group.loops.back() ? unit : 1;
    int64_t extent = nestInfo.extents[loop] / step;
    seekLoop(loop, (position / below - position / (below * extent) * extent) * step,
             nestTiling.tile[loop]);
    below *= extent;
  }
  return isLess(counter, unitCount);
}

Values Thread::repeat(int64_t count, ValueRange carried,
                      function_ref<Values(Thread&, const Index&, ValueRange)> body) {
  auto runBody = [&](Value counter, ValueRange values) {
    Thread inner = *this;
    return body(inner, counter ? inner.addVariable(counter, count) : Index(), values);
  };
  if (count == 1) return runBody(nullptr, carried);
  return kernel.emitLoop(emitInteger(0), emitInteger(count), emitInteger(1), carried, runBody);
}

void Thread::preload(Operation* root) {
  SetVector<Operation*> reached;
  reached.insert(root);
  for (size_t next = 0; next < reached.size(); ++next) {
    Operation* op = reached[next];
    // The address of a gather may depend on a reduction.
    if (auto load = dyn_cast<LoadOp>(op); load && load.getSymbols().empty()) getValue(load);
    for (Value operand : op->getOperands())
      if (Operation* source = operand.getDefiningOp(); source && !isa<ReduceOp, ContractOp>(source))
        reached.insert(source);
  }
}

void Thread::storeIf(Value condition, ArrayRef<StoreOp> stores) {
  if (stores.empty()) return;
  kernel.emitIf(condition, [&] { Thread(*this).emitStores(stores, origin); });
}

Value Thread::getSharedAddress(const Index& byteOffset) {
  // Added last, the constant becomes part of the instruction.
  int64_t constant = byteOffset.getConstant();
  return kernel.addBytes(kernel.getSharedAddress(emitIndex(byteOffset - constant)), constant);
}

Value Thread::isLess(const Index& index, int64_t bound) {
  if (index.getMax() < bound) return kernel.getTrue();
  return kernel.create<arith::CmpIOp>(arith::CmpIPredicate::ult, emitIndex(index),
                                      emitInteger(bound));
}

Value Thread::conjoin(Value first, Value second) {
  return kernel.create<arith::AndIOp>(first, second);
}

}  // namespace onnxc::cuda
