// The interface of the two strategies that rebuild a program for another batch size.
#pragma once

#include "compiler/batching/BatchUtils.h"

namespace onnxc::layer {

/// Thrown at an op that mixes the rows of a batch in a way that cannot be tracked.
struct CrossBatchDependency {
  Location loc;
};

/// Rebuilds a program op by op for `batch` rows, of which the first `@rows` are valid.
class BatchRewriter {
 public:
  BatchRewriter(Builder& builder, ModuleOp module, int64_t batch)
      : builder(builder), module(module), batch(batch) {}
  BatchRewriter(const BatchRewriter&) = delete;
  BatchRewriter& operator=(const BatchRewriter&) = delete;
  virtual ~BatchRewriter() = default;

  /// Records that `old` is an input, now `input`.
  virtual void addInput(Value old, Tensor input) = 0;
  /// Rebuilds an op from the new forms of its operands.
  void rewrite(Operation* op) {
    Tensor result = buildResult(op);
    values[op->getResult(0)] = result;
  }
  virtual bool isBatched(Value old) const = 0;
  /// The new form of a batched value, with the batch axis first.
  virtual Tensor getBatchFirst(Value old) = 0;

  Tensor getRewritten(Value old) const { return values.at(old); }

 protected:
  virtual Tensor buildResult(Operation* op) = 0;
  SmallVector<Tensor> getRewrittenOperands(Operation* op) const {
    return map_to_vector(op->getOperands(), [&](Value x) { return getRewritten(x); });
  }

  Builder& builder;
  ModuleOp module;
  int64_t batch;
  DenseMap<Value, Tensor> values;
};

/// For a graph written for `originalBatch` > 1 rows. If `isFixed`, the graph may contain
/// `originalBatch` as a constant, so only batch statistics may combine rows.
std::unique_ptr<BatchRewriter> createRebatcher(Builder& builder, ModuleOp module,
                                               int64_t originalBatch, int64_t batch, bool isFixed);

/// For a graph written for one row, where any axis of size 1 could be the batch axis.
std::unique_ptr<BatchRewriter> createVmapRewriter(Builder& builder, ModuleOp module, int64_t batch);

}  // namespace onnxc::layer
