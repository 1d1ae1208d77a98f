"""Untrained models, as their exporters wrote them, follow their own frameworks' steps."""

from pathlib import Path

import numpy as np
import onnx
import pytest

RECORDS = sorted(Path(__file__).with_name("recorded").glob("*-*.npz"))


@pytest.mark.parametrize("path", RECORDS, ids=lambda path: path.stem)
def test_training_matches_framework(path, compile_model):
    record = np.load(path)
    data = {"x": record["x"], "target": record["target"]}
    model = onnx.load_from_string(record["model"].tobytes())
    trainer = compile_model(model, "--optimizer", "sgd", "--batch", 5, "--loss", "cross-entropy")
    (before,) = trainer.predict(data).values()
    np.testing.assert_allclose(before, record["before"], atol=1e-5 * np.abs(before).max())

    trained = trainer.train(data, "--epochs", 2, "--lr", 0.05, "--no-shuffle")
    onnx.checker.check_model(trained)
    assert (trained.graph.input, trained.graph.output) == (model.graph.input, model.graph.output)
    (after,) = compile_model(trained, "--loss", "none", "--batch", 13).predict(data).values()
    change = np.linalg.norm(record["after"] - record["before"])
    assert np.linalg.norm(after - record["after"]) < 2e-3 * change
