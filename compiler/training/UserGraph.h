// A second ONNX file, with a loss or an update rule, that a pass can inline into a program.
#pragma once

#include <map>

#include "dialects/layer/Tensor.h"
#include "dialects/onnx/Onnx.h"

namespace onnxc::layer {

/// The symbols of the nested modules that hold such graphs, in the `onnx` dialect.
inline constexpr StringLiteral lossGraphSymbol = "loss_graph";
inline constexpr StringLiteral updateRuleSymbol = "update_rule";

inline bool isGraphFile(StringRef value) {
  return value.ends_with(".onnx") || value.ends_with(".onnxtxt");
}

class UserGraph {
 public:
  /// Takes the graph out of the model's module. Errors name it as `file`.
  UserGraph(ModuleOp module, StringRef symbol, StringRef file);

  SmallVector<onnx::InputOp> getInputs();
  SmallVector<onnx::OutputOp> getOutputs();

  /// A module whose `@predict` is the graph, for its inputs' current dimensions. With a `batch`, it
  /// takes that many rows, some of which may be padding.
  OwningOpRef<ModuleOp> lower(int64_t batch = 0, ArrayRef<std::string> dims = {});

  const std::string file;

 private:
  Block& getBody();

  OwningOpRef<ModuleOp> source;
};

/// Copies a lowered graph to the builder's insertion point, and returns its outputs by name.
/// `bindGlobal` gives the value of each global that it reads. Its random streams start at
/// `firstStream`.
std::map<std::string, Tensor> inlineGraph(Builder& builder, ModuleOp lowered,
                                          function_ref<Tensor(GlobalOp)> bindGlobal,
                                          int64_t firstStream);

}  // namespace onnxc::layer
