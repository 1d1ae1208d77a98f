"""--memory-limit recomputes activations, and changes no result."""

import json
import re

import numpy as np
import onnx
import pytest
from conftest import ONNXC, run
from small_models import build, get_weights

DEPTH = 24
FLAGS = ["--loss", "mse", "--optimizer", "sgd", "--batch", 64]


def build_deep_mlp():
    layers = "".join(
        f"p{i} = MatMul (x{i}, w{i})  t{i} = Tanh (p{i})  x{i + 1} = Add (x{i}, t{i})\n"
        for i in range(DEPTH)
    )
    graph = f"tower (float[N, 4, 8] x0) => (float[N, 4, 8] x{DEPTH}) {{ {layers} }}"
    return build(graph, **{f"w{i}": (8, 8) for i in range(DEPTH)})


def get_arena_bytes(trainer):
    return json.loads(trainer("info", "--json").stdout)["memory_bytes"]


def test_activation_checkpointing_preserves_results(compile_model):
    unlimited = compile_model(build_deep_mlp(), *FLAGS)
    limit = get_arena_bytes(unlimited) // 2
    tight = compile_model(build_deep_mlp(), *FLAGS, "--memory-limit", limit)
    assert get_arena_bytes(tight) <= limit

    x, target = np.random.default_rng(0).standard_normal((2, 70, 4, 8), dtype=np.float32)
    actual, expected = (
        get_weights(t.train({"x0": x, "target": target})) for t in (tight, unlimited)
    )
    for name, weight in expected.items():
        np.testing.assert_allclose(actual[name], weight, atol=1e-6)


def test_too_low_limit_reports_minimum(tmp_path):
    onnx.save(build_deep_mlp(), tmp_path / "model.onnx")
    command = [ONNXC, tmp_path / "model.onnx", "-o", tmp_path / "trainer", *FLAGS, "--memory-limit"]
    minimum = re.search(r"the minimum is (\d+)KB", run(*command, "1KB", status=1).stderr)[1]
    run(*command, f"{int(minimum) - 1}KB", status=1)
    run(*command, f"{minimum}KB")


@pytest.mark.one_target
def test_prepacked_weights_are_dropped_before_recomputing(compile_model):
    layers = "".join(f"p{i} = MatMul (x{i}, w{i})  x{i + 1} = Tanh (p{i})\n" for i in range(6))
    graph = f"wide (float[N, 256] x0) => (float[N, 256] x6) {{ {layers} }}"
    model = build(graph, **{f"w{i}": (256, 256) for i in range(6)})
    flags = (*FLAGS[:4], "--batch", 256, "--lora", 2, "--lora-on", "w0")
    unlimited = compile_model(model, *flags)
    limit = get_arena_bytes(unlimited) - 3 * 4 * 256 * 256
    tight = compile_model(model, *flags, "--memory-limit", limit)
    assert get_arena_bytes(tight) <= limit
    command = (ONNXC, "inspect", unlimited.path.with_name("model.onnx"), "--json", *flags)
    tensor_info = [
        json.loads(run(*command, *more).stdout) for more in ([], ["--memory-limit", limit])
    ]
    assert tensor_info[0]["flops_per_step"] == tensor_info[1]["flops_per_step"]

    x, target = np.random.default_rng(0).standard_normal((2, 512, 256), dtype=np.float32)
    actual, expected = (
        get_weights(t.train({"x0": x, "target": target})) for t in (tight, unlimited)
    )
    np.testing.assert_array_equal(actual["w0"], expected["w0"])
