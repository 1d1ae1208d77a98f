// Weights from many steps of one run, such as samples from the posterior.
#pragma once

#include "runtime/data/Dataset.h"
#include "runtime/formats/SafetensorsFile.h"
#include "runtime/host/Instance.h"
#include "runtime/trainer/TrainerOptions.h"

namespace onnxc::runtime {

/// The steps after which a run takes a sample.
class SampleSchedule {
 public:
  SampleSchedule(const TrainingOptions& options, int64_t steps)
      : burnIn(options.burnIn.value_or(steps / 5)),
        thin(options.thin.value_or(std::max<int64_t>((steps - burnIn) / defaultSampleCount, 1))) {}

  int64_t countStepsUntilSample(int64_t step) const {
    return step < burnIn ? burnIn + thin - step : thin - (step - burnIn) % thin;
  }

 private:
  static constexpr int64_t defaultSampleCount = 100;
  int64_t burnIn, thin;
};

class WeightSamples {
 public:
  WeightSamples() = default;
  /// From the arrays whose names start with `prefix`, as `toArrays` gave them.
  WeightSamples(const abi::Model& model, const Safetensors& file, const std::string& prefix);

  /// Of each weight that training changes, under its name, with the samples as a new first axis.
  std::vector<NamedArray> toArrays(const abi::Model& model, const std::string& prefix) const;

  /// Saves `preprocessing` too, for the predict command.
  void writeToFile(const std::string& path, Instance& instance,
                   const std::string& preprocessing) const;

  int64_t size() const { return count; }
  /// Returns the new sample count.
  int64_t addSample(Instance& instance);

  /// Each output's mean over the samples, and then its standard deviation, as `NAME_std`.
  std::vector<NamedArray> predictDataset(Instance& instance, const Dataset& data) const;

 private:
  int64_t count = 0;
  std::map<std::string, std::string> values;  ///< Floats, by the weight's name.
};

}  // namespace onnxc::runtime
