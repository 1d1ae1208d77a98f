// The normal form of indices, and its conversion to and from affine expressions.
#include "dialects/kernel/Index.h"

#include <numeric>

#include "llvm/Support/MathExtras.h"

using llvm::divideFloorSigned;

namespace onnxc::kernel {

std::strong_ordering Index::Atom::operator<=>(const Atom& other) const {
  if (auto order = std::tie(kind, number) <=> std::tie(other.kind, other.number); order != 0)
    return order;
  return kind == Quotient ? *dividend <=> *other.dividend : std::strong_ordering::equal;
}

std::strong_ordering Index::operator<=>(const Index& other) const {
  if (constant != other.constant) return constant <=> other.constant;
  return std::lexicographical_compare_three_way(
      terms.begin(), terms.end(), other.terms.begin(), other.terms.end(),
      [](const Term& a, const Term& b) {
        return a.coefficient != b.coefficient ? a.coefficient <=> b.coefficient : a.atom <=> b.atom;
      });
}

Index::Index(const Atom& atom) {
  if (atom.min == atom.max)
    constant = atom.min;
  else
    terms.push_back({atom, 1});
}

Index Index::makeLoop(int64_t number, int64_t extent) {
  return Index(Atom{Atom::Loop, number, 0, extent - 1});
}

Index Index::makeSymbol(int64_t number, int64_t extent) {
  return Index(Atom{Atom::Symbol, number, 0, extent - 1});
}

Index Index::operator+(const Index& other) const {
  Index sum = *this;
  sum.constant += other.constant;
  for (const Term& term : other.terms) {
    auto* position =
        llvm::partition_point(sum.terms, [&](const Term& t) { return t.atom < term.atom; });
    if (position == sum.terms.end() || term.atom < position->atom)
      sum.terms.insert(position, term);
    else if ((position->coefficient += term.coefficient) == 0)
      sum.terms.erase(position);
  }
  return sum;
}

Index Index::operator*(int64_t coefficient) const {
  if (coefficient == 0) return 0;
  Index product = *this;
  product.constant *= coefficient;
  for (Term& term : product.terms) term.coefficient *= coefficient;
  return product;
}

std::pair<Index, Index> Index::splitByDivisor(int64_t divisor) const {
  Index quotient = divideFloorSigned(constant, divisor);
  Index remainder = llvm::mod(constant, divisor);
  for (const Term& term : terms) {
    if (term.coefficient % divisor == 0)
      quotient.terms.push_back({term.atom, term.coefficient / divisor});
    else
      remainder.terms.push_back(term);
  }
  return {quotient, remainder};
}

Index Index::operator/(int64_t divisor) const {
  auto [quotient, remainder] = splitByDivisor(divisor);
  int64_t minimum = divideFloorSigned(remainder.getMin(), divisor);
  int64_t maximum = divideFloorSigned(remainder.getMax(), divisor);
  if (minimum == maximum) return quotient + minimum;

  // ⌊(g·a + b) / (g·d)⌋ = ⌊(a + ⌊b / g⌋) / d⌋, which helps where ⌊b / g⌋ is a constant.
  for (const Term& term : remainder.terms) {
    int64_t common = std::gcd(term.coefficient, divisor);
    if (common == 1) continue;
    auto [a, b] = remainder.splitByDivisor(common);
    int64_t carry = divideFloorSigned(b.getMin(), common);
    if (carry == divideFloorSigned(b.getMax(), common))
      return quotient + (a + carry) / (divisor / common);
  }
  // ⌊(⌊x / c⌋ + b) / d⌋ = ⌊(x + c·b) / (c·d)⌋
  if (const Term& last = remainder.terms.back();
      last.atom.kind == Atom::Quotient && last.coefficient == 1) {
    Index others = remainder - Index(last.atom);
    return quotient +
           (*last.atom.dividend + others * last.atom.number) / (last.atom.number * divisor);
  }
  return quotient +
         Index(Atom{Atom::Quotient, divisor, minimum, maximum, std::make_shared<Index>(remainder)});
}

int64_t Index::getMin() const {
  int64_t minimum = constant;
  for (const Term& term : terms)
    minimum += term.coefficient * (term.coefficient > 0 ? term.atom.min : term.atom.max);
  return minimum;
}

LoopSet Index::getLoops() const {
  LoopSet set = 0;
  for (const auto& [atom, coefficient] : terms) {
    if (atom.kind == Atom::Loop) set |= getLoopBit(atom.number);
    if (atom.kind == Atom::Quotient) set |= atom.dividend->getLoops();
  }
  return set;
}

std::optional<int64_t> Index::getStride(int64_t loop) const {
  int64_t step = 0;
  for (const auto& [atom, coefficient] : terms) {
    if (atom.kind == Atom::Loop && atom.number == loop) step = coefficient;
    if (atom.kind == Atom::Quotient && (atom.dividend->getLoops() & getLoopBit(loop)))
      return std::nullopt;
  }
  return step;
}

Index Index::substitute(function_ref<Index(const Atom&)> replace) const {
  Index result = constant;
  for (const auto& [atom, coefficient] : terms) {
    bool isQuotient = atom.kind == Atom::Quotient;
    result =
        result + (isQuotient ? atom.dividend->substitute(replace) / atom.number : replace(atom)) *
                     coefficient;
  }
  return result;
}

Index Index::fromAffine(AffineExpr expr, ArrayRef<int64_t> loopExtents) {
  // A symbol is an index along some axis, so the largest axis size bounds it.
  constexpr int64_t maxAxisSize = int64_t{1} << 32;
  if (auto number = dyn_cast<AffineConstantExpr>(expr)) return number.getValue();
  if (auto dim = dyn_cast<AffineDimExpr>(expr))
    return makeLoop(dim.getPosition(), loopExtents[dim.getPosition()]);
  if (auto name = dyn_cast<AffineSymbolExpr>(expr))
    return makeSymbol(name.getPosition(), maxAxisSize);
  auto binary = cast<AffineBinaryOpExpr>(expr);
  Index lhs = fromAffine(binary.getLHS(), loopExtents);
  Index rhs = fromAffine(binary.getRHS(), loopExtents);
  switch (expr.getKind()) {
    case AffineExprKind::Add: return lhs + rhs;
    case AffineExprKind::Mul: return lhs * rhs.constant;
    case AffineExprKind::Mod: return lhs % rhs.constant;
    case AffineExprKind::CeilDiv: return (lhs + rhs - 1) / rhs.constant;
    default: return lhs / rhs.constant;
  }
}

AffineExpr Index::toAffine(MLIRContext* context) const {
  AffineExpr sum = getAffineConstantExpr(0, context);
  for (const auto& [atom, coefficient] : terms) {
    AffineExpr expr = atom.kind == Atom::Loop ? getAffineDimExpr(atom.number, context)
                      : atom.kind == Atom::Symbol
                          ? getAffineSymbolExpr(atom.number, context)
                          : atom.dividend->toAffine(context).floorDiv(atom.number);
    sum = sum + expr * coefficient;
  }
  return sum + constant;
}

Indices makeLoopIndices(ArrayRef<int64_t> extents, int64_t first) {
  Indices indices;
  for (int64_t extent : extents) indices.push_back(Index::makeLoop(first++, extent));
  return indices;
}

Indices reshapeIndices(ArrayRef<Index> indices, ArrayRef<int64_t> from, ArrayRef<int64_t> to) {
  // Groups of axes with equal element counts map only to each other. Handling each group separately
  // keeps an index that padding has put out of range from carrying into the next group.
  Indices result(to.size());
  for (size_t source = 0, target = 0; source < from.size() && target < to.size();) {
    if (from[source] == 1) {
      ++source;
      continue;
    }
    if (to[target] == 1) {
      ++target;
      continue;
    }
    size_t first = target;
    Index flat = indices[source];
    for (int64_t sourceSize = from[source++], targetSize = to[target++];
         sourceSize != targetSize;) {
      if (sourceSize < targetSize) {
        flat = flat * from[source] + indices[source];
        sourceSize *= from[source++];
      } else {
        targetSize *= to[target++];
      }
    }
    int64_t innerSize = 1;
    for (size_t axis = target; axis-- > first; innerSize *= to[axis]) {
      result[axis] = flat / innerSize;
      if (axis != first) result[axis] = result[axis] - flat / (innerSize * to[axis]) * to[axis];
    }
  }
  return result;
}

}  // namespace onnxc::kernel
