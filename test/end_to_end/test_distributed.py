"""Real MPI ranks against one process. With --cuda, they sum through the NCCL emulator."""

import os
import signal
import subprocess

import numpy as np
import onnx
import pytest
from conftest import ONNXC, ROOT, run
from oracle import assert_close
from small_models import build, get_weights, linear, recipe, two_heads

random = np.random.default_rng(0)
IMAGES = {"x": random.normal(size=(13, 2, 3, 3)), "target": random.integers(0, 3, 13)}
IMAGES["target"][[1, 2, 8]] = -100
FLAGS = ["--batch", 6, "--loss", "cross-entropy", "--optimizer", "sgd"]
RUN = ["--epochs", 2, "--lr", 0.1, "--momentum", 0.9, "--flip", "--crop", 1, "--seed", 5]


def build_classifier(rows="N"):
    graph = f"""m (float[{rows}, 2, 3, 3] x) => (float[{rows}, 3] y) {{
        c = Conv <pads = [1, 1, 1, 1]> (x, kernel)
        n = BatchNormalization (c, scale, shift, mean, variance)
        a = Tanh (n)
        d = Dropout (a)
        f = Flatten (d)
        y = MatMul (f, w)
    }}"""
    model = build(graph, kernel=(4, 2, 3, 3), scale=(4,), shift=(4,), mean=(4,), w=(36, 3))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(4, np.float32), "variance"))
    return model


def command(trainer, data, *flags, name="data.npz"):
    np.savez(trainer.path.with_name(name), **data)
    return [trainer.path, "train", "--data", trainer.path.with_name(name), *flags]


def train(trainer, ranks, data, *flags):
    """Returns the weights, and what was printed."""
    output = trainer.path.with_name("shared.onnx")
    done = run("mpiexec", "-n", ranks, *command(trainer, data, *flags, "-o", output), timeout=100)
    assert done.stderr.count("wrote") == 1
    return get_weights(onnx.load(output)), done.stdout


@pytest.fixture(scope="module")
def single(compile_model):
    return compile_model(build_classifier(), *FLAGS)


@pytest.fixture(scope="module")
def distributed(compile_model):
    return compile_model(build_classifier(), *FLAGS, "--distributed", "--ranks", "1,2")


@pytest.mark.parametrize(
    "ranks", [pytest.param(ranks, marks=pytest.mark.one_target) for ranks in (1, 3)] + [2]
)
def test_ranks_match_single_process(single, distributed, ranks):
    """The last batch has one row, which leaves some ranks none."""
    flags = [*RUN, "--valid", single.path.with_name("data.npz")]
    summary = single.on("train", IMAGES, *flags, "-o", single.path.with_name("m.onnx")).stdout
    weights, printed = train(
        distributed, ranks, IMAGES, *flags, "--report", distributed.path.with_name("r")
    )
    assert_close(weights, get_weights(onnx.load(single.path.with_name("m.onnx"))), 1e-5)
    assert printed == summary


@pytest.mark.one_target
def test_graph_for_one_row_with_accumulation(compile_model):
    flags = [build_classifier(1), *FLAGS, "--accumulate", 2, "--clip-norm", 0.5]
    weights, _ = train(compile_model(*flags, "--distributed", "--ranks", 2), 2, IMAGES, *RUN)
    assert_close(weights, get_weights(compile_model(*flags).train(IMAGES, *RUN)), 1e-5)


@pytest.mark.one_target
def test_several_buckets_and_mean_over_batch(compile_model):
    graph = """m (float[N, 4] x) => (float loss) {
        a = MatMul (x, w)  t = Tanh (a)  b = MatMul (t, v)  u = Tanh (b)  c = MatMul (u, r)
        m = ReduceMean <keepdims = 0> (c)
        s = Mul (m, m)
        loss = Sqrt (s)
    }"""
    flags = [
        build(graph, w=(4, 600), v=(600, 600), r=(600, 2)),
        "--loss",
        "output:loss",
        "--optimizer",
        "sgd",
        "--batch",
        4,
    ]
    data = {"x": recipe("data")["x"]}
    weights, _ = train(compile_model(*flags, "--distributed", "--ranks", 2), 2, data, "--lr", 1e-3)
    assert_close(weights, get_weights(compile_model(*flags).train(data, "--lr", 1e-3)), 1e-5)


@pytest.mark.one_target
def test_loss_from_file_and_sampler(compile_model, tmp_path):
    loss = ROOT / "examples/objectives/ppo.onnxtxt"
    flags = [
        two_heads(names=("logits", "value")),
        "--loss",
        loss,
        "--optimizer",
        "hmc",
        "--batch",
        4,
    ]
    steps = ["--steps", 7, "--leapfrog-steps", 2, "--lr", 0.05, "--samples", tmp_path / "samples"]
    distributed = compile_model(*flags, "--distributed", "--ranks", 2)
    output = ["-o", tmp_path / "m.onnx"]
    run(
        "mpiexec",
        "-n",
        2,
        *command(distributed, recipe("data"), *steps, *output),
        timeout=100,
    )
    single = get_weights(compile_model(*flags).train(recipe("data"), *steps))
    assert not np.allclose(single["w"], get_weights(flags[0])["w"])
    assert_close(get_weights(onnx.load(output[1])), single, 1e-5)


@pytest.mark.one_target
def test_checkpoint_resumes_on_another_number_of_ranks(single, distributed, tmp_path):
    flags = [*RUN[2:], "--checkpoint", tmp_path / "run", "--steps"]
    train(distributed, 2, IMAGES, *flags, 2)
    single.train(IMAGES, *flags, 4, "--resume")
    weights, _ = train(distributed, 3, IMAGES, *flags, 6, "--resume")
    assert_close(weights, get_weights(single.train(IMAGES, *RUN)), 1e-5)


@pytest.mark.one_target
def test_other_commands_run_once(single, distributed):
    np.savez(distributed.path.with_name("data.npz"), **IMAGES)
    flags = ["eval", "--data", distributed.path.with_name("data.npz")]
    assert run("mpiexec", "-n", 2, distributed.path, *flags).stdout == single(*flags).stdout


@pytest.mark.one_target
@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        ({"x": IMAGES["x"] + 1}, [], "the same data"),
        ({}, ["--weights", "trained.onnx"], "the same weights"),
        ({}, ["--epochs", 2], "the same flags"),
        ({"x": IMAGES["x"] * np.nan}, [], "rank 1: "),
    ],
)
def test_rank_that_differs_ends_job(distributed, change, flags, message):
    distributed.train(IMAGES)
    first = command(distributed, IMAGES, "-o", "never.onnx")
    second = command(distributed, IMAGES | change, "-o", "never.onnx", *flags, name="other.npz")
    job = ["mpiexec", "-n", 1, *first, ":", "-n", 1, *second]
    assert message in run(*job, status=1, timeout=60, cwd=distributed.path.parent).stderr
    assert not distributed.path.with_name("never.onnx").exists()


@pytest.mark.one_target
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_rank_that_is_stopped_ends_job(distributed, stop, tmp_path):
    flags = ["--steps", 10**9, "--checkpoint", tmp_path / "run", "-o", tmp_path / "never.onnx"]
    note = 'echo $$ > "$PMI_RANK"; exec "$@"'
    words = [
        "mpiexec",
        "-n",
        2,
        "sh",
        "-c",
        note,
        "sh",
        *command(distributed, IMAGES, *flags),
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, words)), cwd=tmp_path, **pipes) as job:
        try:
            assert "on 2 ranks" in job.stderr.readline()
            os.kill(int((tmp_path / "1").read_text()), stop)
            printed = "".join(job.communicate(timeout=60))
        finally:
            job.terminate()
    assert job.returncode != 0
    assert ("stopped after step" if stop == signal.SIGTERM else "BAD TERMINATION") in printed
    assert (tmp_path / "run").exists() == (stop == signal.SIGTERM)


@pytest.mark.one_target
def test_slurm_task_without_mpi_is_refused(distributed, tmp_path):
    words = command(distributed, IMAGES, "-o", tmp_path / "m.onnx")
    assert "--mpi" in run(*words, env={"SLURM_STEP_NUM_TASKS": "2"}, status=1).stderr
    run(*words, env={"SLURM_NTASKS": "2", "SLURM_PROCID": "0"})  # A batch script without srun.


@pytest.mark.one_target
def test_diverging_job_saves_its_last_state(compile_model, tmp_path):
    flags = ("--loss", "mse", "--optimizer", "sgd", "--distributed", "--ranks", 2)
    trainer, data = (
        compile_model(linear(), *flags),
        {"x": np.ones((8, 4)), "target": np.ones((8, 3))},
    )
    words = command(trainer, data, "--lr", 100, "--steps", 99, "-o", tmp_path / "m.onnx")
    stderr = run("mpiexec", "-n", 2, *words, status=1, timeout=60).stderr
    assert "not finite" in stderr and (tmp_path / "m.onnx.stopped-1.safetensors").exists()


@pytest.mark.one_target
def test_cross_row_model_is_refused(compile_model, tmp_path):
    onnx.save(two_heads(3, 3, ("query", "key")), tmp_path / "model.onnx")
    flags = [ONNXC, tmp_path / "model.onnx", "-o", tmp_path / "t", "--distributed"]
    contrastive = ROOT / "examples/objectives/contrastive.onnxtxt"
    assert "cannot partition the batch" in run(*flags, "--loss", contrastive, status=1).stderr
    assert "needs --emit exe" in run(*flags, "--emit", "shared", status=2).stderr
    halves = compile_model(build_classifier(), *FLAGS, "--distributed", "--ranks", 2)
    assert "needs 2 ranks" in halves.on("train", IMAGES, "-o", "/dev/null", status=1).stderr
