"""Random graphs against ONNX Runtime's outputs, and the float64 evaluator's gradients and step.

ONNXC_GRAPHS=FIRST:END chooses the seeds.
"""

import os
import random

import numpy as np
import pytest
from conftest import compile_source
from graphs import build
from oracle import Oracle, assert_close, run_onnxruntime
from random_graphs import generate_graph
from small_models import get_weights

SEEDS = range(*map(int, os.environ.get("ONNXC_GRAPHS", "0:12").split(":")))


def concatenate_arrays(arrays):
    """A gradient that is exactly 0, as of a bias before a normalization, has no scale of its own."""
    return np.concatenate([np.ravel(arrays[name]) for name in sorted(arrays)])


class Case:
    """What a seed chooses, and the results that are expected of it."""

    def __init__(self, seed, batch_sizes=(2, 3, 5, 8, 13, 16, 21)):
        graph, choices = generate_graph(seed), random.Random(seed)
        print(graph.row, graph.body)
        batch = choices.choice(batch_sizes)
        self.cpu = choices.choice(["native", "native", "x86-64", "x86-64-v2"])
        self.flags = ("--loss", "mse", "--optimizer", "sgd", "--batch", batch)
        self.model = build(graph, choices.choice(["N", "N", 1, 2]))
        normal = np.random.default_rng(seed).normal
        x = normal(size=(choices.randint(2, batch), *graph.row)).astype(np.float32)
        self.outputs = {"y": run_onnxruntime(build(graph), x)}
        self.data = {"x": x, "target": normal(size=self.outputs["y"].shape).astype(np.float32)}
        self.oracle = Oracle(self.model, *self.flags).load(self.data)
        self.gradients = self.oracle.grad("mse")
        self.loss = self.gradients.pop("loss")

    def check_graph(self, outputs, loss, gradients, tolerance=1e-4):
        assert_close(outputs, self.outputs, tolerance)
        assert loss == pytest.approx(self.loss, rel=tolerance)
        assert_close(
            {"all": concatenate_arrays(gradients)},
            {"all": concatenate_arrays(self.gradients)},
            tolerance,
        )


@pytest.mark.parametrize("seed", SEEDS[:: 1 if "ONNXC_GRAPHS" in os.environ else 4])
def test_random_graph_as_source(seed, tmp_path):
    case = Case(seed)
    trainer, batch = compile_source(case.model, tmp_path, *case.flags), case.data.values()
    outputs, gradients = trainer.predict(case.data["x"]), trainer.gradients(*batch)
    case.check_graph(outputs, trainer.step(*batch), gradients)


@pytest.mark.one_target
@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph_in_bf16(seed, compile_model):
    """The batch is large enough for matmuls to be packed, and the data fills only part of it."""
    case = Case(seed, batch_sizes=(48, 65, 128))
    trainer = compile_model(case.model, *case.flags, "--cpu", case.cpu, "--precision", "bf16")
    gradients = trainer.grad(case.data, "--threads", 1)
    assert_close(trainer.grad(case.data, "--threads", 3), gradients, 0)
    case.check_graph(trainer.predict(case.data), gradients.pop("loss"), gradients, 2**-4)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph_as_trainer(seed, compile_model):
    case = Case(seed)
    data, oracle = case.data, case.oracle
    trainer = compile_model(case.model, *case.flags, "--cpu", case.cpu)
    gradients = trainer.grad(data, "--threads", 1)
    case.check_graph(trainer.predict(data), gradients.pop("loss"), gradients)

    before = oracle.get("parameter")
    rate = 1 / max(np.abs(concatenate_arrays(case.gradients)).max(), 1e-2)
    oracle.set("hyperparameter", {"lr": rate})
    after = oracle.step("mse")
    steps = [
        get_weights(trainer.train(data, "--lr", rate, "--no-shuffle", "--threads", threads))
        for threads in (1, 3)
    ]
    assert_close(steps[1], steps[0], 0)
    moved = [
        concatenate_arrays({name: step[name] - before[name] for name in before})
        for step in (steps[0], after)
    ]
    np.testing.assert_allclose(*moved, 0, 1e-4)
    assert_close(steps[0], after, 1e-3)
