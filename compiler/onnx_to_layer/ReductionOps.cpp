// Lowers reductions, cumulative sums and products, and the loss operators.
#include "compiler/onnx_to_layer/Node.h"

namespace onnxc::lower {
namespace {

template <Tensor (*Reduction)(Tensor, IntArrayRef)>
Outputs lowerReduction(Node& node) {
  Tensor x = node.getInput(0);
  Axes axes = wrapAxes(node.getIntList("axes", 1), x.rank());
  if (axes.empty() && !node.getFlag("noop_with_empty_axes")) axes = makeRange(0, x.rank());
  Tensor y = Reduction(x, axes);
  if (!x.isFloat()) y = castTo(y, node.getType(0));
  return node.getFlag("keepdims") ? unsqueeze(y, axes) : y;
}

template <Combiner Kind>
Tensor reduceWith(Tensor x, AxesRef axes) {
  return reduce(Kind, x, axes);
}

Tensor sumOfSquares(Tensor x, AxesRef axes) { return sum(square(x), axes); }
Tensor norm1(Tensor x, AxesRef axes) { return sum(abs(x), axes); }
Tensor norm2(Tensor x, AxesRef axes) { return norm(toFloat(x), axes, 2); }
Tensor logSum(Tensor x, AxesRef axes) { return log(sum(toFloat(x), axes)); }

Tensor logSumExp(Tensor x, AxesRef axes) {
  x = toFloat(x);
  Tensor maxValue = detach(reduce(Combiner::Max, x, axes));
  Tensor shift = select(abs(maxValue) < infinity, maxValue, 0);
  return shift + log(sum(exp(x - unreduce(shift, x, axes)), axes));
}

template <Combiner Kind>
Outputs lowerArgExtreme(Node& node) {
  Tensor x = node.getInput(0);
  int64_t axis = node.getAxis(x);
  Tensor index = toInteger(argExtreme(Kind, x, axis, node.getFlag("select_last_index")));
  return OnnxValue(node.getFlag("keepdims") ? unsqueeze(index, axis) : index, DataType::Int64);
}

/// A parallel prefix scan: after the pass with distance d, each element covers 2d inputs.
template <Map Kind>
Outputs lowerCumulative(Node& node) {
  Tensor x = node.getInput(0);
  int64_t axis = wrapAxis(node.getConstantInt(1), x.rank());
  int64_t direction = node.getFlag("reverse") ? -1 : 1;
  auto shiftBy = [&](int64_t distance) {
    return padAxis(x, Kind == Map::Mul ? 1 : 0, axis, direction * distance, -direction * distance);
  };
  if (node.getFlag("exclusive")) x = shiftBy(1);
  for (int64_t distance = 1; distance < x.dim(axis); distance *= 2)
    x = map(Kind, {x, shiftBy(distance)});
  return castTo(x, node.getType(0));
}

/// `scores` is [n, classes, d...], and the labels are [n, d...].
Tensor computeNll(Node& node, Tensor scores) {
  Tensor labels = node.getInput(1);
  Tensor isCounted = node.hasAttr("ignore_index")
                         ? notEqual(labels, node.getInt("ignore_index"))
                         : node.builder.full(1, labels.shape(), Element::Bool);
  labels = wrapIndices(select(isCounted, labels, 0), scores.dim(1));
  Tensor weight = toFloat(isCounted);
  if (node.hasInput(2)) weight = weight * gather(node.getInput(2), labels, 0);
  Tensor targetScore = take(takeAlong(scores, unsqueeze(labels, 1), 1), 1, 0);
  Tensor loss = select(isCounted, -targetScore * weight, 0);
  StringRef kind = node.getChoice("reduction", {"mean", "sum", "none"});
  if (kind == "none") return loss;
  if (kind == "sum") return sum(loss);
  return sum(loss) / sum(tieShape(weight, shapeTensor(loss)));
}

Outputs lowerNllLoss(Node& node) { return computeNll(node, node.getInput(0)); }

Outputs lowerSoftmaxCrossEntropyLoss(Node& node) {
  Tensor logProbabilities = softmax(node.getInput(0), 1, /*log=*/true);
  return {computeNll(node, logProbabilities), logProbabilities};
}

}  // namespace

Tensor norm(Tensor x, AxesRef axes, double p) {
  if (p == 1) return norm1(x, axes);
  Tensor total = sum(pow(p == 2 ? x : abs(x), p), axes);
  Tensor y = pow(total, 1 / p);
  return withDerivative(y, total, select(total > 0, y / (p * total), 0));
}

OperatorGroup getReductionOps() {
  const char* tiesNote = "Elements that tie share the gradient";
  return {"Reductions",
          {{"ArgMax", lowerArgExtreme<Combiner::Max>},
           {"ArgMin", lowerArgExtreme<Combiner::Min>},
           {"CumProd", lowerCumulative<Map::Mul>},
           {"CumSum", lowerCumulative<Map::Add>},
           {"NegativeLogLikelihoodLoss", lowerNllLoss},
           {"ReduceL1", lowerReduction<norm1>},
           {"ReduceL2", lowerReduction<norm2>},
           {"ReduceLogSum", lowerReduction<logSum>},
           {"ReduceLogSumExp", lowerReduction<logSumExp>},
           {"ReduceMax", lowerReduction<reduceWith<Combiner::Max>>, tiesNote},
           {"ReduceMean", lowerReduction<mean>},
           {"ReduceMin", lowerReduction<reduceWith<Combiner::Min>>, tiesNote},
           {"ReduceProd", lowerReduction<reduceWith<Combiner::Mul>>},
           {"ReduceSum", lowerReduction<reduceWith<Combiner::Add>>},
           {"ReduceSumSquare", lowerReduction<sumOfSquares>},
           {"SoftmaxCrossEntropyLoss", lowerSoftmaxCrossEntropyLoss}}};
}

}  // namespace onnxc::lower
