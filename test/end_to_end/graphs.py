"""Small graphs, of odd sizes, that between them use every operator that has a gradient.

A body computes `y` from `h`, which is the input times a weight, so that every operand's gradient
shows in some weight's. In a body, w(2, 3) is a weight of that shape, w+(3) a positive one,
c(0.5) a constant scalar and c[[0, 1]] a constant tensor.
"""

import ast
import re
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper


class Graph(NamedTuple):
    row: tuple
    body: str
    opset: int = 23
    mixes_rows: bool = False


def build(graph, batch="N"):
    """The model, with a symbolic or fixed batch. Its weights do not depend on that."""
    random = np.random.default_rng(0)
    initializers, constants = [], []

    def add_weight(match):
        values = random.normal(size=ast.literal_eval(f"[{match[2]}]")) / 2
        values = np.exp(values) if match[1] else values
        name = f"w{len(initializers)}"
        initializers.append(numpy_helper.from_array(values.astype(np.float32), name))
        return name

    def constant(match):
        values = np.array(ast.literal_eval(match[1]))
        values = values.astype(np.float32) if values.dtype.kind == "f" else values
        name = f"c{len(constants)}"
        value = numpy_helper.from_array(values)
        constants.append(onnx.helper.make_node("Constant", [], [name], value=value))
        return name

    row = ", ".join(map(str, graph.row))
    body = re.sub(r"\bw(\+?)\(([\d, ]*)\)", add_weight, f"h = Mul(x, w({row}))\n{graph.body}")
    body = re.sub(r"\bc(\([-\d.e]+\)|\[[-\d., \[\]]*\])", constant, body)
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": {graph.opset}, "ai.onnx.preview": 1]>
        graph (float[{batch}, {row}] x) => (float[] y) {{ {body} }}""")
    model.graph.initializer.extend(initializers)
    nodes = [*constants, *model.graph.node]
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return model


def for_each(operators, operand="h"):
    """A body that applies each operator to the operand, and joins the results."""
    calls = [call if "(" in call else f"{call}({operand})" for call in operators.split("; ")]
    lines = [f"r{at} = {call}\nf{at} = Flatten(r{at})" for at, call in enumerate(calls)]
    return (
        "\n".join(lines) + f"\ny = Concat<axis=1>({', '.join(f'f{i}' for i in range(len(calls)))})"
    )


POSITIVE = "e = Sigmoid(h) p = Add(e, c(1.0))\n"
INDICES = "t = ArgMax<axis=2>(x) u = ArgMin<axis=2>(x) i = Concat<axis=2>(t, u)\n"
SCATTERS = for_each(
    "; ".join(
        f'ScatterElements<axis=2, reduction="{kind}">(h, i, v)'
        for kind in ("none", "add", "mul", "max", "min")
    )
)
SEQUENCE = "s = Transpose<perm=[1, 0, 2]>(h)\n"
BATCH_FIRST = "\ny = Transpose<perm=[2, 0, 1, 3]>(o)"

GRAPHS = {
    "functions": Graph((7,), for_each("Abs; Neg; Exp; Sin; Cos; Sinh; Cosh; Asinh; Atan; Erf")),
    "domains": Graph(
        (7,),
        POSITIVE
        + for_each("Log(p); Sqrt(p); Reciprocal(p); Acosh(p); Asin; Acos; Atanh; Tan", "e"),
    ),
    "arithmetic": Graph(
        (3, 5),
        POSITIVE
        + for_each(
            "Add(h, w(5)); Sub(w(3, 1), h); Mul(h, h); Div(h, p); Div(w(), p); Max(h, w(5)); "
            "Min(h, w(5), e); Sum(h, e, p); Mean(h, e); Mod<fmod=1>(h, e)"
        ),
    ),
    "powers": Graph(
        (7,),
        POSITIVE
        + for_each("Pow(h, c(3.0)); Pow(p, c(-1.5)); Pow(p, c(0.3)); Pow(p, h); Pow(h, c(2))"),
    ),
    "choices": Graph(
        (7,),
        "m = Greater(x, c(0.0)) n = Neg(h) low = Min(n, c(-0.1))\n"
        + for_each("Where(m, h, w(7)); Clip(h, c(-0.2), c(0.3)); Cast<to=1>(h); CastLike(low, x)"),
    ),
    "rectifiers": Graph(
        (7,),
        for_each(
            "Relu; LeakyRelu; Elu; Selu; Celu; PRelu(h, w(7)); ThresholdedRelu<alpha=0.1>; Shrink"
        ),
    ),
    "gates": Graph(
        (7,),
        for_each(
            'Sigmoid; Tanh; Softplus; Softsign; Mish; Gelu; Gelu<approximate="tanh">; '
            "HardSigmoid<alpha=0.9>; HardSwish; Swish"
        ),
        24,
    ),
    "gates after products": Graph(
        (7,),
        """a = Gemm(h, w(7, 19), w(19)) b = Gelu(a) d = MatMul(b, w(19, 9)) e = Mish(d)
        f = MatMul(e, w(9, 5)) s = Sigmoid(f) g = Mul(f, s) k = MatMul(g, w(5, 3))
        t = Sigmoid(k) u = Mul(k, t) y = Concat<axis=1>(t, u)""",
    ),
    "softmax": Graph((3, 5), for_each("Softmax; Softmax<axis=1>; LogSoftmax; LogSoftmax<axis=1>")),
    "softmax-opset11": Graph((3, 5), for_each("Softmax; LogSoftmax<axis=2>"), 11),
    "views": Graph(
        (3, 5),
        "u = Unsqueeze(h, c[2]) a, b = Split<axis=2>(h, c[2, 3])\n"
        + for_each(
            "Reshape(h, c[0, 5, 3]); Transpose<perm=[0, 2, 1]>; Squeeze(u, c[2]); Identity; "
            "Expand(u, c[1, 1, 2, 1]); Tile(h, c[1, 2, 3]); Concat<axis=2>(b, a); Trilu; "
            "Slice(h, c[4, 0], c[0, 3], c[2, 1], c[-2, 2]); CenterCropPad<axes=[1, 2]>(h, c[6, 2])"
        ),
    ),
    "pads": Graph(
        (3, 5),
        "v = Tanh(w())\n"
        + for_each(
            'Pad(h, c[0, 1, -1, 0, 0, 2], v); Pad<mode="reflect">(h, c[0, 2, 1, 0, 0, 3]); '
            'Pad<mode="edge">(h, c[0, 2, 0, 0, 1, 1]); Pad<mode="wrap">(h, c[0, 0, 2, 0, 1, 1])'
        ),
    ),
    "blocks": Graph(
        (4, 2, 6),
        for_each(
            'DepthToSpace<blocksize=2>; DepthToSpace<blocksize=2, mode="CRD">; '
            "SpaceToDepth<blocksize=2>"
        ),
    ),
    "gathers": Graph(
        (3, 5),
        INDICES
        + "v, unused = TopK(h, c[3])\n"
        + for_each(
            "Gather<axis=2>(h, c[[4, -1], [0, 2]]); Gather(w(5, 3), i); Identity(v); "
            "GatherElements<axis=2>(h, i); GatherND<batch_dims=2>(h, t); OneHot(t, c(5), w(2))"
        ),
    ),
    "scatters": Graph(
        (3, 5),
        INDICES + "s = Slice(h, c[1], c[3], c[2]) v = Tanh(s)\n" + SCATTERS,
    ),
    "scatters-to-a-part": Graph(
        (3, 5),
        "t = Slice(x, c[0], c[2], c[1]) a = ArgMax<axis=2>(t) i = Concat<axis=2>(a, a) "
        "s = Slice(h, c[1, 1], c[3, 3], c[1, 2]) v = Tanh(s)\n" + SCATTERS,
        mixes_rows=True,
    ),
    "scatter-opset9": Graph(
        (3, 5),
        "t = ArgMax<axis=2>(x) v = ReduceSum<axes=[2]>(h) y = Scatter<axis=2>(h, t, v)",
        9,
    ),
    "writes": Graph(
        (3, 5),
        SEQUENCE
        + "v = Slice(s, c[0], c[2]) e = Exp(v) n = ScatterND(s, c[[2], [0]], e)\n"
        + for_each("Transpose<perm=[1, 0, 2]>(n)"),
    ),
    "caches": Graph(
        (3, 5),
        "v = Slice(h, c[1], c[3], c[1]) e = Exp(v) y = TensorScatter(h, e)",
        24,
    ),
    "reductions": Graph(
        (3, 5),
        POSITIVE
        + for_each(
            "ReduceSum; ReduceMean; ReduceMax; ReduceMin; ReduceProd; ReduceL1; ReduceL2; "
            "ReduceSumSquare; ReduceLogSumExp; ReduceLogSum(p, c[1, 2])",
            "h, c[1]",
        ),
    ),
    "running": Graph(
        (3, 5),
        for_each("CumSum(h, c(2)); CumSum<exclusive=1, reverse=1>(h, c(1)); CumProd(h, c(2))"),
        26,
    ),
    "losses": Graph(
        (5, 3),
        "t = ArgMax<axis=1, keepdims=0>(x)\n"
        + for_each(
            'NegativeLogLikelihoodLoss<reduction="none">(h, t); '
            'SoftmaxCrossEntropyLoss<reduction="none", ignore_index=2>(h, t, w(5))'
        ),
    ),
    "gemm": Graph(
        (7,),
        "a = Gemm<transB=1>(h, w(19, 7), w(19)) t = Transpose(a) "
        "y = Gemm<transA=1, alpha=0.5, beta=2.0>(t, w(19, 3), w(1, 3))",
    ),
    "rows that are padded": Graph(
        (101,), "a = Gemm(h, w(101, 99), w(99)) t = Softsign(a) y = Gemm<transB=1>(t, w(97, 99))"
    ),
    "products": Graph(
        (3, 3),
        for_each(
            "MatMul(h, w(3, 17)); MatMul(w(5, 3), h); MatMul(h, h); MatMul(h, w(3)); "
            'Einsum<equation="bij,jk,bkl->bli">(h, w(3, 3), h); Einsum<equation="...ii->...i">; Det'
        ),
    ),
    "conv1d": Graph(
        (3, 11),
        for_each(
            "Conv<strides=[2], pads=[1, 2], dilations=[2]>(h, w(5, 3, 3), w(5)); "
            'CausalConvWithState<activation="silu">(h, w(3, 1, 4), w(3))'
        ),
        27,
    ),
    "conv2d": Graph(
        (4, 7, 5),
        for_each(
            "Conv<group=2, pads=[1, 0, 2, 1], strides=[2, 1]>(h, w(6, 2, 3, 2), w(6)); "
            'Conv<group=4, auto_pad="SAME_LOWER">(h, w(4, 1, 2, 3)); Conv(h, w(17, 4, 1, 1))'
        ),
    ),
    "conv3d": Graph((2, 3, 5, 4), "y = Conv<pads=[1, 0, 1, 0, 1, 1]>(h, w(3, 2, 2, 3, 3), w(3))"),
    "transposed": Graph(
        (4, 3, 5),
        for_each(
            "ConvTranspose<strides=[2, 3], pads=[1, 0, 0, 1], output_padding=[1, 0]>"
            "(h, w(4, 3, 3, 2), w(3)); ConvTranspose<group=2, dilations=[2, 1]>(h, w(4, 1, 2, 2))"
        ),
    ),
    "strides with many channels": Graph(
        (2, 5, 4),
        "wide = Conv<strides=[2, 3], pads=[1, 0, 0, 1]>(h, w(48, 2, 3, 2))\n"
        + for_each(
            "ConvTranspose<strides=[2, 2], pads=[1, 1, 1, 1]>(wide, w(48, 3, 4, 4)); "
            "ConvTranspose<group=2, strides=[3, 1], dilations=[1, 2], output_padding=[2, 0]>"
            "(wide, w(48, 2, 2, 3))"
        ),
    ),
    "pools": Graph(
        (3, 7, 5),
        for_each(
            "MaxPool<kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 1]>; "
            "MaxPool<kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1, dilations=[2, 1]>; "
            "AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 0, 1], ceil_mode=1>; "
            "LpPool<kernel_shape=[2, 3], p=3>; GlobalAveragePool; GlobalMaxPool; GlobalLpPool"
        ),
    ),
    "unpool": Graph(
        (3, 6),
        "v, i = MaxPool<kernel_shape=[2], strides=[2]>(h) "
        "y = MaxUnpool<kernel_shape=[2], strides=[2]>(v, i)",
        mixes_rows=True,
    ),
    "columns": Graph((8, 6), "y = Col2Im(h, c[3, 4], c[2, 2])"),
    "resize": Graph(
        (2, 3, 5),
        for_each(
            'Resize<axes=[2, 3]>(h, , c[2.0, 1.5]); Resize<mode="linear">(h, , c[1., 1., 2., .7]); '
            'Resize<mode="cubic", antialias=1, axes=[3]>(h, , , c[3])'
        ),
    ),
    "upsample": Graph((2, 3, 5), 'y = Upsample<mode="linear">(h, c[1.0, 1.0, 2.0, 2.0])', 9),
    "grids": Graph(
        (1, 2, 3),
        "t = Squeeze(h, c[1]) n = Shape<end=1>(h) s = Concat<axis=0>(n, c[1, 3, 2]) "
        "g = AffineGrid(t, s)\n"
        + for_each(
            'GridSample; GridSample<mode="cubic", padding_mode="reflection">; '
            'GridSample<padding_mode="border", align_corners=1>',
            "h, g",
        ),
    ),
    "deformed": Graph(
        (2, 3, 4),
        "o = Conv(h, w(8, 2, 2, 2)) m = Conv(h, w(4, 2, 2, 2)) "
        "y = DeformConv(h, w(3, 2, 2, 2), o, w(3), m)",
    ),
    "regions": Graph(
        (2, 5, 5),
        "n = Shape<end=1>(h) k = Squeeze(n) i = Range(c(0), k, c(1)) s = Concat<axis=0>(n, c[4]) "
        "b = Add(w(4), c[0.7, 0.9, 3.1, 3.3]) r = Expand(b, s) "
        "y = RoiAlign<sampling_ratio=2, output_height=2>(h, r, i)",
        mixes_rows=True,
    ),
    "norms": Graph(
        (6, 5),
        for_each(
            "LayerNormalization(h, w(5), w(5)); LayerNormalization<axis=1>(h, w(6, 5)); "
            "RMSNormalization(h, w(5)); InstanceNormalization(h, w(6), w(6)); "
            "GroupNormalization<num_groups=2>(h, w(6), w(6)); LRN<size=3, alpha=0.5>; "
            "LpNormalization; LpNormalization<p=1, axis=1>; MeanVarianceNormalization<axes=[2]>"
        ),
    ),
    "batchnorm": Graph((3, 5), "y = BatchNormalization(h, w(3), w(3), w(3), w+(3))"),
    "attention": Graph(
        (5, 8),
        "k = MatMul(h, w(8, 4)) v = MatMul(h, w(8, 6)) m = Greater(c[1, 0, 1, 1, 0], c(0))\n"
        + for_each(
            "Attention<q_num_heads=4, kv_num_heads=2, is_causal=1>(h, k, v); "
            "Attention<q_num_heads=2, kv_num_heads=1, softcap=2.0>(h, k, v, m); "
            "Attention<q_num_heads=2, kv_num_heads=2>(h, h, v, w(5, 5))"
        ),
    ),
    "other-attention": Graph(
        (3, 4),
        "u = Unsqueeze(h, c[1]) b = MatMul(h, w(4, 2)) p = ArgMax<axis=2, keepdims=0>(x) "
        "cos = Tanh(w(4, 1)) sin = Tanh(w(4, 1))\n"
        + for_each(
            "ai.onnx.preview.FlexAttention(u, u, u); RotaryEmbedding<num_heads=2>(h, cos, sin, p); "
            "LinearAttention<q_num_heads=2, kv_num_heads=2>(h, h, h, , h, b)"
        ),
        27,
    ),
    "rnn": Graph(
        (5, 3),
        SEQUENCE
        + 'o = RNN<hidden_size=3, direction="reverse">(s, w(1, 3, 3), w(1, 3, 3), w(1, 6))'
        + BATCH_FIRST,
    ),
    "gru": Graph(
        (5, 3),
        for_each(
            "GRU<hidden_size=3, layout=1>(h, w(1, 9, 3), w(1, 9, 3), w(1, 18)); "
            "GRU<layout=1, linear_before_reset=1>(h, w(1, 6, 3), w(1, 6, 2), w(1, 12))"
        ),
    ),
    "lstm": Graph(
        (5, 3),
        SEQUENCE + "f = Slice(s, c[0], c[2]) t = Gather<axis=2>(x, c(0)) "
        "a = ArgMax<axis=1, keepdims=0>(t) b = Add(a, c(1)) n = Cast<to=6>(b) "
        'o, last, cell = LSTM<hidden_size=3, direction="bidirectional">'
        "(s, w(2, 12, 3), w(2, 12, 3), w(2, 24), n, f, f, w(2, 9)) "
        "r = ReverseSequence(s, b) e = Concat<axis=0>(last, cell, r) "
        "p = Transpose<perm=[1, 0, 2]>(e) q = Transpose<perm=[2, 0, 1, 3]>(o)\n"
        + for_each("Identity(p); Identity(q)"),
    ),
    "scan": Graph(
        (5, 3),
        """z = Gather<axis=1>(h, c(0)) m = Tanh(w(3, 3))
        last, y = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[1], body = b (s, t)
            => (next, out) { a = MatMul(s, m) e = Add(a, t) next = Tanh(e) out = Neg(next) }>(z, h)
        """,
    ),
    "loop": Graph(
        (3,),
        """m = Tanh(w(3, 3)) q = ReduceSum<keepdims=0>(m) p = Greater(q, c(-9.0))
        l = Loop<body = b (i, go, s) => (on, next) { on = Identity(go) next = MatMul(s, m) }>
            (c(4), , h)
        y = If<then_branch = t () => (a) { a = Tanh(l) },
               else_branch = e () => (d) { d = Neg(h) }>(p)
        """,
    ),
    "sequences": Graph(
        (3, 5),
        """s = SplitToSequence<axis=1>(h) t = SequenceErase(s, c(1)) a = SequenceAt(s, c(1))
        u = SequenceInsert(t, a, c(0)) v = SequenceMap<body = b (i) => (o) { o = Tanh(i) }>(u)
        k = SequenceConstruct(h, h) o = Optional(k) g = OptionalGetElement(o)\n"""
        + for_each("ConcatFromSequence<axis=2>(v); ConcatFromSequence<axis=1, new_axis=1>(g)"),
    ),
    "signals": Graph(
        (7, 2),
        "r = Slice(h, c[0], c[1], c[2])\n"
        + for_each("DFT; DFT<inverse=1>; DFT<onesided=1>(r); STFT(r, c(2), w(4))"),
    ),
    "dropout": Graph((7,), "y = Dropout(h, c(0.3))"),
    "dequantize": Graph(
        (7,), "s = Exp(w()) q = QuantizeLinear(x, c(0.1)) d = DequantizeLinear(q, s) y = Mul(d, h)"
    ),
}
