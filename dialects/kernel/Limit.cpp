// Inverts an access by trying each digit of the buffer's index, and checking it by substitution.
#include "dialects/kernel/Limit.h"

namespace onnxc::kernel {
namespace {

Index replaceAxes(const Index& index, ArrayRef<Index> indices) {
  return index.substitute([&](const Index::Atom& atom) { return indices[atom.number]; });
}

bool usesSymbols(const Index& index) {
  return any_of(index.getTerms(), [](const Index::Term& term) {
    return term.atom.dividend ? usesSymbols(*term.atom.dividend)
                              : term.atom.kind == Index::Atom::Symbol;
  });
}

/// ⌊flat / unit⌋ mod size + constant, such that it equals `target` where `flat` is `accessed`.
std::optional<Index> findDigit(const Index& target, const Index& flat, const Index& accessed) {
  llvm::SmallSetVector<int64_t, 8> strides;
  strides.insert(1);
  for (const auto& [atom, coefficient] : accessed.getTerms()) strides.insert(std::abs(coefficient));
  for (const auto& [atom, coefficient] : target.getTerms())
    if (atom.dividend) strides.insert(atom.number);
  for (int64_t unit : strides)
    if (Index offset = target - accessed / unit; offset.getTerms().empty())
      return flat / unit + offset;
  for (int64_t unit : strides)
    for (int64_t period : strides)
      if (period > unit && period % unit == 0)
        if (Index offset = target - accessed / unit % (period / unit); offset.getTerms().empty())
          return flat / unit % (period / unit) + offset;
  return std::nullopt;
}

/// A dimension may span several axes, as the tokens of [batch, length, width] do.
std::optional<Index> invertIndex(const Index& target, ArrayRef<Index> indices,
                                 ArrayRef<int64_t> shape) {
  if (target.getTerms().empty()) return target;
  auto isRelated = [&](const Index& index) {
    return (index.getLoops() & target.getLoops()) || (usesSymbols(index) && usesSymbols(target));
  };
  for (size_t first = 0; first < shape.size(); ++first) {
    Index flat, accessed;
    for (size_t last = first; last < shape.size() && isRelated(indices[first]); ++last) {
      flat = flat * shape[last] + Index::makeLoop(static_cast<int64_t>(last), shape[last]);
      accessed = accessed * shape[last] + indices[last];
      if (!isRelated(indices[last])) continue;
      if (std::optional<Index> digit = findDigit(target, flat, accessed)) return digit;
    }
  }
  return std::nullopt;
}

}  // namespace

Limit Limit::fromBound(BoundOp bound) {
  auto count = bound.getCount().getDefiningOp<LoadOp>();
  Indices selector = getIndices(count);
  return {count.getBuffer(), getIndices(bound)[0], selector.empty() ? Index() : selector[0]};
}

bool Limit::hasSymbols() const { return usesSymbols(index) || usesSymbols(selector); }

bool Limit::implies(const Limit& other) const {
  return counts == other.counts && selector == other.selector &&
         (index - other.index).getMin() >= 0;
}

Limit Limit::substitute(ArrayRef<Index> indices) const {
  return {counts, replaceAxes(index, indices), replaceAxes(selector, indices)};
}

std::optional<Limit> Limit::invert(ArrayRef<Index> indices, ArrayRef<int64_t> shape) const {
  std::optional<Index> bufferIndex = invertIndex(index, indices, shape);
  std::optional<Index> bufferSelector = invertIndex(selector, indices, shape);
  if (!bufferIndex || !bufferSelector) return std::nullopt;
  return Limit{counts, *bufferIndex, *bufferSelector};
}

Value Limit::emitCount(OpBuilder& builder, Location location) const {
  Indices indices(cast<MemRefType>(counts.getType()).getRank(), selector);
  return builder.create<LoadOp>(location, builder.getI64Type(), counts,
                                toAffineMap(indices, builder.getContext()), ValueRange{});
}

void Limit::addBound(NestOp nest, bool masks) const {
  auto builder = OpBuilder::atBlockEnd(nest.getBody());
  builder.create<BoundOp>(nest.getLoc(), toAffineMap(index, nest.getContext()), ValueRange{},
                          emitCount(builder, nest.getLoc()), masks);
}

Value emitIsBelow(ImplicitLocOpBuilder& builder, AffineMap index, ValueRange symbols, Value count) {
  Value limit = builder.create<arith::TruncIOp>(builder.getI32Type(), count);
  return builder.create<arith::CmpIOp>(
      arith::CmpIPredicate::slt, builder.create<IndexOp>(builder.getI32Type(), index, symbols),
      limit);
}

}  // namespace onnxc::kernel
