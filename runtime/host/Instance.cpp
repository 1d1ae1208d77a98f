// Connects the portable `ModelState` to a CPU or GPU executor.
#include "runtime/host/Instance.h"

#include "runtime/host/Variants.h"

namespace onnxc::runtime {

static Executor& getExecutor(ModelState& state) { return *static_cast<Instance&>(state).executor; }

uint8_t* ModelState::stageTensor(const abi::Tensor& tensor) {
  return getExecutor(*this).stageTensor(tensor);
}

const uint8_t* ModelState::fetchTensor(const abi::Tensor& tensor) {
  return getExecutor(*this).fetchTensor(tensor);
}

void ModelState::runProgram(const abi::Program& program) { getExecutor(*this).runProgram(program); }

StepMetrics ModelState::waitForPrograms() { return getExecutor(*this).collectMetrics(); }

Instance::Instance(const abi::Model& firstVariant, const ExecutorOptions& options)
    : ModelState(selectVariant(firstVariant, options.rankCount)),
      rank(options.rank),
      rankCount(options.rankCount),
      executor(model.createGpuExecutor
                   ? std::unique_ptr<Executor>(model.createGpuExecutor(model, options))
                   : createCpuExecutor(model, options)) {
  initializeTensors();
}

Array Instance::getTensor(const abi::Tensor& tensor) {
  return gatherArray(getStorageType(tensor).type, getShape(tensor), tensor.layout,
                     fetchTensor(tensor));
}

void Instance::setTensor(const abi::Tensor& tensor, const Array& value) {
  writeTensor(tensor, getTypeInfo(value.type), value.bytes);
}

void Instance::swapResults() {
  for (const abi::Tensor& weight : model.tensors) {
    const abi::Tensor* result = isWeight(weight) ? findResultTensor(model, weight) : nullptr;
    if (!result) continue;
    if (getScalar<int64_t>(scalars.step) == 0) return;
    Array latest = getTensor(weight);
    setTensor(weight, getTensor(*result));
    setTensor(*result, latest);
  }
}

StepMetrics Instance::finishPrograms() {
  StepMetrics metrics = collectMetrics();
  if (metrics.errorCode) fail("{}", getErrorMessage(metrics));
  return metrics;
}

}  // namespace onnxc::runtime
