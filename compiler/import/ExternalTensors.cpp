// Reads tensors from the data files beside a model, and moves large ones out of a model.
#include <fstream>

#include "compiler/import/ProtoUtils.h"

namespace onnxc::import {
namespace {

namespace fs = std::filesystem;

uint64_t getExternalField(const proto::TensorProto& tensor, const char* key, uint64_t fallback) {
  std::string text = getMetadata(tensor.external_data(), key);
  require(text.empty() || !StringRef(text).getAsInteger(10, fallback),
          "the external data's {} is \"{}\"; expected a non-negative integer", key, text);
  return fallback;
}

bool isInsideDirectory(const fs::path& relative) {
  return !relative.empty() && relative.is_relative() && *relative.begin() != "..";
}

}  // namespace

// A model must not be able to copy an arbitrary file into the trainer. In a download cache the
// model is a symbolic link too, so the directory of its target is also allowed.
fs::path DataFiles::resolvePath(const std::string& location) const {
  bool isInside = isInsideDirectory(fs::path(location).lexically_normal());
  fs::path path = model.parent_path() / location;
  if (isInside) {
    std::error_code error;
    fs::path realPath = fs::canonical(path, error);
    require(!error, "cannot read the data file \"{}\": {}", path.string(), error.message());
    isInside =
        isInsideDirectory(realPath.lexically_relative(fs::canonical(model).parent_path())) ||
        isInsideDirectory(realPath.lexically_relative(fs::canonical(model.parent_path() / ".")));
  }
  require(isInside,
          "the data file \"{}\" is outside the model's directory; move it beside the model",
          location);
  return path;
}

std::string DataFiles::readTensor(const proto::TensorProto& tensor, uint64_t bytes) {
  fs::path path = resolvePath(getMetadata(tensor.external_data(), "location"));
  std::error_code error;
  uint64_t available = fs::file_size(path, error);
  require(!error, "cannot read the data file \"{}\": {}", path.string(), error.message());

  uint64_t offset = getExternalField(tensor, "offset", 0);
  uint64_t length = getExternalField(tensor, "length", bytes);
  require(offset <= available && length <= available - offset,
          "cannot read {} bytes at offset {} of \"{}\", which has {} bytes", length, offset,
          path.string(), available);
  // Tied weights may share their bytes, but a small file must not be able to exhaust memory.
  constexpr uint64_t maxReadFactor = 16;
  require((bytesRead[path] += length) / maxReadFactor <= available,
          "the tensors in the data file \"{}\" total more than {} times its size", path.string(),
          maxReadFactor);
  std::string data(length, '\0');
  std::ifstream file(path, std::ios::binary);
  file.seekg(static_cast<std::streamoff>(offset));
  require(file.read(data.data(), std::ssize(data)).good(), "cannot read the data file \"{}\"",
          path.string());
  return data;
}

std::vector<ExternalTensor> externalizeTensors(proto::GraphProto& graph) {
  constexpr size_t minBytes = 1024;    // Shape inference cannot see into external tensors.
  constexpr int64_t pageBytes = 4096;  // The format recommends offsets that mmap accepts.
  std::vector<ExternalTensor> moved;
  int64_t end = 0;
  for (proto::TensorProto& tensor : *graph.mutable_initializer()) {
    if (tensor.raw_data().size() < minBytes) continue;
    auto offset = static_cast<int64_t>(llvm::alignTo(end, pageBytes));
    int64_t length = std::ssize(tensor.raw_data());
    end = offset + length;
    setMetadata(*tensor.mutable_external_data(), "offset", std::to_string(offset));
    setMetadata(*tensor.mutable_external_data(), "length", std::to_string(length));
    tensor.set_data_location(proto::TensorProto::EXTERNAL);
    moved.push_back({tensor.name(), offset, std::move(*tensor.mutable_raw_data())});
    tensor.clear_raw_data();
  }
  return moved;
}

}  // namespace onnxc::import
