"""Checks distilgpt2's trainer against transformers, and its trained model in ONNX Runtime."""

import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from harness import run_command
from models import DISTILGPT2, WINDOW, load_model
from transformers import AutoTokenizer

NEW_TOKENS = 100


def check_generation(trainer: Path, prompt: str) -> None:
    ids = AutoTokenizer.from_pretrained(DISTILGPT2).encode(prompt)
    model = load_model("distilgpt2").model.eval()
    start = time.perf_counter()
    expected = model.generate(torch.tensor([ids]), max_new_tokens=NEW_TOKENS, eos_token_id=None)
    baseline_seconds = time.perf_counter() - start

    def generate_tokens(count: int) -> tuple[str, float]:
        start = time.perf_counter()
        flags = ["--prompt-ids", ",".join(map(str, ids)), "--tokens", count, "--temperature", 0]
        return run_command(trainer, "generate", *flags).stdout, time.perf_counter() - start

    startup_seconds = min(
        generate_tokens(0)[1] for _ in range(2)
    )  # The first start may read the disk.
    actual, seconds = generate_tokens(NEW_TOKENS)
    assert actual.strip() == ",".join(map(str, expected[0].tolist())), actual
    print(
        f"{NEW_TOKENS} greedy tokens match transformers', in {seconds - startup_seconds:.1f} s "
        f"against {baseline_seconds:.1f} s."
    )


def check_onnx_runtime(trainer: Path, directory: Path) -> None:
    ids = np.load(directory / "ids.npy")[None, :WINDOW].astype(np.int64)
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    data, output, trained = (
        directory / "window.npz",
        directory / "logits.npy",
        f"{trainer}-trained.onnx",
    )
    np.savez(data, allow_pickle=False, **inputs)
    run_command(trainer, "predict", "--weights", trained, "--data", data, "-o", output)
    error = np.abs(
        onnxruntime.InferenceSession(trained).run(None, inputs)[0] - np.load(output)
    ).max()
    assert error < 1e-2, error
    print(
        f"ONNX Runtime runs {Path(trained).name}, with logits within {error:.1e} of the trainer's."
    )


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    check_generation(directory / "distilgpt2", sys.argv[2])
    for trained in sorted(directory.glob("distilgpt2*-trained.onnx")):
        check_onnx_runtime(Path(str(trained).removesuffix("-trained.onnx")), directory)
