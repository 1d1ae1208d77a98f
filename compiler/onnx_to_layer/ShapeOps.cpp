// Lowers the operators that create tensors from shapes, or rearrange elements statically.
#include <cmath>

#include "compiler/onnx_to_layer/Node.h"

namespace onnxc::lower {
namespace {

//===- Creating tensors -----------------------------------------------------------------------===//

Outputs lowerConstant(Node& node) {
  Builder& builder = node.builder;
  if (node.hasAttr("value_float")) return builder.full(node.getFloat("value_float"));
  if (node.hasAttr("value_floats")) return builder.floats(node.getFloats("value_floats"));
  if (node.hasAttr("value_int")) return builder.integer(node.getInt("value_int"));
  if (node.hasAttr("value_ints")) return builder.integers(node.getInts("value_ints"));
  require(node.hasAttr("value"),
          "string and sparse constants are not supported; expected a dense numeric value");
  return node.getTensor("value");
}

Outputs lowerConstantOfShape(Node& node) {
  OnnxValue value =
      node.hasAttr("value") ? node.getTensor("value") : OnnxValue(node.builder.full(0));
  return OnnxValue(broadcastInDim(reshape(value.tensor, {}), node.getConstantInts(0), {}),
                   value.type);
}

Outputs lowerRange(Node& node) {
  auto getNumber = [&](size_t index) { return node.getConstantFloat(index); };
  double steps = std::max(std::ceil((getNumber(1) - getNumber(0)) / getNumber(2)), 0.0);
  require(steps < 0x1p48, "the range from {} to {} with step {} has too many elements",
          getNumber(0), getNumber(1), getNumber(2));
  Tensor index = node.builder.iota(static_cast<int64_t>(steps), 0, node.getInput(0).element());
  return node.getScalar(0) + index * node.getScalar(2);
}

/// Each element's column minus its row, for the matrices in the last two axes.
Tensor getDiagonalOffsets(Tensor x) {
  require(x.rank() >= 2, "expected matrices, not {}", x.shape());
  IntArrayRef matrix = x.shape().take_back(2);
  return x.builder().iota(matrix, 1) - x.builder().iota(matrix, 0);
}

Outputs lowerEyeLike(Node& node) {
  DataType type = node.getDataType("dtype", node.getType(0));
  Tensor eye = castTo(equal(getDiagonalOffsets(node.getInput(0)), node.getInt("k")), type);
  return OnnxValue(tieShape(eye, shapeTensor(node.getInput(0))), type);
}

Outputs lowerTrilu(Node& node) {
  Tensor x = node.getInput(0);
  Tensor k = node.hasInput(1) ? toFloat(node.getScalar(1)) : node.builder.full(0);
  Tensor offsets = getDiagonalOffsets(x);
  return select(node.getFlag("upper") ? offsets >= k : offsets <= k, x, 0);
}

/// An index that may be negative, wrapped and clamped to [low, high].
int64_t clampIndex(int64_t position, int64_t size, int64_t low, int64_t high) {
  return std::max(low, std::min(position < 0 ? position + size : position, high));
}

Outputs lowerShape(Node& node) {
  Tensor x = node.getInput(0);
  auto bound = [&](int64_t axis) { return clampIndex(axis, x.rank(), 0, x.rank()); };
  int64_t start = bound(node.getInt("start", 0));
  int64_t end = std::max(start, bound(node.getInt("end", x.rank())));
  return OnnxValue(sliceAxis(shapeTensor(x), 0, start, end - start), DataType::Int64);
}

Outputs lowerSize(Node& node) {
  Tensor x = node.getInput(0);
  Tensor total = node.builder.integer(1);
  for (int64_t axis : makeRange(0, x.rank())) total = total * extent(x, axis);
  return OnnxValue(total, DataType::Int64);
}

//===- Rearranging elements -------------------------------------------------------------------===//

Outputs lowerIdentity(Node& node) { return node.inputs[0]; }

Outputs lowerReshape(Node& node) {
  Tensor x = node.getInput(0);
  Shape shape = node.getConstantInts(1);
  for (auto [axis, size] : enumerate(shape))
    if (size == 0 && !node.getFlag("allowzero")) size = x.dim(static_cast<int64_t>(axis));
  if (int64_t* inferred = llvm::find(shape, -1); inferred != shape.end()) {
    int64_t others = countElements(dropDims(shape, inferred - shape.begin()));
    require(others > 0 && x.size() % others == 0, "cannot reshape {} to {}", x.shape(), shape);
    *inferred = x.size() / others;
  }
  return reshape(x, shape);
}

Outputs lowerFlatten(Node& node) {
  Tensor x = node.getInput(0);
  return flatten(x, node.getInt("axis") == x.rank() ? x.rank() : node.getAxis(x));
}

Outputs lowerSqueeze(Node& node) {
  Tensor x = node.getInput(0);
  Axes axes = wrapAxes(node.getIntList("axes", 1), x.rank());
  if (axes.empty())
    return reshape(x, filter_to_vector(x.shape(), [](int64_t size) { return size != 1; }));
  require(countElements(selectDims(x.shape(), axes)) == 1, "the axes {} of {} are not of size 1",
          axes, x.shape());
  return reshape(x, dropDims(x.shape(), axes));
}

Outputs lowerUnsqueeze(Node& node) {
  Axes axes = node.getIntList("axes", 1);
  return unsqueeze(node.getInput(0), wrapAxes(axes, node.getInput(0).rank() + std::ssize(axes)));
}

Outputs lowerTranspose(Node& node) {
  Tensor x = node.getInput(0);
  return transpose(x, node.getInts("perm", to_vector(llvm::reverse(makeRange(0, x.rank())))));
}

Outputs lowerExpand(Node& node) {
  Tensor x = node.getInput(0);
  return broadcastTo(x, broadcastShapes(x.shape(), node.getConstantInts(1)));
}

Outputs lowerTile(Node& node) {
  Tensor x = node.getInput(0);
  IntVector repeats = node.getConstantInts(1);
  require(std::ssize(repeats) == x.rank(), "cannot tile {} by {}", x.shape(), repeats);
  for (int64_t axis : makeRange(0, x.rank())) {
    if (repeats[axis] == 1) continue;
    IntVector sizes = {repeats[axis], x.dim(axis)};
    x = reshape(broadcast(x, replaceDim(x.shape(), axis, sizes), axis),
                replaceDim(x.shape(), axis, countElements(sizes)));
  }
  return x;
}

Outputs lowerConcat(Node& node) {
  return concat(node.getAllInputs(), node.getAxis(node.getInput(0), 1));
}

Outputs lowerSplit(Node& node) {
  Tensor x = node.getInput(0);
  int64_t axis = node.getAxis(x);
  IntVector sizes = node.getIntList("split", 1);
  if (sizes.empty()) {
    auto pieceCount = static_cast<int64_t>(node.getOutputCount());
    int64_t partSize = divideCeilSigned(x.dim(axis), pieceCount);
    for (int64_t piece : makeRange(0, pieceCount))
      sizes.push_back(std::clamp<int64_t>(x.dim(axis) - piece * partSize, 0, partSize));
  }
  return splitAlong(x, axis, sizes);
}

Outputs lowerSlice(Node& node) {
  Tensor x = node.getInput(0);
  IntVector starts = node.getIntList("starts", 1);
  IntVector ends = node.getIntList("ends", 2);
  Axes axes = wrapAxes(node.getIntList("axes", 3, makeRange(0, std::ssize(starts))), x.rank());
  IntVector steps = node.getIntList("steps", 4, IntVector(starts.size(), 1));
  require(llvm::all_equal({starts.size(), ends.size(), axes.size(), steps.size()}) &&
              !is_contained(steps, 0),
          "cannot slice the axes {} from {} to {} by {}", axes, starts, ends, steps);
  for (auto [axis, start, end, step] : zip(axes, starts, ends, steps)) {
    int64_t size = x.dim(axis);
    if (size == 0) continue;
    step = std::clamp(step, -size, size);
    int64_t first = clampIndex(start, size, 0, step > 0 ? size : size - 1);
    int64_t stop = step > 0 ? clampIndex(end, size, 0, size) : clampIndex(end, size, -1, size);
    int64_t count = std::max<int64_t>(divideCeilSigned(stop - first, step), 0);
    x = step > 0 ? sliceAxis(x, axis, first, count, step)
                 : reverse(sliceAxis(x, axis, first + (count - 1) * step, count, -step), axis);
  }
  return x;
}

/// The index in [0, size) that supplies the element at `index`, which may be out of range.
int64_t getPaddingSource(StringRef mode, int64_t index, int64_t size) {
  if (mode == "edge" || size == 1) return std::clamp<int64_t>(index, 0, size - 1);
  if (mode == "wrap") return llvm::mod(index, size);
  return size - 1 - std::abs(llvm::mod(index, 2 * (size - 1)) - (size - 1));
}

Outputs lowerPad(Node& node) {
  Tensor x = node.getInput(0);
  IntVector pads = node.getIntList("pads", 1);
  Axes axes = wrapAxes(node.getIntList("axes", 3, makeRange(0, x.rank())), x.rank());
  require(pads.size() == 2 * axes.size(), "the pads {} must have two entries for each of {} axes",
          pads, axes.size());
  IntVector low(x.rank(), 0), high(x.rank(), 0);
  for (auto [index, axis] : enumerate(axes))
    std::tie(low[axis], high[axis]) = std::pair(pads[index], pads[index + axes.size()]);

  StringRef mode = node.getChoice("mode", {"constant", "reflect", "edge", "wrap"});
  bool hasFill = node.hasInput(2) && node.getInput(2).size() > 0;
  Tensor padded =
      padEdges(x, hasFill ? Operand(node.getScalar(2)) : node.getFloat("value", 0), low, high);
  if (mode == "constant" || padded.size() == 0) return padded;
  for (int64_t axis : axes) {
    // Negative pads crop first, and what is left supplies the padding.
    int64_t first = std::max<int64_t>(-low[axis], 0);
    int64_t croppedSize = x.dim(axis) - first + std::min<int64_t>(high[axis], 0);
    require(croppedSize > 0,
            "the pads {} crop all of axis {}, so mode \"{}\" has no elements to copy", pads, axis,
            mode.str());
    IntVector sources;
    for (int64_t index : makeRange(0, padded.dim(axis)))
      sources.push_back(first + getPaddingSource(mode, index - low[axis] - first, croppedSize));
    x = gather(x, node.builder.integers(sources), axis);
  }
  return x;
}

Outputs lowerCenterCropPad(Node& node) {
  Tensor x = node.getInput(0);
  Axes axes = wrapAxes(node.getInts("axes", makeRange(0, x.rank())), x.rank());
  IntVector sizes = node.getConstantInts(1);
  require(sizes.size() == axes.size(), "the shape {} must have one size for each of the axes {}",
          sizes, axes);
  IntVector low(x.rank(), 0), high(x.rank(), 0);
  for (auto [axis, size] : zip(axes, sizes)) {
    low[axis] = (size - x.dim(axis)) / 2;
    high[axis] = size - x.dim(axis) - low[axis];
  }
  return padEdges(x, 0, low, high);
}

/// The block size, and the four sizes of an image.
std::array<int64_t, 5> getBlockGeometry(Node& node) {
  Tensor x = node.getInput(0);
  int64_t block = node.getInt("blocksize");
  require(x.rank() == 4 && block > 0,
          "expected a positive blocksize and a 4-D input, not {} and {}", block, x.shape());
  return {block, x.dim(0), x.dim(1), x.dim(2), x.dim(3)};
}

Outputs lowerDepthToSpace(Node& node) {
  auto [b, n, c, h, w] = getBlockGeometry(node);
  c = c / b / b;
  Tensor y = node.getChoice("mode", {"DCR", "CRD"}) == "DCR"
                 ? transpose(reshape(node.getInput(0), {n, b, b, c, h, w}), {0, 3, 4, 1, 5, 2})
                 : transpose(reshape(node.getInput(0), {n, c, b, b, h, w}), {0, 1, 4, 2, 5, 3});
  return reshape(y, {n, c, h * b, w * b});
}

Outputs lowerSpaceToDepth(Node& node) {
  auto [b, n, c, h, w] = getBlockGeometry(node);
  Tensor y = transpose(reshape(node.getInput(0), {n, c, h / b, b, w / b, b}), {0, 3, 5, 1, 2, 4});
  return reshape(y, {n, c * b * b, h / b, w / b});
}

}  // namespace

Tensor flatten(Tensor x, int64_t axis) {
  return reshape(
      x, {countElements(x.shape().take_front(axis)), countElements(x.shape().drop_front(axis))});
}

Tensor padAxis(Tensor x, double fill, int64_t axis, int64_t low, int64_t high) {
  IntVector zeros(x.rank(), 0);
  return padEdges(x, fill, replaceDim(zeros, axis, low), replaceDim(zeros, axis, high));
}

Tensor repeatElements(Tensor x, int64_t axis, int64_t count) {
  return reshape(broadcast(x, replaceDim(x.shape(), axis, {x.dim(axis), count}), axis + 1),
                 replaceDim(x.shape(), axis, x.dim(axis) * count));
}

Outputs splitAlong(Tensor x, int64_t axis, IntArrayRef sizes) {
  Outputs slices;
  int64_t start = 0;
  for (int64_t size : sizes) {
    slices.emplace_back(sliceAxis(x, axis, start, size));
    start += size;
  }
  require(start == x.dim(axis), "the split sizes {} do not add up to axis {} of {}", sizes, axis,
          x.shape());
  return slices;
}

OperatorGroup getShapeOps() {
  return {"Shapes",
          {{"CenterCropPad", lowerCenterCropPad},
           {"Concat", lowerConcat},
           {"Constant", lowerConstant, "Not strings or sparse tensors"},
           {"ConstantOfShape", lowerConstantOfShape},
           {"DepthToSpace", lowerDepthToSpace},
           {"Expand", lowerExpand},
           {"EyeLike", lowerEyeLike},
           {"Flatten", lowerFlatten},
           {"Identity", lowerIdentity},
           {"Pad", lowerPad},
           {"Range", lowerRange},
           {"Reshape", lowerReshape},
           {"Shape", lowerShape},
           {"Size", lowerSize},
           {"Slice", lowerSlice},
           {"SpaceToDepth", lowerSpaceToDepth},
           {"Split", lowerSplit},
           {"Squeeze", lowerSqueeze},
           {"Tile", lowerTile},
           {"Transpose", lowerTranspose},
           {"Trilu", lowerTrilu},
           {"Unsqueeze", lowerUnsqueeze}}};
}

}  // namespace onnxc::lower
