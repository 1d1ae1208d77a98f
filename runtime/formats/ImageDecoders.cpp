// Decodes PNG and JPEG files with libpng and libjpeg-turbo, whose error handlers throw.
#include <cstdio>  // jpeglib.h needs it first.

#include "runtime/formats/RgbaImage.h"

#include <algorithm>
#include <bit>

#include <jpeglib.h>
#include <png.h>

#include <jerror.h>

namespace onnxc::runtime {
namespace {

constexpr std::string_view pngMagic = "\x89PNG", jpegMagic = "\xFF\xD8\xFF";

//===- Orientation ----------------------------------------------------------------------------===//

/// The orientation tag in the first TIFF directory of `exif`; 1 is upright.
int readOrientation(const Bytes& exif) try {
  constexpr uint16_t orientationTag = 0x112;
  constexpr size_t entryBytes = 12;
  bool isBigEndian = exif.view().starts_with("MM");
  auto readUint16 = [&](size_t offset) {
    return isBigEndian ? std::byteswap(exif.read<uint16_t>(offset)) : exif.read<uint16_t>(offset);
  };
  size_t directory = isBigEndian ? std::byteswap(exif.read<uint32_t>(4)) : exif.read<uint32_t>(4);
  for (size_t remaining = readUint16(directory), offset = directory + 2; remaining > 0;
       --remaining, offset += entryBytes)
    if (readUint16(offset) == orientationTag) return readUint16(offset + 8);
  return 1;
} catch (const Error&) {
  return 1;  // Image viewers also ignore corrupt Exif data.
}

RgbaImage applyOrientation(RgbaImage stored, int orientation) {
  if (orientation < 2 || orientation > 8) return stored;
  bool transposes = orientation >= 5;
  bool mirrorsX = orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8;
  bool mirrorsY = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  RgbaImage upright(transposes ? stored.width : stored.height,
                    transposes ? stored.height : stored.width, stored.maxValue);
  for (int64_t y = 0; y < stored.height; ++y) {
    for (int64_t x = 0; x < stored.width; ++x) {
      int64_t uprightY = mirrorsY ? stored.height - 1 - y : y;
      int64_t uprightX = mirrorsX ? stored.width - 1 - x : x;
      if (transposes) std::swap(uprightY, uprightX);
      std::copy_n(stored.getRow(y) + x * RgbaImage::depth, RgbaImage::depth,
                  upright.getRow(uprightY) + uprightX * RgbaImage::depth);
    }
  }
  return upright;
}

/// The decoders leave 8-bit samples at the start of each row of 16-bit ones.
void widenRows(RgbaImage& image) {
  std::vector<uint8_t> samples(image.width * RgbaImage::depth);
  for (int64_t y = 0; y < image.height; ++y) {
    std::memcpy(samples.data(), image.getRow(y), samples.size());
    std::ranges::copy(samples, image.getRow(y));
  }
}

Bytes viewMemory(const void* data, size_t size) {
  return Bytes(std::string_view(static_cast<const char*>(data), size));
}

//===- PNG ------------------------------------------------------------------------------------===//

RgbaImage decodePng(Bytes file) {
  struct PngReader {
    ~PngReader() { png_destroy_read_struct(&png, &info, nullptr); }
    png_structp png = png_create_read_struct(
        PNG_LIBPNG_VER_STRING, nullptr,
        [](png_structp, const char* reason) { fail("the PNG file is corrupt: {}", reason); },
        [](png_structp, const char*) {});
    png_infop info = png_create_info_struct(png);
  } reader;
  auto& [png, info] = reader;
  if (!info) throw std::bad_alloc();
  png_set_read_fn(png, &file, [](png_structp png, png_bytep to, size_t size) {
    Bytes& rest = *static_cast<Bytes*>(png_get_io_ptr(png));
    std::memcpy(to, rest.slice(0, size).data(), size);
    rest = rest.dropFront(size);
  });
  png_read_info(png, info);
  bool is16Bit = png_get_bit_depth(png, info) == 16;
  RgbaImage image(png_get_image_height(png, info), png_get_image_width(png, info),
                  is16Bit ? 0xFFFF : 0xFF);
  png_set_expand(png);
  png_set_swap(png);  // PNG is big-endian.
  png_set_gray_to_rgb(png);
  png_set_add_alpha(png, image.maxValue, PNG_FILLER_AFTER);
  int passes = png_set_interlace_handling(png);
  png_read_update_info(png, info);
  for (int pass = 0; pass < passes; ++pass)
    for (int64_t y = 0; y < image.height; ++y)
      png_read_row(png, reinterpret_cast<png_bytep>(image.getRow(y)), nullptr);
  png_read_end(png, info);
  if (!is16Bit) widenRows(image);

  png_uint_32 size = 0;
  png_bytep exif = nullptr;
  png_get_eXIf_1(png, info, &size, &exif);
  return applyOrientation(std::move(image), readOrientation(viewMemory(exif, size)));
}

//===- JPEG -----------------------------------------------------------------------------------===//

[[noreturn]] void failInJpeg(j_common_ptr jpeg) {
  char reason[JMSG_LENGTH_MAX];
  jpeg->err->format_message(jpeg, reason);
  fail("the JPEG file cannot be read: {}", reason);
}

/// libjpeg only warns about missing pixels, and fills them with gray.
void failIfPixelsAreLost(j_common_ptr jpeg, int) {
  for (int code : {JWRN_JPEG_EOF, JWRN_HIT_MARKER, JWRN_HUFF_BAD_CODE, JWRN_MUST_RESYNC})
    if (jpeg->err->msg_code == code) failInJpeg(jpeg);
}

/// Each progressive scan processes the whole image, however few bytes the scan has.
void checkScanCount(j_common_ptr jpeg) {
  constexpr int maxScanCount = 100;
  if (reinterpret_cast<j_decompress_ptr>(jpeg)->input_scan_number > maxScanCount)
    fail("the JPEG file has more than {} scans", maxScanCount);
}

/// JPEG stores CMYK inverted, so 255 means no ink.
void convertCmykToRgb(RgbaImage& image) {
  for (auto pixel = image.values.begin(); pixel != image.values.end(); pixel += RgbaImage::depth) {
    for (int channel = 0; channel < 3; ++channel)
      pixel[channel] = (pixel[channel] * pixel[3] + 127) / 255;
    pixel[3] = 0xFF;
  }
}

RgbaImage decodeJpeg(const Bytes& file) {
  constexpr std::string_view exifMagic("Exif\0\0", 6);
  jpeg_error_mgr errors;
  jpeg_progress_mgr progress{checkScanCount};
  jpeg_decompress_struct jpeg{jpeg_std_error(&errors)};
  errors.error_exit = failInJpeg;
  errors.emit_message = failIfPixelsAreLost;
  jpeg_create_decompress(&jpeg);
  std::unique_ptr<jpeg_decompress_struct, decltype(&jpeg_destroy_decompress)> owner(
      &jpeg, jpeg_destroy_decompress);
  jpeg.progress = &progress;
  jpeg_mem_src(&jpeg, reinterpret_cast<const uint8_t*>(file.data()), file.size());
  jpeg_save_markers(&jpeg, JPEG_APP0 + 1, 0xFFFF);
  jpeg_read_header(&jpeg, TRUE);
  if (jpeg.data_precision != 8)
    fail("the JPEG file has {} bits for each sample, not 8", jpeg.data_precision);

  RgbaImage image(jpeg.image_height, jpeg.image_width, 0xFF);
  bool isCmyk = jpeg.out_color_space == JCS_CMYK;
  if (!isCmyk) jpeg.out_color_space = JCS_EXT_RGBA;
  jpeg_start_decompress(&jpeg);
  for (int64_t y = 0; y < image.height; ++y) {
    auto* row = reinterpret_cast<JSAMPROW>(image.getRow(y));
    jpeg_read_scanlines(&jpeg, &row, 1);
  }
  widenRows(image);
  if (isCmyk) convertCmykToRgb(image);
  for (jpeg_saved_marker_ptr marker = jpeg.marker_list; marker; marker = marker->next)
    if (Bytes segment = viewMemory(marker->data, marker->data_length);
        segment.view().starts_with(exifMagic))
      return applyOrientation(std::move(image),
                              readOrientation(segment.dropFront(exifMagic.size())));
  return image;
}

}  // namespace

bool isImage(const Bytes& file) {
  return file.view().starts_with(pngMagic) || file.view().starts_with(jpegMagic);
}

RgbaImage decodeImage(const Bytes& file) {
  if (!isImage(file)) fail("the contents are not a PNG or JPEG image; convert or remove the file");
  return file.view().starts_with(pngMagic) ? decodePng(file) : decodeJpeg(file);
}

}  // namespace onnxc::runtime
