"""The exported workloads in ONNX Runtime Training, whose last release for CPUs is 1.19."""

import itertools
import os
import tempfile
from pathlib import Path

import onnx
from harness import LEARNING_RATE, create_baseline_parser, measure_call_ms, print_measurement
from onnxruntime import SessionOptions
from onnxruntime.training import api, artifacts
from workloads import WORKLOADS, Workload


def benchmark_workload(workload: Workload, model_path: Path, directory: Path) -> None:
    model = onnx.load(model_path)
    if len(workload.output) > 1:  # Its loss expects the classes on the second axis.
        model.graph.node[-1].output[0] = "scores"
        model.graph.node.append(
            onnx.helper.make_node("Transpose", ["scores"], ["output"], perm=[0, 2, 1])
        )
        shape = [workload.shape[0], *reversed(workload.output)]
        model.graph.output[0].CopyFrom(
            onnx.helper.make_tensor_value_info("output", onnx.TensorProto.FLOAT, shape)
        )
    names = [tensor.name for tensor in model.graph.initializer]
    artifacts.generate_artifacts(
        model,
        requires_grad=[name for name in names if "running_" not in name],
        frozen_params=[name for name in names if "running_" in name],
        loss=artifacts.LossType.MSELoss
        if workload.loss == "mse"
        else artifacts.LossType.CrossEntropyLoss,
        optimizer=artifacts.OptimType.AdamW,
        artifact_directory=directory,
    )
    session_options = SessionOptions()
    session_options.intra_op_num_threads = len(os.sched_getaffinity(0))
    state = api.CheckpointState.load_checkpoint(directory / "checkpoint")
    module = api.Module(directory / "training_model.onnx", state, session_options=session_options)
    optimizer = api.Optimizer(directory / "optimizer_model.onnx", module)
    optimizer.set_learning_rate(LEARNING_RATE)
    batches = itertools.cycle(workload.generate_batches())

    def run_step() -> None:
        module.lazy_reset_grad()
        module(*next(batches))
        optimizer.step()

    print_measurement(measure_call_ms(run_step))


if __name__ == "__main__":
    parser = create_baseline_parser()
    parser.add_argument("--model", type=Path, required=True)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmark_workload(WORKLOADS[options.workload], options.model, Path(temporary_directory))
