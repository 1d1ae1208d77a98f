// Infers the batch size and the other symbolic dimensions from the file and the flags.
#include "compiler/onnx_to_layer/InputShapes.h"

#include "compiler/onnx_to_layer/Node.h"
#include "llvm/Support/Regex.h"

namespace onnxc::lower {
namespace {

std::map<std::string, int64_t> parsePairs(ArrayRef<std::string> pairs, const char* flag,
                                          const std::vector<std::string>& names,
                                          const char* description) {
  std::map<std::string, int64_t> parsed;
  for (StringRef pair : pairs) {
    auto [name, number] = pair.rsplit('=');
    require(!number.getAsInteger(10, parsed[name.str()]), "{} {}: expected NAME=NUMBER", flag,
            pair.str());
    require(is_contained(names, name), "{} {}: the model has no {} of that name, only {}", flag,
            pair.str(), description, names);
  }
  return parsed;
}

}  // namespace

StringRef getDimName(Attribute dim) {
  auto name = dyn_cast<StringAttr>(dim);
  return name ? name.getValue() : "";
}

InputShapes::InputShapes(Block& graph, const OnnxToLayerOptions& options) {
  auto inputs = to_vector(graph.getOps<onnx::InputOp>());
  std::vector<std::string> labels, symbols;
  for (onnx::InputOp input : inputs) {
    labels.push_back(input.getLabel().str());
    for (Attribute dim : input.getDims())
      if (isa<StringAttr>(dim) && !is_contained(symbols, getDimName(dim)))
        symbols.push_back(getDimName(dim).str());
  }
  for (onnx::OutputOp output : graph.getOps<onnx::OutputOp>())
    labels.push_back(output.getLabel().str());
  sizes = parsePairs(options.dims, "--dim", symbols, "symbolic dimension");
  batchAxes = parsePairs(options.batchAxes, "--batch-axis", labels, "input or output");
  for (const auto& [name, size] : sizes)
    require(size > 0, "--dim {} must be positive, not {}", name, size);
  clearKvCacheInputs(inputs);
  llvm::erase_if(inputs, [&](onnx::InputOp input) { return isZeroInput(input); });
  findBatch(inputs, options);
}

// The KV cache inputs of an exported decoder are empty, unless --dim gives them a length. The
// attention mask spans the cache and the new tokens, so it then has the length of the tokens.
void InputShapes::clearKvCacheInputs(ArrayRef<onnx::InputOp> inputs) {
  static const llvm::Regex pastPattern("^past(_key_values|_key|_value)?[._][0-9]");
  for (onnx::InputOp input : inputs) {
    ArrayAttr dims = input.getDims();
    if (!pastPattern.match(input.getLabel()) || dims.size() < 3) continue;
    std::string length = getDimName(dims[dims.size() - 2]).str();
    if (!length.empty() && sizes.try_emplace(length, 0).first->second == 0)
      zeros.insert(input.getLabel());
  }
  if (zeros.empty()) return;
  zeros.insert("use_cache_branch");
  auto getSequenceDim = [&](StringRef label) {
    for (onnx::InputOp input : inputs)
      if (input.getLabel() == label && input.getDims().size() == 2) return input.getDims()[1];
    return Attribute();
  };
  Attribute tokens = getSequenceDim("input_ids");
  Attribute mask = getSequenceDim("attention_mask");
  if (!tokens || !mask) return;
  if (auto fixed = dyn_cast<IntegerAttr>(tokens))
    sizes.try_emplace(getDimName(mask).str(), fixed.getInt());
  else if (sizes.contains(getDimName(tokens).str()))
    sizes.try_emplace(getDimName(mask).str(), sizes[getDimName(tokens).str()]);
}

void InputShapes::findBatch(ArrayRef<onnx::InputOp> inputs, const OnnxToLayerOptions& options) {
  // Each input's batch dimension is symbolic, or has a size from the file or from --dim.
  auto batchDims = map_to_vector(inputs, [&](onnx::InputOp input) {
    ArrayAttr dims = input.getDims();
    return dims.empty() ? Attribute() : dims[getBatchAxis(input.getLabel(), dims, dims.size())];
  });
  int64_t requestedSize = options.batch > 0 ? options.batch : defaultBatch;
  isFixed = true;
  for (Attribute dim : batchDims) {
    if (!dim || isa<IntegerAttr>(dim)) continue;
    isFixed = false;
    batchNames.push_back(getDimName(dim).str());
    if (options.batch == 0 && sizes.contains(batchNames.back()))
      requestedSize = sizes[batchNames.back()];
  }
  for (const std::string& name : batchNames) sizes.try_emplace(name, requestedSize);

  batch = isFixed ? 0 : requestedSize;
  for (auto [input, dim] : zip(inputs, batchDims)) {
    int64_t size = 0;
    if (dim)
      size = isa<IntegerAttr>(dim) ? cast<IntegerAttr>(dim).getInt() : sizes[getDimName(dim).str()];
    if (batch == 0) batch = size;
    if (size > 0 && size == batch) continue;
    require(!options.trains && options.batch == 0,
            "input \"{}\" has batch size {}, but other inputs have {}; every input must have a row "
            "for each example. See --batch-axis and --param",
            onnx::InputOp(input).getLabel().str(), size, batch);
    batch = 0;
    return;
  }
}

IntVector InputShapes::getShape(onnx::InputOp input) const {
  return map_to_vector(input.getDims(), [&](Attribute dim) {
    if (auto size = dyn_cast<IntegerAttr>(dim)) return size.getInt();
    std::string name = getDimName(dim).str();
    require(sizes.contains(name), "the dimension \"{0}\" is unbound; pass --dim {0}=N", name);
    return sizes.at(name);
  });
}

int64_t InputShapes::getBatchAxis(StringRef label, ArrayAttr dims, int64_t rank) const {
  if (auto entry = batchAxes.find(label.str()); entry != batchAxes.end()) {
    require(entry->second >= -rank && entry->second < rank, "--batch-axis: \"{}\" has no axis {}",
            label.str(), entry->second);
    return wrapAxis(entry->second, rank);
  }
  if (std::ssize(dims) != rank) return 0;
  const auto* batchDim = find_if(dims, [&](Attribute dim) {
    return getDimName(dim).starts_with_insensitive("batch") ||
           is_contained(batchNames, getDimName(dim));
  });
  return batchDim == dims.end() ? 0 : batchDim - dims.begin();
}

}  // namespace onnxc::lower
