// The image shape of a row, and the random flips and crops that augment it.
#pragma once

#include "runtime/host/HostArray.h"
#include "runtime/host/RandomGenerator.h"

namespace onnxc::runtime {

/// A row is [planes, height, width, depth], and one of `planes` and `depth` counts its channels.
struct ImageShape {
  /// Three axes are an image, with its channels last if only that axis is short. One axis is a
  /// single pixel, with a channel for each feature. Any other row is one channel.
  explicit ImageShape(const Shape& row) {
    constexpr int64_t maxChannelCount = 4;
    if (row.size() == 1) {
      depth = row[0];
    } else if (row.size() != 3) {
      width = getElementCount(row);
    } else if (row[0] > maxChannelCount && row[2] <= maxChannelCount) {
      height = row[0], width = row[1], depth = row[2];
    } else {
      planes = row[0], height = row[1], width = row[2];
    }
  }

  int64_t getChannelCount() const { return planes * depth; }

  /// The shape of per-channel statistics, which broadcasts to `row`.
  Shape getChannelShape(const Shape& row) const {
    Shape shape(row.size(), 1);
    if (!shape.empty()) (planes > 1 ? shape.front() : shape.back()) = getChannelCount();
    return shape;
  }

  int64_t planes = 1, height = 1, width = 1, depth = 1;
};

/// torchvision's RandomHorizontalFlip, and its RandomCrop with `crop` pixels of padding.
struct Augmentation {
  bool isEnabled() const { return flip || crop > 0; }

  /// A row's samples do not depend on its rank, and are the same for each of its inputs.
  static RandomGenerator getRowGenerator(int64_t row, RandomGenerator first) {
    return first.skipSamples(3 * row);
  }

  template <typename Float>
  void apply(const ImageShape& shape, Float* row, RandomGenerator random) const {
    auto [planes, height, width, depth] = shape;
    bool isFlipped = flip && random.sampleBelow(2);
    int64_t shiftY = random.sampleBelow(2 * crop + 1) - crop,
            shiftX = random.sampleBelow(2 * crop + 1) - crop;
    std::vector<Float> original(row, row + planes * height * width * depth);
    for (int64_t plane = 0; plane < planes; ++plane) {
      for (int64_t y = shiftY; y < height + shiftY; ++y) {
        for (int64_t column = 0; column < width; ++column) {
          int64_t x = (isFlipped ? width - 1 - column : column) + shiftX;
          bool isInside = y >= 0 && y < height && x >= 0 && x < width;
          for (int64_t channel = 0; channel < depth; ++channel)
            *row++ = isInside ? original[((plane * height + y) * width + x) * depth + channel] : 0;
        }
      }
    }
  }

  bool flip = false;
  int64_t crop = 0;
};

}  // namespace onnxc::runtime
