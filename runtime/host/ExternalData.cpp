// Splits a saved model into an ONNX file and an external data file, and joins them again. In a
// joined model, the data is the field `abi::externalDataField`, and each external tensor has an
// offset and a length but no location.
#include "runtime/host/ExternalData.h"

#include <unistd.h>

#include "runtime/host/FileSystem.h"
#include "runtime/host/Hash.h"
#include "runtime/host/ModelQueries.h"
#include "runtime/host/Protobuf.h"
#include "runtime/portable/OnnxPatch.h"
#include "runtime/portable/Safetensors.h"

namespace onnxc::runtime {
namespace {

using namespace onnx_field;
using protobuf::Field;
using protobuf::rewriteFields;

std::optional<Bytes> findEmbeddedData(const Bytes& model) {
  std::optional<Bytes> data;
  protobuf::forEachField(model, [&](const Field& field, auto) {
    if (field.number == abi::externalDataField) data = field.contents;
  });
  return data;
}

/// NAME.data for a new model. A replacement gets NAME.HASH.data, so that a copy of an earlier model
/// never finds other weights under the name that it refers to.
std::string chooseDataPath(const std::string& model, std::string_view data) {
  auto exists = [](const std::string& path) { return access(path.c_str(), F_OK) == 0; };
  std::string path = model + ".data";
  if (!exists(model) && !exists(path)) return path;
  auto hash = static_cast<uint32_t>(hashBytes(data));
  do path = fmt::format("{}.{}.data", model, hash++);
  while (exists(path));
  return path;
}

std::string getFileName(const std::string& path) { return path.substr(path.rfind('/') + 1); }

}  // namespace

std::string replaceDataLocation(Bytes& model, std::string_view location) {
  std::string oldLocation;
  auto rewriteTensor = [&](const Bytes& tensor) {
    bool isFirst = true;
    return protobuf::encodeField(
        graphInitializer, rewriteFields(tensor, tensorExternalData, [&](const Bytes& entry) {
          std::string entries;
          if (std::exchange(isFirst, false) && !location.empty())
            entries = protobuf::encodeField(tensorExternalData,
                                            protobuf::encodeEntry("location", location));
          std::optional<std::string_view> old = protobuf::findEntryValue(entry, "location");
          if (old) oldLocation = *old;
          return old ? entries : entries + protobuf::encodeField(tensorExternalData, entry.view());
        }));
  };
  model = Bytes(rewriteFields(model, modelGraph, [&](const Bytes& graph) {
    return protobuf::encodeField(modelGraph, rewriteFields(graph, graphInitializer, rewriteTensor));
  }));
  return oldLocation;
}

/// The data file to delete when the model at `path` is replaced; empty if there is none.
static std::string findOwnedDataFile(const std::string& path) try {
  Bytes model = readFile(path);
  std::string location = replaceDataLocation(model, {});
  std::string stem = getFileName(path);
  bool isOwned = location.starts_with(stem + ".") && location.ends_with(".data") &&
                 location == getFileName(location);
  return isOwned ? path + location.substr(stem.size()) : "";
} catch (const Error&) {
  return "";
}

bool hasExternalData(const abi::Model& model) {
  return findEmbeddedData(getEmbeddedBytes(model)).has_value();
}

void writeOnnxFile(const std::string& path, std::string_view saved) {
  std::optional<Bytes> data = findEmbeddedData(Bytes(saved));
  if (!data) return writeBytesToFile(path, saved);
  if (isStream(path)) failAt(path, "a model with external data must be written to a file");

  // Only the model file is overwritten, so its rename replaces the pair atomically.
  std::string target = resolveSymlinks(path), oldDataPath = findOwnedDataFile(target);
  std::string dataPath = chooseDataPath(target, data->view());
  Bytes model(rewriteFields(Bytes(saved), abi::externalDataField, [](const Bytes&) { return ""; }));
  replaceDataLocation(model, getFileName(dataPath));
  writeBytesToFile(dataPath, data->view());
  try {
    writeBytesToFile(path, model.view());
  } catch (const Error&) {
    unlink(dataPath.c_str());
    throw;
  }
  if (oldDataPath != dataPath) unlink(oldDataPath.c_str());
}

Bytes readWeightsFile(const abi::Model& model, const std::string& path) {
  Bytes file = readFile(path);
  if (!hasExternalData(model) || isSafetensors(file)) return file;
  std::string location = replaceDataLocation(file, {}), target = resolveSymlinks(path);
  if (location.empty()) return file;
  std::string dataPath = target.substr(0, target.rfind('/') + 1) + location;
  if (location != getFileName(location) || resolveSymlinks(dataPath) != dataPath)
    fail("the data file \"{}\" is outside the model's directory; move it beside the model",
         location);
  Bytes data = readFile(dataPath);
  std::string joined = std::string(file.view()) +
                       protobuf::encodeVarint(abi::externalDataField << 3 | protobuf::Delimited) +
                       protobuf::encodeVarint(data.size());
  return Bytes(std::move(joined.append(data.view())));
}

}  // namespace onnxc::runtime
