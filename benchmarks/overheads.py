"""Times start-up, batching, a step beside a busy core, and `predict` against ONNX Runtime."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import onnxc
import onnxruntime
from harness import (
    export_workload,
    format_header,
    format_row,
    measure_call_ms,
    measure_trainer,
    run_command,
)
from numpy.typing import ArrayLike
from workloads import WORKLOADS, Workload


def measure_training(workload: Workload, model: Path, data: Path) -> list[str]:
    trainer, batch = model.with_name("trainer"), model.with_name("batch.npz")
    workload.save_data(batch, row_count=workload.batch_size)
    run_command("onnxc", model, "-o", trainer, *workload.flags)
    startup_ms = measure_call_ms(
        lambda: run_command(trainer, "train", "--data", batch, "--steps=0", "-o", os.devnull)
    )

    def measure_step_ms(*flags: str) -> float:
        return measure_trainer(trainer, data, *flags, seconds=0.3).step_ms

    def measure_batching_overhead() -> float:
        total_line = run_command(trainer, "profile", "--data", data).stdout.splitlines()[-1]
        return measure_step_ms() / (float(total_line.split()[0]) / 1e3) - 1

    batching = statistics.median(measure_batching_overhead() for _ in range(3))
    one_thread_ms = measure_step_ms("--threads=1")
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinner:
        try:
            os.sched_setaffinity(spinner.pid, [min(os.sched_getaffinity(0))])
            contended_ms = measure_step_ms()
        finally:
            spinner.kill()
    return [f"{startup_ms:.0f}", f"{batching:+.0%}", f"{contended_ms / one_thread_ms:.2f}×"]


def measure_prediction(workload: Workload, model: Path) -> list[str]:
    thread_count = len(os.sched_getaffinity(0))
    library, inference_model = model.with_name("libmodel.so"), model.with_name("inference.onnx")
    onnxc.compile_model(model, library, loss=workload.loss, batch=workload.batch_size, cpu="native")
    trainer = onnxc.Trainer(library, threads=thread_count)
    trainer.save_onnx(inference_model)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = thread_count, 3

    def compare_on(x: ArrayLike) -> str:
        onnxc_ms = measure_call_ms(lambda: trainer.predict(x))
        # A session's threads spin for as long as it exists, so it is created after our timing.
        session = onnxruntime.InferenceSession(inference_model, options)
        baseline_ms = measure_call_ms(lambda: session.run(None, {"input": x}))
        return f"{onnxc_ms:.3g}, {baseline_ms / onnxc_ms:.2f}×"

    batch = workload.generate_batches()[0][0]
    return [compare_on(batch[:1]), compare_on(batch)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev overheads", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--exporter", type=Path, required=True, help=argparse.SUPPRESS)
    options = parser.parse_args()
    print(format_header("", "Start, ms", "Batching", "A busy core", "One row, ms", "A batch, ms"))
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as directory:
            model, data = export_workload(
                name, Path(directory), "--dynamic-batch", python=options.exporter
            )
            training = measure_training(WORKLOADS[name], model, data)
            print(
                format_row(name, *training, *measure_prediction(WORKLOADS[name], model)), flush=True
            )


if __name__ == "__main__":
    main()
