"""The CUDA emitters' numbers on each architecture, beside the CPU's, and what they keep out of memory."""

import json

import numpy as np
import onnx
import pytest
from conftest import EMULATOR_FLAGS, ONNXC, assemble_ptx, run
from small_models import build

pytestmark = pytest.mark.one_target
# Relative to a tensor's norm. Operands keep 23, 10 and 7 bits of their fractions.
TOLERANCES = {"fp32": 2e-5, "tf32": 3e-3, "bf16": 3e-2}


def create_data(input_shape, target_shape, offset=0):
    rng = np.random.default_rng(0)
    return {
        "x": offset + rng.standard_normal(input_shape, dtype=np.float32),
        "target": rng.standard_normal(target_shape, dtype=np.float32),
    }


def assert_gradients_match_cpu(compile_model, model, data, precision, capabilities):
    flags = ["--loss", "mse", "--batch", len(data["x"])]
    expected = compile_model(model, *flags).grad(data)
    trainer = compile_model(model, *flags, "--precision", precision, *EMULATOR_FLAGS)
    path = trainer.path.with_name("gradients.npz")
    for capability in capabilities:
        trainer.on("grad", data, "-o", path, env={"STAND_IN_CAPABILITY": str(capability)})
        for name, actual in np.load(path).items():
            error = np.linalg.norm(actual - expected[name]) / np.linalg.norm(expected[name])
            assert error < TOLERANCES[precision], (name, capability)


def inspect_step(model, directory, *flags):
    onnx.save(model, directory / "model.onnx")
    command = [ONNXC, "inspect", directory / "model.onnx", "--json", "--loss", "mse"]
    return json.loads(run(*command, "--target", "cuda", *flags).stdout)["step"]


def build_dense(input_size, hidden_size, output_size):
    graph = f"""m (float[N, {input_size}] x) => (float[N, {output_size}] y) {{
        h = Gemm (x, u, a)  t = Tanh (h)  y = MatMul (t, v)
    }}"""
    return build(graph, u=(input_size, hidden_size), a=(hidden_size,), v=(hidden_size, output_size))


def build_attention(length, head_size, is_causal):
    width = 2 * head_size
    graph = f"""m (float[N, {length}, {width}] x) => (float[N, {length}, {width}] y) {{
        q = MatMul (x, wq)  k = MatMul (x, wk)  v = MatMul (x, wv)
        y = Attention <q_num_heads = 2, kv_num_heads = 2, is_causal = {is_causal:d}> (q, k, v)
    }}"""
    model = build(graph, **dict.fromkeys(["wq", "wk", "wv"], (width, width)))
    model.opset_import[0].version = 23
    for weight in model.graph.initializer:
        values = onnx.numpy_helper.to_array(weight)
        scaled = values / np.float32(values.std() * np.sqrt(width))
        weight.CopyFrom(onnx.numpy_helper.from_array(scaled, weight.name))
    return model


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("sizes", [(72, 520, 40, 24), (37, 19, 45, 11)])
def test_matmuls_match_cpu(compile_model, precision, sizes):
    row_count, *widths = sizes
    data = create_data((row_count, widths[0]), (row_count, widths[2]))
    data["x"] /= np.float32(np.sqrt(widths[0]))
    capabilities = [75] if precision == "fp32" else [80, 90]
    assert_gradients_match_cpu(compile_model, build_dense(*widths), data, precision, capabilities)


def test_warpgroup_matmuls_match_cpu(compile_model, tmp_path):
    model = build_dense(72, 1024, 64)
    onnx.save(model, tmp_path / "model.onnx")
    flags = ["--loss", "mse", "--batch", 1000, "--precision", "bf16"]
    assert "wgmma.mma_async" in assemble_ptx(
        tmp_path / "model.onnx", tmp_path, *flags, gpu="sm_90a"
    )
    data = create_data((1000, 72), (1000, 64))
    data["x"] /= 8
    assert_gradients_match_cpu(compile_model, model, data, "bf16", [90])


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
@pytest.mark.parametrize(("length", "head_size", "is_causal"), [(37, 48, False), (200, 16, True)])
def test_fused_attention_matches_cpu(compile_model, precision, length, head_size, is_causal):
    shape = (1, length, 2 * head_size)
    model = build_attention(length, head_size, is_causal)
    assert_gradients_match_cpu(compile_model, model, create_data(shape, shape), precision, [90])


def test_fused_attention_memory_is_linear_in_length(tmp_path):
    flags = ["--batch", 1, "--precision", "bf16"]
    short, long = (
        inspect_step(build_attention(length, 64, True), tmp_path, *flags)["arena_bytes"]
        for length in (1024, 4096)
    )
    assert long < 4.5 * short


def test_batch_statistics_are_accurate_far_from_zero(compile_model):
    graph = """m (float[N, 16, 16, 16] x) => (float[N, 16, 16, 16] y) {
        h = Conv (x, w)  y = BatchNormalization (h, scale, bias, mean, variance)
    }"""
    channel_shapes = dict.fromkeys(["scale", "bias", "mean", "variance"], (16,))
    model = build(graph, w=(16, 16, 1, 1), **channel_shapes)
    data = create_data((16, 16, 16, 16), (16, 16, 16, 16), offset=300)
    flags = ["--loss", "mse", "--batch", 16]
    expected, actual = (
        compile_model(model, *flags, *target).grad(data) for target in ([], EMULATOR_FLAGS)
    )
    for name in ["loss", "scale"]:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-3, atol=1e-5)


def test_bf16_activations_move_fewer_bytes(tmp_path):
    model = build_dense(64, 1024, 64)
    tf32, bf16 = (
        inspect_step(model, tmp_path, "--batch", 8192, "--precision", precision)["bytes_moved"]
        for precision in ("tf32", "bf16")
    )
    assert bf16 < 0.7 * tf32
