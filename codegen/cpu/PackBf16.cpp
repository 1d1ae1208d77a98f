// `cpu-pack-bf16`: mixed precision, for a CPU that multiplies and sums two adjacent K elements in
// each lane. A large matmul becomes Σ A[m, k, j] · B[k, n, j] over bfloat16 buffers, where j counts
// a pair. A is read where it is if its K is contiguous; B, which is vectorized along n, is copied.
#include <map>

#include "codegen/Bf16Storage.h"
#include "codegen/cpu/CpuCostModel.h"
#include "codegen/cpu/CpuPasses.h"
#include "compiler/fusion/PrepackWeights.h"
#include "dialects/kernel/Limit.h"
#include "dialects/kernel/VectorLoop.h"

using namespace onnxc::kernel;

namespace onnxc::cpu {

#define GEN_PASS_DEF_CPUPACKBF16
#include "codegen/cpu/CpuPasses.h.inc"

namespace {

constexpr int64_t minReuse = 16;  // Of each operand element, to amortize its copy.
/// A frozen weight of this size is packed for any number of rows, to halve the bytes that are read.
constexpr int64_t minPrepackedElements = l2Elements / 2;

Index replaceLoop(const Index& index, int64_t loop, const Index& replacement) {
  return index.substitute([&](const Index::Atom& atom) {
    return atom.kind == Index::Atom::Loop && atom.number == loop ? replacement : Index(atom);
  });
}

Index replaceAllLoops(const Index& index, ArrayRef<Index> replacements) {
  return index.substitute([&](const Index::Atom& atom) { return replacements[atom.number]; });
}

/// A copy of an operand, with an axis for each of its loops. K is the last axis, or for B the one
/// before n. The indices are in terms of those axes.
struct OperandCopy {
  SmallVector<int64_t> shape;
  Index source;
  bool isInterleaved = false;
  Limits limits;
  Limits masks;  ///< Limits that may end inside a pair, whose second element must then be zero.

  bool operator<(const OperandCopy& other) const {
    return std::tie(shape, source, isInterleaved, limits, masks) <
           std::tie(other.shape, other.source, other.isInterleaved, other.limits, other.masks);
  }
  int64_t getDepthAxis() const { return std::ssize(shape) - 1 - isInterleaved; }

  /// The stride of each axis, and then the buffer's size. Rows are aligned to cache lines.
  std::pair<SmallVector<int64_t>, int64_t> getLayout() const {
    constexpr int64_t conflictStride = 8 * cacheLineBf16Elements;
    SmallVector<int64_t> strides(shape.size(), isInterleaved ? 2 : 1);
    int64_t size = shape.back() * strides.back();
    size = size < cacheLineBf16Elements ? llvm::bit_ceil<uint64_t>(size)
                                        : llvm::alignTo(size, cacheLineBf16Elements);
    if (size % conflictStride == 0) size += cacheLineBf16Elements;
    for (int64_t axis = std::ssize(shape) - 2; axis >= 0; --axis)
      strides[axis] = std::exchange(
          size, size * (axis == getDepthAxis() ? divideCeilSigned(shape[axis], 2) : shape[axis]));
    return {strides, size};
  }

  /// The offset of the element at `indices`.
  Index getOffset(ArrayRef<Index> indices) const {
    Index offset;
    for (const auto& [axis, index, stride] : enumerate(indices, getLayout().first))
      offset = offset + (isInterleaved && std::cmp_equal(axis, getDepthAxis())
                             ? index / 2 * stride + index % 2
                             : index * stride);
    return offset;
  }
};

/// A matmul that is vectorized along `columnLoop`, and whose pairs lie along `depthLoop`.
struct Pairing {
  const NestInfo& info;
  int64_t columnLoop, depthLoop;

  bool isColumnOperand(const Access& operand) const {
    return operand.loops & getLoopBit(columnLoop);
  }
  int64_t countPairs() const { return divideCeilSigned(info.extents[depthLoop], 2); }

  bool splitsPairs(const Limit& limit) const {
    Index even = Index::makeLoop(depthLoop, countPairs()) * 2;
    return replaceLoop(limit.index, depthLoop, even) !=
           replaceLoop(limit.index, depthLoop, even + 1);
  }

  /// Whether the operand's own buffer has whole, aligned pairs.
  bool isReadInPlace(const Access& operand) const {
    return !isColumnOperand(operand) && info.extents[depthLoop] % 2 == 0 &&
           operand.getStride(depthLoop) == 1 &&
           replaceLoop(operand.indices[0], depthLoop, 0) % 2 == Index(0) &&
           none_of(info.bounds,
                   [&](BoundOp bound) { return splitsPairs(Limit::fromBound(bound)); });
  }

  /// Whether a copy of each operand can apply every bound that splits pairs.
  bool isLegal() const {
    LoopSet shared = info.matmulOperands[0]->loops & info.matmulOperands[1]->loops;
    constexpr int64_t minDepth = 4, minOddDepth = 8;
    int64_t depth = info.extents[depthLoop];
    return (shared & getLoopBit(depthLoop)) && depth >= (depth % 2 ? minOddDepth : minDepth) &&
           all_of(info.bounds, [&](BoundOp bound) {
             Limit limit = Limit::fromBound(bound);
             return !splitsPairs(limit) ||
                    (linearizeBound(limit.index) && !(limit.getLoops() & ~shared));
           });
  }

  /// Also returns the copy's indices in terms of the matmul's loops.
  std::pair<OperandCopy, Indices> planCopy(const Access& operand) const {
    LoopSet innerLoops = getLoopBit(depthLoop) | getLoopBit(columnLoop), unmergedLoops = innerLoops;
    for (BoundOp bound : info.bounds) unmergedLoops |= info.getLoops(bound);
    auto order = filter_to_vector(seq(info.getNumLoops()), [&](int64_t loop) {
      return operand.loops & ~innerLoops & getLoopBit(loop);
    });
    order.push_back(depthLoop);
    if (isColumnOperand(operand)) order.push_back(columnLoop);

    // Loops of equal stride, as a convolution's row and its filter's row have, share an axis.
    Indices indices, loops = makeLoopIndices(info.extents);
    SmallVector<int64_t> firstLoops;
    auto getMergeStride = [&](int64_t loop) {
      return unmergedLoops & getLoopBit(loop) ? 0 : operand.getStride(loop).value_or(0);
    };
    for (int64_t loop : order) {
      auto* same = find_if(firstLoops, [&](int64_t other) {
        return getMergeStride(loop) != 0 && getMergeStride(loop) == getMergeStride(other);
      });
      size_t axis = same - firstLoops.begin();
      if (axis == firstLoops.size()) firstLoops.push_back(loop);
      indices.resize(firstLoops.size());
      indices[axis] = indices[axis] + loops[loop];
    }

    OperandCopy copy{.isInterleaved = isColumnOperand(operand)};
    Indices axes(info.getNumLoops());
    for (auto [axis, loop] : enumerate(firstLoops)) {
      copy.shape.push_back(indices[axis].getMax() + 1);
      axes[loop] = Index::makeLoop(static_cast<int64_t>(axis), copy.shape.back());
    }
    copy.source = replaceAllLoops(operand.indices[0], axes);
    for (BoundOp bound : info.bounds)
      if (Limit limit = Limit::fromBound(bound); !(limit.getLoops() & ~operand.loops))
        (splitsPairs(limit) ? copy.masks : copy.limits).push_back(limit.substitute(axes));
    return {copy, indices};
  }
};

/// Emits the nest that fills a copy.
class CopyEmitter {
 public:
  CopyEmitter(const OperandCopy& copy, NestOp user)
      : copy(copy),
        builder(FusedLoc::get(user.getContext(), {user.getLoc(), NameLoc::get(StringAttr::get(
                                                                     user.getContext(), "bf16"))}),
                user) {}

  /// Returns the store to the new buffer.
  StoreOp emit(TypedValue<MemRefType> source) {
    Value buffer = builder.create<BufferOp>(
        MemRefType::get(copy.getLayout().second, builder.getBF16Type()), nullptr, nullptr);
    // An iteration writes a whole pair of B, so that its stores can become one.
    int64_t axis = copy.getDepthAxis(), step = copy.isInterleaved ? 2 : 1;
    SmallVector<int64_t> extents = copy.shape;
    extents[axis] = divideCeilSigned(extents[axis], 2) * 2 / step;
    NestOp nest = createNest(builder, builder.getLoc(), extents);
    builder.setInsertionPointToEnd(nest.getBody());
    auto getAxes = [&](int64_t offset) {
      Indices axes = makeLoopIndices(extents);
      axes[axis] = axes[axis] * step + offset;
      return axes;
    };
    StoreOp store;
    for (int64_t offset : seq(step))
      store =
          builder.create<StoreOp>(buffer, emitElement(source, getAxes(offset), offset + 1 == step),
                                  toMap(copy.getOffset(getAxes(offset))), ValueRange{}, nullptr);
    for (const Limit& limit : copy.limits) limit.substitute(getAxes(0)).addBound(nest);
    // The element after the last valid one is written too.
    for (const Limit& mask : copy.masks) mask.substitute(getAxes(step - 2)).addBound(nest);
    splitAtDivisions(nest, getIndices);
    mergeLoops(nest);
    return store;
  }

 private:
  Value emitElement(TypedValue<MemRefType> source, ArrayRef<Index> axes, bool mayBePadding) {
    Index index = replaceAllLoops(copy.source, axes);
    int64_t depth = copy.shape[copy.getDepthAxis()];
    const Index& k = axes[copy.getDepthAxis()];
    auto load = builder.create<LoadOp>(builder.getF32Type(), source, toMap(index), ValueRange{});
    load.setSpeculative(
        k.getMax() >= depth &&
        (index.getMin() < 0 || index.getMax() >= source.getType().getNumElements()));
    Value element = load;
    auto zeroFrom = [&](const Index& position, Value count) {
      Value isValid = emitIsBelow(builder, toMap(position), {}, count);
      element = builder.create<arith::SelectOp>(
          isValid, element, builder.create<arith::ConstantOp>(builder.getF32FloatAttr(0)));
    };
    if (k.getMax() >= depth)
      zeroFrom(k, builder.create<arith::ConstantOp>(builder.getI64IntegerAttr(depth)));
    for (const Limit& mask : mayBePadding ? ArrayRef(copy.masks) : ArrayRef<Limit>()) {
      Limit limit = mask.substitute(axes);
      zeroFrom(limit.index, limit.emitCount(builder, builder.getLoc()));
    }
    return element;
  }

  AffineMap toMap(const Index& index) { return toAffineMap(index, builder.getContext()); }

  const OperandCopy& copy;
  ImplicitLocOpBuilder builder;
};

/// The loads that stay in float32 although autocast would round them. A softmax's input may hold
/// float32's lowest value as a mask, which would round to −∞. A global, such as a weight or its
/// gradient, is computed in float32 from the last sums on.
DenseSet<Operation*> findFloat32Loads(func::FuncOp program) {
  constexpr unsigned feedsMaximum = 1, feedsExponential = 2, feedsGlobal = 4;
  DenseMap<Value, unsigned> uses;
  auto nests = to_vector(program.getOps<NestOp>());
  for (NestOp nest : llvm::reverse(nests))
    for (Operation& op : llvm::reverse(*nest.getBody())) {
      unsigned use = op.getNumResults() == 1 ? uses.lookup(op.getResult(0)) : 0;
      if (auto store = dyn_cast<StoreOp>(op))
        use = store.getBuffer().getDefiningOp<BufferOp>().getGlobal()
                  ? feedsGlobal
                  : uses.lookup(store.getBuffer()) & feedsGlobal;
      else if (auto reduce = dyn_cast<ReduceOp>(op))
        use = reduce.getCombiner() == Combiner::Max ? feedsMaximum : 0;
      else if (isa<math::ExpOp>(op))
        use |= feedsExponential;
      for (Value operand : op.getOperands())
        if (!isa<StoreOp>(op) || operand.getType().isF32()) uses[operand] |= use;
    }
  DenseSet<Operation*> loads;
  program.walk([&](LoadOp load) {
    unsigned use = uses.lookup(load.getBuffer());
    if ((use & feedsGlobal) || use == (feedsMaximum | feedsExponential)) loads.insert(load);
  });
  return loads;
}

class Bf16Packer {
 public:
  Bf16Packer(const CpuPackBf16Options& options, const DenseSet<Attribute>& constantGlobals)
      : options(options), constantGlobals(constantGlobals) {}

  void packProgram(func::FuncOp program) {
    for (NestOp nest : to_vector(program.getOps<NestOp>())) {
      packNest(nest);
      for (StoreOp store : nest.getOps<StoreOp>()) {
        copies.erase(store.getBuffer());
        writers[store.getBuffer()].push_back(nest);
      }
    }
    for (Value buffer : bypassedBuffers)
      if (buffer.hasOneUse()) {
        writers[buffer].front().erase();
        buffer.getDefiningOp()->erase();
      }
    DenseSet<Operation*> operands = inPlaceLoads;
    operands.insert_range(copyLoads);
    storeTemporariesInBf16(program, {operands, findFloat32Loads(program)});
    convertOperandsToBf16(program, inPlaceLoads);
  }

 private:
  void packNest(NestOp nest) {
    NestInfo info(nest);
    std::optional<int64_t> columnLoop = findColumnLoop(info);
    std::optional<int64_t> depthLoop =
        columnLoop ? chooseDepthLoop(info, *columnLoop) : std::nullopt;
    if (!columnLoop || !depthLoop) return;
    if (int64_t extent = info.extents[*columnLoop];
        extent > options.panelWidth && extent % options.panelWidth == 0) {
      splitLoop(nest, *columnLoop, options.panelWidth);
      return packOperands({NestInfo(nest), *columnLoop + 1, *depthLoop + 1});
    }
    packOperands({info, *columnLoop, *depthLoop});
  }

  /// The vector loop of a matmul that broadcasts one operand, and in which only the two loads and
  /// their product depend on K.
  std::optional<int64_t> findColumnLoop(const NestInfo& info) const {
    constexpr int64_t matmulOpCount = 3;
    auto isIrregular = [](const Access* operand) {
      return !operand->getSymbols().empty() || cast<LoadOp>(operand->op).getSpeculative() ||
             !operand->buffer.getType().getElementType().isF32();
    };
    if (info.matmulOperands.empty() || any_of(info.matmulOperands, isIrregular) ||
        count_if(info.getBody(), [&](Operation& op) {
          return (info.getLoops(&op) & info.serial) && !isa<BoundOp>(op);
        }) != matmulOpCount)
      return std::nullopt;
    std::optional<int64_t> loop = chooseVectorLoop(info, options.lanes);
    LoopSet unshared =
        (info.matmulOperands[0]->loops ^ info.matmulOperands[1]->loops) & info.parallel;
    return loop && (unshared & getLoopBit(*loop)) ? loop : std::nullopt;
  }

  /// A loop along which A needs no copy, or else the longest.
  std::optional<int64_t> chooseDepthLoop(const NestInfo& info, int64_t columnLoop) const {
    std::optional<int64_t> best;
    std::pair<bool, int64_t> maxRank;
    for (int64_t loop : seq(info.getNumLoops())) {
      Pairing pairing{info, columnLoop, loop};
      auto isInPlace = [&](const Access* operand) { return pairing.isReadInPlace(*operand); };
      auto isAmortized = [&](const Access* operand) { return isWorthPacking(pairing, *operand); };
      if (!info.isSerial(loop) || !pairing.isLegal() || !all_of(info.matmulOperands, isAmortized))
        continue;
      if (std::pair rank(any_of(info.matmulOperands, isInPlace), info.extents[loop]);
          rank >= maxRank)
        std::tie(maxRank, best) = std::tie(rank, loop);
    }
    return best;
  }

  bool isWorthPacking(const Pairing& pairing, const Access& operand) const {
    const NestInfo& info = pairing.info;
    int64_t size = pairing.isReadInPlace(operand)
                       ? info.getFootprint(operand, info.extents)
                       : layer::countElements(pairing.planCopy(operand).first.shape);
    return size * minReuse <= info.countPoints(info.parallel | info.serial) ||
           (size >= minPrepackedElements &&
            constantGlobals.contains(operand.buffer.getDefiningOp<BufferOp>().getGlobalAttr()));
  }

  void packOperands(const Pairing& pairing) {
    const NestInfo& info = pairing.info;
    NestOp nest = info.nest;
    int64_t loop = pairing.depthLoop;
    Index even = Index::makeLoop(loop, pairing.countPairs()) * 2;
    Indices loops = makeLoopIndices(info.extents);
    loops[loop] = even + Index::makeLoop(info.getNumLoops(), 2);
    for (const Access* operand : info.matmulOperands) {
      if (pairing.isReadInPlace(*operand)) {
        setIndices(operand->op, replaceAllLoops(operand->indices[0], loops));
        inPlaceLoads.insert(operand->op);
        continue;
      }
      auto [copy, indices] = pairing.planCopy(*operand);
      cast<LoadOp>(operand->op).getBufferMutable().set(getCopy(operand->buffer, copy, nest));
      for (Index& index : indices) index = replaceAllLoops(index, loops);
      setIndices(operand->op, copy.getOffset(indices));
    }
    for (BoundOp bound : info.bounds)
      setIndices(bound, replaceLoop(getIndices(bound)[0], loop, even));
    SmallVector<int64_t> serial(nest.getSerial());
    serial[loop - nest.getParallel().size()] = pairing.countPairs();
    serial.push_back(2);
    nest.setSerial(serial);
  }

  Value getCopy(TypedValue<MemRefType> source, OperandCopy copy, NestOp user) {
    while (bypassTransposition(source, copy.source)) {
    }
    Value& buffer = copies[source][copy];
    if (buffer) return buffer;
    StoreOp store = CopyEmitter(copy, user).emit(source);
    for (LoadOp load : store->getBlock()->getOps<LoadOp>())
      if (load.getBuffer() == source) copyLoads.insert(load);
    return buffer = store.getBuffer();
  }

  /// If `buffer` is only a rearrangement of one that is still unchanged, moves `index` to that one.
  bool bypassTransposition(TypedValue<MemRefType>& buffer, Index& index) {
    SmallVector<NestOp> nests = writers.lookup(buffer);
    if (nests.size() != 1 || buffer.getDefiningOp<BufferOp>().getGlobal()) return false;
    auto stores = to_vector(nests[0].getOps<StoreOp>());
    auto load = stores[0].getValue().getDefiningOp<LoadOp>();
    if (!load || stores.size() != 1 || !nests[0].getSerial().empty() || stores[0].getCombiner() ||
        !stores[0].getSymbols().empty() || load.getSpeculative() || !load.getSymbols().empty() ||
        any_of(writers.lookup(load.getBuffer()),
               [&](NestOp writer) { return !writer->isBeforeInBlock(nests[0]); }))
      return false;

    // The loops that wrote the element at `index` are its digits.
    Index stored = getIndices(stores[0])[0], remainder = index - stored.getConstant();
    auto terms = to_vector(stored.getTerms());
    llvm::sort(terms, [](const auto& a, const auto& b) { return a.coefficient > b.coefficient; });
    Indices loops(nests[0].getParallel().size());
    if (terms.size() != loops.size()) return false;
    for (const auto& [atom, coefficient] : terms) {
      if (atom.kind != Index::Atom::Loop || coefficient < 0) return false;
      Index& digit = loops[atom.number] = remainder / coefficient;
      remainder = remainder - digit * coefficient;
    }
    if (remainder != Index(0)) return false;
    bypassedBuffers.insert(buffer);
    index = replaceAllLoops(getIndices(load)[0], loops);
    buffer = load.getBuffer();
    return true;
  }

  CpuPackBf16Options options;
  const DenseSet<Attribute>& constantGlobals;
  DenseMap<Value, SmallVector<NestOp>> writers;
  DenseMap<Value, std::map<OperandCopy, Value>> copies;
  llvm::SetVector<Value> bypassedBuffers;
  DenseSet<Operation*> inPlaceLoads, copyLoads;
};

struct PackBf16Pass : impl::CpuPackBf16Base<PackBf16Pass> {
  using Base::Base;

  void runOnOperation() override {
    DenseSet<Attribute> constantGlobals = findConstantGlobals(getOperation());
    for (auto program : getOperation().getOps<func::FuncOp>())
      Bf16Packer({lanes, panelWidth}, constantGlobals).packProgram(program);
  }
};

}  // namespace
}  // namespace onnxc::cpu
