"""Specializations in a library: prepacked frozen weights, and the program for one row."""

import numpy as np
import onnx
import onnxc
import pytest
from conftest import ONNXC, run
from onnx.reference import ReferenceEvaluator
from small_models import build, get_weights, mlp

TARGETS = [{"cpu": "native"}, {"target": "cuda", "gpu": "stand-in"}]


def reference(model, x):
    return ReferenceEvaluator(model).run(None, {"x": x})[0]


@pytest.mark.parametrize("target", TARGETS)
def test_frozen_weights_are_repacked_after_write(tmp_path, target):
    model = build(
        """m (float[N, 4] x) => (float[N, 3] y) {
            scaled = Exp (frozen)
            hidden = MatMul (x, scaled)
            y = MatMul (hidden, w)
        }""",
        frozen=(4, 16),
        w=(16, 3),
    )
    onnx.save(model, tmp_path / "m.onnx")
    flags = ["--loss", "mse", "--freeze", "frozen", "--emit", "mlir", "--stage", "kernel"]
    assert "@prepare()" in run(ONNXC, tmp_path / "m.onnx", *flags).stdout

    library = onnxc.compile_model(
        tmp_path / "m.onnx", tmp_path / "libm.so", loss="mse", freeze="frozen", **target
    )
    script = f"""
import numpy as np, onnxc
trainer, x = onnxc.Trainer({str(library)!r}), np.eye(4, dtype=np.float32)
before = trainer.predict(x)["y"]
trainer.write("frozen", trainer.read("frozen", onnxc.Role.FROZEN) + 1, onnxc.Role.FROZEN)
np.savez({str(tmp_path / "y.npz")!r}, before=before, after=trainer.predict(x)["y"])
"""
    run("python", "-c", script, env={"PYTHONPATH": onnxc.__path__[0] + "/.."})
    weights, actual = get_weights(model), np.load(tmp_path / "y.npz")
    expected = np.exp(weights["frozen"]) @ weights["w"]
    np.testing.assert_allclose(actual["before"], expected, atol=1e-5)
    np.testing.assert_allclose(actual["after"], np.e * expected, atol=1e-5)


@pytest.mark.parametrize("rows", ["N", 1, 5])
def test_single_row_has_dedicated_program(tmp_path, rows):
    model = mlp(hidden=300)
    for value in [*model.graph.input, *model.graph.output]:
        if rows != "N":
            value.type.tensor_type.shape.dim[0].dim_value = rows
    onnx.save(model, tmp_path / "m.onnx")
    library = onnxc.compile_model(
        tmp_path / "m.onnx", tmp_path / "libm.so", loss="mse", batch=64, cpu="native"
    )
    trainer = onnxc.Trainer(library, lr=0.1)
    x = np.random.default_rng(0).normal(size=(64, 4)).astype(np.float32)
    trainer.step(x, x[:, :3])
    trainer.save_onnx(tmp_path / "trained.onnx")
    expected = reference(onnx.load(tmp_path / "trained.onnx"), x)
    for part in [slice(3, 4), slice(0, 2), slice(9, 10), slice(0, 64)]:
        np.testing.assert_allclose(trainer.predict(x[part])["y"], expected[part], atol=1e-4)
