// Reads and writes the elements of a `TensorProto`.
#include "compiler/import/ProtoUtils.h"

namespace onnxc::import {
namespace {

using onnx::DataType;

static_assert(std::endian::native == std::endian::little, "ONNX's raw data is little-endian");

DataType getDataType(const proto::TensorProto& tensor) {
  return onnx::toDataType(tensor.data_type());
}

const llvm::fltSemantics& getHalfSemantics(DataType type) {
  return type == DataType::Float16 ? llvm::APFloat::IEEEhalf() : llvm::APFloat::BFloat();
}

/// The low `width` bytes of each value.
template <typename Field>
std::string packValues(const Field& values, size_t width) {
  std::string bytes;
  for (const auto& value : values)
    bytes.append(reinterpret_cast<const char*>(&value), std::min(width, sizeof value));
  return bytes;
}

}  // namespace

void loadRawData(proto::TensorProto& tensor, DataFiles& files) {
  size_t width = onnx::getTypeInfo(getDataType(tensor)).bits / 8;
  uint64_t bytes = getElementCount(tensor) * width;
  if (tensor.data_location() == proto::TensorProto::EXTERNAL)
    tensor.set_raw_data(files.readTensor(tensor, bytes));
  else if (!tensor.has_raw_data())
    tensor.set_raw_data(
        packValues(tensor.float_data(), width) + packValues(tensor.double_data(), width) +
        packValues(tensor.int32_data(), width) + packValues(tensor.int64_data(), width) +
        packValues(tensor.uint64_data(), width));
  require(tensor.raw_data().size() == bytes, "the data has {} bytes, but {} {} needs {}",
          tensor.raw_data().size(), stringifyDataType(getDataType(tensor)).str(), getShape(tensor),
          bytes);
  tensor.clear_data_location();
  tensor.clear_external_data();
  tensor.clear_float_data();
  tensor.clear_double_data();
  tensor.clear_int32_data();
  tensor.clear_int64_data();
  tensor.clear_uint64_data();
}

Array decodeTensor(const proto::TensorProto& tensor) {
  DataType type = getDataType(tensor);
  onnx::TypeInfo info = onnx::getTypeInfo(type);
  Array array(getShape(tensor), info.element);
  size_t width = info.bits / 8;
  require(tensor.raw_data().size() == width * array.values.size(),
          "the data of the tensor \"{}\" could not be loaded", tensor.name());
  for (auto [index, value] : enumerate(array.values)) {
    uint64_t bits = 0;
    std::memcpy(&bits, &tensor.raw_data()[index * width], width);
    if (type == DataType::Float)
      value.floating = std::bit_cast<float>(static_cast<uint32_t>(bits));
    else if (type == DataType::Double)
      value.floating = std::bit_cast<double>(bits);
    else if (info.element == Element::F32)
      value.floating =
          llvm::APFloat(getHalfSemantics(type), llvm::APInt(16, bits)).convertToDouble();
    else if (info.element == Element::Bool)
      value.integer = bits != 0;
    else
      value.integer = llvm::SignExtend64(bits, info.isSigned ? info.bits : 64);
  }
  return array;
}

void encodeTensor(proto::TensorProto& tensor, const Array& values) {
  DataType type = getDataType(tensor);
  auto bits = map_to_vector(values.toFloats(), [&](double value) -> uint64_t {
    if (type == DataType::Float) return std::bit_cast<uint32_t>(static_cast<float>(value));
    if (type == DataType::Double) return std::bit_cast<uint64_t>(value);
    llvm::APFloat half(value);
    bool inexact = false;
    half.convert(getHalfSemantics(type), llvm::APFloat::rmNearestTiesToEven, &inexact);
    return half.bitcastToAPInt().getZExtValue();
  });
  tensor.mutable_dims()->Assign(values.shape.begin(), values.shape.end());
  tensor.set_raw_data(packValues(bits, onnx::getTypeInfo(type).bits / 8));
}

bool isFloat(const proto::TensorProto& tensor) {
  return onnx::getTypeInfo(getDataType(tensor)).element == Element::F32;
}

bool isUniform(const proto::TensorProto& tensor) {
  std::string_view bytes = tensor.raw_data();
  size_t width = onnx::getTypeInfo(getDataType(tensor)).bits / 8;
  return bytes.empty() || bytes.starts_with(bytes.substr(width));
}

bool isTriangularMask(const proto::TensorProto& tensor) {
  Shape shape = getShape(tensor);
  int64_t side = shape.empty() ? 0 : shape.back();
  // A smaller matrix may be triangular by chance, and a larger one is too large for the IR.
  constexpr int64_t minSide = 16, maxSide = 4096;
  if (side < minSide || side > maxSide || countElements(shape) != side * side) return false;
  std::vector<double> values = decodeTensor(tensor).toFloats();
  double above = values[1], below = values[side];
  for (int64_t row = 0; row < side; ++row)
    for (int64_t column = 0; column < side; ++column)
      if (values[row * side + column] != (column > row ? above : column < row ? below : values[0]))
        return false;
  return above != below;
}

}  // namespace onnxc::import
