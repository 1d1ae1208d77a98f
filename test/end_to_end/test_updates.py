"""Accumulation, groups, averages and a user's rule against PyTorch; samplers against the exact posterior."""

import numpy as np
import pytest
from conftest import ROOT
from oracle import assert_close
from small_models import build, get_weights, linear, recipe, two_heads

DATA = {"x": recipe("data")["x"], "target": recipe("data")["labels"]}
LARS = [
    ROOT / "examples/objectives/lars.onnxtxt",
    "--setting",
    "momentum=0.8",
    "--setting",
    "trust=1",
]


@pytest.mark.parametrize(
    ("name", "compile_flags", "flags"),
    [
        ("nadam", ["--optimizer", "nadam"], []),
        (
            "groups",
            ["--optimizer", "nadam", "--lr-scale", "[w]=0.1", "--decay-scale", "b*=0"],
            ["--weight-decay", 0.3],
        ),
        ("accumulated", ["--batch", 2, "--accumulate", 3, "--clip-norm", 0.2], []),
        ("swa", ["--average", "swa"], ["--average-start", 2]),
        ("ema", ["--average", "ema"], ["--average-start", 2, "--average-decay", 0.7]),
        ("lars", ["--optimizer", *LARS], ["--trust", 0.5]),
    ],
)
def test_six_steps_match_pytorch_and_resume_exactly(name, compile_flags, flags, compile_model):
    trainer = compile_model(two_heads(), "--loss", "cross-entropy", *compile_flags)
    flags = [*flags, "--lr", 0.05, "--no-shuffle"]
    trained = trainer.train(DATA, *flags, "--steps", 6)
    assert_close(get_weights(trained), recipe(name), 2e-5)
    flags += ["--checkpoint", trainer.path.with_name("run")]
    trainer.train(DATA, *flags, "--steps", 5)
    assert trainer.train(DATA, *flags, "--steps", 6, "--resume") == trained


def test_checkpoint_does_not_depend_on_accumulation(compile_model, tmp_path):
    flags = ["--lr", 0.05, "--no-shuffle", "--checkpoint", tmp_path / "run", "--steps"]
    model = [two_heads(), "--loss", "cross-entropy", "--clip-norm", 0.2, "--batch"]
    large, small = compile_model(*model, 6), compile_model(*model, 3, "--accumulate", 2)
    large.train(DATA, *flags, 1)
    small.train(DATA, *flags, 4, "--resume")
    assert_close(get_weights(large.train(DATA, *flags, 6, "--resume")), recipe("accumulated"), 2e-5)


def test_validation_scores_average(compile_model):
    trainer = compile_model(two_heads(), "--loss", "cross-entropy", "--average", "swa")
    flags = ["--valid", trainer.path.with_name("data.npz"), "--epochs", 9, "--lr", 0.1]
    written = trainer.path.with_name("trained.onnx")
    shown = trainer.on("train", DATA, *flags, "-o", written).stdout
    assert f"valid loss {trainer.eval(DATA, '--weights', written)['loss']:.4g}" in shown


def test_initialization_matches_pytorch_distributions(compile_model):
    graph = """m (int64[N] i) => (float[N, 40] y) {
        e = Gather (table, i)
        h = Gemm (e, w, b)
        n = BatchNormalization (h, scale, shift, mean, variance)
        y = MatMul (n, kept)
    }"""
    vectors = dict.fromkeys(["b", "scale", "shift", "mean", "variance"], (50,))
    model = build(graph, table=(100, 25), w=(25, 50), kept=(50, 40), **vectors)
    data = {"i": np.arange(3), "target": np.zeros((3, 40)) + 0.5}
    first, same, other = (
        get_weights(
            compile_model(model, "--init", seed, "--freeze", "kept", "--loss", "mse").train(
                data, "--steps", 0
            )
        )
        for seed in (1, 1, 2)
    )
    assert_close(first, same, 0)
    assert abs(np.corrcoef(first["w"].ravel(), other["w"].ravel())[0, 1]) < 0.1
    assert first["table"].std() == pytest.approx(1, abs=0.05)
    assert 0.198 < np.abs(first["w"]).max() <= 0.2
    assert first["w"].std() == pytest.approx(0.2 / 3**0.5, rel=0.05)
    assert [set(first[name]) for name in vectors] == [{0}, {1}, {0}, {0}, {1}]
    assert np.array_equal(first["kept"], get_weights(model)["kept"])


@pytest.mark.parametrize(
    ("sampler", "batch", "flags"),
    [
        ("sgld", 32, ["--lr", 0.02]),
        ("sghmc", 32, ["--lr", 0.01, "--momentum", 0.7]),
        ("hmc", 12, ["--lr", 0.15, "--leapfrog-steps", 2]),
    ],
)
def test_sampler_finds_posterior_of_regression(sampler, batch, flags, compile_model, pytestconfig):
    """With noise and a prior that are both normal, so is the posterior."""
    random, noise, prior = np.random.default_rng(1), 0.5, 0.2
    x = random.normal(size=(20, 2)).astype(np.float32)
    data = {"x": x, "target": x @ [[1.0], [-0.5]] + 0.3 + noise * random.normal(size=(20, 1))}
    new = np.array([[1, 0], [0, 1], [0, 0], [2, -3]], np.float32)
    design, asked = (np.column_stack([rows, np.ones(len(rows))]) for rows in (x, new))
    covariance = np.linalg.inv(design.T @ design / noise**2 + np.eye(3) / prior**2)
    mean = asked @ covariance @ design.T @ data["target"] / noise**2
    deviation = np.sqrt(np.diag(asked @ covariance @ asked.T))[:, None]

    # The CUDA emulator is slow, so it takes fewer steps, and their error is as much larger.
    steps = 1000 if pytestconfig.getoption("cuda") else 100_000
    error = 6 / np.sqrt(steps / 20)
    trainer = compile_model(linear(2, 1), "--loss", "mse", "--optimizer", sampler, "--batch", batch)
    samples = ["--samples", trainer.path.with_name("samples.safetensors")]
    posterior = ["--loss-scale", 1 / (2 * noise**2), "--prior-std", prior]
    trainer.train(data, *flags, *posterior, *samples, "--steps", steps, "--thin", 20)
    actual = trainer.predict({"x": new}, *samples)
    assert np.abs((actual["y"] - mean) / deviation).max() < error
    assert np.abs(actual["y_std"] / deviation - 1).max() < error / 2**0.5


def test_samples_survive_resume(compile_model, tmp_path):
    trainer = compile_model(two_heads(), "--loss", "cross-entropy", "--optimizer", "sgld")
    flags = ["--burn-in", 3, "--thin", 2, "--samples"]
    done = trainer.on("train", DATA, *flags, tmp_path / "whole", "--steps", 12, "-o", "/dev/null")
    assert "wrote 4 samples" in done.stderr
    flags += [tmp_path / "parts", "--checkpoint", tmp_path / "run"]
    trainer.train(DATA, *flags, "--steps", 6)
    trainer.train(DATA, *flags, "--steps", 12, "--resume")
    assert (tmp_path / "whole").read_bytes() == (tmp_path / "parts").read_bytes()
    other = compile_model(linear(), "--loss", "mse")
    flags = ["--samples", tmp_path / "whole", "-o", tmp_path / "out.npz"]
    assert "not that of samples" in other.on("predict", DATA, *flags, status=1).stderr


@pytest.mark.parametrize(
    ("root", "source_node"),
    [("h", r'node "root" (Sqrt)'), ("zero", "root (gradient)")],
    ids=["forward", "backward"],
)
def test_checked_nodes_name_source_of_nan(root, source_node, compile_model):
    graph = f"""m (float[N, 4] x) => (float[N, 3] y) {{
        [fine] h = MatMul (x, w)
        [flat] zero = Sub (h, h)
        [root] r = Sqrt ({root})
        [later] g = Add (r, h)
        [last] y = MatMul (g, v)
    }}"""
    model = [build(graph, w=(4, 16), v=(16, 3)), "--loss", "cross-entropy"]
    flags = ["--steps", 3, "-o", "/dev/null"]
    assert "--check-nodes" in compile_model(*model).on("train", DATA, *flags, status=1).stderr
    failure = compile_model(*model, "--check-nodes").on("train", DATA, *flags, status=1).stderr
    assert f"step 1: the first NaN or infinity came from {source_node}" in failure
