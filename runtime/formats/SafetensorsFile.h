// A safetensors file as arrays and metadata in memory.
#pragma once

#include <map>

#include "runtime/host/HostArray.h"
#include "runtime/portable/Safetensors.h"

namespace onnxc::runtime {

struct Safetensors {
  std::vector<NamedArray> arrays;
  std::map<std::string, std::string> metadata;
};

/// The arrays are slices of `file`.
Safetensors readSafetensors(const Bytes& file);
void writeSafetensors(const Safetensors& contents, Writer out);

inline ArrayHeader getArrayHeader(const NamedArray& named) {
  const Shape& shape = named.array.shape;
  return {"", named.name, &getTypeInfo(named.array.type), {shape.data(), std::ssize(shape)}};
}

}  // namespace onnxc::runtime
