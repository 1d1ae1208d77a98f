// Checks, converts and rearranges arrays.
#include "runtime/host/HostArray.h"

namespace onnxc::runtime {

int64_t getElementCount(std::span<const int64_t> shape) {
  int64_t count = 1;
  for (int64_t size : shape)
    if (size < 0 || __builtin_mul_overflow(count, size, &count) || count >> 56)
      fail("the shape {} has a negative size or too many elements", formatShape(shape));
  return count;
}

std::string formatShape(std::span<const int64_t> shape) {
  return writeToString([&](Writer out) { print(out, abi::List{shape.data(), std::ssize(shape)}); });
}

Array::Array(DataType type, Shape shape, Bytes bytes)
    : type(type), shape(std::move(shape)), bytes(std::move(bytes)), info(&getTypeInfo(type)) {
  if (size_t expectedBytes = getElementCount() * info->bytes; this->bytes.size() != expectedBytes)
    fail("a {} array of shape {} takes {} bytes, but there are {}", info->name,
         formatShape(this->shape), expectedBytes, this->bytes.size());
}

double Array::operator[](int64_t index) const {
  double value = 0;
  info->toDouble(getAddress(index), &value, 1);
  return value;
}

Array Array::convertTo(DataType other) const {
  if (other == type) return *this;
  const TypeInfo& to = getTypeInfo(other);
  bool isStorageType = &to == &allTypes[std::to_underlying(to.elementType)];
  std::string converted(getElementCount() * to.bytes, '\0');
  Converter convert = isStorageType ? info->getDecoder(to.elementType) : to.encode;
  convert(bytes.data(), converted.data(), getElementCount());
  return {other, shape, Bytes(std::move(converted))};
}

void scatterArray(const Array& array, Layout layout, void* strided) {
  if (array.getElementCount() == 0) return;
  scatterElements(strided, layout, getTypeInfo(array.type).bytes,
                  [&](int64_t index) { return array.getAddress(index); });
}

Array gatherArray(DataType type, Shape shape, Layout layout, const void* strided) {
  int64_t elementBytes = getTypeInfo(type).bytes, byteCount = getElementCount(shape) * elementBytes;
  auto gather = [&](Writer out) { gatherElements(strided, layout, elementBytes, out); };
  return {type, std::move(shape),
          byteCount > 0 ? Bytes(writeToString(gather, byteCount)) : Bytes()};
}

Array transposeArray(const Array& array, std::span<const size_t> permutation) {
  Shape shape;
  std::vector<abi::LayoutDimension> layout;
  for (size_t axis : permutation) {
    shape.push_back(array.shape[axis]);
    layout.push_back({shape.back(), getElementCount(std::span(array.shape).subspan(axis + 1))});
  }
  return gatherArray(array.type, shape, {layout.data(), std::ssize(layout)}, array.bytes.data());
}

}  // namespace onnxc::runtime
