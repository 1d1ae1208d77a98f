// Lowers convolutions and pooling operators.
#include "compiler/onnx_to_layer/WindowOps.h"

namespace onnxc::lower {

static StringRef getPaddingMode(Node& node) {
  return node.getChoice("auto_pad", {"NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"});
}

/// The part of the `total` padding that precedes the image.
static int64_t getLeadingPadding(Node& node, int64_t total) {
  total = std::max<int64_t>(total, 0);
  return getPaddingMode(node) == "SAME_UPPER" ? total / 2 : total - total / 2;
}

ShapeRef getSpatialShape(Tensor x) {
  require(x.rank() >= 3, "expected [batch, channels, ...], not {}", x.shape());
  return x.shape().drop_front(2);
}

SlidingWindows::SlidingWindows(Node& node, IntArrayRef kernelShape)
    : kernelShape(kernelShape),
      strides(node.getInts("strides", IntVector(rank(), 1))),
      dilations(node.getInts("dilations", IntVector(rank(), 1))) {
  IntVector pads(2 * rank(), 0);
  if (getPaddingMode(node) == "NOTSET") pads = node.getInts("pads", pads);
  auto isValid = [](int64_t value) { return value > 0 && value < INT32_MAX; };
  require(llvm::all_equal({kernelShape.size(), strides.size(), dilations.size()}) &&
              pads.size() == 2 * kernelShape.size() &&
              all_of(concatDims(kernelShape, strides, dilations), isValid),
          "the kernel shape {}, strides {}, dilations {} and pads {} must be of one rank, and all "
          "but the pads positive",
          kernelShape, strides, dilations, pads);
  low = IntVector(IntArrayRef(pads).take_front(rank()));
  high = IntVector(IntArrayRef(pads).take_back(rank()));
}

SlidingWindows::SlidingWindows(Node& node, IntArrayRef image, IntArrayRef kernelShape)
    : SlidingWindows(node, kernelShape) {
  require(image.size() == kernelShape.size(),
          "the kernel shape {} must have the rank of the spatial shape {}", kernelShape, image);
  this->image = IntVector(image);
  for (int64_t axis : makeRange(0, rank())) {
    int64_t stride = strides[axis];
    if (getPaddingMode(node).starts_with("SAME")) {
      int64_t covered = (divideCeilSigned(image[axis], stride) - 1) * stride + getDilatedSize(axis);
      low[axis] = getLeadingPadding(node, covered - image[axis]);
      high[axis] = covered - image[axis] - low[axis];
    }
    int64_t slack = low[axis] + image[axis] + high[axis] - getDilatedSize(axis);
    int64_t count = llvm::divideFloorSigned(slack, stride) + 1;
    // A partial last window counts only if it starts before the trailing padding.
    if (node.getFlag("ceil_mode") && getPaddingMode(node) == "NOTSET" && slack % stride != 0 &&
        count * stride < low[axis] + image[axis])
      ++count;
    require(count > 0, "the kernel shape {} is larger than the spatial shape {} with its padding",
            kernelShape, image);
    outputShape.push_back(count);
  }
}

Tensor SlidingWindows::unfoldInput(Tensor x, double fill) const {
  IntVector trailing;
  for (int64_t axis : makeRange(0, rank()))
    trailing.push_back(std::max<int64_t>(
        (outputShape[axis] - 1) * strides[axis] + getDilatedSize(axis) - image[axis] - low[axis],
        0));
  Tensor padded = padEdges(x, fill, concatDims({0, 0}, low), concatDims({0, 0}, trailing));
  return unfold(padded, outputShape, kernelShape, strides, dilations);
}

/// The windows of the convolution whose input gradient a ConvTranspose is.
struct TransposedWindows : SlidingWindows {
  TransposedWindows(Node& node, IntArrayRef input, IntArrayRef kernelShape)
      : SlidingWindows(node, kernelShape) {
    IntVector extra = node.getInts("output_padding", IntVector(rank(), 0));
    IntVector requestedShape(IntArrayRef(node.getInts("output_shape", {})).take_back(rank()));
    require(input.size() == kernelShape.size() && extra.size() == kernelShape.size() &&
                (requestedShape.empty() || requestedShape.size() == kernelShape.size()),
            "the kernel shape {}, spatial shape {}, output_padding {} and output_shape {} must be "
            "of one rank",
            kernelShape, input, extra, requestedShape);
    for (int64_t axis : makeRange(0, rank())) {
      int64_t full = (input[axis] - 1) * strides[axis] + getDilatedSize(axis) + extra[axis];
      if (requestedShape.empty() && !getPaddingMode(node).starts_with("SAME")) {
        image.push_back(full - low[axis] - high[axis]);
        continue;
      }
      image.push_back(requestedShape.empty() ? input[axis] * strides[axis] : requestedShape[axis]);
      low[axis] = getLeadingPadding(node, full - image.back());
    }
  }
};

namespace {

//===- Convolutions ---------------------------------------------------------------------------===//

ConvGeometry getConvGeometry(Node& node, const SlidingWindows& windows) {
  return {windows.strides, windows.dilations, windows.low, node.getInt("group")};
}

Tensor convolve(Node& node, Tensor x, Tensor w) {
  SlidingWindows windows(node, getSpatialShape(x), getSpatialShape(w));
  return conv(ConvRole::Forward, x, w, concatDims({x.dim(0), w.dim(0)}, windows.outputShape),
              getConvGeometry(node, windows));
}

Outputs lowerConv(Node& node) {
  return addBias(convolve(node, node.getInput(0), node.getInput(1)), node.getOptionalInput(2));
}

Outputs lowerConvTranspose(Node& node) {
  Tensor x = node.getInput(0);
  Tensor w = node.getInput(1);
  TransposedWindows windows(node, getSpatialShape(x), getSpatialShape(w));
  Shape shape = concatDims({x.dim(0), w.dim(1) * node.getInt("group")}, windows.image);
  return addBias(conv(ConvRole::InputGradient, x, w, shape, getConvGeometry(node, windows)),
                 node.getOptionalInput(2));
}

/// A scale or zero point of the weights: one value, or one for each filter.
Tensor broadcastPerFilter(Tensor values, Tensor like, int64_t axis) {
  return values.size() == 1 ? reshape(values, {}) : broadcastInDim(values, like.shape(), axis);
}

Tensor convolveCentered(Node& node, Tensor x, Tensor w, size_t xZero, size_t wZero) {
  if (node.hasInput(xZero)) x = x - convert(node.getScalar(xZero), x.element());
  if (node.hasInput(wZero))
    w = w - broadcastPerFilter(convert(node.getInput(wZero), w.element()), w, 0);
  return convolve(node, x, w);
}

Outputs lowerConvInteger(Node& node) {
  return OnnxValue(convolveCentered(node, node.getInput(0), node.getInput(1), 2, 3),
                   DataType::Int32);
}

Outputs lowerQLinearConv(Node& node) {
  Tensor sums = convolveCentered(node, node.getInput(0), node.getInput(3), 2, 5);
  Tensor y = detach(toFloat(addBias(sums, node.getOptionalInput(8))),
                    convolveCentered(node, node.getFloatInput(0), node.getFloatInput(3), 2, 5));
  return quantize(y * (node.getScalar(1) * broadcastPerFilter(node.getInput(4), y, 1)),
                  node.getScalar(6), toFloat(node.getScalar(7)), node.getType(7));
}

Outputs lowerCausalConvWithState(Node& node) {
  Tensor x = node.getInput(0);
  Tensor w = node.getInput(1);
  int64_t stateLength = w.dim(2) - 1;
  Tensor past =
      node.hasInput(3) ? node.getInput(3) : node.builder.full(0, {x.dim(0), x.dim(1), stateLength});
  Tensor all = concat({past, x}, 2);
  Tensor y = addBias(conv(ConvRole::Forward, all, w, x.shape(), {{1}, {1}, {0}, x.dim(1)}),
                     node.getOptionalInput(2));
  if (node.getChoice("activation", {"none", "silu", "swish"}) != "none") y = y * sigmoid(y);
  return {y, sliceAxis(all, 2, x.dim(2), stateLength)};
}

Outputs lowerCol2Im(Node& node) {
  Tensor x = node.getInput(0);
  SlidingWindows windows(node, node.getConstantInts(1), node.getConstantInts(2));
  int64_t rank = windows.rank();
  IntVector leading = {x.dim(0), x.dim(1) / countElements(windows.kernelShape)};
  Tensor columns = reshape(x, concatDims(leading, windows.kernelShape, windows.outputShape));
  IntVector padded, low = {0, 0}, high = {0, 0};
  for (int64_t axis : makeRange(0, rank)) {
    padded.push_back(windows.low[axis] + windows.image[axis] + windows.high[axis]);
    low.push_back(-windows.low[axis]);
    high.push_back(-windows.high[axis]);
  }
  IntVector order = concatDims({0, 1}, windows.getKernelAxes(), makeRange(2, 2 + rank));
  Tensor y = fold(transpose(columns, order), concatDims(leading, padded), windows.strides,
                  windows.dilations);
  return padEdges(y, 0, low, high);
}

//===- Pools ----------------------------------------------------------------------------------===//

SlidingWindows getPoolWindows(Node& node) {
  return {node, getSpatialShape(node.getInput(0)), node.getInts("kernel_shape")};
}

/// True at each first maximum along `axes`: as in PyTorch, it gets all of the gradient.
Tensor isFirstMaximum(Tensor x, AxesRef axes) {
  return equal(makeLinearIndices(x.builder(), x.shape(), axes),
               unreduce(argExtreme(Combiner::Max, x, axes), x, axes));
}

Tensor reduceToFirstMaximum(Tensor x, AxesRef axes) {
  return detach(reduce(Combiner::Max, x, axes), sum(select(isFirstMaximum(x, axes), x, 0), axes));
}

Outputs lowerMaxPool(Node& node) {
  Tensor x = node.getInput(0);
  SlidingWindows windows = getPoolWindows(node);
  Tensor view = windows.unfoldInput(x, -infinity);
  Tensor y = reduceToFirstMaximum(view, windows.getKernelAxes());
  if (node.getOutputCount() < 2) return y;

  IntVector order = makeRange(0, x.rank());
  if (node.getFlag("storage_order")) std::reverse(order.begin() + 2, order.end());
  Tensor offsets =
      reshape(node.builder.iota(x.size(), 0, Element::I64), selectDims(x.shape(), order));
  Tensor selected = select(isFirstMaximum(view, windows.getKernelAxes()),
                           windows.unfoldInput(transpose(offsets, order), 0), 0);
  return {y, OnnxValue(sum(selected, windows.getKernelAxes()), DataType::Int64)};
}

Outputs lowerAveragePool(Node& node) {
  SlidingWindows windows = getPoolWindows(node);
  Tensor weight = node.builder.full(1, windows.outputShape);
  for (int64_t axis : makeRange(0, windows.rank())) {
    // What ceil_mode adds beyond the padding never counts.
    bool countsPads = node.getFlag("count_include_pad");
    int64_t begin = countsPads ? -windows.low[axis] : 0;
    int64_t end = windows.image[axis] + (countsPads ? windows.high[axis] : 0);
    std::vector<double> reciprocals;
    for (int64_t window : makeRange(0, windows.outputShape[axis])) {
      auto counted = count_if(makeRange(0, windows.kernelShape[axis]), [&](int64_t tap) {
        int64_t index =
            window * windows.strides[axis] + tap * windows.dilations[axis] - windows.low[axis];
        return index >= begin && index < end;
      });
      reciprocals.push_back(1.0 / static_cast<double>(counted));
    }
    weight = weight * broadcastInDim(node.builder.floats(reciprocals), windows.outputShape, axis);
  }
  return sum(windows.unfoldInput(node.getInput(0), 0), windows.getKernelAxes()) * weight;
}

Outputs lowerLpPool(Node& node) {
  SlidingWindows windows = getPoolWindows(node);
  return norm(windows.unfoldInput(node.getInput(0), 0), windows.getKernelAxes(),
              node.getFloat("p"));
}

template <typename Pool>
Tensor poolGlobally(Node& node, Pool pool) {
  Axes axes = makeRange(2, node.getInput(0).rank());
  return unsqueeze(pool(node.getInput(0), axes), axes);
}

Outputs lowerGlobalAveragePool(Node& node) { return poolGlobally(node, mean); }
Outputs lowerGlobalMaxPool(Node& node) { return poolGlobally(node, reduceToFirstMaximum); }

Outputs lowerGlobalLpPool(Node& node) {
  return poolGlobally(node,
                      [&](Tensor x, AxesRef axes) { return norm(x, axes, node.getFloat("p")); });
}

}  // namespace

OperatorGroup getWindowOps() {
  return {"Convolutions and pools",
          {{"AveragePool", lowerAveragePool},
           {"CausalConvWithState", lowerCausalConvWithState},
           {"Col2Im", lowerCol2Im},
           {"Conv", lowerConv},
           {"ConvInteger", lowerConvInteger},
           {"ConvTranspose", lowerConvTranspose},
           {"GlobalAveragePool", lowerGlobalAveragePool},
           {"GlobalLpPool", lowerGlobalLpPool},
           {"GlobalMaxPool", lowerGlobalMaxPool},
           {"LpPool", lowerLpPool},
           {"MaxPool", lowerMaxPool, "The first maximum of a window gets its gradient"},
           {"QLinearConv", lowerQLinearConv}}};
}

}  // namespace onnxc::lower
