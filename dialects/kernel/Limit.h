// Conditions of the form `index < counts[selector]`, and how they move between nests and buffers.
#pragma once

#include "dialects/kernel/Nest.h"

namespace onnxc::kernel {

/// The indices are in terms of a nest's loops, or of a buffer's axes, which are written as loops.
struct Limit {
  Value counts;  ///< A buffer with one count, or with one for each sequence.
  Index index, selector;

  static Limit fromBound(BoundOp bound);

  bool operator==(const Limit&) const = default;
  /// An arbitrary order, for the keys of maps.
  bool operator<(const Limit& other) const {
    return std::tuple(counts.getAsOpaquePointer(), index, selector) <
           std::tuple(other.counts.getAsOpaquePointer(), other.index, other.selector);
  }
  LoopSet getLoops() const { return index.getLoops() | selector.getLoops(); }
  bool hasSymbols() const;
  /// Whether `other` holds wherever this limit does.
  bool implies(const Limit& other) const;

  /// Replaces loop or axis i by `indices[i]`, which takes a buffer's limit to an access of it.
  Limit substitute(ArrayRef<Index> indices) const;
  /// The limit of a buffer of `shape` that `substitute(indices)` turns into this one, if found.
  std::optional<Limit> invert(ArrayRef<Index> indices, ArrayRef<int64_t> shape) const;

  /// Loads the count in the nest that `builder` is in.
  Value emitCount(OpBuilder& builder, Location location) const;
  /// Appends a `kernel.bound` to `nest`.
  void addBound(NestOp nest, bool masks = false) const;
};

using Limits = SmallVector<Limit, 1>;

/// `index < count`, in the form that `kernel-infer-bounds` recognizes.
Value emitIsBelow(ImplicitLocOpBuilder& builder, AffineMap index, ValueRange symbols, Value count);

}  // namespace onnxc::kernel
