// Reads what PyTorch's exporters leave in a file about the original model.
#pragma once

#include "compiler/import/ProtoUtils.h"

namespace onnxc::import {

/// The PyTorch operation that a node came from. The default exporter records it as
/// `%y : [num_users=1] = call_function[target=torch.ops.aten.linear.default](args = (%x, %p_w),
/// ...)`.
struct FxCall {
  /// All fields are empty if the node has no such record.
  explicit FxCall(const proto::NodeProto& node);

  /// Empty if the call has fewer positional arguments.
  std::string getArgument(size_t index) const {
    return index < arguments.size() ? arguments[index] : "";
  }

  std::string name;                    ///< "y"
  std::string operation;               ///< "linear"
  std::vector<std::string> arguments;  ///< {"%x", "%p_w"}
  std::vector<std::string> values;     ///< Every `%` name in order, in lists and keywords too.
};

/// The default exporter's list of the model's tensors, with lines such as
/// `p_fc_weight: PARAMETER target='fc.weight'`.
struct Signature {
  explicit Signature(const proto::GraphProto& graph);

  bool isPresent() const { return !kinds.empty(); }
  /// The names in the model of the tensors that a call reads.
  std::vector<std::string> findTensors(const FxCall& call) const;

  std::map<std::string, std::string> targets;  ///< From p_fc_weight to fc.weight.
  std::map<std::string, std::string> kinds;    ///< From fc.weight to PARAMETER.
  Names mutatedBuffers;
  Names outputs;  ///< The names of the calls that compute them.
  /// For each initializer that the optimizer computed: all the values that went into it.
  std::map<std::string, std::vector<std::string>> foldedFrom;
};

/// The module that a node belongs to, such as `encoder.layer.0.query`; empty if it is unknown.
std::string getModuleScope(const proto::NodeProto& node);

/// Whether an exporter or optimizer generated the name, as in `onnx::MatMul_56` or `const_3`.
bool isGeneratedName(StringRef name);

/// `mul` for `mul_12`.
StringRef stripCounter(StringRef name);

/// `weight` for `fc.weight`.
inline StringRef getLeafName(StringRef name) { return name.substr(name.rfind('.') + 1); }

}  // namespace onnxc::import
