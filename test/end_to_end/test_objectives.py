"""Each loss and optimizer against PyTorch's numbers, and the steps that must change nothing."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import Graph, build
from onnx import numpy_helper
from oracle import Oracle, assert_close

TORCH = np.load(Path(__file__).with_name("recorded") / "objectives.npz")


def linear(ending="y = Identity(z)", output="float[N, 4]"):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21]>
        graph (float[N, 3] x) => ({output} y) {{ z = MatMul(x, w) {ending} }}""")
    model.graph.initializer.append(numpy_helper.from_array(TORCH["w"], "w"))
    return model


def expected(name):
    return {"loss": TORCH[f"{name}.loss"], "w": TORCH[f"{name}.w"]}


@pytest.mark.parametrize(
    ("name", "target", "flags"),
    [
        ("cross-entropy", "labels", ["cross-entropy"]),
        ("smoothed", "labels", ["cross-entropy", "--label-smoothing", 0.2]),
        ("bce", "shares", ["bce"]),
        ("kl", "shares", ["kl"]),
        ("mse", "real", ["mse"]),
        ("l1", "real", ["l1"]),
        ("huber", "real", ["huber"]),
    ],
)
def test_loss(name, target, flags, compile_model):
    trainer = compile_model(linear(), "--batch", 9, "--loss", *flags)
    assert_close(trainer.grad({"x": TORCH["x"], "target": TORCH[target]}), expected(name), 1e-5)


@pytest.mark.parametrize(
    ("ending", "name", "target"),
    [
        ("y = Softmax(z)", "cross-entropy", "labels"),
        ("t = Transpose(z) s = LogSoftmax<axis=0>(t) y = Transpose(s)", "cross-entropy", "labels"),
        ("s = Sigmoid(z) c = Cast<to=1>(s) y = Flatten(c)", "bce", "shares"),
    ],
)
def test_final_activation_chooses_loss_and_is_not_applied_twice(ending, name, target):
    oracle = Oracle(linear(ending), "--batch", 9).load({"x": TORCH["x"], "target": TORCH[target]})
    assert_close(oracle.grad(name), expected(name), 1e-6)


@pytest.mark.parametrize(
    ("name", "compile_flags", "flags"),
    [
        *[
            (name, [name], [])
            for name in "adamw adam adamax radam sgd nesterov adagrad adadelta".split()
        ],
        ("momentum", ["sgd"], ["--momentum", 0.9]),
        ("rmsprop", ["rmsprop"], []),
        ("amsgrad", ["amsgrad"], ["--beta2", 0.5]),
        ("clipped", ["sgd", "--clip-norm", 0.5], []),
    ],
)
def test_optimizer(name, compile_flags, flags, compile_model):
    trainer = compile_model(linear(), "--batch", 7, "--loss", "mse", "--optimizer", *compile_flags)
    data = {"x": TORCH["x"], "target": TORCH["real"]}
    trained = trainer.train(data, "--steps", 8, "--lr", 0.1, "--weight-decay", 0.05, *flags)
    moved = numpy_helper.to_array(trained.graph.initializer[0]) - TORCH["w"]
    assert_close({"w": moved}, {"w": TORCH[f"{name}.w"] - TORCH["w"]}, 1e-4)


@pytest.mark.parametrize(
    ("ending", "batch"),
    [
        ("y = Mul(d, d)", 9),
        ("s = Mul(d, d) y = ReduceMean<keepdims=0>(s)", 9),
        (
            "t = Transpose(d) g = MatMul(d, t) e = EyeLike(g) s = Mul(g, e) m = ReduceSum(s) "
            "n = Constant<value_float=28.0>() y = Div(m, n)",
            7,
        ),
    ],
    ids=["terms", "mean", "across rows"],
)
def test_graph_can_compute_its_own_loss(ending, batch, compile_model):
    model = linear(f"d = Sub(z, wanted) {ending}", "float[]")
    model.graph.input.append(onnx.helper.make_tensor_value_info("wanted", 1, ["N", 4]))
    trainer = compile_model(model, "--batch", batch, "--loss", "output:y")
    data = {"x": TORCH["x"], "wanted": TORCH["real"]}
    assert_close(trainer.grad(data), expected("mse"), 1e-5)
    assert trainer.eval(data)["loss"] == pytest.approx(TORCH["mse.loss"], rel=1e-5)
    trained = numpy_helper.to_array(trainer.train(data).graph.initializer[0])
    assert np.array_equal(np.sign(TORCH["w"] - trained), np.sign(TORCH["mse.w"]))


@pytest.mark.parametrize("flags", [["--stop-gradient", "copy"], []], ids=["flag", "metadata"])
def test_no_gradient_passes_stopped_value(flags):
    model = linear("copy = Identity(z) twice = Add(z, z) y = Sub(twice, copy)")
    if not flags:
        origin = "%copy = call_function[target=torch.ops.aten.detach.default](args = (%z,))"
        model.graph.node[1].metadata_props.add(key="pkg.torch.onnx.fx_node", value=origin)
    oracle = Oracle(model, "--batch", 7, "--loss", "mse", *flags)
    oracle.load({"x": TORCH["x"], "target": TORCH["real"]})
    assert_close(oracle.grad("mse"), {"w": 2 * TORCH["mse.w"]}, 1e-6)


def test_lion_steps_by_sign_of_interpolated_gradient():
    oracle = Oracle(linear(), "--batch", 7, "--loss", "mse", "--optimizer", "lion")
    oracle.load({"x": TORCH["x"], "target": TORCH["real"]}).set("hyperparameter", {"lr": 0.5})
    w, momentum = TORCH["w"].astype(np.float64), 0
    for _ in range(6):
        gradient = oracle.grad("mse")["w"]
        w = w - 0.5 * np.sign(0.9 * momentum + 0.1 * gradient)
        momentum = 0.99 * momentum + 0.01 * gradient
        assert_close(oracle.step("mse"), {"w": w}, 1e-9)


@pytest.mark.parametrize(("x", "fault"), [(1, 0), (1e3, 1), (np.inf, 1), (np.nan, 2)])
def test_failed_step_changes_nothing(x, fault):
    """Error code 1 is the index, which is reported first, and 2 is the loss."""
    body = """i = Cast<to=7>(x) g = Gather(w(5), i) s = Add(g, h)
              y = BatchNormalization(s, w(3), w(3), w(3), w+(3))"""
    oracle = Oracle(build(Graph((3,), body)), "--batch", 2, "--loss", "mse")
    oracle.load({"x": [[x, 0, 1], [2, 3, -1]], "target": np.ones((2, 3))})

    def state():
        roles = ("parameter", "statistic", "optimizerstate")
        return [array for role in roles for array in oracle.get(role).values()]

    before = state()
    control = oracle.run("step.mse").get("runtime")
    assert (control["fault"], control["step"]) == (fault, fault == 0)
    assert {np.array_equal(*pair) for pair in zip(before, state(), strict=True)} == {fault != 0}


def test_dropout_keeps_mean_and_resamples_per_row_step_and_seed():
    oracle = Oracle(build(Graph((4000,), "y = Dropout(h, c(0.25))"), 1), "--batch", 2)
    oracle.load({"x": np.ones((2, 4000)), "target": np.zeros((2, 4000))})
    oracle.set("parameter", {"w0": 1})
    assert (oracle.predict()["y"] == 1).all()

    def get_kept_rows(**control):
        oracle.set("runtime", control)
        return np.round(oracle.grad("mse")["w0"] * 4000 * 0.75**2)

    first = get_kept_rows(seed=0, step=0)
    shares = [np.mean(first == count) for count in range(3)]
    assert shares == pytest.approx([1 / 16, 6 / 16, 9 / 16], abs=0.03)
    assert np.array_equal(get_kept_rows(seed=0, step=0), first)
    for other in (get_kept_rows(seed=1, step=0), get_kept_rows(seed=0, step=1)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.06
