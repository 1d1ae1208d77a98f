"""Benchmarks onnxc against its baselines on this CPU, and prints Markdown tables."""

import argparse
import tempfile
from pathlib import Path

import harness
from harness import Comparison, format_header, format_row
from jobs import JOBS
from workloads import WORKLOADS

BASELINES = {"PyTorch": "torch", "torch.compile": "torch", "JAX": "jax", "ORT Training": "ort"}
JOB_BASELINES = ["PyTorch", "torch.compile"]


def measure_baseline(
    baseline: str, workload: str, model: Path, options: argparse.Namespace
) -> harness.Measurement | None:
    framework = "jobs" if options.jobs else BASELINES[baseline]
    flags = {"torch.compile": ["--compile"], "ORT Training": [f"--model={model}"]}.get(baseline, [])
    script = harness.DIRECTORY / f"{framework}_baseline.py"
    python = options.environments / framework / "bin/python"
    return harness.measure_baseline(
        python, script, workload, f"--precision={options.precision}", *flags
    )


def measure_trainer(trainer: Path, data: Path, is_job: bool) -> harness.Measurement:
    if is_job:  # Both sides take the same batches.
        return harness.measure_trainer(trainer, data, "--no-shuffle", seconds=4, run_count=1)
    return harness.measure_trainer(trainer, data)


def benchmark_workload(
    name: str, baselines: list[str], options: argparse.Namespace, directory: Path
) -> tuple[Comparison, float]:
    """Returns the round with the median speed-up, and the compile time in milliseconds."""
    model, data = harness.export_workload(name, directory)
    trainer = directory / "trainer"
    flags = [f"--precision={options.precision}", *(WORKLOADS | JOBS)[name].flags]
    compile_ms = harness.measure_ms(
        lambda: harness.run_command("onnxc", model, "-o", trainer, *flags)
    )
    rounds = [
        Comparison(
            name,
            measure_trainer(trainer, data, options.jobs),
            {each: measure_baseline(each, name, model, options) for each in baselines},
        )
        for _ in range(options.rounds)
    ]
    return sorted(rounds, key=lambda each: each.speedup)[(len(rounds) - 1) // 2], compile_ms


def draw_chart(comparisons: list[Comparison]) -> str:
    """An SVG bar for each workload's speed-up."""
    left, height = 100, 24 * len(comparisons) + 30
    unit = 420 / max(each.speedup for each in comparisons)
    elements = [
        f'<text x="{left}" y="14">Speed-up over the fastest baseline (dashed line)</text>',
    ]
    for index, each in enumerate(comparisons):
        top, width = 26 + 24 * index, each.speedup * unit
        elements += [
            f'<text x="{left - 8}" y="{top + 13}" text-anchor="end">{each.workload}</text>',
            f'<rect x="{left}" y="{top}" width="{width:.0f}" height="18" fill="#2f6fb3"/>',
            f'<text x="{left + width + 6:.0f}" y="{top + 13}">{each.speedup:.1f}×</text>',
        ]
    elements.append(
        f'<path d="M{left + unit:.0f} 22V{height}" stroke="#222" stroke-dasharray="3"/>'
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="570" height="{height}" '
        'font-family="sans-serif" font-size="13">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(elements) + "\n</svg>\n"
    )


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/dev bench", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument(
        "--jobs", action="store_true", help=f"run full-size jobs: {', '.join(JOBS)}"
    )
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32", help="for --jobs")
    parser.add_argument("--environments", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument(
        "--peer", action="append", choices=BASELINES, help="default: all, or PyTorch for --jobs"
    )
    parser.add_argument("--rounds", type=int, default=1, help="report the median round")
    parser.add_argument("--chart", type=Path, help="the SVG file to write")
    options = parser.parse_args()
    names = list(JOBS if options.jobs else WORKLOADS)
    options.workloads = options.workloads or names
    options.peer = options.peer or (["PyTorch"] if options.jobs else list(BASELINES))
    if unknown := set(options.workloads) - set(names):
        parser.error(f"{min(unknown)} is not one of {', '.join(names)}; see --jobs")
    if options.jobs and not set(options.peer) <= set(JOB_BASELINES):
        parser.error(f"with --jobs, --peer must be {' or '.join(JOB_BASELINES)}")
    if options.precision != "fp32" and not options.jobs:
        parser.error(f"--precision {options.precision} needs --jobs")
    return options


def main() -> None:
    options = parse_options()
    baselines = options.peer

    comparisons, cost_rows = [], []
    print(format_header("Step, in ms", *baselines, "onnxc", "Speed-up"))
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as directory:
            comparison, compile_ms = benchmark_workload(name, baselines, options, Path(directory))
        comparisons.append(comparison)
        print(comparison.format_row(), flush=True)
        peaks = [
            f"{each.peak_mib:.0f}" if each else "n/a"
            for each in (comparison.onnxc, comparison.baselines[baselines[0]])
        ]
        cost_rows.append(format_row(name, f"{compile_ms / 1e3:.1f}", *peaks))

    header = format_header("", "Compile, s", "Peak MiB", f"{baselines[0]}'s peak MiB")
    print("", harness.format_summary(comparisons), "", header, *cost_rows, sep="\n")
    if options.chart:
        options.chart.write_text(draw_chart(comparisons))


if __name__ == "__main__":
    main()
