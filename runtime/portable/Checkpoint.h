// An instance's whole state as a safetensors file, with the model's own names and shapes.
#pragma once

#include "runtime/portable/Crc32.h"
#include "runtime/portable/OnnxPatch.h"
#include "runtime/portable/Safetensors.h"

namespace onnxc::runtime {

inline constexpr const char* checkpointFormat = "1";

/// The keys of a checkpoint's metadata.
namespace checkpoint_key {
inline constexpr const char *format = "onnxc_checkpoint", *checksum = "checksum",
                            *optimizer = "optimizer", *preprocessing = "preparation";
}  // namespace checkpoint_key

inline constexpr const char *optimizerPrefix = "optimizer/", *runPrefix = "run/";

/// Whether `tensor` accumulates gradients for the next update. Between updates these are zero and
/// are not saved, so that a checkpoint does not depend on `--accumulate`.
inline bool isAccumulator(const ModelState& state, const abi::Tensor& tensor) {
  return &tensor == state.scalars.accumulatedCount ||
         (tensor.role == Role::Runtime && skipPrefix(tensor.name, abi::accumulatorPrefix));
}

/// The text before the tensor's name in its key, or null if checkpoints omit the tensor.
inline const char* getKeyPrefix(const ModelState& state, const abi::Tensor& tensor) {
  if (isWeight(tensor)) return "";
  if (tensor.role == Role::OptimizerState || tensor.role == Role::Hyperparameter)
    return optimizerPrefix;
  bool isRunState = &tensor == state.scalars.step || &tensor == state.scalars.seed;
  return isRunState || isAccumulator(state, tensor) ? runPrefix : nullptr;
}

/// Empty for a model that was compiled with --loss none.
inline const char* getOptimizerName(const abi::Model& model) {
  return model.optimizer ? model.optimizer : "";
}

/// A checkpoint's checksum is the sum of the CRC-32 of each name followed by its value, so it does
/// not depend on their order. The safetensors format itself would not detect a flipped bit.
template <typename WriteNameAndValue>
uint32_t computeEntryChecksum(WriteNameAndValue write) {
  Crc32<> crc;
  write(crc);
  return crc.getValue();
}

struct MetadataEntry {
  StringView key, value;
};

struct ExtraArray {
  ArrayHeader header;
  StringView bytes;
};

/// Fails if the name of `weight` is also the key of another entry.
inline onnxc_status checkKeyIsUnique(const ModelState& state, const abi::Tensor& weight) {
  bool isDuplicate = isEqual(weight.name, safetensorsMetadataKey);
  if (skipPrefix(weight.name, optimizerPrefix) || skipPrefix(weight.name, runPrefix))
    for (const abi::Tensor& other : state.model.tensors)
      if (const char* prefix = isWeight(other) ? nullptr : getKeyPrefix(state, other))
        isDuplicate |= isEqual(weight.name, prefix, other.name);
  if (!isDuplicate) return ONNXC_OK;
  return setError(ONNXC_BAD_VALUE, "checkpoints reserve the name \"{}\"; rename that weight",
                  weight.name);
}

/// The names of `extraArrays` must start with `runPrefix`. Nothing is written on failure.
inline onnxc_status saveCheckpoint(ModelState& state, abi::List<MetadataEntry> extraMetadata,
                                   abi::List<ExtraArray> extraArrays, Writer out) {
  bool savesAccumulators = state.getScalar<int64_t>(state.scalars.accumulatedCount) != 0;
  auto forEachTensor = [&](auto visit) {
    for (const abi::Tensor& tensor : state.model.tensors)
      if (const char* prefix = getKeyPrefix(state, tensor))
        if (savesAccumulators || !isAccumulator(state, tensor)) visit(tensor, prefix);
  };
  auto forEachMetadata = [&](auto visit) {
    visit(checkpoint_key::format, checkpointFormat);
    visit(checkpoint_key::optimizer, getOptimizerName(state.model));
    for (auto [key, value] : extraMetadata) visit(key, value);
  };

  uint32_t checksum = 0;
  auto addToChecksum = [&](StringView name, StringView value) {
    checksum += computeEntryChecksum([&](Writer crc) { printFormatted(crc, "{}{}", name, value); });
  };
  forEachMetadata(addToChecksum);
  for (const ExtraArray& array : extraArrays) addToChecksum(array.header.name, array.bytes);
  onnxc_status status = ONNXC_OK;
  forEachTensor([&](const abi::Tensor& tensor, const char* prefix) {
    if (status == ONNXC_OK && isWeight(tensor)) status = checkKeyIsUnique(state, tensor);
    checksum += computeEntryChecksum([&](Writer crc) {
      printFormatted(crc, "{}{}", prefix, tensor.name);
      state.readTensor(tensor, [&](const void* values, int64_t byteCount) {
        const TypeInfo& type = getStorageType(tensor);
        if (status == ONNXC_OK)
          status = checkFiniteForSaving(tensor, type, values, byteCount / type.bytes);
        crc(values, byteCount);
      });
    });
  });
  ONNXC_TRY(status);

  writeSafetensorsHeader(
      out,
      [&](auto visit) {
        visit(checkpoint_key::checksum, HexDigits(checksum).text);
        forEachMetadata(visit);
      },
      [&](auto visit) {
        for (const ExtraArray& array : extraArrays) visit(array.header);
        forEachTensor([&](const abi::Tensor& tensor, const char* prefix) {
          visit({prefix, tensor.name, &getStorageType(tensor), tensor.shape});
        });
      });
  for (const ExtraArray& array : extraArrays) print(out, array.bytes);
  forEachTensor([&](const abi::Tensor& tensor, const char*) { state.readTensor(tensor, out); });
  return ONNXC_OK;
}

/// The value of `key`, which is not present if the file lacks it or is corrupt.
inline JsonString findSafetensorsMetadata(const Reader& file, StringView key) {
  JsonString found;
  auto visit = [&](JsonString name, JsonString value) {
    if (name.equals(key)) found = value;
  };
  for (SafetensorsReader reader(file); !found.isPresent() && reader.readEntry(visit);) continue;
  return found;
}

/// Writes the preprocessing JSON of a safetensors or ONNX file, if the file has any.
inline void readPreprocessing(const Reader& file, Writer out) {
  if (isSafetensors(file))
    return print(out, findSafetensorsMetadata(file, checkpoint_key::preprocessing));
  file.copyRange(findOnnxMetadata(file, abi::preprocessingKey).value, out);
}

/// An array that matches no weight is valid only if the model has an equal constant of that name.
template <typename Name>
onnxc_status checkEqualsConstant(const abi::Model& model, const Name& name,
                                 FunctionRef<bool(StringView)> isMatch, const Reader& file,
                                 ByteRange data) {
  ByteRange constant = findConstant(model, isMatch);
  if (constant.getSize() == data.getSize() &&
      file.hasBytes(data.begin, model.file.items + constant.begin, data.getSize()))
    return ONNXC_OK;
  return setError(ONNXC_BAD_FILE,
                  "the file is from another model: this model has no weight \"{}\"; see --freeze",
                  name);
}

/// Validates a safetensors file completely before it changes any tensor.
class CheckpointLoader {
 public:
  CheckpointLoader(ModelState& target, const Reader& source, bool loadsOnlyWeights)
      : state(target), file(source), isWeightsOnly(loadsOnlyWeights), cursor(source) {}

  onnxc_status loadTensors() {
    ONNXC_TRY(checkIntegrity());
    for (const abi::Tensor& tensor : state.model.tensors)
      if (const char* prefix = getLoadedPrefix(tensor)) ONNXC_TRY(checkTensor(tensor, prefix));
    if (format.isPresent())
      for (SafetensorsReader reader(file); reader.readEntry();)
        ONNXC_TRY(checkEntryIsKnown(reader.entry));

    for (const abi::Tensor& tensor : state.model.tensors) {
      const char* prefix = getLoadedPrefix(tensor);
      if (prefix && findEntry(prefix, tensor.name))
        state.writeTensor(tensor, *cursor.entry.type, file, cursor.entry.data.begin);
      else if (prefix && !tensor.isOptional)
        state.zeroTensor(tensor);
    }
    return ONNXC_OK;
  }

 private:
  const char* getLoadedPrefix(const abi::Tensor& tensor) const {
    return isWeightsOnly && !isWeight(tensor) ? nullptr : getKeyPrefix(state, tensor);
  }

  /// Moves `cursor` to the entry. It searches on from the previous one and then wraps around, so
  /// a file in the model's order takes one pass.
  bool findEntry(const char* prefix, const char* name) {
    for (int pass = 0; pass < 2; ++pass, cursor = SafetensorsReader(file))
      while (cursor.readEntry())
        if (cursor.entry.name.equals(prefix, name)) return true;
    return false;
  }

  onnxc_status checkIntegrity() {
    uint32_t checksum = 0;
    auto visitMetadata = [&](JsonString key, JsonString value) {
      if (!key.equals(checkpoint_key::checksum))
        checksum +=
            computeEntryChecksum([&](Writer crc) { printFormatted(crc, "{}{}", key, value); });
    };
    SafetensorsReader reader(file);
    while (reader.readEntry(visitMetadata))
      checksum += computeEntryChecksum([&](Writer crc) {
        print(crc, reader.entry.name);
        if (format.isPresent()) file.copyRange(reader.entry.data, crc);
      });
    ONNXC_TRY(reader.status);

    if (!format.isPresent())
      return isWeightsOnly ? ONNXC_OK : setError(ONNXC_BAD_FILE, "the file is not a checkpoint");
    if (!format.equals(checkpointFormat))
      return setError(ONNXC_BAD_FILE,
                      "the checkpoint has format {}, but this runtime reads format {}", format,
                      checkpointFormat);
    if (!findSafetensorsMetadata(file, checkpoint_key::checksum).equals(HexDigits(checksum).text))
      return setError(ONNXC_BAD_FILE, "the checkpoint is corrupt: its checksum does not match");
    JsonString optimizer = findSafetensorsMetadata(file, checkpoint_key::optimizer);
    if (isWeightsOnly || optimizer.equals(getOptimizerName(state.model))) return ONNXC_OK;
    return setError(ONNXC_BAD_FILE,
                    "the checkpoint's optimizer is {}, but the model's is {}; --weights loads only "
                    "the weights",
                    optimizer, getOptimizerName(state.model));
  }

  onnxc_status checkTensor(const abi::Tensor& tensor, const char* prefix) {
    if (!findEntry(prefix, tensor.name)) {
      if (tensor.isOptional || isAccumulator(state, tensor)) return ONNXC_OK;
      return setError(ONNXC_BAD_FILE, "the file is from another model: \"{}{}\" is missing", prefix,
                      tensor.name);
    }
    abi::List<int64_t> shape = cursor.entry.getShape();
    bool isSame = shape.count == tensor.shape.count;
    for (int64_t axis = 0; isSame && axis < shape.count; ++axis)
      isSame = shape.items[axis] == tensor.shape.items[axis];
    if (isSame) return ONNXC_OK;
    return setError(ONNXC_BAD_FILE, "the file is from another model: \"{}{}\" has shape {}, not {}",
                    prefix, tensor.name, shape, tensor.shape);
  }

  onnxc_status checkEntryIsKnown(const SafetensorsEntry& entry) const {
    if (entry.name.startsWith(optimizerPrefix) || entry.name.startsWith(runPrefix)) return ONNXC_OK;
    for (const abi::Tensor& tensor : state.model.tensors)
      if (isWeight(tensor) && entry.name.equals(tensor.name)) return ONNXC_OK;
    return checkEqualsConstant(
        state.model, entry.name, [&](StringView name) { return entry.name.equals(name); }, file,
        entry.data);
  }

  ModelState& state;
  const Reader& file;
  bool isWeightsOnly;
  SafetensorsReader cursor;
  JsonString format = findSafetensorsMetadata(file, checkpoint_key::format);
};

/// Restores the weights, optimizer state, hyperparameters, step and seed, or changes nothing.
inline onnxc_status loadCheckpoint(ModelState& state, const Reader& file) {
  if (!isSafetensors(file)) return setError(ONNXC_BAD_FILE, "the file is not a checkpoint");
  return CheckpointLoader(state, file, /*loadsOnlyWeights=*/false).loadTensors();
}

/// Loads the weights from a checkpoint, another safetensors file that has all of them, or a saved
/// ONNX file. On failure nothing changes.
inline onnxc_status loadWeights(ModelState& state, const Reader& file) {
  if (!isSafetensors(file)) return loadOnnx(state, file);
  return CheckpointLoader(state, file, /*loadsOnlyWeights=*/true).loadTensors();
}

}  // namespace onnxc::runtime
