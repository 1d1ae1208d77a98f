// `layer-decompose`: rewrites the ops that only the front end sees in terms of the others.
#include "compiler/Passes.h"
#include "compiler/batching/BatchUtils.h"
#include "compiler/transforms/Canonicalize.h"
#include "runtime/abi/Abi.h"

namespace onnxc {

#define GEN_PASS_DEF_LAYERDECOMPOSE
#include "compiler/Passes.h.inc"

namespace {

using namespace layer;

/// Inference does not advance the step counter, so a program that samples counts its own runs.
Tensor countInferenceRun(Builder& builder, ModuleOp module) {
  GlobalOp counter = getRuntimeScalar(module, "inference_count");
  Tensor count = builder.read(counter);
  Block& program = *builder.ops.getBlock();
  if (!findWrite(program, counter.getSymName())) builder.write(counter, count + 1);
  return count;
}

/// A counter-based generator: it hashes (seed, step, stream, position), so it needs no state.
Tensor decomposeRandom(Builder& builder, RandomOp op) {
  auto module = op->getParentOfType<ModuleOp>();
  Tensor gamma = builder.integer(static_cast<int64_t>(0x9E3779B97F4A7C15));
  Tensor bits = builder.integer(0);
  Tensor stream = builder.integer(op.getStream());
  // The batches of one accumulated step must get different samples.
  if (auto batchIndex = module.lookupSymbol<GlobalOp>("part"))
    stream = stream + (builder.read(batchIndex) << 32);
  using enum ProgramKind;
  if (hasProgramKind(op->getParentOfType<func::FuncOp>(), {Predict, PredictRow, Evaluate, Decode}))
    bits = map(Map::Hash, {countInferenceRun(builder, module) * gamma});
  Tensor position = builder.iota(countElements(getShape(op)), 0, Element::I64);
  if (op.getPerRow())
    position = position + builder.read(getRuntimeScalar(module, "first_row")) *
                              (position.size() / getBatchSize(module));
  for (Tensor key : {builder.read(getRuntimeScalar(module, "seed")),
                     builder.read(getRuntimeScalar(module, "step")), stream, position})
    bits = map(Map::Hash, {bits + gamma + key * gamma});
  return reshape((toFloat(bits >> 41) + 0.5) * 0x1p-23, getShape(op));
}

Tensor decomposeOp(Builder& builder, Operation* op) {
  return TypeSwitch<Operation*, Tensor>(op)
      .Case<DetachOp, CheckOp>([&](auto) { return builder.wrap(op->getOperand(0)); })
      .Case([&](BatchSumOp sum) {
        if (!isDistributed(op->getParentOfType<ModuleOp>())) return builder.wrap(sum.getInput());
        return builder.create<CustomOp>(getShape(sum), Element::F32, abi::allReduceSymbol,
                                        op->getOperands(), builder.ops.getDictionaryAttr({}), 0, 1);
      })
      .Case(
          [&](ExtentOp size) { return builder.integer(getShape(size.getInput())[size.getAxis()]); })
      .Case([&](PermuteOp rows) {
        return gather(builder.wrap(rows.getInput()), builder.wrap(rows.getIndices()), 0);
      })
      .Case([&](RandomOp random) { return decomposeRandom(builder, random); })
      .Case([&](SoftmaxOp softmax) {
        int64_t axis = softmax.getAxis();
        Tensor x = builder.wrap(softmax.getInput());
        Tensor z = x - unreduce(reduce(Combiner::Max, x, axis), x, axis);
        Tensor e = exp(z);
        Tensor total = sum(e, axis);
        return softmax.getLog() ? z - unreduce(log(total), z, axis)
                                : e * unreduce(1 / total, z, axis);
      })
      .Default(Tensor());
}

struct DecomposePass : impl::LayerDecomposeBase<DecomposePass> {
  void runOnOperation() override { rewriteOps(getOperation(), decomposeOp); }
};

}  // namespace
}  // namespace onnxc
