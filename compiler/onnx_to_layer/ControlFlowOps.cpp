// Lowers branches and loops, which are resolved or unrolled at compile time, and sequences and
// optionals, which exist only at compile time.
#include "compiler/onnx_to_layer/Node.h"

namespace onnxc::lower {
namespace {

constexpr int64_t maxIterations = 10'000;

std::optional<bool> evaluateCondition(Tensor condition) {
  std::optional<Array> constant = evaluateStatic(reshape(condition, {}));
  return constant ? std::optional(constant->toIntegers()[0] != 0) : std::nullopt;
}

Tensor getTensor(const OnnxValue& onnxValue) {
  require(static_cast<bool>(onnxValue.tensor),
          "expected a tensor, not a sequence or an empty optional");
  return onnxValue.tensor;
}

OnnxValue selectValue(Tensor condition, const OnnxValue& thenValue, const OnnxValue& elseValue) {
  require(getTensor(thenValue).shape() == getTensor(elseValue).shape(),
          "the branches give the shapes {} and {}, and the condition depends on the data; the "
          "shapes must be equal",
          thenValue.tensor.shape(), elseValue.tensor.shape());
  return {select(reshape(condition, {}), thenValue.tensor, elseValue.tensor), thenValue.type};
}

OnnxValue concatValues(ArrayRef<OnnxValue> items, int64_t axis, bool isNewAxis) {
  require(!items.empty(), "cannot concatenate an empty sequence, whose element shape is unknown");
  auto tensors = map_to_vector(items, getTensor);
  axis = wrapAxis(axis, tensors[0].rank() + static_cast<int64_t>(isNewAxis));
  return {isNewAxis ? stack(tensors, axis) : concat(tensors, axis), items[0].type};
}

Outputs lowerIf(Node& node) {
  if (std::optional<bool> constant = evaluateCondition(node.getInput(0)))
    return node.lowerSubgraph(*constant ? "then_branch" : "else_branch", {});
  Outputs outputs;
  Tensor condition = node.getScalar(0);
  Outputs thenValue = node.lowerSubgraph("then_branch", {}, condition);
  for (auto [first, second] :
       zip(thenValue, node.lowerSubgraph("else_branch", {}, logicalNot(condition))))
    outputs.push_back(selectValue(condition, first, second));
  return outputs;
}

/// Appends values[i] to lists[i].
void appendToLists(std::vector<Outputs>& lists, ArrayRef<OnnxValue> values) {
  lists.resize(values.size());
  for (auto [list, value] : zip(lists, values)) list.push_back(value);
}

Outputs lowerLoop(Node& node) {
  Builder& builder = node.builder;
  Tensor trueValue = builder.full(1, {}, Element::Bool);
  Tensor condition = node.hasInput(1) ? node.getScalar(1) : trueValue;
  int64_t tripCount = node.hasInput(0) ? node.getConstantInt(0) : INT64_MAX;
  ArrayRef<OnnxValue> initial = node.inputs.drop_front(std::min<size_t>(2, node.inputs.size()));
  Outputs carried(initial.begin(), initial.end());
  std::vector<Outputs> scans(node.getOutputCount() -
                             std::min(node.getOutputCount(), carried.size()));
  for (int64_t iteration = 0; iteration < tripCount && evaluateCondition(condition) != false;
       ++iteration) {
    bool isStatic = evaluateCondition(condition).has_value();
    require(isStatic || (tripCount <= maxIterations && scans.empty()),
            "the loop condition depends on the data, so the loop needs a constant trip count of at "
            "most {} and no scan outputs",
            maxIterations);
    require(iteration < maxIterations,
            "the loop runs more than {} iterations, the limit for unrolling", maxIterations);
    Outputs arguments = {OnnxValue(builder.integer(iteration), DataType::Int64),
                         OnnxValue(trueValue, DataType::Bool)};
    append_range(arguments, carried);
    Outputs results = node.lowerSubgraph("body", arguments, isStatic ? Tensor() : condition);
    require(results.size() > carried.size(),
            "the loop body has {} outputs; expected the condition and {} loop-carried values",
            results.size(), carried.size());
    for (auto [old, next] : zip(carried, drop_begin(results)))
      old = isStatic ? next : selectValue(condition, next, old);
    appendToLists(scans, ArrayRef<OnnxValue>(results).drop_front(1 + carried.size()));
    if (node.hasInput(1))
      condition = (isStatic ? trueValue : condition) & reshape(getTensor(results[0]), {});
  }
  for (const Outputs& scan : scans) carried.push_back(concatValues(scan, 0, true));
  return carried;
}

Outputs unrollScan(Node& node, ArrayRef<OnnxValue> inputs, StringRef directionsName) {
  auto count = static_cast<size_t>(node.getInt("num_scan_inputs"));
  require(count > 0 && count <= inputs.size(), "num_scan_inputs is {}; expected 1 to {}", count,
          inputs.size());
  auto getListItem = [&](StringRef name, size_t index) {
    return node.hasAttr(name) ? selectDims(node.getInts(name), static_cast<int64_t>(index))[0] : 0;
  };
  Outputs state(inputs.begin(), inputs.end() - count);
  Outputs sequences;
  for (auto [index, input] : enumerate(inputs.take_back(count))) {
    Tensor x = getTensor(input);
    x = moveAxis(x, wrapAxis(getListItem("scan_input_axes", index), x.rank()), 0);
    sequences.emplace_back(getListItem(directionsName, index) != 0 ? reverse(x, 0) : x, input.type);
  }

  int64_t tripCount = sequences[0].tensor.dim(0);
  require(tripCount <= maxIterations, "the scan has {} iterations; the limit for unrolling is {}",
          tripCount, maxIterations);
  std::vector<Outputs> scans;
  for (int64_t iteration : makeRange(0, tripCount)) {
    Outputs arguments = state;
    for (const OnnxValue& x : sequences)
      arguments.emplace_back(take(x.tensor, 0, iteration), x.type);
    Outputs results = node.lowerSubgraph("body", arguments);
    require(results.size() >= state.size(),
            "the scan body has {} outputs; expected at least the {} state variables",
            results.size(), state.size());
    std::copy_n(results.begin(), state.size(), state.begin());
    appendToLists(scans, ArrayRef<OnnxValue>(results).drop_front(state.size()));
  }
  for (auto [index, scan] : enumerate(scans)) {
    if (getListItem("scan_output_directions", index) != 0) std::ranges::reverse(scan);
    state.push_back(concatValues(scan, getListItem("scan_output_axes", index), true));
  }
  return state;
}

Outputs lowerScan(Node& node) {
  if (node.getVersion() >= 9) return unrollScan(node, node.inputs, "scan_input_directions");
  // In opset 8 every input has a batch axis in front.
  require(!node.hasInput(0),
          "the input sequence_lens is not supported; omit it, or use opset 9 or later");
  std::vector<Outputs> lists;
  for (int64_t row : makeRange(0, node.getInput(1).dim(0))) {
    Outputs inputs;
    for (const OnnxValue& x : node.inputs.drop_front())
      inputs.emplace_back(take(getTensor(x), 0, row), x.type);
    appendToLists(lists, unrollScan(node, inputs, "directions"));
  }
  Outputs outputs;
  for (const Outputs& list : lists) outputs.push_back(concatValues(list, 0, true));
  return outputs;
}

//===- Sequences and optionals ----------------------------------------------------------------===//

std::vector<OnnxValue> getSequence(Node& node) {
  const std::optional<std::vector<OnnxValue>>& items = node.getValue(0).items;
  if (!items) fail("input 0 is a tensor, not a sequence");
  return *items;
}

/// Input `index` as a position in [0, size); the last position if that input is omitted.
int64_t getSequenceIndex(Node& node, size_t index, int64_t size) {
  int64_t length = std::ssize(getSequence(node));
  int64_t position = node.hasInput(index) ? node.getConstantInt(index) : size - 1;
  require(position >= -length && position < size,
          "position {} is out of range for a sequence of length {}", position, length);
  return position < 0 ? position + length : position;
}

Outputs lowerSequenceEmpty(Node& node) { return OnnxValue(std::vector<OnnxValue>()); }
Outputs lowerSequenceConstruct(Node& node) { return OnnxValue(node.inputs.vec()); }

Outputs lowerSequenceLength(Node& node) {
  return OnnxValue(node.builder.integer(std::ssize(getSequence(node))), DataType::Int64);
}

Outputs lowerSequenceAt(Node& node) {
  return getSequence(node)[getSequenceIndex(node, 1, std::ssize(getSequence(node)))];
}

Outputs lowerSequenceInsert(Node& node) {
  std::vector<OnnxValue> items = getSequence(node);
  items.insert(items.begin() + getSequenceIndex(node, 2, std::ssize(items) + 1), node.getValue(1));
  return OnnxValue(std::move(items));
}

Outputs lowerSequenceErase(Node& node) {
  std::vector<OnnxValue> items = getSequence(node);
  items.erase(items.begin() + getSequenceIndex(node, 1, std::ssize(items)));
  return OnnxValue(std::move(items));
}

Outputs lowerSequenceMap(Node& node) {
  std::vector<Outputs> lists(node.getOutputCount());
  for (size_t position = 0, size = getSequence(node).size(); position < size; ++position) {
    Outputs arguments;
    for (const OnnxValue& input : node.inputs) {
      if (input.items)
        require(input.items->size() == size,
                "the input sequences have lengths {} and {}; they must be equal", size,
                input.items->size());
      arguments.push_back(input.items ? (*input.items)[position] : input);
    }
    appendToLists(lists, node.lowerSubgraph("body", arguments));
  }
  Outputs outputs;
  for (Outputs& list : lists) outputs.emplace_back(std::move(list));
  return outputs;
}

Outputs lowerConcatFromSequence(Node& node) {
  return concatValues(getSequence(node), node.getInt("axis"), node.getFlag("new_axis"));
}

Outputs lowerSplitToSequence(Node& node) {
  Tensor x = node.getInput(0);
  int64_t axis = node.getAxis(x);
  IntVector sizes = node.hasInput(1) ? node.getConstantInts(1) : IntVector{1};
  if (!node.hasInput(1) || node.getInput(1).rank() == 0) {
    int64_t partSize = sizes.pop_back_val();
    require(partSize > 0, "the split size is {}; it must be positive", partSize);
    for (int64_t remaining = x.dim(axis); remaining > 0; remaining -= partSize)
      sizes.push_back(std::min(partSize, remaining));
  }
  Outputs slices = splitAlong(x, axis, sizes);
  for (OnnxValue& piece : slices) {
    if (!node.hasInput(1) && !node.getFlag("keepdims")) piece.tensor = take(piece.tensor, axis, 0);
    piece.type = node.getType(0);
  }
  return OnnxValue(std::move(slices));
}

Outputs lowerOptional(Node& node) { return node.hasInput(0) ? node.getValue(0) : OnnxValue(); }
Outputs lowerOptionalGetElement(Node& node) { return node.getValue(0); }
Outputs lowerOptionalHasElement(Node& node) {
  return node.builder.full(node.hasInput(0), {}, Element::Bool);
}

}  // namespace

OperatorGroup getControlFlowOps() {
  return {"Control flow and sequences",
          {{"ConcatFromSequence", lowerConcatFromSequence},
           {"If", lowerIf,
            "If the condition depends on the data, both branches are computed, and must give the "
            "same shapes"},
           {"Loop", lowerLoop,
            "Unrolled, up to 10,000 iterations; a data-dependent condition needs a trip count"},
           {"Optional", lowerOptional},
           {"OptionalGetElement", lowerOptionalGetElement},
           {"OptionalHasElement", lowerOptionalHasElement},
           {"Scan", lowerScan, "Unrolled, up to 10,000 iterations"},
           {"SequenceAt", lowerSequenceAt},
           {"SequenceConstruct", lowerSequenceConstruct},
           {"SequenceEmpty", lowerSequenceEmpty},
           {"SequenceErase", lowerSequenceErase},
           {"SequenceInsert", lowerSequenceInsert},
           {"SequenceLength", lowerSequenceLength},
           {"SequenceMap", lowerSequenceMap},
           {"SplitToSequence", lowerSplitToSequence}}};
}

}  // namespace onnxc::lower
