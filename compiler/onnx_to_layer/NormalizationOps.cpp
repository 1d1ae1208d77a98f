// Lowers batch, layer, group, instance, RMS and related normalizations.
#include "compiler/onnx_to_layer/Node.h"
#include "dialects/layer/Module.h"

namespace onnxc::lower {
namespace {

/// The derivative with respect to the mean is zero. Detaching the mean lets the backward pass
/// compute its two sums in one pass.
Tensor sumSquaredDeviations(Tensor x, Tensor mean, AxesRef axes) {
  return sum(square(x - unreduce(detach(mean), x, axes)), axes);
}

struct Standardized {
  Tensor y, mean, inverseDeviation;
};

Standardized standardize(Tensor x, AxesRef axes, double epsilon) {
  Tensor center = mean(x, axes);
  Tensor inverse = 1 / sqrt(sumSquaredDeviations(x, center, axes) / countAlong(x, axes) + epsilon);
  return {(x - unreduce(center, x, axes)) * unreduce(inverse, x, axes), center, inverse};
}

Outputs lowerLayerNormalization(Node& node) {
  Tensor x = node.getInput(0);
  Axes axes = makeRange(node.getAxis(x), x.rank());
  auto [y, mean, inverse] = standardize(x, axes, node.getFloat("epsilon"));
  y = y * broadcastTo(node.getInput(1), x.shape());
  if (node.hasInput(2)) y = y + broadcastTo(node.getInput(2), x.shape());
  DataType stashType = node.getDataType("stash_type", DataType::Float);
  return {y, OnnxValue(unsqueeze(mean, axes), stashType),
          OnnxValue(unsqueeze(inverse, axes), stashType)};
}

Outputs lowerRmsNormalization(Node& node) {
  Tensor x = node.getInput(0);
  Axes axes = makeRange(node.getAxis(x), x.rank());
  Tensor inverse = 1 / sqrt(mean(square(x), axes) + node.getFloat("epsilon"));
  return OnnxValue(x * unreduce(inverse, x, axes) * broadcastTo(node.getInput(1), x.shape()),
                   node.getType(1));
}

Tensor scaleChannels(Node& node, Tensor y) {
  return y * broadcastPerChannel(node.getInput(1), y) + broadcastPerChannel(node.getInput(2), y);
}

Outputs lowerInstanceNormalization(Node& node) {
  Tensor x = node.getInput(0);
  return scaleChannels(node, standardize(x, makeRange(2, x.rank()), node.getFloat("epsilon")).y);
}

Outputs lowerGroupNormalization(Node& node) {
  Tensor x = node.getInput(0);
  int64_t groups = node.getInt("num_groups");
  require(groups > 0 && x.dim(1) % groups == 0,
          "the channel count {} is not a multiple of num_groups {}", x.dim(1), groups);
  Tensor grouped = reshape(x, replaceDim(x.shape(), 1, {groups, x.dim(1) / groups}));
  Tensor y = standardize(grouped, makeRange(2, grouped.rank()), node.getFloat("epsilon")).y;
  // Before opset 21 there was a scale for each group, not for each channel.
  bool perGroup = node.getVersion() < 21 && node.getInput(1).size() == groups;
  return reshape(scaleChannels(node, perGroup ? y : reshape(y, x.shape())), x.shape());
}

/// The global that holds a running statistic, if training updates it.
GlobalOp findRunningStatistic(Node& node, size_t index) {
  auto read = node.getInput(index).getDefiningOp<ReadOp>();
  auto global = read ? node.program.globals.lookup<GlobalOp>(read.getGlobal()) : GlobalOp();
  return global && global.getRole() == Role::Statistic ? global : GlobalOp();
}

Outputs lowerBatchNormalization(Node& node) {
  Tensor x = node.getInput(0);
  Tensor storedMean = node.getInput(3);
  Tensor storedVariance = node.getInput(4);
  Axes axes = concatDims(0, makeRange(1 + storedMean.rank(), x.rank()));
  auto normalize = [&](Tensor mean, Tensor variance) {
    Tensor gain = node.getInput(1) / sqrt(variance + node.getFloat("epsilon"));
    return (x - unreduce(mean, x, axes)) * unreduce(gain, x, axes) +
           unreduce(node.getInput(2), x, axes);
  };
  bool trains =
      node.program.isTraining && findRunningStatistic(node, 3) && findRunningStatistic(node, 4);
  if (!trains && !node.getFlag("training_mode") && node.getOutputCount() == 1)
    return normalize(storedMean, storedVariance);

  Tensor n = batchSum(countAlong(x, axes));
  Tensor mean = batchSum(sum(x, axes)) / n;
  Tensor variance = batchSum(sumSquaredDeviations(x, mean, axes)) / n;
  double momentum = node.getFloat("momentum");
  auto blend = [&](Tensor stored, Tensor observed) {
    return momentum * stored + (1 - momentum) * observed;
  };
  if (!trains)
    return {normalize(mean, variance), blend(storedMean, mean), blend(storedVariance, variance),
            mean, variance};

  // One value per channel has no variance, so the running statistics are used instead.
  int64_t valuesPerRow = countElements(selectDims(x.shape(), AxesRef(axes).drop_front()));
  auto selectIfVarianceExists = [&](Tensor observed, Tensor stored) {
    return valuesPerRow > 1 ? observed : select(n > 1, observed, stored);
  };
  auto updateStatistic = [&](size_t index, Tensor observed) {
    GlobalOp global = findRunningStatistic(node, index);
    Tensor stored = node.getInput(index);
    if (WriteOp previous = findWrite(*node.builder.ops.getBlock(), global.getSymName())) {
      stored = node.builder.wrap(previous.getValue());  // From a loop's previous iteration.
      previous.erase();
    }
    Tensor updated = selectIfVarianceExists(blend(stored, observed), stored);
    Tensor predicate = node.program.predicate;
    node.builder.write(global, predicate ? select(predicate, updated, stored) : updated);
  };
  updateStatistic(3, mean);
  updateStatistic(4, node.getFlag("biased_variance") ? variance : variance * (n / (n - 1)));
  return normalize(selectIfVarianceExists(mean, storedMean),
                   selectIfVarianceExists(variance, storedVariance));
}

Outputs lowerMeanVarianceNormalization(Node& node) {
  constexpr double epsilon = 1e-9;
  Tensor x = node.getInput(0);
  Axes axes = wrapAxes(node.getInts("axes"), x.rank());
  Tensor centered = x - unreduce(mean(x, axes), x, axes);
  return centered /
         unreduce(norm(centered, axes, 2) / sqrt(countAlong(x, axes)) + epsilon, x, axes);
}

Outputs lowerLpNormalization(Node& node) {
  Tensor x = node.getInput(0);
  Tensor length = norm(x, node.getAxis(x), node.getFloat("p"));
  return x / unreduce(select(equal(length, 0), 1, length), x, node.getAxis(x));
}

Outputs lowerLrn(Node& node) {
  Tensor x = moveAxis(node.getInput(0), 1, node.getInput(0).rank() - 1);
  int64_t last = x.rank() - 1;
  int64_t size = node.getInt("size");
  require(size > 0, "the attribute \"size\" is {}; it must be positive", size);
  Tensor squares = padAxis(square(x), 0, last, (size - 1) / 2, size / 2);
  Tensor energy = mean(unfold(squares, x.dim(last), size, 1, 1), last + 1);
  Tensor y =
      x * pow(node.getFloat("bias") + node.getFloat("alpha") * energy, -node.getFloat("beta"));
  return moveAxis(y, last, 1);
}

}  // namespace

OperatorGroup getNormalizationOps() {
  return {"Normalizations",
          {{"BatchNormalization", lowerBatchNormalization,
            "Trains on batch statistics, unless its running statistics are frozen"},
           {"GroupNormalization", lowerGroupNormalization},
           {"InstanceNormalization", lowerInstanceNormalization},
           {"LRN", lowerLrn},
           {"LayerNormalization", lowerLayerNormalization},
           {"LpNormalization", lowerLpNormalization},
           {"MeanVarianceNormalization", lowerMeanVarianceNormalization},
           {"RMSNormalization", lowerRmsNormalization}}};
}

}  // namespace onnxc::lower
