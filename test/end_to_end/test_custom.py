"""Custom operators, against the same mathematics in standard ones."""

import sys

import numpy as np
import onnx
import onnxc
import pytest
from conftest import BUILD, ONNXC, ROOT, run

EXAMPLE = ROOT / "examples/snake"
TEXT = (EXAMPLE / "model.onnxtxt").read_text()
DECOMPOSED = TEXT.replace(
    "active = com.example.Snake <amplitude = 0.5> (hidden, frequency)",
    """phase = Mul (hidden, frequency)
    sine = Sin (phase)
    square = Mul (sine, sine)
    half = Constant <value_float = 0.5> ()
    ripple = Mul (square, half)
    active = Add (hidden, ripple)""",
)
FLAGS = ["--loss", "mse", "--param", "layer*", "--batch", "16"]
X = np.linspace(-2, 2, 21, dtype=np.float32).reshape(-1, 1)
DATA = {"x": X, "target": np.sin(3 * X)}


def compile_object(source, directory):
    flags = ["-c", "-O2", "-fPIC", f"-I{BUILD / 'include'}", f"-I{ROOT}"]
    run("clang++", *flags, source, "-o", directory / "snake.o")
    return directory / "snake.o"


@pytest.fixture
def snake(tmp_path, pytestconfig):
    directory = ROOT / "test/cuda_emulator" if pytestconfig.getoption("cuda") else EXAMPLE
    return compile_object(directory / "snake.cpp", tmp_path)


@pytest.mark.parametrize(
    ("rows", "choice"),
    [("rows", "--train"), ("1", "--train"), ("3", "--train"), ("rows", "--freeze")],
)
def test_custom_operator_matches_standard_operators(compile_model, snake, rows, choice):
    flags = [*FLAGS, choice, "frequency"]
    custom = compile_model(TEXT.replace("rows", rows), *flags, "--link", snake)
    standard = compile_model(DECOMPOSED, *flags)
    ours, theirs = custom.grad(DATA), standard.grad(DATA)
    assert ours.keys() == theirs.keys() and ("frequency" in ours) == (choice == "--train")
    for name, gradient in theirs.items():
        np.testing.assert_allclose(ours[name], gradient, rtol=1e-4, atol=1e-6)

    def train_and_get_weights(trainer):
        trainer.train(DATA, "--epochs", "5", "--lr", "0.05")
        return trainer.predict({"x": X}, "--weights", trainer.path.with_name("trained.onnx"))["y"]

    np.testing.assert_allclose(
        train_and_get_weights(custom), train_and_get_weights(standard), atol=1e-4
    )


def test_gradient_check_detects_wrong_gradient(tmp_path):
    for name in ["snake.cpp", "snake.h"]:
        wrong = (EXAMPLE / name).read_text().replace("sinf(2 * ", "sinf(1 * ")
        (tmp_path / name).write_text(wrong)
    for status, directory in enumerate([EXAMPLE, tmp_path]):
        library = onnxc.compile_model(
            EXAMPLE / "model.onnxtxt",
            tmp_path / "libwave.so",
            loss="mse",
            param="layer*",
            link=compile_object(directory / "snake.cpp", tmp_path),
        )
        binding = {"PYTHONPATH": str(ROOT / "runtime/bindings/python")}
        done = run(
            sys.executable, EXAMPLE / "check_gradient.py", library, status=status, env=binding
        )
        assert "frequency: off by" in done.stdout


def test_missing_functions_are_reported(tmp_path, snake):
    onnx.save(onnx.parser.parse_model(TEXT.replace("Snake", "Adder")), tmp_path / "model.onnx")
    command = [ONNXC, tmp_path / "model.onnx", *FLAGS, "-o", tmp_path / "libwave.so"]
    assert "--link" in run(*command, status=1).stderr
    for kind in ["exe", "shared"]:
        stderr = run(*command, "--emit", kind, "--link", snake, status=1).stderr
        assert "com_example_Adder_backward" in stderr
    assert not (tmp_path / "libwave.so").exists()
