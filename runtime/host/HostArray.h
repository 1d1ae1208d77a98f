// Row-major arrays of any ONNX numeric type in host memory.
#pragma once

#include <vector>

#include "runtime/host/Bytes.h"
#include "runtime/portable/DataTypes.h"
#include "runtime/portable/StridedCopy.h"

namespace onnxc::runtime {

using Shape = std::vector<int64_t>;
using StringList = std::vector<std::string>;

/// Fails on a negative size, or a product that no memory could hold.
int64_t getElementCount(std::span<const int64_t> shape);
std::string formatShape(std::span<const int64_t> shape);

class Array {
 public:
  Array() = default;
  /// Fails unless `bytes` has exactly the size of `shape`.
  Array(DataType type, Shape shape, Bytes bytes);

  int64_t getElementCount() const { return runtime::getElementCount(shape); }
  const char* getAddress(int64_t index) const { return bytes.data() + index * info->bytes; }
  double operator[](int64_t index) const;

  /// Either `other` is a storage type, or `type` is the storage type of `other`.
  Array convertTo(DataType other) const;

  DataType type = DataType::F32;
  Shape shape;
  Bytes bytes;

 private:
  const TypeInfo* info = allTypes;
};

struct NamedArray {
  std::string name;
  Array array;
};

/// Writes only the offsets that `layout` selects.
void scatterArray(const Array& array, Layout layout, void* strided);
Array gatherArray(DataType type, Shape shape, Layout layout, const void* strided);

/// Result axis i is the array's axis `permutation[i]`.
Array transposeArray(const Array& array, std::span<const size_t> permutation);

}  // namespace onnxc::runtime
