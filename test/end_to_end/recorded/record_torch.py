"""Records what PyTorch does, for test_exports.py and test_objectives.py.

Run it with torch and onnxscript installed. The files here are from torch 2.13.0.
"""

import copy
import math
import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn
from torch.nn import functional

DIRECTORY = Path(__file__).parent


class Language(nn.Module):
    """Cloned layers, a tied head, a table of sinusoids and a mask."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 6)
        layer = nn.TransformerEncoderLayer(6, 2, 7, dropout=0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(6, 11, bias=False)
        self.head.weight = self.embedding.weight
        angles = torch.arange(5.0)[:, None] * math.e ** -torch.arange(3.0)
        self.register_buffer("places", torch.stack([angles.sin(), angles.cos()], -1).flatten(1))
        self.register_buffer("mask", torch.full((5, 5), -math.inf).triu(1))

    def forward(self, x):
        return self.head(
            self.encoder(self.embedding(x) + self.places, self.mask, is_causal=False)[:, -1]
        )


class Vision(nn.Module):
    """Input statistics, a zero bias, equal normalizations, one with no scale, and a shared layer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.rand(2, 1, 1))
        self.convolution = nn.Conv2d(2, 4, 3)
        nn.init.zeros_(self.convolution.bias)
        self.norms = nn.ModuleList([nn.BatchNorm2d(4), nn.BatchNorm1d(4), nn.LayerNorm(4)])
        self.plain = nn.BatchNorm1d(4, affine=False)
        self.shared = nn.Linear(4, 4)

    def forward(self, x):
        h = self.norms[0](self.convolution(x - self.mean).tanh()).amax((2, 3))
        h = self.plain(self.shared(self.norms[1](h)).tanh())
        return self.shared(self.norms[2](h))


def record_export(name, model, x, batch, **options):
    """Two epochs of SGD at 0.05 in batches of 5, which leaves a short one."""
    target = torch.randint(0, 3, (len(x),))
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        model.eval()
        torch.onnx.export(model, (x[:batch],), path, input_names=["x"], **options)
        exported = np.frombuffer(strip(path), np.uint8)
    exact = copy.deepcopy(model).double()
    wide = x.double() if x.is_floating_point() else x
    before = exact(wide).detach()
    optimizer = torch.optim.SGD(exact.train().parameters(), 0.05)
    for rows, labels in 2 * list(zip(wide.split(5), target.split(5), strict=True)):
        optimizer.zero_grad()
        functional.cross_entropy(exact(rows), labels).backward()
        optimizer.step()
    after = exact.eval()(wide).detach()
    np.savez_compressed(
        DIRECTORY / name, model=exported, x=x, target=target, before=before, after=after
    )


def strip(path):
    """The model's bytes, without the stack traces that name local files."""
    model = onnx.load(path)
    for node in model.graph.node:
        kept = [entry for entry in node.metadata_props if entry.key.endswith("fx_node")]
        node.ClearField("metadata_props")
        node.metadata_props.extend(kept)
    return model.SerializeToString()


def record_objectives():
    """Gradients of each loss, and the weights after eight steps of each optimizer, for y = x w."""
    x, start, real = torch.randn(7, 3), torch.randn(3, 4), torch.randn(7, 4)
    labels = torch.tensor([0, 3, -100, 1, 2, 2, 0])
    arrays = {"x": x, "w": start, "real": real, "labels": labels, "shares": real.softmax(1)}
    shares = arrays["shares"].double()
    losses = {
        "cross-entropy": lambda y: functional.cross_entropy(y, labels),
        "smoothed": lambda y: functional.cross_entropy(y, labels, label_smoothing=0.2),
        "bce": lambda y: functional.binary_cross_entropy_with_logits(y, shares),
        "kl": lambda y: functional.kl_div(y.log_softmax(1), shares, reduction="batchmean"),
        "mse": lambda y: functional.mse_loss(y, real.double()),
        "l1": lambda y: functional.l1_loss(y, real.double()),
        "huber": lambda y: functional.huber_loss(y, real.double()),
    }
    for name, loss in losses.items():
        w = start.double().requires_grad_()
        value = loss(x.double() @ w)
        arrays |= {f"{name}.loss": value.detach(), f"{name}.w": torch.autograd.grad(value, w)[0]}

    optimizers = {
        "adamw": (torch.optim.AdamW, {}),
        "adam": (torch.optim.Adam, {}),
        "amsgrad": (torch.optim.Adam, {"amsgrad": True, "betas": (0.9, 0.5)}),
        "adamax": (torch.optim.Adamax, {}),
        "radam": (torch.optim.RAdam, {}),
        "sgd": (torch.optim.SGD, {}),
        "clipped": (torch.optim.SGD, {}),
        "momentum": (torch.optim.SGD, {"momentum": 0.9}),
        "nesterov": (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
        "adagrad": (torch.optim.Adagrad, {}),
        "adadelta": (torch.optim.Adadelta, {}),
        "rmsprop": (torch.optim.RMSprop, {}),
    }
    for name, (kind, settings) in optimizers.items():
        w = start.double().requires_grad_()
        optimizer = kind([w], lr=0.1, weight_decay=0.05, **settings)
        for _ in range(8):
            optimizer.zero_grad()
            losses["mse"](x.double() @ w).backward()
            if name == "clipped":
                nn.utils.clip_grad_norm_([w], 0.5)
            optimizer.step()
        arrays[f"{name}.w"] = w.detach()
    np.savez_compressed(DIRECTORY / "objectives", **arrays)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.backends.mha.set_fastpath_enabled(False)
    tokens, images = torch.randint(0, 11, (13, 5)), torch.randn(13, 2, 5, 4)
    record_export("torchscript-language", Language(), tokens, 1, dynamo=False)
    record_export("torchscript-vision", Vision(), images, 3, dynamo=False)
    record_export("dynamo-language", Language(), tokens, 2, dynamo=True)
    record_export("dynamo-vision", Vision(), images, 1, dynamo=True)
    record_objectives()
