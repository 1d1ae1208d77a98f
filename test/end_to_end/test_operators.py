"""What each operator computes, against a sample of the node tests that ship with ONNX."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import pytest
from conftest import ONNXC, run
from graphs import Graph, build
from onnx import TensorProto, numpy_helper
from oracle import Oracle

NODE_TESTS = Path(onnx.__file__).parent / "backend/test/data/node"
TYPES = {*range(TensorProto.FLOAT, TensorProto.UINT64 + 1)} - {TensorProto.STRING}
MAX_STEP_COUNT = 4
# Their results are random, or hold the bits of a double.
EXCLUDED = ("test_training_dropout", "test_bernoulli", "test_bitcast_float64", "test_bitcast_int64")


def group_by_operator():
    """The tests of a single supported node on ordinary tensors."""
    supported = run(ONNXC, "operators").stdout.replace(",", " ").replace(".", " ").split()
    found = defaultdict(list)
    for directory in sorted(NODE_TESTS.iterdir()):
        graph = onnx.load(directory / "model.onnx").graph
        types = {value.type.tensor_type.elem_type for value in [*graph.input, *graph.output]}
        operator = graph.node[-1].op_type
        if len(graph.node) == 1 and operator in supported and types <= TYPES:
            if "expanded" not in directory.name and not directory.name.startswith(EXCLUDED):
                found[operator].append(directory)
    return found


TESTS = group_by_operator()


def tensors(directory, kind, values):
    paths = (directory / f"test_data_set_0/{kind}_{at}.pb" for at in range(len(values)))
    return [onnx.load_tensor(path) for path in paths]


@pytest.mark.parametrize("operator", TESTS)
def test_operator(operator):
    """Every input becomes an initializer, so that those which decide a shape are known."""
    directories = TESTS[operator]
    for directory in directories[:: 1 + len(directories) // MAX_STEP_COUNT]:
        model = onnx.load(directory / "model.onnx")
        graph = model.graph
        for value, tensor in zip(
            graph.input, tensors(directory, "input", graph.input), strict=True
        ):
            tensor.name = value.name
            graph.initializer.append(tensor)
        outputs = Oracle(model, "--loss", "none").predict()
        expected_tensors = tensors(directory, "output", graph.output)
        for value, expected in zip(
            graph.output, map(numpy_helper.to_array, expected_tensors), strict=True
        ):
            actual = outputs[value.name].astype(expected.dtype)
            rtol, atol = (5e-3, 1e-3) if expected.dtype == np.float16 else (1e-3, 1e-5)
            rtol, atol = (rtol, atol) if expected.dtype.kind == "f" else (0, 0)
            np.testing.assert_allclose(
                actual, expected, rtol, atol, err_msg=directory.name, strict=True
            )


@pytest.mark.parametrize(
    ("call", "mean", "deviation"),
    [
        ("RandomUniformLike<low=1.0, high=3.0>(h)", 2, 3**-0.5),
        ("RandomNormalLike<mean=-1.0, scale=2.0>(h)", -1, 2),
        ("RandomUniform<shape=[1, 20000]>()", 0.5, 12**-0.5),
        ("RandomNormal<shape=[1, 20000]>()", 0, 1),
        ("Bernoulli(x)", 0.2, 0.4),
        ("Multinomial<sample_size=20000>(c[[0.0, 1.0986123]])", 0.75, 3**0.5 / 4),
    ],
)
def test_random_operator(call, mean, deviation, compile_model):
    trainer = compile_model(build(Graph((20000,), f"y = {call}"), 1), "--loss", "none")
    y = trainer.predict({"x": np.full((1, 20000), 0.2, np.float32)})["y"]
    assert (y.mean(), y.std()) == pytest.approx((mean, deviation), abs=0.03 * deviation)
