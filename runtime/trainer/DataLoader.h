// Loads the files that the command line names as datasets.
#pragma once

#include "runtime/data/Dataset.h"
#include "runtime/data/PreprocessingSpec.h"
#include "runtime/trainer/TrainerOptions.h"

namespace onnxc::runtime {

/// The file in a `[NAME=]FILE` argument.
std::string getArgumentPath(const std::string& argument);

/// The first dataset that is loaded determines the objective and the preprocessing of later ones.
class DataLoader {
 public:
  /// `savedPreprocessing` is the JSON that came with the weights.
  DataLoader(const abi::Model& model, const Options& options, std::string_view savedPreprocessing);

  Dataset loadDataset(const StringList& arguments, Purpose purpose);
  /// With --standardize, measures each input that has no statistics over the `training` rows.
  void fitStandardization(Dataset& training);

  Preprocessing preprocessing;

 private:
  DataSources readSources(const std::string& argument, Purpose purpose);
  void scalePixelArray(DataSource& source, Purpose purpose);
  void shiftLabels(DataSources& sources) const;
  void recordScaledOutput();
  bool needsStatistics(const Feed& feed) const;

  const abi::Model& model;
  const Options& options;
  StringList inputs;
  const abi::Objective* objective = nullptr;
};

}  // namespace onnxc::runtime
