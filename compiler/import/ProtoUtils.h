// Helpers over ONNX's protobuf messages, for the files of this directory only.
#pragma once

#include <onnx/onnx_pb.h>

#include <filesystem>
#include <map>
#include <set>

#include "compiler/import/Import.h"
#include "dialects/layer/Evaluator.h"

namespace onnxc::import {

namespace proto = ::onnx;
using layer::Array;
using layer::countElements;
using layer::Element;
using layer::fail;
using layer::IntArrayRef;
using layer::IntVector;
using layer::require;
using layer::Role;
using layer::Shape;
using layer::ShapeRef;
using llvm::StringRef;
using Names = std::set<std::string>;
template <typename T>
using Repeated = google::protobuf::RepeatedPtrField<T>;

/// In the metadata of a BatchNormalization whose running variance is Keras's, not PyTorch's.
inline constexpr const char* biasedVarianceKey = "onnxc.biased_variance";

//===- Tensors --------------------------------------------------------------------------------===//

/// The files that hold a model's external data.
class DataFiles {
 public:
  explicit DataFiles(const std::filesystem::path& model) : model(absolute(model)) {}

  /// The elements of a tensor whose expected size is `bytes`.
  std::string readTensor(const proto::TensorProto& tensor, uint64_t bytes);

  std::map<std::filesystem::path, uint64_t> bytesRead;

 private:
  std::filesystem::path resolvePath(const std::string& location) const;

  std::filesystem::path model;
};

struct ExternalTensor {
  std::string name;
  int64_t offset;
  std::string bytes;
};

/// Replaces the data of each large initializer by its offset in a data file.
std::vector<ExternalTensor> externalizeTensors(proto::GraphProto& graph);

/// Moves a tensor's elements into `raw_data`, from wherever they are, and checks their number.
void loadRawData(proto::TensorProto& tensor, DataFiles& files);
Array decodeTensor(const proto::TensorProto& tensor);
/// Sets the tensor's shape and elements, keeping its floating-point type.
void encodeTensor(proto::TensorProto& tensor, const Array& values);
bool isFloat(const proto::TensorProto& tensor);
/// Whether all of a tensor's elements are the same.
bool isUniform(const proto::TensorProto& tensor);
/// Whether a tensor is a square matrix with one value above its diagonal and another below.
bool isTriangularMask(const proto::TensorProto& tensor);
inline Shape getShape(const proto::TensorProto& tensor) {
  return {tensor.dims().begin(), tensor.dims().end()};
}
inline int64_t getElementCount(const proto::TensorProto& tensor) {
  return countElements(getShape(tensor));
}

//===- Graphs ---------------------------------------------------------------------------------===//

/// Visits every node, in subgraphs too.
void forEachNode(Repeated<proto::NodeProto>& nodes, function_ref<void(proto::NodeProto&)> visit);
proto::AttributeProto* findAttribute(proto::NodeProto& node, std::string_view name);
int64_t getIntAttribute(proto::NodeProto& node, std::string_view name, int64_t fallback);
double getFloatAttribute(proto::NodeProto& node, std::string_view name, double fallback);
void setAttribute(proto::NodeProto& node, const std::string& name, int value);
void setAttribute(proto::NodeProto& node, const std::string& name, float value);
void setMetadata(Repeated<proto::StringStringEntryProto>& entries, std::string_view key,
                 std::string_view value);
std::string getMetadata(const Repeated<proto::StringStringEntryProto>& entries,
                        std::string_view key);
/// The node's name, or else its type and first output.
std::string getNodeName(const proto::NodeProto& node);
inline Location getNodeLocation(const proto::NodeProto& node, MLIRContext& context) {
  return onnx::getNodeLocation(&context, getNodeName(node), node.op_type());
}
/// The version of the default domain that the model imports, or 0.
int getOpset(const proto::ModelProto& model);

template <typename T, typename Predicate>
void eraseIf(Repeated<T>& items, Predicate predicate) {
  items.erase(std::remove_if(items.begin(), items.end(), predicate), items.end());
}

using OpTypes = std::initializer_list<std::string_view>;

/// False for a null `node`.
inline bool hasOpType(const proto::NodeProto* node, OpTypes kinds) {
  return node && is_contained(kinds, node->op_type());
}

/// An input of a node.
struct Use {
  proto::NodeProto* node;
  int index;

  const std::string& name() const { return node->input(index); }
  /// Whether the node is one of `kinds`, and this input one of `indices` if any are given.
  bool matches(OpTypes kinds, std::initializer_list<int> indices = {}) const {
    return hasOpType(node, kinds) && (indices.size() == 0 || is_contained(indices, index));
  }
};

inline bool anyMatches(ArrayRef<Use> uses, OpTypes kinds, std::initializer_list<int> indices = {}) {
  return any_of(uses, [&](Use use) { return use.matches(kinds, indices); });
}

/// A main graph, with its initializers and their readers found by name.
class Graph {
 public:
  explicit Graph(proto::GraphProto& proto) : proto(proto) { reindex(); }

  /// Must follow any change to the nodes other than through the members below.
  void reindex();
  /// Visits every node, in subgraphs too.
  void forEachNode(function_ref<void(proto::NodeProto&)> visit) const {
    import::forEachNode(*proto.mutable_node(), visit);
  }
  /// A snapshot of the main graph's nodes, which stays valid while nodes are added.
  auto listNodes() const { return to_vector(make_pointer_range(*proto.mutable_node())); }

  proto::TensorProto* findInitializer(const std::string& name) const;
  proto::NodeProto* getProducer(const std::string& name) const;
  std::vector<Use> getUses(const std::string& name) const;
  /// The tensor of an initializer or of a Constant node, or null.
  proto::TensorProto* findTensor(const std::string& name) const;
  /// The uses of a value, looking through each use that `isTransparent` accepts to its node's.
  std::vector<Use> findFinalUses(const std::string& name,
                                 function_ref<bool(Use)> isTransparent) const;
  std::vector<Use> findUsesThrough(const std::string& name, std::string_view kind) const {
    return findFinalUses(name, [&](Use use) { return use.matches({kind}); });
  }
  /// The graph's inputs, and all that is computed from their elements.
  Names findDataDependentValues() const;
  std::vector<std::string> listInitializers() const;
  bool isInput(const std::string& name) const;
  bool isOutput(const std::string& name) const;

  /// `preferredName`, with a numeric suffix if that name is in use.
  std::string makeUniqueName(const std::string& preferredName);
  proto::TensorProto& addInitializer(proto::TensorProto tensor, const std::string& name);
  void removeInitializer(const std::string& name);
  /// Erases each node whose only output is one of `names`.
  void eraseProducers(const Names& names);
  void redirectUse(Use use, const std::string& name);
  /// Inserts a node after `after`, or else at the start of the graph.
  proto::NodeProto& addNode(const std::string& kind, ArrayRef<std::string> inputs,
                            const std::string& output, const proto::NodeProto* after = nullptr);
  /// Passes a node's output through a new node, whose output takes over its name.
  proto::NodeProto& appendNode(proto::NodeProto& node, const std::string& kind,
                               ArrayRef<std::string> otherInputs);
  proto::NodeProto& addConstant(const proto::TensorProto& value);
  proto::NodeProto& addConstant(IntArrayRef integers);
  proto::NodeProto& addScalar(double value);

  proto::GraphProto& proto;

 private:
  std::map<std::string, proto::TensorProto*> initializers;
  std::map<std::string, proto::NodeProto*> producers;
  std::map<std::string, std::vector<Use>> readers;
  Names usedNames;
};

//===- The steps of `importModel`
//-------------------------------------------------------------===//

/// Reads either syntax, inlines local functions, and loads every tensor. The initializers that
/// cannot be loaded are reported, removed, and added to `invalidNames`.
proto::ModelProto readModel(const std::filesystem::path& path, DataFiles& files,
                            MLIRContext& context, Names& invalidNames);

/// Drops what describes a replaced --head, and for a trainer the nodes that --standardize
/// added.
void importPreprocessing(proto::ModelProto& model, const ImportOptions& options);

/// Whether training changes a weight whose type would round away small updates.
bool trains16BitWeights(ArrayRef<Weight> weights);
/// Makes every 16-bit float a float32, with Casts at the graph's inputs and outputs.
void widenToFloat32(proto::GraphProto& graph);

/// Serializes the model, and records the offset of each initializer's data. If it is too large
/// for one file, or `hasExternalData`, the large ones go in the field `abi::externalDataField`.
std::string writeModel(proto::ModelProto model, bool hasExternalData,
                       std::map<std::string, int64_t>& offsets);

/// Training semantics that the nodes do not express. A node is keyed by its first output.
struct Annotations {
  /// No gradient passes through these values, nor through these inputs of nodes.
  Names detachedValues;
  std::set<std::pair<std::string, int>> detachedInputs;
  /// Further integer attributes, for the lowerings alone.
  std::map<std::string, std::map<std::string, int64_t>> attributes;
  /// The value of each output in training mode; empty if the outputs are the same in both
  /// modes.
  std::vector<std::string> trainingOutputs;
  /// The value that a training step assigns to each buffer.
  std::map<std::string, std::string> updates;
};

/// Builds `@graph`. Initializers with a global in `module` become weights, and others
/// constants.
void translateGraph(const proto::ModelProto& model, const Names& invalidNames,
                    const Annotations& annotations, ModuleOp module);

}  // namespace onnxc::import
