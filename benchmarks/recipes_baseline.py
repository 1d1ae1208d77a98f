"""Runs a recipe's first steps in PyTorch, from the trainer's initial weights, and logs them."""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from models import WINDOW, load_model
from recipes import IMAGENET, RECIPES, Recipe
from safetensors.torch import load_file


class LoraLayer(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, layer: Any, p: Any, q: Any) -> None:
        super().__init__()
        self.layer, self.p, self.q = layer, torch.nn.Parameter(p), torch.nn.Parameter(q)

    def forward(self, x: Any) -> Any:
        return self.layer(x) + x @ self.p @ self.q


def create_model(recipe: Recipe, weights: dict[str, Any]) -> Any:
    """The model, with the head or adapters that onnxc initialized."""
    model = load_model(recipe.model)
    if recipe.model == "resnet18":
        model.reset_classifier(len(weights["fc.bias"]))
        model.fc.load_state_dict({key: weights[f"fc.{key}"] for key in ("weight", "bias")})
        return model.to(memory_format=torch.channels_last)
    adapted = [name.removeprefix("lora_P.") for name in weights if name.startswith("lora_P.")]
    model.requires_grad_(not adapted)
    for weight in adapted:
        path = weight.removesuffix(".weight")
        matrices = (weights[f"lora_{side}.{weight}"] for side in "PQ")
        model.set_submodule(path, LoraLayer(model.get_submodule(path), *matrices))
    return model


def read_batches(recipe: Recipe, data: Path) -> Iterator[tuple[Any, Any]]:
    if data.is_dir():
        from torchvision import datasets, transforms

        steps = [transforms.Resize(224), transforms.CenterCrop(224), transforms.ToTensor()]
        transform = transforms.Compose([*steps, transforms.Normalize(IMAGENET[:3], IMAGENET[3:])])
        for x, y in torch.utils.data.DataLoader(
            datasets.ImageFolder(data, transform), recipe.batch
        ):
            yield x.to(memory_format=torch.channels_last), y
        return
    tokens = np.load(data) if data.suffix == ".npy" else np.fromfile(data, np.uint8)
    size = recipe.batch * WINDOW
    for offset in range(0, len(tokens) - size, size):
        ids = torch.from_numpy(tokens[offset : offset + size + 1].astype(np.int64))
        yield ids[:-1].view(-1, WINDOW), ids[1:].view(-1, WINDOW)


def main(name: str, data: str, weights: str, log: str, baseline: str) -> None:
    torch.set_flush_denormal(True)
    recipe = RECIPES[name]
    model = create_model(recipe, load_file(weights))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=recipe.lr, fused=True)

    def compute_loss(x: Any, y: Any) -> Any:
        return torch.nn.functional.cross_entropy(model(x).flatten(0, -2), y.flatten())

    loss_function = torch.compile(compute_loss) if baseline == "torch.compile" else compute_loss
    records, seconds = [], 0.0
    for _, (x, y) in zip(range(recipe.steps), read_batches(recipe, Path(data)), strict=False):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = loss_function(x, y)
        loss.backward()
        optimizer.step()
        seconds += time.perf_counter() - start
        records.append(json.dumps({"loss": loss.item(), "seconds": seconds}))
    Path(log).write_text("\n".join(records))


if __name__ == "__main__":
    main(*sys.argv[1:])
