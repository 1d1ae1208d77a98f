"""Graphs whose rows move, combine or count, and how many of them a step can have."""

import json

import numpy as np
import onnx
import pytest
from conftest import ONNXC, run
from graphs import Graph, build
from oracle import Oracle, assert_close

SIZE = "n = Shape<end=1>(h) "
SYMBOLIC = {
    "centred": "m = ReduceMean(h, c[0]) y = Sub(h, m)",
    "scaled by the maximum": "m = ReduceMax(h, c[0]) y = Sub(h, m)",
    "divided by the batch size": SIZE + "f = Cast<to=1>(n) y = Div(h, f)",
    "covariance": "f = Flatten(h) t = Transpose(f) g = MatMul(t, f) y = MatMul(f, g)",
    "merged with time": """t = Transpose<perm=[1, 0, 2]>(h) r = Reshape(t, c[-1, 5])
        m = ReduceSum(r, c[0]) y = Mul(h, m)""",
    "merged with channels": """r = Reshape(h, c[-1]) m = ReduceSumSquare(r) y = Div(h, m)""",
    "by the sum of its numbers": SIZE
    + """k = Squeeze(n) r = Range(c(0), k, c(1)) f = Cast<to=1>(r) m = ReduceSum(f) y = Div(h, m)""",
    "by a count from zeros": """s = Shape(h) z = ConstantOfShape(s) o = Add(z, c(1.0))
        m = ReduceSum(o) y = Div(h, m)""",
    "by a count from powers": "o = Pow(h, c(0.0)) m = ReduceSum(o) y = Div(h, m)",
    "by a repeated weight": SIZE
    + "s = Concat<axis=0>(n, c[1]) t = Tile(w(2, 5), s) m = ReduceSum(t, c[0]) y = Mul(h, m)",
    "by a mean that was spread": """s = Shape(h) a = ReduceMean(h, c[0]) e = Expand(a, s)
        m = ReduceSum(e, c[0]) y = Mul(h, m)""",
    "by the size of a constant": """s = Shape(h) z = ConstantOfShape(s) n = Size(z)
        f = Cast<to=1>(n) y = Div(h, f)""",
    "by an identity": "f = Flatten(h) e = EyeLike(f) m = ReduceSum<keepdims=0>(e) y = Div(h, m)",
}
ANY_FILE = {
    "siamese": """e = Exp(h) j = Concat<axis=0>(h, e) p = MatMul(j, w(5, 2))
        a, b = Split<num_outputs=2>(p) y = Mul(a, b)""",
    "indexed by its own numbers": SIZE
    + """k = Squeeze(n) r = Range(c(0), k, c(1)) u = Unsqueeze(r, c[1])
        f = Flatten(x) a = ArgMax<axis=1>(f) b = Mod(a, c(3)) i = Concat<axis=1>(u, b)
        y = GatherND(h, i)""",
    "flattened and indexed": SIZE
    + """k = Squeeze(n) r = Range(c(0), k, c(1)) u = Unsqueeze(r, c[1]) s = Mul(u, c(3))
        i = Add(s, c[2, 0]) f = Flatten<axis=2>(h) y = Gather(f, i)""",
    "flattened and indexed by the data": SIZE
    + """k = Squeeze(n) r = Range(c(0), k, c(1)) s = Mul(r, c(3)) m = ReduceSum<keepdims=0>(x, c[2])
        a = ArgMax<axis=1, keepdims=0>(m) i = Add(a, s) f = Flatten<axis=2>(h) y = Gather(f, i)""",
    "rows last": "t = Transpose(h) y = Tanh(t)",
}


def run_case(body, exported, batch):
    oracle = Oracle(build(Graph((3, 5), body), exported), "--loss", "mse", "--batch", batch)
    assert oracle.globals["input"]["x"].shape[0] == batch
    x = np.random.default_rng(0).normal(size=(3, 3, 5))
    return oracle.load({"x": x, "target": 0.5}).grad("mse")


@pytest.mark.parametrize("name", SYMBOLIC | ANY_FILE)
def test_short_batch_matches_exact_batch(name):
    body = (SYMBOLIC | ANY_FILE)[name]
    assert_close(run_case(body, "N", 7), run_case(body, "N", 3), 1e-9)


@pytest.mark.parametrize("exported", [1, 4])
@pytest.mark.parametrize("name", ANY_FILE)
def test_static_batch_is_resized(name, exported):
    assert_close(run_case(ANY_FILE[name], exported, 7), run_case(ANY_FILE[name], "N", 3), 1e-9)


@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax<axis=0>(h)",
        "m = ReduceSum(h, c[0]) y = Sub(h, m)",
        "y = Add(h, w(4, 3, 5))",
        "y = Add(h, c[[[1.0]], [[2.0]], [[3.0]], [[4.0]]])",
    ],
)
def test_row_dependent_static_batch_keeps_its_size(body, tmp_path):
    onnx.save(build(Graph((3, 5), body), 4), tmp_path / "model.onnx")
    done = run(ONNXC, "inspect", tmp_path / "model.onnx", "--json", "--batch", 6, "--loss", "mse")
    assert json.loads(done.stdout)["batch"] == 4
    assert "the batch stays 4" in done.stderr


@pytest.mark.parametrize(
    ("body", "node"),
    [
        ("y = Softmax<axis=0>(h)", "Softmax:y"),
        (
            SIZE
            + """a = Add(n, c[1]) o = ConstantOfShape<value=float[1] {1}>(a)
            m = ReduceSum(o) y = Div(h, m)""",
            "ConstantOfShape:o",
        ),
        (
            SIZE
            + """s = Concat<axis=0>(n, n, c[3]) u = Unsqueeze(h, c[1]) e = Expand(u, s)
            y = ReduceSum<keepdims=0>(e, c[1])""",
            "Expand:e",
        ),
    ],
)
def test_short_batch_is_refused_by_node_where_rows_mix(body, node, compile_model):
    trainer = compile_model(build(Graph((3,), body)), "--loss", "mse")
    data = {"x": np.ones((5, 3), np.float32), "target": np.ones((5, 3), np.float32)}
    assert node in trainer.on("eval", data, status=1).stderr


def test_time_major_model_takes_its_data_rows_first(compile_model):
    model = build(Graph((5, 3), "y, last = RNN<hidden_size=2>(x, w(1, 2, 3), w(1, 2, 2))"), 4)
    trainer = compile_model(model, "--loss", "mse", "--batch-axis", "x=1", "--batch", 6)
    x = np.random.default_rng(0).normal(size=(4, 5, 3)).astype(np.float32)
    expected = Oracle(model, "--loss", "none").load({"x": x}).predict()["y"]
    assert_close(trainer.predict({"x": x.swapaxes(0, 1)}), {"y": np.moveaxis(expected, 2, 0)}, 1e-5)


@pytest.mark.parametrize("exported", [1, 2])
def test_noise_in_shape_of_fixed_batch_differs_from_row_to_row(exported):
    body = "s = Shape(h) z = ConstantOfShape(s) r = RandomUniformLike(z) y = Add(h, r)"
    oracle = Oracle(build(Graph((3,), body), exported), "--loss", "mse", "--batch", 5)
    assert len(np.unique(oracle.load({"x": np.zeros((5, 3))}).predict()["y"])) == 15


def test_batch_norm_of_one_value_uses_running_statistics():
    model = build(Graph((3,), "y = BatchNormalization(h, w(3), w(3), w(3), w+(3))"))
    oracle = Oracle(model, "--loss", "mse", "--batch", 4).load({"x": [[1, 2, 3]], "target": 0})
    before = oracle.get("statistic")
    assert oracle.loss("mse") == pytest.approx(np.mean(oracle.predict()["y"] ** 2))
    assert_close(oracle.step("mse"), before, 0)
