// Analyses and loop transformations of `kernel.nest`.
#include "dialects/kernel/Nest.h"

namespace onnxc::kernel {
namespace {

constexpr StringLiteral mapName = "map";

auto getIndexedOps(NestOp nest) {
  return llvm::make_filter_range(make_pointer_range(*nest.getBody()),
                                 llvm::IsaPred<LoadOp, StoreOp, IndexOp, BoundOp>);
}

/// Gives the nest new loops, in terms of which the old ones are `oldLoops`.
void replaceLoops(NestOp nest, ArrayRef<int64_t> extents, size_t numParallel,
                  ArrayRef<Index> oldLoops) {
  for (Operation* op : getIndexedOps(nest)) {
    Indices indices = getIndices(op);
    for (Index& index : indices)
      index = index.substitute([&](const Index::Atom& atom) {
        return atom.kind == Index::Atom::Loop ? oldLoops[atom.number] : Index(atom);
      });
    setIndices(op, indices);
  }
  nest.setParallel(extents.take_front(numParallel));
  nest.setSerial(extents.drop_front(numParallel));
}

/// A loop and an inner extent whose split would remove a term from some quotient in `index`.
std::optional<std::pair<int64_t, int64_t>> findSplit(const Index& index) {
  for (const auto& [quotient, ignored] : index.getTerms()) {
    if (quotient.kind != Index::Atom::Quotient) continue;
    if (auto split = findSplit(*quotient.dividend)) return split;
    for (const auto& [atom, coefficient] : quotient.dividend->getTerms()) {
      if (atom.kind != Index::Atom::Loop || quotient.number % coefficient != 0) continue;
      int64_t inner = quotient.number / std::abs(coefficient);
      if (inner <= atom.max && (atom.max + 1) % inner == 0) return {{atom.number, inner}};
    }
  }
  return std::nullopt;
}

/// Removes the loop `outer`, and multiplies the extent of `inner`, if given, by its extent.
void removeLoop(NestOp nest, int64_t outer, std::optional<int64_t> inner) {
  SmallVector<int64_t> extents = nest.getExtents();
  if (inner) extents[*inner] *= extents[outer];
  extents.erase(extents.begin() + outer);
  Indices oldLoops = makeLoopIndices(extents);
  oldLoops.insert(oldLoops.begin() + outer, 0);
  if (inner) {
    int64_t innerExtent = nest.getExtents()[*inner];
    oldLoops[outer] = oldLoops[*inner] / innerExtent;
    oldLoops[*inner] = oldLoops[*inner] % innerExtent;
  }
  size_t numParallel = nest.getParallel().size();
  replaceLoops(nest, extents, numParallel - std::cmp_less(outer, numParallel), oldLoops);
}

bool mergeOnePair(NestOp nest) {
  SmallVector<std::pair<Index, bool>> allIndices;
  for (Operation* op : getIndexedOps(nest))
    for (const Index& index : getIndices(op)) {
      std::optional<LinearBound> bound = isa<BoundOp>(op) ? linearizeBound(index) : std::nullopt;
      allIndices.emplace_back(bound ? bound->sum : index, bound.has_value());
    }
  NestInfo info(nest);
  for (int64_t outer = 0; outer < info.getNumLoops(); ++outer) {
    for (int64_t inner = 0; inner < info.getNumLoops(); ++inner) {
      if (outer == inner || info.isSerial(outer) != info.isSerial(inner)) continue;
      if (info.hasScatter && info.isSerial(outer) && inner != outer + 1) continue;
      if (all_of(allIndices, [&](const auto& entry) {
            const auto& [index, isBound] = entry;
            auto step = index.getStride(inner);
            // A bound on the outer loop becomes a multiple of itself.
            if (isBound && step == 0 && index.getStride(outer) == 1) return true;
            return step && index.getStride(outer) == *step * info.extents[inner];
          })) {
        removeLoop(nest, outer, inner);
        return true;
      }
    }
  }
  return false;
}

}  // namespace

Indices getIndices(Operation* op) {
  SmallVector<int64_t> extents = cast<NestOp>(op->getParentOp()).getExtents();
  Indices indices;
  for (AffineExpr expr : op->getAttrOfType<AffineMapAttr>(mapName).getValue().getResults())
    indices.push_back(Index::fromAffine(expr, extents));
  return indices;
}

void setIndices(Operation* op, ArrayRef<Index> indices) {
  op->setAttr(mapName, AffineMapAttr::get(toAffineMap(indices, op->getContext())));
}

AffineMap toAffineMap(ArrayRef<Index> indices, MLIRContext* context) {
  auto exprs = map_to_vector(indices, [&](const Index& i) { return i.toAffine(context); });
  return AffineMap::inferFromExprList({ArrayRef(exprs)}, context).front();
}

NestOp createNest(OpBuilder& builder, Location location, ArrayRef<int64_t> parallel,
                  ArrayRef<int64_t> serial) {
  auto nest = builder.create<NestOp>(location, parallel, serial, /*overlaps=*/false,
                                     /*sliced=*/nullptr, /*block_loops=*/nullptr,
                                     /*continues=*/false, /*band=*/nullptr);
  nest.getRegion().emplaceBlock();
  return nest;
}

void splitLoop(NestOp nest, int64_t loop, int64_t inner) {
  SmallVector<int64_t> extents = nest.getExtents();
  extents[loop] /= inner;
  extents.insert(extents.begin() + loop + 1, inner);
  Indices oldLoops = makeLoopIndices(extents);
  oldLoops[loop + 1] = oldLoops[loop] * inner + oldLoops[loop + 1];
  oldLoops.erase(oldLoops.begin() + loop);
  size_t numParallel = nest.getParallel().size();
  replaceLoops(nest, extents, numParallel + std::cmp_less(loop, numParallel), oldLoops);
}

void splitAtDivisions(NestOp nest, function_ref<Indices(Operation*)> indices) {
  auto splitOnce = [&] {
    for (Operation* op : getIndexedOps(nest)) {
      if (isa<BoundOp>(op) && linearizeBound(getIndices(op)[0])) continue;
      for (const Index& index : isa<BoundOp>(op) ? getIndices(op) : indices(op))
        if (auto split = findSplit(index)) {
          splitLoop(nest, split->first, split->second);
          return true;
        }
    }
    return false;
  };
  while (splitOnce()) {
  }
}

void mergeLoops(NestOp nest) {
  SmallVector<int64_t> extents = nest.getExtents();
  for (auto loop = static_cast<int64_t>(extents.size()); loop-- > 0;)
    if (extents[loop] == 1) removeLoop(nest, loop, std::nullopt);
  while (mergeOnePair(nest)) {
  }
}

// rest + ⌊x / q⌋ < n exactly if q · rest + x < q · n.
std::optional<LinearBound> linearizeBound(Index index) {
  int64_t scale = 1;
  while (!index.getTerms().empty() && index.getTerms().back().atom.kind == Index::Atom::Quotient) {
    auto [quotient, coefficient] = index.getTerms().back();
    if (coefficient != 1) return std::nullopt;
    index = (index - Index(quotient)) * quotient.number + *quotient.dividend;
    scale *= quotient.number;
  }
  auto isAscendingLoop = [](const Index::Term& term) {
    return term.atom.kind == Index::Atom::Loop && term.coefficient > 0;
  };
  if (!all_of(index.getTerms(), isAscendingLoop)) return std::nullopt;
  return LinearBound{index, scale};
}

std::optional<int64_t> Access::getStride(int64_t loop) const {
  return indirectLoops & getLoopBit(loop) ? std::nullopt : indices.front().getStride(loop);
}

NestInfo::NestInfo(NestOp nest)
    : nest(nest),
      extents(nest.getExtents()),
      parallel(getLoopBit(static_cast<int64_t>(nest.getParallel().size())) - 1),
      serial((getLoopBit(getNumLoops()) - 1) & ~parallel) {
  auto getAllLoops = [&](ValueRange values) {
    LoopSet set = 0;
    for (Value value : values) set |= getLoops(value);
    return set;
  };
  for (Operation& op : *nest.getBody()) {
    LoopSet loops = getAllLoops(op.getOperands());
    if (auto reduce = dyn_cast<ReduceOp>(op)) {
      reductions.push_back(reduce);
      loops = contractions.empty() ? parallel : loops & parallel;
    } else if (auto contraction = dyn_cast<ContractOp>(op)) {
      contractions.push_back(contraction);
      loops &= ~(serial & getLoops(contraction.getLhs()) & getLoops(contraction.getRhs()));
    } else if (isa<IndexOp, BoundOp>(op)) {
      if (auto bound = dyn_cast<BoundOp>(op)) bounds.push_back(bound);
      loops |= getIndices(&op).front().getLoops();
    } else if (isa<LoadOp, StoreOp>(op)) {
      auto store = dyn_cast<StoreOp>(op);
      LoopSet indirect = store ? getAllLoops(store.getSymbols()) : loops;
      Access access{&op, cast<TypedValue<MemRefType>>(op.getOperand(0)), getIndices(&op), indirect,
                    indirect};
      for (const Index& index : access.indices) access.loops |= index.getLoops();
      loops |= access.loops;
      if (store && store.getCombiner()) {
        hasScatter = true;
        loops |= serial;
      }
      accesses.push_back(std::move(access));
    }
    dependence[&op] = loops;
  }

  if (reductions.size() != 1 || reductions[0].getCombiner() != Combiner::Add) return;
  if (Operation* multiply = reductions[0].getInput().getDefiningOp();
      isa<arith::MulFOp, DotOp>(multiply))
    for (const Access& access : accesses)
      if (!access.isStore() && is_contained(multiply->getOperands(), access.op->getResult(0)))
        matmulOperands.push_back(&access);
  if (matmulOperands.size() != 2) matmulOperands.clear();
}

const Access* NestInfo::findAccess(Operation* op) const {
  const Access* found = find_if(accesses, [&](const Access& each) { return each.op == op; });
  return found == accesses.end() ? nullptr : found;
}

int64_t NestInfo::countPoints(LoopSet loops) const {
  int64_t count = 1;
  for (auto [loop, extent] : enumerate(extents))
    if (loops & getLoopBit(static_cast<int64_t>(loop))) count *= extent;
  return count;
}

int64_t NestInfo::getFootprint(const Access& access, ArrayRef<int64_t> box) const {
  int64_t size = access.buffer.getType().getNumElements();
  SmallVector<std::pair<int64_t, int64_t>> steps;
  for (int64_t loop = 0; loop < getNumLoops(); ++loop)
    if (access.loops & getLoopBit(loop))
      steps.emplace_back(std::abs(access.getStride(loop).value_or(size)), box[loop]);
  llvm::sort(steps);
  // Overlapping windows touch no more elements than they span.
  int64_t count = 1;
  int64_t span = 1;
  int64_t previousStride = 0;
  int64_t previousExtent = 1;
  for (auto [stride, extent] : steps) {
    span += stride * (extent - 1);
    if (stride == previousStride) {
      count = count / previousExtent * (previousExtent + extent - 1);
      extent += previousExtent - 1;
    } else {
      count *= extent;
    }
    count = std::min({count, span, size});
    previousStride = stride;
    previousExtent = std::min(extent, count);
  }
  return count;
}

}  // namespace onnxc::kernel
