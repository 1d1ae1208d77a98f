// The transformations from raw data to a model's input, which training saves with the weights.
#pragma once

#include <map>

#include "runtime/data/Moments.h"
#include "runtime/host/HostArray.h"

namespace onnxc::runtime {

/// The command that data is loaded for. Only training determines preprocessing.
enum class Purpose : uint8_t { Train, Evaluate, Predict };

struct Column {
  std::string name;
  Moments moments;        ///< Only in files from before `Preprocessing::standardization`.
  StringList categories;  ///< Empty for a numeric column.
};

/// The statistics of --standardize for one input.
struct Standardization {
  Shape shape;  ///< A row's shape, with 1 on each axis along which the statistics are shared.
  std::vector<Moments> moments;
};

/// An input is scaled, then normalized by `getChannelCount`, then standardized. The members' names
/// are the keys of the saved JSON.
struct Preprocessing {
  static Preprocessing parse(std::string_view text);
  /// JSON, or an empty string if every member has its default.
  std::string serialize() const;

  /// Sets `classes`, which must not outnumber the model's. Outside training they must be all of the
  /// model's classes, since a missing one would shift the later labels.
  void defineClasses(StringList names, const abi::Model& model, bool isTraining);

  std::map<std::string, double> scales;
  std::map<std::string, std::vector<Moments>> channels;  ///< From --normalize.
  /// The only step that a written model performs itself.
  std::map<std::string, Standardization> standardization;
  std::string scaledOutput;  ///< The output that regresses on a scaled target.

  int64_t resize = 0;  ///< An image's shorter side before it is cropped; 0 to cover the input.
  /// The value of a white pixel before `scales`: 1, 255 or 65535, or 0 if training saw no pixels.
  double pixelMax = 0;

  std::vector<Column> columns;
  std::string delimiter, decimalMark;  ///< Of the training table; empty if it showed no mark.
  StringList labels;                   ///< The columns that hold the target.
  StringList classes;                  ///< Empty where labels are plain numbers.
  bool classifies = false;             ///< The target resolved --loss auto to cross-entropy.
  bool shiftLabels = false;
};

}  // namespace onnxc::runtime
