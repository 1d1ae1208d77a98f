// Lowers Fourier transforms, as matmuls with the DFT matrix, and window and filter functions.
#include <cmath>

#include "compiler/onnx_to_layer/Node.h"

namespace onnxc::lower {
namespace {

/// The first `bins` frequencies of the transform of length `n` along the last axis but one of `x`,
/// whose last axis is (real) or (real, imaginary). `direction` is the sign of the exponent.
Tensor computeDft(Tensor x, int64_t n, int64_t bins, double direction) {
  constexpr int64_t maxLength = 1 << 16;
  require(x.rank() >= 2 && (x.dim(-1) == 1 || x.dim(-1) == 2) && n > 0 && n <= maxLength,
          "cannot transform {} with length {}; the last axis must have size 1 or 2, and the length "
          "must be 1 to {}",
          x.shape(), n, maxLength);
  Builder& builder = x.builder();
  int64_t time = x.rank() - 2;
  x = sliceAxis(x, time, 0, std::min(n, x.dim(time)));
  Shape shape = {x.dim(time), bins};
  Tensor phaseIndex =
      builder.iota(shape, 0, Element::I64) * builder.iota(shape, 1, Element::I64) % n;
  auto buildMatrix = [&](double phase) {
    auto twiddles = map_to_vector(makeRange(0, n), [&](int64_t index) {
      return std::cos(2 * pi * static_cast<double>(index) / static_cast<double>(n) - phase);
    });
    return gather(builder.floats(twiddles), phaseIndex, 0);
  };
  Tensor cosine = buildMatrix(0);
  Tensor sine = buildMatrix(direction * pi / 2);
  Tensor re = broadcastMatmul(take(x, time + 1, 0), cosine);
  Tensor im = broadcastMatmul(take(x, time + 1, 0), sine);
  if (x.dim(-1) == 2) {
    re = re - broadcastMatmul(take(x, time + 1, 1), sine);
    im = im + broadcastMatmul(take(x, time + 1, 1), cosine);
  }
  return stack({re, im}, time + 1);
}

Outputs lowerDft(Node& node) {
  Tensor x = node.getInput(0);
  int64_t axis =
      wrapAxis(node.hasInput(2) ? node.getConstantInt(2) : node.getInt("axis", -2), x.rank());
  int64_t time = x.rank() - 2;
  x = moveAxis(x, axis, time);
  bool isOneSided = node.getFlag("onesided");
  bool isInverse = node.getFlag("inverse");
  int64_t n = isOneSided && isInverse ? 2 * (x.dim(time) - 1) : x.dim(time);
  if (node.hasInput(1)) n = node.getConstantInt(1);
  if (!isInverse) return moveAxis(computeDft(x, n, isOneSided ? n / 2 + 1 : n, -1), time, axis);
  if (!isOneSided) return moveAxis(computeDft(x, n, n, 1) / n, time, axis);

  // Each frequency but 0 and n / 2 also represents its conjugate, and the result is real.
  x = sliceAxis(x, time, 0, std::min(n / 2 + 1, x.dim(time)));
  Tensor frequency = node.builder.iota(x.shape(), time);
  x = select((frequency > 0) & (2 * frequency < n), 2 * x, x);
  return moveAxis(sliceAxis(computeDft(x, n, n, 1), time + 1, 0, 1) / n, time, axis);
}

Outputs lowerStft(Node& node) {
  Tensor signal = transpose(node.getInput(0), {0, 2, 1});
  int64_t step = node.getConstantInt(1);
  int64_t n = node.hasInput(3) ? node.getConstantInt(3) : node.getInput(2).size();
  require(step > 0 && n <= signal.dim(2),
          "cannot take frames of length {} with step {} from {} samples", n, step, signal.dim(2));
  Tensor frames = unfold(signal, (signal.dim(2) - n) / step + 1, n, step, 1);
  if (node.hasInput(2)) frames = frames * node.getInput(2);
  return computeDft(moveAxis(frames, 1, 3), n, node.getFlag("onesided") ? n / 2 + 1 : n, -1);
}

OnnxValue castToOutputType(Node& node, Tensor y) {
  DataType type = node.getDataType("output_datatype", DataType::Float);
  return {castTo(y, type), type};
}

OnnxValue buildCosineWindow(Node& node, double a0, double a1, double a2) {
  int64_t size = node.getConstantInt(0);
  auto period = static_cast<double>(node.getFlag("periodic") ? size : size - 1);
  Tensor angle = node.builder.iota(size, 0) * (2 * pi / period);
  return castToOutputType(node, a0 - a1 * cos(angle) + a2 * cos(2 * angle));
}

Outputs lowerHannWindow(Node& node) { return buildCosineWindow(node, 0.5, 0.5, 0); }
Outputs lowerHammingWindow(Node& node) { return buildCosineWindow(node, 25.0 / 46, 21.0 / 46, 0); }
Outputs lowerBlackmanWindow(Node& node) { return buildCosineWindow(node, 0.42, 0.5, 0.08); }

/// A triangle for each band, whose corners are evenly spaced in mels and rounded down to bins.
Outputs lowerMelWeightMatrix(Node& node) {
  int64_t bands = node.getConstantInt(0);
  int64_t n = node.getConstantInt(1);
  Tensor low = log1p(node.getScalar(3) / 700);
  Tensor high = log1p(node.getScalar(4) / 700);
  Tensor hertz = 700 * expm1(low + node.builder.iota(bands + 2, 0) * ((high - low) / (bands + 2)));
  Tensor corners = floor((n + 1) * hertz / toFloat(node.getScalar(2)));
  Tensor left = sliceAxis(corners, 0, 0, bands);
  Tensor peak = sliceAxis(corners, 0, 1, bands);
  Tensor right = sliceAxis(corners, 0, 2, bands);
  Tensor bin = node.builder.iota({n / 2 + 1, bands}, 0);
  Tensor weight = select(bin < peak, (bin - left) / (peak - left), (right - bin) / (right - peak));
  return castToOutputType(
      node, select(equal(bin, peak), 1, select((bin > left) & (bin < right), weight, 0)));
}

}  // namespace

OperatorGroup getSignalOps() {
  const char* quadraticNote = "Takes time in proportion to the square of the length";
  return {"Signals",
          {{"BlackmanWindow", lowerBlackmanWindow},
           {"DFT", lowerDft, quadraticNote},
           {"HammingWindow", lowerHammingWindow},
           {"HannWindow", lowerHannWindow},
           {"MelWeightMatrix", lowerMelWeightMatrix},
           {"STFT", lowerStft, quadraticNote}}};
}

}  // namespace onnxc::lower
