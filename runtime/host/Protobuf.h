// Decodes, edits and encodes protobuf messages as strings.
#pragma once

#include <optional>
#include <type_traits>

#include "runtime/host/Bytes.h"
#include "runtime/portable/WireFormat.h"

namespace onnxc::runtime::protobuf {

inline std::string encodeVarint(uint64_t value) {
  return writeToString([=](Writer out) { writeVarint(out, value); });
}

/// Encodes an integer, a float, a double, a string or an encoded message. A message is the
/// concatenation of its fields.
template <typename T>
std::string encodeField(int number, const T& value) {
  if constexpr (std::is_integral_v<T>) {
    return encodeVarint(number << 3 | Varint) + encodeVarint(value);
  } else if constexpr (std::is_floating_point_v<T>) {
    std::string bytes = encodeVarint(number << 3 | (sizeof value == 4 ? Fixed32 : Fixed64));
    appendBytes(bytes, value);
    return bytes;
  } else {
    return writeToString([&](Writer out) {
      writeDelimited(out, number, [&](Writer contents) { print(contents, value); });
    });
  }
}

struct Field {
  uint64_t number;
  Bytes contents;    ///< Empty for a varint.
  uint64_t integer;  ///< The value of a varint.
};

/// Calls `visit(field, encoded)` for each field in order, where `encoded` is the whole field.
void forEachField(const Bytes& message, auto visit) {
  Reader reader = message;
  FieldReader fields(reader, {0, reader.size});
  while (fields.readField())
    visit(Field{fields.number, message.slice(fields.contents), fields.integer},
          message.slice(fields.range).view());
  if (fields.isCorrupt) fail("the file is truncated, or is not an ONNX file");
}

/// Returns `message` with each field `number` replaced by the encoded `rewrite(contents)`.
std::string rewriteFields(const Bytes& message, uint64_t number, auto rewrite) {
  std::string result;
  forEachField(message, [&](const Field& field, std::string_view encoded) {
    if (field.number == number)
      result += rewrite(field.contents);
    else
      result += encoded;
  });
  return result;
}

/// Encodes an entry of a map from strings to strings.
inline std::string encodeEntry(std::string_view key, std::string_view value) {
  return encodeField(1, key) + encodeField(2, value);
}

/// The value of a map entry, if its key is `key`.
inline std::optional<std::string_view> findEntryValue(const Bytes& entry, std::string_view key) {
  if (!entry.view().starts_with(encodeField(1, key))) return {};
  std::string_view value;
  forEachField(entry, [&](const Field& field, auto) {
    if (field.number == 2) value = field.contents.view();
  });
  return value;
}

}  // namespace onnxc::runtime::protobuf
