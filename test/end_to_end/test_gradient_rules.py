"""Gradients where PyTorch's differ from the plain derivative, and gradients that are not finite."""

import numpy as np
import onnx
import onnxc
import pytest
from conftest import compile_source
from onnx import numpy_helper
from small_models import build
from torch_metadata import add_calls, add_signature


def build_scaled(nodes, width=1, output_width=None):
    """`nodes` compute y from h = x · w, where w is all ones."""
    signature = f"g (float[N, {width}] x) => (float[N, {output_width or width}] y)"
    model = build(f"{signature} {{ h = Mul (x, w) {nodes} }}")
    model.graph.initializer.append(numpy_helper.from_array(np.ones(width, np.float32), "w"))
    return model


@pytest.fixture
def differentiate(compile_model):
    """The gradient of the mean of y with respect to w."""

    def differentiate(model, x):
        trainer = compile_model(model, "--loss", "output:y", "--batch", len(x))
        return trainer.grad({"x": np.float32(x)})["w"]

    return differentiate


@pytest.mark.parametrize("is_per_row", [False, True])
def test_untaken_branch_contributes_no_nan(is_per_row, differentiate):
    model = build_scaled("""
        least = ReduceMin <keepdims = 0> (h)
        zero = Constant <value = float {0}> ()
        is_positive = Greater (least, zero)
        y = If (is_positive) <
            then_branch = a () => (float[N, 1] u) { u = Sqrt (h) },
            else_branch = b () => (float[N, 1] v) { v = Neg (h) }>
    """)
    if is_per_row:
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
        np.testing.assert_allclose(differentiate(model, [[-3], [4]]), [2])
    np.testing.assert_allclose(differentiate(model, [[-3], [-5]]), [4])
    np.testing.assert_allclose(differentiate(model, [[4], [16]]), [1.5])


def test_untaken_branch_checks_no_index(compile_model):
    graph = """g (int64[N] x) => (float[N] y) <int64 size = {3}> {
        largest = ReduceMax <keepdims = 0> (x)
        fits = Less (largest, size)
        y = If (fits) <
            then_branch = a () => (float[N] u) { u = Gather (w, x) },
            else_branch = b () => (float[N] v) { i = Sub (x, size) v = Gather (w, i) }>
    }"""
    model = build(graph, w=(3,))
    trainer = compile_model(model, "--loss", "none", "--batch", 2)
    table = numpy_helper.to_array(model.graph.initializer[-1])
    np.testing.assert_equal(trainer.predict({"x": [4, 5]})["y"], table[1:])
    output = trainer.path.with_name("out.npz")
    assert "Gather" in trainer.on("predict", {"x": [4, 6]}, "-o", output, status=1).stderr


def test_deviation_of_constant_sample_has_no_gradient(differentiate):
    nodes = """
        axis = Constant <value = int64[1] {1}> ()
        mean = ReduceMean (h, axis)
        centred = Sub (h, mean)
        squares = Mul (centred, centred)
        variance = ReduceMean (squares, axis)
        y = Sqrt (variance)
    """
    gradient = differentiate(build_scaled(nodes, 2, 1), [[3, 3], [2, 6]])
    np.testing.assert_allclose(gradient, [-0.5, 1.5])


def test_log_of_sigmoid_does_not_underflow(differentiate):
    model = build_scaled("s = Sigmoid (h) y = Log (s)")
    np.testing.assert_allclose(differentiate(model, [[-200]]), [-200])


@pytest.mark.parametrize(
    "nodes",
    [
        "y = DequantizeLinear (q, scale)",
        "t = Flatten (q) y = DequantizeLinear (t, scale)",
        """one = Constant <value = uint8[1, 1] {1}> ()
           sum = MatMulInteger (q, one) f = Cast <to = 1> (sum) y = Mul (f, scale)""",
    ],
    ids=["pair", "view", "integer matmul"],
)
def test_quantization_passes_gradient_unless_it_saturates(nodes, differentiate):
    model = build_scaled(
        f"scale = Constant <value = float {{0.5}}> () q = QuantizeLinear (h, scale) {nodes}"
    )
    np.testing.assert_allclose(differentiate(model, [[-1], [1.1], [127.5], [200]]), [128.6 / 4])


def test_deleted_detach_stops_gradient(differentiate):
    model = add_signature(build_scaled("y = Div (h, h)"), ["w"])
    add_calls(model, h="mul(%x, %p_w)", y="div(%h, %detach)")
    np.testing.assert_allclose(differentiate(model, [[2]]), [1])


def test_clamp_passes_gradient_at_its_bound(differentiate):
    model = build_scaled("low = Constant <value = float {2}> () y = Clip (h, low)")
    np.testing.assert_equal(differentiate(add_calls(model, y="clamp(%h, 2)"), [[2], [1]]), [1])


def test_padding_row_has_no_gradient(compile_model):
    model = build("g (int64[N] x) => (float[N, 1] y) { y = Gather (w, x) }", w=(3, 1))
    trainer = compile_model(add_calls(model, y="embedding(%p_w, %x, 1)"), "--loss", "output:y")
    np.testing.assert_equal(trainer.grad({"x": [0, 1, 1, 2]})["w"], [[0.25], [0], [0.25]])


@pytest.mark.one_target
def test_gradient_of_frequent_row_is_accurate(compile_model):
    model = build("g (int64[N, 100000] x) => (float[N, 100000] y) { y = Gather (w, x) }", w=(2,))
    trainer = compile_model(model, "--loss", "output:y", "--batch", 30)
    gradient = trainer.grad({"x": np.ones((30, 100000), np.uint8)})["w"]
    np.testing.assert_allclose(gradient, [0, 1], rtol=1e-3)


def test_class_axis_is_that_of_final_convolution(compile_model):
    model = build("g (float[N, 2, 3] x) => (float[N, 2, 3] y) { y = Conv (x, w) }", w=(2, 2, 1))
    data = {"x": np.zeros((1, 2, 3), np.float32), "target": np.zeros((1, 3), np.int64)}
    loss = compile_model(model, "--loss", "cross-entropy").eval(data)["loss"]
    assert loss == pytest.approx(np.log(2))


@pytest.mark.parametrize("form", ["library", pytest.param("source", marks=pytest.mark.one_target)])
def test_non_finite_update_is_rejected(form, compile_library, tmp_path):
    graph = """g (float[N, 20] x) => (float[N, 19] y) {
        h = MatMul (x, w)
        a = Abs (h)
        y = Sqrt (a)
    }"""
    model = build(graph, w=(20, 19))
    onnx.checker.check_model(model)
    if form == "source":
        trainer = compile_source(model, tmp_path, "--loss", "l1", "--batch", 2)
    else:
        trainer = onnxc.Trainer(compile_library(model, loss="l1", batch=2))
    initial = trainer.read("w")
    x, target = np.ones((2, 20), np.float32), -np.ones((2, 19), np.float32)
    with pytest.raises(onnxc.Error, match="not finite"):
        trainer.step(0 * x, target)  # The loss is 1, and the derivative of Sqrt is infinite.
    np.testing.assert_equal(trainer.read("w"), initial)

    trainer.step(x, target)  # AdamW's first step moves each weight by the learning rate.
    np.testing.assert_allclose(np.abs(trainer.read("w") - initial), 1e-3, rtol=0.01)
