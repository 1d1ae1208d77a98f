// The platform of a compiled library: the heap, threads or a GPU, and atomic file writes.
#include <numeric>

#include "runtime/host/ExternalData.h"
#include "runtime/host/FileSystem.h"
#include "runtime/host/Instance.h"
#include "runtime/host/Variants.h"
#include "runtime/portable/Platform.h"

// The library has a private copy of the C++ runtime. This keeps it from printing, and omits the
// 60 KB demangler that it would need to name an exception.
void __gnu_cxx::__verbose_terminate_handler() { std::abort(); }

namespace onnxc::runtime::platform {
namespace {

struct LibraryInstance : onnxc_instance, Instance {
  LibraryInstance(const abi::Model& model, const ExecutorOptions& options)
      : Instance(model, options) {
    state = this;
  }

  std::string preprocessingBuffer, saveBuffer;
};

LibraryInstance& downcast(onnxc_instance& instance) {
  return static_cast<LibraryInstance&>(instance);
}

std::string serializeToString(Serializer serialize) {
  return writeToString([&](Writer out) { requireOk(serialize(out)); });
}

}  // namespace

onnxc_status catchErrors(onnxc_status failure, Action action) try {
  return action();
} catch (const Error& error) {
  return setError(error.status != ONNXC_OK ? error.status : failure, "{}{}{}", error.location,
                  error.location.empty() ? "" : ": ", error.what());
} catch (const std::exception& error) {
  return setError(ONNXC_OUT_OF_RESOURCES, "{}", error.what());
}

size_t getMemoryBytes(const onnxc_descriptor* descriptor) {
  int64_t maxBytes = 0;
  for (const abi::Model* variant = &getModel(descriptor); variant; variant = variant->nextVariant)
    maxBytes = std::max(maxBytes, getRequiredMemoryBytes(*variant));
  return maxBytes;
}

onnxc_status createInstance(const onnxc_descriptor* descriptor, const onnxc_options& options,
                            onnxc_instance*& instance) {
  if (options.threads < ONNXC_ALL_CORES || options.threads > maxThreads)
    return setError(ONNXC_BAD_ARGUMENT, "threads is {}, but must be ONNXC_ALL_CORES or 0 to {}",
                    options.threads, maxThreads);
  const abi::Model& model = getModel(descriptor);
  ONNXC_TRY(catchErrors(ONNXC_UNSUPPORTED_CPU, [&] { return selectVariant(model), ONNXC_OK; }));
  int threads = options.threads == ONNXC_ALL_CORES ? 0 : std::max<int>(options.threads, 1);
  instance = new LibraryInstance(model, {.threads = threads, .memory = options.memory});
  return ONNXC_OK;
}

void destroyInstance(onnxc_instance& instance) { delete &downcast(instance); }

onnxc_status reservePreprocessing(onnxc_instance& instance, int64_t byteCount) {
  std::string& buffer = downcast(instance).preprocessingBuffer;
  buffer.resize(std::max<size_t>(buffer.size(), byteCount));
  instance.preprocessing = buffer.data();
  return ONNXC_OK;
}

onnxc_status saveToFile(onnxc_instance& instance, onnxc_format format, const char* path,
                        Serializer serialize) {
  return catchErrors(ONNXC_BAD_FILE, [&] {
    if (format == ONNXC_WEIGHTS && hasExternalData(instance.state->model))
      writeOnnxFile(path, serializeToString(serialize));
    else
      writeFile(path, [&](Writer out) { requireOk(serialize(out)); });
    return ONNXC_OK;
  });
}

onnxc_status saveToMemory(onnxc_instance& instance, onnxc_buffer& saved, Serializer serialize) {
  return catchErrors(ONNXC_BAD_VALUE, [&] {
    std::string& buffer = downcast(instance).saveBuffer = serializeToString(serialize);
    saved = {buffer.data(), buffer.size()};
    return ONNXC_OK;
  });
}

onnxc_status loadFromFile(onnxc_instance& instance, const char* path,
                          FunctionRef<onnxc_status(const Reader&)> deserialize) {
  return catchErrors(ONNXC_BAD_FILE, [&] {
    return withErrorLocation(
        path, [&] { return deserialize(readWeightsFile(instance.state->model, path)); });
  });
}

bool isOnDevice(onnxc_instance& instance, onnxc_buffer buffer) {
  return downcast(instance).executor->isOnDevice(buffer.data, buffer.bytes);
}

void stageFromDevice(onnxc_instance& instance, const abi::Tensor& tensor, const void* rows,
                     int64_t rowCount) {
  std::vector<int64_t> indices(rowCount);
  std::iota(indices.begin(), indices.end(), 0);
  DeviceRows source{reinterpret_cast<uintptr_t>(rows), getRowBytes(instance.state->model, tensor)};
  downcast(instance).executor->stageDeviceRows(tensor, source, indices);
}

void copyTensorOut(onnxc_instance& instance, const abi::Tensor& tensor, onnxc_buffer buffer) {
  downcast(instance).executor->copyTensorOut(tensor, buffer.data, buffer.bytes);
}

onnxc_status accessOnHost(onnxc_instance& instance, onnxc_buffer buffer, bool isOutput,
                          FunctionRef<onnxc_status(void*)> access) {
  if (!isOnDevice(instance, buffer)) return access(buffer.data);
  Executor& executor = *downcast(instance).executor;
  std::vector<uint8_t> copy(buffer.bytes);
  if (!isOutput) executor.copyMemory(buffer.data, copy.data(), copy.size());
  ONNXC_TRY(access(copy.data()));
  if (isOutput) executor.copyMemory(copy.data(), buffer.data, copy.size());
  return ONNXC_OK;
}

uint8_t* stageCurrentValue(onnxc_instance& instance, const abi::Tensor& tensor) {
  ModelState& state = *instance.state;
  if (!state.model.createGpuExecutor) return state.stageTensor(tensor);
  const uint8_t* fetched = state.fetchTensor(tensor);
  std::vector current(fetched, fetched + getExtentBytes(tensor));
  uint8_t* staged = state.stageTensor(tensor);
  std::ranges::copy(current, staged);
  return staged;
}

}  // namespace onnxc::runtime::platform
