// The values of one input or target, and their conversion into a batch.
#pragma once

#include "runtime/data/Augmentation.h"
#include "runtime/data/DataSource.h"
#include "runtime/data/Moments.h"
#include "runtime/host/Instance.h"
#include "runtime/portable/Sequences.h"

namespace onnxc::runtime {

/// The values keep their own type, and stay in their mapped file, until a batch needs them.
class Feed {
 public:
  Feed(const abi::Model& model, const abi::Tensor& tensor, int64_t length,
       std::shared_ptr<const DataSource> source);

  /// Writes a row as the model receives it, before padding: `rowSize` values of the tensor's
  /// element type.
  void readRow(int64_t row, void* to, const Augmentation& augmentation = {},
               RandomGenerator random = {0, 0}) const;
  /// Copies the rows to the device, if it has separate memory with enough capacity.
  void uploadToDevice(Instance& instance);
  void stageRows(Instance& instance, std::span<const int64_t> rows,
                 const Augmentation& augmentation = {}, RandomGenerator random = {0, 0}) const;
  /// Asks the kernel to read `rows` ahead, if the data may not fit in the page cache.
  void prefetchRows(std::span<const int64_t> rows) const;

  /// The statistics of `rows` as they are now transformed. `shape` broadcasts to a row's shape.
  std::vector<Moments> measureMoments(const Shape& shape, std::span<const int64_t> rows) const;
  /// From now on, also subtracts each mean and divides by its deviation.
  void addNormalization(const Shape& shape, std::span<const Moments> moments);

  /// Depends on the row's values, but not on their type, their scale or the other rows.
  uint64_t hashRow(int64_t row) const;
  /// Covers all values and their transformations.
  uint64_t hashContents() const;

  bool isFloatInput() const {
    return tensor->role == Role::Input && tensor->elementType == abi::ElementType::F32;
  }
  bool isImage() const { return isFloatInput() && image.height > 1; }

  const abi::Tensor* tensor;
  std::shared_ptr<const DataSource> source;
  SequenceLayout layout;
  Shape rowShape;  ///< At the data's length.
  int64_t rowSize;
  int64_t sourceRowSize;  ///< Less than `rowSize` where categories expand.
  ImageShape image;

 private:
  /// (x - center) * scale, where each run of `runLength` values uses the next center and scale.
  template <typename Float>
  struct Affine {
    int64_t runLength;
    std::vector<Float> centers, scales;
  };
  template <typename Float>
  using Affines = std::vector<Affine<Float>>;

  int64_t getRunLength(const Shape& shape) const;
  void addAffine(const Affine<double>& affine);
  void readDoubles(int64_t row, double* to) const;
  void shiftLabels(int64_t row, int64_t* labels) const;
  template <typename Float>
  void transformRow(Float* row, const Affines<Float>& steps, const Augmentation& augmentation,
                    RandomGenerator random) const;

  std::optional<DeviceRows> deviceRows;
  Converter decode;
  int64_t sourceRowBytes;
  Affines<double> affines;
  Affines<float> floatAffines;          ///< The same, rounded once rather than for each value.
  bool isFloat32Exact;                  ///< For the source's type.
  mutable std::vector<double> scratch;  ///< One row.
};

}  // namespace onnxc::runtime
