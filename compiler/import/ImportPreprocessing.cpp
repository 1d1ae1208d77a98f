// Adapts the preprocessing that a trainer saved in a model to the program being compiled from it.
#include "compiler/import/ProtoUtils.h"
#include "llvm/Support/JSON.h"
#include "runtime/abi/Abi.h"

namespace onnxc::import {

static bool isStandardizationNode(const proto::NodeProto& node) {
  return node.name().starts_with(abi::standardizationPrefix);
}

static void removeStandardizationNodes(proto::GraphProto& graph) {
  eraseIf(*graph.mutable_node(), isStandardizationNode);
  forEachNode(*graph.mutable_node(), [](proto::NodeProto& node) {
    for (std::string& input : *node.mutable_input())
      if (input.starts_with(abi::standardizationPrefix))
        input.erase(0, std::strlen(abi::standardizationPrefix));
  });
}

void importPreprocessing(proto::ModelProto& model, const ImportOptions& options) {
  for (proto::StringStringEntryProto& entry : *model.mutable_metadata_props()) {
    if (entry.key() != abi::preprocessingKey) continue;
    auto json = llvm::expectedToOptional(llvm::json::parse(entry.value()));
    llvm::json::Object* preprocessing = json ? json->getAsObject() : nullptr;
    if (!preprocessing) continue;  // The trainer reports the error.

    bool isChanged = options.head > 0;
    if (options.head > 0) {
      for (const char* key : {"classes", "classifies", "labels", "scaledOutput"})
        preprocessing->erase(key);
      if (llvm::json::Object* scales = preprocessing->getObject("scales")) scales->erase("target");
    }
    // Another tool may have folded the nodes into a layer. The graph then still standardizes.
    if (none_of(model.graph().node(), isStandardizationNode))
      isChanged |= preprocessing->erase("standardization");
    else if (options.standardizesInTrainer && preprocessing->get("standardization"))
      removeStandardizationNodes(*model.mutable_graph());
    if (isChanged) entry.set_value(llvm::formatv("{0}", *json).str());
  }
}

}  // namespace onnxc::import
