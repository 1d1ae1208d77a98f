// The services that the C API needs from a platform: memory, files and devices.
// Standalone.cpp defines them for C++ source, and host/LibraryPlatform.cpp for libraries.
#pragma once

#include "runtime/portable/ModelState.h"

/// The platform allocates a subclass.
struct onnxc_instance {
  onnxc::runtime::ModelState* state = nullptr;
  /// For the roles of input, target and output, the shortest range that has all their tensors.
  onnxc::abi::List<onnxc::abi::Tensor> tensorRanges[3] = {};
  int64_t length = 0;           ///< Of the sequences in the caller's buffers.
  int64_t forwardRowCount = 0;  ///< Of the forward pass that `onnxc_backward` may follow, or 0.
  int64_t forwardLength = 0;
  char* preprocessing = nullptr;  ///< A trainer's JSON, which is saved as it was loaded.
  int64_t preprocessingBytes = 0;
};

namespace onnxc::runtime {

/// On every platform, a descriptor starts with its `abi::Model`.
inline const abi::Model& getModel(const onnxc_descriptor* descriptor) {
  return *reinterpret_cast<const abi::Model*>(descriptor);
}

namespace platform {

using Action = FunctionRef<onnxc_status()>;
using Serializer = FunctionRef<onnxc_status(Writer)>;

/// Runs `action`, and returns `failure` if the platform's code in it throws an error.
onnxc_status catchErrors(onnxc_status failure, Action action);

size_t getMemoryBytes(const onnxc_descriptor* descriptor);
/// `options` have been validated.
onnxc_status createInstance(const onnxc_descriptor* descriptor, const onnxc_options& options,
                            onnxc_instance*& instance);
void destroyInstance(onnxc_instance& instance);
/// Gives `instance.preprocessing` a capacity of at least `byteCount`, and keeps its contents.
onnxc_status reservePreprocessing(onnxc_instance& instance, int64_t byteCount);

/// Replaces the file atomically, and only if `serialize` succeeds.
onnxc_status saveToFile(onnxc_instance& instance, onnxc_format format, const char* path,
                        Serializer serialize);
onnxc_status saveToMemory(onnxc_instance& instance, onnxc_buffer& saved, Serializer serialize);
onnxc_status loadFromFile(onnxc_instance& instance, const char* path,
                          FunctionRef<onnxc_status(const Reader&)> deserialize);

// The remaining functions may throw, so they are called within `catchErrors`.

/// Whether a caller's buffer is in device memory. If so, earlier work on it has finished.
bool isOnDevice(onnxc_instance& instance, onnxc_buffer buffer);
/// Stages the rows of such a buffer. The program itself validates their values.
void stageFromDevice(onnxc_instance& instance, const abi::Tensor& tensor, const void* rows,
                     int64_t rowCount);
/// Fills `buffer`, in host or device memory, from the start of a row-major tensor.
void copyTensorOut(onnxc_instance& instance, const abi::Tensor& tensor, onnxc_buffer buffer);
/// Calls `access` with the buffer's contents in host memory, and copies them back if `isOutput`.
onnxc_status accessOnHost(onnxc_instance& instance, onnxc_buffer buffer, bool isOutput,
                          FunctionRef<onnxc_status(void* data)> access);
/// As `ModelState::stageTensor`, but the memory holds the current value.
uint8_t* stageCurrentValue(onnxc_instance& instance, const abi::Tensor& tensor);

}  // namespace platform
}  // namespace onnxc::runtime
