// Index arithmetic that knows the range of its variables, so that views of views simplify away.
#pragma once

#include <compare>
#include <memory>
#include <optional>

#include "dialects/Support.h"

namespace onnxc::kernel {

/// Bit i stands for loop i.
using LoopSet = uint64_t;
constexpr LoopSet getLoopBit(int64_t loop) { return LoopSet{1} << loop; }

/// constant + Σ coefficient · atom, always in one normal form. A remainder is written x − d · ⌊x /
/// d⌋, so that delinearizing and linearizing an index cancel exactly.
class Index {
 public:
  struct Atom {
    enum Kind { Loop, Symbol, Quotient } kind;
    int64_t number;  ///< Which loop or symbol; for a quotient, the divisor.
    int64_t min, max;
    std::shared_ptr<const Index> dividend;

    std::strong_ordering operator<=>(const Atom& other) const;
  };
  struct Term {
    Atom atom;
    int64_t coefficient;
  };

  Index(int64_t constant = 0) : constant(constant) {}  // NOLINT(google-explicit-constructor)
  explicit Index(const Atom& atom);
  static Index makeLoop(int64_t number, int64_t extent);
  static Index makeSymbol(int64_t number, int64_t extent);
  static Index fromAffine(AffineExpr expr, ArrayRef<int64_t> loopExtents);
  AffineExpr toAffine(MLIRContext* context) const;

  Index operator+(const Index& other) const;
  Index operator-(const Index& other) const { return *this + other * -1; }
  Index operator*(int64_t coefficient) const;
  Index operator/(int64_t divisor) const;  ///< Rounds down.
  Index operator%(int64_t divisor) const { return *this - *this / divisor * divisor; }
  std::strong_ordering operator<=>(const Index& other) const;
  bool operator==(const Index& other) const { return std::is_eq(*this <=> other); }

  ArrayRef<Term> getTerms() const { return terms; }
  int64_t getConstant() const { return constant; }
  int64_t getMin() const;
  int64_t getMax() const { return -(*this * -1).getMin(); }

  /// The loops that this index uses directly, not through symbols.
  LoopSet getLoops() const;
  /// The change in this index for one iteration of `loop`, if that is constant.
  std::optional<int64_t> getStride(int64_t loop) const;
  /// Replaces every loop and symbol.
  Index substitute(function_ref<Index(const Atom&)> replace) const;

 private:
  /// (a, b) with this = divisor · a + b, where a takes every term that it can.
  std::pair<Index, Index> splitByDivisor(int64_t divisor) const;

  SmallVector<Term, 2> terms;  // Sorted by atom, with no coefficient of 0.
  int64_t constant = 0;
};

using Indices = llvm::SmallVector<Index, 4>;

/// Loops `first`, `first + 1`, ... with the given extents.
Indices makeLoopIndices(ArrayRef<int64_t> extents, int64_t first = 0);
/// The indices into shape `to` of the element that is at `indices` in shape `from`.
Indices reshapeIndices(ArrayRef<Index> indices, ArrayRef<int64_t> from, ArrayRef<int64_t> to);

}  // namespace onnxc::kernel
