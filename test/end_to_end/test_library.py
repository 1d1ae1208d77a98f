"""Models as libraries: from C and from Python."""

import copy
import os
import pickle
import re
import shutil
import signal

import numpy as np
import onnx
import onnxc
import pytest
from conftest import BUILD, ONNXC, ROOT, run
from small_models import build, get_weights, linear, make_labelled_data, mlp

DATA = make_labelled_data(8)
X, TARGET = DATA["x"], DATA["target"]


def emit(directory, model, library, *flags, **options):
    onnx.save(model, directory / "model.onnx")
    kind = "static" if library.endswith(".a") else "shared"
    return run(ONNXC, "model.onnx", "--emit", kind, "-o", library, *flags, cwd=directory, **options)


@pytest.mark.parametrize("target", [["--cpu", "native"], ["--target", "cuda", "--gpu", "stand-in"]])
def test_two_models_in_one_c_program(tmp_path, target):
    for suffix in [".a", ".so"]:
        libraries = [f"libclassifier{suffix}", f"libregressor{suffix}"]
        emit(tmp_path, mlp(), libraries[0], "--loss", "cross-entropy", *target)
        emit(tmp_path, linear(), libraries[1], "--loss", "mse")
        flags = [
            "-std=c11",
            "-Wall",
            "-Wextra",
            "-Wpedantic",
            "-Werror",
            "-I.",
            "-Wl,-rpath,$ORIGIN",
        ]
        source = ROOT / "test/bindings/train.c"
        run("clang", *flags, source, *libraries, "-pthread", "-lm", "-ldl", cwd=tmp_path)
        assert (
            run(tmp_path / "a.out", env={"LD_LIBRARY_PATH": str(BUILD / "stand-in")}).stderr == ""
        )


@pytest.mark.parametrize("compiler", ["gcc", "g++", "clang", "clang++"])
def test_libraries_link_with_default_flags(compiler, library, static_library, tmp_path):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    source = tmp_path / ("main.cpp" if compiler.endswith("++") else "main.c")
    source.write_text(
        """#include "mlp.hpp"
        int main() {
          std::vector<float> x(4);
          const int64_t label[] = {1};
          return mlp::Trainer().step(x, label) > 0 ? 0 : 1;
        }"""
        if compiler.endswith("++")
        else """#include "mlp.h"
        int main(void) { return onnxc_batch(&mlp_model) == 8 ? 0 : 1; }"""
    )
    # The toolchain's Clang links against glibc 2.28, which has these apart from libc.
    for path, *flags in [[library], [static_library, "-pthread", "-ldl"]]:
        run(compiler, source, path, *flags, f"-I{path.parent}", "-o", tmp_path / "main")
        run(tmp_path / "main", env={"LD_LIBRARY_PATH": str(path.parent)})


@pytest.fixture(scope="module")
def static_library(tmp_path_factory):
    directory = tmp_path_factory.mktemp("static")
    emit(directory, mlp(), "libmlp.a", "--loss", "cross-entropy", "--batch", 8)
    return directory / "libmlp.a"


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, pickle.dumps])
def test_copy_of_trainer_continues_independently(clone, library, tmp_path):
    path = shutil.copy(library, tmp_path)
    original = onnxc.Trainer(path, lr=0.05)
    original.step(X, TARGET)
    original.label = "first"
    duplicate = clone(original)
    os.remove(path)
    if clone is pickle.dumps:
        duplicate = pickle.loads(duplicate)
    losses = [original.step(X, TARGET) for _ in range(3)]
    duplicate.blend(original, 0)
    del original
    assert [duplicate.step(X, TARGET) for _ in range(3)] == losses
    assert duplicate.label == "first"


def test_trainer_without_loss_can_be_copied(compile_library):
    original = onnxc.Trainer(compile_library(linear(), loss="none"))
    np.testing.assert_array_equal(copy.copy(original).predict(X)["y"], original.predict(X)["y"])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_uses_and_destroys_multithreaded_trainer(tmp_path):
    emit(tmp_path, mlp(64, 512), "libwide.so", "--loss", "mse", "--batch", 256, "--cpu", "native")
    trainer = onnxc.Trainer(tmp_path / "libwide.so", threads=3)
    data = np.ones((256, 64), np.float32), np.ones((256, 3), np.float32)
    trainer.step(*data)
    expected = copy.copy(trainer).step(*data)
    for steps_in_child in (False, True):
        if (child := os.fork()) == 0:
            signal.alarm(30)  # Ends a deadlocked child.
            is_correct = not steps_in_child or trainer.step(*data) == expected
            del trainer
            os._exit(0 if is_correct else 1)
        assert os.waitpid(child, 0)[1] == 0
    assert trainer.step(*data) == expected


def test_names_from_model_never_become_code(tmp_path):
    model = build("m (float[N, 2] a, float[N, 2] b) => (float[N, 2] y) { y = Sub (a, b) }")
    for i, name in enumerate(["*/ class\n#error", "class error\\"]):
        model.graph.input[i].name = model.graph.node[0].input[i] = name
    emit(tmp_path, model, "libodd.a", "--loss", "none", "--cpu", "native")
    run(
        "clang++",
        "-std=c++20",
        "-Wall",
        "-Werror",
        "-fsyntax-only",
        "-include",
        tmp_path / "odd.hpp",
        "-xc++",
        "/dev/null",
    )


def test_library_needs_loss_and_usable_name(tmp_path):
    assert "--loss" in emit(tmp_path, linear(), "libm1.a", status=1).stderr
    for name in ("3", "union", "signal", "exp", "features"):
        flags = ("--loss", "mse", "--cpu", "native")
        assert "namespace" in emit(tmp_path, linear(), f"lib{name}.a", *flags, status=1).stderr
    assert [file.name for file in tmp_path.iterdir()] == ["model.onnx"]


def test_python_binding_matches_trainer(library, compile_model, tmp_path):
    trainer = onnxc.Trainer(library, lr=0.01, threads=2)
    for _ in range(3):
        trainer.step(X, TARGET), trainer.step(X[:5], TARGET[:5])
    trainer.save_onnx(tmp_path / "trained.onnx")

    program = compile_model(mlp(), "--loss", "cross-entropy", "--batch", 8)
    rows = {name: np.concatenate([array, array[:5]]) for name, array in DATA.items()}
    expected = program.train(rows, "--epochs", 3, "--lr", 0.01, "--no-shuffle")
    for name, values in get_weights(expected).items():
        np.testing.assert_allclose(trainer.read(name), values, atol=1e-5)
    weights = ["--weights", tmp_path / "trained.onnx"]
    np.testing.assert_allclose(
        trainer.predict(X[:1])["y"], program.predict(DATA, *weights)["y"][:1], atol=1e-5
    )
    np.testing.assert_allclose(
        trainer.gradients(X, TARGET)["v"], program.grad(DATA, *weights)["v"], atol=1e-5
    )


def test_failed_call_changes_nothing(library, tmp_path):
    trainer = onnxc.Trainer(library)
    trainer.step(X, TARGET)
    trainer.save_checkpoint(tmp_path / "before")
    for call, message in [
        (lambda: trainer.step(X * np.nan, TARGET), 'value 0 of "x" is nan'),
        (lambda: trainer.step(X[:3], TARGET), "has 64 bytes, but 3 rows take 24"),
        (lambda: trainer.step(X.T, TARGET), "has shape"),
        (lambda: trainer.step(np.tile(X, (2, 1)), np.tile(TARGET, 2)), "1 to 8 rows, not 16"),
        (lambda: trainer.step(X[:0], TARGET[:0]), "1 to 8 rows, not 0"),
        (lambda: trainer.set(lr=np.inf), "finite"),
        (lambda: trainer.load_weights(library), "libmlp.so: the file is not"),
    ]:
        with pytest.raises(onnxc.Error, match=message):
            call()
    trainer.save_checkpoint(tmp_path / "after")
    assert (tmp_path / "before").read_bytes() == (tmp_path / "after").read_bytes()
    assert np.float32(1e-38) / np.float32(4) > 0, "denormals are still being flushed"


def test_runtime_in_library_is_under_300_kib(tmp_path):
    """This model adds next to nothing of its own, while the runtime is the same for any."""
    emit(tmp_path, linear(1, 1), "libbare.so", "--loss", "none", "--batch", 1, "--cpu", "x86-64-v3")
    assert (tmp_path / "libbare.so").stat().st_size <= 300 * 1024


def test_binaries_need_only_documented_glibc_version(compile_model, library):
    trainer = compile_model(mlp(), "--loss", "cross-entropy")
    for binary in [trainer.path, library]:
        needs = run("llvm-readelf", "--version-info", binary).stdout
        versions = {int(minor) for minor in re.findall(r"GLIBC_2\.(\d+)", needs)}
        assert max(versions) <= 17, f"{binary} needs glibc 2.{max(versions)}"


def test_blend(library):
    target, source = onnxc.Trainer(library), onnxc.Trainer(library)
    source.write("w", np.ones((4, 16)))
    target.blend(source, 0.25)
    np.testing.assert_allclose(target.read("w"), 0.75 * get_weights(mlp())["w"] + 0.25, atol=1e-7)


def test_python_reloads_recompiled_library(tmp_path):
    for batch in (2, 3):
        emit(tmp_path, linear(), "libsame.so", "--loss", "mse", "--batch", batch, "--cpu", "native")
        assert onnxc.Trainer(tmp_path / "libsame.so").batch == batch


@pytest.mark.parametrize(("cpu", "lanes"), [("x86-64-v2", 4), ("x86-64-v3", 8), ("x86-64-v4", 16)])
def test_each_variant_uses_its_widest_vectors(tmp_path, cpu, lanes):
    onnx.save(mlp(hidden=64), tmp_path / "model.onnx")
    code = run(ONNXC, tmp_path / "model.onnx", "--cpu", cpu, "--emit", "llvm").stdout
    assert f"load <{lanes} x float>" in code


@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
@pytest.mark.one_target
def test_older_cpu_gets_older_variant_or_message(compile_model):
    trainer = compile_model(linear(), "--loss", "mse", "--cpu", "x86-64-v3,x86-64-v2,x86-64-v4")
    for cpu, variant in [("Nehalem", "x86-64-v2"), ("Haswell", "x86-64-v3")]:
        assert variant in run("qemu-x86_64", "-cpu", cpu, trainer.path, "info").stdout
        run("qemu-x86_64", "-cpu", cpu, trainer.path, "profile")
    failure = run("qemu-x86_64", "-cpu", "core2duo", trainer.path, "info", status=1)
    assert "compiled for x86-64-v2, but this CPU lacks sse4" in failure.stderr
