// Transcendental functions as plain arithmetic, which every target can run on vectors.
#pragma once

#include "mlir/Rewrite/FrozenRewritePatternSet.h"

#include "dialects/kernel/Kernel.h"

namespace onnxc {

class MathApproximator {
 public:
  explicit MathApproximator(MLIRContext* context);

  void expandOps(Block& block) const;

 private:
  FrozenRewritePatternSet patterns;
};

}  // namespace onnxc
