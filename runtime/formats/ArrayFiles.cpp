// Array files: NumPy's .npy and .npz, and MNIST's IDX format.
#include "runtime/formats/ArrayFiles.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <numeric>

#include "runtime/formats/Zip.h"

namespace onnxc::runtime {
namespace {

constexpr std::string_view npyMagic = "\x93NUMPY", npySuffix = ".npy";

Array swapBytes(const Array& array) {
  int64_t width = getTypeInfo(array.type).bytes;
  if (width == 1) return array;
  std::string bytes(array.bytes.view());
  for (auto position = bytes.begin(); position != bytes.end(); position += width)
    std::reverse(position, position + width);
  return {array.type, array.shape, Bytes(std::move(bytes))};
}

/// The header is a Python dictionary with three keys. Returns its text from the value of `key` on.
std::string_view findHeaderValue(std::string_view header, std::string_view key) {
  size_t position = header.find_first_not_of(": ", header.find(':', header.find(key)));
  if (position == std::string_view::npos) fail("the .npy header has no '{}'", key);
  return header.substr(position);
}

Shape parseShape(std::string_view tuple) {
  Shape shape;
  tuple = tuple.substr(0, tuple.find(')'));
  // Python 2 wrote an L after each size.
  for (size_t position = 0;
       (position = tuple.find_first_not_of("(, L", position)) != std::string_view::npos;) {
    auto [next, error] =
        std::from_chars(tuple.data() + position, tuple.end(), shape.emplace_back());
    if (error != std::errc()) fail("the shape in the .npy header is corrupt");
    position = next - tuple.data();
  }
  return shape;
}

}  // namespace

bool isNpy(const Bytes& file) { return file.view().starts_with(npyMagic); }

Array readNpy(const Bytes& file) {
  if (!isNpy(file)) fail("the file is not in the .npy format");
  bool isVersion1 = file.read<uint8_t>(6) == 1;
  size_t start = isVersion1 ? 10 : 12;
  std::string_view header =
      file.slice(start, isVersion1 ? file.read<uint16_t>(8) : file.read<uint32_t>(8)).view();

  std::string_view typeCode = findHeaderValue(header, "descr");  // Such as '<f4', with the quotes.
  if (typeCode[0] == '[')
    fail("the array has a structured dtype; save each field as a numeric array");
  typeCode = typeCode.substr(1, typeCode.find(typeCode[0], 1) - 1);
  auto type =
      std::ranges::find(allTypes, typeCode.empty() ? "" : typeCode.substr(1), &TypeInfo::numpyName);
  if (typeCode.size() < 2 || type == std::end(allTypes))
    fail("the dtype is '{}', but only integers, floats and booleans can be read", typeCode);

  bool isFortran = findHeaderValue(header, "fortran_order").starts_with("True");
  Shape shape = parseShape(findHeaderValue(header, "shape"));
  if (isFortran) std::ranges::reverse(shape);
  Array array(type->type, shape, file.dropFront(start + header.size()));
  if (typeCode[0] == '>') array = swapBytes(array);
  if (!isFortran) return array;
  std::vector<size_t> reversed(shape.size());
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  return transposeArray(array, reversed);
}

/// NumPy has no bfloat16.
static Array convertForNumpy(const Array& array) {
  return array.type == DataType::BF16 ? array.convertTo(DataType::F32) : array;
}

static std::string encodeNpyHeader(const Array& array) {
  std::string header = fmt::format("{{'descr': '<{}', 'fortran_order': False, 'shape': ({}{}), }}",
                                   getTypeInfo(array.type).numpyName, fmt::join(array.shape, ", "),
                                   array.shape.size() == 1 ? "," : "");
  header.append(63 - (10 + header.size()) % 64, ' ') += '\n';  // Aligns the values.
  std::string file(npyMagic);
  appendBytes(file, uint8_t{1}, uint8_t{0}, static_cast<uint16_t>(header.size()));
  return file += header;
}

void writeNpy(const Array& array, Writer out) {
  Array converted = convertForNumpy(array);
  print(out, encodeNpyHeader(converted));
  print(out, converted.bytes.view());
}

std::vector<NamedArray> readNpz(const Bytes& file, std::span<const std::string> requestedNames) {
  std::vector<NamedArray> arrays;
  for (auto& [name, contents] : readZip(file)) {
    if (!name.ends_with(npySuffix)) continue;
    name.resize(name.size() - npySuffix.size());
    try {
      arrays.push_back(
          {name, std::ranges::contains(requestedNames, name) ? readNpy(contents) : Array()});
    } catch (const Error& error) {
      fail("\"{}\": {}", name, error.what());
    }
  }
  if (arrays.empty() && !requestedNames.empty())
    fail("the archive holds no .npy arrays; if it is a spreadsheet, save it as CSV");
  return arrays;
}

void writeNpz(const std::vector<NamedArray>& arrays, Writer out) {
  std::vector<ZipEntry> entries;
  for (const auto& [name, array] : arrays) {
    Array converted = convertForNumpy(array);
    entries.push_back({name + std::string(npySuffix), encodeNpyHeader(converted), converted.bytes});
  }
  writeZip(entries, out);
}

// Two zeros, a type, a rank, the sizes, and the values; all big-endian.
bool isIdx(const Bytes& file) { return file.size() >= 4 && file.read<uint16_t>(0) == 0; }

Array readIdx(const Bytes& file) {
  constexpr std::pair<uint8_t, DataType> types[] = {{0x08, DataType::U8},  {0x09, DataType::I8},
                                                    {0x0B, DataType::I16}, {0x0C, DataType::I32},
                                                    {0x0D, DataType::F32}, {0x0E, DataType::F64}};
  auto code = file.read<uint8_t>(2);
  const auto* type = std::ranges::find(types, code, &std::pair<uint8_t, DataType>::first);
  if (type == std::end(types))
    fail("the file starts with IDX's magic number, but IDX has no type {}", code);
  Shape shape(file.read<uint8_t>(3));
  for (size_t axis = 0; axis < shape.size(); ++axis)
    shape[axis] = std::byteswap(file.read<uint32_t>(4 + 4 * axis));
  return swapBytes({type->second, shape, file.dropFront(4 + 4 * shape.size())});
}

}  // namespace onnxc::runtime
