// Lowers the operators that read or write at indices from a tensor.
//
// Exporters often index the batch axis with its own indices, as in x[arange(B), i]. Where possible,
// these lowerings leave that axis unindexed, so that batch axis analysis can follow it.
#include "compiler/onnx_to_layer/Node.h"

namespace onnxc::lower {
namespace {

/// If constant indices[b, ...] = b · size / B + local[...] for each b of B, gives `local`.
Tensor matchRowLocalIndices(Tensor indices, int64_t size) {
  int64_t rows = indices.rank() > 0 ? indices.dim(0) : 0;
  if (rows < 2 || size % rows != 0 || indices.size() == 0) return {};
  Builder& builder = indices.builder();
  Tensor first = take(indices, 0, 0);
  Tensor expected = broadcast(first, indices.shape(), 0) +
                    builder.iota(indices.shape(), 0, Element::I64) * (size / rows);
  std::optional<Array> isEqual = evaluateStatic(equal(indices, expected));
  if (!isEqual || is_contained(isEqual->toIntegers(), 0)) return {};
  return builder.constant(evaluateStatic(first).value());
}

/// Whether constant indices[b, ...] = b · size / B.
bool isRowStartIndex(Tensor indices, int64_t size) {
  Tensor local = matchRowLocalIndices(indices, size);
  return local && local.getSplatValue() == 0;
}

Tensor splitRows(Tensor table, int64_t rows) {
  return reshape(table, replaceDim(table.shape(), 0, {rows, table.dim(0) / rows}));
}

Tensor gatherAxisZero(Tensor table, Tensor indices) {
  Tensor local = matchRowLocalIndices(indices, table.dim(0));
  return local ? gather(splitRows(table, indices.dim(0)), local, 1) : gather(table, indices, 0);
}

Tensor scatterAxisZero(Combiner combiner, Tensor table, Tensor indices, Tensor updates) {
  Tensor local = matchRowLocalIndices(indices, table.dim(0));
  if (!local) return scatter(combiner, table, indices, updates, 0);
  return scatter(combiner, splitRows(table, indices.dim(0)), local, updates, 1);
}

/// The row-major offset in `shape` of each element of `indices`, which index `axis`.
Tensor linearizeAxisIndices(ShapeRef shape, Tensor indices, int64_t axis) {
  require(indices.rank() == std::ssize(shape), "the indices {} must have the rank of the data {}",
          indices.shape(), shape);
  Tensor offset = fullLike(indices, 0);
  for (int64_t at : makeRange(0, indices.rank())) {
    require(at == axis || indices.dim(at) <= shape[at],
            "the indices {} exceed the data {} on an axis that is not indexed", indices.shape(),
            shape);
    offset = offset * shape[at] +
             (at == axis ? indices : indices.builder().iota(indices.shape(), at, Element::I64));
  }
  return offset;
}

/// The row-major offset in `sizes` of each index tuple along the last axis of `tuples`.
Tensor linearizeIndexTuples(Tensor tuples, IntArrayRef sizes) {
  Tensor offset = tuples.builder().full(0, tuples.shape().drop_back(), Element::I64);
  for (int64_t at : makeRange(0, std::ssize(sizes)))
    offset = offset * sizes[at] + wrapIndices(take(tuples, tuples.rank() - 1, at), sizes[at]);
  return offset;
}

Combiner getCombiner(Node& node) {
  StringRef name = node.getChoice("reduction", {"none", "add", "mul", "max", "min"});
  return symbolizeCombiner(name).value_or(Combiner::Replace);
}

/// From each row of `table`, which is [rows, n, rest...], the entries at that row's `indices`.
Tensor gatherPerRow(Tensor table, Tensor indices, int64_t rowAxes) {
  Tensor perRow = flatten(indices, rowAxes);
  IntArrayRef trailingShape = table.shape().drop_front(2);
  int64_t width = countElements(trailingShape);
  Tensor y = takeAlong(reshape(table, {table.dim(0), table.dim(1), width}),
                       broadcast(perRow, concatDims(perRow.shape(), width), 2), 1);
  return reshape(y, concatDims(indices.shape(), trailingShape));
}

/// TorchScript writes x[arange(B), i] as flatten(x)[arange(B) · n + i]. Gives i, or null.
Tensor matchRowOffset(Tensor indices, int64_t size) {
  auto addOp = indices.getDefiningOp<MapOp>();
  if (!addOp || addOp.getKind() != Map::Add || evaluateStatic(indices)) return {};
  SmallVector<Tensor> addends = indices.builder().wrap(addOp.getInputs());
  if (isRowStartIndex(addends[0], size)) return addends[1];
  return isRowStartIndex(addends[1], size) ? addends[0] : Tensor();
}

Outputs lowerGather(Node& node) {
  Tensor x = node.getInput(0);
  int64_t axis = node.getAxis(x);
  if (Tensor i = axis == 0 && !node.program.isExact ? matchRowOffset(node.getInput(1), x.dim(0))
                                                    : Tensor()) {
    // An index outside its row is an error, as in PyTorch.
    Tensor table = splitRows(x, i.dim(0));
    return gatherPerRow(table, wrapIndices(select(i < 0, table.dim(1), i), table.dim(1)), 1);
  }
  Tensor indices = wrapIndices(node.getInput(1), x.dim(axis));
  // One-dimensional indices may match the row pattern by accident, as in x[arange(n)] or x[::2].
  Tensor y =
      axis == 0 && indices.rank() > 1 ? gatherAxisZero(x, indices) : gather(x, indices, axis);
  if (!node.hasAttr("padding_index") || !node.program.isTraining) return y;
  Tensor isPadding = equal(indices, node.getInt("padding_index"));
  Axes indexAxes = makeRange(axis, axis + indices.rank());
  return detach(y, select(broadcastInDim(isPadding, y.shape(), indexAxes), 0, y));
}

Outputs lowerGatherElements(Node& node) {
  Tensor x = node.getInput(0);
  int64_t axis = node.getAxis(x);
  return takeAlong(x, wrapIndices(node.getInput(1), x.dim(axis)), axis);
}

/// Whether the first element of each tuple equals the tuple's index along axis 0.
bool startsWithRow(Tensor tuples, int64_t rows) {
  return tuples.rank() >= 2 && tuples.dim(0) == rows && tuples.dim(-1) >= 2 &&
         isRowStartIndex(take(tuples, tuples.rank() - 1, 0), rows);
}

Outputs lowerGatherND(Node& node) {
  Tensor x = node.getInput(0);
  Tensor tuples = node.getInput(1);
  int64_t batchRank = node.getInt("batch_dims", 0);
  require(batchRank >= 0 && batchRank < tuples.rank() && batchRank + tuples.dim(-1) <= x.rank() &&
              x.shape().take_front(batchRank) == tuples.shape().take_front(batchRank),
          "the indices {} are incompatible with the data {} and batch_dims {}", tuples.shape(),
          x.shape(), batchRank);
  if (batchRank == 0 && x.rank() > 0 && startsWithRow(tuples, x.dim(0)) &&
      !evaluateStatic(tuples)) {
    SmallVector<Tensor> others;
    for (int64_t at : makeRange(1, tuples.dim(-1)))
      others.push_back(take(tuples, tuples.rank() - 1, at));
    tuples = stack(others, tuples.rank() - 1);
    batchRank = 1;
  }
  IntArrayRef indexed = x.shape().slice(batchRank, tuples.dim(-1));
  IntArrayRef trailingShape = x.shape().drop_front(batchRank + indexed.size());
  Tensor offsets = linearizeIndexTuples(tuples, indexed);
  if (batchRank == 0)
    return gatherAxisZero(reshape(x, concatDims(countElements(indexed), trailingShape)), offsets);
  IntVector grouped = {countElements(x.shape().take_front(batchRank)), countElements(indexed)};
  return gatherPerRow(reshape(x, concatDims(grouped, trailingShape)), offsets, batchRank);
}

/// Comparing each index with every position keeps the rows independent, and needs no scatter in
/// either pass. It is cheaper unless there are many indices and many positions.
bool isOneHotCheap(Tensor indices, int64_t axis, int64_t size) {
  constexpr int64_t maxPassCount = 32;
  constexpr int64_t maxMaskElements = 1 << 20;
  return indices.dim(axis) <= maxPassCount ||
         indices.size() <= maxMaskElements / std::max<int64_t>(size, 1);
}

Tensor putAlong(Combiner combiner, Tensor x, Tensor indices, Tensor updates, int64_t axis) {
  Tensor offsets = linearizeAxisIndices(x.shape(), indices, axis);
  if (!isOneHotCheap(indices, axis, x.dim(axis)) || x.element() == Element::Bool ||
      dropDims(indices.shape(), axis) != dropDims(x.shape(), axis))
    return reshape(scatterAxisZero(combiner, reshape(x, x.size()), offsets, updates), x.shape());

  // Axis `axis` runs over the updates, and the next axis over their destinations.
  Tensor mask = oneHot(indices, axis + 1, x.dim(axis));
  Tensor candidates = broadcast(updates, mask.shape(), axis + 1);
  if (combiner != Combiner::Replace) {
    Tensor identity = x.builder().splat(getIdentity(combiner, x.element()), {}, x.element());
    return reduce(combiner, concat({unsqueeze(x, axis), select(mask, candidates, identity)}, axis),
                  axis);
  }
  Tensor order = makeLinearIndices(x.builder(), mask.shape(), axis);
  Tensor last = reduce(Combiner::Max, select(mask, order, -1), axis);
  return select(last < 0, x,
                sum(select(equal(order, unreduce(last, mask, axis)), candidates, 0), axis));
}

Outputs lowerScatterElements(Node& node) {
  Tensor x = node.getInput(0);
  int64_t axis = node.getAxis(x);
  return putAlong(getCombiner(node), x, wrapIndices(node.getInput(1), x.dim(axis)),
                  node.getInput(2), axis);
}

Outputs lowerScatterND(Node& node) {
  Tensor x = node.getInput(0);
  Tensor tuples = node.getInput(1);
  require(tuples.dim(-1) <= x.rank(),
          "the indices {} have more components than the data {} has axes", tuples.shape(),
          x.shape());
  IntArrayRef indexed = x.shape().take_front(tuples.dim(-1));
  Tensor table =
      reshape(x, concatDims(countElements(indexed), x.shape().drop_front(indexed.size())));
  return reshape(scatterAxisZero(getCombiner(node), table, linearizeIndexTuples(tuples, indexed),
                                 node.getInput(2)),
                 x.shape());
}

Outputs lowerTensorScatter(Node& node) {
  Tensor cache = node.getInput(0);
  Tensor update = node.getInput(1);
  int64_t axis = node.getAxis(cache);
  Tensor at = node.builder.iota(update.shape(), axis, Element::I64);
  if (node.hasInput(2)) at = at + broadcastInDim(node.getInput(2), update.shape(), 0);
  if (node.getChoice("mode", {"linear", "circular"}) == "circular") at = at % cache.dim(axis);
  return putAlong(Combiner::Replace, cache, wrapIndices(at, cache.dim(axis)), update, axis);
}

Outputs lowerMaxUnpool(Node& node) {
  Tensor x = node.getInput(0);
  IntVector windowShape = node.getInts("kernel_shape");
  auto count = std::ssize(windowShape);
  IntVector strides = node.getInts("strides", IntVector(count, 1));
  IntVector pads = node.getInts("pads", IntVector(2 * count, 0));
  require(x.rank() == count + 2 && std::ssize(strides) == count && std::ssize(pads) == 2 * count,
          "kernel_shape {}, strides {} and pads {} do not match the rank of the input {}",
          windowShape, strides, pads, x.shape());
  Shape shape(x.shape());
  for (int64_t at : makeRange(0, count))
    shape[at + 2] =
        (shape[at + 2] - 1) * strides[at] + windowShape[at] - pads[at] - pads[at + count];
  Tensor y = scatter(Combiner::Replace, node.builder.full(0, countElements(shape)),
                     wrapIndices(node.getInput(1), countElements(shape)), x, 0);
  // The indices refer to the inferred shape, even if a larger one is requested.
  return pad(reshape(y, shape), 0, node.hasInput(2) ? node.getConstantInts(2) : shape,
             IntVector(x.rank(), 0), IntVector(x.rank(), 1));
}

Outputs lowerOneHot(Node& node) {
  Tensor indices = toInteger(node.getInput(0));
  int64_t depth = node.getConstantInt(1);
  if (node.getVersion() >= 11) indices = select(indices < 0, indices + depth, indices);
  Tensor mask = oneHot(indices, wrapAxis(node.getInt("axis"), indices.rank() + 1), depth);
  Tensor values = reshape(node.getInput(2), 2);
  return OnnxValue(select(mask, take(values, 0, 1), take(values, 0, 0)), node.getType(2));
}

Outputs lowerReverseSequence(Node& node) {
  Tensor x = node.getInput(0);
  int64_t time = wrapAxis(node.getInt("time_axis"), x.rank());
  Tensor t = node.builder.iota(x.shape(), time, Element::I64);
  Tensor length =
      broadcastInDim(node.getInput(1), x.shape(), wrapAxis(node.getInt("batch_axis"), x.rank()));
  return takeAlong(x, wrapIndices(select(t < length, length - 1 - t, t), x.dim(time)), time);
}

/// Each pass finds the best element that comes after the previous one in the order.
Outputs lowerTopK(Node& node) {
  constexpr int64_t maxK = 4096;
  Tensor x = node.getInput(0);
  int64_t axis = node.getAxis(x);
  int64_t k = node.hasInput(1) ? node.getConstantInt(1) : node.getInt("k");
  require(k >= 0 && k <= std::min(x.dim(axis), maxK),
          "cannot take {} elements along axis {} of {}; the maximum is {}", k, axis, x.shape(),
          std::min(x.dim(axis), maxK));
  bool largest = node.getInt("largest", 1) != 0;
  Combiner best = largest ? Combiner::Max : Combiner::Min;
  Tensor worst = node.builder.splat(getIdentity(best, x.element()), {}, x.element());
  Tensor position = makeLinearIndices(node.builder, x.shape(), axis);
  Tensor isCandidate = node.builder.full(1, x.shape(), Element::Bool);
  SmallVector<Tensor> selected = {sliceAxis(position, axis, 0, 0)};
  while (std::ssize(selected) <= k) {
    Tensor value = unreduce(reduce(best, select(isCandidate, x, worst), axis), x, axis);
    Tensor ties = equal(x, value);
    Tensor index =
        reduce(Combiner::Min, select(isCandidate & ties, position, x.dim(axis) - 1), axis);
    isCandidate =
        (largest ? x < value : x > value) | (ties & (position > unreduce(index, x, axis)));
    selected.push_back(unsqueeze(index, axis));
  }
  Tensor indices = toInteger(concat(selected, axis));
  return {takeAlong(x, indices, axis), OnnxValue(indices, DataType::Int64)};
}

}  // namespace

Tensor wrapIndices(Tensor indices, int64_t size) {
  Builder& builder = indices.builder();
  require(indices.element() == Element::I64, "the indices {} must have an integer type",
          indices.shape());
  if (std::optional<Array> constant = evaluateStatic(indices)) {
    for (Scalar& index : constant->values) {
      require(index.integer >= -size && index.integer < size,
              "the index {} is out of range for an axis of size {}", index.integer, size);
      if (index.integer < 0) index.integer += size;
    }
    return builder.constant(*constant);
  }
  Tensor checked = builder.create<CheckOp>(indices.shape(), Element::I64, indices.value(), size);
  return select(checked < 0, checked + size, checked);
}

Tensor takeAlong(Tensor x, Tensor indices, int64_t axis) {
  Tensor offsets = linearizeAxisIndices(x.shape(), indices, axis);
  int64_t size = x.dim(axis);
  if (!isOneHotCheap(indices, axis, size)) return gatherAxisZero(reshape(x, x.size()), offsets);
  Tensor mask = oneHot(indices, axis + 1, size);
  Tensor piece = slice(x, replaceDim(indices.shape(), axis, size), IntVector(x.rank(), 0),
                       IntVector(x.rank(), 1));
  Combiner combiner = x.element() == Element::Bool ? Combiner::Max : Combiner::Add;
  return reduce(combiner, select(mask, broadcast(piece, mask.shape(), axis), 0), axis + 1);
}

OperatorGroup getIndexingOps() {
  const char* noShortBatchNote = "Indices that depend on the data rule out short batches";
  const char* manyIndicesNote =
      "More than 32 computed indices along a long axis rule out short batches";
  return {"Indexing",
          {{"Gather", lowerGather},
           {"GatherElements", lowerGatherElements, manyIndicesNote},
           {"GatherND", lowerGatherND},
           {"MaxUnpool", lowerMaxUnpool, noShortBatchNote},
           {"OneHot", lowerOneHot},
           {"ReverseSequence", lowerReverseSequence},
           {"Scatter", lowerScatterElements},
           {"ScatterElements", lowerScatterElements, manyIndicesNote},
           {"ScatterND", lowerScatterND, noShortBatchNote},
           {"TensorScatter", lowerTensorScatter, manyIndicesNote},
           {"TopK", lowerTopK, "K is at most 4,096, and each costs a pass over the input"}}};
}

}  // namespace onnxc::lower
