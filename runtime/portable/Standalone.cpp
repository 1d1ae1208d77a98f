// The platform of `--emit cpp`: one thread, static memory, and C's files where there are any.
#include "runtime/portable/FloatMode.h"
#include "runtime/portable/Platform.h"
#include "runtime/portable/StaticMemory.h"

#if __STDC_HOSTED__
#include <stdio.h>
#ifdef _WIN32
#include <io.h>
extern "C" __declspec(dllimport) int __stdcall MoveFileExA(const char*, const char*, unsigned long);
#elif __has_include(<unistd.h>)
#include <unistd.h>
#endif
#endif

namespace onnxc::runtime {
namespace {

/// Lives at the start of the instance's memory.
struct StandaloneInstance : onnxc_instance, ModelState {
  StandaloneInstance(const onnxc_descriptor& descriptor, uint8_t* instanceMemory, SlotFlag* slot)
      : ModelState(descriptor.model),
        memory(instanceMemory),
        memoryBytes(descriptor.instanceBytes),
        isSlotTaken(slot) {
    state = this;
    preprocessing = reinterpret_cast<char*>(memory + preprocessingOffset);
    ONNXC_C(memset)(getArena(), 0, static_cast<size_t>(getRequiredMemoryBytes(model)));
    initializeTensors();
  }

  /// Placement new, which needs no header.
  static void* operator new(size_t, void* address) { return address; }

  uint8_t* getArena() const { return memory + arenaOffset; }

  uint8_t* memory;
  size_t memoryBytes;
  SlotFlag* isSlotTaken;  ///< Null in the caller's memory.
  bool isPrepacked = false;
};

static_assert(sizeof(StandaloneInstance) <= preprocessingOffset);

template <typename Base>
StandaloneInstance& downcast(Base& base) {
  return static_cast<StandaloneInstance&>(base);
}

}  // namespace

void print(Writer out, float number) {
#if __STDC_HOSTED__
  char text[32];
  snprintf(text, sizeof text, "%g", static_cast<double>(number));
  print(out, text);
#else
  printFormatted(out, "the float with bits 0x{}", HexDigits(bitCast<uint32_t>(number)).text);
#endif
}

uint8_t* ModelState::stageTensor(const abi::Tensor& tensor) {
  downcast(*this).isPrepacked &= !isWeight(tensor);
  return downcast(*this).getArena() + tensor.offset;
}

const uint8_t* ModelState::fetchTensor(const abi::Tensor& tensor) {
  return downcast(*this).getArena() + tensor.offset;
}

void ModelState::runProgram(const abi::Program& program) {
  StandaloneInstance& self = downcast(*this);
  auto runLaunches = [&](const abi::Program& launches) {
    for (const abi::Launch& launch : launches)
      launch.kernel(self.getArena(), nullptr, 0, 1, nullptr);
  };
  FloatModeScope floatMode;
  if (!self.isPrepacked) runLaunches(model.prepack);
  self.isPrepacked = true;
  runLaunches(program);
}

// The C API waits after every program, so the arena still has the metrics.
StepMetrics ModelState::waitForPrograms() {
  return scalars.readMetrics(downcast(*this).getArena());
}

namespace platform {

onnxc_status catchErrors(onnxc_status, Action action) { return action(); }

size_t getMemoryBytes(const onnxc_descriptor* descriptor) {
  return descriptor->model.version == sourceVersion ? descriptor->instanceBytes : 0;
}

onnxc_status createInstance(const onnxc_descriptor* descriptor, const onnxc_options& options,
                            onnxc_instance*& instance) {
  if (descriptor->model.version != sourceVersion)
    return setError(ONNXC_BAD_ARGUMENT, "the model is not C++ source from this version of onnxc");
  auto* memory = static_cast<uint8_t*>(options.memory);
  SlotFlag* slot = nullptr;
  for (size_t index = 0; !memory; ++index) {
    if (index == getSlotCount(descriptor->instanceBytes))
      return setError(ONNXC_OUT_OF_RESOURCES,
                      "there is static memory for only {} instances; pass memory in the options, "
                      "or raise ONNXC_INSTANCES",
                      index);
    slot = &descriptor->isSlotTaken[index];
    if (!slot->exchange(true)) memory = descriptor->slots + index * descriptor->instanceBytes;
  }
  instance = new (memory) StandaloneInstance(*descriptor, memory, slot);
  return ONNXC_OK;
}

void destroyInstance(onnxc_instance& instance) {
  if (SlotFlag* slot = downcast(instance).isSlotTaken) slot->exchange(false);
}

onnxc_status reservePreprocessing(onnxc_instance&, int64_t byteCount) {
  if (byteCount <= int64_t{ONNXC_NOTE_BYTES}) return ONNXC_OK;
  return setError(ONNXC_OUT_OF_RESOURCES, "the preprocessing metadata needs ONNXC_NOTE_BYTES={}",
                  byteCount);
}

onnxc_status saveToMemory(onnxc_instance& instance, onnxc_buffer& saved, Serializer serialize) {
  StandaloneInstance& self = downcast(instance);
  size_t offset = getSaveBufferOffset(static_cast<size_t>(self.model.arenaBytes));
  BufferWriter writer{self.memory + offset, static_cast<int64_t>(self.memoryBytes - offset)};
  ONNXC_TRY(serialize(writer));
  if (writer.size > writer.capacity)
    return setError(ONNXC_OUT_OF_RESOURCES,
                    "saving needs {} bytes, but the buffer has {}; see ONNXC_SAVES_TO_MEMORY",
                    writer.size, writer.capacity);
  saved = {writer.buffer, static_cast<size_t>(writer.size)};
  return ONNXC_OK;
}

#if __STDC_HOSTED__
/// Flushes `file` to disk, closes it, and renames it over `path`.
static bool commitFile(FILE* file, const char* temporaryPath, const char* path) {
  bool isWritten = fflush(file) == 0 && !ferror(file);
#ifdef _WIN32
  isWritten = isWritten && _commit(_fileno(file)) == 0;
  return fclose(file) == 0 && isWritten && MoveFileExA(temporaryPath, path, /*replace=*/1);
#else
#if defined(_POSIX_FSYNC) && !defined(__wasm__)
  isWritten = isWritten && fsync(fileno(file)) == 0;
#endif
  return fclose(file) == 0 && isWritten && rename(temporaryPath, path) == 0;
#endif
}

onnxc_status saveToFile(onnxc_instance&, onnxc_format, const char* path, Serializer serialize) {
  char temporaryPath[4096];
  int length = snprintf(temporaryPath, sizeof temporaryPath, "%s.partial", path);
  FILE* file = length < int{sizeof temporaryPath} ? fopen(temporaryPath, "wb") : nullptr;
  if (!file) return setError(ONNXC_BAD_FILE, "{}: cannot write the file", path);
  onnxc_status status = serialize([&](const void* data, int64_t byteCount) {
    if (byteCount > 0) fwrite(data, 1, static_cast<size_t>(byteCount), file);
  });
  if (status != ONNXC_OK)
    fclose(file);
  else if (!commitFile(file, temporaryPath, path))
    status = setError(ONNXC_BAD_FILE, "{}: cannot write the file", path);
  if (status != ONNXC_OK) remove(temporaryPath);
  return status;
}

onnxc_status loadFromFile(onnxc_instance&, const char* path,
                          FunctionRef<onnxc_status(const Reader&)> deserialize) {
  FILE* file = fopen(path, "rb");
  if (!file) return setError(ONNXC_BAD_FILE, "{}: cannot read the file", path);
  int64_t size = fseek(file, 0, SEEK_END) == 0 ? ftell(file) : -1, position = size;
  bool hasFailed = size < 0;
  auto read = [&](int64_t offset, int64_t byteCount, void* to) {
    auto count = static_cast<size_t>(byteCount);
    hasFailed = hasFailed ||
                (offset != position && fseek(file, static_cast<long>(offset), SEEK_SET) != 0) ||
                fread(to, 1, count, file) != count;
    if (hasFailed) ONNXC_C(memset)(to, 0, count);
    position = offset + byteCount;
  };
  FunctionRef<void(int64_t, int64_t, void*)> readFromFile = read;
  onnxc_status status = hasFailed ? ONNXC_BAD_FILE : deserialize({nullptr, size, &readFromFile});
  fclose(file);
  return hasFailed ? setError(ONNXC_BAD_FILE, "{}: cannot read the file", path) : status;
}
#else
onnxc_status saveToFile(onnxc_instance&, onnxc_format, const char*, Serializer) {
  return setError(ONNXC_BAD_ARGUMENT, "a freestanding build has no files; use onnxc_save_memory");
}

onnxc_status loadFromFile(onnxc_instance&, const char*, FunctionRef<onnxc_status(const Reader&)>) {
  return setError(ONNXC_BAD_ARGUMENT, "a freestanding build has no files; use onnxc_load_memory");
}
#endif

bool isOnDevice(onnxc_instance&, onnxc_buffer) { return false; }

void stageFromDevice(onnxc_instance&, const abi::Tensor&, const void*, int64_t) {}

void copyTensorOut(onnxc_instance& instance, const abi::Tensor& tensor, onnxc_buffer buffer) {
  copyBytes(buffer.data, instance.state->fetchTensor(tensor), static_cast<int64_t>(buffer.bytes));
}

onnxc_status accessOnHost(onnxc_instance&, onnxc_buffer buffer, bool,
                          FunctionRef<onnxc_status(void*)> access) {
  return access(buffer.data);
}

uint8_t* stageCurrentValue(onnxc_instance& instance, const abi::Tensor& tensor) {
  return instance.state->stageTensor(tensor);
}

}  // namespace platform
}  // namespace onnxc::runtime
