"""Standardization, scaled targets and the validation split, and what a trained model keeps."""

import json

import numpy as np
import onnx
import onnxc
import onnxruntime
import pytest
from small_models import build, get_weights, linear

RANDOM = np.random.default_rng(0)
X = (RANDOM.normal(size=(40, 4)) * [1, 30, 0.01, 500] + [0, -80, 1, 9000]).astype(np.float32)
DATA = {"x": X, "target": RANDOM.normal(size=(40, 3))}


@pytest.fixture(scope="module")
def trainer(compile_model):
    return compile_model(linear(), "--loss", "mse")


def run_onnxruntime(model, x):
    onnx.checker.check_model(model, full_check=True)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0]


def apply_linear(model, x):
    return x @ get_weights(model)["w"] + get_weights(model)["b"]


def standardize(x, axes=0):
    x = x.astype(float)
    return (x - x.mean(axes, keepdims=True)) / x.std(axes, keepdims=True)


def test_every_runtime_takes_raw_values(trainer, compile_model, compile_library, tmp_path):
    trained = trainer.train(DATA, "--standardize", "--lr", 0.1, "--checkpoint", tmp_path / "run")
    path = trainer.path.with_name("trained.onnx")
    recompiled = compile_model(trained, "--loss", "mse")
    library = onnxc.Trainer(compile_library(trained, loss="mse", batch=40), lr=0.1)
    library.load_weights(tmp_path / "run")
    for actual in [
        run_onnxruntime(trained, X),
        trainer.predict(DATA, "--weights", path)["y"],
        recompiled.predict(DATA)["y"],
        recompiled.predict(DATA, "--weights", tmp_path / "run")["y"],
        library.predict(X)["y"],
    ]:
        np.testing.assert_allclose(actual, apply_linear(trained, standardize(X)), atol=1e-4)

    library.step(X, DATA["target"])
    library.save_onnx(tmp_path / "library.onnx")
    for again in [
        recompiled.train(DATA, "--standardize", "--lr", 0.1),
        trainer.train(DATA, "--weights", tmp_path / "library.onnx"),
        onnx.load(tmp_path / "library.onnx"),
    ]:
        assert again.graph.node == trained.graph.node
        expected = apply_linear(again, standardize(X))
        np.testing.assert_allclose(run_onnxruntime(again, X), expected, atol=1e-4)
    assert recompiled.train(DATA, "--reset-preparation").graph.node == linear().graph.node


def test_training_graph_reads_standardized_input(compile_model, compile_library, tmp_path):
    model = linear()
    algorithm = onnx.parser.parse_graph("""g () => (float[N, 3] "training/y") {
        ["training/0"] "training/y" = Gemm (x, w, b)
    }""")
    algorithm.name = "onnxc.training"
    model.training_info.add(algorithm=algorithm)
    trainer = compile_model(model, "--loss", "mse")
    trained = trainer.train(DATA, "--standardize")
    library = onnxc.Trainer(compile_library(trained, loss="mse", batch=40), lr=0)
    library.load_weights(trainer.path.with_name("trained.onnx"))
    expected = np.mean((apply_linear(trained, standardize(X)) - DATA["target"]) ** 2)
    assert library.step(X, DATA["target"]) == pytest.approx(expected, rel=1e-4)
    library.save_onnx(tmp_path / "library.onnx")
    actual = trainer.grad(DATA, "--weights", tmp_path / "library.onnx")["loss"]
    assert actual == pytest.approx(expected, rel=1e-4)


def test_scale_stays_outside_graph(trainer):
    trained = trainer.train(DATA, "--scale", "x=0.5", "--standardize")
    expected = apply_linear(trained, standardize(X))
    np.testing.assert_allclose(run_onnxruntime(trained, X / 2), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "node", "weight_shape", "pooled_axes"),
    [
        (("batch", 5, 3), "MatMul", (3, 3), (0, 1)),
        ((5, "batch", 3), "MatMul", (3, 3), (0, 1)),
        (("batch", 3, 5), "Conv", (3, 3, 1), (0, 2)),
        (("batch", 6, 5, 3), "Conv", (6, 6, 1, 1), (0, 2, 3)),
    ],
)
def test_statistics_follow_feature_axis(shape, node, weight_shape, pooled_axes, compile_model):
    declared = f"float[{', '.join(map(str, shape))}]"
    model = build(f"m ({declared} x) => ({declared} y) {{ y = {node} (x, w) }}", w=weight_shape)
    x = RANDOM.normal(size=[20 if size == "batch" else size for size in shape]).astype(np.float32)
    x = x * 10 + RANDOM.uniform(0, 100, x.shape[-2:]).astype(np.float32)
    rows = np.moveaxis(x, shape.index("batch"), 0)
    trainer = compile_model(model, "--loss", "mse")
    trained = trainer.train({"x": rows, "target": rows}, "--standardize", "--steps", 0)
    expected = run_onnxruntime(model, standardize(x, pooled_axes).astype(np.float32))
    np.testing.assert_allclose(run_onnxruntime(trained, x), expected, atol=1e-4)


def test_subgraph_reads_standardized_float16_input(compile_model):
    graph = """m (float16[N, 4] x) => (float[N, 3] y) <bool always = {1}> {
        h = If (always) <then_branch = a () => (float[N, 4] t) { t = Cast <to = 1> (x) },
                         else_branch = b () => (float[N, 4] e) { e = Cast <to = 1> (x) }>
        y = Gemm (h, w, b)
    }"""
    trainer, x = compile_model(build(graph, w=(4, 3), b=(3,)), "--loss", "mse"), np.float16(X)
    trained = trainer.train(DATA | {"x": x}, "--standardize")
    expected = apply_linear(trained, standardize(x))
    np.testing.assert_allclose(run_onnxruntime(trained, x), expected, atol=3e-3)
    actual = trainer.predict({"x": x}, "--weights", trainer.path.with_name("trained.onnx"))["y"]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_timestamps_are_centered_before_rounding(dtype, trainer):
    x = (1_700_000_000 + RANDOM.integers(0, 50, (40, 4))).astype(dtype)
    trained = trainer.train(DATA | {"x": x}, "--standardize")
    actual = trainer.predict({"x": x}, "--weights", trainer.path.with_name("trained.onnx"))["y"]
    np.testing.assert_allclose(actual, apply_linear(trained, standardize(x)), atol=1e-5)


def test_statistics_of_earlier_release_become_nodes(trainer, tmp_path):
    columns = [
        {"name": name, "moments": {"mean": float(x.mean()), "deviation": float(x.std())}}
        for name, x in zip("abcd", X.T.astype(float), strict=True)
    ]
    model = linear()
    saved = json.dumps({"columns": columns, "scales": {"x": 2}})
    onnx.helper.set_model_props(model, {"onnxc.preparation": saved})
    onnx.save(model, tmp_path / "old.onnx")
    trained = trainer.train(DATA, "--weights", tmp_path / "old.onnx", "--steps", 0)
    expected = apply_linear(model, 2 * standardize(X))
    np.testing.assert_allclose(run_onnxruntime(trained, 2 * X), expected, atol=1e-4)


def test_statistics_come_only_from_training(trainer):
    for command in (["eval"], ["predict", "-o", "/dev/null"]):
        done = trainer.on(command[0], DATA, *command[1:], "--standardize", status=1)
        assert "--standardize takes its statistics from training" in done.stderr


@pytest.mark.parametrize(("loss", "factor"), [("mse", 255), ("bce", 1)])
def test_predict_undoes_target_scale_of_regression(loss, factor, compile_model):
    data = {"x": standardize(X), "target": RANDOM.integers(0, 256, (40, 3))}
    trained = compile_model(linear(), "--loss", loss).train(data, "--scale", f"target={1 / 255}")
    actual = compile_model(trained, "--loss", "none").predict(data)["y"]
    np.testing.assert_allclose(actual / factor, apply_linear(trained, data["x"]), atol=1e-5)


def test_new_head_forgets_classes_but_not_columns(compile_model, tmp_path):
    def train(model, labels, *flags):
        rows = "".join(f"{i},0,1,2,{label}\n" for i, label in enumerate(labels))
        (tmp_path / "t.csv").write_text("a,b,c,d,kind\n" + rows)
        trainer = compile_model(model, "--loss", "cross-entropy", *flags)
        trainer("train", "--data", "t.csv", "--label", "kind", "-o", "m.onnx", cwd=tmp_path)
        return onnx.load(tmp_path / "m.onnx")

    trained = train(train(linear(), "xyz"), "pqr", "--head", 3)
    preprocessing = json.loads(trained.metadata_props[0].value)
    assert preprocessing["classes"] == list("pqr") and len(preprocessing["columns"]) == 4


ID_COUNT = 300


@pytest.fixture(scope="module")
def find_trained_ids(compile_model):
    """Trains a table with an entry for each id, and returns the ids whose entries changed."""
    model = build("m (int64[N] id) => (float[N, 1] y) { y = Gather (t, id) }", t=(ID_COUNT, 1))
    trainer = compile_model(model, "--loss", "mse", "--optimizer", "sgd")

    def find_trained_ids(ids, *flags):
        data = {"id": ids, "target": RANDOM.uniform(5, 9, len(ids))}
        trained = trainer.train(data, "--valid-split", 0.25, "--lr", 0.1, *flags)
        return set(np.flatnonzero(get_weights(trained)["t"] != get_weights(model)["t"]))

    return find_trained_ids


def test_side_of_split_depends_only_on_inputs(find_trained_ids):
    ids = np.arange(200)
    expected = find_trained_ids(ids)
    assert 130 < len(expected) < 170
    assert find_trained_ids(RANDOM.permutation(ids).astype(np.uint8), "--seed", 5) == expected
    assert find_trained_ids(np.tile(ids, 3)) == expected
    assert find_trained_ids(np.arange(ID_COUNT)) & set(ids) == expected
    assert find_trained_ids(ids, "--no-shuffle") == set(range(150))


def test_split_of_few_rows_or_few_inputs_has_both_sides(find_trained_ids):
    for first in range(6):
        assert len(find_trained_ids(np.array([first, first + 1]))) == 1
    assert find_trained_ids(np.arange(400) % 4) == {0, 1, 2, 3}


def test_new_category_moves_no_row_across_split(compile_model, tmp_path):
    model = build("m (int64[N] id) => (float[N, 1] y) { y = Gather (t, id) }", t=(64, 1))
    trainer = compile_model(model, "--loss", "mse", "--optimizer", "sgd")

    def find_trained_names(names):
        (tmp_path / "t.csv").write_text("name,y\n" + "".join(f"{name},7\n" for name in names))
        flags = ["--label", "y", "--categorical", "name", "--valid-split", 0.5, "-o", "m.onnx"]
        trainer("train", "--data", "t.csv", *flags, cwd=tmp_path)
        changes = get_weights(onnx.load(tmp_path / "m.onnx"))["t"] - get_weights(model)["t"]
        return {sorted(names)[index] for index in np.flatnonzero(changes)}

    names = [f"user{index}" for index in range(60)]
    assert find_trained_names(["admin", *names]) - {"admin"} == find_trained_names(names)
