"""Two losses and an optimiser, written in PyTorch and exported as the .onnxtxt files beside this.

onnxc policy.onnx --loss ppo.onnxtxt -o trainer
onnxc towers.onnx --loss contrastive.onnxtxt -o trainer    # train with --drop-last
onnxc model.onnx --optimizer lars.onnxtxt --setting momentum=0.9 --setting trust=0.02 -o trainer
"""

import io
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn


class Ppo(nn.Module):  # type: ignore[misc]
    """For a model with the outputs `logits` and `value`. The other arguments come from the data."""

    def forward(
        self,
        logits: Tensor,
        value: Tensor,
        action: Tensor,
        old_log_prob: Tensor,
        advantage: Tensor,
        returns: Tensor,
    ) -> Tensor:
        log_probs = logits.log_softmax(1)
        ratio = (log_probs.gather(1, action[:, None])[:, 0] - old_log_prob).exp()
        gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        entropy = -(log_probs.exp() * log_probs).sum(1)
        return -gain + 0.5 * (value[:, 0] - returns) ** 2 - 0.01 * entropy


class Contrastive(nn.Module):  # type: ignore[misc]
    """InfoNCE for the outputs `query` and `key`: each row's key is the other rows' negative."""

    def forward(self, query: Tensor, key: Tensor) -> Tensor:
        query, key = nn.functional.normalize(query), nn.functional.normalize(key)
        return (query @ key.T / 0.1).logsumexp(1) - (query * key).sum(1) / 0.1


class Lars(nn.Module):  # type: ignore[misc]
    """Momentum, with each tensor's step in proportion to its own norm."""

    def forward(
        self,
        weight: Tensor,
        gradient: Tensor,
        velocity: Tensor,
        lr: Tensor,
        momentum: Tensor,
        trust: Tensor,
    ) -> tuple[Tensor, Tensor]:
        size, slope = (weight * weight).sum().sqrt(), (gradient * gradient).sum().sqrt()
        scale = torch.where((size > 0) & (slope > 0), trust * size / slope, 1.0)
        velocity = momentum * velocity + scale * gradient
        return weight - lr * velocity, velocity


def export(module: nn.Module, name: str, outputs: list[str], **inputs: Tensor) -> None:
    """Every size is left open, so that the file suits any model and batch."""
    axes = {key: dict(enumerate(["rows", f"{key}_width"][: x.dim()])) for key, x in inputs.items()}
    file = io.BytesIO()
    torch.onnx.export(
        module,
        tuple(inputs.values()),
        file,
        input_names=list(inputs),
        output_names=outputs,
        dynamic_axes=axes,
        dynamo=False,
    )
    text = onnx.printer.to_text(onnx.load_from_string(file.getvalue()))
    Path(__file__).with_name(name).write_text(text + "\n")


if __name__ == "__main__":
    row, wide, scalar = torch.ones(2), torch.ones(2, 3), torch.tensor(1.0)
    data = {"action": row.long(), "old_log_prob": row + 1, "advantage": row + 2, "returns": row + 3}
    export(Ppo(), "ppo.onnxtxt", ["loss"], logits=wide, value=wide[:, :1] + 1, **data)
    export(Contrastive(), "contrastive.onnxtxt", ["loss"], query=wide, key=wide + 1)
    state = {"weight": row, "gradient": row + 1, "velocity": row + 2}
    settings = {"lr": scalar, "momentum": scalar + 1, "trust": scalar + 2}
    export(Lars(), "lars.onnxtxt", ["new_weight", "new_velocity"], **state, **settings)
