// The subset of JSON (RFC 8259) in a safetensors header: objects, arrays, strings and sizes.
#pragma once

#include "runtime/portable/Streams.h"

namespace onnxc::runtime {

/// Prints the contents of a string, without the quotes around it.
inline void printJsonEscaped(Writer out, StringView text) {
  for (char character : text) {
    auto byte = static_cast<uint8_t>(character);
    if (byte < ' ')
      printFormatted(out, "\\u{}", HexDigits(byte).text + 4);
    else
      printFormatted(out, byte == '"' || byte == '\\' ? "\\{}" : "{}", character);
  }
}

/// A string that stays in its file, and is decoded to UTF-8 as it is read.
class JsonString {
 public:
  static constexpr int endOfString = -1, invalid = -2;

  JsonString() = default;
  /// `range` starts after the opening quote.
  JsonString(const Reader& source, ByteRange range) : file(&source), remaining(range) {}

  /// Returns the next byte, `endOfString` or `invalid`.
  int decodeByte() {
    if (!file) return endOfString;
    if (continuationCount > 0) return 0x80 | (codePoint >> 6 * --continuationCount & 0x3F);
    int byte = readRawByte();
    return byte == '"' ? endOfString : byte == '\\' ? decodeEscape() : byte;
  }

  bool startsWith(StringView prefix) const { return JsonString(*this).consume(prefix); }

  bool equals(StringView text, StringView suffix = "") const {
    JsonString rest = *this;
    return rest.consume(text) && rest.consume(suffix) && rest.decodeByte() == endOfString;
  }

  bool isPresent() const { return file != nullptr; }
  int64_t getPosition() const { return remaining.begin; }

 private:
  bool consume(StringView prefix) {
    for (char expected : prefix)
      if (decodeByte() != static_cast<uint8_t>(expected)) return false;
    return true;
  }

  int readRawByte() {
    return remaining.getSize() > 0 ? file->readValue(remaining.begin++) : invalid;
  }

  /// Reads the four hexadecimal digits of a UTF-16 code unit.
  int32_t readCodeUnit() {
    int32_t unit = 0;
    for (int i = 0; i < 4; ++i) {
      int digit = readRawByte(), letter = digit | 0x20;
      bool isDecimal = digit >= '0' && digit <= '9';
      if (!isDecimal && (letter < 'a' || letter > 'f')) return invalid;
      unit = 16 * unit + (isDecimal ? digit - '0' : letter - 'a' + 10);
    }
    return unit;
  }

  int decodeEscape() {
    int letter = readRawByte();
    for (const char* pair = "\"\"\\\\//b\bf\fn\nr\rt\t"; *pair; pair += 2)
      if (letter == pair[0]) return pair[1];
    codePoint = letter == 'u' ? readCodeUnit() : invalid;
    if (codePoint < 0x80) return codePoint;
    if (codePoint >> 10 == 0xD800 >> 10) {  // A high surrogate, which a low one must follow.
      int32_t low = readRawByte() == '\\' && readRawByte() == 'u' ? readCodeUnit() : invalid;
      if (low < 0xDC00 || low > 0xDFFF) return invalid;
      codePoint = 0x10000 + ((codePoint & 0x3FF) << 10 | (low & 0x3FF));
    }
    // The leading ones of the first UTF-8 byte count all the bytes. The others have six bits each.
    continuationCount = 1 + (codePoint >= 0x800) + (codePoint >= 0x10000);
    return (0xFF80 >> continuationCount & 0xFF) | codePoint >> 6 * continuationCount;
  }

  const Reader* file = nullptr;
  ByteRange remaining;
  int32_t codePoint = 0;
  int continuationCount = 0;
};

inline void print(Writer out, JsonString text) {
  for (int byte = text.decodeByte(); byte >= 0; byte = text.decodeByte())
    print(out, static_cast<char>(byte));
}

/// A pull parser. After a syntax error, `expected` is set and every loop ends.
class JsonReader {
 public:
  JsonReader(const Reader& source, ByteRange range) : file(&source), remaining(range) {}

  // Loop as: for (bool hasItem = beginObject(); hasItem; hasItem = continueObject()).
  bool beginObject() { return expect(consume('{'), "{") && !consume('}'); }
  bool continueObject() { return consume(',') || (expect(consume('}'), ", or }") && false); }
  bool beginArray() { return expect(consume('['), "[") && !consume(']'); }
  bool continueArray() { return consume(',') || (expect(consume(']'), ", or ]") && false); }

  JsonString readKey() {
    JsonString key = readString();
    expect(consume(':'), ":");
    return key;
  }

  JsonString readString() {
    if (!expect(consume('"'), "a string")) return {};
    JsonString start(*file, remaining), rest = start;
    int byte = 0;
    while (byte >= 0) byte = rest.decodeByte();
    remaining.begin = rest.getPosition();
    expect(byte == JsonString::endOfString, "a valid escape or a closing quote");
    return start;
  }

  /// Reads an integer of 0 or more.
  int64_t readSize() {
    int64_t size = 0;
    skipWhitespace();
    expect(peekByte() >= '0' && peekByte() <= '9', "a size");
    for (int digit = 0; (digit = peekByte()) >= '0' && digit <= '9'; ++remaining.begin)
      if (expect(size < INT64_MAX / 10, "a smaller size")) size = 10 * size + (digit - '0');
    return size;
  }

  bool consumeNull() {
    return consume('n') && expect(consume('u') && consume('l') && consume('l'), "null");
  }

  void expectEnd() {
    skipWhitespace();
    expect(remaining.getSize() == 0, "the end of the header");
  }

  /// Records the first syntax error.
  bool expect(bool isPresent, const char* description) {
    if (!isPresent && !expected) expected = description, errorOffset = remaining.begin;
    return !expected;
  }

  const char* expected = nullptr;
  int64_t errorOffset = 0;

 private:
  int peekByte() const {
    return remaining.getSize() > 0 && !expected ? file->readValue(remaining.begin) : -1;
  }

  void skipWhitespace() {
    for (int byte = 0; (byte = peekByte()) == ' ' || byte == '\t' || byte == '\r' || byte == '\n';)
      ++remaining.begin;
  }

  bool consume(char token) {
    skipWhitespace();
    return peekByte() == token && ++remaining.begin;
  }

  const Reader* file;
  ByteRange remaining;
};

}  // namespace onnxc::runtime
