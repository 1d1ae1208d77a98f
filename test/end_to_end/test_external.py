"""Libraries whose caller computes the loss or decides when to update, and device memory."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxc
import pytest
from conftest import BUILD, ROOT, run
from oracle import assert_close
from small_models import build, get_weights, recipe, two_heads
from updates import Batch, dqn_update, sac_update

DATA = recipe("data")
X = DATA["x"]


def get_state(trainer, role=onnxc.Role.PARAMETER):
    return {tensor.name: trainer.read(tensor.name, role) for tensor in trainer.tensors(role)}


def test_dqn_matches_pytorch(compile_library):
    library = compile_library(two_heads(names=("q", None)), loss="external", optimizer="adam")
    online, target = onnxc.Trainer(library, lr=0.02), onnxc.Trainer(library)
    for _ in range(5):
        dqn_update(
            online, target, Batch(X, DATA["action"], DATA["returns"], DATA["next"], DATA["done"])
        )
    for name, trainer in {"dqn online": online, "dqn target": target}.items():
        assert_close(recipe(name), get_state(trainer), 2e-5)


def test_sac_matches_pytorch(compile_library):
    flags = {"loss": "external", "optimizer": "adam", "batch": 16}
    actor = onnxc.Trainer(compile_library(two_heads(2, 2, ("mean", "log_std")), **flags), lr=0.02)
    library = compile_library(two_heads(1, 1, ("q", None), extra=2), **flags)
    critics, targets = ([onnxc.Trainer(library, lr=0.02) for _ in range(2)] for _ in range(2))
    critics[1].write("w", critics[1].read("w")[::-1])
    targets[1].blend(critics[1], 1)
    batch = Batch(X, DATA["move"], DATA["returns"], DATA["next"], DATA["done"])
    for noise in DATA["noise"]:
        sac_update(actor, critics, targets, batch, noise)
    for name, trainer in {"actor": actor, "critic": critics[1], "target": targets[0]}.items():
        assert_close(recipe(f"sac {name}"), get_state(trainer), 2e-5)


def test_forward_and_backward_match_step_despite_interleaved_calls(compile_library):
    graph = """m (float[N, 4] x) => (float[N, 3] y) {
        h = Gemm (x, w, b)
        n = BatchNormalization (h, scale, shift, mean, variance)
        a = Relu (n)
        d = Dropout (a)
        y = MatMul (d, v)
    }"""
    model = build(graph, w=(4, 9), v=(9, 3), **dict.fromkeys("b scale shift mean".split(), (9,)))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(9, np.float32), "variance"))
    flags = {"optimizer": "sgd", "batch": 8}
    built_in = onnxc.Trainer(compile_library(model, loss="mse", accumulate=2, **flags), lr=0.1)
    external = onnxc.Trainer(compile_library(model, loss="external", **flags), lr=0.1)
    for _ in range(2):
        for rows in (slice(0, 8), slice(8, 11)):
            built_in.step(X[rows], DATA["shares"][rows])
            y = external.forward(X[rows])["y"]
            external.predict(DATA["next"][:5]), external.predict(DATA["next"][:1])
            external.backward(2 * (y - DATA["shares"][rows]) / DATA["shares"].size)
        external.update()
    for role in (onnxc.Role.PARAMETER, onnxc.Role.STATISTIC):
        assert_close(get_state(external, role), get_state(built_in, role), 1e-5)
    assert not np.allclose(external.read("v"), get_weights(model)["v"], atol=1e-3)
    assert not np.array_equal(external.forward(X[:8])["y"], external.forward(X[:8])["y"])


def test_checkpoint_keeps_accumulated_gradients(compile_library, tmp_path):
    library = compile_library(
        two_heads(), loss="cross-entropy", batch=3, accumulate=2, clip_norm=0.2
    )
    trainer = onnxc.Trainer(library, lr=0.05)
    for start in 3 * [0, 3, 6, 9]:
        trainer.step(X[start : start + 3], DATA["labels"][start : start + 3])
        trainer.save_checkpoint(tmp_path / "run")
        trainer = onnxc.Trainer(library)
        trainer.load_checkpoint(tmp_path / "run")
    assert_close(recipe("accumulated"), get_state(trainer), 2e-5)


def test_calls_out_of_order_or_with_bad_values_change_nothing(compile_library):
    trainer = onnxc.Trainer(compile_library(two_heads(names=("y", None)), loss="external"))
    before, ones = get_state(trainer), np.ones((11, 3))

    def assert_refused(message, call, *arrays):
        with pytest.raises(onnxc.Error, match=message):
            call(*arrays)

    assert_refused("needs a forward pass", trainer.backward, ones)
    assert_refused("call forward", trainer.step, X, ones)
    trainer.forward(X)
    assert_refused("had 11 rows, not 3", trainer.backward, ones[:3])
    assert_refused("is nan", trainer.backward, ones * np.nan)
    trainer.backward(ones * 3e38)
    assert_refused("a gradient is not finite", trainer.update)
    assert_close(get_state(trainer), before, 0)
    trainer.zero_gradients()
    trainer.backward(ones)
    trainer.update()
    assert not np.any(trainer.read("w", onnxc.Role.GRADIENT))
    assert_refused("current weights", trainer.backward, ones)


@pytest.mark.one_target
def test_cpp_class(compile_library):
    library = compile_library(two_heads(), loss="external")
    flags = ["-std=c++20", "-Wall", "-Werror", f"-I{library.parent}", "-Wl,-rpath,$ORIGIN"]
    run("clang++", *flags, ROOT / "test/bindings/external.cpp", library, cwd=library.parent)
    run(library.with_name("a.out"))


@pytest.mark.one_target
def test_cuda_library_takes_device_memory(compile_library):
    library = compile_library(
        two_heads(), loss="cross-entropy", batch=4, target="cuda", gpu="stand-in"
    )
    driver = BUILD / "stand-in/libcuda.so.1"
    headers = Path(shutil.which("clang")).parents[1] / "targets/x86_64-linux/include"
    flags = [f"-I{headers}", f"-I{library.parent}"]
    source = ROOT / "test/bindings/device.c"
    run(
        "clang",
        *flags,
        source,
        library,
        driver,
        "-Wl,-rpath,$ORIGIN",
        "-Wl,--allow-shlib-undefined",
        cwd=library.parent,
    )
    run(library.with_name("a.out"))
