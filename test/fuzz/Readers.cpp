// Gives a file to the reader that its contents call for, and touches all that comes back.
#include <numeric>

#include "runtime/formats/ArrayFiles.h"
#include "runtime/formats/Compression.h"
#include "runtime/formats/Csv.h"
#include "runtime/formats/RgbaImage.h"
#include "runtime/formats/SafetensorsFile.h"
#include "runtime/formats/Utf8.h"
#include "runtime/formats/Zip.h"
#include "runtime/host/ExternalData.h"
#include "runtime/portable/Checkpoint.h"
#include "runtime/trainer/OnnxGraph.h"

using namespace onnxc::runtime;

static volatile double sink;

static void readElements(const Array& array) {
  for (int64_t index = 0; index < std::ssize(array.bytes) / getTypeInfo(array.type).bytes; ++index)
    sink = array[index];
}

static void readTable(const Bytes& file) {
  Csv table("table", file, {.noHeader = file.size() % 4 == 0});
  std::vector<size_t> columns(table.header.size());
  std::iota(columns.begin(), columns.end(), 0);
  table.inferDecimalMark(columns, file.size() % 3 == 0 ? ',' : '\0');
  if (file.size() % 5 == 0 && !columns.empty()) sink = static_cast<double>(table.readInteger(0, 0));
  for (int64_t row = 0; row < table.getRowCount(); ++row)
    for (size_t column = 0; column < table.header.size(); ++column)
      sink = table.isNumber(row, column)
                 ? table.readNumber(row, column)
                 : static_cast<double>(quoteCsvCell(table.readText(row, column)).size());
}

static void readAnyFormat(Bytes file) {
  file = gunzipIfNeeded(file);
  if (isImage(file)) {
    RgbaImage image = decodeImage(file);
    removeAlpha(image);
    resizeAndCrop(image, static_cast<int64_t>(file.size() % 2) * 9, 5, 7);
  } else if (isZip(file) || isSafetensors(file)) {
    const std::string requestedNames[] = {"x", "target"};
    for (auto& [name, array] :
         isZip(file) ? readNpz(file, requestedNames) : readSafetensors(file).arrays)
      readElements(array);
  } else if (isNpy(file) || isIdx(file)) {
    readElements(isNpy(file) ? readNpy(file) : readIdx(file));
  } else if (file.view().starts_with('\x08')) {  // A model starts with its IR version.
    readPreprocessing(file, BufferWriter());
    listOperators(Bytes(removeStandardizationNodes(file)));
    replaceDataLocation(file, "weights");
    for (const auto& [name, array] : readInitializers(file)) readElements(array);
  } else {
    Bytes text = toUtf8(file);
    for (std::string_view rest = text.view(); !rest.empty();) takeTextChunk(rest, 16);
    readTable(file);
  }
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  try {
    readAnyFormat(Bytes(std::string_view(data, size)));
  } catch (const Error&) {
  }
  return 0;
}
