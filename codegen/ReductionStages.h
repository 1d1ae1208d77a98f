// Sorts a nest's reductions and stores into passes over its serial loops.
#pragma once

#include "dialects/kernel/Nest.h"

namespace onnxc {

struct ReductionStage {
  SmallVector<kernel::ReduceOp> reductions;
  SmallVector<kernel::StoreOp> stores;
};

/// A reduction runs after those that its operand depends on. Stores within the serial loops all go
/// in the last pass, so that no pass reads what an earlier one overwrote. The exception is the
/// store of `spillExpensiveValue`.
class ReductionStages {
 public:
  explicit ReductionStages(const kernel::NestInfo& info);

  size_t getFirstPass(Operation* op) const { return passesBefore.lookup(op); }

  SmallVector<ReductionStage> passes;
  SmallVector<kernel::StoreOp> finalStores;

 private:
  DenseMap<Operation*, size_t> passesBefore;
};

/// Where two passes would compute the same expensive value, as softmax's do its exponentials, the
/// first spills it to the result buffer and the second reloads it.
void spillExpensiveValue(kernel::NestOp nest);

}  // namespace onnxc
