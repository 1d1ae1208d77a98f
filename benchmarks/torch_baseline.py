"""The workloads in PyTorch: timed eagerly or compiled, or exported to ONNX."""

import itertools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from harness import LEARNING_RATE, create_baseline_parser, measure_call_ms, print_measurement
from torch import nn
from torch.nn import functional
from workloads import WORKLOADS, Tensor, Workload


class Model(nn.Module):  # type: ignore[misc]
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.model = workload.model
        self.layers = nn.ModuleList()
        torch.manual_seed(0)
        self(torch.from_numpy(workload.generate_batches()[0][0]))

    def forward(self, x: Tensor) -> Tensor:
        return self.model(TorchLayers(self.layers), x)


class TorchLayers:
    def __init__(self, layers: Any) -> None:
        self.layers, self.index = layers, 0

    def get_next(self, create_layer: Callable[[], Any]) -> Any:
        if self.index == len(self.layers):
            self.layers.append(create_layer())
        self.index += 1
        return self.layers[self.index - 1]

    def activation(self, name: str, x: Tensor) -> Tensor:
        return torch.tanh(x) if name == "tanh" else getattr(functional, name)(x)

    def dense(self, x: Tensor, width: int, bias: bool = True) -> Tensor:
        return self.get_next(lambda: nn.Linear(x.shape[-1], width, bias))(x)

    def embedding(self, x: Tensor, count: int, width: int) -> Tensor:
        return self.get_next(lambda: nn.Embedding(count, width))(x)

    def add_positions(self, x: Tensor) -> Tensor:
        return x + self.get_next(lambda: nn.Embedding(*x.shape[1:])).weight

    def conv(
        self, x: Tensor, width: int, size: int, stride: int = 1, groups: int = 1, bias: bool = False
    ) -> Tensor:
        return self.get_next(
            lambda: nn.Conv2d(x.shape[1], width, size, stride, size // 2, groups=groups, bias=bias)
        )(x)

    def count_channels(self, x: Tensor) -> int:
        return int(x.shape[1])

    def batch_norm(self, x: Tensor) -> Tensor:
        return self.get_next(lambda: nn.BatchNorm2d(x.shape[1]))(x)

    def layer_norm(self, x: Tensor) -> Tensor:
        return self.get_next(lambda: nn.LayerNorm(x.shape[-1]))(x)

    def max_pool(self, x: Tensor) -> Tensor:
        return functional.max_pool2d(x, 2)

    def global_average_pool(self, x: Tensor) -> Tensor:
        return functional.adaptive_avg_pool2d(x, 1).flatten(1)

    def lstm(self, x: Tensor, width: int, depth: int) -> Tensor:
        return self.get_next(lambda: nn.LSTM(x.shape[-1], width, depth, batch_first=True))(x)[0]

    def attention(self, qkv: Tensor, heads: int) -> Tensor:
        q, k, v = (
            part.reshape(*part.shape[:2], heads, -1).transpose(1, 2) for part in qkv.chunk(3, -1)
        )
        return (
            functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            .transpose(1, 2)
            .flatten(2)
        )


def export_model(workload: Workload, path: Path, dynamic_batch: bool) -> None:
    model = Model(workload)
    with torch.no_grad():  # Weights with few distinct values compress well.
        for weight in model.parameters():
            unit = max(float(weight.abs().max()), 1e-3) / 7
            weight.copy_((weight / unit).round() * unit)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            (torch.from_numpy(workload.generate_batches()[0][0]),),
            path,
            dynamo=False,
            opset_version=17,
            training=torch.onnx.TrainingMode.TRAINING,
            do_constant_folding=False,
            input_names=["input"],
            output_names=["output"],
            dynamic_axes={"input": {0: "batch"}, "output": {0: "batch"}} if dynamic_batch else None,
        )


def benchmark_workload(workload: Workload, device: str, precision: str, compiled: bool) -> None:
    torch.set_flush_denormal(True)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"
    torch.backends.cudnn.benchmark = True
    layout = {"memory_format": torch.channels_last} if len(workload.shape) == 4 else {}
    model = Model(workload).to(device, **layout)
    batches = [
        (torch.from_numpy(x).to(device, **layout), torch.from_numpy(y).to(device))
        for x, y in workload.generate_batches()
    ]
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)

    def compute_loss(x: Tensor, y: Tensor) -> Tensor:
        if workload.loss == "mse":
            return functional.mse_loss(model(x), y)
        return functional.cross_entropy(model(x).flatten(0, -2), y.flatten())

    # On a GPU this mode replays CUDA graphs.
    loss = (
        torch.compile(compute_loss, mode="reduce-overhead" if device == "cuda" else None)
        if compiled
        else compute_loss
    )

    batch_iterator = itertools.cycle(batches)

    def run_step() -> None:
        optimizer.zero_grad()
        loss(*next(batch_iterator)).backward()
        optimizer.step()

    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    print_measurement(measure_call_ms(run_step, synchronize))


if __name__ == "__main__":
    parser = create_baseline_parser()
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--export", type=Path)
    parser.add_argument("--dynamic-batch", action="store_true", help="export with a symbolic batch")
    options = parser.parse_args()
    if options.export:
        export_model(WORKLOADS[options.workload], options.export, options.dynamic_batch)
    else:
        benchmark_workload(
            WORKLOADS[options.workload], options.device, options.precision, options.compile
        )
