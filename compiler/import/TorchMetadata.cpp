// Parses the text of PyTorch's export metadata. Malformed text reads as no record.
#include "compiler/import/TorchMetadata.h"

#include "llvm/Support/Regex.h"

namespace onnxc::import {
namespace {

bool isIdentifierCharacter(char character) { return llvm::isAlnum(character) || character == '_'; }

/// The items of a Python tuple, from the text that follows its opening parenthesis.
std::vector<std::string> splitTuple(StringRef text) {
  std::vector<std::string> items(1);
  int depth = 0;
  for (char character : text) {
    depth += StringRef("([{").contains(character) - StringRef(")]}").contains(character);
    if (depth < 0) break;
    if (depth == 0 && character == ',')
      items.emplace_back();
    else if (character != ' ')
      items.back() += character;
  }
  if (items.back().empty()) items.pop_back();
  return items;
}

/// The strings of a Python list such as `['a', 'b']`.
std::vector<std::string> parseStrings(StringRef text) {
  std::vector<std::string> strings;
  for (auto [index, piece] : enumerate(to_vector(llvm::split(text, '\''))))
    if (index % 2 == 1) strings.push_back(piece.str());
  return strings;
}

}  // namespace

FxCall::FxCall(const proto::NodeProto& node) {
  std::string text = getMetadata(node.metadata_props(), "pkg.torch.onnx.fx_node");
  auto [head, tail] = StringRef(text).split("](args = (");
  if (!head.consume_front("%")) return;
  name = head.take_while(isIdentifierCharacter);
  operation = getLeafName(head.split("[target=").second.rsplit('.').first);
  arguments = splitTuple(tail);
  for (StringRef piece : drop_begin(llvm::split(tail, '%')))
    values.push_back(piece.take_while(isIdentifierCharacter).str());
}

Signature::Signature(const proto::GraphProto& graph) {
  std::string text =
      getMetadata(graph.metadata_props(), "pkg.torch.export.ExportedProgram.graph_signature");
  for (StringRef line : llvm::split(text, '\n')) {
    auto [value, rest] = line.trim().split(": ");
    auto [kind, quoted] = rest.split(" target='");
    std::string target = quoted.split('\'').first.str();
    if (kind == "USER_OUTPUT") {
      outputs.insert(value.str());
    } else if (kind == "BUFFER_MUTATION") {
      mutatedBuffers.insert(target);
    } else if (is_contained({"PARAMETER", "BUFFER", "CONSTANT_TENSOR"}, kind)) {
      targets[value.str()] = target;
      kinds[target] = kind;
    }
  }
  for (const proto::ValueInfoProto& value : graph.value_info())
    if (std::string list =
            getMetadata(value.metadata_props(), "pkg.onnxscript.optimizer.folded_from");
        !list.empty())
      foldedFrom[value.name()] = parseStrings(list);
}

std::vector<std::string> Signature::findTensors(const FxCall& call) const {
  std::vector<std::string> names;
  for (const std::string& value : call.values)
    if (auto found = targets.find(value); found != targets.end()) names.push_back(found->second);
  return names;
}

std::string getModuleScope(const proto::NodeProto& node) {
  // The default exporter lists the qualified name of each enclosing module, and then the call's.
  std::vector<std::string> scopes =
      parseStrings(getMetadata(node.metadata_props(), "pkg.torch.onnx.name_scopes"));
  if (scopes.size() >= 2) return scopes[scopes.size() - 2];

  // TorchScript names a node `/encoder/layer/layer.0/query/MatMul`: an indexed child repeats the
  // name of its container.
  StringRef path = node.name();
  if (!path.consume_front("/") || !path.contains('/')) return "";
  SmallVector<StringRef> modules;
  for (StringRef module : llvm::split(path.rsplit('/').first, '/')) {
    if (!modules.empty() && module.starts_with((modules.back() + ".").str())) modules.pop_back();
    modules.push_back(module);
  }
  return llvm::join(modules, ".");
}

bool isGeneratedName(StringRef name) {
  static const llvm::Regex generated(
      "/|::|^[0-9]+$|^(const|constant|val|_v|initializer|helper.constant)(_[a-z_]*)?[._]*[0-9]+$",
      llvm::Regex::IgnoreCase);
  return generated.match(name);
}

StringRef stripCounter(StringRef name) {
  auto [stem, counter] = name.rsplit('_');
  return !counter.empty() && all_of(counter, llvm::isDigit) ? stem : name;
}

}  // namespace onnxc::import
