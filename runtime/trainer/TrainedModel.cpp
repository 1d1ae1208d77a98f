// The ONNX files that a trainer writes: the compiled graph, after any nodes for --standardize.
#include "runtime/trainer/TrainedModel.h"

#include "runtime/host/ExternalData.h"
#include "runtime/host/FileSystem.h"
#include "runtime/portable/Checkpoint.h"
#include "runtime/trainer/OnnxGraph.h"

namespace onnxc::runtime {
namespace {

bool hasStandardization(std::string_view preprocessing) {
  return !Preprocessing::parse(preprocessing).standardization.empty();
}

bool isRandomOperator(std::string_view type) {
  return type.starts_with("RandomUniform") || type == "Bernoulli";
}

/// Omits Cast, and with `ignoresMasks`, every operator that an exported dropout may consist of.
StringList listComparableOperators(const Bytes& file, bool ignoresMasks) {
  constexpr std::string_view maskOperators =
      " Add CastLike Concat Constant ConstantOfShape Div Dropout Equal Expand Floor Gather Greater "
      "GreaterOrEqual Identity Less LessOrEqual Mul Not Reshape Shape Squeeze Sub Unsqueeze Where ";
  StringList operators = listOperators(file);
  std::erase_if(operators, [&](const std::string& type) {
    return type == "Cast" ||
           (ignoresMasks && (isRandomOperator(type) || maskOperators.contains(' ' + type + ' ')));
  });
  return operators;
}

/// Loads the compiled graph as --keep-16-bit or an earlier release writes it: with 16-bit weights,
/// with random masks for Dropout nodes, or without the marks of layers that stay in inference mode.
/// Returns false, changing nothing, for another file.
bool loadEquivalentModel(Instance& instance, const Bytes& file) {
  Bytes compiled = getEmbeddedBytes(instance.model);
  bool hasMasks = std::ranges::count_if(listOperators(file), isRandomOperator) >
                  std::ranges::count_if(listOperators(compiled), isRandomOperator);
  if (listComparableOperators(file, hasMasks) != listComparableOperators(compiled, hasMasks))
    return false;
  std::map<std::string, Array> initializers = readInitializers(file);
  std::vector<std::pair<const abi::Tensor*, Array>> weights;
  auto hasInferenceModeKey = [](const Bytes& model) {
    return model.view().contains(abi::inferenceModeKey);
  };
  bool hasKnownDifference =
      hasMasks || (hasInferenceModeKey(compiled) && !hasInferenceModeKey(file));
  for (const abi::Tensor& tensor : instance.model.tensors) {
    if (tensor.fileOffsets.count == 0) continue;
    auto found = initializers.find(tensor.name);
    if (found == initializers.end() || found->second.shape != getShape(tensor)) return false;
    hasKnownDifference |= found->second.type != getDeclaredType(tensor).type;
    weights.emplace_back(&tensor, found->second);
  }
  if (!hasKnownDifference) return false;
  for (const auto& [tensor, value] : weights) instance.setTensor(*tensor, value);
  return true;
}

}  // namespace

std::string readPreprocessingJson(const Bytes& file) {
  return writeToString([&](Writer out) { readPreprocessing(file, out); });
}

std::string saveTrainedModel(Instance& instance, const std::string& preprocessing) {
  constexpr size_t metadataOverhead = 64;
  std::string file = writeToString(
      [&](Writer out) {
        requireOk(saveOnnx(instance, preprocessing, /*savesResults=*/false, out));
      },
      instance.model.file.count + preprocessing.size() + metadataOverhead);
  if (!hasStandardization(preprocessing)) return file;
  return addStandardizationNodes(Bytes(std::move(file)), instance.model,
                                 Preprocessing::parse(preprocessing));
}

void writeTrainedModel(const std::string& path, Instance& instance,
                       const std::string& preprocessing) {
  if (hasExternalData(instance.model) || hasStandardization(preprocessing))
    return writeOnnxFile(path, saveTrainedModel(instance, preprocessing));
  writeFile(path, [&](Writer out) {
    requireOk(saveOnnx(instance, preprocessing, /*savesResults=*/false, out));
  });
}

std::string loadTrainedModel(Instance& instance, const Bytes& file) {
  std::string preprocessing(readPreprocessingJson(file));
  Bytes model = hasStandardization(preprocessing) ? Bytes(removeStandardizationNodes(file)) : file;
  if (onnxc_status status = loadOnnx(instance, model); status != ONNXC_OK)
    if (!loadEquivalentModel(instance, model)) requireOk(status);
  return preprocessing;
}

}  // namespace onnxc::runtime
