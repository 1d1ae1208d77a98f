// Converts an ONNX file to the `onnx` dialect, and into the file that a trainer writes back.
#pragma once

#include <filesystem>

#include "dialects/onnx/Onnx.h"

namespace onnxc {

/// Under protobuf's limit of 2 GiB, with a margin for the metadata that training adds.
inline constexpr size_t maxOnnxFileBytes = 2'000'000'000;

struct ImportOptions {
  /// Without training, the graph stays exactly as it is and nothing in it changes.
  bool trains = true;
  /// Whether to accept a graph from which the exporter folded away something that would train.
  bool trainsAsExported = false;
  /// Patterns of names.
  std::vector<std::string> freeze, train, param, loraOn;
  /// Names of values.
  std::vector<std::string> stopGradient;
  std::string trainFrom;
  std::optional<uint32_t> initSeed;
  /// For a graph that is inlined into another model's programs, and so has no globals of its own.
  bool inlinesWeights = false;
  int64_t head = 0;
  int64_t loraRank = 0;
  /// Whether the model is written back with a data file even if it would fit in one.
  bool externalData = false;
  /// Whether trained float16 and bfloat16 weights are written back in their own type.
  bool keeps16Bits = false;
  /// Whether the runtime applies saved --standardize statistics, in place of the graph's nodes.
  bool standardizesInTrainer = false;
  /// A SentencePiece model or "bytes", which replaces any in the metadata.
  std::string tokenizer;
};

/// An initializer and its role: a `Parameter`, a `Statistic`, `Frozen` by the user or a `Constant`.
struct Weight {
  std::string name;
  layer::Role role = layer::Role::Constant;
  std::string reason;
  layer::Shape shape;
  onnx::DataType type = onnx::DataType::Undefined;
  bool isAdapted = false;
};

struct ImportedModel {
  /// `layer.global`s for the weights, and the function `@graph`.
  OwningOpRef<ModuleOp> module;
  /// Self-contained and in inference mode; the globals' `file_offsets` point into it.
  std::string file;
  std::vector<Weight> weights;
  bool hasTokenizer = false;
  /// The files that the external data came from.
  std::vector<std::filesystem::path> dataFiles;
};

/// Throws `layer::Error` if the file is unusable. An error in one tensor or node is only reported,
/// and leaves an `onnx.invalid`, so that lowering can continue and report the others.
ImportedModel importModel(const std::filesystem::path& path, const ImportOptions& options,
                          MLIRContext& context);

}  // namespace onnxc
