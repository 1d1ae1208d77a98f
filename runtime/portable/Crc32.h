// The reflected CRC-32, as a `Writer`.
#pragma once

#include "runtime/portable/Freestanding.h"

namespace onnxc::runtime {

/// Row r maps a byte to its CRC when r zero bytes follow it ("slicing-by-8").
struct CrcTable {
  static constexpr int rowCount = __STDC_HOSTED__ ? 8 : 1;  // Each row takes 1 KiB of flash.

  explicit constexpr CrcTable(uint32_t polynomial) {
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t remainder = byte;
      for (auto& row : rows) {
        for (int bit = 0; bit < 8; ++bit)
          remainder = remainder >> 1 ^ (remainder & 1 ? polynomial : 0);
        row[byte] = remainder;
      }
    }
  }

  uint32_t rows[rowCount][256] = {};
};

/// The default polynomial is zlib's.
template <uint32_t Polynomial = 0xEDB88320>
class Crc32 {
 public:
  void operator()(const void* data, int64_t byteCount) {
    const auto* next = static_cast<const uint8_t*>(data);
    uint32_t crc = state;
    if constexpr (CrcTable::rowCount == 8) {
      for (; byteCount >= 8; byteCount -= 8, next += 8) {
        uint64_t word = load<uint64_t>(next) ^ crc;
        auto lookUp = [&](int i) { return table.rows[7 - i][word >> 8 * i & 0xFF]; };
        crc = lookUp(0) ^ lookUp(1) ^ lookUp(2) ^ lookUp(3) ^ lookUp(4) ^ lookUp(5) ^ lookUp(6) ^
              lookUp(7);
      }
    }
    for (; byteCount > 0; --byteCount) crc = table.rows[0][(crc ^ *next++) & 0xFF] ^ crc >> 8;
    state = crc;
  }

  uint32_t getValue() const { return ~state; }

 private:
  static constexpr CrcTable table{Polynomial};

  uint32_t state = ~uint32_t{0};
};

}  // namespace onnxc::runtime
