// Builds layouts and applies them to indices.
#include "compiler/fusion/BufferLayout.h"

using onnxc::kernel::Index;

namespace onnxc {

BufferLayout BufferLayout::getRowMajor(ArrayRef<int64_t> shape) {
  BufferLayout layout;
  for (auto [axis, size] : enumerate(shape))
    if (size > 1) layout.dimensions.push_back({axis, 1, size, true});
  layout.packDensely();
  return layout;
}

BufferLayout BufferLayout::getPanels(ArrayRef<int64_t> shape, int64_t width) {
  BufferLayout layout;
  layout.dimensions = {
      {1, width, shape[1] / width, true}, {0, 1, shape[0], true}, {1, 1, width, false}};
  layout.packDensely();
  return layout;
}

BufferLayout BufferLayout::fromAccess(const kernel::Access& access, ArrayRef<int64_t> order) {
  SmallVector<std::pair<int64_t, Dimension>> ranked;
  auto getRank = [&](const Index::Atom& atom) {
    const auto* found = llvm::find(order, atom.number);
    return atom.kind == Index::Atom::Loop && found != order.end() ? found - order.begin() : -1;
  };
  for (const auto& [axis, index, size] :
       enumerate(access.indices, access.buffer.getType().getShape())) {
    if (size == 1) continue;
    auto terms = to_vector(index.getTerms());
    llvm::sort(terms, [](const auto& a, const auto& b) {
      return std::abs(a.coefficient) < std::abs(b.coefficient);
    });
    // Loops that enumerate the axis exactly, as a mixed-radix number, become its dimensions.
    int64_t covered = 1;
    for (const auto& [atom, coefficient] : terms)
      covered =
          atom.kind == Index::Atom::Loop && coefficient == covered ? covered * (atom.max + 1) : 0;
    if (covered != size || index.getConstant() != 0) {
      // An axis that no loop walks stays just inside the axis before it.
      int64_t rank = !terms.empty()   ? getRank(terms[0].atom)
                     : ranked.empty() ? -1
                                      : std::min(ranked.back().first, std::ssize(order) - 2);
      ranked.push_back({rank, {axis, 1, size, true}});
      continue;
    }
    for (const auto& [atom, coefficient] : terms)
      ranked.push_back(
          {getRank(atom), {axis, coefficient, atom.max + 1, coefficient * (atom.max + 1) == size}});
  }
  llvm::stable_sort(ranked, llvm::less_first());
  BufferLayout layout;
  append_range(layout.dimensions, make_second_range(ranked));
  layout.packDensely();
  return layout;
}

void BufferLayout::packDensely() {
  int64_t stride = 1;
  for (Dimension& dimension : llvm::reverse(dimensions))
    dimension.stride = std::exchange(stride, stride * dimension.size);
}

void BufferLayout::padRows(int64_t lineElements, ArrayRef<bool> isSliced, bool avoidsConflicts) {
  int64_t conflictStride = 8 * lineElements;  // Its multiples map onto an eighth of the sets of L1.
  constexpr int64_t minAlignedRow = 96;       // Shorter rows gain more from being contiguous.
  constexpr int64_t maxUnpaddedSize = 2048;   // Such a buffer stays in L1 whatever its strides.
  if (getSize() <= maxUnpaddedSize) return;
  int64_t stride = 1;
  bool isInRow = true;
  for (Dimension& dimension : llvm::reverse(dimensions)) {
    bool endsRow = isInRow && dimension.axis != dimensions.back().axis;
    isInRow &= !endsRow;
    if (endsRow && stride >= minAlignedRow)
      stride = divideCeilSigned(stride, lineElements) * lineElements;
    if (avoidsConflicts && (endsRow || (dimension.isLeading && isSliced[dimension.axis])) &&
        stride % conflictStride == 0)
      stride += lineElements;
    dimension.stride = std::exchange(stride, stride * dimension.size);
  }
}

Index BufferLayout::flattenIndices(ArrayRef<Index> indices) const {
  Index flat;
  for (const Dimension& dimension : dimensions) {
    const Index& index = indices[dimension.axis];
    Index value = index / dimension.unit;
    if (!dimension.isLeading)
      value = value - index / (dimension.unit * dimension.size) * dimension.size;
    flat = flat + value * dimension.stride;
  }
  return flat;
}

int64_t BufferLayout::getSize() const {
  return dimensions.empty() ? 1 : dimensions[0].size * dimensions[0].stride;
}

SmallVector<int64_t> BufferLayout::getSizesAndStrides() const {
  auto logical = dimensions;
  llvm::sort(logical, [](const Dimension& a, const Dimension& b) {
    return std::tie(a.axis, b.unit) < std::tie(b.axis, a.unit);
  });
  SmallVector<int64_t> flat;
  for (const Dimension& dimension : logical) {
    if (!flat.empty() && flat.back() == dimension.size * dimension.stride) {
      flat.end()[-2] *= dimension.size;
      flat.back() = dimension.stride;
    } else {
      flat.append({dimension.size, dimension.stride});
    }
  }
  return flat;
}

}  // namespace onnxc
