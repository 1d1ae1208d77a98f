"""Attention over enough positions to be split into blocks, under masks as exporters write them."""

import json

import numpy as np
import onnx
import pytest
from conftest import EMULATOR_FLAGS, ONNXC, compile_source, run
from graphs import Graph, build
from oracle import Oracle, assert_close, assert_finite_differences, run_onnxruntime

LENGTH = 100
FLAGS = ("--loss", "mse", "--batch", 2)
# `past` is the causal mask, and `live` is false for the keys of a row's padding.
SCORES = f"""
    t = Transpose<perm=[0, 2, 1]>(h) s = MatMul(h, t) v = MatMul(h, w(3, 2))
    key = Range(c(0), c({LENGTH}), c(1)) query = Unsqueeze(key, c[1]) past = LessOrEqual(key, query)
    first = Gather<axis=2>(x, c[0]) keys = Transpose<perm=[0, 2, 1]>(first) live = Less(keys, c(9.0))
    never = Log(c(0.0))
"""
MIX = " p = Softmax(m) y = MatMul(p, v)"
SKIPPING = {
    "filled": "m = Where(past, s, never)" + MIX,
    "a large number added": "b = Where(past, c(0.0), c(-1e9)) m = Add(s, b)" + MIX,
    "ones less a triangle": f"""o = ConstantOfShape<value=float[1] {{1}}>(c[{LENGTH}, {LENGTH}])
        l = Trilu<upper=0>(o) u = Sub(c(1.0), l) b = Mul(u, c(-3e38)) m = Add(s, b) {MIX}""",
    "a sliding window": """d = Sub(query, key) near = Less(d, c(20)) sees = And(past, near)
        m = Where(sees, s, never)"""
    + MIX,
    "the future": "future = GreaterOrEqual(key, query) m = Where(future, s, never)" + MIX,
    "padding, with PyTorch's guard": """sees = And(past, live) b = Where(sees, c(0.0), never)
        m = Add(s, b) p = Softmax(m) n = IsNaN(p) g = Where(n, c(0.0), p) y = MatMul(g, v)""",
    "scaled weights": """m = Where(past, s, never) p = Softmax(m) k = Sigmoid(keys) d = Mul(p, k)
        y = MatMul(d, v)""",
    "the operator": """q = Unsqueeze(h, c[1]) u = Unsqueeze(v, c[1])
        y = Attention<is_causal=1>(q, q, u)""",
}
WHOLE = {
    "no mask": "m = Identity(s)" + MIX,
    "a small number added": "b = Where(past, c(0.0), c(-5.0)) m = Add(s, b)" + MIX,
    # A query that sees only padding weighs every key alike, the future's too.
    "padding, with a large number": "sees = And(past, live) m = Where(sees, s, c(-1e9))" + MIX,
    "weights that are read twice": """m = Where(past, s, never) p = Softmax(m) a = MatMul(p, v)
        top = ReduceMax(p, c[2]) y = Add(a, top)""",
}


def build_model(body, length=LENGTH):
    return build(Graph((length, 3), (SCORES + body).replace(str(LENGTH), str(length))))


def count_flops(model, directory, *flags):
    onnx.save(model, directory / "model.onnx")
    tensor_info = run(ONNXC, "inspect", directory / "model.onnx", "--json", *FLAGS, *flags)
    return json.loads(tensor_info.stdout)["flops_per_step"]


@pytest.mark.parametrize("name", SKIPPING)
def test_masked_blocks_are_skipped(name, tmp_path):
    body = SKIPPING[name]
    unmasked = body.replace("past", "live").replace("is_causal=1", "is_causal=0")
    unmasked = unmasked.replace("Where(future", "Where(live").replace("Trilu<upper=0>", "Identity")
    assert count_flops(build_model(body), tmp_path) < 0.8 * count_flops(
        build_model(unmasked), tmp_path
    )


def test_blocks_with_initializer_mask_and_dropout(tmp_path):
    def count_flops_with(mask):
        model = build_model(f"""ones = Identity(w({LENGTH}, {LENGTH})) hides = Equal(ones, c(0.0))
            m = Where(hides, never, s) p = Softmax(m) d = Dropout(p, c(0.1)) y = MatMul(d, v)""")
        stored = model.graph.initializer[-1]
        stored.CopyFrom(onnx.numpy_helper.from_array(mask, stored.name))
        return count_flops(model, tmp_path)

    ones = np.ones((LENGTH, LENGTH), np.float32)
    assert count_flops_with(np.tril(ones)) < 0.8 * count_flops_with(ones)


def make_batch(model, length=LENGTH):
    """Data with padding in one row, and ONNX Runtime's output."""
    x = np.random.default_rng(0).normal(size=(2, length, 3)).astype(np.float32)
    x[1, :5, 0] = 10
    y = run_onnxruntime(model, x)
    return {"x": x, "target": np.random.default_rng(1).normal(size=y.shape).astype(np.float32)}, y


def test_gpu_skips_blocks_of_longer_windows(compile_model, tmp_path):
    model = build_model(SKIPPING["padding, with PyTorch's guard"], 300)
    whole = build_model(WHOLE["padding, with a large number"], 300)
    assert count_flops(model, tmp_path, *EMULATOR_FLAGS) < 0.8 * count_flops(
        whole, tmp_path, *EMULATOR_FLAGS
    )
    data, y = make_batch(model, 300)
    trainer = compile_model(model, *FLAGS)
    assert_close(trainer.predict(data), {"y": y}, 1e-5)
    assert_close(trainer.grad(data), Oracle(model, *FLAGS).load(data).grad("mse"), 1e-4)


def test_blocks_in_source(tmp_path):
    model = build_model(SKIPPING["padding, with PyTorch's guard"])
    data, y = make_batch(model)
    trainer = compile_source(model, tmp_path, *FLAGS)
    assert_close(trainer.predict(data["x"]), {"y": y}, 1e-5)
    expected = Oracle(model, *FLAGS).load(data).grad("mse")
    assert_close(expected, trainer.gradients(*data.values()), 1e-4)


@pytest.mark.parametrize("name", SKIPPING | WHOLE)
def test_blocked_attention_matches_dense(name, compile_model):
    model = build_model((SKIPPING | WHOLE)[name])
    data, y = make_batch(model)
    oracle = Oracle(model, *FLAGS).load(data)
    assert_finite_differences(oracle)
    trainer = compile_model(model, *FLAGS)
    assert_close(trainer.predict(data), {"y": y}, 1e-5)
    assert_close(trainer.grad(data), oracle.grad("mse"), 1e-4)


@pytest.mark.one_target
@pytest.mark.parametrize("body", [WHOLE["no mask"], SKIPPING["filled"]], ids=["all", "causal"])
def test_memory_is_linear_in_length(body, compile_model, tmp_path):
    def measure_arena_bytes(length):
        onnx.save(build_model(body, length), tmp_path / "model.onnx")
        report = run(ONNXC, "inspect", tmp_path / "model.onnx", "--json", *FLAGS)
        return json.loads(report.stdout)["step"]["arena_bytes"]

    assert measure_arena_bytes(9600) < 2.2 * measure_arena_bytes(4800)
    model = build_model(body, 1200)
    data, y = make_batch(model, 1200)
    trainer = compile_model(model, *FLAGS)
    assert_close(trainer.predict(data), {"y": y}, 1e-5)
    assert_close(trainer.grad(data), Oracle(model, *FLAGS).load(data).grad("mse"), 1e-4)


def test_recomputed_dropout_matches_forward_pass():
    body = "m = Where(past, s, never) p = Softmax(m) d = Dropout(p, c(0.3)) y = MatMul(d, v)"
    model = build_model(body, 260)
    data, _ = make_batch(model, 260)
    assert_finite_differences(Oracle(model, *FLAGS).load(data))
