// The interface between an operator's lowering and its node, and the tables of lowerings.
#pragma once

#include <functional>

#include "dialects/layer/Math.h"
#include "dialects/onnx/Onnx.h"

namespace onnxc::lower {

using namespace layer;  // NOLINT(google-build-using-namespace): lowerings read as mathematics.
using layer::concatDims;
using llvm::ArrayRef;
using llvm::SmallVector;
using llvm::StringRef;
using onnx::DataType;

/// A lowered ONNX value: a tensor, a sequence, or neither, which is an empty optional.
struct OnnxValue {
  OnnxValue() = default;
  /// Without a `type`, the tensor takes that of the node's first input of the same element kind.
  // NOLINTNEXTLINE(google-explicit-constructor)
  OnnxValue(Tensor tensor, DataType type = DataType::Undefined) : tensor(tensor), type(type) {}
  explicit OnnxValue(std::vector<OnnxValue> items) : items(std::move(items)) {}

  bool isPresent() const { return tensor || items; }

  Tensor tensor;
  DataType type = DataType::Undefined;
  std::optional<std::vector<OnnxValue>> items;
  /// For quantized integers: a float tensor of the same values, with a straight-through gradient.
  Tensor surrogate;
};

struct Outputs : std::vector<OnnxValue> {
  using std::vector<OnnxValue>::vector;
  Outputs(Tensor value) : Outputs({OnnxValue(value)}) {}     // NOLINT(google-explicit-constructor)
  Outputs(OnnxValue value) : Outputs({std::move(value)}) {}  // NOLINT(google-explicit-constructor)
};

/// The program that a node is lowered into.
struct LoweringContext {
  Builder& builder;
  /// PyTorch's `model.train()`.
  bool isTraining;
  /// With `--loss none`, where every node means exactly what the specification says.
  bool isExact;
  SymbolTable& globals;
  std::function<Outputs(Block&, ArrayRef<OnnxValue>, Tensor predicate)> lowerSubgraph;
  int64_t randomStreams = 0;
  /// In a conditionally executed subgraph, a scalar that is true if the subgraph is taken.
  Tensor predicate;
};

/// Every accessor throws `Error` if the requested input or attribute is missing.
class Node {
 public:
  Node(onnx::NodeOp op, ArrayRef<OnnxValue> inputs, LoweringContext& program)
      : op(op), inputs(inputs), program(program), builder(program.builder) {}

  int64_t getVersion() { return static_cast<int64_t>(op.getVersion()); }
  size_t getOutputCount() { return op.getNumResults(); }

  bool hasInput(size_t index) const { return index < inputs.size() && inputs[index].isPresent(); }
  const OnnxValue& getValue(size_t index) const;
  Tensor getInput(size_t index) const;
  /// Null if the input is omitted.
  Tensor getOptionalInput(size_t index) const {
    return hasInput(index) ? getInput(index) : Tensor();
  }
  /// An input that has one element, as a scalar.
  Tensor getScalar(size_t index) const;
  SmallVector<Tensor> getAllInputs() const;
  /// An input as floats, with the straight-through gradient if it holds quantized integers.
  Tensor getFloatInput(size_t index) const;
  DataType getType(size_t index) const { return getValue(index).type; }

  /// An input that must be known at compile time.
  Array getConstant(size_t index) const;
  IntVector getConstantInts(size_t index) const { return getConstant(index).toIntegers(); }
  int64_t getConstantInt(size_t index) const;
  double getConstantFloat(size_t index) const;

  bool hasAttr(StringRef name) const { return onnx::NodeOp(op).getOpAttributes().contains(name); }
  int64_t getInt(StringRef name);
  int64_t getInt(StringRef name, int64_t fallback) {
    return hasAttr(name) ? getInt(name) : fallback;
  }
  bool getFlag(StringRef name) { return getInt(name, 0) != 0; }
  double getFloat(StringRef name);
  double getFloat(StringRef name, double fallback) {
    return hasAttr(name) ? getFloat(name) : fallback;
  }
  /// A string that must be one of `choices`. The first is the default.
  StringRef getChoice(StringRef name, std::initializer_list<StringRef> choices);
  std::string getString(StringRef name);
  IntVector getInts(StringRef name);
  IntVector getInts(StringRef name, IntArrayRef fallback) {
    return hasAttr(name) ? getInts(name) : IntVector(fallback);
  }
  std::vector<double> getFloats(StringRef name);
  std::vector<std::string> getStrings(StringRef name);
  OnnxValue getTensor(StringRef name);
  DataType getDataType(StringRef name, DataType fallback);

  /// A list that was an attribute in early opsets and is an input in later ones.
  IntVector getIntList(StringRef name, size_t index, IntArrayRef fallback = {}) {
    return hasInput(index) ? getConstantInts(index) : getInts(name, fallback);
  }
  /// The attribute `axis`, as an axis of `x`.
  int64_t getAxis(Tensor x, int64_t fallback = 0);

  /// Where the scalar `predicate` is false, the subgraph has no gradient, error or side effect.
  Outputs lowerSubgraph(StringRef graph, ArrayRef<OnnxValue> arguments, Tensor predicate = {});
  Tensor sampleUniform(ShapeRef shape, Tensor like = {}) {
    return builder.random(shape, program.randomStreams++, like);
  }

  /// `output`, tied to the inputs that determined its shape, since they may hold the batch size.
  Tensor tieToShapeInputs(Tensor output) const;

  onnx::NodeOp op;
  ArrayRef<OnnxValue> inputs;
  LoweringContext& program;
  Builder& builder;

 private:
  template <typename Attr>
  Attr getAttribute(StringRef name);

  mutable SmallVector<Tensor> constantInputs;
};

/// Converts an axis that may be negative to one in [0, rank).
int64_t wrapAxis(int64_t axis, int64_t rank);
/// Also checks that they are distinct.
Axes wrapAxes(AxesRef axes, int64_t rank);

/// Converts indices in [-size, size) to [0, size). Any other is a compile-time or run-time error.
Tensor wrapIndices(Tensor indices, int64_t size);
/// result[i..., j, k...] = x[i..., indices[i..., j, k...], k...], for indices in range.
Tensor takeAlong(Tensor x, Tensor indices, int64_t axis);
/// As ONNX's Cast, which wraps integers.
Tensor castTo(Tensor x, DataType type);
/// round(x / scale) + zero, clamped to the limits of an integer type. The gradient passes straight
/// through the rounding, except where the result saturates.
OnnxValue quantize(Tensor x, Tensor scale, Tensor zero, DataType type);
/// The p-norm, whose gradient at 0 is 0.
Tensor norm(Tensor x, AxesRef axes, double p);
/// NumPy's `matmul`.
Tensor broadcastMatmul(Tensor lhs, Tensor rhs);
/// `x` as a matrix whose columns are the axes from `axis` on.
Tensor flatten(Tensor x, int64_t axis);
Outputs splitAlong(Tensor x, int64_t axis, IntArrayRef sizes);
inline IntVector concatDims(IntArrayRef first, IntArrayRef second, IntArrayRef third) {
  return concatDims(concatDims(first, second), third);
}
/// As `padEdges`, along one axis.
Tensor padAxis(Tensor x, double fill, int64_t axis, int64_t low, int64_t high);
/// Repeats each element `count` times along `axis`, as NumPy's `repeat` does.
Tensor repeatElements(Tensor x, int64_t axis, int64_t count);
/// A vector with one value per channel, repeated to the shape of `x`, which is [n, c, ...].
inline Tensor broadcastPerChannel(Tensor values, Tensor x) {
  return broadcastInDim(values, x.shape(), 1);
}
/// `bias` has one value per channel, or is null.
inline Tensor addBias(Tensor y, Tensor bias) { return bias ? y + broadcastPerChannel(bias, y) : y; }

struct Operator {
  const char* name;
  Outputs (*lower)(Node&);
  /// For the documentation: a limitation, or behavior that may be unexpected.
  const char* note = "";
};

struct OperatorGroup {
  const char* title;
  std::vector<Operator> operators;
};

/// Adapts a lowering that returns anything that converts to `Outputs`.
template <auto Lowering>
Outputs adaptLowering(Node& node) {
  return Lowering(node);
}

OperatorGroup getElementwiseOps(), getActivationOps(), getConversionOps(), getShapeOps(),
    getIndexingOps(), getReductionOps(), getLinearAlgebraOps(), getWindowOps(),
    getNormalizationOps(), getResamplingOps(), getRecurrentOps(), getAttentionOps(),
    getControlFlowOps(), getRandomOps(), getSignalOps(), getTrainingOps();

const std::vector<OperatorGroup>& getOperatorGroups();

Outputs lowerCustom(Node& node);

/// Gives the quantized `output` of a node a surrogate, if the operator is differentiable.
void propagateSurrogate(const Operator& entry, Node& node, OnnxValue& output);

}  // namespace onnxc::lower
