"""Trainers and libraries for AArch64, run under QEMU, against this machine's."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from conftest import BUILD, ONNXC, ROOT, Trainer, run
from small_models import build, get_weights, linear, mlp

pytestmark = [
    pytest.mark.one_target,
    pytest.mark.skipif(not (BUILD / "lib/onnxc/aarch64").exists(), reason="needs that runtime"),
]
TRIPLE = "aarch64-conda-linux-gnu"


def emulator():
    qemu = Path(shutil.which("qemu-execve-aarch64"))
    return [qemu, "-L", qemu.parents[1] / TRIPLE / "sysroot"]


class Emulated(Trainer):
    def __call__(self, *arguments, **options):
        return run(*emulator(), self.path, *arguments, **options)


def test_trainer_matches_x86(compile_model, tmp_path):
    model = build(
        """m (float[N, 5, 10, 10] x) => (float[N, 7] y) {
            a = Conv <pads = [1, 1, 1, 1]> (x, first)
            b = Tanh (a)
            c = Conv <pads = [1, 1, 1, 1]> (b, second)
            d = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (c)
            e = Flatten (d)
            f = LayerNormalization (e, scale)
            y = Gemm (f, w)
        }""",
        first=(16, 5, 3, 3),
        second=(18, 16, 3, 3),
        scale=(450,),
        w=(450, 7),
    )
    flags = ["--loss", "cross-entropy", "--batch", "16", "--optimizer", "sgd"]
    onnx.save(model, tmp_path / "m.onnx")
    run(ONNXC, tmp_path / "m.onnx", *flags, "--triple", "aarch64-linux-gnu", "-o", tmp_path / "t")
    assert "fmla\tv" in run("llvm-objdump", "-d", tmp_path / "t").stdout

    random = np.random.default_rng(0)
    data = {"x": random.normal(size=(21, 5, 10, 10)).astype("f"), "target": np.arange(21) % 7}
    expected = get_weights(compile_model(model, *flags).train(data, "--lr", "0.1"))
    one, three = (
        get_weights(Emulated(tmp_path / "t").train(data, "--lr", "0.1", "--threads", threads))
        for threads in ["1", "3"]
    )
    for name, values in expected.items():
        np.testing.assert_allclose(one[name], values, atol=2e-5)
        np.testing.assert_array_equal(three[name], one[name])


def test_libraries_link_into_program(tmp_path):
    for model, loss, kind, library in [
        (mlp(), "cross-entropy", "static", "libclassifier.a"),
        (linear(), "mse", "shared", "libregressor.so"),
    ]:
        onnx.save(model, tmp_path / "m.onnx")
        flags = ["--loss", loss, "--emit", kind, "--triple", "aarch64-linux-gnu"]
        run(ONNXC, "m.onnx", *flags, "-o", library, cwd=tmp_path)
    flags = [f"--target={TRIPLE}", f"--sysroot={emulator()[2]}", "-fuse-ld=lld", "-static-libgcc"]
    files = [ROOT / "test/bindings/train.c", "libclassifier.a", "libregressor.so"]
    system = ["-pthread", "-lm", "-ldl", "-Wl,-rpath,$ORIGIN"]
    run("clang", *flags, "-I.", *files, *system, cwd=tmp_path)
    run(*emulator(), tmp_path / "a.out")


def test_unsupported_triple_suggests_emit_cpp(tmp_path):
    onnx.save(mlp(), tmp_path / "m.onnx")
    command = [ONNXC, tmp_path / "m.onnx", "--loss", "mse", "-o", tmp_path / "t", "--triple"]
    assert "--emit cpp" in run(*command, "arm64-apple-macos", status=1).stderr
    assert "does not name an architecture" in run(*command, "abacus", status=1).stderr
