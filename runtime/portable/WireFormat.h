// Reads and writes the fields of protobuf's wire format.
#pragma once

#include "runtime/portable/Streams.h"

namespace onnxc::runtime::protobuf {

enum WireType : uint8_t { Varint = 0, Fixed64 = 1, Delimited = 2, Fixed32 = 5 };

inline void writeVarint(Writer out, uint64_t value) {
  for (; value >= 0x80; value >>= 7) print(out, static_cast<char>(value | 0x80));
  print(out, static_cast<char>(value));
}

/// Writes a length-delimited field, whose contents `writeContents(Writer)` produces.
template <typename WriteContents>
void writeDelimited(Writer out, uint64_t number, WriteContents writeContents) {
  BufferWriter counter;
  writeContents(counter);
  writeVarint(out, number << 3 | Delimited);
  writeVarint(out, static_cast<uint64_t>(counter.size));
  writeContents(out);
}

/// Iterates over the fields of a message.
class FieldReader {
 public:
  FieldReader(const Reader& source, ByteRange message)
      : range{message.begin, message.begin}, file(source), messageEnd(message.end) {}

  /// Returns false at the end of the message, or at a malformed field, which sets `isCorrupt`.
  bool readField() {
    range.begin = range.end;
    if (range.begin == messageEnd || isCorrupt) return false;
    uint64_t tag = readVarint(), length = 0;
    number = tag >> 3, integer = 0;
    switch (tag & 7) {
      case Varint: integer = readVarint(); break;
      case Fixed64: length = 8; break;
      case Delimited: length = readVarint(); break;
      case Fixed32: length = 4; break;
      default: isCorrupt = true;
    }
    isCorrupt |= length > static_cast<uint64_t>(messageEnd - range.end);
    if (isCorrupt) return false;
    contents = {range.end, range.end + static_cast<int64_t>(length)};
    range.end = contents.end;
    return true;
  }

  /// Advances to the next field with `fieldNumber`.
  bool findField(uint64_t fieldNumber) {
    while (readField())
      if (number == fieldNumber) return true;
    return false;
  }

  uint64_t number = 0;
  uint64_t integer = 0;  ///< The value of a varint.
  ByteRange range;       ///< Of the whole field.
  ByteRange contents;    ///< Empty for a varint.
  bool isCorrupt = false;

 private:
  uint64_t readVarint() {
    uint64_t value = 0;
    for (unsigned shift = 0, byte = 0x80; byte >= 0x80 && shift < 64; shift += 7) {
      isCorrupt |= range.end == messageEnd;
      byte = isCorrupt ? 0 : file.readValue(range.end++);
      value |= uint64_t{byte & 0x7F} << shift;
    }
    return value;
  }

  const Reader& file;
  int64_t messageEnd;
};

}  // namespace onnxc::runtime::protobuf
