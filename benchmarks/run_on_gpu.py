"""Checks the bundle's CUDA trainers against the CPU's results, then benchmarks them."""

import argparse
import json
import shutil
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import harness
import numpy as np
from harness import DIRECTORY, run_command
from workloads import WORKLOADS, Workload

# Relative to the norm of each kind of result. In fp32 the order of sums differs, which flips a few
# ReLUs; tf32 and bf16 keep 10 and 7 bits of each operand's mantissa.
TOLERANCES = {"fp32": 5e-3, "tf32": 0.1, "bf16": 0.4}
BASELINES = {
    "PyTorch": ["torch_baseline.py"],
    "torch.compile": ["torch_baseline.py", "--compile"],
    "JAX": ["jax_baseline.py"],
}

Results = dict[str, list[float]]


def sample_results(trainer: Path, workload: Workload) -> Results:
    """Samples of each gradient, and how three steps, one on a short batch, change the loss."""
    data, gradients, trained = (
        trainer.with_name(name) for name in ("check.npz", "gradients.npz", "trained.onnx")
    )
    workload.save_data(data, row_count=workload.batch_size + (workload.batch_size + 1) // 2)
    run_command(trainer, "grad", "--data", data, "-o", gradients)
    run_command(trainer, "train", "--data", data, "--steps=3", "--lr=1e-4", "-o", trained)
    loss_before, loss_after = (
        json.loads(run_command(trainer, "eval", "--data", data, "--json", *flags).stdout)["loss"]
        for flags in ([], [f"--weights={trained}"])
    )
    arrays = np.load(gradients)
    samples = [
        arrays[name].ravel()[:: arrays[name].size // 61 + 1]
        for name in sorted(arrays)
        if name != "loss"
    ]
    return {
        "loss": [loss_before],
        "gradients": np.concatenate(samples).tolist(),
        "training": [loss_after - loss_before],
    }


def check_trainer(trainer: Path, workload: Workload, expected: Results, tolerance: float) -> bool:
    actual = sample_results(trainer, workload)
    errors = {
        kind: float(np.linalg.norm(np.subtract(actual[kind], values)) / np.linalg.norm(values))
        for kind, values in expected.items()
    }
    passed = all(error <= tolerance for error in errors.values())
    details = ", ".join(f"{kind} {error:.1e}" for kind, error in errors.items())
    print(f"{'ok' if passed else 'WRONG':5} {trainer.name}: {details}", flush=True)
    return passed


def run_sanitizers(trainer: Path, workload: Workload) -> None:
    workload.save_data(data := trainer.with_name("check.npz"), row_count=workload.batch_size)
    command = [trainer, "train", "--data", data, "-o", trainer.with_name("trained.onnx")]
    for tool in ("memcheck", "racecheck"):
        run_command("compute-sanitizer", "--tool", tool, "--error-exitcode", 1, *command)
    print(f"ok    {trainer.name}: compute-sanitizer", flush=True)


def benchmark_workloads(names: list[str], precision: str, directory: Path, deadline: float) -> None:
    print("", harness.format_header("Step, in ms", *BASELINES, "onnxc", "Speed-up"), sep="\n")
    comparisons = []
    for index, name in enumerate(names):
        WORKLOADS[name].save_data(data := directory / "data.npz")
        measurement = harness.measure_trainer(directory / f"{name}-{precision}", data, seconds=0.3)
        # Workloads share the remaining time equally. A baseline that times out shows as n/a.
        end = time.monotonic() + (deadline - time.monotonic()) / (len(names) - index)
        arguments = [name, "--device=cuda", f"--precision={precision}"]
        baselines = {
            baseline: harness.measure_baseline(
                *[sys.executable, DIRECTORY / script, *arguments, *flags],
                timeout=max(end - time.monotonic(), 0.1),
            )
            for baseline, (script, *flags) in BASELINES.items()
        }
        comparisons.append(harness.Comparison(name, measurement, baselines))
        print(comparisons[-1].format_row(), flush=True)
    print(f"\nIn {precision}. {harness.format_summary(comparisons)}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="default: all in the bundle")
    parser.add_argument("--precision", choices=["fp32", "tf32"], default="fp32", help="to time")
    parser.add_argument("--minutes", type=float, default=7.5, help="the total time limit")
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes
    expected = json.loads((DIRECTORY / "expected.json").read_text())
    names = options.workloads or list(expected)

    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        with tarfile.open(DIRECTORY / "trainers.tar.xz") as archive:
            archive.extractall(directory, filter="data")
        passed = [
            check_trainer(directory / f"{name}-{precision}", WORKLOADS[name], expected[name], limit)
            for name in names
            for precision, limit in TOLERANCES.items()
        ]
        if not all(passed):
            return 1
        if shutil.which("compute-sanitizer"):  # It is too slow for the large models.
            for name in sorted({"policy", "recommender"}.intersection(names)):
                run_sanitizers(directory / f"{name}-tf32", WORKLOADS[name])
        benchmark_workloads(names, options.precision, directory, deadline)
    return 0


if __name__ == "__main__":
    sys.exit(main())
