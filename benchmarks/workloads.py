"""The benchmark's models, each written once against the layers that every baseline implements."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

BATCH_COUNT = 16

Tensor = Any


class Layers(Protocol):
    """Each call is a new layer, which gets its weights the first time that the model runs."""

    def activation(self, name: str, x: Tensor) -> Tensor: ...
    def dense(self, x: Tensor, width: int, bias: bool = True) -> Tensor: ...
    def embedding(self, x: Tensor, count: int, width: int) -> Tensor: ...
    def add_positions(self, x: Tensor) -> Tensor: ...
    def conv(
        self, x: Tensor, width: int, size: int, stride: int = 1, groups: int = 1, bias: bool = False
    ) -> Tensor: ...
    def count_channels(self, x: Tensor) -> int: ...
    def batch_norm(self, x: Tensor) -> Tensor: ...
    def layer_norm(self, x: Tensor) -> Tensor: ...
    def max_pool(self, x: Tensor) -> Tensor: ...
    def global_average_pool(self, x: Tensor) -> Tensor: ...
    def lstm(self, x: Tensor, width: int, depth: int) -> Tensor: ...
    def attention(self, qkv: Tensor, heads: int) -> Tensor: ...


def mlp(n: Layers, x: Tensor, widths: Sequence[int], activation: str = "relu") -> Tensor:
    x = x.reshape(x.shape[0], -1) if len(x.shape) > 2 else x
    for width in widths[:-1]:
        x = n.activation(activation, n.dense(x, width))
    return n.dense(x, widths[-1])


def conv_bn(
    n: Layers, x: Tensor, width: int, size: int, stride: int = 1, groups: int = 1
) -> Tensor:
    return n.batch_norm(n.conv(x, width, size, stride, groups))


def cnn(n: Layers, x: Tensor) -> Tensor:
    for width in (32, 64):
        x = n.max_pool(n.activation("relu", n.conv(x, width, 3, bias=True)))
    return mlp(n, x, [128, 10])


def resnet20(n: Layers, x: Tensor) -> Tensor:
    x = n.activation("relu", conv_bn(n, x, 16, 3))
    for block in range(9):
        width, stride = 16 << block // 3, 2 if block in (3, 6) else 1
        y = conv_bn(n, n.activation("relu", conv_bn(n, x, width, 3, stride)), width, 3)
        x = n.activation("relu", y + (x if stride == 1 else conv_bn(n, x, width, 1, stride)))
    return n.dense(n.global_average_pool(x), 10)


def mobilenet(n: Layers, x: Tensor) -> Tensor:
    x = n.activation("relu6", conv_bn(n, x, 16, 3, 2))
    for width, stride in zip((24, 24, 32, 32, 64, 64, 96), (2, 1, 2, 1, 2, 1, 1), strict=True):
        hidden_width = 6 * n.count_channels(x)
        y = n.activation("relu6", conv_bn(n, x, hidden_width, 1))
        y = conv_bn(
            n, n.activation("relu6", conv_bn(n, y, hidden_width, 3, stride, hidden_width)), width, 1
        )
        x = x + y if stride == 1 and width == n.count_channels(x) else y
    return n.dense(n.global_average_pool(x), 10)


def gpt(n: Layers, x: Tensor) -> Tensor:
    width, vocabulary = 256, 2048
    x = n.add_positions(n.embedding(x, vocabulary, width))
    for _ in range(4):
        x = x + n.dense(n.attention(n.dense(n.layer_norm(x), 3 * width), 4), width)
        x = x + n.dense(n.activation("gelu", n.dense(n.layer_norm(x), 4 * width)), width)
    return n.dense(n.layer_norm(x), vocabulary, bias=False)


@dataclass(frozen=True)
class Workload:
    model: Callable[[Layers, Tensor], Tensor]
    shape: tuple[int, ...]  # Of a batch of inputs; images are channels first.
    output: tuple[int, ...]  # Of one row.
    loss: str = "cross-entropy"
    vocabulary: int = 0  # If not 0, the input holds indices below it.

    @property
    def batch_size(self) -> int:
        return self.shape[0]

    @property
    def flags(self) -> list[str]:
        return ["--loss", self.loss, "--batch", str(self.batch_size)]

    def generate_data(self, row_count: int) -> tuple[NDArray[Any], NDArray[Any]]:
        # NumPy keeps this generator's stream stable across releases, unlike its newer ones'.
        random = np.random.RandomState(0)

        def sample_array(shape: tuple[int, ...], index_limit: int) -> NDArray[Any]:
            if index_limit:
                return random.randint(index_limit, size=(row_count, *shape), dtype=np.int64)
            return random.standard_normal((row_count, *shape)).astype(np.float32)

        inputs = sample_array(self.shape[1:], self.vocabulary)
        if self.loss == "mse":
            return inputs, sample_array(self.output, 0)
        return inputs, sample_array(self.output[:-1], self.output[-1])

    def generate_batches(self) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        arrays = self.generate_data(BATCH_COUNT * self.batch_size)
        return list(zip(*(np.split(array, BATCH_COUNT) for array in arrays), strict=True))

    def save_data(self, path: Path, row_count: int | None = None) -> None:
        inputs, targets = self.generate_data(row_count or BATCH_COUNT * self.batch_size)
        np.savez(path, input=inputs, target=targets)


WORKLOADS = {
    "online": Workload(lambda n, x: mlp(n, x, [128, 128, 1]), (1, 32), (1,), "mse"),
    "policy": Workload(lambda n, x: mlp(n, x, [256, 256, 6], "tanh"), (256, 17), (6,), "mse"),
    "mlp": Workload(lambda n, x: mlp(n, x, [512, 256, 10]), (64, 784), (10,)),
    "recommender": Workload(
        lambda n, x: mlp(n, n.embedding(x, 20_000, 32), [128, 64, 2]),
        (256, 8),
        (2,),
        vocabulary=20_000,
    ),
    "cnn": Workload(cnn, (64, 1, 28, 28), (10,)),
    "resnet20": Workload(resnet20, (32, 3, 32, 32), (10,)),
    "mobilenet": Workload(mobilenet, (16, 3, 96, 96), (10,)),
    "lstm": Workload(lambda n, x: n.dense(n.lstm(x, 128, 2)[:, -1], 10), (32, 64, 32), (10,)),
    "gpt": Workload(gpt, (8, 128), (128, 2048), vocabulary=2048),
}
