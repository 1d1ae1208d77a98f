"""Benchmarks `trainer generate` against llama.cpp and against the memory's read bandwidth."""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path

import harness
from harness import DIRECTORY, format_header, format_row, measure_ms, run_command

CONTEXT_LENGTH, TOKEN_COUNT = 256, 128


def measure_trainer_rate(trainer: Path, thread_count: int) -> float:
    """Tokens a second, from a long run minus a short one, which cancels the start-up."""

    def measure_run_ms(token_count: int) -> float:
        flags = ["--prompt-ids=1", "--temperature=0", f"--threads={thread_count}"]
        return measure_ms(lambda: run_command(trainer, "generate", "--tokens", token_count, *flags))

    startup_ms = statistics.median(measure_run_ms(1) for _ in range(3))
    return 1e3 * TOKEN_COUNT / (measure_run_ms(1 + TOKEN_COUNT) - startup_ms)


def run_llama_bench(environment: Path, model: Path, thread_count: int) -> dict[str, float]:
    """Returns llama-bench's record, where `avg_ts` is the tokens a second."""
    flags = ["-p", 0, "-n", TOKEN_COUNT, "-t", thread_count, "-r", 1, "-o", "json"]
    output = run_command(environment / "bin/llama-bench", "-m", model, *flags).stdout
    result: dict[str, float] = json.loads(output)[0]
    return result


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev generation", description=__doc__)
    parser.add_argument("--environments", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3, help="report the median of each figure")
    options = parser.parse_args()
    llama = options.environments / "llama"

    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        trainer, gguf, reader = (directory / each for each in ["trainer", "model.gguf", "reader"])
        model, _ = harness.export_workload("chat", directory)
        flags = ["--loss=none", "--batch=1", f"--dim=length={CONTEXT_LENGTH}"]
        run_command("onnxc", model, "-o", trainer, *flags)
        run_command(llama / "bin/python", "-B", DIRECTORY / "write_gguf.py", gguf)
        flags = ["-std=c++23", "-O3", "-march=native", "-pthread"]
        run_command("clang++", *flags, DIRECTORY / "read_bandwidth.cpp", "-o", reader)

        onnxc_rates, llama_rates, bandwidths = [], [], []
        for _ in range(options.rounds):
            onnxc_rates.append(measure_trainer_rate(trainer, options.threads))
            result = run_llama_bench(llama, gguf, options.threads)
            llama_rates.append(result["avg_ts"])
            weight_bytes = result["model_size"]
            bandwidths.append(float(run_command(reader, weight_bytes, options.threads).stdout))

    bandwidth = statistics.median(bandwidths)
    print(f"{weight_bytes / 1e6:.0f} MB of weights, read at up to {bandwidth / 1e9:.1f} GB/s.\n")
    print(format_header("", "Tokens a second", "GB/s", "Share of the bandwidth"))
    for name, rates in {"onnxc": onnxc_rates, "llama.cpp": llama_rates}.items():
        rate = statistics.median(rates)
        read_rate = rate * weight_bytes
        cells = [f"{rate:.1f}", f"{read_rate / 1e9:.1f}", f"{read_rate / bandwidth:.0%}"]
        print(format_row(name, *cells))


if __name__ == "__main__":
    main()
