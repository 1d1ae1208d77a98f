// The length is the symbolic dimension that a mask of valid tokens shares with other inputs.
#include "compiler/onnx_to_layer/LengthAxes.h"

#include "compiler/onnx_to_layer/Node.h"
#include "dialects/layer/Module.h"

namespace onnxc::lower {
namespace {

/// An input or output, with the name of each axis of its global; empty where the file has none.
struct NamedAxes {
  GlobalOp global;
  SmallVector<StringRef> names;
  bool isDeclared;  ///< Whether the file gives the tensor's shape.

  bool isInput() { return global.getRole() == Role::Input; }
};

SmallVector<NamedAxes> collectNamedAxes(ModuleOp module, Block& graph,
                                        const InputShapes& inputShapes) {
  SmallVector<NamedAxes> tensors;
  auto addTensor = [&](StringRef prefix, StringRef label, ArrayAttr dims) {
    auto global = module.lookupSymbol<GlobalOp>((prefix + label).str());
    if (!global || getShape(global).empty()) return;
    int64_t rank = std::ssize(getShape(global));
    SmallVector<StringRef> names(rank);
    bool isDeclared = std::ssize(dims) == rank;
    if (isDeclared) names = map_to_vector(dims, getDimName);
    auto* batchName = names.begin() + inputShapes.getBatchAxis(label, dims, rank);
    std::rotate(names.begin(), batchName, batchName + 1);
    tensors.push_back({global, names, isDeclared});
  };
  for (auto op : graph.getOps<onnx::InputOp>()) addTensor("input.", op.getLabel(), op.getDims());
  for (auto op : graph.getOps<onnx::OutputOp>()) addTensor("output.", op.getLabel(), op.getDims());
  return tensors;
}

/// Whether 0 marks padding, by convention. It marks a valid token in PyTorch's `key_padding_mask`
/// and in an additive float mask.
bool isValidTokenMask(GlobalOp input) {
  StringRef name = getDisplayName(input);
  return getShape(input).size() == 2 && getElementType(input.getType()) != Element::F32 &&
         (name.ends_with("attention_mask") ||
          is_contained({"input_mask", "token_mask", "valid_mask"}, name));
}

}  // namespace

void assignLengthAxes(ModuleOp module, Block& graph, const InputShapes& inputShapes) {
  if (inputShapes.batch == 0) return;
  SmallVector<NamedAxes> tensors = collectNamedAxes(module, graph, inputShapes);
  auto* mask = find_if(tensors, [](NamedAxes& x) {
    return x.isInput() && isValidTokenMask(x.global) && !x.names[1].empty() &&
           x.names[1] != x.names[0];
  });
  if (mask == tensors.end()) return;
  int64_t length = getShape(mask->global)[1];
  SmallVector<StringRef> lengthNames{mask->names[1]}, inputNames;
  for (NamedAxes& tensor : tensors) {
    if (tensor.isInput()) append_range(inputNames, tensor.names);
    // With an empty KV cache, the mask's dimension has another name than that of the tokens.
    if (getDisplayName(tensor.global) == "input_ids" &&
        getDisplayName(mask->global) == "attention_mask" &&
        getShape(tensor.global) == getShape(mask->global) && !tensor.names[1].empty())
      lengthNames.push_back(tensor.names[1]);
  }

  llvm::MapVector<GlobalOp, int64_t> axes;
  for (NamedAxes& tensor : tensors)
    for (auto [axis, name, size] : drop_begin(enumerate(tensor.names, getShape(tensor.global)))) {
      if (is_contained(lengthNames, name)) {
        bool isOtherMask = tensor.isInput() && !isValidTokenMask(tensor.global) &&
                           getDisplayName(tensor.global).contains_insensitive("mask");
        if (isOtherMask || size != length || !axes.try_emplace(tensor.global, axis).second) return;
      } else if (!tensor.isDeclared || (!name.empty() && !is_contained(inputNames, name))) {
        // An output's axis that may depend on the length cannot be cropped.
        if (size == length || name.contains(lengthNames.back())) return;
      }
    }
  if (count_if(axes, [](auto entry) { return entry.first.getRole() == Role::Input; }) < 2) return;

  for (auto [global, axis] : axes) {
    global.setLengthAxis(axis);
    if (global.getRole() != Role::Output) continue;
    GlobalOp scalar = getRuntimeScalar(module, "length");
    scalar.setInitialAttr(DenseElementsAttr::get(cast<ShapedType>(scalar.getType()), length));
  }
}

}  // namespace onnxc::lower
