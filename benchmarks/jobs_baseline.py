"""The full-size jobs in PyTorch, with random weights: timed, or exported to ONNX."""

import argparse
import warnings
from pathlib import Path
from typing import Any

import jobs
import torch
from harness import LEARNING_RATE, measure_ms, print_measurement
from torch import nn
from torch.nn import functional
from workloads import Tensor

TIMM_MODELS = {
    "resnet50": "resnet50",
    "vit": "vit_small_patch16_224",
    "mobilenet3": "mobilenetv3_large_100",
}
MIN_TIMED_MS = 4000


class TextModel(nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).logits


class RatingModel(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.users = nn.Embedding(jobs.USER_COUNT, 32)
        self.items = nn.Embedding(jobs.ITEM_COUNT, 32)
        self.hidden, self.output = nn.Linear(64, 128), nn.Linear(128, jobs.RATING_COUNT)

    def forward(self, user: Tensor, item: Tensor) -> Tensor:
        features = torch.cat([self.users(user), self.items(item)], dim=1)
        return self.output(self.hidden(features).relu())


def create_model(name: str) -> Any:
    """Imports only the job's own libraries, since they count towards its peak memory."""
    torch.manual_seed(0)
    if name == "catalogue":
        return RatingModel()
    if name in TIMM_MODELS:
        import timm

        return timm.create_model(TIMM_MODELS[name], num_classes=jobs.IMAGE_CLASS_COUNT)
    import transformers

    if name == "sentences":
        config = transformers.DistilBertConfig(vocab_size=jobs.BERT_VOCABULARY_SIZE)
        return TextModel(transformers.DistilBertForSequenceClassification(config))
    config = transformers.LlamaConfig(
        **jobs.LLAMA_CONFIG, tie_word_embeddings=True, use_cache=False
    )
    return TextModel(transformers.LlamaForCausalLM(config))


def add_adapters(model: Any) -> Any:
    import peft

    rank = jobs.LORA_RANK
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=jobs.LORA_MODULES)
    return peft.inject_adapter_in_model(config, model)


def export_model(name: str, path: Path) -> None:
    data = jobs.JOBS[name].generate_data()
    inputs = {key: torch.from_numpy(array[:2]) for key, array in data.items() if key != "target"}
    axes = {0: "batch", 1: "length"} if "attention_mask" in inputs else {0: "batch"}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            create_model(name).train(),
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            dynamic_shapes=[axes] * len(inputs),
            optimize=False,
        )


def collate_batches(job: jobs.Job) -> list[list[Tensor]]:
    """Text is cropped to each batch's longest row, as collators do; images are channels last."""
    data, batches = job.generate_data(), []
    for start in range(0, len(data["target"]), job.batch_size):
        batch = {key: torch.tensor(x[start : start + job.batch_size]) for key, x in data.items()}
        if "attention_mask" in batch:
            length = int(batch["attention_mask"].sum(dim=1).max())
            batch = {key: x[:, :length] if x.ndim == 2 else x for key, x in batch.items()}
        if "image" in batch:
            batch["image"] = batch["image"].to(memory_format=torch.channels_last)
        batches.append(list(batch.values()))
    return batches


def benchmark_job(name: str, precision: str, compiled: bool) -> None:
    torch.set_flush_denormal(True)
    batches = collate_batches(jobs.JOBS[name])
    model = create_model(name).to(memory_format=torch.channels_last).train()
    if name == "chat":
        model = add_adapters(model)
    parameters = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=LEARNING_RATE, fused=True)
    if compiled:
        model = torch.compile(model)

    def run_epoch() -> None:
        for *inputs, target in batches:
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
                logits = model(*inputs)
            functional.cross_entropy(logits.float().flatten(0, -2), target.flatten()).backward()
            optimizer.step()

    run_epoch()  # Batches differ in shape, and PyTorch caches its kernels for each.
    elapsed_ms, step_count = 0.0, 0
    while elapsed_ms < MIN_TIMED_MS:
        elapsed_ms += measure_ms(run_epoch)
        step_count += len(batches)
    print_measurement(elapsed_ms / step_count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("job", choices=jobs.JOBS)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--export", type=Path)
    options = parser.parse_args()
    if options.export:
        export_model(options.job, options.export)
    else:
        benchmark_job(options.job, options.precision, options.compile)
