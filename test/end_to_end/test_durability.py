"""Nothing is lost to a kill, a full disk or a directory that cannot be written, and nothing leaks."""

import os
import random
import resource
import subprocess
import time

import numpy as np
import onnx
import pytest
from conftest import run
from small_models import build, linear, make_labelled_data, mlp

pytestmark = pytest.mark.one_target
DATA = make_labelled_data(101)


@pytest.fixture(scope="module")
def trainer(compile_model):
    return compile_model(
        mlp(hidden=64), "--loss", "cross-entropy", "--batch", 8, "--average", "ema"
    )


@pytest.fixture
def directory(tmp_path):
    np.savez(tmp_path / "data.npz", **DATA)
    return tmp_path


def start_training(trainer, directory, *flags):
    words = [trainer.path, "train", "--data", "data.npz", *flags]
    return subprocess.Popen(list(map(str, words)), cwd=directory, stderr=subprocess.PIPE, text=True)


def test_resume_after_200_kills_matches_uninterrupted_run(trainer, directory):
    """A checkpoint follows every few steps, so that most kills land in the writing of one."""
    flags = ["--valid-split", 0.2, "--schedule", "step", "--gamma", 0.999, "--lr", 0.01]
    saving = [
        *flags,
        "--checkpoint",
        "run",
        "--checkpoint-every",
        7,
        "--log",
        "log",
        "-o",
        "m.onnx",
    ]
    trainer("train", "--data", "data.npz", *saving, "--steps", 1, cwd=directory)
    moments, reached = random.Random(0), set()
    for _ in range(200):
        with start_training(trainer, directory, *saving, "--resume", "--steps", 10**9) as process:
            reached.add(int(process.stderr.readline().split()[-1]))
            time.sleep(moments.uniform(0, 0.02))
            process.kill()
    assert len(reached) > 20
    with start_training(trainer, directory, *saving, "--resume", "--steps", 10**9) as process:
        steps = int(process.stderr.readline().split()[-1]) + 100_000
        process.kill()
    trainer(
        "train",
        "--data",
        "data.npz",
        *saving[:-6],
        "--resume",
        "--steps",
        steps,
        "-o",
        "m.onnx",
        cwd=directory,
    )
    assert onnx.load(directory / "m.onnx") == trainer.train(DATA, *flags, "--steps", steps)
    assert len(list(directory.iterdir())) <= 5, "drafts pile up"


def limit_file_size():
    """A write past the limit then fails as one to a full disk does, part of the way through."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))


@pytest.mark.parametrize("flags", [[], ["--checkpoint", "run", "--resume"]], ids=["model", "run"])
def test_full_disk_is_reported_before_training(trainer, directory, flags):
    command = ["train", "--data", "data.npz", "-o", "m.onnx"]
    trainer(*command, "--checkpoint", "run", cwd=directory)
    before = {file: file.read_bytes() for file in directory.iterdir()}
    done = trainer(
        *command, *flags, "--epochs", 2, cwd=directory, preexec_fn=limit_file_size, status=1
    )
    assert "error: cannot write" in done.stderr and "steps" not in done.stderr
    assert {file: file.read_bytes() for file in directory.iterdir()} == before


def test_disk_full_during_run_keeps_last_checkpoint(trainer, directory):
    flags = ["--checkpoint", "run", "--checkpoint-every", 5, "-o", "m.onnx"]
    trainer("train", "--data", "data.npz", *flags, cwd=directory)
    with start_training(trainer, directory, *flags, "--resume", "--steps", 10**9) as process:
        process.stderr.readline()
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1000, 1000))
        assert "run: error: cannot write" in process.stderr.read()
    assert process.returncode == 1
    assert sorted(file.name for file in directory.iterdir()) == ["data.npz", "m.onnx", "run"]
    trainer("eval", "--data", "data.npz", "--weights", "run", cwd=directory)


@pytest.mark.parametrize("flag", ["-o", "--checkpoint", "--log", "--report", "--samples"])
@pytest.mark.parametrize("output_directory", ["absent", "locked"])
def test_directory_that_cannot_be_written_is_reported_before_training(
    trainer, directory, flag, output_directory
):
    (directory / "locked").mkdir(0o555)
    outputs = {"-o": "m.onnx", flag: f"{output_directory}/file"}
    # The superuser may write anywhere, unless it gives that right up.
    unprivileged = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    command = [trainer.path, "train", "--data", "data.npz", *sum(outputs.items(), ())]
    failure = run(*unprivileged, *command, cwd=directory, status=1).stderr
    assert f"{output_directory}/file: error: cannot write" in failure and "steps" not in failure


def test_resident_memory_is_constant_over_million_steps(trainer, directory):
    def measure_peak_kilobytes(steps):
        flags = ["--steps", steps, "--valid-split", 0.1, "--log", "log", "--report", "report"]
        with start_training(trainer, directory, *flags, "--threads", 1, "-o", "m.onnx") as process:
            peak = 0
            while process.poll() is None:
                with open(f"/proc/{process.pid}/status") as status:
                    peak = max(
                        [peak, *(int(line.split()[1]) for line in status if "VmHWM" in line)]
                    )
                time.sleep(0.005)
        assert process.returncode == 0
        return peak

    assert measure_peak_kilobytes(1_000_000) < measure_peak_kilobytes(100_000) + 500


def run_with_memory_limit(megabytes, trainer, *arguments, cwd):
    run("prlimit", f"--data={megabytes << 20}", trainer.path, *arguments, "--threads", 1, cwd=cwd)


def test_categories_and_predictions_are_not_expanded_in_memory(compile_model, tmp_path):
    """One-hot rows would take 80 MB, and so would a copy of the 40 MB of predictions."""
    trainer = compile_model(linear(2000, 1000), "--loss", "cross-entropy", "--optimizer", "sgd")
    (tmp_path / "t.csv").write_text("c,y\n" + "".join(f"c{i % 2000},0\n" for i in range(10_000)))
    flags = ("--data", "t.csv", "--label", "y", "--categorical", "c")
    run_with_memory_limit(60, trainer, "train", *flags, "--steps", 1, "-o", "m", cwd=tmp_path)
    for output in ("y.npz", "y.safetensors", "y.csv"):
        run_with_memory_limit(75, trainer, "predict", *flags, "-o", output, cwd=tmp_path)
        assert (tmp_path / output).stat().st_size > 40e6
        (tmp_path / output).unlink()


def test_shifted_labels_are_not_expanded_in_memory(compile_model, tmp_path):
    model = build("m (int64[N, 100] x) => (float[N, 100, 4] y) { y = Gather (t, x) }", t=(4, 4))
    trainer = compile_model(model, "--loss", "cross-entropy")
    np.save(tmp_path / "x.npy", np.resize(np.arange(4, dtype=np.uint8), (80_000, 100)))
    flags = ("--data", "x=x.npy", "--shift-labels", "--steps", 1, "-o", "m")
    run_with_memory_limit(24, trainer, "train", *flags, cwd=tmp_path)


def test_data_larger_than_memory_allowed_is_read_in_place(compile_model, tmp_path):
    trainer = compile_model(mlp(inputs=2048), "--loss", "cross-entropy")
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (16384, 2048))
    x[:, 0] = labels = np.arange(len(x)) % 2
    x.flush()
    np.save(tmp_path / "target.npy", labels)
    flags = ["--data", "x=x.npy", "--data", "target=target.npy", "--threads", 1, "--lr", 0.01]
    limit = ["prlimit", f"--data={x.nbytes // 8}"]
    done = run(*limit, trainer.path, "train", *flags, "--valid-split", 0.1, "-o", "m", cwd=tmp_path)
    assert "accuracy 100.00%" in done.stdout
