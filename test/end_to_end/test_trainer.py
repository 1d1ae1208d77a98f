"""The trainer as a program: its runs, checkpoints, records and failures."""

import json
import re
import shutil
import signal
import struct
import subprocess

import numpy as np
import pytest
from conftest import EMULATOR_FLAGS, ROOT, run
from small_models import build, get_weights, linear, make_labelled_data, mlp

DATA = make_labelled_data()


@pytest.fixture(scope="module")
def trainer(compile_model):
    return compile_model(mlp(), "--loss", "cross-entropy", "--batch", 8)


def read_log(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_demo_learns_to_read_digits(tmp_path):
    summary = run(ROOT / "examples/digits/run", tmp_path).stdout
    assert float(re.search(r"accuracy ([\d.]+)%", summary)[1]) >= 95


def test_binary_is_small_and_needs_only_glibc(trainer):
    dynamic = run("llvm-readelf", "--dynamic", trainer.path).stdout
    assert set(re.findall(r"\[(.*)\]", dynamic)) <= {
        "libc.so.6",
        "libm.so.6",
        "libpthread.so.0",
        "libdl.so.2",
    }
    assert trainer.path.stat().st_size < 2_500_000


@pytest.mark.parametrize(
    "flags",
    [
        ["--epochs", -1],
        ["--lr", "nan"],
        ["--lr", "0,1"],
        ["--beta1", 1],
        ["--threads", 0],
        ["--resume"],
        ["--steps", 1, "--epochs", 1],
        ["--patience", 2],
        ["--scale", "x"],
        ["--schedule", "fast"],
    ],
)
def test_bad_command_line_exits_with_2(trainer, flags):
    assert trainer.on("train", DATA, "-o", "/dev/null", *flags, status=2).stderr


def test_outputs_are_checked_before_any_work(trainer, tmp_path):
    for output, message in [
        (tmp_path / "absent/out.onnx", "cannot write"),
        (tmp_path, "is a directory"),
        (trainer.path.with_name("data.npz"), "already uses the file"),
    ]:
        stderr = trainer.on("train", DATA, "-o", output, status=1).stderr
        assert message in stderr and "steps" not in stderr


def test_only_training_may_replace_its_weights(trainer):
    file = trainer.path.with_name("trained.onnx")
    first = trainer.train(DATA)
    trainer.on("predict", DATA, "--weights", file, "-o", file, status=1)
    assert trainer.train(DATA, "--weights", file, "--steps", 0) == first


def test_diverging_run_names_its_step_and_writes_no_model(compile_model, tmp_path):
    trainer = compile_model(linear(), "--loss", "mse", "--optimizer", "sgd")
    data = {"x": DATA["x"], "target": DATA["x"][:, :3]}
    stderr = trainer.on(
        "train", data, "--lr", 100, "--steps", 99, "-o", tmp_path / "m", status=1
    ).stderr
    assert re.search(r"error: step \d+: .*finite", stderr)
    stderr = trainer.on(
        "train", data, "--lr", 3e38, "--steps", 1, "-o", tmp_path / "m", status=1
    ).stderr
    assert "is not finite" in stderr
    assert [file.name for file in tmp_path.iterdir()] == ["m.stopped-1.safetensors"]


def test_nan_is_traced_to_its_node(compile_model):
    graph = """m (float[N, 4] x) => (float[N, 3] y) {
        [fine] h = MatMul (x, w)
        [root] r = Sqrt (h)
        [later] g = MatMul (r, v)
        [last] y = MatMul (g, u)
    }"""
    model = build(graph, w=(4, 16), v=(16, 16), u=(16, 3))
    stderr = compile_model(model).on("train", DATA, "-o", "/dev/null", status=1).stderr
    assert re.search("step 1: .*came from .*(root|later)", stderr) and "last" not in stderr


def test_result_depends_only_on_seed(trainer):
    first, same, other = (
        trainer.train(DATA, "--epochs", 3, "--seed", seed, "--threads", threads)
        for seed, threads in [(1, 1), (1, 3), (2, 1)]
    )
    assert first == same != other


def test_grad_averages_over_all_rows(trainer, compile_model):
    data = DATA | {"target": np.where(np.arange(21) % 5, DATA["target"], -100)}
    whole = compile_model(mlp(), "--loss", "cross-entropy", "--batch", 21).grad(data)
    in_batches = trainer.grad(data)
    assert set(in_batches) == {"loss", "w", "b", "v", "c"}
    for name, gradient in whole.items():
        np.testing.assert_allclose(in_batches[name], gradient, atol=1e-6)


def test_info_and_profile(trainer):
    info = json.loads(trainer("info", "--json").stdout)
    assert (info["batch"], info["parameter_count"]) == (8, 131)
    assert info["inputs"] == [{"name": "x", "type": "float32", "shape": [8, 4]}]
    assert (
        len(json.loads(trainer("profile", "--json").stdout)["kernels"]) == info["kernels_per_step"]
    )
    assert "second" in trainer.on("profile", DATA).stdout


# The rates of steps 1, 2, 5 and 10 of 10, from PyTorch's schedulers.
@pytest.mark.parametrize(
    ("flags", "rates"),
    [
        (["--warmup", 4], [0.25, 0.5, 1, 1]),
        (["--schedule", "cosine", "--min-lr", 0.1], [1, 0.977975, 0.689058, 0.122025]),
        (["--schedule", "linear"], [1, 0.9, 0.6, 0.1]),
        (["--schedule", "step", "--gamma", 0.5], [1, 1, 0.5, 0.125]),
        (["--schedule", "one-cycle"], [0.04, 0.52, 0.811746, 4e-6]),
    ],
)
def test_schedules(trainer, tmp_path, flags, rates):
    trainer.train(
        DATA, "--steps", 10, "--lr", 1, *flags, "--log", tmp_path / "log", "--log-every", 1
    )
    logged = [record["lr"] for record in read_log(tmp_path / "log")]
    assert [logged[step] for step in (0, 1, 4, 9)] == pytest.approx(rates, rel=1e-5)


def test_scheduled_rate_is_one_applied(trainer):
    warming = trainer.train(DATA, "--steps", 1, "--lr", 1, "--warmup", 4)
    assert warming == trainer.train(DATA, "--steps", 1, "--lr", 0.25)


def test_early_stopping_keeps_best_model(trainer, tmp_path):
    valid = make_labelled_data(seed=1)
    valid["target"][::3] = 0
    np.savez(tmp_path / "valid.npz", **valid)
    flags = ["--valid", tmp_path / "valid.npz", "--lr", 0.02, "--patience", 3]
    kept = trainer.train(DATA, *flags, "--epochs", 500, "--log", tmp_path / "log")
    losses = [
        record["valid_loss"] for record in read_log(tmp_path / "log") if "valid_loss" in record
    ]
    best = np.argmin(losses) + 1
    assert len(losses) == best + 3
    assert kept == trainer.train(DATA, "--lr", 0.02, "--epochs", best)

    checkpoint = ["--checkpoint", tmp_path / "run"]
    trainer.train(DATA, *flags, *checkpoint, "--epochs", best + 1)
    assert trainer.train(DATA, *flags, *checkpoint, "--resume", "--epochs", 500) == kept


def test_resume_mid_epoch_is_exact_and_restores_hyperparameters(trainer, tmp_path):
    settings, checkpoint = ["--lr", 0.05, "--seed", 7], ["--checkpoint", tmp_path / "run"]
    partway = trainer.train(DATA, *settings, *checkpoint, "--steps", 4)
    assert trainer.train(DATA, "--weights", tmp_path / "run", "--steps", 0) == partway
    resumed = trainer.train(DATA, *checkpoint, "--resume", "--epochs", 5)
    assert resumed == trainer.train(DATA, *settings, "--epochs", 5) != partway


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_signal_saves_checkpoint_beside_output(trainer, tmp_path, stop):
    np.savez(tmp_path / "data.npz", **DATA)
    command = [trainer.path, "train", "--data", "data.npz", "--steps", "1000000000", "-o", "m.onnx"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr.readline() == "21 rows, batch 8, 1000000000 steps\n"
        process.send_signal(stop)
        step, saved = re.search(
            r"after step (\d+).*--checkpoint (\S+)", process.stderr.read()
        ).groups()
    assert process.returncode == 1 and not (tmp_path / "m.onnx").exists()
    steps = ["--steps", int(step) + 5]
    resumed = trainer.train(DATA, *steps, "--checkpoint", tmp_path / saved, "--resume")
    assert resumed == trainer.train(DATA, *steps)


def test_checkpoint_uses_onnx_layout_and_loads_at_another_batch_size(
    trainer, compile_model, tmp_path
):
    trained = trainer.train(DATA, "--steps", 1, "--checkpoint", tmp_path / "run")
    saved = (tmp_path / "run").read_bytes()
    start = 8 + struct.unpack_from("<Q", saved)[0]
    begin, end = json.loads(saved[8:start])["w"]["data_offsets"]
    assert saved[start + begin : start + end] == get_weights(trained)["w"].tobytes()

    other = compile_model(mlp(), "--loss", "cross-entropy", "--batch", 5)
    done = other.on("train", DATA, "--checkpoint", tmp_path / "run", "--resume", "-o", "/dev/null")
    assert "21 rows, batch 5, 4 steps" in done.stderr  # The 13 rows that were left take three.


@pytest.mark.one_target
def test_run_moves_to_gpu_and_back(trainer, compile_model, tmp_path):
    on_gpu = compile_model(mlp(), "--loss", "cross-entropy", "--batch", 8, *EMULATOR_FLAGS)
    flags = ["--lr", 0.02, "--schedule", "step", "--valid-split", 0.2]
    checkpoint = ["--checkpoint", tmp_path / "run"]
    trainer.train(DATA, *flags, *checkpoint, "--steps", 2)
    on_gpu.train(DATA, *flags, *checkpoint, "--steps", 7, "--resume")
    moved = get_weights(trainer.train(DATA, *flags, *checkpoint, "--steps", 8, "--resume"))
    for name, values in get_weights(trainer.train(DATA, *flags, "--steps", 8)).items():
        np.testing.assert_allclose(moved[name], values, atol=1e-5)


def test_checkpoint_of_format_1_still_resumes(trainer, tmp_path):
    saved = shutil.copy(ROOT / "test/end_to_end/recorded/format1.safetensors", tmp_path)
    resumed = get_weights(trainer.train(DATA, "--checkpoint", saved, "--resume", "--steps", 6))
    for name, values in get_weights(
        trainer.train(DATA, "--lr", 0.05, "--seed", 7, "--steps", 6)
    ).items():
        np.testing.assert_allclose(resumed[name], values, atol=1e-5)


def test_incompatible_checkpoints_are_refused(trainer, compile_model, tmp_path):
    file = tmp_path / "run"
    trainer.train(DATA, "--checkpoint", file)
    good = file.read_bytes()

    def get_error_message(trainer, data, *flags):
        return trainer.on("train", data, "-o", tmp_path / "m", *flags, status=1).stderr

    resume = ["--checkpoint", file, "--resume"]
    assert "pass --resume" in get_error_message(trainer, DATA, "--checkpoint", file)
    assert "over 21 rows, but the data has 9" in get_error_message(
        trainer, make_labelled_data(9), *resume
    )
    wider = compile_model(mlp(hidden=17), "--loss", "cross-entropy")
    assert "from another model" in get_error_message(wider, DATA, *resume)
    assert "not a model that this trainer wrote" in get_error_message(
        wider, DATA, "--weights", trainer.path.with_name("trained.onnx")
    )
    assert file.read_bytes() == good
    for corrupt, cause in [(good[:-9], "truncated"), (good[:-9] + b"123456789", "checksum")]:
        file.write_bytes(corrupt)
        assert cause in get_error_message(trainer, DATA, *resume)


def test_tensorboard_events(trainer, tmp_path):
    trainer.train(
        DATA, "--epochs", 2, "--tensorboard", tmp_path / "runs/one", "--log", tmp_path / "log"
    )
    [file] = (tmp_path / "runs/one").iterdir()
    left, events = file.read_bytes(), []
    while left:
        (size,) = struct.unpack_from("<Q", left)
        events.append(left[12 : 12 + size])
        left = left[16 + size :]
    assert events[0].endswith(b"brain.Event:2")
    for event, record in zip(events[1:], read_log(tmp_path / "log"), strict=True):
        assert b"loss\x15" + struct.pack("<f", record["loss"]) in event


def test_report_counts_every_row_and_keeps_names_as_text(compile_model, tmp_path):
    model = build("m (float[N, 1] x) => (float[N, 2] y) { y = Gemm (x, w, b) }", w=(1, 2), b=(2,))
    model.graph.node[0].name = "<script>"
    (tmp_path / "t.csv").write_text("x,kind\n" + "-1,<b>\n" * 5 + "1,a&b\n" * 7)
    flags = ["--label", "kind", "--epochs", 50, "--lr", 0.1, "--report", "r.html", "-o", "m.onnx"]
    compile_model(model)("train", "--data", "t.csv", *flags, cwd=tmp_path)
    page = (tmp_path / "r.html").read_text()
    assert "<script>" not in page and "&#60;script&#62;" in page
    assert re.search(r"<th>&#60;b&#62;<td [^>]*>5<td>\n<tr><th>a&#38;b<td><td [^>]*>7<", page)
