// Runs a model without training it, to get its loss, outputs, gradients or kernel times.
#include "runtime/trainer/Evaluation.h"

#include "runtime/data/Validation.h"
#include "runtime/host/Console.h"

namespace onnxc::runtime {
namespace {

/// The shape of a tensor's values for all of the data's rows, at the data's length.
Shape getDatasetShape(const abi::Model& model, const abi::Tensor& tensor, const Dataset& data) {
  Shape shape = getRowShape(model, tensor, data.length);
  if (model.batch > 0) shape.insert(shape.begin(), std::ssize(data.rows));
  return shape;
}

/// Removes the padding from the value of `tensor`.
Array cropArray(const abi::Model& model, const abi::Tensor& tensor, Array value, int64_t length) {
  if (tensor.lengthAxis == 0) return value;
  value.shape[tensor.lengthAxis] = length;
  return {value.type, value.shape, Bytes(writeToString([&](Writer out) {
            SequenceLayout(model, tensor, length)
                .cropRows(reinterpret_cast<const uint8_t*>(value.bytes.data()), model.batch, out);
          }))};
}

}  // namespace

Score evaluateDataset(Instance& instance, const Dataset& data) {
  data.requireLastBatch(instance);
  data.forEachBatch(instance, [&](auto) { instance.runProgram(data.objective->evaluate); });
  StepMetrics metrics = instance.finishPrograms();
  if (metrics.weight == 0)
    fail("every label is -100 or has weight 0, so there is no loss to measure");
  return {metrics.getLoss(),
          getClassCount(*data.objective) > 0 ? std::optional(metrics.getAccuracy()) : std::nullopt};
}

std::vector<NamedArray> predictDataset(Instance& instance, const Dataset& data) {
  data.requireLastBatch(instance);
  const abi::Model& model = instance.model;
  std::vector<const abi::Tensor*> outputs = getTensors(model, Role::Output);
  std::vector<std::string> values(outputs.size());
  auto getLayout = [&](size_t i) { return SequenceLayout(model, *outputs[i], data.length); };
  for (size_t i = 0; i < outputs.size(); ++i)
    values[i].reserve(data.rows.size() * getLayout(i).getRowBytes());
  data.forEachBatch(instance, [&](std::span<const int64_t> rows) {
    instance.runProgram(model.predict);
    instance.finishPrograms();
    for (size_t i = 0; i < outputs.size(); ++i)
      getLayout(i).cropRows(instance.fetchTensor(*outputs[i]), std::ssize(rows),
                            [&](const void* bytes, int64_t count) {
                              values[i].append(static_cast<const char*>(bytes), count);
                            });
  });
  std::vector<NamedArray> arrays;
  for (size_t i = 0; i < outputs.size(); ++i) {
    auto scale = data.outputScales.find(outputs[i]->name);
    if (scale != data.outputScales.end() && outputs[i]->elementType == abi::ElementType::F32)
      for (float& value :
           std::span(reinterpret_cast<float*>(values[i].data()), values[i].size() / sizeof(float)))
        value = static_cast<float>(value / scale->second);
    Shape shape = getDatasetShape(model, *outputs[i], data);
    arrays.push_back(
        {outputs[i]->name, {getStorageType(*outputs[i]).type, shape, Bytes(std::move(values[i]))}});
  }
  return arrays;
}

std::vector<NamedArray> computeMeanGradients(Instance& instance, const Dataset& data) {
  data.requireLastBatch(instance);
  std::vector<const abi::Tensor*> tensors = getTensors(instance.model, Role::Gradient);
  tensors.insert(tensors.begin(), instance.scalars.loss);
  std::vector<Shape> shapes;
  std::vector<std::vector<double>> sums;
  auto hasRows = [&](size_t i) {
    return i > 0 && findTensor(instance.model, Role::Input, tensors[i]->name);
  };
  for (size_t i = 0; i < tensors.size(); ++i) {
    shapes.push_back(hasRows(i) ? getDatasetShape(instance.model, *tensors[i], data)
                                : getShape(*tensors[i]));
    sums.emplace_back(getElementCount(shapes[i]));
  }

  // Each batch's mean is weighted by its loss weight.
  double totalWeight = 0;
  int64_t batchIndex = 0;
  data.forEachBatch(instance, [&](auto) {
    instance.runProgram(data.objective->gradients);
    double weight = instance.finishPrograms().weight;
    for (size_t i = 0; i < tensors.size(); ++i) {
      Array value =
          cropArray(instance.model, *tensors[i], instance.getTensor(*tensors[i]), data.length);
      int64_t size = value.getElementCount(), start = hasRows(i) ? batchIndex * size : 0;
      for (int64_t k = 0; k < std::min(size, std::ssize(sums[i]) - start); ++k)
        sums[i][start + k] += weight * value[k];
    }
    totalWeight += weight, ++batchIndex;
  });

  std::vector<NamedArray> arrays;
  for (size_t i = 0; i < tensors.size(); ++i) {
    for (double& sum : sums[i]) sum /= totalWeight > 0 ? totalWeight : 1;
    arrays.push_back({tensors[i]->name, convertToFloat32(sums[i], shapes[i])});
  }
  return arrays;
}

Array convertToFloat32(std::span<const double> values, Shape shape) {
  return Array(DataType::F64, std::move(shape), Bytes(viewAsBytes(values)))
      .convertTo(DataType::F32);
}

std::vector<int64_t> findPredictedClasses(const abi::Objective& objective, const Array& output) {
  int64_t classes = objective.classCount;
  if (output.shape.empty() || output.getElementCount() != output.shape[0] * classes) return {};
  std::vector<int64_t> predictions(output.shape[0]);
  for (int64_t row = 0; row < output.shape[0]; ++row) {
    double max = -HUGE_VAL;
    for (int64_t index = 0; index < classes && predictions[row] != noClass; ++index) {
      double score = output[row * classes + index];
      if (score > max) max = score, predictions[row] = index;
      if (std::isnan(score)) predictions[row] = noClass;
    }
  }
  return predictions;
}

std::string traceNonFinite(Instance& instance, const abi::Program& step) {
  const abi::Launch* launch = instance.executor->findFirstNonFinite(step);
  if (!launch) return checkNodesAdvice;
  return fmt::format("; the first NaN or infinity came from {}{}", launch->name, checkNodesAdvice);
}

std::vector<KernelTime> timeKernels(Instance& instance, const abi::Program& program,
                                    double seconds) {
  constexpr int minRunCount = 3, maxRunCount = 10000;
  std::vector<std::vector<double>> samples(program.count);
  Stopwatch stopwatch;
  for (int run = 0; run < minRunCount || (run < maxRunCount && stopwatch.getSeconds() < seconds);
       ++run)
    for (size_t i = 0; double time : instance.executor->timeLaunches(program))
      samples[i++].push_back(time);

  std::vector<KernelTime> times;
  for (std::vector<double>& sample : samples) {
    std::ranges::sort(sample);
    times.push_back({&program.items[times.size()], sample[sample.size() / 2]});
  }
  return times;
}

}  // namespace onnxc::runtime
