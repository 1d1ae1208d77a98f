// The indices are ordinary tensor ops, so every target computes them inside the program.
#include "compiler/packing/TokenPacking.h"

#include "compiler/transforms/Slicer.h"
#include "dialects/layer/Math.h"

namespace onnxc::layer {
namespace {

/// [size, the shape of `x` without that dimension]
Tensor extractDimension(Tensor x, SubAxis subAxis, int64_t size) {
  Tensor split = reshape(x, splitSubAxis(x.shape(), subAxis, size));
  return reshape(moveAxis(split, subAxis.axis + 1, 0),
                 concatDims(size, replaceDim(x.shape(), subAxis.axis, x.dim(subAxis.axis) / size)));
}

Tensor insertDimension(Tensor x, SubAxis subAxis) {
  int64_t size = x.dim(0), axis = subAxis.axis;
  Shape shape = replaceDim(x.shape().drop_front(), axis, x.dim(axis + 1) * size);
  Shape split = dropDims(splitSubAxis(shape, subAxis, size), axis + 1);
  return reshape(moveAxis(reshape(x, concatDims(size, split)), 0, axis + 1), shape);
}

/// The positions' sub-axis once the rows are gone.
SubAxis getPositionInRow(TokenAxes axes, int64_t rowCount) {
  auto [row, position] = axes;
  if (row.axis == position.axis && row.inner < position.inner) position.inner /= rowCount;
  return position;
}

/// Along the last axis. It is quadratic, as the attention mask is, but needs no serial kernel.
Tensor sumPreceding(Tensor x) {
  Builder& builder = x.builder();
  Shape shape = concatDims(x.shape(), x.dim(-1));
  Tensor precedes = builder.iota(shape, x.rank()) < builder.iota(shape, x.rank() - 1);
  return sum(select(precedes, broadcast(x, shape, x.rank() - 1), 0), x.rank());
}

/// `x` where `mask`, which has its leading axes, and else zero.
Tensor maskLeadingAxes(Tensor x, Tensor mask) {
  return select(broadcastInDim(mask, x.shape(), makeRange(0, mask.rank())), x, 0);
}

}  // namespace

Shape TokenGrid::getPackedShape(ShapeRef padded, TokenAxes axes) const {
  Shape shape(padded);
  shape[axes.row.axis] /= rowCount;
  shape[axes.position.axis] *= rowCount;
  return shape;
}

Tensor TokenGrid::moveTokensFirst(Tensor x, TokenAxes axes) const {
  SubAxis position = getPositionInRow(axes, rowCount);
  ++position.axis;
  return moveAxis(extractDimension(extractDimension(x, axes.row, rowCount), position, length), 0,
                  1);
}

Tensor TokenGrid::moveTokensBack(Tensor x, TokenAxes axes) const {
  SubAxis position = getPositionInRow(axes, rowCount);
  ++position.axis;
  return insertDimension(insertDimension(moveAxis(x, 1, 0), position), axes.row);
}

TokenPacking::TokenPacking(Tensor isLive, Tensor isValidRow) : grid{isLive.dim(0), isLive.dim(1)} {
  Builder& builder = isLive.builder();
  ShapeRef shape = isLive.shape();
  int64_t capacity = isLive.size();
  isValidRow = broadcast(isValidRow, shape, 1);
  isLive = materialize(isLive & isValidRow);
  Tensor rowCounts = sum(toFloat(isLive), 1);
  count = materialize(toInteger(sum(rowCounts)));
  Tensor lastEnd = reduce(Combiner::Max, select(isLive, builder.iota(shape, 1) + 1, 1), 1);
  ends = materialize(toInteger(lastEnd));

  Tensor ranks = broadcast(sumPreceding(rowCounts), shape, 1) + sumPreceding(toFloat(isLive));
  Tensor gridSlots = materialize(toInteger(select(isLive, ranks, capacity - 1)));
  slots = reshape(gridSlots, capacity);
  outputSlots = reshape(
      materialize(select(isValidRow, gridSlots, broadcast(take(gridSlots, 0, 0), shape, 0))),
      capacity);

  Tensor tokens = builder.iota(capacity, 0);
  Tensor first = reduce(Combiner::Min, select(reshape(isLive, capacity), tokens, capacity - 1), 0);
  Tensor scattered =
      scatter(Combiner::Replace, broadcast(toInteger(first), capacity + 1, 0),
              reshape(toInteger(select(isLive, ranks, capacity)), capacity), toInteger(tokens), 0);
  sources = sliceAxis(scattered, 0, 0, capacity);
}

Tensor TokenPacking::pack(Tensor x, TokenAxes axes, bool isActivation) const {
  Tensor tokens = grid.moveTokensFirst(x, axes);
  if (isActivation) tokens = maskLeadingAxes(tokens, getLengthMask());
  Shape flatShape = concatDims(slots.size(), tokens.shape().drop_front(2));
  Tensor packed = permute(reshape(tokens, flatShape), sources, slots);
  if (x.isFloat())
    packed = detach(packed, maskLeadingAxes(packed, prefixMask(count, slots.size())));
  return insertDimension(packed, getPositionInRow(axes, grid.rowCount));
}

Tensor TokenPacking::gatherSlots(Tensor x, TokenAxes axes, Tensor indices) const {
  Tensor packed = extractDimension(x, getPositionInRow(axes, grid.rowCount), slots.size());
  packed = maskLeadingAxes(packed, prefixMask(count, slots.size()));
  return reshape(permute(packed, indices, sources),
                 concatDims({grid.rowCount, grid.length}, packed.shape().drop_front()));
}

Tensor TokenPacking::unpack(Tensor x, TokenAxes axes) const {
  return grid.moveTokensBack(maskLeadingAxes(gatherSlots(x, axes, slots), getLengthMask()), axes);
}

Tensor TokenPacking::unpackOutput(Tensor x, TokenAxes axes) const {
  return grid.moveTokensBack(gatherSlots(x, axes, outputSlots), axes);
}

}  // namespace onnxc::layer
