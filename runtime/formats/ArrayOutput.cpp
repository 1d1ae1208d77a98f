// Writes predictions and gradients in the format that a file's extension names.
#include "runtime/formats/ArrayOutput.h"

#include "runtime/formats/ArrayFiles.h"
#include "runtime/formats/Csv.h"
#include "runtime/formats/FileKind.h"
#include "runtime/formats/SafetensorsFile.h"

namespace onnxc::runtime {
namespace {

int64_t getRowCount(const Array& array) { return array.shape.empty() ? 1 : array.shape[0]; }

void writeTable(std::vector<NamedArray> arrays, std::vector<TextColumn> texts, char delimiter,
                Writer out) {
  constexpr size_t flushBytes = 1 << 16;
  std::string buffer;
  auto addCell = [&](std::string_view text) { (buffer += text) += delimiter; };
  auto endLine = [&] {
    if (!buffer.empty()) buffer.back() = '\n';
    if (buffer.size() >= flushBytes) print(out, std::exchange(buffer, {}));
  };

  int64_t rowCount = getRowCount(arrays[0].array);
  std::erase_if(texts, [](const TextColumn& column) { return column.cells.empty(); });
  for (const TextColumn& column : texts) addCell(quoteCsvCell(column.name));
  for (auto& [name, array] : arrays) {
    if (rowCount == 0 || getRowCount(array) != rowCount)
      fail("\"{}\" does not have the rows of a table; write an .npz file", name);
    array = array.convertTo(getTypeInfo(array.type).elementType == abi::ElementType::F32
                                ? DataType::F32
                                : DataType::I64);
    for (int64_t i = 0, width = array.getElementCount() / rowCount; i < width; ++i)
      addCell(quoteCsvCell(width == 1 ? name : fmt::format("{}_{}", name, i)));
  }
  endLine();
  for (int64_t row = 0; row < rowCount; ++row) {
    for (const TextColumn& column : texts) addCell(quoteCsvCell(column.cells[row]));
    for (const auto& [name, array] : arrays)
      for (int64_t width = array.getElementCount() / rowCount, i = row * width;
           i < (row + 1) * width; ++i)
        addCell(array.type == DataType::F32 ? fmt::to_string(load<float>(array.getAddress(i)))
                                            : fmt::to_string(load<int64_t>(array.getAddress(i))));
    endLine();
  }
  print(out, buffer);
}

}  // namespace

void requireArrayFormat(const std::string& path) {
  constexpr std::string_view extensions[] = {"", ".npz", ".npy", ".safetensors", ".csv", ".tsv"};
  if (!std::ranges::contains(extensions, getLowercaseExtension(path)) && !isStream(path))
    failAt(path, "cannot write the format \"{}\"; use .npz, .npy, .safetensors, .csv or .tsv",
           std::filesystem::path(path).extension().string());
}

void writeArrays(const std::string& path, const std::vector<NamedArray>& arrays,
                 const std::vector<TextColumn>& texts) {
  std::string extension = getLowercaseExtension(path);
  if (extension == ".npy" && arrays.size() != 1)
    failAt(path, "there are {} arrays to write; use .npz", arrays.size());
  writeFile(path, [&](Writer out) {
    if (extension == ".csv" || extension == ".tsv")
      return writeTable(arrays, texts, extension == ".csv" ? ',' : '\t', out);
    if (extension == ".npy") return writeNpy(arrays[0].array, out);
    if (extension != ".safetensors") return writeNpz(arrays, out);
    writeSafetensors({arrays}, out);
  });
}

}  // namespace onnxc::runtime
