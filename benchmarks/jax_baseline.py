"""The workloads in JAX, channels last, with the whole step under one jit."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from harness import LEARNING_RATE, create_baseline_parser, measure_call_ms, print_measurement
from workloads import WORKLOADS, Tensor, Workload


class JaxLayers:
    def __init__(self, weights: list[Tensor]) -> None:
        self.weights, self.index = weights, 0

    def get_next(self, *shape: int) -> Tensor:
        if self.index == len(self.weights):
            noise = np.random.default_rng(self.index).standard_normal(shape, dtype=np.float32)
            self.weights.append(jnp.asarray(noise / math.sqrt(math.prod(shape[:-1]) or 1)))
        self.index += 1
        return self.weights[self.index - 1]

    def activation(self, name: str, x: Tensor) -> Tensor:
        return jax.nn.gelu(x, approximate=False) if name == "gelu" else getattr(jax.nn, name)(x)

    def dense(self, x: Tensor, width: int, bias: bool = True) -> Tensor:
        x = x @ self.get_next(x.shape[-1], width)
        return x + self.get_next(width) if bias else x

    def embedding(self, x: Tensor, count: int, width: int) -> Tensor:
        return self.get_next(count, width)[x]

    def add_positions(self, x: Tensor) -> Tensor:
        return x + self.get_next(*x.shape[1:])

    def conv(
        self, x: Tensor, width: int, size: int, stride: int = 1, groups: int = 1, bias: bool = False
    ) -> Tensor:
        x = jax.lax.conv_general_dilated(
            x,
            self.get_next(size, size, x.shape[-1] // groups, width),
            (stride, stride),
            [(size // 2, size // 2)] * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=groups,
        )
        return x + self.get_next(width) if bias else x

    def count_channels(self, x: Tensor) -> int:
        return int(x.shape[-1])

    def normalize(self, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        return jax.nn.standardize(x, axes) * self.get_next(x.shape[-1]) + self.get_next(x.shape[-1])

    def batch_norm(self, x: Tensor) -> Tensor:
        return self.normalize(x, (0, 1, 2))

    def layer_norm(self, x: Tensor) -> Tensor:
        return self.normalize(x, (-1,))

    def max_pool(self, x: Tensor) -> Tensor:
        return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")

    def global_average_pool(self, x: Tensor) -> Tensor:
        return x.mean((1, 2))

    def lstm(self, x: Tensor, width: int, depth: int) -> Tensor:
        if depth == 0:
            return x
        recurrent = self.get_next(width, 4 * width)

        def run_cell(
            state: tuple[Tensor, Tensor], projected: Tensor
        ) -> tuple[tuple[Tensor, Tensor], Tensor]:
            i, f, g, o = jnp.split(projected + state[0] @ recurrent, 4, -1)
            cell = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            output = jax.nn.sigmoid(o) * jnp.tanh(cell)
            return (output, cell), output

        zeros = jnp.zeros((x.shape[0], width))
        _, outputs = jax.lax.scan(run_cell, (zeros, zeros), self.dense(x, 4 * width).swapaxes(0, 1))
        return self.lstm(outputs.swapaxes(0, 1), width, depth - 1)

    def attention(self, qkv: Tensor, heads: int) -> Tensor:
        q, k, v = (part.reshape(*part.shape[:2], heads, -1) for part in jnp.split(qkv, 3, -1))
        return jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(*q.shape[:2], -1)


def benchmark_workload(workload: Workload, device: str, precision: str) -> None:
    jax.config.update("jax_platforms", device)
    jax.config.update(
        "jax_default_matmul_precision", "tensorfloat32" if precision == "tf32" else "float32"
    )
    batches = [
        jax.device_put((np.moveaxis(x, 1, -1) if x.ndim == 4 else x, y))
        for x, y in workload.generate_batches()
    ]
    weights: list[Tensor] = []
    workload.model(JaxLayers(weights), batches[0][0])
    optimizer = optax.adamw(LEARNING_RATE, weight_decay=0.01)
    loss = (
        optax.squared_error
        if workload.loss == "mse"
        else optax.softmax_cross_entropy_with_integer_labels
    )

    def update_state(state: Any, x: Tensor, y: Tensor) -> Any:
        gradients = jax.grad(lambda w: loss(workload.model(JaxLayers(w), x), y).mean())(state[0])
        updates, moments = optimizer.update(gradients, state[1], state[0])
        return optax.apply_updates(state[0], updates), moments

    compiled = jax.jit(update_state, donate_argnums=0)
    state = (weights, optimizer.init(weights))
    batch_iterator = itertools.cycle(batches)

    def run_step() -> None:
        nonlocal state
        state = compiled(state, *next(batch_iterator))

    print_measurement(measure_call_ms(run_step, lambda: jax.block_until_ready(state)))


if __name__ == "__main__":
    options = create_baseline_parser().parse_args()
    benchmark_workload(WORKLOADS[options.workload], options.device, options.precision)
