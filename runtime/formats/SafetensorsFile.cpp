// Converts between `Safetensors` and the portable runtime's reader and writer.
#include "runtime/formats/SafetensorsFile.h"

#include <set>

namespace onnxc::runtime {

static std::string decodeString(JsonString text) {
  return writeToString([&](Writer out) { print(out, text); });
}

Safetensors readSafetensors(const Bytes& file) {
  if (!isSafetensors(file)) fail("the file is not in the safetensors format");
  Safetensors contents;
  auto addMetadata = [&](JsonString key, JsonString value) {
    contents.metadata[decodeString(key)] = decodeString(value);
  };
  Reader source = file;
  SafetensorsReader reader(source);
  for (const SafetensorsEntry& entry = reader.entry; reader.readEntry(addMetadata);)
    contents.arrays.push_back(
        {decodeString(entry.name),
         {entry.type->type, {entry.sizes, entry.sizes + entry.rank}, file.slice(entry.data)}});
  requireOk(reader.status);
  return contents;
}

void writeSafetensors(const Safetensors& contents, Writer out) {
  std::set<std::string_view> names{safetensorsMetadataKey};
  for (const auto& [name, array] : contents.arrays)
    if (!names.insert(name).second) fail("two arrays are named \"{}\"; rename one", name);
  writeSafetensorsHeader(
      out,
      [&](auto visit) {
        for (const auto& [key, value] : contents.metadata) visit(key, value);
      },
      [&](auto visit) {
        for (const NamedArray& array : contents.arrays) visit(getArrayHeader(array));
      });
  for (const auto& [name, array] : contents.arrays) print(out, array.bytes.view());
}

}  // namespace onnxc::runtime
