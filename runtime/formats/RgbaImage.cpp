// Resizes and crops images, with an antialiased bilinear filter.
#include "runtime/formats/RgbaImage.h"

#include <algorithm>
#include <cmath>
#include <span>

namespace onnxc::runtime {
namespace {

/// The source pixels along one axis that contribute to one result pixel.
struct FilterTaps {
  int64_t first;
  std::vector<float> weights;
};

/// Resizes `stored` pixels to `resized`, and returns the taps of the central `count`.
std::vector<FilterTaps> computeTaps(int64_t stored, int64_t resized, int64_t count) {
  double step = static_cast<double>(stored) / static_cast<double>(resized);
  double radius = std::max(step, 1.0);
  double start = std::nearbyint(static_cast<double>(resized - count) / 2);
  std::vector<FilterTaps> allTaps;
  for (int64_t index = 0; index < count; ++index) {
    double center = (start + static_cast<double>(index) + 0.5) * step;
    FilterTaps& taps =
        allTaps.emplace_back(FilterTaps{std::max<int64_t>(std::llround(center - radius), 0)});
    float total = 0;
    for (int64_t tap = taps.first; tap < std::min<int64_t>(std::llround(center + radius), stored);
         ++tap)
      total += taps.weights.emplace_back(
          std::max(1 - std::abs(static_cast<double>(tap) + 0.5 - center) / radius, 0.0));
    for (float& weight : taps.weights) weight /= total;
  }
  return allTaps;
}

}  // namespace

RgbaImage::RgbaImage(int64_t height, int64_t width, int maxValue)
    : height(height), width(width), maxValue(maxValue) {
  constexpr int64_t maxPixelCount = 1 << 28;
  if (height * width > maxPixelCount)
    fail("the image is {} by {}, and the limit is {} pixels; resize the image", width, height,
         maxPixelCount);
  values.resize(height * width * depth);
}

void removeAlpha(RgbaImage& image) {
  uint64_t max = image.maxValue, whiteness = 0, coverage = 0;
  uint16_t *begin = image.values.data(), *end = begin + image.values.size();
  uint16_t* pixel = begin;
  while (pixel != end && pixel[3] == max) pixel += RgbaImage::depth;
  if (pixel == end) return;
  for (pixel = begin; pixel != end; pixel += RgbaImage::depth) {
    whiteness += uint64_t{pixel[3]} * std::min({pixel[0], pixel[1], pixel[2]});
    coverage += pixel[3];
  }
  uint64_t background = 4 * whiteness > 3 * max * coverage ? 0 : max;
  for (pixel = begin; pixel != end; pixel += RgbaImage::depth)
    for (uint64_t alpha = pixel[3]; uint16_t& value : std::span(pixel, 3))
      value = (value * alpha + background * (max - alpha) + max / 2) / max;
}

RgbaImage resizeAndCrop(const RgbaImage& image, int64_t shorterSide, int64_t height,
                        int64_t width) {
  // The scale is requested / stored.
  int64_t requested = shorterSide, stored = std::min(image.height, image.width);
  if (shorterSide == 0) {
    bool fitsHeight = height * image.width >= width * image.height;
    requested = fitsHeight ? height : width;
    stored = fitsHeight ? image.height : image.width;
  }
  std::vector<FilterTaps> rows =
      computeTaps(image.height, image.height * requested / stored, height);
  std::vector<FilterTaps> columns =
      computeTaps(image.width, image.width * requested / stored, width);

  constexpr int depth = RgbaImage::depth;
  RgbaImage result(height, width, image.maxValue);
  uint16_t* next = result.values.data();
  int64_t left = columns.front().first;
  std::vector<float> line((columns.back().first + columns.back().weights.size() - left) * depth);
  for (const FilterTaps& row : rows) {
    std::ranges::fill(line, 0);
    for (int64_t y = row.first; float weight : row.weights) {
      const uint16_t* values = &image.values[(y++ * image.width + left) * depth];
      for (float& sum : line) sum += weight * static_cast<float>(*values++);
    }
    for (const FilterTaps& column : columns) {
      float sums[depth] = {0.5, 0.5, 0.5,
                           0.5};  // The conversion to an integer then rounds to nearest.
      for (const float* values = &line[(column.first - left) * depth];
           float weight : column.weights)
        for (float& sum : sums) sum += weight * *values++;
      for (float sum : sums) *next++ = std::min(static_cast<int>(sum), image.maxValue);
    }
  }
  return result;
}

}  // namespace onnxc::runtime
