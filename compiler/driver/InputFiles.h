// The files that a compilation reads: outputs must not replace them, and --depfile lists them.
#pragma once

#include "compiler/driver/Options.h"

namespace onnxc {

/// The model, then its `dataFiles` and every other input file that `options` names.
std::vector<std::string> listInputFiles(const Options& options,
                                        ArrayRef<std::filesystem::path> dataFiles);

/// Throws if -o or --depfile would replace one of `inputs`, a model, weights, data or each other.
void checkOutputPaths(const Options& options, ArrayRef<std::string> inputs);

/// A makefile rule without a recipe. Throws if make's syntax cannot express a path.
std::string formatMakeRule(const std::string& target, ArrayRef<std::string> prerequisites);

}  // namespace onnxc
