"""Records what PyTorch does, for test_losses.py, test_updates.py and test_external.py.

Run it with torch installed. The file here is from torch 2.13.0.
"""

import copy
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.optim import swa_utils

DIRECTORY = Path(__file__).parent
sys.path[:0] = [str(DIRECTORY.parent), str(DIRECTORY.parents[2] / "examples/objectives")]
from export import Contrastive, Lars, Ppo  # noqa: E402
from small_models import get_weights, two_heads  # noqa: E402

ARRAYS = {}


class TwoHeads(nn.Module):
    def __init__(self, *sizes, **options):
        super().__init__()
        for name, values in get_weights(two_heads(*sizes, **options)).items():
            self.register_parameter(name, nn.Parameter(torch.tensor(values).double()))

    def forward(self, *inputs):
        h = (torch.cat(inputs, 1) @ self.w + self.b).tanh()
        return h @ self.u, h @ self.v


def keep(prefix, arrays):
    ARRAYS.update({f"{prefix}/{name}": values.detach().numpy() for name, values in arrays.items()})


def make_data():
    """As float32 holds them."""
    data = {
        "x": torch.randn(11, 4),
        "labels": torch.tensor([0, 2, -100, 1, 2, 2, 0, -100, -100, 1, 0]),
        "shares": torch.randn(11, 3).softmax(1),
        "real": torch.randn(11, 1),
        "row_weight": torch.rand(11) * 3,
        "action": torch.randint(0, 3, (11,)),
        "old_log_prob": -1.1 + 0.3 * torch.randn(11),
        "advantage": torch.randn(11),
        "returns": torch.randn(11),
        "next": torch.randn(11, 4),
        "move": torch.rand(11, 2) - 0.5,
        "done": (torch.rand(11) < 0.3).float(),
        "noise": torch.randn(5, 2, 11, 2),
    }
    keep("data", data)
    return {name: x.double() if x.is_floating_point() else x for name, x in data.items()}


def record_losses(d):
    classes, labels, rows = torch.tensor([0.5, 2, 1.25]).double(), d["labels"], d["row_weight"]
    entropy, extras = functional.cross_entropy, ("action", "old_log_prob", "advantage", "returns")
    losses = {
        "class weights": lambda y, z: entropy(y, labels, classes),
        "smoothed class weights": lambda y, z: entropy(y, labels, classes, label_smoothing=0.2),
        "soft labels": lambda y, z: entropy(y, d["shares"], classes, label_smoothing=0.1),
        "positive weights": lambda y, z: functional.binary_cross_entropy_with_logits(
            y, d["shares"], pos_weight=classes
        ),
        "row weights": lambda y, z: (
            (entropy(y, labels, reduction="none") * rows).sum() / rows[labels >= 0].sum()
        ),
        "second output": lambda y, z: functional.mse_loss(z, d["real"]),
        "two outputs": lambda y, z: entropy(y, labels) + 0.3 * functional.l1_loss(z, d["real"]),
        "ppo": lambda y, z: Ppo()(y, z, *(d[name] for name in extras)).mean(),
        "contrastive": lambda y, z: Contrastive()(y, z).mean(),
    }
    for name, loss in losses.items():
        model, x = TwoHeads(3, 3 if name == "contrastive" else 1), d["x"].clone().requires_grad_()
        value = loss(*model(x))
        value.backward()
        gradients = {key: p.grad for key, p in model.named_parameters() if p.grad is not None}
        keep(name, {"loss": value, "x": x.grad, **gradients})


def record_updates(d):
    """Six steps of cross-entropy, each on all the rows unless `size` says otherwise."""

    def train(name, make_optimizer, average=None, size=11, clip=None):
        model = TwoHeads()
        optimizer = make_optimizer(model)
        averaged = swa_utils.AveragedModel(model, **average) if average is not None else None
        batches = 6 * list(zip(d["x"].split(size), d["labels"].split(size), strict=True))
        for step, (x, labels) in enumerate(batches[:6]):
            model.zero_grad()
            functional.cross_entropy(model(x)[0], labels).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer()
            if averaged and step >= 2:
                averaged.update_parameters(model)
        keep(name, dict((averaged.module if averaged else model).named_parameters()))

    def adamw(model):
        return torch.optim.AdamW(model.parameters(), 0.05).step

    def grouped(model):
        groups = [
            {"params": [model.w], "lr": 0.005},
            {"params": [model.b], "weight_decay": 0},
            {"params": [model.u]},
        ]
        return torch.optim.NAdam(groups, 0.05, weight_decay=0.3).step

    def lars(model):
        velocities = {p: torch.zeros_like(p) for p in (model.w, model.b, model.u)}

        def step():
            for p, velocity in velocities.items():
                p.data, velocities[p] = Lars()(p.data, p.grad, velocity, 0.05, 0.8, 0.5)

        return step

    train("nadam", lambda model: torch.optim.NAdam(model.parameters(), 0.05).step)
    train("groups", grouped)
    train("accumulated", adamw, size=6, clip=0.2)
    train("swa", adamw, {})
    train("ema", adamw, {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.7)})
    train("lars", lars)


def blend(target, source):
    for ours, theirs in zip(target.parameters(), source.parameters(), strict=True):
        ours.data.lerp_(theirs.data, 0.05)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def record_dqn(d):
    online, target = TwoHeads(), TwoHeads()
    optimizer = torch.optim.Adam(online.parameters(), 0.02)
    for _ in range(5):
        with torch.no_grad():
            later = target(d["next"])[0].gather(1, online(d["next"])[0].argmax(1, keepdim=True))
        q = online(d["x"])[0].gather(1, d["action"][:, None])[:, 0]
        goal = d["returns"] + 0.99 * (1 - d["done"]) * later[:, 0]
        descend(optimizer, functional.huber_loss(q, goal))
        blend(target, online)
    keep("dqn online", dict(online.named_parameters()))
    keep("dqn target", dict(target.named_parameters()))


def record_sac(d):
    actor, critics = TwoHeads(2, 2), [TwoHeads(1, 1, extra=2) for _ in range(2)]
    critics[1].w.data = critics[1].w.data.flip(0)
    targets = copy.deepcopy(critics)
    optimizers = {model: torch.optim.Adam(model.parameters(), 0.02) for model in (actor, *critics)}

    def soft_value(critics, state, noise):
        mean, log_std = actor(state)
        raw = mean + log_std.exp() * noise
        log_prob = torch.distributions.Normal(mean, log_std.exp()).log_prob(raw)
        log_prob = (log_prob - (1 - raw.tanh() ** 2).log()).sum(1, keepdim=True)
        return torch.minimum(*(critic(state, raw.tanh())[0] for critic in critics)) - 0.2 * log_prob

    for noise in d["noise"]:
        later = soft_value(targets, d["next"], noise[0]).detach()
        goal = d["returns"][:, None] + 0.99 * (1 - d["done"][:, None]) * later
        for critic in critics:
            descend(optimizers[critic], functional.mse_loss(critic(d["x"], d["move"])[0], goal))
        descend(optimizers[actor], -soft_value(critics, d["x"], noise[1]).mean())
        for target, critic in zip(targets, critics, strict=True):
            blend(target, critic)
    for name, model in {"actor": actor, "critic": critics[1], "target": targets[0]}.items():
        keep(f"sac {name}", dict(model.named_parameters()))


if __name__ == "__main__":
    torch.manual_seed(0)
    data = make_data()
    for record in (record_losses, record_updates, record_dqn, record_sac):
        record(data)
    np.savez_compressed(DIRECTORY / "recipes", **ARRAYS)
