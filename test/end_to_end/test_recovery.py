"""Every catchable end of a run leaves its state, and --resume continues only the same run."""

import contextlib
import re
import resource
import shutil
import signal
import subprocess

import numpy as np
import onnx
import pytest
from conftest import ROOT
from small_models import build, get_weights, make_labelled_data, mlp

pytestmark = pytest.mark.one_target
DATA = make_labelled_data(101)
FLAGS = ("--loss", "cross-entropy", "--batch", 8)


@pytest.fixture(scope="module")
def trainer(compile_model):
    return compile_model(mlp(), *FLAGS)


@pytest.fixture(autouse=True)
def save_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", **DATA)


@contextlib.contextmanager
def start_training(trainer, *flags, data=("data.npz",), step_count=10**9, **options):
    """Yields a process that has completed a step."""
    command = [
        trainer.path,
        "train",
        "--data",
        *data,
        "--steps",
        step_count,
        "--threads",
        1,
        *flags,
    ]
    command += ["--log", "/dev/stdout", "--log-every", 10**9]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), **pipes, **options) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


def assert_resumes_exactly(trainer, stderr, data=DATA, flags=()):
    """Returns the checkpoint that `stderr` names."""
    step, path = re.search(r"saved the run after step (\d+).*--checkpoint (\S+)", stderr).groups()
    flags = (*flags, "--steps", int(step) + 3)
    resumed = trainer.train(data, *flags, "--checkpoint", path, "--resume")
    assert resumed == trainer.train(data, *flags)
    return path


@pytest.mark.parametrize("name", ["SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGALRM"])
def test_signal_saves_checkpoint(name, trainer):
    def restore_default():
        signal.signal(signal.Signals[name], signal.SIG_DFL)

    flags = ("--checkpoint", "run", "-o", "m.onnx")
    with start_training(trainer, *flags, preexec_fn=restore_default) as process:
        process.send_signal(signal.Signals[name])
        assert assert_resumes_exactly(trainer, process.communicate()[1]) == "run"


def test_failed_log_write_saves_checkpoint(trainer):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    flags = ("--data", "data.npz", "--steps", 10**6, "--log", "log", "-o", "m.onnx")
    stderr = trainer("train", *flags, preexec_fn=limit_file_size, status=1).stderr
    assert "log: error: cannot write" in stderr
    assert_resumes_exactly(trainer, stderr)


def test_removed_directory_moves_checkpoint_elsewhere(trainer, tmp_path):
    (tmp_path / "out").mkdir()
    with start_training(trainer, "--checkpoint", "out/run", "-o", "out/m.onnx") as process:
        shutil.rmtree("out")
        process.terminate()
        path = assert_resumes_exactly(trainer, process.communicate()[1])
    assert path == "m.onnx.stopped-1.safetensors"


def test_removed_directory_moves_model_elsewhere(trainer, tmp_path):
    (tmp_path / "out").mkdir()
    # The log fills its pipe, so the run cannot end before the directory is gone.
    with start_training(trainer, "-o", "out/m.onnx", step_count=50_000) as process:
        shutil.rmtree("out")
        assert "wrote m.onnx.stopped-1.onnx" in process.communicate()[1]
    assert process.returncode == 1
    assert onnx.load("m.onnx.stopped-1.onnx") == trainer.train(DATA, "--steps", 50_000)


def test_small_data_file_may_be_rewritten(trainer):
    with start_training(trainer, "-o", "m.onnx") as process:
        np.savez("data.npz", x=[0])
        for _ in range(3000):  # More records than a pipe holds.
            assert process.stdout.readline()
        process.terminate()
        assert_resumes_exactly(trainer, process.communicate()[1])


@pytest.mark.parametrize("change", ["truncate", "overwrite"])
def test_change_to_mapped_data_file_saves_state(change, compile_model):
    trainer = compile_model(mlp(inputs=2048, hidden=2), *FLAGS)
    data = {"x": np.eye(4200, 2048, dtype=np.float32), "target": np.arange(4200) % 3}
    for name, values in data.items():
        np.save(name, values)
    with start_training(trainer, "-o", "m.onnx", data=("x=x.npy", "target=target.npy")) as process:
        with open("x.npy", "r+b") as file:
            file.truncate(0) if change == "truncate" else file.write(b"\x93")
        stderr = process.communicate()[1]
    assert "x.npy: error: the file was modified" in stderr
    assert_resumes_exactly(trainer, stderr, data)


def test_non_finite_validation_loss_keeps_checkpoint_and_best_model(compile_model, tmp_path):
    model = build("m (float[N, 1] x) => (float[N, 1] y) { h = Add (x, b) y = Log (h) }", b=(1,))
    trainer = compile_model(model, "--loss", "mse", "--optimizer", "sgd")
    np.savez("valid.npz", x=[[1.0]], target=[[0.0]])
    data = {"x": [[10.0]], "target": [[1.0]]}
    flags = ["--valid", "valid.npz", "--patience", 50, "--checkpoint", "run", "-o", "m.onnx"]
    trainer.on("train", data, *flags, "--lr", 1)
    checkpoint, best = (tmp_path / "run").read_bytes(), onnx.load("m.onnx")
    stderr = trainer.on("train", data, *flags, "--resume", "--epochs", 50, status=1).stderr
    assert "validation: error: the loss is not finite" in stderr
    assert (tmp_path / "run").read_bytes() == checkpoint
    assert "m.onnx.stopped-1.safetensors" in stderr and "m.onnx.stopped-1.onnx" in stderr
    assert onnx.load("m.onnx.stopped-1.onnx") == best
    last = trainer.train(data, "--weights", "m.onnx.stopped-1.safetensors", "--steps", 0)
    assert -1.5 < get_weights(last)["b"] < -1


def test_two_runs_cannot_share_checkpoint(trainer, tmp_path):
    with start_training(trainer, "--checkpoint", "run", "-o", "m.onnx") as process:
        flags = ("--checkpoint", tmp_path / "run", "-o", "other.onnx")
        assert "another run is using" in trainer.on("train", DATA, *flags, status=1).stderr
        process.terminate()
        process.communicate()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.npz", "run"]


def test_resume_refuses_another_run(trainer, compile_model):
    flags = ["--checkpoint", "run", "-o", "m.onnx"]
    trainer.on("train", DATA, *flags, "--valid-split", 0.2)
    other_model = mlp()
    other_model.graph.node[1].op_type = "Relu"
    for program, data, more_flags, cause in [
        (compile_model(other_model, *FLAGS), DATA, [0.2], "another model"),
        (trainer, DATA | {"target": 2 - DATA["target"]}, [0.2], "other --data"),
        (trainer, DATA, [0.2, "--scale", "x=2"], "other preprocessing"),
        (trainer, DATA, [0.2, "--no-shuffle"], "another split"),
        (trainer, DATA, [0.4], "another split"),
    ]:
        command = ("train", data, *flags, "--resume", "--valid-split", *more_flags)
        assert cause in program.on(*command, status=1).stderr


def test_checkpoint_of_earlier_release_keeps_its_split(trainer):
    """It has 21 training rows, which a split by index leaves of these 26, and one by content not."""
    path = shutil.copy(ROOT / "test/end_to_end/recorded/format1.safetensors", ".")
    flags = ("--valid-split", 0.2, "-o", "m.onnx")
    assert "21 rows" not in trainer.on("train", make_labelled_data(26, seed=1), *flags).stderr
    for steps in (8, 9):
        resume = ("--checkpoint", path, "--resume", "--steps", steps)
        assert (
            "21 rows" in trainer.on("train", make_labelled_data(26, seed=1), *flags, *resume).stderr
        )


def test_data_without_labels_is_refused_before_training(trainer):
    np.savez("unlabelled.npz", x=DATA["x"], target=np.full(101, -100))
    for flags in (["unlabelled.npz"], ["data.npz", "--valid", "unlabelled.npz"]):
        stderr = trainer("train", "--data", *flags, "-o", "m.onnx", status=1).stderr
        assert "unlabelled.npz: error: every target" in stderr and "steps" not in stderr


def test_output_never_replaces_another_kind_of_file(trainer, tmp_path):
    trainer.on("train", DATA, "--checkpoint", "run.safetensors", "-o", "m.onnx")
    trainer.on("train", DATA, "-o", "weights.safetensors")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for command in [
        "train -o run.safetensors",
        "train --weights run.safetensors -o run.safetensors",
        "train --samples run.safetensors -o new.onnx",
        "train --log m.onnx -o new.onnx",
        "train --report data.npz -o new.onnx",
        "predict -o m.onnx",
        "predict -o weights.safetensors",
        "grad -o run.safetensors",
    ]:
        name, *flags = command.split()
        assert "would overwrite" in trainer.on(name, DATA, *flags, status=1).stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
