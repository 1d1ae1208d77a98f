"""Times trainers and their baselines, and formats the results. Every benchmark uses it."""

import argparse
import json
import math
import re
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from jobs import EPOCH_STEP_COUNT, JOBS
from workloads import WORKLOADS

DIRECTORY = Path(__file__).parent
LEARNING_RATE = 1e-4

Command = Sequence[object]


@dataclass(frozen=True)
class Measurement:
    step_ms: float
    peak_mib: float  # Resident memory of the whole process.


@dataclass(frozen=True)
class Comparison:
    workload: str
    onnxc: Measurement
    baselines: dict[str, Measurement | None]

    @property
    def speedup(self) -> float:
        times = [baseline.step_ms for baseline in self.baselines.values() if baseline]
        return min(times, default=math.nan) / self.onnxc.step_ms

    def format_row(self) -> str:
        measurements = [*self.baselines.values(), self.onnxc]
        times = [f"{each.step_ms:.4g}" if each else "n/a" for each in measurements]
        return format_row(self.workload, *times, f"{self.speedup:.2f}×")


def format_row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def format_header(*columns: str) -> str:
    return f"{format_row(*columns)}\n|---|{'--:|' * (len(columns) - 1)}"


def format_summary(comparisons: Sequence[Comparison]) -> str:
    speedups = [each.speedup for each in comparisons if any(each.baselines.values())]
    if not speedups:
        return "No baseline ran."
    mean = statistics.geometric_mean(speedups)
    return f"Geometric mean {mean:.2f}×, minimum {min(speedups):.2f}×."


def run_command(*command: object) -> subprocess.CompletedProcess[str]:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if result.returncode:
        raise SystemExit(f"{command[0]} failed: {result.stderr.strip()[-1000:]}")
    return result


def measure_peak_mib(*command: object) -> float:
    """Polls the process, since getrusage would count the memory of the Python that forked it."""
    peak_kib = 0
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        while process.poll() is None:
            match = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak_kib = int(match[1]) if match else peak_kib
            time.sleep(0.001)
    if process.returncode:
        raise SystemExit(f"{command[0]} failed with exit status {process.returncode}")
    return peak_kib / 1024


def measure_ms(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return 1e3 * (time.perf_counter() - start)


def measure_call_ms(
    action: Callable[[], object], synchronize: Callable[[], object] = lambda: None
) -> float:
    """The median of seven runs of a quarter of a second, after a warm-up."""

    def measure_mean_ms(call_count: int) -> float:
        def repeat_action() -> None:
            for _ in range(call_count):
                action()
            synchronize()

        return measure_ms(repeat_action) / call_count

    measure_mean_ms(4)
    call_count = max(2, round(250 / measure_mean_ms(4)))
    return statistics.median(measure_mean_ms(call_count) for _ in range(7))


def measure_trainer(
    trainer: Path, data: Path, *flags: str, seconds: float = 1.0, run_count: int = 3
) -> Measurement:
    """Times `train` from outside, as a long run minus a short one, which cancels the start-up.

    The difference is whole epochs of a job, since its batches differ in cost.
    """

    def get_command(step_count: int) -> Command:
        schedule = ["--steps", 2 + step_count, "--lr", LEARNING_RATE]
        return [trainer, "train", "--data", data, *schedule, "-o", f"{trainer}.onnx", *flags]

    def measure_run_ms(step_count: int) -> float:
        return measure_ms(lambda: run_command(*get_command(step_count)))

    startup_ms = statistics.median(measure_run_ms(0) for _ in range(3))
    step_count = EPOCH_STEP_COUNT
    while (elapsed_ms := measure_run_ms(step_count) - startup_ms) < 200 * seconds:
        step_count *= 8
    epoch_count = round(step_count / EPOCH_STEP_COUNT * 1e3 * seconds / elapsed_ms)
    step_count = max(1, epoch_count) * EPOCH_STEP_COUNT
    total_ms = statistics.median(measure_run_ms(step_count) for _ in range(run_count))
    peak_mib = measure_peak_mib(*get_command(step_count))
    return Measurement((total_ms - startup_ms) / step_count, peak_mib)


def export_workload(
    name: str, directory: Path, *flags: str, python: object = sys.executable
) -> tuple[Path, Path]:
    """Returns the paths of the model and its data. `python` must have PyTorch."""
    model, data = directory / "model.onnx", directory / "data.npz"
    script = "jobs_baseline.py" if name in JOBS else "torch_baseline.py"
    run_command(python, DIRECTORY / script, name, "--export", model, *flags)
    (WORKLOADS | JOBS)[name].save_data(data)
    return model, data


# A baseline is a script that takes a workload's name and prints a Measurement as JSON.


def create_baseline_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser()
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", choices=["fp32", "tf32"], default="fp32")
    return parser


def print_measurement(step_ms: float) -> None:
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({"step_ms": step_ms, "peak_mib": peak_mib}))


def measure_baseline(*command: object, timeout: float | None = None) -> Measurement | None:
    """None if the baseline is not installed, cannot train the model or times out."""
    try:
        output = subprocess.check_output(
            list(map(str, command)), stderr=subprocess.DEVNULL, text=True, timeout=timeout
        )
    except subprocess.SubprocessError:
        return None
    return Measurement(**json.loads(output.splitlines()[-1]))
