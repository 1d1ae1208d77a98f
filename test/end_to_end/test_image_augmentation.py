"""Normalizing channels, and the random flips and shifts of training."""

import itertools

import numpy as np
import pytest
from small_models import build

CHANNELS_FIRST = np.random.default_rng(0).integers(1, 256, (6, 3, 5, 6), dtype=np.uint8)


@pytest.fixture(scope="module", params=[(0, 1, 2, 3), (0, 2, 3, 1)], ids=["nchw", "nhwc"])
def axes(request):
    return request.param


@pytest.fixture(scope="module")
def trainer(compile_model, axes):
    """`seen` is the input. With y = sum(x * w) and an l1 loss, w's gradient is the input too."""
    shape = CHANNELS_FIRST.transpose(axes).shape[1:]
    graph = f"""m (float[N, {str(shape)[1:-1]}] x) => (float[N, 1] y, float[N, 90] seen) {{
        seen = Flatten (x)
        y = MatMul (seen, w)
    }}"""
    return compile_model(
        build(graph, w=(90, 1)), "--loss", "l1", "--optimizer", "sgd", "--batch", 1
    )


def test_per_channel_statistics_are_applied_and_saved(trainer, axes):
    data = {"x": CHANNELS_FIRST.transpose(axes), "target": np.zeros(6)}
    mean, deviation = (f(CHANNELS_FIRST, (0, 2, 3), keepdims=True) for f in (np.mean, np.std))
    expected = ((CHANNELS_FIRST - mean) / deviation).transpose(axes).reshape(6, -1)
    numbers = ",".join(str(number / 2) for number in [*mean.flat, *deviation.flat])
    for flags in [["--standardize"], ["--normalize", f"x={numbers}"]]:
        trainer.train(data, "--scale", "x=0.5", *flags, "--steps", 0)
        first = trainer.predict(
            {"x": data["x"][:1]}, "--weights", trainer.path.with_name("trained.onnx")
        )
        np.testing.assert_allclose(first["seen"], expected[:1], atol=1e-5)
    assert "has 3 channels" in trainer.on("eval", data, "--normalize", "x=0,1", status=1).stderr


def test_augmentation_covers_exactly_flips_and_shifts(trainer, axes):
    padded = np.pad(CHANNELS_FIRST[:1], [(0, 0), (0, 0), (1, 1), (1, 1)])
    possible = {
        tuple(padded[..., y : y + 5, x : x + 6][..., ::direction].transpose(axes).flat)
        for y, x, direction in itertools.product(range(3), range(3), (1, -1))
    }
    data = {"x": CHANNELS_FIRST[:1].transpose(axes), "target": np.array([1e9])}
    seen = set()
    for seed in range(120):
        trained = trainer.train(data, "--flip", "--crop", 1, "--lr", 1, "--seed", seed)
        seen.add(tuple(np.frombuffer(trained.graph.initializer[0].raw_data, "f4").round()))
    assert seen == possible
