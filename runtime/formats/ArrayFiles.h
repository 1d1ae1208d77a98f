// Array files: NumPy's .npy and .npz, and MNIST's IDX format.
#pragma once

#include "runtime/host/FileSystem.h"
#include "runtime/host/HostArray.h"

namespace onnxc::runtime {

bool isNpy(const Bytes& file);
Array readNpy(const Bytes& file);
void writeNpy(const Array& array, Writer out);

/// Members that are not in `requestedNames` are listed without values, and may have any type.
std::vector<NamedArray> readNpz(const Bytes& file, std::span<const std::string> requestedNames);
void writeNpz(const std::vector<NamedArray>& arrays, Writer out);

bool isIdx(const Bytes& file);
Array readIdx(const Bytes& file);

}  // namespace onnxc::runtime
