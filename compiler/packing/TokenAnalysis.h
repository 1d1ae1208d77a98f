// Finds the values that are computed token by token, and which of their tokens reach a result.
#pragma once

#include "compiler/packing/TokenPacking.h"
#include "compiler/transforms/MatchAttention.h"

namespace onnxc::layer {

/// The tokens at which a value is needed. Each case includes those before it.
enum class Demand : uint8_t {
  None,
  Read,      ///< Those that a `MaskedRead` takes, such as the ones with a label.
  Attended,  ///< Also those that they attend to, through any number of layers.
  All,
};

struct TokenAttention {
  Attention ops;
  SubAxis scoreRows;
  bool
      hasKeys;  ///< Otherwise only the queries are these tokens, as in a decoder's cross-attention.
};

class TokenAnalysis {
 public:
  /// The tokens are axes 0 and 1 of the inputs and targets that begin with the grid's shape.
  TokenAnalysis(func::FuncOp program, TokenGrid grid);

  std::optional<TokenAxes> findAxes(Value value) const;
  /// Where each operand of `op` has the tokens, if its result for a token needs only that token.
  std::optional<SmallVector<std::optional<TokenAxes>>> findOperandAxes(Operation* op,
                                                                       TokenAxes result) const;
  /// Whether `value` is known before the model runs: no weight or sample enters it.
  bool isMask(Value value) const { return !activations.contains(value); }
  bool isDataMask(Value value) const { return isMask(value) && data.contains(value); }
  Demand getDemand(Value value) const { return demands.lookup(value); }

  const TokenGrid grid;
  /// Those whose queries or keys are these tokens, by their output.
  llvm::MapVector<Value, TokenAttention> attentions;
  /// The uses through which an op that runs on the padded batch reads only some tokens: a `select`
  /// or a product with a mask, a slice, or a gather.
  SmallVector<OpOperand*> maskedReads;

  /// Sets every demand. `Demand::Attended` becomes `attended`, and `Demand::Read` becomes `read`.
  void propagateDemands(Demand read, Demand attended);

 private:
  void addOp(Operation* op, const SymbolTable& globals);
  void addAttention(const Attention& attention);
  std::optional<TokenAxes> inferAxes(Operation* op) const;
  bool isMaskedRead(OpOperand& use) const;

  func::FuncOp program;
  DenseMap<Value, TokenAxes> axes;
  DenseSet<Value> activations;
  DenseSet<Value> data;  ///< The values that depend on an input or a target.
  DenseMap<Value, Demand> demands;
};

}  // namespace onnxc::layer
