// Lowers the attention operators and rotary position embeddings.
#include <cmath>

#include "compiler/onnx_to_layer/Node.h"

namespace onnxc::lower {
namespace {

/// [batch, time, heads · size] as [batch, heads, time, size]. A 4-D input is returned unchanged.
Tensor splitHeads(Node& node, Tensor x, StringRef headCount) {
  if (x.rank() == 4) return x;
  int64_t heads = node.getInt(headCount);
  require(x.rank() == 3 && heads > 0, "cannot split {} into {} heads", x.shape(), heads);
  return transpose(reshape(x, {x.dim(0), x.dim(1), heads, x.dim(2) / heads}), {0, 2, 1, 3});
}

Tensor mergeHeads(Tensor x) {
  return reshape(transpose(x, {0, 2, 1, 3}), {x.dim(0), x.dim(2), x.dim(1) * x.dim(3)});
}

/// Repeats each key or value head for the query heads of its group.
Tensor repeatKvHeads(Tensor x, int64_t heads) {
  require(x.dim(1) > 0 && heads % x.dim(1) == 0,
          "the query head count {} is not a multiple of the key or value head count in {}", heads,
          x.shape());
  return heads == x.dim(1) ? x : repeatElements(x, 1, heads / x.dim(1));
}

double getDefaultScale(Tensor query) { return 1 / std::sqrt(static_cast<double>(query.dim(-1))); }

Tensor computeScores(Node& node, Tensor query, Tensor key) {
  return broadcastMatmul(query, matrixTranspose(repeatKvHeads(key, query.dim(1)))) *
         node.getFloat("scale", getDefaultScale(query));
}

/// `bias`, with -∞ for the keys after each query if the node is causal.
Tensor applyCausalMask(Node& node, Tensor bias, ShapeRef shape) {
  if (!node.getFlag("is_causal")) return bias;
  auto makeIndices = [&](int64_t axis) { return node.builder.iota(shape.take_back(2), axis); };
  return select(makeIndices(1) <= makeIndices(0) + (node.hasInput(4) ? node.getInput(4).dim(2) : 0),
                bias, -infinity);
}

/// The addend of the scores: the mask, and -∞ for each key that a query may not attend to.
Tensor buildAttentionBias(Node& node, ShapeRef shape) {
  Builder& builder = node.builder;
  Tensor bias = builder.full(0);
  if (Tensor mask = node.getOptionalInput(3)) {
    mask = mask.element() == Element::Bool ? select(mask, 0, -infinity) : toFloat(mask);
    bias = padAxis(mask, -infinity, mask.rank() - 1, 0, shape[3] - mask.dim(-1));
  }
  Tensor key = builder.iota(shape.take_back(2), 1);
  if (node.hasInput(6))
    bias = select(key < unsqueeze(toFloat(node.getInput(6)), {1, 2, 3}), bias, -infinity);
  return applyCausalMask(node, bias, shape);
}

Outputs lowerAttention(Node& node) {
  Tensor query = splitHeads(node, node.getInput(0), "q_num_heads");
  Tensor key = splitHeads(node, node.getInput(1), "kv_num_heads");
  Tensor value = splitHeads(node, node.getInput(2), "kv_num_heads");
  if (node.hasInput(4)) key = concat({node.getInput(4), key}, 2);
  if (node.hasInput(5)) value = concat({node.getInput(5), value}, 2);

  Tensor scores = computeScores(node, query, key);
  double cap = node.getFloat("softcap");
  Tensor capped = cap > 0 ? cap * tanh(scores / cap) : scores;
  Tensor bias = buildAttentionBias(node, scores.shape());
  Tensor masked = capped + broadcastTo(bias, scores.shape());
  Tensor weights = softmax(masked, 3);
  if (node.hasInput(3) || node.hasInput(6)) {
    // As in PyTorch, a query whose keys are all masked gives zeros rather than NaN.
    int64_t keyAxis = bias.rank() - 1;
    Tensor hasVisibleKey = unsqueeze(reduce(Combiner::Max, bias, keyAxis) > -infinity, keyAxis);
    weights =
        softmax(capped + applyCausalMask(node, select(hasVisibleKey, bias, 0), scores.shape()), 3) *
        toFloat(hasVisibleKey);
  }
  Tensor y = broadcastMatmul(weights, repeatKvHeads(value, query.dim(1)));

  std::array stages = {scores, capped, masked, weights};
  return {node.getInput(0).rank() == 3 ? mergeHeads(y) : y, key, OnnxValue(value, node.getType(2)),
          stages[wrapAxis(node.getInt("qk_matmul_output_mode"), std::ssize(stages))]};
}

Outputs lowerFlexAttention(Node& node) {
  auto applyModifier = [&](StringRef graph, Tensor x) {
    if (!node.hasAttr(graph)) return x;
    Outputs outputs = node.lowerSubgraph(graph, OnnxValue(x, DataType::Float));
    require(outputs.size() == 1 && outputs[0].tensor,
            "the subgraph \"{}\" has {} outputs; expected one tensor", graph.str(), outputs.size());
    return outputs[0].tensor;
  };
  Tensor scores =
      applyModifier("score_mod", computeScores(node, node.getInput(0), node.getInput(1)));
  return broadcastMatmul(applyModifier("prob_mod", softmax(scores, 3)),
                         repeatKvHeads(node.getInput(2), scores.dim(1)));
}

Outputs lowerLinearAttention(Node& node) {
  Tensor query = splitHeads(node, node.getInput(0), "q_num_heads");
  Tensor key = splitHeads(node, node.getInput(1), "kv_num_heads");
  Tensor value = splitHeads(node, node.getInput(2), "kv_num_heads");
  StringRef rule = node.getChoice("update_rule", {"gated_delta", "linear", "gated", "delta"});
  Tensor decay = rule.starts_with("gated") ? exp(splitHeads(node, node.getInput(4), "kv_num_heads"))
                                           : Tensor();
  Tensor beta =
      rule.ends_with("delta") ? unsqueeze(matrixTranspose(node.getInput(5)), 3) : Tensor();

  // [batch, heads, key size, value size]
  Tensor state = node.hasInput(3)
                     ? node.getInput(3)
                     : node.builder.full(0, concatDims(dropDims(key.shape(), 2), value.dim(3)));
  SmallVector<Tensor> outputs;
  for (int64_t time : makeRange(0, query.dim(2))) {
    auto sliceTime = [&](Tensor x) { return sliceAxis(x, 2, time, 1); };
    if (decay) state = state * matrixTranspose(sliceTime(decay));
    Tensor update = beta ? sliceTime(beta) * (sliceTime(value) - matmul(sliceTime(key), state))
                         : sliceTime(value);
    state = state + matrixTranspose(sliceTime(key)) * update;
    outputs.push_back(matmul(sliceTime(query), repeatKvHeads(state, query.dim(1))));
  }
  double scale = node.getFloat("scale") != 0 ? node.getFloat("scale") : getDefaultScale(query);
  return {mergeHeads(concat(outputs, 2) * scale),
          OnnxValue(state, node.getType(node.hasInput(3) ? 3 : 0))};
}

Outputs lowerRotaryEmbedding(Node& node) {
  Tensor x = splitHeads(node, node.getInput(0), "num_heads");
  int64_t half =
      (node.getFlag("rotary_embedding_dim") ? node.getInt("rotary_embedding_dim") : x.dim(3)) / 2;
  auto lookUpTable = [&](size_t index) {
    Tensor cache = node.getInput(index);
    if (node.hasInput(3)) cache = gather(cache, wrapIndices(node.getInput(3), cache.dim(0)), 0);
    return unsqueeze(sliceAxis(cache, 2, 0, half), 1);
  };
  Tensor cosine = lookUpTable(1);
  Tensor sine = lookUpTable(2);
  bool isInterleaved = node.getFlag("interleaved");
  Tensor re = sliceAxis(x, 3, 0, half, isInterleaved ? 2 : 1);
  Tensor im = isInterleaved ? sliceAxis(x, 3, 1, half, 2) : sliceAxis(x, 3, half, half);
  Tensor rotated = stack({cosine * re - sine * im, sine * re + cosine * im}, isInterleaved ? 4 : 3);
  Tensor y = concat({reshape(rotated, replaceDim(x.shape(), 3, 2 * half)),
                     sliceAxis(x, 3, 2 * half, x.dim(3) - 2 * half)},
                    3);
  return node.getInput(0).rank() == 3 ? mergeHeads(y) : y;
}

}  // namespace

OperatorGroup getAttentionOps() {
  return {"Attention",
          {{"Attention", lowerAttention, "A query whose keys are all masked gives zeros"},
           {"LinearAttention", lowerLinearAttention},
           {"RotaryEmbedding", lowerRotaryEmbedding},
           {"ai.onnx.preview.FlexAttention", lowerFlexAttention}}};
}

}  // namespace onnxc::lower
