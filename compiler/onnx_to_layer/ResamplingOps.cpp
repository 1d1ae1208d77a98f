// Lowers the operators that interpolate an image, at constant or computed coordinates.
#include <cmath>

#include "compiler/onnx_to_layer/WindowOps.h"

namespace onnxc::lower {
namespace {

/// Keys's cubic kernel within a distance of 1, and from there to 2. `T` is a number or a tensor.
template <typename T>
T evaluateCubicNear(T d, double a) {
  return ((a + 2) * d - (a + 3)) * d * d + 1;
}

template <typename T>
T evaluateCubicFar(T d, double a) {
  return a * (((d - 5) * d + 8) * d - 4);
}

//===- Resize ---------------------------------------------------------------------------------===//

/// The resizing of one axis from `from` elements to `to`.
struct AxisResize {
  int64_t axis, from, to;
  double scale;
  double roiStart = 0, roiEnd = 1;
};

StringRef getCoordinateMode(Node& node) {
  return node.getChoice("coordinate_transformation_mode",
                        {"asymmetric", "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel",
                         "align_corners", "tf_half_pixel_for_nn", "tf_crop_and_resize"});
}

/// The input coordinate that an output position samples.
double getSourceCoordinate(Node& node, const AxisResize& s, int64_t position) {
  StringRef mode = getCoordinateMode(node);
  auto x = static_cast<double>(position);
  auto from = static_cast<double>(s.from);
  auto to = static_cast<double>(s.to);
  // The specification does not round the output's length; PyTorch and ONNX Runtime do.
  double length = node.program.isExact ? s.scale * from : to;
  if (mode == "asymmetric") return x / s.scale;
  if (mode == "tf_half_pixel_for_nn") return (x + 0.5) / s.scale;
  if (mode == "align_corners") return s.to == 1 ? 0 : x * (from - 1) / (length - 1);
  if (mode == "tf_crop_and_resize")
    return std::lerp(s.roiStart, s.roiEnd, s.to == 1 ? 0.5 : x / (length - 1)) * (from - 1);
  if (mode == "pytorch_half_pixel" && s.to == 1) return 0;
  double shift = mode == "half_pixel_symmetric" ? (from - to / s.scale) / 2 : 0;
  return shift + (x + 0.5) / s.scale - 0.5;
}

Tensor resizeNearest(Node& node, Tensor x, const AxisResize& s) {
  StringRef mode =
      node.getChoice("nearest_mode", {"floor", "ceil", "round_prefer_floor", "round_prefer_ceil"});
  double offset = mode.starts_with("round") ? 0.5 : 0;
  bool roundsUp = mode == "ceil" || mode == "round_prefer_floor";
  constexpr double tolerance = 1e-9;  // So that rounding error cannot break a tie.
  IntVector sources;
  bool repeats = s.to % s.from == 0;
  for (int64_t index : makeRange(0, s.to)) {
    double coordinate = getSourceCoordinate(node, s, index);
    coordinate = roundsUp ? std::ceil(coordinate - offset - tolerance)
                          : std::floor(coordinate + offset + tolerance);
    sources.push_back(std::clamp<int64_t>(std::llround(coordinate), 0, s.from - 1));
    repeats = repeats && sources.back() == index / (s.to / s.from);
  }
  if (repeats) return repeatElements(x, s.axis, s.to / s.from);
  return gather(x, node.builder.integers(sources), s.axis);
}

Tensor resizeInterpolated(Node& node, Tensor x, const AxisResize& s, bool isCubic) {
  double filterScale = node.getFlag("antialias") ? std::min(s.scale, 1.0) : 1;
  auto radius = static_cast<int64_t>(std::ceil((isCubic ? 2 : 1) / filterScale));
  double a = node.getFloat("cubic_coeff_a", -0.75);
  auto evaluateFilter = [&](double d) {
    if (!isCubic) return std::max(1 - d, 0.0);
    return d <= 1 ? evaluateCubicNear(d, a) : evaluateCubicFar(std::min(d, 2.0), a);
  };

  checkTableSize(countElements({2 * radius, s.to}));
  Array sources({2 * radius, s.to}, Element::I64);
  Array weights(sources.shape, Element::F32);
  for (int64_t index : makeRange(0, s.to)) {
    double coordinate = getSourceCoordinate(node, s, index);
    double total = 0;
    for (int64_t tap : makeRange(0, 2 * radius)) {
      int64_t source = std::llround(std::floor(coordinate)) + 1 - radius + tap;
      sources.at({tap, index}).integer = std::clamp<int64_t>(source, 0, s.from - 1);
      if (node.getFlag("exclude_outside") && sources.at({tap, index}).integer != source) continue;
      total += weights.at({tap, index}).floating =
          evaluateFilter(std::abs(static_cast<double>(source) - coordinate) * filterScale);
    }
    for (int64_t tap : makeRange(0, total == 0 ? 0 : 2 * radius))
      weights.at({tap, index}).floating /= total;
  }
  Tensor taps = gather(x, node.builder.constant(sources), s.axis);
  return sum(
      taps * broadcastInDim(node.builder.constant(weights), taps.shape(), {s.axis, s.axis + 1}),
      s.axis);
}

std::vector<AxisResize> getAxisResizes(Node& node, Tensor x) {
  Axes axes = wrapAxes(node.getInts("axes", makeRange(0, x.rank())), x.rank());
  size_t scalesInput = node.getVersion() >= 11 ? 2 : 1;
  bool hasSizes = node.hasInput(3) && node.getInput(3).size() > 0;
  std::vector<double> factors = node.hasAttr("scales")
                                    ? node.getFloats("scales")
                                    : node.getConstant(hasSizes ? 3 : scalesInput).toFloats();
  require(factors.size() == axes.size() && x.size() > 0 &&
              all_of(factors, [](double value) { return value > 0 && value < INT32_MAX; }),
          "cannot resize the axes {} of {} by {}", axes, x.shape(), factors);

  std::vector<AxisResize> resizes;
  for (auto [axis, value] : zip(axes, factors)) {
    auto from = static_cast<double>(x.dim(axis));
    auto to = static_cast<int64_t>(hasSizes ? value : static_cast<float>(value * from));
    resizes.push_back({axis, x.dim(axis), to, hasSizes ? value / from : value});
  }
  StringRef policy =
      node.getChoice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});
  if (hasSizes && policy != "stretch" && !resizes.empty()) {
    auto [smallest, largest] = std::ranges::minmax(resizes, {}, &AxisResize::scale);
    for (AxisResize& s : resizes) {
      s.scale = policy == "not_larger" ? smallest.scale : largest.scale;
      s.to = std::llround(s.scale * static_cast<double>(s.from));
    }
  }
  if (getCoordinateMode(node) == "tf_crop_and_resize") {
    std::vector<double> roi = node.getConstant(1).toFloats();
    require(roi.size() == 2 * axes.size(),
            "the roi {} must have a start and an end for each of the axes {}", roi, axes);
    for (auto [index, s] : enumerate(resizes))
      std::tie(s.roiStart, s.roiEnd) = std::pair(roi[index], roi[index + axes.size()]);
  }
  return resizes;
}

Outputs lowerResize(Node& node) {
  Tensor x = node.getInput(0);
  StringRef mode = node.getChoice("mode", {"nearest", "linear", "cubic"});
  require(mode == "nearest" || x.isFloat(),
          "mode \"{}\" needs a float input; integers support only \"nearest\"", mode.str());
  Tensor isInside = node.builder.full(1, {}, Element::Bool);
  for (const AxisResize& s : getAxisResizes(node, x)) {
    if (s.scale == 1 && s.roiStart == 0 && s.roiEnd == 1) continue;
    x = mode == "nearest" ? resizeNearest(node, x, s)
                          : resizeInterpolated(node, x, s, mode == "cubic");
    if (getCoordinateMode(node) != "tf_crop_and_resize") continue;
    Tensor coordinates = node.builder.floats(map_to_vector(
        makeRange(0, s.to), [&](int64_t index) { return getSourceCoordinate(node, s, index); }));
    isInside = isInside & unsqueeze((coordinates >= 0) & (coordinates <= s.from - 1),
                                    makeRange(1, x.rank() - s.axis));
  }
  return select(isInside, x, node.getFloat("extrapolation_value", 0));
}

//===- Sampling at computed coordinates -------------------------------------------------------===//

/// A pixel's index along an axis, as a float, and its weight in a sample. Both are [n, samples].
struct Tap {
  Tensor position, weight;
};

SmallVector<Tap> getInterpolationTaps(Tensor coordinate, StringRef mode = "linear") {
  if (mode == "nearest") return {{round(coordinate), fullLike(coordinate, 1)}};
  Tensor left = floor(coordinate);
  Tensor t = coordinate - left;
  if (mode.ends_with("linear")) return {{left, 1 - t}, {left + 1, t}};
  constexpr double a = -0.75;
  return {{left - 1, evaluateCubicFar(t + 1, a)},
          {left, evaluateCubicNear(t, a)},
          {left + 1, evaluateCubicNear(1 - t, a)},
          {left + 2, evaluateCubicFar(2 - t, a)}};
}

/// For each choice of a tap along every axis, the weighted pixels [n, c, samples] of `x`, which is
/// [n, c, ...] and zero outside its bounds.
SmallVector<Tensor> gatherWeightedPixels(Tensor x, ArrayRef<SmallVector<Tap>> axes) {
  Builder& builder = x.builder();
  SmallVector<Tap> corners = {{builder.integer(0), builder.full(1)}};
  for (auto [taps, size] : zip(axes, getSpatialShape(x))) {
    SmallVector<Tap> extended;
    for (Tap corner : corners)
      for (Tap tap : taps) {
        Tensor isInside = (tap.position >= 0) & (tap.position < size);
        extended.push_back({corner.position * size + toInteger(select(isInside, tap.position, 0)),
                            corner.weight * select(isInside, tap.weight, 0)});
      }
    corners = extended;
  }
  Tensor pixels = reshape(x, {x.dim(0), x.dim(1), countElements(getSpatialShape(x))});
  return map_to_vector(corners, [&](Tap corner) {
    Shape shape = replaceDim(pixels.shape(), 2, corner.position.dim(1));
    return takeAlong(pixels, broadcast(corner.position, shape, 1), 2) * unsqueeze(corner.weight, 1);
  });
}

Tensor combineAll(Map kind, ArrayRef<Tensor> inputs) {
  return *std::ranges::fold_left_first(inputs,
                                       [&](Tensor x, Tensor y) { return map(kind, {x, y}); });
}

Outputs lowerGridSample(Node& node) {
  Tensor x = node.getInput(0);
  Tensor grid = node.getInput(1);
  IntArrayRef image = getSpatialShape(x);
  require(grid.rank() == x.rank() && grid.dim(0) == x.dim(0) && grid.dim(-1) == std::ssize(image),
          "the grid {} is incompatible with the input {}", grid.shape(), x.shape());
  StringRef mode = node.getChoice("mode", {"linear", "bilinear", "nearest", "cubic", "bicubic"});
  StringRef padding = node.getChoice("padding_mode", {"zeros", "border", "reflection"});
  double margin = node.getFlag("align_corners") ? 0 : 0.5;

  SmallVector<SmallVector<Tap>> axes;
  for (int64_t axis : makeRange(0, std::ssize(image))) {
    auto last = static_cast<double>(image[axis] - 1);
    double width = last + 2 * margin;
    auto applyPadding = [&](Tensor coordinate) {
      if (padding == "reflection" && width > 0)
        coordinate = width - margin - abs(abs(coordinate + margin) % (2 * width) - width);
      return padding == "zeros" ? coordinate : clamp(coordinate, 0, last);
    };
    Tensor unit = flatten(take(grid, grid.rank() - 1, grid.dim(-1) - 1 - axis), 1);
    Tensor coordinate = (unit + 1) * (width / 2) - margin;
    bool isCubic = mode.ends_with("cubic");
    axes.push_back(getInterpolationTaps(isCubic ? coordinate : applyPadding(coordinate), mode));
    if (isCubic)
      for (Tap& tap : axes.back()) tap.position = applyPadding(tap.position);
  }
  return reshape(combineAll(Map::Add, gatherWeightedPixels(x, axes)),
                 concatDims(x.shape().take_front(2), grid.shape().drop_front().drop_back()));
}

Outputs lowerAffineGrid(Node& node) {
  IntVector size = node.getConstantInts(1);
  require(size.size() > 2, "the size {} has no spatial axes; expected [batch, channels, ...]",
          size);
  IntArrayRef image = IntArrayRef(size).drop_front(2);
  double margin = node.getFlag("align_corners") ? 0 : 0.5;
  SmallVector<Tensor> columns;
  for (int64_t axis = std::ssize(image) - 1; axis >= 0; --axis) {
    double width = std::max(static_cast<double>(image[axis] - 1) + 2 * margin, 1.0);
    columns.push_back((node.builder.iota(image, axis) + margin) * (2 / width) - 1);
  }
  columns.push_back(node.builder.full(1, image));
  Tensor points = flatten(stack(columns, std::ssize(image)), std::ssize(image));
  return reshape(broadcastMatmul(points, matrixTranspose(node.getInput(0))),
                 concatDims(dropDims(size, 1), std::ssize(image)));
}

Outputs lowerRoiAlign(Node& node) {
  Tensor x = gather(node.getInput(0), wrapIndices(node.getInput(2), node.getInput(0).dim(0)), 0);
  int64_t ratio = node.getInt("sampling_ratio");
  require(x.rank() == 4 && ratio > 0,
          "expected a 4-D input and a positive sampling_ratio, not {} and {}",
          node.getInput(0).shape(), ratio);
  bool isCentered = node.getChoice("coordinate_transformation_mode",
                                   {"output_half_pixel", "half_pixel"}) == "half_pixel";
  Tensor boxes = node.getInput(1) * node.getFloat("spatial_scale") - (isCentered ? 0.5 : 0);
  IntVector bins = {node.getInt("output_height"), node.getInt("output_width")};
  IntVector samples = {x.dim(0), bins[0] * ratio, bins[1] * ratio};

  SmallVector<SmallVector<Tap>> axes;
  for (int64_t axis : {0, 1}) {
    Tensor start = take(boxes, 1, 1 - axis);
    Tensor length = take(boxes, 1, 3 - axis) - start;
    if (!isCentered) length = maximum(length, 1);
    Tensor fraction = (node.builder.iota(samples, 1 + axis) + 0.5) / samples[1 + axis];
    Tensor coordinate = flatten(
        broadcastInDim(start, samples, 0) + fraction * broadcastInDim(length, samples, 0), 1);
    int64_t size = x.dim(2 + axis);
    axes.push_back(getInterpolationTaps(clamp(coordinate, 0, size - 1)));
    for (Tap& tap : axes.back())
      tap.weight = select((coordinate >= -1) & (coordinate <= size), tap.weight, 0);
  }
  bool isMaximum = node.getChoice("mode", {"avg", "max"}) == "max";
  Tensor y = reshape(combineAll(isMaximum ? Map::Max : Map::Add, gatherWeightedPixels(x, axes)),
                     {x.dim(0), x.dim(1), bins[0], ratio, bins[1], ratio});
  return isMaximum ? reduce(Combiner::Max, y, {3, 5}) : mean(y, {3, 5});
}

Outputs lowerDeformConv(Node& node) {
  Tensor x = node.getInput(0);
  Tensor w = node.getInput(1);
  SlidingWindows windows(node, getSpatialShape(x), getSpatialShape(w));
  int64_t rank = windows.rank();
  int64_t offsetGroups = node.getInt("offset_group", 1);
  int64_t groups = node.getInt("group", 1);
  require(offsetGroups > 0 && groups > 0, "group {} and offset_group {} must be positive", groups,
          offsetGroups);
  int64_t images = x.dim(0) * offsetGroups;
  Shape taps = concatDims(images, windows.kernelShape);
  Shape samples = concatDims(taps, windows.outputShape);
  Tensor offsets = reshape(node.getInput(2), concatDims(taps, rank, windows.outputShape));

  SmallVector<SmallVector<Tap>> axes;
  for (int64_t axis : makeRange(0, rank)) {
    Tensor regular = node.builder.iota(samples, 1 + axis) * windows.dilations[axis] +
                     node.builder.iota(samples, 1 + rank + axis) * windows.strides[axis];
    axes.push_back(getInterpolationTaps(
        flatten(regular - windows.low[axis] + take(offsets, 1 + rank, axis), 1)));
  }
  Tensor grouped = reshape(x, concatDims({images, x.dim(1) / offsetGroups}, getSpatialShape(x)));
  Tensor columns = combineAll(Map::Add, gatherWeightedPixels(grouped, axes));
  if (node.hasInput(4)) columns = columns * reshape(node.getInput(4), {images, 1, columns.dim(2)});

  int64_t depth = countElements(w.shape().drop_front());
  Tensor y = broadcastMatmul(
      reshape(w, {groups, w.dim(0) / groups, depth}),
      reshape(columns, {x.dim(0), groups, depth, countElements(windows.outputShape)}));
  y = reshape(y, concatDims({x.dim(0), w.dim(0)}, windows.outputShape));
  return addBias(y, node.getOptionalInput(3));
}

}  // namespace

OperatorGroup getResamplingOps() {
  return {"Resampling",
          {{"AffineGrid", lowerAffineGrid},
           {"DeformConv", lowerDeformConv},
           {"GridSample", lowerGridSample},
           {"Resize", lowerResize, "Integers only with `nearest`"},
           {"RoiAlign", lowerRoiAlign, "`sampling_ratio` must be above 0"},
           {"Upsample", lowerResize}}};
}

}  // namespace onnxc::lower
