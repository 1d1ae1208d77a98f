// Links a model's object files with the prebuilt runtime, through LLD.
#pragma once

#include <vector>

#include "dialects/Support.h"

namespace onnxc {

using Object = llvm::SmallString<0>;

/// A model's code, and the user's files that define its custom operators.
struct LinkInputs {
  std::vector<Object> objects;
  std::vector<std::string> files;
};

/// The path of `name` in the lib/onnxc directory of the build or installed tree.
std::string getRuntimePath(StringRef name);

/// The model's file as an object for the same machine as `code`. It may be of any size, since it
/// does not pass through LLVM's code generator.
llvm::Expected<Object> embedModelFile(std::string file, const Object& code);

/// Chains the variants of one model for several CPUs, among which the runtime selects. Only the
/// first needs to refer to the model's file.
llvm::Expected<std::vector<Object>> joinVariants(ArrayRef<std::vector<Object>> variants);

// These write their output atomically, and it needs only glibc. A library exports the C API, and
// its descriptor as `<name>_model`.
llvm::Error linkExecutable(const LinkInputs& model, StringRef output);
llvm::Error linkShared(const LinkInputs& model, StringRef name, StringRef output);
llvm::Error linkStatic(const LinkInputs& model, StringRef name, StringRef output);

}  // namespace onnxc
