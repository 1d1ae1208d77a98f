// Low-rank adaptation (LoRA): a weight W trains as W + P · Q, where P and Q have a small rank.
//
// The weight's global always holds that sum. So the forward pass is unchanged, the saved model is
// already merged, and only the step uses P and Q.
#include <random>

#include "compiler/Passes.h"
#include "dialects/layer/Math.h"
#include "dialects/layer/Module.h"

namespace onnxc {

#define GEN_PASS_DEF_LAYERADDLORA
#define GEN_PASS_DEF_LAYERMERGELORA
#include "compiler/Passes.h.inc"

namespace {

using namespace layer;

/// P is side 0 and Q side 1: the axis of the weight that each spans.
std::string getFactorName(GlobalOp weight, int side) {
  return fmt::format("lora_{}.{}", "PQ"[side], getDisplayName(weight).str());
}

struct AddLoraPass : impl::LayerAddLoraBase<AddLoraPass> {
  void runOnOperation() override {
    SymbolTable symbols(getOperation());
    auto train = findProgram(getOperation(), ProgramKind::Train);
    if (!train) return;
    for (MatMulOp matmulOp : to_vector(train.getOps<MatMulOp>())) {
      auto transposeOp = matmulOp.getRhs().getDefiningOp<TransposeOp>();
      auto read =
          (transposeOp ? transposeOp.getInput() : matmulOp.getRhs()).getDefiningOp<ReadOp>();
      auto weight = read ? symbols.lookup<GlobalOp>(read.getGlobal()) : GlobalOp();
      if (!weight || !weight.getLoraRank()) continue;

      OpBuilder ops(matmulOp);
      Builder builder(ops, matmulOp.getLoc());
      int inputSide = transposeOp ? 1 : 0;
      auto readFactor = [&](int side) {
        Tensor x = builder.read(findOrDeclareFactor(symbols, weight, side, side == inputSide));
        return transposeOp ? matrixTranspose(x) : x;
      };
      Tensor down = readFactor(inputSide);
      Tensor up = readFactor(1 - inputSide);
      // The input's gradient already passes through the merged weight.
      Tensor x = builder.wrap(matmulOp.getLhs());
      Tensor y = matmul(x, builder.wrap(matmulOp.getRhs()));
      matmulOp.replaceAllUsesWith(detach(y, y + matmul(matmul(detach(x), down), up)).value());
    }
  }

  /// The factor that multiplies the input is initialized like a dense layer, and the other to zero.
  GlobalOp findOrDeclareFactor(SymbolTable& symbols, GlobalOp weight, int side, bool isRandom) {
    std::string name = getFactorName(weight, side);
    if (auto existing = symbols.lookup<GlobalOp>(name)) return existing;
    int64_t rank = *weight.getLoraRank();
    Array initial(replaceDim(getShape(weight), 1 - side, rank), Element::F32);
    double bound = isRandom ? 1 / std::sqrt(static_cast<double>(initial.shape[side])) : 0;
    for (Scalar& value : initial.values) value.floating = bound * distribution(generator);
    GlobalOp factor = declareGlobal(getOperation(), name, name, Role::Parameter, initial.shape);
    factor.setInitialAttr(initial.toAttribute(&getContext()));
    symbols.insert(factor);
    return factor;
  }

  std::mt19937_64 generator;
  std::uniform_real_distribution<double> distribution{-1, 1};
};

struct MergeLoraPass : impl::LayerMergeLoraBase<MergeLoraPass> {
  void runOnOperation() override {
    SymbolTable symbols(getOperation());
    for (GlobalOp weight : getOperation().getOps<GlobalOp>()) {
      if (!weight.removeLoraRankAttr()) continue;
      for (func::FuncOp program : getOperation().getOps<func::FuncOp>()) {
        WriteOp p = findWrite(program.front(), getFactorName(weight, 0));
        WriteOp q = findWrite(program.front(), getFactorName(weight, 1));
        if (!p || !q) continue;
        OpBuilder ops(p->isBeforeInBlock(q) ? q : p);
        Builder builder(ops, p.getLoc());
        auto readOld = [&](WriteOp write) {
          return builder.read(symbols.lookup<GlobalOp>(write.getGlobal()));
        };
        // P' Q' - P Q = P' (Q' - Q) + (P' - P) Q, which avoids catastrophic cancellation.
        Tensor newP = builder.wrap(p.getValue());
        Tensor delta = matmul(concat({newP, newP - readOld(p)}, 1),
                              concat({builder.wrap(q.getValue()) - readOld(q), readOld(q)}, 0));
        builder.write(weight, builder.read(weight) + delta);
      }
    }
  }
};

}  // namespace
}  // namespace onnxc
