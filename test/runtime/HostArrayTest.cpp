// Conversions between element types, and between layouts.
#include <gtest/gtest.h>

#include <bit>
#include <cmath>

#include "runtime/data/Validation.h"

namespace onnxc::runtime {
namespace {

Array makeFloatArray(Shape shape, std::initializer_list<float> values) {
  std::string bytes;
  for (float value : values) appendBytes(bytes, value);
  return {DataType::F32, std::move(shape), Bytes(std::move(bytes))};
}

std::vector<double> getValues(const Array& array) {
  std::vector<double> values;
  for (int64_t i = 0; i < array.getElementCount(); ++i) values.push_back(array[i]);
  return values;
}

TEST(Array, Rounds16BitFloatsToNearestEven) {
  EXPECT_EQ(getValues(makeFloatArray({3}, {257, 259, 257.5}).convertTo(DataType::BF16)),
            (std::vector{256., 260., 258.}));
  EXPECT_EQ(getValues(makeFloatArray({3}, {2049, 2051, 1e5}).convertTo(DataType::F16)),
            (std::vector{2048., 2052., HUGE_VAL}));
  EXPECT_TRUE(std::isnan(makeFloatArray({}, {NAN}).convertTo(DataType::BF16)[0]));
}

TEST(Array, ConvertsFloat16AsTheCompilerDoes) {
  for (uint32_t bits = 0; bits < 0x7C00; ++bits) {
    auto value = static_cast<float>(std::bit_cast<_Float16>(static_cast<uint16_t>(bits)));
    auto next = static_cast<float>(std::bit_cast<_Float16>(static_cast<uint16_t>(bits + 1)));
    ASSERT_EQ(static_cast<float>(Float16(value)), value);
    for (float tie = (value + next) / 2;
         float input : {tie, -tie, std::nextafter(tie, 0.0F), std::nextafter(tie, next)})
      ASSERT_EQ(Float16(input).bits, std::bit_cast<uint16_t>(static_cast<_Float16>(input)))
          << input;
  }
}

TEST(Array, RejectsInvalidShapes) {
  EXPECT_THROW(makeFloatArray({3}, {1, 2}), Error);
  EXPECT_THROW(makeFloatArray({-1, -1}, {1}), Error);
  EXPECT_THROW(makeFloatArray({1LL << 32, 1LL << 32}, {}), Error);
}

TEST(Layout, ScatterSkipsPaddingAndGatherInvertsIt) {
  // Two panels of two columns each, with rows padded to three.
  const abi::LayoutDimension layout[] = {{2, 3}, {2, 6}, {2, 1}};
  Array matrix = makeFloatArray({2, 4}, {1, 2, 3, 4, 5, 6, 7, 8});
  std::vector<float> panels(12, -1);
  scatterArray(matrix, {layout, 3}, panels.data());
  EXPECT_EQ(panels, (std::vector<float>{1, 2, -1, 5, 6, -1, 3, 4, -1, 7, 8, -1}));
  EXPECT_EQ(getValues(gatherArray(DataType::F32, {2, 4}, {layout, 3}, panels.data())),
            getValues(matrix));
}

TEST(Validation, FindsTheFirstNonFiniteValueInAnyBlock) {
  std::string bytes;
  for (int i = 0; i < 3000; ++i) appendBytes(bytes, i < 2500 ? 1.0 : 1e300);
  abi::Objective objective{};
  Array values(DataType::F64, {3000}, Bytes(std::move(bytes)));
  EXPECT_EQ(findInvalidValue(values, abi::Tensor{}, &objective).value().index, 2500);
}

}  // namespace
}  // namespace onnxc::runtime
