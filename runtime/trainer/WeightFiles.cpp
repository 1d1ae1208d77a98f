// The files that `--weights` reads and that `train` writes: a whole model, or only what changed.
#include "runtime/trainer/WeightFiles.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cmath>

#include "runtime/formats/SafetensorsFile.h"
#include "runtime/host/ExternalData.h"
#include "runtime/host/FileSystem.h"
#include "runtime/host/Hash.h"
#include "runtime/portable/Checkpoint.h"
#include "runtime/trainer/StateDict.h"
#include "runtime/trainer/TrainedModel.h"

namespace onnxc::runtime {
namespace {

constexpr const char* changesKey = "onnxc_changes";
constexpr const char* baseHashKey = "onnxc_base";

using Arrays = std::map<std::string, Array>;

Array getEmbeddedValue(const abi::Model& model, const abi::Tensor& weight) {
  const TypeInfo& type = getDeclaredType(weight);
  return {type.type, getShape(weight),
          getEmbeddedBytes(model).slice(*weight.fileOffsets.items,
                                        countElements(weight.shape) * type.bytes)};
}

void requireFinite(const abi::Tensor& weight, const Array& value) {
  requireOk(checkFiniteForSaving(weight, getTypeInfo(value.type), value.bytes.data(),
                                 value.getElementCount()));
}

void releaseEmbeddedWeight(const abi::Model& model, const abi::Tensor& weight) {
  auto pageBytes = static_cast<size_t>(getpagesize());
  Bytes bytes = getEmbeddedValue(model, weight).bytes;
  void* start = const_cast<char*>(bytes.data());
  if (size_t size = bytes.size(); std::align(pageBytes, pageBytes, start, size))
    madvise(start, size / pageBytes * pageBytes, MADV_DONTNEED);
}

/// The effective value of a weight W with a LoRA adapter is W + P · Q.
std::string getAdapterName(char factor, const abi::Tensor& weight) {
  return fmt::format("lora_{}.{}", factor, weight.name);
}

/// The compiled model's own value of a weight, with its adapter merged in if `arrays` has one.
Array getMergedValue(const abi::Model& model, const abi::Tensor& weight, const Arrays& arrays) {
  Array base = getEmbeddedValue(model, weight).convertTo(getStorageType(weight).type);
  if (!arrays.contains(getAdapterName('P', weight)) ||
      !arrays.contains(getAdapterName('Q', weight)))
    return base;
  Array p = arrays.at(getAdapterName('P', weight)).convertTo(DataType::F32);
  Array q = arrays.at(getAdapterName('Q', weight)).convertTo(DataType::F32);
  if (p.shape.size() != 2 || q.shape.size() != 2 || p.shape[1] != q.shape[0] ||
      base.shape != Shape{p.shape[0], q.shape[1]})
    fail("the file is from another model: the adapter of \"{}\" has the wrong shape", weight.name);

  std::string merged(base.bytes.view());
  auto* sums = reinterpret_cast<float*>(merged.data());
  int64_t rank = q.shape[0], columns = q.shape[1];
  for (int64_t index = 0; index < p.getElementCount(); ++index) {
    auto factor = load<float>(p.getAddress(index));
    const char* qRow = q.getAddress(index % rank * columns);
    for (float& sum : std::span(sums + index / rank * columns, columns))
      sum += factor * load<float>(std::exchange(qRow, qRow + sizeof(float)));
  }
  return {DataType::F32, base.shape, Bytes(std::move(merged))};
}

/// A step merges its adapters incrementally, and so rounds differently from a single matmul.
bool differsByRounding(const Array& a, const Array& b) {
  float maxMagnitude = 0, maxDifference = 0;
  for (size_t index = 0; index < a.bytes.size(); index += sizeof(float)) {
    auto value = load<float>(a.bytes.data() + index);
    maxMagnitude = std::max(maxMagnitude, std::abs(value));
    maxDifference = std::max(maxDifference, std::abs(value - load<float>(b.bytes.data() + index)));
  }
  return maxDifference <= 1e-4F * maxMagnitude;
}

/// Identifies the compiled weights that the adapters in `arrays` are added to.
std::string hashBaseWeights(const abi::Model& model, const Arrays& arrays) {
  uint64_t sum = 0;
  for (const abi::Tensor& weight : model.tensors) {
    if (weight.fileOffsets.count == 0 || !arrays.contains(getAdapterName('P', weight)) ||
        arrays.contains(weight.name))
      continue;
    sum += hashBytes(getEmbeddedValue(model, weight).convertTo(DataType::F32).bytes.view());
    releaseEmbeddedWeight(model, weight);
  }
  return std::to_string(sum);
}

Safetensors collectChanges(Instance& instance, const std::string& preprocessing) {
  Arrays arrays;
  for (const abi::Tensor* parameter : getTensors(instance.model, Role::Parameter))
    requireFinite(*parameter, arrays[parameter->name] = instance.getTensor(*parameter));
  for (const abi::Tensor& weight : instance.model.tensors) {
    if (weight.fileOffsets.count == 0 || arrays.contains(weight.name)) continue;
    Array value = instance.getTensor(weight),
          merged = getMergedValue(instance.model, weight, arrays);
    requireFinite(weight, value);
    if (arrays.contains(getAdapterName('P', weight)) ? !differsByRounding(value, merged)
                                                     : value.bytes.view() != merged.bytes.view())
      arrays[weight.name] = value;
    releaseEmbeddedWeight(instance.model, weight);
  }
  Safetensors contents{
      .metadata = {{changesKey, "1"}, {checkpoint_key::preprocessing, preprocessing}}};
  contents.metadata[baseHashKey] = hashBaseWeights(instance.model, arrays);
  for (const abi::Tensor& weight : instance.model.tensors)
    if (isWeight(weight) && arrays.contains(weight.name))
      contents.arrays.append_range(
          splitIntoStateEntries(weight, arrays.extract(weight.name).mapped()));
  return contents;
}

void loadChanges(Instance& instance, const Safetensors& contents) {
  Arrays arrays;
  for (const auto& [name, array] : contents.arrays) arrays[name] = array;
  auto base = contents.metadata.find(baseHashKey);
  if (base != contents.metadata.end() && base->second != hashBaseWeights(instance.model, arrays))
    fail("the adapters are from another model, or were already merged into this one");
  Arrays unused = arrays;
  for (const abi::Tensor& weight : instance.model.tensors) {
    if (!isWeight(weight)) continue;
    size_t adapterCount =
        unused.erase(getAdapterName('P', weight)) + unused.erase(getAdapterName('Q', weight));
    unused.erase(weight.name);
    if (auto found = arrays.find(weight.name); found != arrays.end()) {
      if (found->second.shape != getShape(weight))
        fail("the file is from another model: \"{}\" has shape {}, not {}", weight.name,
             formatShape(found->second.shape), formatShape(weight.shape));
      instance.setTensor(weight, found->second);
    } else if (adapterCount > 0 && weight.fileOffsets.count > 0) {
      instance.setTensor(weight, getMergedValue(instance.model, weight, arrays));
    }
  }
  for (const auto& [name, array] : unused)
    requireOk(checkEqualsConstant(instance.model, name,
                                  [&](StringView other) { return isEqual(name.c_str(), other); },
                                  array.bytes, {0, std::ssize(array.bytes)}));
}

}  // namespace

void releaseEmbeddedWeights(const abi::Model& model) {
  for (const abi::Tensor& tensor : model.tensors)
    if (tensor.fileOffsets.count > 0) releaseEmbeddedWeight(model, tensor);
}

void writeWeights(const std::string& path, Instance& instance, const std::string& preprocessing) {
  instance.executor->releaseScratch();  // Saving takes a copy of the weights.
  if (path.ends_with(".safetensors"))
    return writeFile(
        path, [&](Writer out) { writeSafetensors(collectChanges(instance, preprocessing), out); });
  writeTrainedModel(path, instance, preprocessing);
}

std::string readWeights(const std::string& path, Instance& instance) {
  return withErrorLocation(path, [&] {
    Bytes file = readWeightsFile(instance.model, path);
    if (!isSafetensors(file)) return loadTrainedModel(instance, file);
    Safetensors contents = readSafetensors(file);
    if (contents.metadata.contains(checkpoint_key::format)) {
      requireOk(loadWeights(instance, file));
    } else {
      joinStateEntries(instance.model, contents.arrays);
      if (!contents.metadata.contains(changesKey)) matchStateDict(instance.model, contents.arrays);
      loadChanges(instance, contents);
    }
    return contents.metadata[checkpoint_key::preprocessing];
  });
}

}  // namespace onnxc::runtime
