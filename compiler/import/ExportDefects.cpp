// Detects where an exporter's constant folding removed something that would have trained.
#include "compiler/import/RoleAssignment.h"

namespace onnxc::import {
namespace {

constexpr const char* unoptimizedExportHint =
    "; export with torch.onnx.export(..., optimize=False)";

bool containsAny(const Names& names, std::initializer_list<const char*> candidates) {
  return any_of(candidates, [&](const char* name) { return names.contains(name); });
}

/// Whether a quarter or more of the pairs of adjacent elements are repeats. Single elements would
/// repeat by chance in weights that were once 16 bits wide.
bool hasRepeatedElements(const proto::TensorProto& tensor) {
  Shape shape = getShape(tensor);
  std::vector<double> values = decodeTensor(tensor).toFloats();
  if (isUniform(tensor)) return !shape.empty() && countElements(ShapeRef(shape).drop_back()) > 1;
  std::set<std::pair<uint64_t, uint64_t>> pairs;
  for (auto [first, second] : zip(values, drop_begin(values)))
    pairs.emplace(std::bit_cast<uint64_t>(first), std::bit_cast<uint64_t>(second));
  return 4 * pairs.size() <= 3 * (values.size() - 1);
}

/// Empty if the folded tensor only rearranges its parameters, and so trains as they would.
std::string describeFolding(const proto::TensorProto& tensor, const Names& operations) {
  bool gathers = containsAny(operations, {"embedding", "index", "index_select", "gather"});
  // With a gather, these may have computed the indices.
  for (const char* name : {"add", "sub", "rsub", "mul", "div", "neg", "abs", "log", "clamp",
                           "clamp_min", "clamp_max", "where", "masked_fill", "sum", "cumsum"})
    if (gathers ? stripCounter(tensor.name()) == name : operations.contains(name))
      return fmt::format("the exporter folded `{}` into the tensor", name);
  for (const char* name :
       {"exp",         "expm1", "log1p", "sqrt",   "rsqrt",      "reciprocal", "pow",
        "square",      "sin",   "cos",   "tanh",   "sigmoid",    "softplus",   "softmax",
        "log_softmax", "relu",  "gelu",  "silu",   "elu",        "matmul",     "mm",
        "bmm",         "mv",    "dot",   "linear", "einsum",     "mean",       "linalg_vector_norm",
        "layer_norm",  "tril",  "triu",  "pad",    "diag_embed", "round",      "sign"})
    if (operations.contains(name))
      return fmt::format("the exporter folded `{}` into the tensor", name);
  bool expands = containsAny(operations, {"expand", "repeat", "tile", "repeat_interleave"});
  if ((expands || (gathers && !isUniform(tensor))) && hasRepeatedElements(tensor))
    return "the exporter stored each repeated element as an independent value";
  return "";
}

/// The initializers that hold each tensor of the original model.
using Holders = std::map<std::string, std::vector<std::string>>;

void checkFoldedTensors(const Graph& graph, const Signature& signature, Roles& roles,
                        Holders& holders) {
  for (const std::string& name : graph.listInitializers()) {
    RoleAssignment& assignment = roles[name];
    const std::string& storedName = assignment.mergedWith.empty() ? name : assignment.mergedWith;
    if (assignment.role != Role::Parameter || !signature.foldedFrom.contains(storedName)) continue;
    Names operations = findFoldedOperations(graph, signature, storedName);
    if (operations.contains("detach")) {
      assignment.assign(Role::Frozen, "read through detach()");
      continue;
    }
    std::string defect = describeFolding(*graph.findInitializer(name), operations);
    auto isDuplicated = [&](const std::string& source) {
      return signature.kinds.at(source) == "PARAMETER" && holders[source].size() > 1;
    };
    // Slices of one parameter are assumed not to overlap.
    if (defect.empty() &&
        !containsAny(operations, {"slice", "select", "split", "getitem", "chunk", "unbind"}) &&
        any_of(assignment.sources, isDuplicated))
      defect = "the exporter stored several copies of one parameter";
    if (!defect.empty()) assignment.exportDefect = defect + unoptimizedExportHint;
  }
}

void checkRunningStatistics(const proto::NodeProto& node, const Signature& signature,
                            Roles& roles) {
  std::vector<std::string> named = signature.findTensors(FxCall(node));
  auto statistic = find_if(named, [](auto& name) { return name.ends_with("running_mean"); });
  if (statistic == named.end()) return;
  if (node.op_type() == "InstanceNormalization") {
    roles[*statistic].exportDefect =
        "ONNX's InstanceNormalization has no running statistics; use track_running_stats=False";
  } else if (node.input_size() >= 2 && hasOpType(&node, {"Conv", "ConvTranspose", "Gemm"})) {
    roles[node.input(1)].exportDefect = fmt::format("the exporter folded BatchNorm into {}{}",
                                                    node.op_type(), unoptimizedExportHint);
  }
}

/// The optimizer deletes `x * 1` and `x + 0`, and leaves their consumers naming the deleted call.
/// An unused `weight` or `bias` is no proof: a tied one is listed under each of its names.
void checkDeletedScalars(const Graph& graph, const Signature& signature, Roles& roles,
                         const Holders& holders) {
  Names computedValues, readValues = signature.outputs;
  graph.forEachNode([&](proto::NodeProto& node) {
    FxCall call(node);
    computedValues.insert(call.name);
    readValues.insert_range(call.values);
  });
  // False for Keras, whose signature lists parameters that no node reads.
  bool readsParameters = any_of(readValues, [](auto& name) { return name.starts_with("p_"); });
  bool hasDeletedCall = any_of(readValues, [&](const std::string& value) {
    return is_contained({"mul", "div", "add", "sub"}, stripCounter(value)) &&
           !computedValues.contains(value) && !graph.findInitializer(value) &&
           !graph.getProducer(value);
  });
  for (const auto& [name, kind] : signature.kinds)
    if (hasDeletedCall && kind == "PARAMETER" && !holders.contains(name) &&
        !is_contained({"weight", "bias"}, getLeafName(name)) && readsParameters)
      roles[name].exportDefect = fmt::format(
          "the exporter deleted the parameter as a multiplication by 1 or an addition of 0{}",
          unoptimizedExportHint);
}

}  // namespace

Names findFoldedOperations(const Graph& graph, const Signature& signature,
                           const std::string& name) {
  auto found = signature.foldedFrom.find(name);
  if (found == signature.foldedFrom.end()) return {};
  Names operations = {stripCounter(name).str()};
  // A value that the graph still computes contributed only its shape.
  for (const std::string& value : found->second)
    if (!graph.getProducer(value) && !graph.isInput(value) && !signature.kinds.contains(value))
      operations.insert(stripCounter(value).str());
  operations.erase("val");
  return operations;
}

void findFoldingDefects(Graph& graph, const Signature& signature, Roles& roles) {
  Holders holders;
  for (const std::string& name : graph.listInitializers())
    for (const std::string& source : roles[name].sources) holders[source].push_back(name);
  checkFoldedTensors(graph, signature, roles, holders);
  graph.forEachNode(
      [&](proto::NodeProto& node) { checkRunningStatistics(node, signature, roles); });
  checkDeletedScalars(graph, signature, roles, holders);
  for (const std::string& buffer : signature.mutatedBuffers)
    for (const std::string& name : holders[buffer])
      if (roles[name].role == Role::Constant && !graph.getUses(name).empty())
        roles[name].exportDefect =
            "the model updates this buffer in each step, and the file lacks the update; export "
            "with onnxc.export_torch";
}

void findFoldedBatchNorms(Graph& graph, Roles& roles) {
  // TorchScript also renames a weight that it merely transposes, but never the bias with it.
  auto isRenamed = [&](const std::string& name) {
    return name.starts_with("onnx::Conv_") && graph.findInitializer(name);
  };
  graph.forEachNode([&](proto::NodeProto& node) {
    if (node.op_type() == "Conv" && node.input_size() == 3 && isRenamed(node.input(1)) &&
        isRenamed(node.input(2)))
      roles[node.input(1)].exportDefect =
          "the exporter folded BatchNorm into Conv; export with torch.onnx.export(..., "
          "optimize=False), or with dynamo=False and do_constant_folding=False";
  });
}

}  // namespace onnxc::import
