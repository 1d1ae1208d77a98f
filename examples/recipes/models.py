"""Exports a recipe's model, or turns text into distilgpt2's token ids."""

import argparse
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

WINDOW = 128
DISTILGPT2 = "distilbert/distilgpt2"

# No two frameworks sample the same dropout masks, and PyTorch's own GELU is the fastest that it has.
GPT_SETTINGS = {
    "attn_pdrop": 0,
    "embd_pdrop": 0,
    "resid_pdrop": 0,
    "activation_function": "gelu_pytorch_tanh",
}


class Logits(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Any, attention_mask: Any = None) -> Any:
        return self.model(input_ids, attention_mask=attention_mask, use_cache=False).logits


def load_model(name: str) -> Any:
    torch.manual_seed(0)
    if name == "resnet18":
        import timm

        return timm.create_model("resnet18.a1_in1k", pretrained=True).train()
    from transformers import GPT2Config, GPT2LMHeadModel

    if name == "distilgpt2":
        return Logits(GPT2LMHeadModel.from_pretrained(DISTILGPT2, **GPT_SETTINGS)).train()
    sizes = {"vocab_size": 256, "n_positions": WINDOW, "n_embd": 128, "n_layer": 4, "n_head": 4}
    config = GPT2Config(bos_token_id=0, eos_token_id=0, **sizes, **GPT_SETTINGS)
    return Logits(GPT2LMHeadModel(config)).train()


def export_model(name: str, path: Path) -> None:
    ids = torch.zeros(2, WINDOW, dtype=torch.long)
    inputs = {"input_ids": ids, "attention_mask": ids + 1}
    if name == "resnet18":
        inputs = {"image": torch.zeros(2, 3, 224, 224)}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            load_model(name),
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=["logits"],
            dynamic_axes={key: {0: "batch"} for key in [*inputs, "logits"]},
            dynamo=False,
            do_constant_folding=False,
        )


def tokenize_file(text: Path, path: Path) -> None:
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(DISTILGPT2).encode(text.read_text(), verbose=False)
    np.save(path, np.array(ids, np.uint16))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="gpt, distilgpt2, resnet18, or a text file")
    parser.add_argument("output", type=Path, help="an .onnx file, or a .npy file for the ids")
    options = parser.parse_args()
    if options.output.suffix == ".npy":
        tokenize_file(Path(options.source), options.output)
    else:
        export_model(options.source, options.output)
