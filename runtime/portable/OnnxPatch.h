// Saves and loads weights by their offsets in the embedded ONNX file, with no protobuf library.
#pragma once

#include "runtime/portable/Constraints.h"
#include "runtime/portable/ModelState.h"
#include "runtime/portable/WireFormat.h"

namespace onnxc::runtime {

/// Field numbers in onnx.proto.
namespace onnx_field {
inline constexpr int modelGraph = 7, modelMetadata = 14, modelTrainingInfo = 20;
inline constexpr int trainingAlgorithm = 2, graphNode = 1, graphInitializer = 5;
inline constexpr int nodeInput = 1, nodeOutput = 2, nodeName = 3, nodeOpType = 4, nodeAttribute = 5;
inline constexpr int attributeName = 1, attributeInteger = 3, attributeTensor = 5,
                     attributeGraph = 6, attributeType = 20;
inline constexpr int tensorDims = 1, tensorType = 2, tensorName = 8, tensorRawData = 9,
                     tensorExternalData = 13;
inline constexpr int entryKey = 1, entryValue = 2;
}  // namespace onnx_field

struct OnnxMetadata {
  ByteRange field, value;
};

/// Returns the last entry with `key`, or empty ranges at the end of the file.
inline OnnxMetadata findOnnxMetadata(const Reader& file, StringView key) {
  OnnxMetadata found{{file.size, file.size}, {file.size, file.size}};
  for (protobuf::FieldReader model(file, {0, file.size});
       model.findField(onnx_field::modelMetadata);) {
    protobuf::FieldReader entry(file, model.contents);
    if (entry.findField(onnx_field::entryKey) && entry.contents.getSize() == key.size &&
        file.hasBytes(entry.contents.begin, key.data, key.size) &&
        entry.findField(onnx_field::entryValue))
      found = {model.range, entry.contents};
  }
  return found;
}

/// The types of message on the paths from a `ModelProto` to its tensors.
enum class OnnxMessage : uint8_t { Model, TrainingInfo, Graph, Node, Attribute, Tensor };

/// Returns the raw data of the first tensor in `message` whose name matches, or an empty range.
/// `file` must be in memory.
inline ByteRange findTensorData(const Reader& file, ByteRange message, OnnxMessage type,
                                FunctionRef<bool(StringView name)> isMatch) {
  using Type = OnnxMessage;
  static constexpr struct {
    Type parent;
    uint64_t number;
    Type child;
  } nestings[] = {{Type::Model, onnx_field::modelGraph, Type::Graph},
                  {Type::Model, onnx_field::modelTrainingInfo, Type::TrainingInfo},
                  {Type::TrainingInfo, onnx_field::trainingAlgorithm, Type::Graph},
                  {Type::Graph, onnx_field::graphNode, Type::Node},
                  {Type::Graph, onnx_field::graphInitializer, Type::Tensor},
                  {Type::Node, onnx_field::nodeAttribute, Type::Attribute},
                  {Type::Attribute, onnx_field::attributeTensor, Type::Tensor},
                  {Type::Attribute, onnx_field::attributeGraph, Type::Graph}};
  protobuf::FieldReader fields(file, message);
  if (type == Type::Tensor) {
    bool isFound = fields.findField(onnx_field::tensorName) &&
                   isMatch({static_cast<const char*>(file.memory) + fields.contents.begin,
                            fields.contents.getSize()}) &&
                   fields.findField(onnx_field::tensorRawData);
    return isFound ? fields.contents : ByteRange{};
  }
  while (fields.readField())
    for (auto [parent, number, child] : nestings)
      if (parent == type && number == fields.number)
        if (ByteRange data = findTensorData(file, fields.contents, child, isMatch); data.end > 0)
          return data;
  return {};
}

/// Returns the raw data of a constant in the embedded file, or an empty range.
inline ByteRange findConstant(const abi::Model& model, FunctionRef<bool(StringView name)> isMatch) {
  return findTensorData(getEmbeddedFile(model), {0, model.file.count}, OnnxMessage::Model, isMatch);
}

/// Splits the embedded file into consecutive segments, and visits them until a visit fails.
class OnnxSegment {
 public:
  enum class Kind : uint8_t { Unchanged, Weight, Preprocessing };

  static onnxc_status forEach(const abi::Model& model,
                              FunctionRef<onnxc_status(const OnnxSegment&)> visit) {
    ByteRange metadata = findOnnxMetadata(getEmbeddedFile(model), abi::preprocessingKey).field;
    ONNXC_TRY(forEachInRange(model, {0, metadata.begin}, visit));
    ONNXC_TRY(visit({Kind::Preprocessing, metadata}));
    return forEachInRange(model, {metadata.end, model.file.count}, visit);
  }

  Kind kind;
  ByteRange range;
  const abi::Tensor* weight = nullptr;

 private:
  static onnxc_status forEachInRange(const abi::Model& model, ByteRange remaining,
                                     FunctionRef<onnxc_status(const OnnxSegment&)> visit) {
    for (;;) {  // A selection sort by offset, which needs no memory.
      const abi::Tensor* next = nullptr;
      int64_t begin = remaining.end;
      for (const abi::Tensor& tensor : model.tensors)
        for (int64_t offset : tensor.fileOffsets)
          if (offset >= remaining.begin && offset < begin && countElements(tensor.shape) > 0)
            next = &tensor, begin = offset;
      ONNXC_TRY(visit({Kind::Unchanged, {remaining.begin, begin}}));
      if (!next) return ONNXC_OK;
      remaining.begin = begin + countElements(next->shape) * getDeclaredType(*next).bytes;
      ONNXC_TRY(visit({Kind::Weight, {begin, remaining.begin}, next}));
    }
  }
};

/// Writes `source`, which is `weight` or its result tensor, in the type that the file declares.
inline onnxc_status writeOnnxWeight(ModelState& state, const abi::Tensor& weight,
                                    const abi::Tensor& source, Writer out) {
  const TypeInfo &storage = getStorageType(weight), &declared = getDeclaredType(weight);
  const uint8_t* original = state.model.file.items + *weight.fileOffsets.items;
  onnxc_status status = ONNXC_OK;
  state.readTensor(source, [&](const void* values, int64_t byteCount) {
    if (status != ONNXC_OK) return;
    int64_t count = byteCount / storage.bytes;
    alignas(8) uint8_t encoded[8 * blockSize], rounded[8 * blockSize];
    declared.encode(values, encoded, count);
    declared.getDecoder(weight.elementType)(encoded, rounded, count);
    status = checkFiniteForSaving(weight, declared, rounded, count);
    // An unchanged float64 value keeps the precision that the arena does not store.
    for (int64_t i = 0; declared.type == DataType::F64 && i < count; ++i, original += 8)
      if (bitCast<uint32_t>(static_cast<float>(load<double>(original))) ==
          load<uint32_t>(values, i))
        copyBytes(encoded + 8 * i, original, 8);
    out(encoded, count * declared.bytes);
  });
  return status;
}

/// Writes the embedded file with the current weights and `preprocessing`, which may be empty.
/// With `savesResults`, a weight that has a result tensor, such as an average, gets that value.
inline onnxc_status saveOnnx(ModelState& state, StringView preprocessing, bool savesResults,
                             Writer out) {
  savesResults = savesResults && state.getScalar<int64_t>(state.scalars.step) > 0;
  auto writeEntry = [&](Writer entry) {
    using protobuf::writeDelimited;
    writeDelimited(entry, onnx_field::entryKey,
                   [](Writer to) { print(to, abi::preprocessingKey); });
    writeDelimited(entry, onnx_field::entryValue, [&](Writer to) { print(to, preprocessing); });
  };
  return OnnxSegment::forEach(state.model, [&](const OnnxSegment& segment) {
    if (const abi::Tensor* weight = segment.weight) {
      const abi::Tensor* result = savesResults ? findResultTensor(state.model, *weight) : nullptr;
      return writeOnnxWeight(state, *weight, result ? *result : *weight, out);
    }
    if (segment.kind == OnnxSegment::Kind::Unchanged)
      getEmbeddedFile(state.model).copyRange(segment.range, out);
    else if (preprocessing.size > 0)
      protobuf::writeDelimited(out, onnx_field::modelMetadata, writeEntry);
    return ONNXC_OK;
  });
}

/// Loads the weights from a file that differs from the embedded one only in its weights and its
/// preprocessing. On failure nothing changes.
inline onnxc_status loadOnnx(ModelState& state, const Reader& file) {
  const abi::Model& model = state.model;
  ByteRange embedded = findOnnxMetadata(getEmbeddedFile(model), abi::preprocessingKey).field;
  ByteRange loaded = findOnnxMetadata(file, abi::preprocessingKey).field;
  // An offset in the embedded file, as it would be without the preprocessing metadata.
  auto removeMetadata = [&](int64_t offset) {
    return offset < embedded.end ? offset : offset - embedded.getSize();
  };
  auto compareSegment = [&](const OnnxSegment& segment) {
    if (segment.kind != OnnxSegment::Kind::Unchanged) return ONNXC_OK;
    int64_t begin = removeMetadata(segment.range.begin), size = segment.range.getSize();
    int64_t headSize = begin < loaded.begin ? min(size, loaded.begin - begin) : 0;
    const uint8_t* expected = model.file.items + segment.range.begin;
    bool isSame =
        file.hasBytes(begin, expected, headSize) &&
        file.hasBytes(begin + headSize + loaded.getSize(), expected + headSize, size - headSize);
    return isSame ? ONNXC_OK : ONNXC_BAD_FILE;
  };
  if (file.size - loaded.getSize() != model.file.count - embedded.getSize() ||
      OnnxSegment::forEach(model, compareSegment) != ONNXC_OK)
    return setError(ONNXC_BAD_FILE,
                    "the file is not a model that this trainer wrote; to use its weights, compile "
                    "the file with onnxc");
  for (const abi::Tensor& tensor : model.tensors) {
    if (tensor.fileOffsets.count == 0) continue;
    int64_t offset = removeMetadata(*tensor.fileOffsets.items);
    state.writeTensor(tensor, getDeclaredType(tensor), file,
                      offset < loaded.begin ? offset : offset + loaded.getSize());
  }
  return ONNXC_OK;
}

}  // namespace onnxc::runtime
