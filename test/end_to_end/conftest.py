"""Fixtures that compile a model with the built onnxc and run its trainer as a user would."""

import ctypes
import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxc
import pytest
from small_models import mlp

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("ONNXC_BUILD", ROOT / "build"))
ONNXC = BUILD / "bin/onnxc"
os.environ["PATH"] = f"{ONNXC.parent}{os.pathsep}{os.environ['PATH']}"


os.environ["LD_LIBRARY_PATH"] = str(BUILD / "stand-in")
EMULATOR_FLAGS = ["--target", "cuda", "--gpu", "stand-in"]


def pytest_addoption(parser):
    parser.addoption("--cuda", action="store_true", help="run trainers on the CUDA emulator")


def pytest_collection_modifyitems(config, items):
    if config.getoption("cuda"):
        items[:] = [
            item
            for item in items
            if {"compile_model", "compile_library"} & set(item.fixturenames)
            and not item.get_closest_marker("one_target")
        ]


def assemble_ptx(model, directory, *flags, gpu="sm_80"):
    """Asserts that ptxas assembles every kernel without register spills."""
    ptx = directory / "kernels.ptx"
    run(ONNXC, model, "--target", "cuda", "--gpu", gpu, "--emit", "ptx", "-o", ptx, *flags)
    report = run("ptxas", f"--gpu-name={gpu}", "--verbose", ptx, "-o", os.devnull).stderr
    assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}, report
    return ptx.read_text()


def run(*command, status=0, **options):
    """Runs a command, with the arena poisoned, and expects one of these exit statuses."""
    result = subprocess.run(
        [str(word) for word in command],
        capture_output=True,
        errors="replace",
        env=os.environ | {"ONNXC_POISON": "1"} | options.pop("env", {}),
        check=False,
        **options,
    )
    assert result.returncode in np.atleast_1d(status), result.stdout + result.stderr
    return result


def compile_source(model, directory, *flags):
    """The model as C++ source, compiled without optimization and loaded."""
    onnx.save(model, directory / "model.onnx")
    run(ONNXC, "model.onnx", "--emit", "cpp", "-o", "model.cpp", *flags, cwd=directory)
    run("clang++", "-shared", "-fPIC", "model.cpp", "-o", "libmodel.so", cwd=directory)
    return onnxc.Trainer(directory / "libmodel.so")


class Trainer:
    """A compiled model. `data` is always a dictionary of arrays by name."""

    def __init__(self, path):
        self.path = path

    def __call__(self, *arguments, **options):
        return run(self.path, *arguments, **options)

    def on(self, command, data, *flags, **options):
        np.savez(self.path.with_name("data.npz"), **data)
        return self(command, "--data", self.path.with_name("data.npz"), *flags, **options)

    def arrays(self, command, data, *flags):
        self.on(command, data, *flags, "-o", self.path.with_name("out.npz"))
        return dict(np.load(self.path.with_name("out.npz")))

    def predict(self, data, *flags):
        return self.arrays("predict", data, *flags)

    def grad(self, data, *flags):
        return self.arrays("grad", data, *flags)

    def eval(self, data, *flags):
        return json.loads(self.on("eval", data, "--json", *flags).stdout)

    def train(self, data, *flags):
        self.on("train", data, *flags, "-o", self.path.with_name("trained.onnx"))
        return onnx.load(self.path.with_name("trained.onnx"))


@pytest.fixture(scope="session")
def compile_model(tmp_path_factory, pytestconfig):
    """Compiles a ModelProto, a model in ONNX's text syntax, or a file."""

    def compile_model(model, *flags):
        directory = tmp_path_factory.mktemp("trainer")
        if isinstance(model, str):
            model = onnx.parser.parse_model(model)
        if isinstance(model, onnx.ModelProto):
            onnx.save(model, directory / "model.onnx")
            model = directory / "model.onnx"
        if pytestconfig.getoption("cuda"):
            assemble_ptx(model, directory, *flags)
            flags = (*flags, *EMULATOR_FLAGS)
        run(ONNXC, model, "-o", directory / "trainer", *flags)
        return Trainer(directory / "trainer")

    return compile_model


@pytest.fixture(scope="session")
def compile_library(tmp_path_factory, pytestconfig):
    """Compiles a ModelProto into libmodel.so, with flags as the Python package takes them."""
    target = {"cpu": "native"}
    if pytestconfig.getoption("cuda"):
        ctypes.CDLL(BUILD / "stand-in/libcuda.so.1")  # This process has its search path already.
        target = {"target": "cuda", "gpu": "stand-in"}

    def compile_library(model, **flags):
        directory = tmp_path_factory.mktemp("library")
        onnx.save(model, directory / "model.onnx")
        return onnxc.compile_model(
            directory / "model.onnx", directory / "libmodel.so", **target | flags
        )

    return compile_library


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    """A shared library of a small classifier, with a batch of 8."""
    directory = tmp_path_factory.mktemp("library")
    onnx.save(mlp(), directory / "mlp.onnx")
    return onnxc.compile_model(
        directory / "mlp.onnx", directory / "libmlp.so", loss="cross-entropy", batch=8
    )
