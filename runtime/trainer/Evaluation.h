// Runs a model without training it, to get its loss, outputs, gradients or kernel times.
#pragma once

#include <optional>

#include "runtime/data/Dataset.h"

namespace onnxc::runtime {

struct Score {
  double loss;
  std::optional<double> accuracy;
};

Score evaluateDataset(Instance& instance, const Dataset& data);

/// Each output for all rows, in its storage type.
std::vector<NamedArray> predictDataset(Instance& instance, const Dataset& data);

/// `loss` and each gradient, as if all the rows were one batch.
std::vector<NamedArray> computeMeanGradients(Instance& instance, const Dataset& data);

Array convertToFloat32(std::span<const double> values, Shape shape);

/// The prediction for a row whose logits include NaN.
inline constexpr int64_t noClass = -1;

/// The most likely class in each row of a classifier's output; empty if rows have other shapes.
std::vector<int64_t> findPredictedClasses(const abi::Objective& objective, const Array& output);

inline constexpr const char* checkNodesAdvice = " (compile with --check-nodes to find the node)";

/// Names the launch that produced a failed step's first NaN or infinity, as a message's suffix.
std::string traceNonFinite(Instance& instance, const abi::Program& step);

struct KernelTime {
  const abi::Launch* launch;
  double seconds;  ///< The median over the runs.
};

/// Runs `program` repeatedly for about `seconds`. A step program changes the weights.
std::vector<KernelTime> timeKernels(Instance& instance, const abi::Program& program,
                                    double seconds);

}  // namespace onnxc::runtime
