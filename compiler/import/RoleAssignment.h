// Decides which initializers train, and reverts the exporters' changes to them.
//
// The sources of evidence, by priority: what `export_torch` recorded (TrainingGraph.cpp), the
// exporter's metadata (TorchSignature.cpp, ExportDefects.cpp, KerasRestoration.cpp), the operators'
// schemas, and the graph's structure (RoleInference.cpp). The user's flags override them all
// (TrainableSelection.cpp).
#pragma once

#include "compiler/import/TorchMetadata.h"

namespace onnxc::import {

/// See `abi::StateEntry`. `layout` holds the size and stride of each dimension in turn.
struct StateEntry {
  std::string name;
  Shape shape, offsets, layout;
};

struct RoleAssignment {
  Role role = Role::Constant;
  std::string reason;
  /// The tensors of the original model that this one holds.
  std::vector<std::string> sources;
  /// The initializer that this one is a copy of, if the exporter had merged the two.
  std::string mergedWith;
  /// Further names that patterns match.
  std::vector<std::string> aliases;
  std::vector<StateEntry> stateEntries;
  /// Why the tensor cannot train as it does in the original model, and how to avoid that.
  std::string exportDefect;
  /// A `Statistic` that follows a low-rank adapter.
  bool isAdapted = false;
  bool isFrozenByFlag = false;
  /// A `Constant` that is not folded, so that a file of weights can replace it.
  bool isLoadable = false;

  void assign(Role newRole, std::string newReason) {
    role = newRole;
    reason = std::move(newReason);
  }
};

/// By the name of an initializer, or of a tensor that the exporter deleted.
using Roles = std::map<std::string, RoleAssignment>;

/// Gives each initializer a role, adding and removing some so that each is one tensor of the
/// original model. The graph computes the same as before, unless the options ask for new layers.
Roles assignRoles(proto::ModelProto& model, const Annotations& annotations,
                  const ImportOptions& options, MLIRContext& context);

//===- Evidence -------------------------------------------------------------------------------===//

/// Applies the signature of PyTorch's default exporter, and unties what its optimizer merged.
void applySignature(Graph& graph, const Signature& signature, Roles& roles);

/// Records an `exportDefect` wherever that optimizer's folding provably changes training.
void findFoldingDefects(Graph& graph, const Signature& signature, Roles& roles);
/// The same for TorchScript's folding of BatchNorm.
void findFoldedBatchNorms(Graph& graph, Roles& roles);
/// The names of the PyTorch operations that went into a folded initializer.
Names findFoldedOperations(const Graph& graph, const Signature& signature, const std::string& name);

/// Restores the Keras layers that tf2onnx removed, and marks TensorFlow's literals as constants.
void restoreKerasLayers(Graph& graph, Roles& roles, MLIRContext& context);

/// Assigns a role to each float initializer that has none, from the schemas and the structure.
/// A file without weights among its initializers first gets its Constant nodes as initializers.
void inferRoles(const proto::ModelProto& model, Graph& graph, Roles& roles);

/// Whether a value is the weight or the bias of a layer, perhaps after a view.
bool isLayerOperand(const Graph& graph, const std::string& name);

//===- Ties -----------------------------------------------------------------------------------===//

/// Gives its own initializer to each tensor that a writer merged with an equal one.
void untieMergedTensors(Graph& graph);
/// Gives each BatchNormalization layer its own mean and variance.
void untieStatistics(Graph& graph, Roles& roles);
/// Replaces a folded transpose or reshape of a parameter by a node that reads the parameter.
void retieCopies(Graph& graph, Roles& roles);

//===- Names and flags ------------------------------------------------------------------------===//

/// Fills in `aliases` and `stateEntries`.
void findTorchNames(Graph& graph, const Signature& signature, Roles& roles);

/// Applies the flags that select what trains.
void applySelection(Graph& graph, Roles& roles, const Annotations& annotations,
                    const ImportOptions& options);

//===- Weight initialization ------------------------------------------------------------------===//

/// Converts the inputs that `isSelected` accepts to initializers, with random values.
void promoteInputs(Graph& graph, Roles& roles, function_ref<bool(const std::string&)> isSelected);

/// The values of a RandomUniform or RandomNormal node, sampled once.
std::optional<proto::TensorProto> sampleTensor(proto::NodeProto& node);

/// Reinitializes each trainable tensor from the seed.
void reinitializeWeights(Graph& graph, Roles& roles, uint32_t seed);

/// Gives the last layer new weights for another number of outputs.
void replaceHead(Graph& graph, Roles& roles, const Annotations& annotations, int64_t outputs);

}  // namespace onnxc::import
