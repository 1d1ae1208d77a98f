// Converts a model's names to identifiers in generated code.
#pragma once

#include <string>

#include "dialects/Support.h"

namespace onnxc {

/// Keeps only letters and digits, so that no name in a model can inject code.
inline std::string sanitizeIdentifier(StringRef text) {
  std::string result;
  for (char c : text)
    if (llvm::isAlnum(c) || (!result.empty() && result.back() != '_'))
      result += llvm::isAlnum(c) ? c : '_';
  return StringRef(result).rtrim('_').str();
}

}  // namespace onnxc
