// A correlation is the transpose of multiplying two polynomials, which takes one product at each of
// six points. The transforms evaluate polynomials at those points, or interpolate between them.
#include "codegen/cpu/Winograd.h"

#include <map>

using namespace onnxc::layer;

namespace onnxc::cpu::winograd {
namespace {

using Matrix = SmallVector<SmallVector<double>>;

// The sixth point is infinity. Points near 1 on either side keep the transforms well conditioned.
constexpr std::array<double, patchSide - 1> points{0, 0.625, -0.625, 1.5, -1.5};

/// The coefficients of Π (x − p) over all points but `skipped`, lowest first.
SmallVector<double> expandRoots(size_t skipped) {
  SmallVector<double> coefficients(patchSide);
  coefficients[0] = 1;
  for (auto [number, point] : enumerate(points))
    for (int64_t power = patchSide - 1; power >= 0 && number != skipped; --power)
      coefficients[power] = (power ? coefficients[power - 1] : 0) - point * coefficients[power];
  return coefficients;
}

/// Evaluates a polynomial of `terms` coefficients at each point. If `isNormalized`, it also divides
/// by what `getInterpolationMatrix` leaves out, so that only the few weights pay for that.
Matrix getEvaluationMatrix(int64_t terms, bool isNormalized) {
  Matrix rows(patchSide, SmallVector<double>(terms));
  for (auto [row, point] : zip(rows, points)) {
    double value = 1;
    for (double other : points)
      if (isNormalized && other != point) value /= point - other;
    for (double& entry : row) entry = std::exchange(value, value * point);
  }
  rows.back().back() = 1;
  return rows;
}

Matrix getInterpolationMatrix() { return map_to_vector(seq<size_t>(patchSide), expandRoots); }

Matrix matrixTranspose(const Matrix& rows) {
  Matrix columns(rows[0].size());
  for (const auto& row : rows)
    for (auto [column, entry] : zip(columns, row)) column.push_back(entry);
  return columns;
}

/// Terms whose weights differ from row to row only by a common factor or a sign. The points come in
/// pairs ±p, so those are the even and the odd powers, or the values at each pair of points.
using TermGroups = SmallVector<SmallVector<size_t, 3>>;
const TermGroups byParity{{0, 2, 4}, {1, 3, 5}};
const TermGroups byPair{{0}, {1, 2}, {3, 4}, {5}};

Tensor addScaled(Tensor sum, Tensor x, double weight) {
  return sum ? sum + x * weight : x * weight;
}

/// matrix · vector, with the sum of each group of terms computed once.
SmallVector<Tensor> multiplyVector(const Matrix& matrix, ArrayRef<Tensor> vector,
                                   const TermGroups& groups) {
  std::map<SmallVector<std::pair<size_t, float>>, Tensor> sums;
  return map_to_vector(matrix, [&](ArrayRef<double> weights) {
    Tensor result;
    for (ArrayRef<size_t> all : groups) {
      auto terms =
          filter_to_vector(all, [&](size_t i) { return i < vector.size() && weights[i] != 0; });
      if (terms.empty()) continue;
      std::ranges::stable_partition(terms, [&](size_t i) { return weights[i] == 1; });
      double scale = weights[terms[0]];
      auto ratios = map_to_vector(
          terms, [&](size_t i) { return std::pair(i, static_cast<float>(weights[i] / scale)); });
      Tensor& sum = sums[{ratios.begin(), ratios.end()}];
      if (!sum)
        for (auto [i, ratio] : ratios) sum = addScaled(sum, vector[i], ratio);
      result = addScaled(result, sum, scale);
    }
    return result;
  });
}

/// matrix · square · matrixᵀ, for a square of tensors listed row by row. Written out term by term,
/// it fuses into one kernel that keeps the square in registers.
Tensor transformSquare(const Matrix& matrix, SmallVector<Tensor> square, const TermGroups& groups) {
  size_t side = matrix[0].size();
  // Each round transforms the rows and leaves them as columns.
  for (int round = 0; round < 2; ++round) {
    size_t rows = square.size() / side;
    SmallVector<Tensor> next(rows * matrix.size());
    for (size_t row = 0; row < rows; ++row)
      for (auto [column, value] :
           enumerate(multiplyVector(matrix, ArrayRef(square).slice(row * side, side), groups)))
        next[column * rows + row] = value;
    square = std::move(next);
  }
  return stack(square, 1);
}

Tensor transformToPoints(const Matrix& matrix, Tensor x) {
  SmallVector<Tensor> square;
  for (int64_t row : seq(x.dim(-2))) {
    Tensor vector = take(x, x.rank() - 2, row);
    for (int64_t column : seq(x.dim(-1))) square.push_back(take(vector, vector.rank() - 1, column));
  }
  return transformSquare(matrix, square, byParity);
}

Tensor transformFromPoints(const Matrix& matrix, Tensor sums) {
  Tensor all = transformSquare(
      matrix, map_to_vector(seq(sums.dim(1)), [&](int64_t i) { return take(sums, 1, i); }), byPair);
  auto side = std::ssize(matrix);
  return reshape(moveAxis(all, 1, all.rank() - 1),
                 concatDims(dropDims(all.shape(), 1), {side, side}));
}

}  // namespace

bool isProfitable(ConvOp op, int64_t lanes) {
  auto [x, w, y] = getConvShapes(op);
  auto isOne = [](int64_t value) { return value == 1; };
  if (w.drop_front(2) != IntArrayRef{3, 3} || op.getGroups() != 1 ||
      !all_of(op.getStrides(), isOne) || !all_of(op.getDilations(), isOne))
    return false;
  // In multiply-adds. Moving one transformed value to memory and back takes a vector's and a half.
  int64_t moveCost = 3 * lanes / 2;
  int64_t tiles = y[0] * divideCeilSigned(y[2], tileSide) * divideCeilSigned(y[3], tileSide);
  int64_t pairs = w[0] * w[1];
  int64_t cost =
      patchSide * patchSide * (tiles * pairs + moveCost * (tiles * (w[0] + w[1]) + 2 * pairs));
  return 4 * cost < 3 * countElements(y) * 9 * w[1];
}

Tensor transformInput(Tensor patches) {
  return transformToPoints(getInterpolationMatrix(), patches);
}
Tensor transformFilter(Tensor taps) {
  return transformToPoints(getEvaluationMatrix(3, true), taps);
}
Tensor transformGradient(Tensor tiles) {
  return transformToPoints(getEvaluationMatrix(tileSide, false), tiles);
}
Tensor recoverOutput(Tensor sums) {
  return transformFromPoints(matrixTranspose(getEvaluationMatrix(tileSide, false)), sums);
}
Tensor recoverFilter(Tensor sums) {
  return transformFromPoints(matrixTranspose(getEvaluationMatrix(3, true)), sums);
}

}  // namespace onnxc::cpu::winograd
