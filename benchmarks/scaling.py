"""Times two single-threaded MPI ranks against one such process, on the same global batch."""

import argparse
import re
import statistics
import tempfile
from pathlib import Path

from harness import LEARNING_RATE, export_workload, format_header, format_row, run_command
from workloads import WORKLOADS


def measure_rows_per_second(*command: object) -> float:
    return float(re.findall(r"(\d+) rows/s", run_command(*command).stderr)[-1])


def benchmark_workload(name: str, directory: Path, step_count: int, round_count: int) -> str:
    model, data = export_workload(name, directory)
    single, distributed = directory / "single", directory / "distributed"
    run_command("onnxc", model, *WORKLOADS[name].flags, "-o", single)
    run_command(
        "onnxc", model, *WORKLOADS[name].flags, "-o", distributed, "--distributed", "--ranks=2"
    )
    arguments = [
        "train",
        "--data",
        data,
        "--threads=1",
        "--steps",
        step_count,
        "--lr",
        LEARNING_RATE,
    ]
    arguments += ["-o", directory / "trained.onnx"]
    rounds = [
        (
            measure_rows_per_second(single, *arguments),
            measure_rows_per_second("mpiexec", "-n", 2, distributed, *arguments),
        )
        for _ in range(round_count)
    ]
    one, two = map(statistics.median, zip(*rounds, strict=True))
    return format_row(name, f"{one:.0f}", f"{two:.0f}", f"{two / (2 * one):.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev scaling", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["resnet20", "gpt"])
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=3, help="report the median")
    options = parser.parse_args()
    print(format_header("Rows per second", "One process", "Two ranks", "Efficiency"))
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as directory:
            print(
                benchmark_workload(name, Path(directory), options.steps, options.rounds), flush=True
            )


if __name__ == "__main__":
    main()
