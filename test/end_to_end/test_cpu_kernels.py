"""What differs between CPUs: bfloat16 matmuls, and batch tiling."""

import numpy as np
import onnx
import pytest
from conftest import ONNXC, compile_source, run
from small_models import build, get_weights, linear

pytestmark = pytest.mark.one_target
RANDOM = np.random.default_rng(0)


def to_bfloat16(values):
    kind = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
    return values.astype(kind).astype(np.float64)


def test_bf16_rounds_only_operands(compile_model):
    model = linear(inputs=96, outputs=48)
    weights = get_weights(model)
    x = RANDOM.normal(size=(64, 96)).astype(np.float32)
    x[5, 7] = np.array(0x7FFFFFFF, np.uint32).view(np.float32)
    trainer = compile_model(model, "--loss", "none", "--batch", "64", "--precision", "bf16")
    expected = to_bfloat16(x) @ to_bfloat16(weights["w"]) + weights["b"]
    np.testing.assert_allclose(trainer.predict({"x": x})["y"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("cpu", "instruction"), [("znver4", "vdpbf16ps"), ("sapphirerapids", "tdpbf16ps")]
)
def test_bf16_uses_processor_instructions(tmp_path, cpu, instruction):
    onnx.save(linear(inputs=96, outputs=64), tmp_path / "m.onnx")
    flags = ["--loss", "mse", "--precision", "bf16", "--cpu", cpu]
    run(ONNXC, tmp_path / "m.onnx", *flags, "-o", tmp_path / "trainer")
    code = run("llvm-objdump", "-d", tmp_path / "trainer").stdout
    assert instruction in code
    assert "vcvtneps2bf16" in code


def test_bf16_source_matches_trainer(compile_model, tmp_path):
    model = linear(inputs=96, outputs=48)
    flags = ["--loss", "mse", "--batch", "64", "--precision", "bf16"]
    x = RANDOM.normal(size=(45, 96)).astype(np.float32)
    target = RANDOM.normal(size=(45, 48)).astype(np.float32)
    expected = compile_model(model, *flags).grad({"x": x, "target": target})
    for name, actual in compile_source(model, tmp_path, *flags).gradients(x, target).items():
        np.testing.assert_allclose(actual, expected[name], atol=1e-6)


def test_bf16_keeps_lowest_float_mask_finite(compile_model):
    model = build(
        """m (float[N, 64, 32] x, float[N, 1, 64] mask) => (float[N, 64, 32] y) {
            keys = Transpose <perm = [0, 2, 1]> (x)
            scores = MatMul (x, keys)
            masked = Add (scores, mask)
            weights = Softmax (masked)
            y = MatMul (weights, x)
        }"""
    )
    x = RANDOM.normal(size=(32, 64, 32)).astype(np.float32)
    mask = np.full((32, 1, 64), np.finfo(np.float32).min)
    trainer = compile_model(model, "--loss", "none", "--batch", "32", "--precision", "bf16")
    expected = np.broadcast_to(to_bfloat16(x).mean(1, keepdims=True), x.shape)
    np.testing.assert_allclose(trainer.predict({"x": x, "mask": mask})["y"], expected, atol=1e-5)


def build_convolutions():
    return build(
        """m (float[N, 16, 24, 24] x) => (float[N, 16] y) {
            a = Conv <pads = [1, 1, 1, 1]> (x, first)
            b = Tanh (a)
            c = Conv <pads = [1, 1, 1, 1]> (b, second)
            d = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (c)
            e = GlobalAveragePool (d)
            y = Flatten (e)
        }""",
        first=(16, 16, 3, 3),
        second=(16, 16, 3, 3),
    )


def test_batch_tiling_preserves_results_for_any_thread_count(compile_model, tmp_path):
    data = {
        "x": RANDOM.normal(size=(45, 16, 24, 24)).astype(np.float32) / 8,
        "target": RANDOM.normal(size=(45, 16)).astype(np.float32),
    }
    onnx.save(build_convolutions(), tmp_path / "m.onnx")
    trainers = {}
    for batch in [32, 5]:
        flags = ["--loss", "mse", "--batch", batch]
        kernels = run(ONNXC, tmp_path / "m.onnx", *flags, "--emit", "mlir", "--stage", "kernel")
        assert ("kernel.batch_tile" in kernels.stdout) == (batch == 32)
        trainers[batch] = compile_model(build_convolutions(), *flags)

    whole, chained = trainers[5].grad(data), trainers[32].grad(data, "--threads", "1")
    threaded = trainers[32].grad(data, "--threads", "3")
    np.testing.assert_equal(trainers[32].grad(data, "--threads", "128"), threaded)
    for name, expected in whole.items():
        np.testing.assert_allclose(chained[name], expected, atol=2e-4 * np.abs(expected).max())
        np.testing.assert_array_equal(threaded[name], chained[name])


def test_wide_matmul_and_its_gradient_are_blocked(compile_model):
    model = build(
        """m (float[N, 512] x) => (float[N, 8203] y) {
            h = Mul (x, scale)
            y = Gemm <transB = 1> (h, table)
        }""",
        scale=(512,),
        table=(8203, 512),
    )
    scale, table = (get_weights(model)[name].astype(np.float64) for name in ["scale", "table"])
    x = RANDOM.normal(size=(512, 512)).astype(np.float32)
    trainer = compile_model(model, "--loss", "mse", "--batch", "512")
    actual = trainer.grad({"x": x, "target": np.zeros((512, 8203), np.float32)})
    dy = 2 * (x * scale) @ table.T / (512 * 8203)
    for name, expected in [("table", dy.T @ (x * scale)), ("scale", (dy @ table * x).sum(0))]:
        np.testing.assert_allclose(actual[name], expected, atol=1e-5 * np.abs(expected).max())
