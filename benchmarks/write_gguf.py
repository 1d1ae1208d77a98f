"""Writes the `chat` job's Llama for llama.cpp, with random fp32 weights and no tokenizer."""

import sys

import gguf
import numpy as np
from jobs import LLAMA_CONFIG


def write_model(path: str) -> None:
    width, hidden_width = LLAMA_CONFIG["hidden_size"], LLAMA_CONFIG["intermediate_size"]
    head_count = LLAMA_CONFIG["num_attention_heads"]
    kv_head_count = LLAMA_CONFIG["num_key_value_heads"]
    layer_count, vocabulary_size = LLAMA_CONFIG["num_hidden_layers"], LLAMA_CONFIG["vocab_size"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(vocabulary_size)
    writer.add_context_length(2048)
    writer.add_block_count(layer_count)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(hidden_width)
    writer.add_head_count(head_count)
    writer.add_head_count_kv(kv_head_count)
    writer.add_layer_norm_rms_eps(1e-6)

    kv_width = width // head_count * kv_head_count
    layer_shapes = {
        "attn_norm": [width],
        "attn_q": [width, width],
        "attn_k": [kv_width, width],
        "attn_v": [kv_width, width],
        "attn_output": [width, width],
        "ffn_norm": [width],
        "ffn_gate": [hidden_width, width],
        "ffn_up": [hidden_width, width],
        "ffn_down": [width, hidden_width],
    }
    # With no `output` tensor, llama.cpp ties the head to the embedding.
    shapes = {"token_embd": [vocabulary_size, width], "output_norm": [width]}
    for layer in range(layer_count):
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in layer_shapes.items()}
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        mean = 1 if name.endswith("norm") else 0
        writer.add_tensor(f"{name}.weight", mean + 0.02 * random.standard_normal(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    write_model(sys.argv[1])
