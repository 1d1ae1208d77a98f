"""The full-size jobs: their data, and the flags that onnxc compiles them with."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray

EPOCH_STEP_COUNT = 8
IGNORED_LABEL = -100
IMAGE_CLASS_COUNT = 37
USER_COUNT, ITEM_COUNT, RATING_COUNT = 1_000_000, 200_000, 5
BERT_VOCABULARY_SIZE = 30522
LORA_RANK, LORA_MODULES = 8, ["q_proj", "v_proj"]
# The sizes of SmolLM2-135M.
LLAMA_CONFIG = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}

Arrays = dict[str, NDArray[Any]]  # The model's inputs in order, and then `target`.


def sample_tokens(
    random: RandomState, row_count: int, median_length: int, max_length: int, vocabulary_size: int
) -> Arrays:
    """Log-normal lengths, padded to the first row's, which is `max_length`."""
    lengths = random.lognormal(np.log(median_length), 0.5, row_count).astype(int)
    lengths[0] = max_length
    mask = (np.arange(max_length) < lengths.clip(4)[:, None]).astype(np.int64)
    ids = random.randint(1, vocabulary_size, mask.shape)
    return {"input_ids": ids * mask, "attention_mask": mask}


def sample_sentences(random: RandomState, row_count: int) -> Arrays:
    tokens = sample_tokens(random, row_count, 24, 128, BERT_VOCABULARY_SIZE)
    return tokens | {"target": random.randint(2, size=row_count)}


def sample_dialogues(random: RandomState, row_count: int) -> Arrays:
    """The first half of each row is the prompt, which has no labels."""
    tokens = sample_tokens(random, row_count, 72, 256, LLAMA_CONFIG["vocab_size"])
    lengths, positions = tokens["attention_mask"].sum(1, keepdims=True), np.arange(256)
    has_label = (lengths // 2 <= positions) & (positions + 1 < lengths)
    next_ids = np.roll(tokens["input_ids"], -1, axis=1)
    return tokens | {"target": np.where(has_label, next_ids, IGNORED_LABEL)}


def sample_images(random: RandomState, row_count: int) -> Arrays:
    return {
        "image": random.standard_normal((row_count, 3, 224, 224)).astype(np.float32),
        "target": random.randint(IMAGE_CLASS_COUNT, size=row_count),
    }


def sample_ratings(random: RandomState, row_count: int) -> Arrays:
    limits = {"user": USER_COUNT, "item": ITEM_COUNT, "target": RATING_COUNT}
    return {name: random.randint(limit, size=row_count) for name, limit in limits.items()}


@dataclass(frozen=True)
class Job:
    sample_rows: Callable[[RandomState, int], Arrays]
    batch_size: int
    model_flags: tuple[str, ...] = ()

    @property
    def flags(self) -> list[str]:
        return ["--loss", "cross-entropy", "--batch", str(self.batch_size), *self.model_flags]

    def generate_data(self) -> Arrays:
        return self.sample_rows(RandomState(0), EPOCH_STEP_COUNT * self.batch_size)

    def save_data(self, path: Path) -> None:
        np.savez(path, allow_pickle=False, **self.generate_data())


LORA_FLAGS = (f"--lora={LORA_RANK}", *(f"--lora-on=*{name}*" for name in LORA_MODULES))
JOBS = {
    "sentences": Job(sample_sentences, 16, ("--dim=length=128",)),
    "chat": Job(sample_dialogues, 4, ("--dim=length=256", *LORA_FLAGS)),
    "resnet50": Job(sample_images, 16),
    "vit": Job(sample_images, 8),
    "mobilenet3": Job(sample_images, 32),
    "catalogue": Job(sample_ratings, 1024),
}
