// Reads a directory of images, with a subdirectory for each class.
#include "runtime/data/ImageDirectory.h"

#include <charconv>
#include <filesystem>
#include <future>
#include <set>

#include "runtime/cpu/CoreCount.h"
#include "runtime/formats/FileKind.h"
#include "runtime/formats/RgbaImage.h"
#include "runtime/formats/TemporaryFileBuffer.h"
#include "runtime/host/Console.h"
#include "runtime/host/FileSystem.h"
#include "runtime/host/ModelQueries.h"

namespace onnxc::runtime {
namespace {

namespace fs = std::filesystem;

//===- Finding the files ----------------------------------------------------------------------===//

/// Metadata files that operating systems and archivers add to a directory.
bool isSystemFile(const std::string& name) {
  return name.starts_with('.') || name == "__MACOSX" || name == "@eaDir" || name == "Thumbs.db" ||
         name == "desktop.ini";
}

bool hasExtension(const fs::path& path, std::initializer_list<std::string_view> extensions) {
  return std::ranges::contains(extensions, getLowercaseExtension(path));
}

/// Fails for an image in another format, since skipping it would drop a row.
bool isImageFile(const fs::directory_entry& file) {
  if (hasExtension(file, {".png", ".jpg", ".jpeg"})) return true;
  if (file.is_regular_file() && isImage(readFile(file.path()))) return true;
  if (hasExtension(file, {".avif", ".bmp", ".dcm", ".gif", ".heic", ".heif", ".jp2", ".jxl", ".pbm",
                          ".pgm", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"}))
    failAt(file.path().string(),
           "only PNG and JPEG images can be read; convert or remove the file");
  return false;
}

/// In sorted order, so that every file system gives the same rows.
StringList listImageFiles(const fs::path& root, bool needsClass) try {
  if (!is_directory(root) && !needsClass) return {root};
  StringList imagePaths, ignoredPaths;
  for (fs::recursive_directory_iterator entry(root,
                                              fs::directory_options::follow_directory_symlink);
       entry != end(entry); ++entry) {
    if (isSystemFile(entry->path().filename())) {
      entry.disable_recursion_pending();
    } else if (!entry->is_directory()) {
      bool isRow = (entry.depth() > 0 || !needsClass) && isImageFile(*entry);
      (isRow ? imagePaths : ignoredPaths).push_back(entry->path());
    }
  }
  const char* description =
      needsClass ? "PNG or JPEG files in a directory for their class" : "PNG or JPEG files";
  if (imagePaths.empty()) fail("the directory has no {}", description);
  std::ranges::sort(imagePaths, {}, [](const std::string& path) { return fs::path(path); });
  std::ranges::sort(ignoredPaths);
  if (!ignoredPaths.empty())
    logMessage("note: ignoring {} files that are not {}: {}", ignoredPaths.size(), description,
               quoteNames(ignoredPaths));
  return imagePaths;
} catch (const fs::filesystem_error& error) {
  failAt(error.path1().string(), "cannot read: {}", error.code().message());
}

//===- Labels ---------------------------------------------------------------------------------===//

std::optional<int64_t> parseClassIndex(const std::string& name, int64_t classes) {
  int64_t number = -1;
  const char* end = name.data() + name.size();
  bool isNumber = std::from_chars(name.data(), end, number).ptr == end;
  return isNumber && number >= 0 && number < classes ? std::optional(number) : std::nullopt;
}

Array findLabels(const fs::path& root, const StringList& files, const abi::Model& model,
                 bool isTraining, Preprocessing& preprocessing) {
  const StringList& classes = preprocessing.classes;
  StringList directories;
  for (const std::string& file : files)
    directories.push_back(*fs::path(file).lexically_relative(root).begin());
  std::set<std::string> classNames(directories.begin(), directories.end());
  int64_t classCount = getMaxClassCount(model);

  auto isNumber = [&](const std::string& name) {
    return parseClassIndex(name, classCount).has_value();
  };
  if (classes.empty() && !std::ranges::all_of(classNames, isNumber)) {
    for (const fs::directory_entry& entry : fs::directory_iterator(root))
      if (std::string name = entry.path().filename();
          entry.is_directory() && !isSystemFile(name) && !classNames.contains(name))
        failAt(entry.path().string(),
               "the class has no PNG or JPEG files, which would shift the labels of later classes; "
               "add its images or remove the directory");
    preprocessing.defineClasses({classNames.begin(), classNames.end()}, model, isTraining);
  }
  std::map<std::string, int64_t> classIndices;
  for (const std::string& name : classes) classIndices.emplace(name, classIndices.size());
  std::string labels;
  for (const std::string& directory : directories) {
    if (!classes.empty() && !classIndices.contains(directory))
      failAt((root / directory).string(),
             "the model was trained on the classes {}; --reset-preparation discards them",
             quoteNames(classes));
    appendBytes(labels, classes.empty() ? *parseClassIndex(directory, classCount)
                                        : classIndices[directory]);
  }
  return {DataType::I64, {std::ssize(files)}, Bytes(std::move(labels))};
}

//===- Pixels ---------------------------------------------------------------------------------===//

struct DecodedRow {
  std::string values;  ///< From 0 to 255, as bytes or floats.
  bool has16Bits;
  uint64_t fileHash;
};

/// One channel is gray, two are gray and alpha, three are RGB and four are RGBA.
DecodedRow decodeRow(const std::string& path, const ImageShape& shape, int64_t shorterSide,
                     DataType type) {
  Bytes file = readFile(path);
  RgbaImage image = withErrorLocation(path, [&] { return decodeImage(file); });
  int64_t channels = shape.getChannelCount(), pixels = shape.height * shape.width;
  if (channels % 2 == 1) removeAlpha(image);
  image = resizeAndCrop(image, shorterSide, shape.height, shape.width);

  std::string row(pixels * channels * getTypeInfo(type).bytes, 0);
  double factor = 255.0 / image.maxValue;
  for (int64_t pixelIndex = 0; pixelIndex < pixels; ++pixelIndex) {
    uint16_t* pixel = &image.values[pixelIndex * RgbaImage::depth];
    if (channels <= 2) {  // The luma of ITU-R BT.601.
      pixel[0] = (299 * pixel[0] + 587 * pixel[1] + 114 * pixel[2] + 500) / 1000;
      pixel[1] = pixel[3];
    }
    for (int64_t channel = 0; channel < channels; ++channel) {
      int64_t index =
          shape.depth > 1 ? pixelIndex * channels + channel : channel * pixels + pixelIndex;
      auto level = static_cast<float>(pixel[channel] * factor);
      if (type == DataType::F32)
        std::memcpy(&row[index * sizeof level], &level, sizeof level);
      else
        row[index] = static_cast<char>(static_cast<int>(level + 0.5F));
    }
  }
  return {std::move(row), image.maxValue > 255, hashBytes(file.view())};
}

/// Stores bytes, unless the input takes floats and an image has 16 bits; then restarts with floats.
DataSource decodeRows(const StringList& files, const abi::Model& model, int64_t shorterSide,
                      size_t threads, DataType type = DataType::U8) {
  constexpr size_t filesPerTask = 8;
  const abi::Tensor& input = *getTensors(model, Role::Input)[0];
  ImageShape shape = *findImageShape(model);
  TemporaryFileBuffer buffer;
  std::vector<uint64_t> hashes;
  ProgressBar progress;
  Stopwatch stopwatch;
  for (std::span<const std::string> remaining = files; !remaining.empty();) {
    std::vector<std::future<std::vector<DecodedRow>>> tasks;
    while (tasks.size() < threads && !remaining.empty()) {
      auto chunk = remaining.first(std::min(filesPerTask, remaining.size()));
      remaining = remaining.subspan(chunk.size());
      tasks.push_back(std::async(std::launch::async, [&, chunk] {
        std::vector<DecodedRow> rows;
        for (const std::string& file : chunk)
          rows.push_back(decodeRow(file, shape, shorterSide, type));
        return rows;
      }));
    }
    for (auto& task : tasks) {
      for (const DecodedRow& row : task.get()) {
        if (row.has16Bits && type == DataType::U8 && input.elementType == abi::ElementType::F32)
          return decodeRows(files, model, shorterSide, threads, DataType::F32);
        buffer.append(row.values);
        hashes.push_back(row.fileHash);
      }
    }
    if (progress.isDue(stopwatch.getSeconds()))
      progress.draw(stopwatch.getSeconds(),
                    1 - static_cast<double>(remaining.size()) / static_cast<double>(files.size()),
                    StringList{fmt::format("decoding {} images", files.size())});
  }
  Shape arrayShape = getShape(input);
  arrayShape[0] = std::ssize(files);
  // Hashing the file keeps an image in the same --valid-split partition at any resolution.
  return {.array = {type, arrayShape, buffer.mapContents()},
          .rowNames = files,
          .hashRow = [hashes](int64_t row) { return hashes[row]; }};
}

}  // namespace

std::optional<ImageShape> findImageShape(const abi::Model& model) {
  std::vector<const abi::Tensor*> inputs = getTensors(model, Role::Input);
  Shape row = inputs.size() == 1 && model.batch > 0 ? getRowShape(model, *inputs[0]) : Shape();
  if (row.size() == 2) row.insert(row.begin(), 1);
  if (row.size() != 3 || ImageShape(row).getChannelCount() > RgbaImage::depth) return {};
  return ImageShape(row);
}

DataSources readImages(const std::string& path, const abi::Model& model, int threads,
                       Purpose purpose, Preprocessing& preprocessing) {
  std::optional<ImageShape> shape = findImageShape(model);
  if (!shape)
    fail(
        "images need a model with one input, whose rows have a height, a width and up to 4 "
        "channels");
  if (preprocessing.resize > 0 && preprocessing.resize < std::max(shape->height, shape->width))
    fail("--resize {} would not cover the model's input of {} by {}", preprocessing.resize,
         shape->width, shape->height);

  StringList files = listImageFiles(path, purpose != Purpose::Predict);
  DataSources sources;
  if (purpose != Purpose::Predict)
    sources[targetName] = {
        path, findLabels(path, files, model, purpose == Purpose::Train, preprocessing)};
  const abi::Tensor& input = *getTensors(model, Role::Input)[0];
  DataSource& pixels = sources[input.name] =
      decodeRows(files, model, preprocessing.resize, threads > 0 ? threads : countAvailableCores());
  pixels.path = path;
  if (input.elementType == abi::ElementType::F32) {
    double pixelMax = preprocessing.pixelMax;
    if (pixelMax == 0) pixelMax = preprocessing.scales.contains(input.name) ? 255 : 1;
    if (purpose == Purpose::Train) preprocessing.pixelMax = pixelMax;
    pixels.scale = pixelMax / 255;
  }
  return sources;
}

}  // namespace onnxc::runtime
