"""What a model does in training mode, and what it does in inference mode."""

import numpy as np
import onnx
import onnxc
import onnxruntime
import pytest
from onnx import numpy_helper
from small_models import build
from torch_metadata import add_signature

ROWS, WIDTH, KEEP = 64, 50, 0.75
SIGNATURE = f"g (float[N, {WIDTH}] x) => (float[N, {WIDTH}] y)"
CONSTANTS = f"""
    keep = Constant <value = float {{{KEEP}}}> ()
    rate = Constant <value = float {{{1 - KEEP}}}> ()
    zero = Constant <value = float {{0}}> ()
    h = Mul (x, w)
    u = RandomUniformLike (h)
"""
BERNOULLI = "kept = Less (u, keep) mask = Cast <to = 1> (kept)"

# Each with the value that training gives a kept and a dropped 1.
DROPOUT_SPELLINGS = {
    "scaled mask": (f"{BERNOULLI} m = Div (mask, keep) y = Mul (h, m)", 1 / KEEP, 0),
    "scaled result": (f"{BERNOULLI} m = Mul (mask, h) y = Div (m, keep)", 1 / KEEP, 0),
    "floor": ("s = Add (keep, u) m = Floor (s) d = Div (h, keep) y = Mul (d, m)", 1 / KEEP, 0),
    "where": (
        "kept = GreaterOrEqual (u, rate) d = Div (h, keep) y = Where (kept, d, zero)",
        1 / KEEP,
        0,
    ),
    "unscaled": (f"{BERNOULLI} y = Mul (h, mask)", 1, 0),
    "alpha": (
        f"{BERNOULLI} a = Mul (mask, rate) b = Sub (mask, keep) m = Mul (h, a) y = Add (m, b)",
        0.5,
        -KEEP,
    ),
}


def add_initializer(model, name, values):
    model.graph.initializer.append(numpy_helper.from_array(np.float32(values), name))
    return model


def read_initializer(model, name):
    (tensor,) = (tensor for tensor in model.graph.initializer if tensor.name == name)
    return numpy_helper.to_array(tensor)


def run_onnxruntime(model, x):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0]


@pytest.mark.parametrize("spelling", DROPOUT_SPELLINGS)
def test_dropout_is_active_only_in_training(spelling, compile_model):
    nodes, kept, dropped = DROPOUT_SPELLINGS[spelling]
    model = add_initializer(build(f"{SIGNATURE} {{ {CONSTANTS} {nodes} }}"), "w", np.ones(WIDTH))
    ones = np.ones((ROWS, WIDTH), np.float32)
    data = {"x": ones, "target": 0 * ones}
    flags = ("--loss", "mse", "--batch", ROWS)
    trainer = compile_model(model, *flags)
    np.testing.assert_equal(trainer.predict(data)["y"], ones)
    loss = trainer.grad(data)["loss"]
    assert loss == pytest.approx(KEEP * kept**2 + (1 - KEEP) * dropped**2, rel=0.04)

    trained = trainer.train(data, "--lr", 0)
    onnx.checker.check_model(trained)
    assert not [node for node in trained.graph.node if "Random" in node.op_type]
    np.testing.assert_equal(run_onnxruntime(trained, ones), ones)
    assert compile_model(trained, *flags).grad(data)["loss"] == loss


def test_mask_of_fixed_batch_is_resized(compile_model):
    graph = f"""g (float[4, {WIDTH}] x) => (float[4, {WIDTH}] y) {{
        {CONSTANTS.replace("RandomUniformLike (h)", "RandomUniform <shape = [4, 1]> ()")}
        {DROPOUT_SPELLINGS["scaled mask"][0]}
    }}"""
    model = add_initializer(build(graph), "w", np.ones(WIDTH))
    trainer = compile_model(model, "--loss", "mse", "--batch", ROWS, "--input-gradients")
    ones = np.ones((ROWS - 1, WIDTH), np.float32)
    is_kept = trainer.grad({"x": ones, "target": 0 * ones})["x"] != 0
    assert (is_kept == is_kept[:, :1]).all() and 0.5 < is_kept.mean() < 0.95


def test_batch_norm_left_in_inference_mode_keeps_its_statistics(compile_model):
    graph = """g (float[N, 2] x) => (float[N, 2] y) <
        float[2] m1 = {1, 1}, float[2] v1 = {4, 4}, float[2] m2 = {0, 0}, float[2] v2 = {1, 1}
    > {
        h = BatchNormalization (x, s1, b1, m1, v1)
        y, mean, variance = BatchNormalization <training_mode = 1> (h, s2, b2, m2, v2)
    }"""
    model = build(graph, s1=(2,), b1=(2,), s2=(2,), b2=(2,))
    x = np.float32([[1, 2], [3, 5], [8, 2]])
    normalized = (x - 1) / 2 * read_initializer(model, "s1") + read_initializer(model, "b1")
    for expected_share in (0.1, 0.19):  # The trained model remembers the modes too.
        trainer = compile_model(model, "--loss", "mse", "--batch", 3)
        model = trainer.train({"x": x, "target": x}, "--steps", 1, "--lr", 0)
        np.testing.assert_equal(read_initializer(model, "m1"), [1, 1])
        expected = expected_share * normalized.mean(0)
        np.testing.assert_allclose(read_initializer(model, "m2"), expected, rtol=1e-4)


def test_recorded_training_graph_trains_and_updates_its_buffer(compile_model):
    """The file is laid out as `export_torch` writes it."""
    model = build(
        "g (float[N, 2] x) => (float[N, 2] y) { h = Sub (x, ema) y = Gemm (h, w, b) }",
        ema=(2,),
        w=(2, 2),
        b=(2,),
    )
    algorithm = onnx.parser.parse_graph("""g () => (float[N, 2] "training/y", float[2] "training/e") {
        ["training/0"] "training/e" = Add (ema, ema)
        ["training/1"] "training/y" = Gemm (x, w, b)
    }""")
    algorithm.name = "onnxc.training"
    model.training_info.add(algorithm=algorithm).update_binding.add(key="ema", value="training/e")
    model.metadata_props.add(key="onnxc.frozen_parameters", value="b")
    add_signature(model, ["w", "b"], ["ema"])
    ema, w, b = (read_initializer(model, name) for name in ("ema", "w", "b"))
    x = np.eye(2, dtype=np.float32)
    data = {"x": x, "target": 0 * x}

    trainer = compile_model(model, "--loss", "mse", "--optimizer", "sgd", "--batch", 2)
    trained = trainer.train(data, "--steps", 1, "--lr", 1)
    assert trained.training_info == model.training_info and trained.graph.node == model.graph.node
    expected = (x - 2 * ema) @ (w - (w + b) / 2) + b
    np.testing.assert_allclose(run_onnxruntime(trained, x), expected, atol=1e-6)


def test_each_prediction_samples_new_values(compile_library):
    graph = "g (float[N, 1] x) => (float[N, 1] y) { h = Mul (x, w) y = RandomNormalLike (h) }"
    library = compile_library(build(graph, w=(1,)), loss="none", batch=4)
    samples = [
        [trainer.predict(np.zeros((rows, 1), np.float32))["y"] for rows in (1, 1, 4, 4)]
        for trainer in (onnxc.Trainer(library), onnxc.Trainer(library))
    ]
    assert len(np.unique(np.concatenate(samples[0]))) == 10
    np.testing.assert_equal(*samples)


def test_model_that_was_saved_with_its_random_masks_loads(compile_model, tmp_path):
    """Earlier releases wrote the masks back as they were."""
    graph = f"{SIGNATURE} {{ {CONSTANTS} {DROPOUT_SPELLINGS['scaled mask'][0]} }}"
    onnx.save(add_initializer(build(graph), "w", np.full(WIDTH, 3)), tmp_path / "saved.onnx")
    trainer = compile_model(add_initializer(build(graph), "w", np.ones(WIDTH)), "--loss", "mse")
    data = {"x": np.ones((1, WIDTH), np.float32)}
    np.testing.assert_equal(trainer.predict(data, "--weights", tmp_path / "saved.onnx")["y"], 3)
