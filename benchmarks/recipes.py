"""Runs the recipes of docs/recipes.md beside PyTorch, and prints a Markdown table."""

import argparse
import json
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from harness import (
    DIRECTORY,
    Command,
    Measurement,
    format_header,
    format_row,
    measure_peak_mib,
    run_command,
)

IMAGENET = [0.485, 0.456, 0.406, 0.229, 0.224, 0.225]
BASELINES = ["PyTorch", "torch.compile"]
PROMPT = "In the beginning"


@dataclass(frozen=True)
class Recipe:
    model: str
    batch: int
    lr: float
    steps: int = 10
    flags: tuple[str, ...] = ()


RECIPES = {
    "gpt": Recipe("gpt", 16, 1e-3, steps=200),
    "distilgpt2": Recipe("distilgpt2", 4, 5e-5),
    "distilgpt2-lora": Recipe(
        "distilgpt2", 4, 1e-3, flags=("--lora", "8", "--lora-on", "*c_attn*")
    ),
    "resnet18": Recipe("resnet18", 16, 1e-4),
}


@dataclass(frozen=True)
class Run(Measurement):
    losses: list[float]


def export_once(source: object, path: Path) -> Path:
    if not path.exists():
        run_command(sys.executable, "-m", "models", source, path)
    return path


def measure_run(command: Command, log: Path) -> Run:
    """The command writes a JSON line for each step to `log`, with its loss and the elapsed time."""
    peak_mib = measure_peak_mib(*command)
    records = [json.loads(line) for line in log.read_text().splitlines()]
    step_seconds = statistics.median(np.diff([record["seconds"] for record in records]))
    return Run(1e3 * step_seconds, peak_mib, [record["loss"] for record in records])


def benchmark_recipe(name: str, data: Path, directory: Path, baselines: list[str]) -> list[Run]:
    """Returns onnxc's run, then each baseline's."""
    recipe = RECIPES[name]
    model = export_once(recipe.model, directory / f"{recipe.model}.onnx")
    trainer, weights, log = (directory / f"{name}{end}" for end in ("", ".safetensors", ".jsonl"))
    flags: list[object] = ["--batch", recipe.batch, "--loss", "cross-entropy", *recipe.flags]
    train: list[object] = [trainer, "train", "--no-shuffle", "--lr", recipe.lr]
    if recipe.model == "resnet18":
        flags += ["--head", sum(path.is_dir() for path in data.iterdir())]
        train += ["--data", data, "--normalize", f"image={','.join(map(str, IMAGENET))}"]
    else:
        data = export_once(data, directory / "ids.npy") if recipe.model == "distilgpt2" else data
        train += ["--text", data]
    run_command("onnxc", model, "-o", trainer, *flags)
    run_command(*train, "--steps", 0, "-o", weights)

    train += [
        "--steps",
        recipe.steps,
        "--log",
        log,
        "--log-every=1",
        "-o",
        f"{trainer}-trained.onnx",
    ]
    script = [sys.executable, DIRECTORY / "recipes_baseline.py", name, data, weights, log]
    return [measure_run(train, log), *(measure_run([*script, each], log) for each in baselines)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev recipes", description=__doc__)
    parser.add_argument("recipes", nargs="*", default=list(RECIPES), help=", ".join(RECIPES))
    parser.add_argument("--text", type=Path, required=True, help="a corpus of 500 KB or more")
    parser.add_argument("--images", type=Path, required=True, help="160 or more, by class")
    parser.add_argument("--directory", type=Path, default=Path("build/recipes"), help="for models")
    parser.add_argument("--peer", action="append", choices=BASELINES, help="default: both")
    options = parser.parse_args()
    baselines = options.peer or BASELINES
    directory = options.directory.absolute()
    directory.mkdir(parents=True, exist_ok=True)

    print(format_header("Recipe", "onnxc", *baselines, "Speed-up", "Max loss difference"))
    for name in options.recipes:
        data = options.images if name == "resnet18" else options.text
        actual, *expected = runs = benchmark_recipe(name, data, directory, baselines)
        cells = [
            *(f"{run.step_ms:.0f} ms, {run.peak_mib:.0f} MiB" for run in runs),
            f"{min(run.step_ms for run in expected) / actual.step_ms:.2f}×",
            f"{np.abs(np.subtract(actual.losses, expected[0].losses)).max():.1e}",
        ]
        print(format_row(name, *cells), flush=True)
    if "distilgpt2" in options.recipes:
        report = run_command(sys.executable, DIRECTORY / "recipes_check.py", directory, PROMPT)
        print("", report.stdout, sep="\n", end="")


if __name__ == "__main__":
    main()
