// One instance's tensors, in the shapes that the ONNX file declares, and the programs on them.
#pragma once

#include "runtime/portable/DescriptorQueries.h"
#include "runtime/portable/StridedCopy.h"

namespace onnxc::runtime {

/// The metrics of a series of program runs, summed.
struct StepMetrics {
  double getLoss() const { return weightedLoss / weight; }
  double getAccuracy() const { return correctCount / labelCount; }
  StepMetrics& operator+=(const StepMetrics& other) {
    return *this = {runCount + other.runCount,     weightedLoss + other.weightedLoss,
                    weight + other.weight,         correctCount + other.correctCount,
                    labelCount + other.labelCount, other.errorCode};
  }

  int64_t runCount = 0;  ///< The runs that succeeded.
  double weightedLoss = 0, weight = 0, correctCount = 0, labelCount = 0;
  int64_t errorCode = 0;  ///< Of the run that ended the series early, or 0.
};

/// The scalars that the runtime and the programs exchange. Any of them may be null.
struct RuntimeScalars {
  explicit RuntimeScalars(const abi::Model& model)
      : rowCount(findTensor(model, Role::Runtime, "rows")),
        length(findTensor(model, Role::Runtime, "length")),
        firstRow(findTensor(model, Role::Runtime, "first_row")),
        seed(findTensor(model, Role::Runtime, "seed")),
        step(findTensor(model, Role::Runtime, "step")),
        loss(findTensor(model, Role::Runtime, "loss")),
        lossWeight(findTensor(model, Role::Runtime, "loss_weight")),
        correctCount(findTensor(model, Role::Runtime, "correct")),
        labelCount(findTensor(model, Role::Runtime, "counted")),
        accumulatedCount(findTensor(model, Role::Runtime, "part")),
        errorCode(findTensor(model, Role::Runtime, "fault")) {}

  /// The metrics of the program that has just run in `arena`, which is host memory.
  StepMetrics readMetrics(const uint8_t* arena) const {
    auto readFloat = [=](const abi::Tensor* scalar) -> double {
      return scalar ? load<float>(arena + scalar->offset) : 0;
    };
    int64_t code = errorCode ? load<int64_t>(arena + errorCode->offset) : 0;
    if (code != 0) return {0, 0, 0, 0, 0, code};
    double weight = readFloat(lossWeight);  // With no weight, the mean loss is NaN.
    return {1, weight > 0 ? readFloat(loss) * weight : 0, weight, readFloat(correctCount),
            readFloat(labelCount)};
  }

  const abi::Tensor *rowCount, *length, *firstRow, *seed, *step, *loss, *lossWeight, *correctCount,
      *labelCount, *accumulatedCount, *errorCode;
};

class ModelState {
 public:
  explicit ModelState(const abi::Model& variant) : model(variant), scalars(variant) {}

  // Defined by the platform, which derives the only subclass.

  /// Returns host memory, in the tensor's layout, for the caller to fill with its next value.
  uint8_t* stageTensor(const abi::Tensor& tensor);
  /// Returns the tensor's value in its layout, which is valid until the next call.
  const uint8_t* fetchTensor(const abi::Tensor& tensor);
  /// May return before the program has finished.
  void runProgram(const abi::Program& program);
  /// Waits for the programs since the last call, and returns their metrics.
  StepMetrics waitForPrograms();

  /// As `waitForPrograms`, but a failed step does not advance the step counter.
  StepMetrics collectMetrics() {
    StepMetrics metrics = waitForPrograms();
    if (metrics.errorCode && isEqual(getErrorMessage(metrics), abi::nonFiniteUpdateError))
      setScalar(scalars.step, getScalar<int64_t>(scalars.step) - 1);
    return metrics;
  }

  const char* getErrorMessage(const StepMetrics& metrics) const {
    return model.errorMessages.items[metrics.errorCode - 1];
  }

  /// A null tensor reads as zero and ignores writes.
  template <typename T>
  T getScalar(const abi::Tensor* tensor) {
    return tensor ? load<T>(fetchTensor(*tensor)) : 0;
  }
  template <typename T>
  void setScalar(const abi::Tensor* tensor, T value) {
    if (tensor) copyBytes(stageTensor(*tensor), &value, sizeof value);
  }

  /// Writes the row-major value in its storage type, at most `blockSize` elements at a time.
  void readTensor(const abi::Tensor& tensor, Writer out) {
    if (countElements(tensor.shape) > 0)
      gatherElements(fetchTensor(tensor), tensor.layout, getStorageType(tensor).bytes, out);
  }

  /// Converts the row-major elements of `type` that start at `offset` in `source`.
  void writeTensor(const abi::Tensor& tensor, const TypeInfo& type, const Reader& source,
                   int64_t offset = 0) {
    int64_t elementCount = countElements(tensor.shape);
    if (elementCount == 0) return;
    const TypeInfo& storage = getStorageType(tensor);
    alignas(8) uint8_t buffer[8 * blockSize], converted[8 * blockSize];
    scatterElements(stageTensor(tensor), tensor.layout, storage.bytes, [&](int64_t index) {
      int64_t count = min(blockSize, elementCount - index);
      const uint8_t* block = source.read(offset + index * type.bytes, count * type.bytes, buffer);
      if (type.type == storage.type && type.type != DataType::Bool) return block;
      type.getDecoder(tensor.elementType)(block, converted, count);
      return static_cast<const uint8_t*>(converted);
    });
  }

  void zeroTensor(const abi::Tensor& tensor) {
    if (int64_t byteCount = getExtentBytes(tensor))
      ONNXC_C(memset)(stageTensor(tensor), 0, static_cast<size_t>(byteCount));
  }

  const abi::Model model;
  const RuntimeScalars scalars;

 protected:
  /// The arena must hold zeros.
  void initializeTensors() {
    for (const abi::Tensor& tensor : model.tensors) {
      if (tensor.initial)
        writeTensor(tensor, getStorageType(tensor), {tensor.initial, getDenseBytes(tensor)});
      else if (tensor.fileOffsets.count > 0)
        writeTensor(tensor, getDeclaredType(tensor), getEmbeddedFile(model),
                    *tensor.fileOffsets.items);
    }
    setScalar(scalars.rowCount, model.batch);
  }
};

/// Copies row 0 into the padding rows of a short batch, so that kernels see only valid values.
inline void fillPaddingRows(uint8_t* batch, int64_t rowBytes, int64_t validRowCount,
                            int64_t rowCount) {
  for (int64_t row = validRowCount; row < rowCount; ++row)
    copyBytes(batch + row * rowBytes, batch, rowBytes);
}

}  // namespace onnxc::runtime
