// RGBA images: decoding from PNG and JPEG, and resizing.
#pragma once

#include <cstdint>
#include <vector>

#include "runtime/host/Bytes.h"

namespace onnxc::runtime {

struct RgbaImage {
  static constexpr int depth = 4;  ///< Red, green, blue and alpha.

  /// Fails above 2^28 pixels.
  RgbaImage(int64_t height, int64_t width, int maxValue);
  uint16_t* getRow(int64_t y) { return &values[y * width * depth]; }

  int64_t height, width;
  int maxValue;  ///< 255 or 65535.
  std::vector<uint16_t> values;
};

bool isImage(const Bytes& file);

/// Applies the file's Exif orientation.
RgbaImage decodeImage(const Bytes& file);

/// Composites onto white, or onto black where the visible pixels are nearly white themselves.
void removeAlpha(RgbaImage& image);

/// Resizes the shorter side to `shorterSide` and crops the center, as torchvision's Resize and
/// CenterCrop do. If `shorterSide` is 0, the resized image just covers `height` by `width`.
RgbaImage resizeAndCrop(const RgbaImage& image, int64_t shorterSide, int64_t height, int64_t width);

}  // namespace onnxc::runtime
