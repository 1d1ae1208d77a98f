// Keeps samples of the weights, and predicts with all of them.
#include "runtime/trainer/WeightSamples.h"

#include <ranges>

#include "runtime/host/Console.h"
#include "runtime/host/FileSystem.h"
#include "runtime/portable/Checkpoint.h"
#include "runtime/trainer/Evaluation.h"

namespace onnxc::runtime {
namespace {

std::vector<const abi::Tensor*> getSampledTensors(const abi::Model& model) {
  std::vector<const abi::Tensor*> tensors = getTensors(model, Role::Parameter);
  for (const abi::Tensor* tensor : getTensors(model, Role::Statistic)) tensors.push_back(tensor);
  return tensors;
}

Shape getStackedShape(const abi::Tensor& tensor, int64_t count) {
  Shape shape = getShape(tensor);
  shape.insert(shape.begin(), count);
  return shape;
}

}  // namespace

WeightSamples::WeightSamples(const abi::Model& model, const Safetensors& file,
                             const std::string& prefix) {
  for (const abi::Tensor* tensor : getSampledTensors(model)) {
    auto found = std::ranges::find(file.arrays, prefix + tensor->name, &NamedArray::name);
    if (found == file.arrays.end()) fail("there are no samples of \"{}\"", tensor->name);
    const Shape& shape = found->array.shape;
    if (values.empty() && !shape.empty()) count = shape[0];
    if (count == 0 || shape != getStackedShape(*tensor, count))
      fail("\"{}\" has shape {}, which is not that of samples of {}", tensor->name,
           formatShape(shape), formatShape(tensor->shape));
    values[tensor->name] = found->array.convertTo(DataType::F32).bytes.view();
  }
}

std::vector<NamedArray> WeightSamples::toArrays(const abi::Model& model,
                                                const std::string& prefix) const {
  std::vector<NamedArray> arrays;
  for (const abi::Tensor* tensor : getSampledTensors(model))
    arrays.push_back({prefix + tensor->name,
                      {DataType::F32, getStackedShape(*tensor, count),
                       Bytes(std::string_view(values.at(tensor->name)))}});
  return arrays;
}

void WeightSamples::writeToFile(const std::string& path, Instance& instance,
                                const std::string& preprocessing) const {
  Safetensors contents{toArrays(instance.model, ""),
                       {{checkpoint_key::preprocessing, preprocessing}}};
  writeFile(path, [&](Writer out) { writeSafetensors(contents, out); });
  // Hamiltonian Monte Carlo's counters include the initial state.
  auto readCounter = [&](const char* name) {
    return instance.getScalar<float>(findTensor(instance.model, Role::OptimizerState, name)) - 1;
  };
  float proposedCount = readCounter("trajectories");
  logMessage("wrote {} samples to {}{}", count, path,
             proposedCount > 0 ? fmt::format("; {:.0f}% of trajectories were accepted",
                                             100 * readCounter("accepted") / proposedCount)
                               : "");
}

int64_t WeightSamples::addSample(Instance& instance) {
  for (const abi::Tensor* tensor : getSampledTensors(instance.model))
    values[tensor->name] += instance.getTensor(*tensor).bytes.view();
  return ++count;
}

std::vector<NamedArray> WeightSamples::predictDataset(Instance& instance,
                                                      const Dataset& data) const {
  std::vector<NamedArray> outputs;
  std::vector<std::vector<MomentAccumulator>> accumulators;
  for (int64_t sample = 0; sample < count; ++sample) {
    for (const abi::Tensor* tensor : getSampledTensors(instance.model)) {
      int64_t bytes = getDenseBytes(*tensor);
      Bytes stacked{std::string_view(values.at(tensor->name))};
      instance.setTensor(*tensor,
                         {DataType::F32, getShape(*tensor), stacked.slice(sample * bytes, bytes)});
    }
    outputs = runtime::predictDataset(instance, data);
    accumulators.resize(outputs.size());
    for (auto [output, elements] : std::views::zip(outputs, accumulators)) {
      elements.resize(output.array.getElementCount());
      for (int64_t i = 0; MomentAccumulator& element : elements)
        element.addValue(output.array[i++]);
    }
  }
  std::vector<NamedArray> results;
  auto addResults = [&](const char* suffix, auto getStatistic) {
    for (auto [output, elements] : std::views::zip(outputs, accumulators)) {
      std::vector statistics(std::from_range, std::views::transform(elements, getStatistic));
      results.push_back({output.name + suffix, convertToFloat32(statistics, output.array.shape)});
    }
  };
  addResults("", &MomentAccumulator::getMean);
  addResults("_std", &MomentAccumulator::getDeviation);
  return results;
}

}  // namespace onnxc::runtime
