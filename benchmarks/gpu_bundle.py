"""Writes a directory that checks and times CUDA trainers on a machine with a GPU but no onnxc."""

import argparse
import json
import shutil
import tarfile
import tempfile
from pathlib import Path

from harness import DIRECTORY, export_workload, run_command
from run_on_gpu import TOLERANCES, sample_results
from workloads import WORKLOADS

SCRIPTS = ["run_on_gpu", "harness", "jobs", "workloads", "torch_baseline", "jax_baseline"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev gpu-bundle", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("-o", "--output", type=Path, default=Path("build/gpu-bundle"))
    parser.add_argument("--gpu", default="sm_90", help="as for onnxc; default: sm_90")
    options = parser.parse_args()

    options.output.mkdir(parents=True, exist_ok=True)
    expected = {}
    with (
        tempfile.TemporaryDirectory() as directory,
        tarfile.open(options.output / "trainers.tar.xz", "w:xz", preset=1) as archive,
    ):
        trainer = Path(directory, "trainer")
        for name in options.workloads:
            model, _ = export_workload(name, Path(directory))
            command = ["onnxc", model, "-o", trainer, *WORKLOADS[name].flags]
            run_command(*command)
            expected[name] = sample_results(trainer, WORKLOADS[name])
            for precision in TOLERANCES:
                run_command(
                    *command, "--target=cuda", "--gpu", options.gpu, "--precision", precision
                )
                archive.add(trainer, f"{name}-{precision}")
    (options.output / "expected.json").write_text(json.dumps(expected))
    for script in SCRIPTS:
        shutil.copy(DIRECTORY / f"{script}.py", options.output)
    print(f"On the machine with the GPU, run: python3 {options.output}/run_on_gpu.py")


if __name__ == "__main__":
    main()
