"""Random valid graphs, in the notation of graphs.py. A seed always gives the same one.

Shapes here are those of one row, so a node's axis is one more than the index into them.
"""

import math
import random
import re
from typing import NamedTuple

import numpy as np
from graphs import Graph

SIZES = [1, 2, 3, 3, 4, 5, 7, 8, 9, 16, 17, 33]
MAX_ROW_SIZE = 1500


class Value(NamedTuple):
    name: str
    shape: tuple


def replace_item(shape, axis, *sizes):
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def weight(*shape):
    return f"w({', '.join(map(str, shape))})"


class Maker(random.Random):
    """Each method of FAMILIES takes a value, adds nodes, and returns their result."""

    def __init__(self, seed):
        super().__init__(seed)
        self.lines, self.values = [], []

    def node(self, call, shape):
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {call}")
        return Value(name, tuple(shape))

    def size(self):
        return self.choice(SIZES)

    def axis(self, x):
        return self.randrange(len(x.shape))

    def reshape_to(self, x, rank):
        """`x` itself if it has this rank, or else its elements in a random shape that does."""
        if len(x.shape) == rank:
            return x
        left, shape = math.prod(x.shape), []
        for _ in range(rank - 1):
            shape.append(self.choice([n for n in range(1, 34) if left % n == 0]))
            left //= shape[-1]
        return self.node(f"Reshape({x.name}, c{[0, *shape, left]})", (*shape, left))

    def sample_broadcast_operand(self, x):
        """A weight or an earlier value that broadcasts to `x`."""
        fitting = [
            other.name
            for other in self.values
            if len(other.shape) == len(x.shape)
            and all(a in (1, b) for a, b in zip(other.shape, x.shape, strict=True))
        ]
        if fitting and self.random() < 0.6:
            return self.choice(fitting)
        sizes = [self.choice([1, size, size]) for size in x.shape]
        return weight(*sizes[self.randint(0, len(sizes)) :])

    def make_bounded(self, x):
        return self.node(f"Tanh({x.name})", x.shape).name

    def make_positive(self, name):
        return self.node(f"Add({self.node(f'Sigmoid({name})', ()).name}, c(0.5))", ()).name

    def function(self, x):
        anywhere = """Abs Neg Sin Cos Atan Asinh Erf Tanh Sigmoid Relu LeakyRelu Elu Selu Celu Mish
            Softplus Softsign Gelu Gelu<approximate="tanh"> HardSigmoid HardSwish Identity"""
        kind = self.choice(anywhere.split() + "Exp Sinh Cosh Tan Log Sqrt Reciprocal".split())
        operand = x.name
        if kind in ("Sin", "Cos"):  # Of a large number, they show only its rounding.
            operand = self.node(f"Asinh({x.name})", x.shape).name
        elif kind not in anywhere.split():
            operand = (
                self.make_bounded(x) if kind in "Exp Sinh Cosh Tan" else self.make_positive(x.name)
            )
        return self.node(f"{kind}({operand})", x.shape)

    def arithmetic(self, x):
        kind = self.choice("Add Add Sub Mul Mul Div Max Min Sum PRelu Pow".split())
        operands = [x.name, self.sample_broadcast_operand(x)]
        if kind == "Div":
            operands[1] = self.make_positive(operands[1])
        elif kind == "Pow":
            operands = [
                self.make_positive(x.name),
                self.choice(["c(2.0)", "c(-0.7)", self.make_bounded(x)]),
            ]
        elif kind != "PRelu":
            self.shuffle(operands)
        return self.node(f"{kind}({', '.join(operands)})", x.shape)

    def selection(self, x):
        if self.random() < 0.3:
            return self.node(f"Clip({x.name}, c(-0.3), c(0.4))", x.shape)
        test = self.node(f"{self.choice(['Less', 'Greater'])}({x.name}, c(0.123))", x.shape)
        return self.node(
            f"Where({test.name}, {self.sample_broadcast_operand(x)}, {x.name})", x.shape
        )

    def reshape(self, x):
        return self.reshape_to(x, self.choice([n for n in (1, 2, 3, 4) if n != len(x.shape)]))

    def transpose(self, x):
        order = self.sample(range(len(x.shape)), len(x.shape))
        call = f"Transpose<perm={[0, *(axis + 1 for axis in order)]}>({x.name})"
        return self.node(call, [x.shape[axis] for axis in order])

    def slice(self, x):
        axis, step = self.axis(x), self.choice([1, 1, 2, 3, -1, -2])
        start = self.randrange(x.shape[axis])
        end = self.randint(start + 1, x.shape[axis] + 1) if step > 0 else -99999
        call = f"Slice({x.name}, c[{start}], c[{end}], c[{axis + 1}], c[{step}])"
        return self.node(
            call, replace_item(x.shape, axis, len(range(x.shape[axis])[start:end:step]))
        )

    def concat(self, x):
        axis = self.axis(x)
        others = [
            v for v in self.values if replace_item(v.shape, axis) == replace_item(x.shape, axis)
        ]
        others = [v for v in others if len(v.shape) == len(x.shape)]
        parts = [x, *self.choices(others, k=self.randint(1, 2))]
        call = f"Concat<axis={axis + 1}>({', '.join(part.name for part in parts)})"
        return self.node(call, replace_item(x.shape, axis, sum(part.shape[axis] for part in parts)))

    def pad(self, x):
        mode = self.choice(["constant", "constant", "edge", "reflect"])
        low, high = ([self.randint(0, min(2, size - 1)) for size in x.shape] for _ in range(2))
        call = f'Pad<mode="{mode}">({x.name}, c{[0, *low, 0, *high]})'
        return self.node(call, np.sum([x.shape, low, high], 0).tolist())

    def tile(self, x):
        axis, copies = self.axis(x), self.randint(2, 3)
        repeats = [1, *replace_item([1] * len(x.shape), axis, copies)]
        kind = "Expand" if x.shape[axis] == 1 else "Tile"
        return self.node(
            f"{kind}({x.name}, c{repeats})", replace_item(x.shape, axis, x.shape[axis] * copies)
        )

    def gather(self, x):
        axis = self.axis(x)
        indices = [self.randrange(-x.shape[axis], x.shape[axis]) for _ in range(self.size())]
        call = f"Gather<axis={axis + 1}>({x.name}, c{indices})"
        return self.node(call, replace_item(x.shape, axis, len(indices)))

    def lookup(self, x):
        """The indices come from the input, in which nothing ties."""
        source = self.reshape_to(Value("x", self.values[0].shape), 2)
        best = self.node(f"ArgMax<axis=2, keepdims=0>({source.name})", ())
        width = self.size()
        call = f"Gather({weight(source.shape[1], width)}, {best.name})"
        return self.node(call, (source.shape[0], width))

    def scatter(self, x):
        h, axis = self.values[0], self.axis(self.values[0])
        best = self.node(f"ArgMax<axis={axis + 1}>(x)", ())
        updates = self.node(f"ReduceMean(h, c[{axis + 1}])", ())
        settings = f'axis={axis + 1}, reduction="{self.choice(["none", "add", "mul"])}"'
        return self.node(f"ScatterElements<{settings}>(h, {best.name}, {updates.name})", h.shape)

    def reduction(self, x):
        kind = self.choice("Sum Mean Max Min L1 L2 SumSquare LogSumExp".split())
        axes = self.sample(range(len(x.shape)), self.randint(1, len(x.shape)))
        keeps = len(axes) == len(x.shape) or self.random() < 0.6
        shape = [1 if at in axes else n for at, n in enumerate(x.shape) if keeps or at not in axes]
        call = f"Reduce{kind}<keepdims={int(keeps)}>({x.name}, c{[axis + 1 for axis in axes]})"
        return self.node(call, shape)

    def along(self, x):
        axis = self.axis(x) + 1
        calls = [
            f"Softmax<axis={axis}>({x.name})",
            f"LogSoftmax<axis={axis}>({x.name})",
            f"CumSum<reverse={self.randint(0, 1)}>({x.name}, c({axis}))",
        ]
        return self.node(self.choice(calls), x.shape)

    def normalization(self, x):
        kind = self.choice(["Layer", "RMS", "Batch", "Instance"])
        x = self.reshape_to(x, self.randint(2, 3)) if kind == "Instance" else x
        each, last = weight(x.shape[0]), weight(x.shape[-1])
        weights = {
            "Layer": [last, last],
            "RMS": [last],
            "Instance": [each, each],
            "Batch": [each, each, each, f"w+({x.shape[0]})"],
        }[kind]
        return self.node(
            f"{kind}Normalization<epsilon=0.01>({x.name}, {', '.join(weights)})", x.shape
        )

    def product(self, x):
        width = self.size()
        if len(x.shape) == 1:
            call = (
                f"Gemm<transB=1, alpha=0.5>({x.name}, {weight(width, *x.shape)}, {weight(width)})"
            )
            return self.node(call, [width])
        if self.random() < 0.3:
            call = f'Einsum<equation="...ik,...jk->...ij">({x.name}, {self.make_bounded(x)})'
            return self.node(call, (*x.shape[:-1], x.shape[-2]))
        if self.random() < 0.3:
            call = f"MatMul({weight(width, x.shape[-2])}, {x.name})"
            return self.node(call, (*x.shape[:-2], width, x.shape[-1]))
        return self.node(f"MatMul({x.name}, {weight(x.shape[-1], width)})", (*x.shape[:-1], width))

    def window(self, x):
        x = self.reshape_to(x, self.choice([2, 3, 3, 4]))
        kind = self.choice(["Conv", "Conv", "Conv", "ConvTranspose", "MaxPool", "AveragePool"])
        channels, *sizes = x.shape
        kernel_shape = [self.randint(1, min(3, size)) for size in sizes]
        strides = [self.choice([1, 1, 2]) for _ in sizes]
        low, high = (
            [self.randint(0, (count - 1 + side) // 2) for count in kernel_shape] for side in (0, 1)
        )
        settings = f"kernel_shape={kernel_shape}, strides={strides}, pads={low + high}"
        spans = list(zip(sizes, kernel_shape, strides, low, high, strict=True))
        shape = [(size + a + b - count) // step + 1 for size, count, step, a, b in spans]
        if kind.endswith("Pool"):
            return self.node(f"{kind}<{settings}>({x.name})", [channels, *shape])
        groups = self.choice([1, *(n for n in range(1, channels + 1) if channels % n == 0)])
        filters = self.choice([self.size(), self.size(), 40]) if groups == 1 else self.randint(1, 3)
        weights = weight(filters * groups, channels // groups, *kernel_shape)
        if kind == "ConvTranspose":
            weights = weight(channels, filters, *kernel_shape)
            shape = [(size - 1) * step + count - a - b for size, count, step, a, b in spans]
        call = (
            f"{kind}<group={groups}, {settings}>({x.name}, {weights}, {weight(filters * groups)})"
        )
        return self.node(call, [filters * groups, *shape])

    def resize(self, x):
        x = self.reshape_to(x, 3)
        scales, mode = self.choices([1.0, 2.0, 3.0], k=2), self.choice(["nearest", "linear"])
        call = f'Resize<mode="{mode}">({x.name}, , c{[1.0, 1.0, *scales]})'
        return self.node(call, np.multiply(x.shape, [1, *scales]).astype(int).tolist())

    def recurrence(self, x):
        x = self.reshape_to(x, 2)
        if x.shape[0] > 9:
            return x
        kind, gates = self.choice([("RNN", 1), ("GRU", 3), ("LSTM", 4)])
        direction, sides = self.choice([("forward", 1), ("reverse", 1), ("bidirectional", 2)])
        width = self.randint(1, 6)
        steps = self.node(f"Transpose<perm=[1, 0, 2]>({x.name})", ())
        weights = [weight(sides, gates * width, size) for size in (x.shape[1], width)]
        operands = ", ".join([steps.name, *weights, weight(sides, 2 * gates * width)])
        states = self.node(f'{kind}<hidden_size={width}, direction="{direction}">({operands})', ())
        return self.node(f"Transpose<perm=[2, 0, 1, 3]>({states.name})", (x.shape[0], sides, width))

    def attention(self, x):
        size = math.prod(x.shape)
        if lengths := [n for n in range(40, 130) if size % n == 0]:  # Long enough for blocks.
            shape = (1, length := self.choice(lengths), size // length)
            x = self.node(f"Reshape({x.name}, c{[0, *shape]})", shape)
        x = self.reshape_to(x, 3)
        keys = self.make_bounded(x)
        call = f"Attention<is_causal={self.randint(0, 1)}>({x.name}, {keys}, {x.name})"
        return self.node(call, x.shape) if x.shape[1] < 130 else x

    def branch(self, x):
        first, second = (f"{side}{len(self.lines)}" for side in "ab")
        test = self.node(f"Less({weight()}, c(0.0))", ())
        return self.node(
            f"""If({test.name}) <then_branch = t () => (float[] {first}) {{ {first} = Atan({x.name}) }},
                                 else_branch = e () => (float[] {second}) {{ {second} = Neg({x.name}) }}>""",
            x.shape,
        )

    FAMILIES = [
        *[function, arithmetic, product, window] * 3,
        *[selection, reshape, transpose, slice, concat, pad, tile, gather, lookup, scatter],
        *[reduction, along, normalization, resize, recurrence, attention, branch],
    ]

    def graph(self):
        row = [MAX_ROW_SIZE + 1]
        while math.prod(row) > MAX_ROW_SIZE / 3:
            row = [self.size() for _ in range(self.randint(1, 4))]
        self.values.append(Value("h", tuple(row)))
        for _ in range(self.randint(2, 12)):
            x = self.values[-1] if self.random() < 0.7 else self.choice(self.values)
            result = self.choice(self.FAMILIES)(self, x)
            if 0 < math.prod(result.shape) <= MAX_ROW_SIZE:
                self.values.append(result)
        # Whatever nothing reads yet joins the output, so that little is dead.
        words = " ".join(line.split("=", 1)[1] for line in self.lines)
        ends = [v for v in self.values[:-1] if not re.search(rf"\b{v.name}\b", words)]
        flat = [self.node(f"Flatten({v.name})", ()).name for v in [*ends, self.values[-1]]]
        return Graph(tuple(row), "\n".join([*self.lines, f"y = Concat<axis=1>({', '.join(flat)})"]))


def generate_graph(seed):
    return Maker(seed).graph()
