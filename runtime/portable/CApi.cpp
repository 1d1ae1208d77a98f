// The C API of onnxc.h.
#include "runtime/portable/Checkpoint.h"
#include "runtime/portable/ProgramCall.h"

namespace onnxc::runtime {
namespace {

static_assert(int{ONNXC_GRADIENT} == static_cast<int>(Role::Gradient) &&
              int{ONNXC_BOOL} == static_cast<int>(abi::ElementType::Bool));

constexpr Role inputsAndTargets[] = {Role::Input, Role::Target};
constexpr Role inputsAndOutputs[] = {Role::Input, Role::Output};
constexpr Role targetsAndGradients[] = {Role::Target, Role::Gradient};

size_t countTensors(const abi::Model& model, Role role) {
  size_t count = 0;
  for (const abi::Tensor& tensor : model.tensors) count += tensor.role == role;
  return count;
}

onnxc_status runObjective(abi::Program abi::Objective::* program, onnxc_instance* instance,
                          const onnxc_buffer* buffers, size_t count, onnxc_score* score) {
  ONNXC_CHECK_NOT_NULL(instance);
  ModelState& state = *instance->state;
  ONNXC_TRY(checkHasObjective(state.model));
  if (state.model.backward.count > 0)
    return setError(
        ONNXC_BAD_ARGUMENT,
        "the model was compiled with --loss external; call forward, backward and update");
  const abi::Objective& objective = *state.model.objectives.items;
  ProgramCall call(*instance, {inputsAndTargets, 2}, &objective, buffers);
  ONNXC_TRY(call.checkSizes(count));
  ONNXC_TRY(call.runProgram(objective.*program));
  return platform::catchErrors(ONNXC_BAD_VALUE, [&] {
    bool hasAccuracy = program == &abi::Objective::evaluate && getClassCount(objective) > 0;
    if (score)
      *score = {state.getScalar<float>(state.scalars.loss),
                hasAccuracy ? static_cast<float>(call.metrics.getAccuracy())
                            : /*NaN*/ bitCast<float>(0x7FC00000)};
    int64_t accumulation = program == &abi::Objective::step ? state.model.accumulation : 0;
    bool isUpdateDue = accumulation > 0 &&
                       state.getScalar<int64_t>(state.scalars.accumulatedCount) >= accumulation;
    return isUpdateDue ? onnxc_update(instance) : ONNXC_OK;
  });
}

onnxc_status checkHasExternalLoss(const onnxc_instance* instance) {
  ONNXC_CHECK_NOT_NULL(instance);
  if (instance->state->model.backward.count > 0) return ONNXC_OK;
  return setError(ONNXC_BAD_ARGUMENT,
                  "the call needs a model that was compiled with --loss external");
}

/// Looks a tensor up, and calls `access(tensor, hostData)` if `buffer` has the tensor's size.
template <typename Access>
onnxc_status accessTensor(onnxc_instance* instance, onnxc_role role, const char* name,
                          onnxc_buffer buffer, bool isOutput, Access access) {
  ONNXC_CHECK_NOT_NULL(instance);
  ONNXC_CHECK_NOT_NULL(name);
  const abi::Tensor* tensor = findTensor(instance->state->model, Role{role}, name);
  if (!tensor)
    return setError(ONNXC_BAD_ARGUMENT, "the model has no tensor \"{}\" in that role", name);
  if (auto expectedBytes = static_cast<size_t>(getDenseBytes(*tensor));
      buffer.bytes != expectedBytes)
    return setError(ONNXC_BAD_ARGUMENT, "\"{}\" takes {} bytes, not {}", name, expectedBytes,
                    buffer.bytes);
  if (buffer.bytes > 0 && !buffer.data)
    return setError(ONNXC_BAD_ARGUMENT, "the buffer for \"{}\" is null", name);
  return platform::catchErrors(ONNXC_BAD_ARGUMENT, [&] {
    return platform::accessOnHost(*instance, buffer, isOutput,
                                  [&](void* data) { return access(*tensor, data); });
  });
}

onnxc_status checkWrittenValues(const abi::Tensor& tensor, const void* values) {
  if (tensor.elementType != abi::ElementType::F32 || tensor.role == Role::Frozen) return ONNXC_OK;
  ONNXC_TRY(checkValues(tensor, {Constraint::Kind::Finite}, values, getDenseBytes(tensor)));
  if (tensor.role != Role::Hyperparameter) return ONNXC_OK;
  const char* range = findViolatedRange(tensor.name, load<float>(values));
  if (!range) return ONNXC_OK;
  return setError(ONNXC_BAD_VALUE, "\"{}\" is {}, but must be {}", tensor.name, load<float>(values),
                  range);
}

onnxc_status serializeInstance(onnxc_instance& instance, onnxc_format format, Writer out) {
  MetadataEntry preprocessing{checkpoint_key::preprocessing,
                              {instance.preprocessing, instance.preprocessingBytes}};
  if (format == ONNXC_WEIGHTS)
    return saveOnnx(*instance.state, preprocessing.value, /*savesResults=*/true, out);
  return saveCheckpoint(*instance.state, {&preprocessing, 1}, {}, out);
}

/// A `Writer` that hashes the --standardize statistics, which end the preprocessing JSON.
struct StandardizationHasher {
  void operator()(const void* data, int64_t byteCount) {
    constexpr StringView key = "standardization\":";
    for (char character : StringView(static_cast<const char*>(data), byteCount)) {
      if (matchedCount == key.size)
        crc(&character, 1);
      else
        matchedCount = character == key.data[matchedCount] ? matchedCount + 1 : 0;
    }
  }

  Crc32<> crc;
  int64_t matchedCount = 0;
};

/// A library passes inputs to its graph unchanged, so the graph must have the weights' statistics.
onnxc_status checkSameStandardization(const onnxc_instance& instance, const Reader& file) {
  StandardizationHasher current, loaded;
  current(instance.preprocessing, instance.preprocessingBytes);
  readPreprocessing(file, loaded);
  if (current.crc.getValue() == loaded.crc.getValue()) return ONNXC_OK;
  return setError(ONNXC_BAD_FILE,
                  "the file's --standardize statistics differ from the library's; compile the "
                  "library from the trained model");
}

int64_t countPreprocessingBytes(const Reader& file) {
  BufferWriter counter;
  readPreprocessing(file, counter);
  return counter.size;
}

/// Replaces the instance's preprocessing if `load` succeeds and `file` has any.
onnxc_status loadWithPreprocessing(onnxc_instance& instance, const Reader& file,
                                   platform::Action load) {
  int64_t byteCount = countPreprocessingBytes(file);
  ONNXC_TRY(platform::reservePreprocessing(instance, byteCount));
  ONNXC_TRY(load());
  readPreprocessing(file, BufferWriter{instance.preprocessing, byteCount});
  if (byteCount > 0) instance.preprocessingBytes = byteCount;
  instance.forwardRowCount = 0;
  return ONNXC_OK;
}

onnxc_status deserializeInstance(onnxc_instance& instance, onnxc_format format,
                                 const Reader& file) {
  bool isWeights = format == ONNXC_WEIGHTS;
  if ((isWeights || isSafetensors(file)) && countPreprocessingBytes(file) > 0)
    ONNXC_TRY(checkSameStandardization(instance, file));
  return loadWithPreprocessing(instance, file, [&] {
    return isWeights ? loadWeights(*instance.state, file) : loadCheckpoint(*instance.state, file);
  });
}

onnxc_status initializeInstance(onnxc_instance& instance, int64_t seed) {
  ModelState& state = *instance.state;
  for (const abi::Tensor& tensor : state.model.tensors) {
    if (tensor.role > Role::Output) continue;
    abi::List<abi::Tensor>& range = instance.tensorRanges[static_cast<int>(tensor.role)];
    if (!range.items) range.items = &tensor;
    range.count = &tensor + 1 - range.items;
  }
  instance.length = getMaxLength(state.model);
  state.setScalar(state.scalars.seed, seed);
  return loadWithPreprocessing(instance, getEmbeddedFile(state.model), [] { return ONNXC_OK; });
}

}  // namespace
}  // namespace onnxc::runtime

// NOLINTBEGIN(google-build-using-namespace): only the API's functions follow.
using namespace onnxc::runtime;
using onnxc::abi::Tensor;
// NOLINTEND(google-build-using-namespace)

int onnxc_api_version() { return ONNXC_API_VERSION; }
const char* onnxc_last_error() { return lastError; }
int64_t onnxc_batch(const onnxc_descriptor* model) { return getModel(model).batch; }
size_t onnxc_memory_bytes(const onnxc_descriptor* model) { return platform::getMemoryBytes(model); }

size_t onnxc_tensor_count(const onnxc_descriptor* model, onnxc_role role) {
  return countTensors(getModel(model), Role{role});
}

onnxc_status onnxc_describe(const onnxc_descriptor* model, onnxc_role role, size_t index,
                            onnxc_tensor* tensor) {
  ONNXC_CHECK_NOT_NULL(model);
  ONNXC_CHECK_NOT_NULL(tensor);
  size_t count = 0;
  for (const Tensor& found : getModel(model).tensors) {
    if (found.role != Role{role} || count++ < index) continue;
    *tensor = {found.name, found.shape.items, static_cast<size_t>(found.shape.count),
               static_cast<size_t>(getDenseBytes(found)),
               static_cast<onnxc_type>(found.elementType)};
    return ONNXC_OK;
  }
  return setError(ONNXC_BAD_ARGUMENT, "index is {}, but the model has only {} tensors in that role",
                  index, count);
}

size_t onnxc_length_axis(const onnxc_descriptor* model, onnxc_role role, const char* name) {
  const Tensor* tensor = model && name ? findTensor(getModel(model), Role{role}, name) : nullptr;
  return tensor ? static_cast<size_t>(tensor->lengthAxis) : 0;
}

onnxc_status onnxc_create(const onnxc_descriptor* model, const onnxc_options* options,
                          onnxc_instance** instance) {
  ONNXC_CHECK_NOT_NULL(instance);
  *instance = nullptr;
  ONNXC_CHECK_NOT_NULL(model);
  onnxc_options chosen = options ? *options : onnxc_options{};
  constexpr auto alignment = static_cast<uintptr_t>(onnxc::abi::arenaAlignment);
  if (chosen.memory && (chosen.memory_bytes < onnxc_memory_bytes(model) ||
                        reinterpret_cast<uintptr_t>(chosen.memory) % alignment != 0))
    return setError(ONNXC_BAD_ARGUMENT, "the memory must have {} bytes, aligned to {}",
                    onnxc_memory_bytes(model), alignment);
  onnxc_instance* created = nullptr;
  onnxc_status status = platform::catchErrors(ONNXC_OUT_OF_RESOURCES, [&] {
    ONNXC_TRY(platform::createInstance(model, chosen, created));
    return initializeInstance(*created, chosen.seed);
  });
  if (status == ONNXC_OK)
    *instance = created;
  else
    onnxc_destroy(created);
  return status;
}

void onnxc_destroy(onnxc_instance* instance) {
  if (instance) platform::destroyInstance(*instance);
}

onnxc_status onnxc_set_length(onnxc_instance* instance, int64_t length) {
  ONNXC_CHECK_NOT_NULL(instance);
  int64_t maxLength = getMaxLength(instance->state->model);
  if (maxLength == 0)
    return setError(ONNXC_BAD_ARGUMENT, "length is {}, but the model's shapes are fixed; {}",
                    length, fixedLengthAdvice);
  if (length < 1 || length > maxLength)
    return setError(ONNXC_BAD_ARGUMENT, "length is {}, but must be 1 to {}, which --dim sets",
                    length, maxLength);
  instance->length = length;
  return ONNXC_OK;
}

onnxc_status onnxc_step(onnxc_instance* instance, const onnxc_buffer* buffers, size_t count,
                        onnxc_score* score) {
  return runObjective(&onnxc::abi::Objective::step, instance, buffers, count, score);
}

onnxc_status onnxc_evaluate(onnxc_instance* instance, const onnxc_buffer* buffers, size_t count,
                            onnxc_score* score) {
  return runObjective(&onnxc::abi::Objective::evaluate, instance, buffers, count, score);
}

onnxc_status onnxc_gradients(onnxc_instance* instance, const onnxc_buffer* buffers, size_t count,
                             onnxc_score* score) {
  return runObjective(&onnxc::abi::Objective::gradients, instance, buffers, count, score);
}

onnxc_status onnxc_predict(onnxc_instance* instance, const onnxc_buffer* buffers, size_t count) {
  ONNXC_CHECK_NOT_NULL(instance);
  const auto& model = instance->state->model;
  ProgramCall call(*instance, {inputsAndOutputs, 2}, nullptr, buffers);
  ONNXC_TRY(call.checkSizes(count));
  return call.runProgram(call.rowCount == 1 && model.predictRow.count > 0 ? model.predictRow
                                                                          : model.predict);
}

onnxc_status onnxc_forward(onnxc_instance* instance, const onnxc_buffer* buffers, size_t count) {
  ONNXC_TRY(checkHasExternalLoss(instance));
  const auto& model = instance->state->model;
  ProgramCall call(*instance, {inputsAndOutputs, 2}, model.objectives.items, buffers);
  ONNXC_TRY(call.checkSizes(count));
  instance->forwardRowCount = 0;
  ONNXC_TRY(call.runProgram(model.forward));
  instance->forwardRowCount = call.rowCount;
  instance->forwardLength = instance->length;
  return ONNXC_OK;
}

onnxc_status onnxc_backward(onnxc_instance* instance, const onnxc_buffer* buffers, size_t count) {
  ONNXC_TRY(checkHasExternalLoss(instance));
  const auto& model = instance->state->model;
  int roleCount = count == countTensors(model, Role::Target) ? 1 : 2;
  ProgramCall call(*instance, {targetsAndGradients, roleCount}, model.objectives.items, buffers);
  ONNXC_TRY(call.checkSizes(count));
  if (instance->forwardRowCount == 0)
    return setError(ONNXC_BAD_ARGUMENT, "backward needs a forward pass with the current weights");
  if (call.rowCount != instance->forwardRowCount)
    return setError(ONNXC_BAD_ARGUMENT, "the forward pass had {} rows, not {}",
                    instance->forwardRowCount, call.rowCount);
  if (instance->length != instance->forwardLength)
    return setError(ONNXC_BAD_ARGUMENT, "the forward pass had length {}, not {}",
                    instance->forwardLength, instance->length);
  return call.runProgram(model.backward);
}

onnxc_status onnxc_update(onnxc_instance* instance) {
  ONNXC_CHECK_NOT_NULL(instance);
  ModelState& state = *instance->state;
  if (state.model.accumulation == 0) ONNXC_TRY(checkHasExternalLoss(instance));
  return platform::catchErrors(ONNXC_BAD_VALUE, [&] {
    if (state.model.accumulation > 0 &&
        state.getScalar<int64_t>(state.scalars.accumulatedCount) == 0)
      return ONNXC_OK;
    StepMetrics metrics;
    ONNXC_TRY(runAndWait(state, state.model.update, metrics));
    instance->forwardRowCount = 0;
    return ONNXC_OK;
  });
}

onnxc_status onnxc_zero_gradients(onnxc_instance* instance) {
  ONNXC_TRY(checkHasExternalLoss(instance));
  return platform::catchErrors(ONNXC_BAD_ARGUMENT, [&] {
    for (const Tensor& tensor : instance->state->model.tensors)
      if (tensor.role == Role::Gradient) instance->state->zeroTensor(tensor);
    return ONNXC_OK;
  });
}

onnxc_status onnxc_read(onnxc_instance* instance, onnxc_role role, const char* name, void* data,
                        size_t bytes) {
  auto read = [&](const Tensor& tensor, void* values) {
    instance->state->readTensor(tensor, BufferWriter{values, getDenseBytes(tensor)});
    return ONNXC_OK;
  };
  return accessTensor(instance, role, name, {data, bytes}, /*isOutput=*/true, read);
}

onnxc_status onnxc_write(onnxc_instance* instance, onnxc_role role, const char* name,
                         const void* data, size_t bytes) {
  auto write = [&](const Tensor& tensor, const void* values) {
    ONNXC_TRY(checkWrittenValues(tensor, values));
    instance->state->writeTensor(tensor, getStorageType(tensor), {values, getDenseBytes(tensor)});
    if (isWeight(tensor)) instance->forwardRowCount = 0;
    return ONNXC_OK;
  };
  return accessTensor(instance, role, name, {const_cast<void*>(data), bytes}, /*isOutput=*/false,
                      write);
}

onnxc_status onnxc_blend(onnxc_instance* instance, onnxc_instance* source, float fraction) {
  ONNXC_CHECK_NOT_NULL(instance);
  ONNXC_CHECK_NOT_NULL(source);
  if (instance->state->model.tensors.items != source->state->model.tensors.items)
    return setError(ONNXC_BAD_ARGUMENT, "instance and source are of different models");
  if (!(fraction >= 0 && fraction <= 1))
    return setError(ONNXC_BAD_ARGUMENT, "fraction is {}, but must be between 0 and 1", fraction);
  instance->forwardRowCount = 0;
  if (instance == source) return ONNXC_OK;
  return platform::catchErrors(ONNXC_BAD_ARGUMENT, [&] {
    for (const Tensor& tensor : instance->state->model.tensors) {
      if (!isWeight(tensor) || tensor.elementType != onnxc::abi::ElementType::F32) continue;
      // Both instances have the same layout, and its padding stays zero.
      const uint8_t* sourceValues = source->state->fetchTensor(tensor);
      auto* values = reinterpret_cast<float*>(platform::stageCurrentValue(*instance, tensor));
      for (int64_t i = 0, count = getExtentBytes(tensor) / int64_t{sizeof(float)}; i < count; ++i)
        if (auto other = load<float>(sourceValues, i); values[i] != other)
          values[i] = (1 - fraction) * values[i] + fraction * other;
    }
    return ONNXC_OK;
  });
}

onnxc_status onnxc_save(onnxc_instance* instance, onnxc_format format, const char* path) {
  ONNXC_CHECK_NOT_NULL(instance);
  ONNXC_CHECK_NOT_NULL(path);
  return platform::saveToFile(*instance, format, path, [&](Writer out) {
    return serializeInstance(*instance, format, out);
  });
}

onnxc_status onnxc_load(onnxc_instance* instance, onnxc_format format, const char* path) {
  ONNXC_CHECK_NOT_NULL(instance);
  ONNXC_CHECK_NOT_NULL(path);
  return platform::loadFromFile(*instance, path, [&](const Reader& file) {
    onnxc_status status = deserializeInstance(*instance, format, file);
    return status == ONNXC_OK ? status : setError(status, "{}: {}", path, lastError);
  });
}

onnxc_status onnxc_save_memory(onnxc_instance* instance, onnxc_format format, onnxc_buffer* saved) {
  ONNXC_CHECK_NOT_NULL(instance);
  ONNXC_CHECK_NOT_NULL(saved);
  return platform::saveToMemory(
      *instance, *saved, [&](Writer out) { return serializeInstance(*instance, format, out); });
}

onnxc_status onnxc_load_memory(onnxc_instance* instance, onnxc_format format, const void* data,
                               size_t bytes) {
  ONNXC_CHECK_NOT_NULL(instance);
  if (bytes > 0) ONNXC_CHECK_NOT_NULL(data);
  return platform::catchErrors(ONNXC_BAD_FILE, [&] {
    return deserializeInstance(*instance, format, {data, static_cast<int64_t>(bytes)});
  });
}
