"""One update of DQN and one of SAC, for networks compiled with `--loss external`.

Each works out its loss's gradient by the networks' outputs, and leaves the rest to the library.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnxc import Trainer

Array = NDArray[Any]
DISCOUNT, BLEND, TEMPERATURE = 0.99, 0.05, 0.2


class Batch(NamedTuple):
    state: Array
    action: Array
    reward: Array
    next_state: Array
    done: Array


def dqn_update(online: Trainer, target: Trainer, batch: Batch) -> None:
    """Double DQN with Huber's loss, for a network from a state to `q`, a value for each action."""
    rows = np.arange(len(batch.state))
    q = online.forward(batch.state)["q"]
    best = online.predict(batch.next_state)["q"].argmax(axis=1)
    later = target.predict(batch.next_state)["q"][rows, best]
    error = q[rows, batch.action] - (batch.reward + DISCOUNT * (1 - batch.done) * later)
    by_q = np.zeros_like(q)
    by_q[rows, batch.action] = error.clip(-1, 1) / len(rows)
    online.backward(by_q)
    online.update()
    target.blend(online, BLEND)


def sample(policy: dict[str, Array], noise: Array) -> tuple[Array, Array]:
    """An action from a Gaussian that tanh squashes, and its log-probability."""
    action = np.tanh(policy["mean"] + np.exp(policy["log_std"]) * noise)
    log_density = -(noise**2) / 2 - policy["log_std"] - np.log(2 * np.pi) / 2
    return action, (log_density - np.log(1 - action**2)).sum(axis=1, keepdims=True)


def sac_update(
    actor: Trainer, critics: list[Trainer], targets: list[Trainer], batch: Batch, noise: Array
) -> None:
    """The actor gives `mean` and `log_std`, and a critic `q` for a `state` and an `action`.

    `noise` is two standard normal arrays of the actions' shape.
    """
    rows = len(batch.state)
    action, log_prob = sample(actor.predict(batch.next_state), noise[0])
    later = np.min([target.predict(batch.next_state, action)["q"] for target in targets], axis=0)
    going = DISCOUNT * (1 - batch.done[:, None])
    goal = batch.reward[:, None] + going * (later - TEMPERATURE * log_prob)
    for critic in critics:
        critic.backward(2 * (critic.forward(batch.state, batch.action)["q"] - goal) / rows)
        critic.update()

    # The actor's loss is the mean of TEMPERATURE · log_prob - q, by the lower of the critics.
    policy = actor.forward(batch.state)
    action, _ = sample(policy, noise[1])
    lowest = np.argmin([critic.forward(batch.state, action)["q"] for critic in critics], axis=0)
    by_action = np.zeros_like(action)
    for index, critic in enumerate(critics):
        by_action += critic.backward(np.where(lowest == index, -1.0, 0.0))["action"]
        critic.zero_gradients()
    by_mean = by_action * (1 - action**2) + 2 * TEMPERATURE * action
    by_log_std = by_mean * np.exp(policy["log_std"]) * noise[1] - TEMPERATURE
    actor.backward(by_mean / rows, by_log_std / rows)
    actor.update()
    for target, critic in zip(targets, critics, strict=True):
        target.blend(critic, BLEND)
