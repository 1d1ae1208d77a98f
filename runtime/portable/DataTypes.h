// ONNX's numeric types, and conversions between them and the arena's storage types.
#pragma once

#include "runtime/abi/Abi.h"
#include "runtime/portable/Freestanding.h"

namespace onnxc::runtime {

/// Numbered as `TensorProto.DataType`.
enum class DataType : int64_t {
  F32 = 1,
  U8 = 2,
  I8 = 3,
  U16 = 4,
  I16 = 5,
  I32 = 6,
  I64 = 7,
  Bool = 9,
  F16 = 10,
  F64 = 11,
  U32 = 12,
  U64 = 13,
  BF16 = 16,
};

/// Drops the low `bitCount` bits, rounding to nearest and ties to even.
constexpr uint32_t shiftRightRounding(uint32_t bits, int bitCount) {
  return (bits + (1U << (bitCount - 1)) - 1 + (bits >> bitCount & 1)) >> bitCount;
}

struct BFloat16 {
  BFloat16() = default;
  explicit BFloat16(float value)
      : bits(static_cast<uint16_t>(
            value != value ? 0x7FC0 : shiftRightRounding(bitCast<uint32_t>(value), 16))) {}
  operator float() const { return bitCast<float>(uint32_t{bits} << 16); }

  uint16_t bits;
};

struct Float16 {
  Float16() = default;
  explicit Float16(float value) {
    float magnitude = ONNXC_C(fabsf)(value);
    uint32_t encoded = value != value ? 0x7E00 : 0x7C00;
    if (magnitude < 0x1p-14F)  // Adding 0.5 rounds to a multiple of the smallest subnormal.
      encoded = bitCast<uint32_t>(magnitude + 0.5F) - bitCast<uint32_t>(0.5F);
    else if (magnitude < 65520.0F)
      encoded = shiftRightRounding(bitCast<uint32_t>(magnitude), 13) - (biasDifference << 10);
    bits = static_cast<uint16_t>(bitCast<uint32_t>(value) >> 31 << 15 | encoded);
  }
  operator float() const {
    uint32_t exponent = bits >> 10 & 31U, fraction = bits & 1023U;
    uint32_t wideExponent = exponent == 31 ? 255 : exponent + biasDifference;
    float magnitude = exponent == 0 ? static_cast<float>(fraction) * 0x1p-24F
                                    : bitCast<float>(wideExponent << 23 | fraction << 13);
    return bits >> 15 ? -magnitude : magnitude;
  }

  static constexpr uint32_t biasDifference = 127 - 15;
  uint16_t bits;
};

/// A boolean for which, unlike `bool`, every bit pattern is valid.
struct BoolByte {
  BoolByte() = default;
  explicit BoolByte(bool value) : byte(value) {}
  operator int() const { return byte != 0; }

  uint8_t byte;
};

/// `from` may have any alignment.
using Converter = void (*)(const void* from, void* to, int64_t count);

template <typename From, typename To>
void convertElements(const void* from, void* to, int64_t count) {
  for (int64_t i = 0; i < count; ++i)
    static_cast<To*>(to)[i] = static_cast<To>(load<From>(from, i));
}

template <typename T>
void copyElements(const void* from, void* to, int64_t count) {
  copyBytes(to, from, count * int64_t{sizeof(T)});
}

template <typename From, typename To>
inline constexpr Converter converter = convertElements<From, To>;
template <typename T>
inline constexpr Converter converter<T, T> = copyElements<T>;

struct TypeInfo {
  Converter getDecoder(abi::ElementType to) const { return decoders[static_cast<int>(to)]; }

  DataType type;
  const char* name;
  const char* numpyName;  ///< Empty if NumPy has no such type.
  const char* safetensorsName;
  int64_t bytes;
  abi::ElementType elementType;  ///< The storage type in the arena.
  Converter decoders[3];         ///< To each `abi::ElementType`.
  Converter encode;              ///< From `elementType`.
  Converter toDouble;
};

template <typename T, typename Storage>
constexpr TypeInfo describeType(DataType type, const char* name, const char* numpyName,
                                const char* safetensorsName) {
  return {type,
          name,
          numpyName,
          safetensorsName,
          sizeof(T),
          sizeof(Storage) == sizeof(float)     ? abi::ElementType::F32
          : sizeof(Storage) == sizeof(int64_t) ? abi::ElementType::I64
                                               : abi::ElementType::Bool,
          {converter<T, float>, converter<T, int64_t>, converter<T, bool>},
          converter<Storage, T>,
          converter<T, double>};
}

/// The storage types come first, in the order of `abi::ElementType`.
inline constexpr TypeInfo allTypes[] = {
    describeType<float, float>(DataType::F32, "float32", "f4", "F32"),
    describeType<int64_t, int64_t>(DataType::I64, "int64", "i8", "I64"),
    describeType<BoolByte, BoolByte>(DataType::Bool, "bool", "b1", "BOOL"),
    describeType<uint8_t, int64_t>(DataType::U8, "uint8", "u1", "U8"),
    describeType<double, float>(DataType::F64, "float64", "f8", "F64"),
    describeType<Float16, float>(DataType::F16, "float16", "f2", "F16"),
    describeType<BFloat16, float>(DataType::BF16, "bfloat16", "", "BF16"),
    describeType<int8_t, int64_t>(DataType::I8, "int8", "i1", "I8"),
    describeType<int16_t, int64_t>(DataType::I16, "int16", "i2", "I16"),
    describeType<int32_t, int64_t>(DataType::I32, "int32", "i4", "I32"),
    describeType<uint16_t, int64_t>(DataType::U16, "uint16", "u2", "U16"),
    describeType<uint32_t, int64_t>(DataType::U32, "uint32", "u4", "U32"),
    describeType<uint64_t, int64_t>(DataType::U64, "uint64", "u8", "U64"),
};

/// `type` must be one of the enumerators.
inline const TypeInfo& getTypeInfo(DataType type) {
  const TypeInfo* info = allTypes;
  while (info->type != type) ++info;
  return *info;
}

inline const TypeInfo& getStorageType(const abi::Tensor& tensor) {
  return allTypes[static_cast<int>(tensor.elementType)];
}

/// The type that the ONNX file declares.
inline const TypeInfo& getDeclaredType(const abi::Tensor& tensor) {
  return getTypeInfo(DataType{tensor.declaredType});
}

}  // namespace onnxc::runtime
