// The safetensors format: an 8-byte length, a JSON header of that length, and the arrays' bytes.
#pragma once

#include "runtime/portable/DescriptorQueries.h"
#include "runtime/portable/Json.h"

namespace onnxc::runtime {

inline constexpr const char* safetensorsMetadataKey = "__metadata__";

inline bool isSafetensors(const Reader& file) {
  // The header's length is far below 2^32, so four zeros precede the brace.
  return file.size > 8 && file.readValue<uint32_t>(4) == 0 && file.readValue(8) == '{';
}

struct SafetensorsEntry {
  static constexpr int64_t maxRank = 32;

  abi::List<int64_t> getShape() const { return {sizes, rank}; }

  JsonString name;
  const TypeInfo* type = nullptr;
  int64_t sizes[maxRank] = {};
  int64_t rank = 0;
  ByteRange data = {};  ///< In the file.
};

/// Iterates over the header of a file for which `isSafetensors` holds.
class SafetensorsReader {
 public:
  using MetadataVisitor = FunctionRef<void(JsonString key, JsonString value)>;

  explicit SafetensorsReader(const Reader& file)
      : data{8 + int64_t{file.readValue<uint32_t>(0)}, file.size},
        json(file, {8, min(data.begin, file.size)}),
        hasMember(json.beginObject()) {
    if (data.getSize() < 0)
      status = setError(ONNXC_BAD_FILE, "the file is truncated: the header needs {} bytes of {}",
                        data.begin, file.size);
  }

  /// Reads the next array into `entry`, and visits any metadata before it. Returns false at the
  /// end of the header, or after an error, which sets `status`.
  bool readEntry(MetadataVisitor visitMetadata = [](JsonString, JsonString) {}) {
    while (hasMember && status == ONNXC_OK) {
      entry = {json.readKey()};
      bool isArray = !entry.name.equals(safetensorsMetadataKey);
      isArray ? static_cast<void>(status = readArrayFields()) : readMetadata(visitMetadata);
      hasMember = json.continueObject();
      if (isArray && status == ONNXC_OK && !json.expected) return true;
    }
    if (status != ONNXC_OK) return false;
    json.expectEnd();
    if (json.expected)
      status = setError(ONNXC_BAD_FILE, "the safetensors header is corrupt: expected {} at byte {}",
                        json.expected, json.errorOffset);
    return false;
  }

  SafetensorsEntry entry;
  onnxc_status status = ONNXC_OK;

 private:
  void readMetadata(MetadataVisitor visit) {
    if (json.consumeNull()) return;
    for (bool hasItem = json.beginObject(); hasItem; hasItem = json.continueObject()) {
      JsonString key = json.readKey(), value = json.readString();
      if (!json.expected) visit(key, value);
    }
  }

  /// Returns the number of sizes.
  int64_t readSizes(int64_t* sizes, int64_t capacity) {
    int64_t count = 0;
    for (bool hasItem = json.beginArray(); hasItem; hasItem = json.continueArray())
      if (json.expect(count < capacity, "fewer sizes")) sizes[count++] = json.readSize();
    return count;
  }

  onnxc_status readArrayFields() {
    JsonString typeName;
    int64_t offsets[2] = {}, offsetCount = 0;
    for (bool hasItem = json.beginObject(); hasItem; hasItem = json.continueObject()) {
      JsonString key = json.readKey();
      if (key.equals("dtype"))
        typeName = json.readString();
      else if (key.equals("shape"))
        entry.rank = readSizes(entry.sizes, SafetensorsEntry::maxRank);
      else if (json.expect(key.equals("data_offsets"), "the value of dtype, shape or data_offsets"))
        offsetCount = readSizes(offsets, 2);
    }
    if (!json.expect(offsetCount == 2, "two data_offsets")) return ONNXC_OK;
    for (const TypeInfo& type : allTypes)
      if (typeName.equals(type.safetensorsName)) entry.type = &type;
    if (!entry.type)
      return setError(ONNXC_BAD_FILE, "\"{}\" has the unsupported type {}", entry.name, typeName);
    if (offsets[0] > offsets[1] || offsets[1] > data.getSize())
      return setError(ONNXC_BAD_FILE,
                      "the file is truncated or corrupt: \"{}\" is at bytes {} to {} of {}",
                      entry.name, offsets[0], offsets[1], data.getSize());
    entry.data = {data.begin + offsets[0], data.begin + offsets[1]};
    int64_t byteCount = entry.type->bytes;
    for (int64_t size : entry.getShape())
      byteCount = size > 0 && byteCount > INT64_MAX / size ? INT64_MAX : byteCount * size;
    if (byteCount == entry.data.getSize()) return ONNXC_OK;
    return setError(ONNXC_BAD_FILE, "\"{}\" has {} bytes, but a {} array of shape {} needs {}",
                    entry.name, entry.data.getSize(), entry.type->name, entry.getShape(),
                    byteCount);
  }

  ByteRange data;
  JsonReader json;
  bool hasMember;
};

/// An array to write, whose name is `prefix` followed by `name`.
struct ArrayHeader {
  const char* prefix;
  StringView name;
  const TypeInfo* type;
  abi::List<int64_t> shape;
};

/// Writes all that precedes the arrays' bytes. `forEachMetadata(visit)` must call
/// `visit(key, value)` for each entry, and `forEachArray(visit)` must call `visit(ArrayHeader)`.
template <typename ForEachMetadata, typename ForEachArray>
void writeSafetensorsHeader(Writer out, ForEachMetadata forEachMetadata,
                            ForEachArray forEachArray) {
  auto writeJson = [&](Writer json) {
    printFormatted(json, "{\"{}\":{", safetensorsMetadataKey);
    const char* separator = "\"";
    forEachMetadata([&](StringView key, StringView value) {
      print(json, separator);
      printJsonEscaped(json, key);
      print(json, "\":\"");
      printJsonEscaped(json, value);
      print(json, '"');
      separator = ",\"";
    });
    print(json, '}');
    int64_t offset = 0;
    forEachArray([&](const ArrayHeader& array) {
      int64_t end = offset + countElements(array.shape) * array.type->bytes;
      printFormatted(json, ",\"{}", array.prefix);
      printJsonEscaped(json, array.name);
      printFormatted(json, R"(":{"dtype":"{}","shape":{},"data_offsets":[{},{}]})",
                     array.type->safetensorsName, array.shape, offset, end);
      offset = end;
    });
    print(json, '}');
  };
  BufferWriter counter;
  writeJson(counter);
  int64_t paddedSize = (counter.size + 7) / 8 * 8;  // Aligns the data.
  out(&paddedSize, sizeof paddedSize);
  writeJson(out);
  out("       ", paddedSize - counter.size);
}

}  // namespace onnxc::runtime
