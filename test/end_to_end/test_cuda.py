"""What only CUDA trainers do, and proof that the CUDA emulator notices broken kernels."""

import json
import re
import shutil

import numpy as np
import onnx
import pytest
from conftest import EMULATOR_FLAGS, ONNXC, Trainer, assemble_ptx, run
from small_models import build, get_weights, make_labelled_data, mlp

pytestmark = pytest.mark.one_target
FLAGS = ["--loss", "cross-entropy", "--batch", 16]
DATA = make_labelled_data(rows=70)


def build_deep_mlp():
    graph = """mlp (float[N, 784] x) => (float[N, 10] y) {
        h = Gemm (x, u, a)  r = Relu (h)  g = Gemm (r, v, b)  s = Relu (g)  y = Gemm (s, w, c)
    }"""
    return build(graph, u=(784, 512), a=(512,), v=(512, 256), b=(256,), w=(256, 10), c=(10,))


def build_convnet():
    graph = """net (float[N, 32, 28, 28] x) => (float[N, 10] y) {
        h = Conv <pads = [1, 1, 1, 1]> (x, u, a)
        r = Relu (h)
        g = Conv <strides = [2, 2]> (r, v)
        p = GlobalAveragePool (g)
        f = Flatten (p)
        y = MatMul (f, w)
    }"""
    return build(graph, u=(128, 32, 3, 3), a=(128,), v=(256, 128, 3, 3), w=(256, 10))


@pytest.fixture(scope="module")
def trainer(compile_model):
    return compile_model(mlp(hidden=40), *FLAGS, *EMULATOR_FLAGS)


def count_calls(trainer, *arguments, **settings):
    """What a command asked the driver to do."""
    counts = trainer.path.with_name("counts")
    trainer.on(*arguments, env={"STAND_IN_COUNTS": str(counts), **settings})
    return {name: int(count) for name, count in map(str.split, counts.read_text().splitlines())}


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"STAND_IN_DEVICES": "0"}, "finds no GPU"),
        ({"STAND_IN_VERSION": "11040"}, "supports CUDA 11.4, but 12.0 or later is needed"),
        ({"STAND_IN_CAPABILITY": "70"}, "compiled for sm_75 or later, but the GPU is sm_70"),
        ({"STAND_IN_MEMORY": "1000"}, "needs 2 MB of the GPU's memory, but 0 MB are free"),
    ],
)
def test_unsupported_hardware_is_reported(trainer, setting, message):
    assert message in trainer.on("eval", DATA, env=setting, status=1).stderr


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="this machine has a driver")
def test_missing_driver_is_reported(trainer):
    done = trainer.on("eval", DATA, env={"LD_LIBRARY_PATH": ""}, status=1)
    assert "NVIDIA's driver (libcuda.so.1) cannot be loaded" in done.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gpu", "sm_75", "--precision", "tf32"], "need the tensor cores of sm_80 or later"),
        (["--gpu", "sm_61"], "--gpu sm_61 is not one of"),
    ],
)
def test_invalid_targets_are_refused(tmp_path, flags, message):
    onnx.save(mlp(), tmp_path / "model.onnx")
    command = [ONNXC, tmp_path / "model.onnx", "--target", "cuda", "-o", tmp_path / "trainer"]
    assert message in run(*command, *flags, status=1).stderr


def test_batches_share_graphs_and_host_does_not_wait_for_them(trainer):
    few, many = (count_calls(trainer, "eval", make_labelled_data(rows=16 * n)) for n in (1, 21))
    assert many["graphs"] - few["graphs"] == 1
    assert many["stream_waits"] == few["stream_waits"]


def test_data_too_large_for_device_is_streamed(trainer, tmp_path):
    command = ["train", DATA, "--steps", 20, "-o"]
    kept = count_calls(trainer, *command, tmp_path / "kept.onnx")
    assert kept["allocations"] == 3  # The arena, the inputs and the targets.
    no_space = str(kept["first_bytes"])
    streamed = count_calls(trainer, *command, tmp_path / "streamed.onnx", STAND_IN_MEMORY=no_space)
    assert streamed["allocations"] == 1
    assert (tmp_path / "streamed.onnx").read_bytes() == (tmp_path / "kept.onnx").read_bytes()


def test_three_layer_step_takes_at_most_eight_launches(tmp_path):
    onnx.save(build_deep_mlp(), tmp_path / "model.onnx")
    flags = ["--loss", "cross-entropy", "--batch", 64, "--target", "cuda", "--json"]
    report = json.loads(run(ONNXC, "inspect", tmp_path / "model.onnx", *flags).stdout)
    assert report["step"]["launch_count"] <= 8


@pytest.mark.parametrize(
    ("gpu", "precision", "instruction"),
    [
        ("sm_75", "fp32", "fma.rn.f32"),
        ("sm_80", "tf32", "mma.sync.aligned.m16n8k8.row.col.f32.tf32"),
        ("sm_90", "bf16", "mma.sync.aligned.m16n8k16.row.col.f32.bf16"),
        ("sm_120", "fp32", "ld.global.v4"),
    ],
)
def test_large_tiles_assemble_without_spills(tmp_path, gpu, precision, instruction):
    onnx.save(build_convnet(), tmp_path / "model.onnx")
    flags = ["--loss", "cross-entropy", "--batch", 128, "--precision", precision]
    assert instruction in assemble_ptx(tmp_path / "model.onnx", tmp_path, *flags, gpu=gpu)


@pytest.mark.parametrize(("precision", "bits"), [("tf32", 10), ("bf16", 7)])
def test_tensor_cores_round_only_operands(compile_model, precision, bits):
    model = build("m (float[N, 40] x) => (float[N, 24] y) { y = MatMul (x, w) }", w=(40, 24))
    x = np.random.default_rng(1).standard_normal((19, 40), dtype=np.float32)
    flags = ["--loss", "none", "--batch", 19, "--precision", precision, *EMULATOR_FLAGS]

    def round_operand(values):
        fraction, exponent = np.frexp(values.astype(np.float64))
        return np.ldexp(np.round(np.ldexp(fraction, bits + 1)), exponent - bits - 1)

    actual = compile_model(model, *flags).predict({"x": x})["y"]
    np.testing.assert_allclose(
        actual, round_operand(x) @ round_operand(get_weights(model)["w"]), atol=1e-5
    )


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (rb"call void @llvm\.nvvm\.barrier[^\n]*", b"", "a race on shared memory"),
        # The last buffer of the first kernel is the one that it writes.
        (
            rb"getelementptr i8, ptr %0, i64 %3\b",
            b"getelementptr i8,ptr%0,i64-99999",
            "a store is out of bounds",
        ),
    ],
)
def test_emulator_catches_broken_kernel(compile_model, tmp_path, pattern, replacement, message):
    model = build("m (float[N, 40] x) => (float[N, 24] y) { y = MatMul (x, w) }", w=(40, 24))
    whole = compile_model(model, "--loss", "none", "--batch", 19, *EMULATOR_FLAGS)
    data = {"x": np.ones((19, 40), np.float32)}
    whole.predict(data)

    broken = Trainer(shutil.copy(whole.path, tmp_path / "broken"))
    image = re.sub(pattern, lambda old: replacement.ljust(len(old[0])), whole.path.read_bytes())
    broken.path.write_bytes(image)
    assert message in broken.on("predict", data, "-o", tmp_path / "out.npz", status=1).stderr


def test_sum_of_many_tensors_fits_launch(compile_model):
    count = 600
    names = [f"w{i}" for i in range(count)]
    graph = f"m (float[N, 4] x) => (float[N, 4] y) {{ y = Sum (x, {', '.join(names)}) }}"
    model = build(graph, **dict.fromkeys(names, (4,)))
    actual = compile_model(model, "--loss", "mse", *EMULATOR_FLAGS).predict({"x": DATA["x"]})["y"]
    np.testing.assert_allclose(actual, DATA["x"] + sum(get_weights(model).values()), atol=1e-4)
