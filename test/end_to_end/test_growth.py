"""Ten times the nodes, rows or weights take no more than about ten times the time and memory."""

import os
import subprocess

import numpy as np
import onnx
import pytest
from conftest import ONNXC
from small_models import build, linear

pytestmark = pytest.mark.growth


def measure_cost(*command):
    """Seconds of processor time, and MiB at the peak, which is never below this process's own."""
    with subprocess.Popen(list(map(str, command))) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return np.array([usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024])


def measure_compilation(model, directory):
    onnx.save(model, directory / "model.onnx")
    return measure_cost(
        ONNXC, directory / "model.onnx", "--loss", "mse", "-o", directory / "trainer"
    )


def nodes(scale, directory):
    count = 100 * scale
    layers = "".join(
        f"p{n} = Gemm (h{n}, w{n}, b{n}) t{n} = Tanh (p{n}) h{n + 1} = Add (t{n}, h{n}) "
        for n in range(count)
    )
    shapes = {f"w{n}": (16, 16) for n in range(count)} | {f"b{n}": (16,) for n in range(count)}
    return measure_compilation(
        build(f"m (float[N, 16] h0) => (float[N, 16] h{count}) {{ {layers} }}", **shapes), directory
    )


def steps(scale, directory):
    model = build(
        f"""m (float[N, {100 * scale}, 4] x) => (float[N, 1, 8] y) {{
            states, y = LSTM<hidden_size=8, layout=1>(x, w, r) }}""",
        w=(1, 32, 4),
        r=(1, 32, 8),
    )
    return measure_compilation(model, directory)


def weights(scale, directory):
    return measure_compilation(linear(4000, 1000 * scale), directory)


def rows(scale, directory):
    measure_compilation(linear(4, 1), directory)
    (directory / "table.csv").write_text(
        "a,b,c,d,y\n" + "0.5,1.25,3,-4,2.5\n0,1,2,3,4\n" * 100_000 * scale
    )
    flags = ("--data", directory / "table.csv", "--label", "y", "--threads", 1)
    return measure_cost(directory / "trainer", "train", *flags, "-o", directory / "trained.onnx")


def columns(scale, directory):
    count = 5000 * scale
    measure_compilation(linear(count, 1), directory)
    header = "".join(f"feature{index}," for index in range(count)) + "y\n"
    lines = (",".join(map(str, row)) + "\n" for row in np.eye(100, count + 1, dtype=int))
    (directory / "table.csv").write_text(header + "".join(lines))
    flags = ("--data", directory / "table.csv", "--label", "y", "--standardize", "--threads", 1)
    return measure_cost(directory / "trainer", "train", *flags, "-o", directory / "trained.onnx")


@pytest.mark.parametrize("measure", [nodes, steps, weights, rows, columns])
def test_growth_is_linear(measure, tmp_path):
    usual, large = measure(1, tmp_path), measure(10, tmp_path)
    print(f"{measure.__name__}: {usual.round(2)} to {large.round(2)}")
    assert (large < 15 * usual).all()
