"""Runs the front end's programs in float64, with no back end and no runtime."""

import copy
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
import pytest
from conftest import BUILD, ONNXC, run
from onnx import numpy_helper


class Global(NamedTuple):
    symbol: str
    dtype: str
    shape: tuple


class Oracle:
    """A model's globals and programs. Weights start as the model's initializers."""

    def __init__(self, model, *flags):
        with tempfile.TemporaryDirectory() as name:
            source, module = Path(name, "model.onnx"), Path(name, "model.mlir")
            onnx.save(model, source)
            run(ONNXC, source, "--emit", "mlir", "-o", module, *flags)
            self.process = subprocess.Popen(
                [BUILD / "test/oracle/oracle", module],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                bufsize=1,
            )
            self.globals = {}
            while words := self.process.stdout.readline().split():
                symbol, role, label, dtype, *shape = words
                described = Global(symbol, dtype, tuple(map(int, shape)))
                self.globals.setdefault(role, {})[label] = described
        stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        for role in ("parameter", "frozen", "statistic"):
            self.set(role, stored)

    def __del__(self):
        if hasattr(self, "process"):
            self.process.communicate()

    def set(self, role, arrays):
        """Sets those of `arrays` that have the role, repeating them to fill the global."""
        for label, (symbol, dtype, shape) in self.globals.get(role, {}).items():
            if label in arrays:
                values = np.resize(arrays[label], shape).astype(dtype.replace("bool", "int64"))
                print("set", symbol, *values.ravel().tolist(), file=self.process.stdin)

    def get(self, role):
        arrays = {}
        for label, (symbol, dtype, shape) in self.globals.get(role, {}).items():
            print("get", symbol, file=self.process.stdin)
            words = self.process.stdout.readline().split()
            values = np.array(words, dtype.replace("bool", "int64"))
            arrays[label] = values.astype(dtype).reshape(shape)
        return arrays

    def load(self, data):
        """Makes `data` the valid rows of a batch."""
        self.set("input", data)
        self.set("target", data)
        self.set("runtime", {"rows": len(next(iter(data.values())))})
        return self

    def run(self, program):
        print("run", program, file=self.process.stdin)
        return self

    def predict(self):
        return self.run("predict").get("output")

    def loss(self, loss):
        return self.run(f"gradients.{loss}").get("runtime")["loss"]

    def grad(self, loss):
        return {"loss": self.loss(loss), **self.get("gradient")}

    def step(self, loss):
        self.run(f"step.{loss}")
        return self.get("parameter") | self.get("statistic")


def run_onnxruntime(model, x):
    """An independent reference for the output of a graph of graphs.py."""
    model = copy.deepcopy(model)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    del model.opset_import[1:]
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": x})[0]


def assert_finite_differences(oracle):
    gradients = oracle.grad("mse")
    weights = oracle.get("parameter")
    assert not oracle.get("frozen"), "a weight got no gradient"
    random = np.random.default_rng(2)
    for label, value in weights.items():
        direction = random.normal(size=value.shape) * 1e-6
        losses = []
        for moved in (value + direction, value - direction):
            oracle.set("parameter", weights | {label: moved})
            losses.append(oracle.loss("mse"))
        terms = gradients[label] * direction
        # The rules' own constants, such as 2 / √π, are float32.
        error = 1e-6 * np.abs(terms).sum() + 1e-15 * losses[0]
        assert terms.sum() == pytest.approx((losses[0] - losses[1]) / 2, abs=error), label


def assert_close(actual, expected_arrays, tolerance):
    """Each array of `expected_arrays` is matched to within a fraction of its largest element."""
    assert expected_arrays
    for name, expected in expected_arrays.items():
        scale = max(np.abs(expected).max(), 1e-2)
        np.testing.assert_allclose(actual[name], expected, 0, tolerance * scale, err_msg=name)
