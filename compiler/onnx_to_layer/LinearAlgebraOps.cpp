// Lowers matrix multiplications, Einsum and the determinant.
#include <map>

#include "compiler/onnx_to_layer/Node.h"

namespace onnxc::lower {
namespace {

Outputs lowerMatMul(Node& node) {
  return castTo(broadcastMatmul(node.getInput(0), node.getInput(1)), node.getType(0));
}

Outputs lowerGemm(Node& node) {
  Tensor a = node.getInput(0);
  Tensor b = node.getInput(1);
  require(a.rank() == 2 && b.rank() == 2, "expected matrices, not {} and {}", a.shape(), b.shape());
  Tensor y = matmul(node.getFlag("transA") ? matrixTranspose(a) : a,
                    node.getFlag("transB") ? matrixTranspose(b) : b);
  y = y * node.getFloat("alpha");
  if (!node.hasInput(2) || node.getFloat("beta") == 0) return y;
  return y + broadcastTo(node.getInput(2) * node.getFloat("beta"), y.shape());
}

/// A scale or zero point of the left operand may be a vector with a value per row.
Tensor broadcastPerRow(Tensor values) { return values.rank() == 1 ? unsqueeze(values, 1) : values; }

Tensor multiplyCentered(Node& node, Tensor lhs, Tensor rhs, size_t lhsZero, size_t rhsZero) {
  auto getZeroPoint = [&](size_t index) { return convert(node.getInput(index), lhs.element()); };
  return broadcastMatmul(
      node.hasInput(lhsZero) ? lhs - broadcastPerRow(getZeroPoint(lhsZero)) : lhs,
      node.hasInput(rhsZero) ? rhs - getZeroPoint(rhsZero) : rhs);
}

Outputs lowerMatMulInteger(Node& node) {
  return OnnxValue(multiplyCentered(node, node.getInput(0), node.getInput(1), 2, 3),
                   DataType::Int32);
}

Outputs lowerQLinearMatMul(Node& node) {
  Tensor sums = detach(toFloat(multiplyCentered(node, node.getInput(0), node.getInput(3), 2, 5)),
                       multiplyCentered(node, node.getFloatInput(0), node.getFloatInput(3), 2, 5));
  return quantize(sums * (broadcastPerRow(node.getInput(1)) * node.getInput(4)),
                  broadcastPerRow(node.getInput(6)), toFloat(broadcastPerRow(node.getInput(7))),
                  node.getType(7));
}

//===- Einsum ---------------------------------------------------------------------------------===//

IntVector removeLabels(IntArrayRef all, IntArrayRef subset) {
  return filter_to_vector(all, [&](int64_t label) { return !is_contained(subset, label); });
}

/// A tensor with a label for each axis: a letter, or a negative number within an ellipsis.
struct EinsumOperand {
  Tensor tensor;
  IntVector labels;

  int64_t findAxis(int64_t label) const { return llvm::find(labels, label) - labels.begin(); }
  IntVector findAxes(IntArrayRef subset) const {
    return map_to_vector(subset, [&](int64_t label) { return findAxis(label); });
  }
  IntVector getSizes(IntArrayRef subset) const {
    return selectDims(tensor.shape(), findAxes(subset));
  }

  /// Sums along the axes whose labels are not `needed`.
  EinsumOperand reduceTo(IntArrayRef needed) const {
    IntVector others = findAxes(removeLabels(labels, needed));
    return {sum(tensor, others), dropDims(labels, others)};
  }

  /// One axis for each group of labels.
  Tensor groupAxes(IntArrayRef first, IntArrayRef second, IntArrayRef third) const {
    Shape shape = {countElements(getSizes(second)), countElements(getSizes(third))};
    return reshape(transpose(tensor, findAxes(concatDims(first, second, third))),
                   concatDims(getSizes(first), shape));
  }
};

IntVector parseSubscripts(StringRef subscripts, int64_t ellipsisRank) {
  auto [before, after] = subscripts.split("...");
  IntVector middle = subscripts.contains("...") ? makeRange(-ellipsisRank, 0) : IntVector();
  require(all_of(before, llvm::isAlpha) && all_of(after, llvm::isAlpha),
          "the subscripts \"{}\" may contain only letters and one ellipsis", subscripts.str());
  return concatDims(IntVector(before.begin(), before.end()), middle,
                    IntVector(after.begin(), after.end()));
}

/// Leaves each label once, by taking diagonals, and drops the axes of size 1 that broadcast.
EinsumOperand normalizeOperand(EinsumOperand x, std::map<int64_t, int64_t>& sizes) {
  for (int64_t axis = x.tensor.rank() - 1; axis >= 0; --axis) {
    int64_t label = x.labels[axis];
    ShapeRef shape = x.tensor.shape();
    Builder& builder = x.tensor.builder();
    if (shape[axis] != sizes[label]) {
      require(shape[axis] == 1, "axis {} of the operand {} must have size 1 or {}", axis, shape,
              sizes[label]);
    } else if (x.findAxis(label) < axis) {
      x.tensor = select(equal(builder.iota(shape, axis), builder.iota(shape, x.findAxis(label))),
                        x.tensor, 0);
    } else {
      continue;
    }
    x = {sum(x.tensor, axis), dropDims(x.labels, axis)};
  }
  return x;
}

EinsumOperand contractOperands(EinsumOperand a, EinsumOperand b, IntArrayRef needed) {
  a = a.reduceTo(concatDims(needed, b.labels));
  b = b.reduceTo(concatDims(needed, a.labels));
  IntVector rows = removeLabels(a.labels, b.labels);
  IntVector columns = removeLabels(b.labels, a.labels);
  IntVector summed = removeLabels(a.labels, needed);
  IntVector batchLabels = removeLabels(a.labels, concatDims(rows, summed));
  Tensor y =
      matmul(a.groupAxes(batchLabels, rows, summed), b.groupAxes(batchLabels, summed, columns));
  return {reshape(y, concatDims(a.getSizes(concatDims(batchLabels, rows)), b.getSizes(columns))),
          concatDims(batchLabels, rows, columns)};
}

Outputs lowerEinsum(Node& node) {
  std::string equation = node.getString("equation");
  std::erase(equation, ' ');
  auto [left, right] = StringRef(equation).split("->");
  auto operandSubscripts = to_vector(llvm::split(left, ','));
  require(operandSubscripts.size() == node.inputs.size(),
          "the equation \"{}\" has {} operands, but the node has {} inputs", equation,
          operandSubscripts.size(), node.inputs.size());

  SmallVector<EinsumOperand> operands;
  std::map<int64_t, int64_t> sizes, counts;
  for (auto [subscripts, x] : zip(operandSubscripts, node.getAllInputs())) {
    operands.push_back({x, parseSubscripts(subscripts, x.rank() + 3 - std::ssize(subscripts))});
    require(std::ssize(operands.back().labels) == x.rank(),
            "the subscripts \"{}\" do not match the rank of {}", subscripts.str(), x.shape());
    for (auto [label, size] : zip(operands.back().labels, x.shape()))
      if (++counts[label] == 1 || sizes[label] == 1) sizes[label] = size;
  }
  IntVector result =
      parseSubscripts(right, sizes.empty() ? 0 : std::max<int64_t>(-sizes.begin()->first, 0));
  if (!equation.contains("->"))
    for (auto [label, count] : counts)
      if (label < 0 || count == 1) result.push_back(label);

  for (EinsumOperand& operand : operands) operand = normalizeOperand(operand, sizes);
  EinsumOperand y = operands[0];
  for (size_t next = 1; next < operands.size(); ++next) {
    IntVector needed = result;
    for (const EinsumOperand& later : ArrayRef(operands).drop_front(next + 1))
      needed.append(later.labels);
    y = contractOperands(y, operands[next], needed);
  }
  y = y.reduceTo(result);
  return transpose(y.tensor, y.findAxes(result));
}

//===- Det ------------------------------------------------------------------------------------===//

/// Gaussian elimination with partial pivoting. Each iteration removes one row and one column.
Outputs lowerDet(Node& node) {
  Tensor a = node.getInput(0);
  require(a.rank() >= 2 && a.dim(-1) == a.dim(-2), "expected square matrices, not {}", a.shape());
  int64_t row = a.rank() - 2;
  int64_t column = row + 1;
  Tensor y = node.builder.full(1, a.shape().drop_back(2));
  for (int64_t n = a.dim(-1); n > 0; --n) {
    Tensor best = argExtreme(Combiner::Max, abs(take(a, column, 0)), row);
    Tensor isBest = unsqueeze(oneHot(best, row, n), column);
    Tensor pivotRow = unsqueeze(sum(select(isBest, a, 0), row), row);
    Tensor others = sliceAxis(select(isBest, sliceAxis(a, row, 0, 1), a), row, 1, n - 1);
    Tensor pivot = sliceAxis(pivotRow, column, 0, 1);
    y = y * reshape(pivot, y.shape()) * select(equal(best, 0), 1, -1);
    Tensor multipliers = sliceAxis(others, column, 0, 1) / select(equal(pivot, 0), 1, pivot);
    a = sliceAxis(others - multipliers * pivotRow, column, 1, n - 1);
  }
  return y;
}

}  // namespace

Tensor broadcastMatmul(Tensor lhs, Tensor rhs) {
  require(lhs.rank() > 0 && rhs.rank() > 0, "cannot multiply {} by {}", lhs.shape(), rhs.shape());
  int64_t inner = rhs.dim(rhs.rank() == 1 ? 0 : -2);
  require(lhs.dim(-1) == inner, "cannot multiply {} by {}: {} ≠ {}", lhs.shape(), rhs.shape(),
          lhs.dim(-1), inner);
  if (rhs.rank() <= 2) {
    Tensor y = matmul(flatten(lhs, lhs.rank() - 1), flatten(rhs, 1));
    return reshape(y, concatDims(lhs.shape().drop_back(), rhs.shape().drop_front()));
  }
  if (lhs.rank() == 1) return broadcastMatmul(matrixTranspose(rhs), lhs);
  IntVector batch = broadcastShapes(lhs.shape().drop_back(2), rhs.shape().drop_back(2));
  return matmul(broadcastTo(lhs, concatDims(batch, lhs.shape().take_back(2))),
                broadcastTo(rhs, concatDims(batch, rhs.shape().take_back(2))));
}

OperatorGroup getLinearAlgebraOps() {
  return {"Linear algebra",
          {{"Det", lowerDet},
           {"Einsum", lowerEinsum, "Operands are multiplied from left to right"},
           {"Gemm", lowerGemm},
           {"MatMul", lowerMatMul},
           {"MatMulInteger", lowerMatMulInteger},
           {"QLinearMatMul", lowerQLinearMatMul}}};
}

}  // namespace onnxc::lower
