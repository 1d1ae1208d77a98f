// Copies elements between a weight and its `abi::StateEntry`s.
#include "runtime/trainer/StateDict.h"

#include <set>

#include "runtime/host/ModelQueries.h"
#include "runtime/portable/OnnxPatch.h"

namespace onnxc::runtime {
namespace {

constexpr int64_t floatBytes = sizeof(float);

int64_t getBlockSize(const abi::StateEntry& entry) {
  return getElementCount(entry.shape) / entry.offsets.count;
}

void scatterEntry(const abi::StateEntry& entry, const Array& array, std::string& weight) {
  if (!std::ranges::equal(array.shape, entry.shape))
    fail("the file is from another model: \"{}\" has shape {}, not {}", entry.name,
         formatShape(array.shape), formatShape(entry.shape));
  Array floats = array.convertTo(DataType::F32);
  int64_t blockBytes = getBlockSize(entry) * floatBytes;
  for (int64_t block = 0; block < entry.offsets.count; ++block)
    scatterArray(
        {DataType::F32, {getBlockSize(entry)}, floats.bytes.slice(block * blockBytes, blockBytes)},
        entry.layout, weight.data() + entry.offsets.items[block] * floatBytes);
}

}  // namespace

std::vector<NamedArray> splitIntoStateEntries(const abi::Tensor& weight, const Array& value) {
  if (weight.stateEntries.count == 0) return {{weight.name, value}};
  std::vector<NamedArray> arrays;
  for (const abi::StateEntry& entry : weight.stateEntries) {
    std::string bytes;
    for (int64_t offset : entry.offsets)
      bytes +=
          gatherArray(value.type, {getBlockSize(entry)}, entry.layout, value.getAddress(offset))
              .bytes.view();
    arrays.push_back(
        {entry.name,
         {value.type, {entry.shape.begin(), entry.shape.end()}, Bytes(std::move(bytes))}});
  }
  return arrays;
}

void joinStateEntries(const abi::Model& model, std::vector<NamedArray>& arrays) {
  for (const abi::Tensor& weight : model.tensors) {
    std::string bytes;
    std::vector<int64_t> joinedOffsets;  // Tied entries share offsets; any one suffices.
    for (const abi::StateEntry& entry : weight.stateEntries) {
      auto found = std::ranges::find(arrays, entry.name, &NamedArray::name);
      if (found == arrays.end()) continue;
      bytes.resize(countElements(weight.shape) * floatBytes);
      scatterEntry(entry, found->array, bytes);
      joinedOffsets.push_back(entry.offsets.items[0]);
      arrays.erase(found);
    }
    if (joinedOffsets.empty()) continue;
    for (const abi::StateEntry& entry : weight.stateEntries)
      if (!std::ranges::contains(joinedOffsets, entry.offsets.items[0]))
        fail("the file is from another model: \"{}\" is missing", entry.name);
    arrays.push_back({weight.name, {DataType::F32, getShape(weight), Bytes(std::move(bytes))}});
  }
}

void matchStateDict(const abi::Model& model, std::vector<NamedArray>& arrays) {
  std::set<std::string_view> weightNames;
  for (const abi::Tensor& weight : model.tensors) {
    if (!isWeight(weight)) continue;
    weightNames.insert(weight.name);
    if (!weight.isOptional && !std::ranges::contains(arrays, weight.name, &NamedArray::name))
      fail(
          "the file is from another model: \"{}\" is missing; if the exporter generated that name, "
          "export with optimize=False",
          weight.stateEntries.count > 0 ? weight.stateEntries.items[0].name : weight.name);
  }
  std::erase_if(arrays, [&](const NamedArray& entry) {
    auto isMatch = [&](StringView name) { return isEqual(entry.name.c_str(), name); };
    return !weightNames.contains(entry.name) &&
           findConstant(model, isMatch).getSize() != std::ssize(entry.array.bytes);
  });
}

}  // namespace onnxc::runtime
