// Binds the symbolic dimensions of a model's inputs, and finds their batch axes.
#pragma once

#include <map>

#include "compiler/Passes.h"
#include "dialects/onnx/Onnx.h"
#include "llvm/ADT/StringSet.h"

namespace onnxc::lower {

/// Empty for a dimension of fixed size.
StringRef getDimName(Attribute dim);

class InputShapes {
 public:
  /// Throws if the options do not match the graph.
  InputShapes(Block& graph, const OnnxToLayerOptions& options);

  /// In the file's axis order. Throws if a dimension is unbound.
  layer::Shape getShape(onnx::InputOp input) const;
  /// The axis that comes first in the trainer's arrays.
  int64_t getBatchAxis(StringRef label, ArrayAttr dims, int64_t rank) const;

  /// Whether an input is all zeros, or empty, so that the data need not supply it.
  bool isZeroInput(onnx::InputOp input) const { return zeros.contains(input.getLabel()); }

  /// 0 if some input has no batch axis.
  int64_t batch = 0;
  bool isFixed = false;

 private:
  void clearKvCacheInputs(ArrayRef<onnx::InputOp> inputs);
  void findBatch(ArrayRef<onnx::InputOp> inputs, const OnnxToLayerOptions& options);

  std::map<std::string, int64_t> sizes;
  std::map<std::string, int64_t> batchAxes;
  std::vector<std::string> batchNames;
  llvm::StringSet<> zeros;
};

}  // namespace onnxc::lower
