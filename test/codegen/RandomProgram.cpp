// Grows a program one op at a time, mostly on its latest values, so that chains fuse.
#include "test/codegen/RandomProgram.h"

#include <random>

#include "dialects/layer/Module.h"
#include "dialects/layer/Tensor.h"

using namespace onnxc::layer;

namespace onnxc::test {
namespace {

class Generator {
 public:
  Generator(ModuleOp module, unsigned seed, int64_t maxElements)
      : module(module),
        random(seed),
        maxElements(maxElements),
        ops(module.getBodyRegion()),
        builder(ops, module.getLoc()) {}

  void run() {
    auto program = ops.create<func::FuncOp>(builder.loc, "predict", ops.getFunctionType({}, {}));
    setProgramKind(program, ProgramKind::Predict);
    ops.setInsertionPointToEnd(program.addEntryBlock());
    do {
      Shape shape;
      for (int64_t rank = sampleInteger(1, 4); rank > 0; --rank) shape.push_back(sampleSize());
      if (countElements(shape) <= maxElements) readNewGlobal(shape);
    } while (values.empty());

    for (int64_t steps = sampleInteger(4, 16); steps > 0; --steps) {
      Tensor next = appendOp(sampleInteger(0, 3) ? values.back() : sampleOne(values));
      if (next && next.size() <= maxElements) values.push_back(next);
    }
    for (Tensor value : values)
      if (value.value() == values.back().value() || sampleInteger(0, 5) == 0)
        builder.write(declareRandomGlobal(value.shape(), Element::F32, Role::Output), value);
    for (auto [global, old] : SmallVector(parameters))
      if (sampleInteger(0, 1))
        builder.write(global,
                      sampleInteger(0, 3) ? old - 0.5 * sampleSameSize(old) : sampleSameSize(old));
    ops.create<func::ReturnOp>(builder.loc);
  }

 private:
  int64_t sampleInteger(int64_t min, int64_t max) {
    return min + static_cast<int64_t>(random() % (max - min + 1));
  }
  template <typename T>
  T sampleOne(const SmallVector<T>& choices) {
    return choices[sampleInteger(0, std::ssize(choices) - 1)];
  }
  int64_t sampleSize() {
    return sampleInteger(0, 1) ? sampleInteger(1, 9)
                               : sampleOne<int64_t>({12, 16, 17, 24, 32, 35, 48, 64, 128, 600});
  }
  int64_t sampleAxis(Tensor x) { return sampleInteger(0, x.rank() - 1); }
  Axes sampleAxes(Tensor x) {
    int64_t requiredAxis = sampleAxis(x);
    Axes axes;
    for (int64_t axis : makeRange(0, x.rank()))
      if (axis == requiredAxis || sampleInteger(0, 2) == 0) axes.push_back(axis);
    return axes;
  }
  IntVector sampleIntegers(int64_t count, int64_t min, int64_t max) {
    return map_to_vector(makeRange(0, count), [&](int64_t) { return sampleInteger(min, max); });
  }

  GlobalOp declareRandomGlobal(ShapeRef shape, Element element, Role role, int64_t limit = 2) {
    Array initial(shape, element);
    for (Scalar& value : initial.values)
      value = element == Element::F32
                  ? Scalar{.floating = static_cast<double>(sampleInteger(-1024, 1024)) / 1024}
                  : Scalar{.integer = sampleInteger(0, limit - 1)};
    return declareInitializedGlobal(module, role, initial);
  }

  Tensor readNewGlobal(ShapeRef shape) {
    bool isParameter = sampleInteger(0, 2) > 0;
    GlobalOp global =
        declareRandomGlobal(shape, Element::F32, isParameter ? Role::Parameter : Role::Input);
    Tensor value = builder.read(global);
    if (isParameter) parameters.emplace_back(global, value);
    values.insert(values.begin(), value);
    return value;
  }

  /// Usually an existing value with as many elements, in this shape.
  Tensor sampleSameSize(Tensor x) {
    auto candidates =
        filter_to_vector(values, [&](Tensor value) { return value.size() == x.size(); });
    return candidates.empty() || sampleInteger(0, 4) == 0
               ? readNewGlobal(x.shape())
               : reshape(sampleOne(candidates), x.shape());
  }

  Tensor sampleIndices(int64_t limit) {
    return builder.read(declareRandomGlobal(sampleIntegers(sampleInteger(0, 2), 1, 9), Element::I64,
                                            Role::Input, limit));
  }

  Tensor appendOp(Tensor x) {
    if (x.rank() == 0 || x.rank() > 5) return reshape(x, {x.size()});
    int64_t axis = sampleAxis(x);
    switch (sampleInteger(0, 18)) {
      case 0:
        return sampleOne<Tensor>({tanh(x), sigmoid(x), relu(x), erf(x), sin(x), cos(x),
                                  sqrt(x * x + 1), log1p(abs(x)), -x});
      case 1:
      case 2:
        return sampleOne<Tensor>({x + sampleSameSize(x), tanh(x) * sampleSameSize(x),
                                  maximum(x, sampleSameSize(x)), x - sampleSameSize(x) * 0.5});
      case 3: return x + broadcastInDim(readNewGlobal(x.dim(axis)), x.shape(), axis);
      case 4: return appendSelect(x, axis);
      case 5: return appendReshape(x, axis);
      case 6: {
        IntVector order = makeRange(0, x.rank());
        std::shuffle(order.begin(), order.end(), random);
        return transpose(x, order);
      }
      case 7: return reverse(x, sampleAxes(x));
      case 8: {
        int64_t start = sampleInteger(0, x.dim(axis) / 2);
        int64_t stride = sampleInteger(1, 2);
        return sliceAxis(x, axis, start,
                         sampleInteger(1, (x.dim(axis) - start + stride - 1) / stride), stride);
      }
      case 9: {
        IntVector starts = sampleIntegers(x.rank(), 0, 1);
        IntVector steps = sampleIntegers(x.rank(), 1, sampleInteger(1, 2));
        Shape shape = sampleIntegers(x.rank(), 1, 2);
        for (auto [size, inner, start, stride] : zip(shape, x.shape(), starts, steps))
          size += start + (inner - 1) * stride;
        return pad(x, 0.25, shape, starts, steps);
      }
      case 10: return concat({x, sampleSameSize(x), sliceAxis(x, axis, 0, 1)}, axis);
      case 11: return appendReduction(x, sampleAxes(x));
      case 12: return appendSoftmax(x, sampleAxes(x));
      case 13: return gather(x, sampleIndices(x.dim(axis)), axis);
      case 14: {
        Tensor at = sampleIndices(x.dim(axis));
        return scatter(sampleOne<Combiner>({Combiner::Add, Combiner::Max, Combiner::Replace}), x,
                       at, sampleSameSize(gather(x, at, axis)), axis);
      }
      case 15: return appendPooling(x);
      case 16: return appendConv(x);
      default: return appendMatmul(x);
    }
  }

  Tensor appendSelect(Tensor x, int64_t axis) {
    Tensor flags = builder.read(declareRandomGlobal(x.shape(), Element::Bool, Role::Input));
    Tensor early =
        builder.iota(x.shape(), axis, sampleInteger(0, 1) ? Element::F32 : Element::I64) < 3;
    Tensor any = broadcastInDim(reduce(Combiner::Max, flags & early, axis), x.shape(),
                                dropDims(makeRange(0, x.rank()), axis));
    return select(sampleOne<Tensor>({flags, early, any}), x, sampleSameSize(x));
  }

  Tensor appendReshape(Tensor x, int64_t axis) {
    Shape shape(x.shape());
    if (axis + 1 < x.rank() && sampleInteger(0, 1))
      shape = replaceDim(dropDims(shape, axis + 1), axis, x.dim(axis) * x.dim(axis + 1));
    int64_t part = sampleInteger(1, shape[axis]);
    while (shape[axis] % part != 0) --part;
    return reshape(x, replaceDim(shape, axis, {part, shape[axis] / part}));
  }

  static Tensor computeScaledSum(Tensor x, AxesRef axes) {
    return sum(x, axes) / std::sqrt(countElements(selectDims(x.shape(), axes)));
  }

  Tensor appendReduction(Tensor x, AxesRef axes) {
    return sampleInteger(0, 1)
               ? tanh(computeScaledSum(x, axes))
               : reduce(sampleInteger(0, 1) ? Combiner::Max : Combiner::Min, x, axes);
  }

  static Tensor appendSoftmax(Tensor x, AxesRef axes) {
    auto broadcastRow = [&](Tensor row) {
      return broadcastInDim(row, x.shape(), dropDims(makeRange(0, x.rank()), axes));
    };
    Tensor exponentials = exp(x - broadcastRow(reduce(Combiner::Max, x, axes)));
    return exponentials / broadcastRow(sum(exponentials, axes)) + x;
  }

  Tensor appendMatmul(Tensor x) {
    int64_t columns = sampleSize();
    if (x.rank() < 2 || x.size() / std::min(x.dim(-1), x.dim(-2)) * columns > maxElements)
      return {};
    Tensor rhs = sampleInteger(0, 3) ? readNewGlobal(replaceDim(dropDims(x.shape(), x.rank() - 2),
                                                                x.rank() - 2, {x.dim(-1), columns}))
                                     : Tensor();
    if (!rhs && x.size() / x.dim(-1) * x.dim(-2) > maxElements) return {};
    Tensor y =
        tanh(matmul(x, rhs ? rhs : matrixTranspose(sampleSameSize(x))) / std::sqrt(x.dim(-1)));
    // Its two gradients read the same buffers in other orders.
    if (rhs && sampleInteger(0, 1))
      values.push_back(matmul(matrixTranspose(x), y) / std::sqrt(x.dim(-2)));
    return rhs && sampleInteger(0, 1) ? matmul(y, matrixTranspose(rhs)) / std::sqrt(columns) : y;
  }

  struct Windows {
    IntVector positions, taps, strides, dilations, pads;
  };

  std::optional<Windows> sampleWindows(IntArrayRef sizes, int64_t maxPad) {
    auto count = std::ssize(sizes);
    Windows w{{},
              sampleIntegers(count, 1, 3),
              sampleIntegers(count, 1, sampleInteger(1, 3)),
              sampleIntegers(count, 1, sampleInteger(1, 2)),
              sampleIntegers(count, -maxPad / 2, maxPad)};
    for (auto [size, tap, stride, dilation, before] :
         zip(sizes, w.taps, w.strides, w.dilations, w.pads)) {
      int64_t span = size + before + sampleInteger(0, maxPad) - (tap - 1) * dilation - 1;
      if (span < 0 || size + before < 1) return std::nullopt;
      w.positions.push_back(span / stride + 1);
    }
    return w;
  }

  Tensor appendPooling(Tensor x) {
    auto w = sampleWindows(x.shape().take_back(sampleInteger(1, 2)), 0);
    if (!w) return {};
    Tensor windows = unfold(x, w->positions, w->taps, w->strides, w->dilations);
    return sampleInteger(0, 1) ? appendReduction(windows, makeRange(x.rank(), windows.rank()))
                               : fold(tanh(windows), x.shape(), w->strides, w->dilations);
  }

  /// Most random convolutions are too small or too odd for Winograd's method.
  Tensor appendWinogradConv() {
    IntVector pads = sampleIntegers(2, 0, 2);
    Tensor x = readNewGlobal({sampleInteger(2, 3), sampleOne<int64_t>({32, 35, 48}),
                              sampleInteger(8, 13), sampleInteger(8, 13)});
    IntVector positions{x.dim(2) + pads[0] - sampleInteger(0, 2),
                        x.dim(3) + pads[1] - sampleInteger(0, 2)};
    return appendConv(x, {positions, {3, 3}, {1, 1}, {1, 1}, pads}, 1,
                      sampleOne<int64_t>({32, 37}));
  }

  Tensor appendConv(Tensor x) {
    if (sampleInteger(0, 5) == 0) return appendWinogradConv();
    if (x.rank() < 3 || x.dim(1) > 64) return {};
    auto w = sampleWindows(x.shape().drop_front(2), 2);
    int64_t groups = sampleOne<int64_t>({1, 1, x.dim(1), x.dim(1) % 2 ? 1 : 2});
    int64_t filters =
        groups * (groups == 1 ? std::min<int64_t>(sampleSize(), 48) : sampleInteger(1, 2));
    if (!w || x.dim(0) * filters * countElements(w->positions) > maxElements) return {};
    return appendConv(x, *w, groups, filters);
  }

  Tensor appendConv(Tensor x, const Windows& w, int64_t groups, int64_t filters) {
    ConvGeometry geometry{w.strides, w.dilations, w.pads, groups};
    Tensor weights = readNewGlobal(concatDims({filters, x.dim(1) / groups}, w.taps));
    Tensor y = tanh(conv(ConvRole::Forward, x, weights,
                         concatDims({x.dim(0), filters}, w.positions), geometry) /
                    std::sqrt(countElements(weights.shape().drop_front())));
    if (sampleInteger(0, 1))
      values.push_back(conv(ConvRole::WeightGradient, x, y, weights.shape(), geometry) /
                       std::sqrt(countElements(dropDims(y.shape(), 1))));
    return sampleInteger(0, 1) ? y
                               : conv(ConvRole::InputGradient, y, weights, x.shape(), geometry) /
                                     std::sqrt(filters);
  }

  ModuleOp module;
  std::mt19937 random;
  int64_t maxElements;
  OpBuilder ops;
  layer::Builder builder;
  SmallVector<Tensor> values;
  SmallVector<std::pair<GlobalOp, Tensor>> parameters;
};

}  // namespace

GlobalOp declareInitializedGlobal(ModuleOp module, Role role, const Array& initial) {
  std::string name = "g" + std::to_string(range_size(module.getOps<GlobalOp>()));
  GlobalOp global = declareGlobal(module, name, name, role, initial.shape, initial.element);
  global.setInitialAttr(initial.toAttribute(module.getContext()));
  global->moveBefore(&module.front());
  return global;
}

OwningOpRef<ModuleOp> generateProgram(MLIRContext& context, unsigned seed, int64_t maxElements) {
  context.loadDialect<func::FuncDialect, LayerDialect>();
  OwningOpRef module = ModuleOp::create(UnknownLoc::get(&context));
  Generator(*module, seed, maxElements).run();
  eraseDeadOps(*module);
  return module;
}

}  // namespace onnxc::test
