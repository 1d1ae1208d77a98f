// Loads the files that the command line names as datasets.
#include "runtime/trainer/DataLoader.h"

#include <cmath>
#include <filesystem>
#include <numeric>

#include "runtime/data/Binding.h"
#include "runtime/data/DataFile.h"
#include "runtime/data/ImageDirectory.h"
#include "runtime/data/Table.h"
#include "runtime/formats/ArrayFiles.h"
#include "runtime/formats/Compression.h"
#include "runtime/formats/RgbaImage.h"
#include "runtime/formats/SafetensorsFile.h"
#include "runtime/formats/Zip.h"
#include "runtime/host/Console.h"
#include "runtime/text/Corpus.h"
#include "runtime/trainer/OnnxGraph.h"

namespace onnxc::runtime {
namespace {

/// [rows, height, width, channels] becomes [rows, channels, height, width].
Array moveChannelsFirst(const Array& array) {
  if (array.shape.size() < 3) return array;
  std::vector<size_t> axes(array.shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  std::rotate(axes.begin() + 1, axes.end() - 1, axes.end());
  return transposeArray(array, axes);
}

bool selectsColumns(const TableOptions& table) {
  return !table.columns.empty() || !table.ignore.empty() || !table.categorical.empty();
}

/// The array that marks padding among the labels, as Hugging Face's tokenizers name it.
std::string getLabelMaskName(const abi::Model& model) {
  return findTensor(model, Role::Input, "decoder_input_ids") ? "decoder_attention_mask"
                                                             : "attention_mask";
}

/// The value of white if `array` holds 8-bit or 16-bit pixels, or else 0.
double findPixelMax(const Array& array) {
  if (array.type == DataType::U16) return 65535;
  constexpr int64_t sampleSize = 1 << 20;
  double max = 0;
  for (int64_t i = 0, count = std::min(array.getElementCount(), sampleSize); i < count; ++i) {
    double value = array[i];
    if (value < 0 || value > 255 || value != std::trunc(value)) return 0;
    max = std::max(max, value);
  }
  return max > 1 ? 255 : 0;
}

/// Which axis of a row holds its features or channels, as the shape of their statistics.
Shape chooseStatisticsShape(const abi::Model& model, const Feed& feed, bool isTable) {
  const Shape& row = feed.rowShape;
  if (isTable || row.size() <= 1) return row;
  Shape shape(row.size(), 1);
  if (isReadChannelsFirst(model, feed.tensor->name))
    shape.front() = row.front();
  else if (row.size() == 3)
    shape = feed.image.getChannelShape(row);
  else if (row.size() == 2 && feed.source->rowNames.empty())  // Not a grayscale image.
    shape.back() = row.back();
  return shape;
}

}  // namespace

std::string getArgumentPath(const std::string& argument) {
  std::error_code ignored;
  if (std::filesystem::exists(argument, ignored)) return argument;
  return argument.substr(argument.find('=') + 1);
}

DataLoader::DataLoader(const abi::Model& model, const Options& options,
                       std::string_view savedPreprocessing)
    : preprocessing(Preprocessing::parse(savedPreprocessing)), model(model), options(options) {
  for (const abi::Tensor* input : getTensors(model, Role::Input)) inputs.emplace_back(input->name);
  upgradeColumnMoments(model, preprocessing);
  auto checkName = [&](const char* flag, const std::string& name) {
    if (name != targetName && !std::ranges::contains(inputs, name))
      fail("{} names \"{}\", but the model's inputs are {}", flag, name, quoteNames(inputs));
  };
  for (const std::string& name : options.channelsLast) checkName("--channels-last", name);
  for (const auto& [name, scale] : options.scales) {
    checkName("--scale", name);
    preprocessing.scales[name] = scale;
    if (name != targetName && preprocessing.pixelMax == 1) preprocessing.pixelMax = 255;
  }
  for (const auto& [name, moments] : options.channels) {
    checkName("--normalize", name);
    preprocessing.channels[name] = moments;
    preprocessing.standardization.erase(name);
  }
  if (options.resize > 0) preprocessing.resize = options.resize;
  if (options.isText && options.shiftLabels)
    fail("--text already shifts the labels; remove --shift-labels");
  preprocessing.shiftLabels |= options.shiftLabels;
}

Dataset DataLoader::loadDataset(const StringList& arguments, Purpose purpose) {
  DataSources sources;
  for (const std::string& argument : arguments) {
    std::string path = getArgumentPath(argument);
    for (auto& [name, source] :
         withErrorLocation(path, [&] { return readSources(argument, purpose); }))
      if (!sources.emplace(name, std::move(source)).second)
        failAt(path, "\"{}\" is already given by {}", name, sources[name].path);
  }
  if (preprocessing.columns.empty() &&
      (selectsColumns(options.table) || !options.table.labels.empty()))
    fail("--label, --columns, --ignore and --categorical are for CSV files");

  bool withObjective = purpose != Purpose::Predict;
  if (withObjective && preprocessing.shiftLabels && !options.isText) shiftLabels(sources);
  for (auto& [name, source] : sources) {
    if (std::ranges::contains(options.channelsLast, name))
      source.array = moveChannelsFirst(source.array);
    if (inputs == StringList{name} && source.rowNames.empty()) scalePixelArray(source, purpose);
    if (preprocessing.scales.contains(name)) source.scale *= preprocessing.scales[name];
  }
  if (withObjective && !objective) objective = &chooseObjective(model, sources);
  Dataset dataset = bindArrays(model, withObjective ? objective : nullptr, sources);
  if (withObjective && !preprocessing.classes.empty() && getClassCount(*objective) == 0)
    fail("the labels are the names of classes, but the loss is {}", objective->loss);
  if (purpose == Purpose::Train)
    preprocessing.classifies = model.objectives.count > 1 && objective->classCount > 0;

  for (Feed& feed : dataset.feeds) {
    std::string name = feed.tensor->name;
    if (auto found = preprocessing.channels.find(name); found != preprocessing.channels.end())
      feed.addNormalization(feed.image.getChannelShape(feed.rowShape), found->second);
    if (auto found = preprocessing.standardization.find(name);
        found != preprocessing.standardization.end())
      feed.addNormalization(found->second.shape, found->second.moments);
    if (purpose != Purpose::Train && needsStatistics(feed))
      fail(
          "--standardize takes its statistics from training, but these weights have none for "
          "\"{}\"; pass --weights from a run with --standardize, or give them with --normalize",
          name);
  }
  recordScaledOutput();
  if (!preprocessing.scaledOutput.empty())
    dataset.outputScales[preprocessing.scaledOutput] = preprocessing.scales[targetName];
  if (!inputs.empty()) dataset.rowNames = sources[inputs[0]].rowNames;
  return dataset;
}

bool DataLoader::needsStatistics(const Feed& feed) const {
  return options.table.standardize && feed.isFloatInput() && feed.rowSize > 0 &&
         !preprocessing.channels.contains(feed.tensor->name) &&
         !preprocessing.standardization.contains(feed.tensor->name);
}

void DataLoader::fitStandardization(Dataset& training) {
  for (Feed& feed : training.feeds) {
    if (!needsStatistics(feed)) continue;
    auto& [shape, moments] = preprocessing.standardization[feed.tensor->name];
    shape = chooseStatisticsShape(model, feed, !preprocessing.columns.empty());
    moments = feed.measureMoments(shape, training.rows);
    for (auto next = moments.begin(); int64_t width : feed.source->oneHotWidths)
      next = width > 0 ? std::fill_n(next, width, Moments()) : next + 1;
    feed.addNormalization(shape, moments);

    auto isUnresolved = [](Moments feature) {
      return std::abs(feature.mean) > 1e5 * feature.deviation;
    };
    if (getDeclaredType(*feed.tensor).type != DataType::F64 &&
        std::ranges::any_of(moments, isUnresolved))
      logMessage(
          "note: a feature of \"{}\" varies too little around its mean for float32; the trainer "
          "reads it exactly, but other runtimes will round it unless you subtract an offset",
          feed.tensor->name);
  }
}

/// Gives pixels the range that they had in training, whether they come from files or arrays.
void DataLoader::scalePixelArray(DataSource& source, Purpose purpose) {
  if (!findImageShape(model) ||
      findTensor(model, Role::Input, inputs[0])->elementType != abi::ElementType::F32)
    return;
  double pixelMax = findPixelMax(source.array);
  if (preprocessing.pixelMax == 0 && purpose == Purpose::Train) preprocessing.pixelMax = pixelMax;
  if (source.array.type == DataType::U8) pixelMax = 255;
  if (preprocessing.pixelMax == 1 && pixelMax > 0) source.scale = 1 / pixelMax;
}

void DataLoader::shiftLabels(DataSources& sources) const {
  if (inputs.empty() || !sources.contains(inputs[0])) return;
  const DataSource& tokens = sources[inputs[0]];
  DataSource& target = sources.emplace(targetName, tokens).first->second;
  if (target.array.shape.size() < 2) fail("--shift-labels needs a sequence of labels in each row");
  if (areLabelsTokens(target.array, tokens.array, 1) &&
      !areLabelsTokens(target.array, tokens.array, 0)) {
    if (!options.shiftLabels) return;
    failAt(target.path, "\"target\" already holds each next token; remove --shift-labels");
  }
  target.isShifted = true;
  auto mask = sources.find(getLabelMaskName(model));
  if (mask != sources.end() &&
      mask->second.array.getElementCount() == target.array.getElementCount())
    target.labelMask = mask->second.array;
}

/// Only a regression's output has its target's unit; a scaled target of bce is a probability.
void DataLoader::recordScaledOutput() {
  if (!preprocessing.scales.contains(targetName)) return preprocessing.scaledOutput.clear();
  std::vector<const abi::Tensor*> outputs = getTensors(model, Role::Output);
  for (const abi::Objective& candidate : model.objectives) {
    const abi::Tensor* target = candidate.target;
    if (target && target->name == targetName && target->domain == abi::Domain::Any &&
        getShape(*target) == getShape(*outputs[candidate.outputIndex]))
      preprocessing.scaledOutput = outputs[candidate.outputIndex]->name;
  }
}

DataSources DataLoader::readSources(const std::string& argument, Purpose purpose) {
  std::string path = getArgumentPath(argument);
  std::string name = path == argument ? "" : argument.substr(0, argument.find('='));
  if (options.isText) return readCorpus(path, gunzipIfNeeded(readDataFile(path)), model);
  bool isDirectory = std::filesystem::is_directory(path);
  Bytes file = isDirectory ? Bytes() : gunzipIfNeeded(readDataFile(path));
  if (isDirectory || isImage(file))
    return readImages(path, model, options.threads, purpose, preprocessing);

  bool holdsNamedArrays = isZip(file) || isSafetensors(file);
  if (!holdsNamedArrays && (isNpy(file) || isIdx(file))) {
    if (name.empty() && (inputs.size() != 1 || purpose != Purpose::Predict))
      fail("the file holds one unnamed array; give its name, as in --data {}={}",
           inputs.empty() ? targetName : inputs[0], path);
    return {{name.empty() ? inputs[0] : name, {path, isNpy(file) ? readNpy(file) : readIdx(file)}}};
  }
  if (!name.empty()) fail("only .npy and IDX files take a name; pass this one as --data {}", path);
  if (!holdsNamedArrays) return readTable(path, file, model, options.table, purpose, preprocessing);

  StringList requestedNames = inputs;
  for (const abi::Tensor* target : getTensors(model, Role::Target))
    if (purpose != Purpose::Predict && !std::ranges::contains(requestedNames, target->name))
      requestedNames.emplace_back(target->name);
  if (preprocessing.shiftLabels) requestedNames.push_back(getLabelMaskName(model));
  DataSources sources;
  for (auto& [key, array] :
       isZip(file) ? readNpz(file, requestedNames) : readSafetensors(file).arrays)
    sources[key] = {path, array};
  return sources;
}

}  // namespace onnxc::runtime
