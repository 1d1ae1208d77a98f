"""Every operator's gradient, its rows and its compiled code, against the float64 evaluator."""

import re

import numpy as np
import pytest
from conftest import ONNXC, ROOT, run
from graphs import GRAPHS, build
from onnx import numpy_helper
from oracle import Oracle, assert_close, assert_finite_differences

BATCH = 5
FLAGS = ("--loss", "mse", "--optimizer", "sgd")

# Their outputs are integers, constants or random, or they are piecewise constant.
NO_GRADIENT = """
    And ArgMax ArgMin Bernoulli BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor
    BlackmanWindow Ceil Constant ConstantOfShape ConvInteger DynamicQuantizeLinear Equal EyeLike
    Floor Greater GreaterOrEqual HammingWindow HannWindow Hardmax IsInf IsNaN Less LessOrEqual
    MatMulInteger MelWeightMatrix Multinomial Not OptionalHasElement Or QLinearConv QLinearMatMul
    QuantizeLinear RandomNormal RandomNormalLike RandomUniform RandomUniformLike Range Round
    SequenceEmpty SequenceLength Shape Sign Size Xor""".split()


def prepare_case(name):
    """A graph's oracle, loaded with a batch that is short if the graph allows it."""
    graph = GRAPHS[name]
    oracle = Oracle(build(graph), *FLAGS, "--batch", BATCH, "--train", "w*")
    rows = BATCH if graph.mixes_rows else BATCH - 2
    random = np.random.default_rng(1)
    shape = oracle.globals["output"]["y"].shape[1:]
    data = {
        "x": random.normal(size=(rows, *graph.row)).astype(np.float32),
        "target": random.normal(size=(rows, *shape)).astype(np.float32),
    }
    return oracle.load(data), data


@pytest.mark.parametrize("name", GRAPHS)
def test_gradient_matches_finite_differences(name):
    oracle, _ = prepare_case(name)
    assert_finite_differences(oracle)


@pytest.mark.parametrize("name", [name for name in GRAPHS if not GRAPHS[name].mixes_rows])
def test_padded_batch_matches_valid_rows(name):
    oracle, data = prepare_case(name)
    exact = Oracle(build(GRAPHS[name]), *FLAGS, "--batch", len(data["x"]), "--train", "w*")
    expected = exact.load(data).grad("mse") | exact.step("mse")
    for batch in ("N", 1, 2):
        oracle = Oracle(build(GRAPHS[name], batch), *FLAGS, "--batch", BATCH, "--train", "w*")
        assert oracle.globals["input"]["x"].shape[0] == BATCH
        assert_close(oracle.load(data).grad("mse") | oracle.step("mse"), expected, 1e-6)


@pytest.mark.parametrize("name", GRAPHS)
def test_compiled_code_matches_evaluator(name, compile_model):
    oracle, data = prepare_case(name)
    trainer = compile_model(build(GRAPHS[name]), *FLAGS, "--batch", BATCH, "--train", "w*")
    assert_close(trainer.predict(data), {"y": oracle.predict()["y"][: len(data["x"])]}, 1e-5)
    assert_close(trainer.grad(data), oracle.grad("mse"), 1e-4)

    before = oracle.get("parameter") | oracle.get("statistic")
    oracle.set("hyperparameter", {"lr": 0.5})
    after = oracle.step("mse")
    trained = trainer.train(data, "--steps", 1, "--lr", 0.5, "--no-shuffle").graph.initializer
    moved = {t.name: numpy_helper.to_array(t) - before[t.name] for t in trained}
    assert_close(moved, {label: after[label] - before[label] for label in after}, 1e-4)


def test_graphs_use_every_operator_that_has_gradient():
    page = run(ONNXC, "operators").stdout
    lists = re.findall(r"^## .*\n\n((?:.+\n)+)", page, re.MULTILINE)
    listed = {name.strip(".") for text in lists for name in re.findall(r"[\w.]+", text)}
    used = {word for graph in GRAPHS.values() for word in re.findall(r"[\w.]+", graph.body)}
    missing = listed - used - set(NO_GRADIENT)
    assert {name for name in missing if ".training." not in name} == set()


def test_operators_doc_is_current():
    assert run(ONNXC, "operators").stdout == (ROOT / "docs/operators.md").read_text()
