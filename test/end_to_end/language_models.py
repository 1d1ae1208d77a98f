"""Tiny causal language models, with the inputs that exporters give them."""

import numpy as np
from small_models import build

WINDOW, WIDTH = 12, 8


def make_integers(**lists):
    return "\n".join(
        f"{name} = Constant <value_ints = {values}> ()" for name, values in lists.items()
    )


def build_attention(layer, past):
    """Two heads, between the values h<layer> and h<layer + 1>."""
    joined = """k@ = Concat <axis = 2> (past_@_key, new_k@)
                v@ = Concat <axis = 2> (past_@_value, new_v@)"""
    return f"""
        n@ = LayerNormalization (h@, scale@)
        qkv@ = MatMul (n@, w@)
        heads@ = Reshape (qkv@, split_heads)
        first@ = Transpose <perm = [0, 2, 1, 3]> (heads@)
        q@, new_k@, new_v@ = Split <axis = 1, num_outputs = 3> (first@)
        {joined if past else "k@ = Identity (new_k@) v@ = Identity (new_v@)"}
        keys@ = Transpose <perm = [0, 1, 3, 2]> (k@)
        scores@ = MatMul (q@, keys@)
        masked@ = Where (allowed, scores@, never)
        p@ = Softmax (masked@)
        mixed@ = MatMul (p@, v@)
        last@ = Transpose <perm = [0, 2, 1, 3]> (mixed@)
        joined@ = Reshape (last@, join_heads)
        h{layer + 1} = Add (h@, joined@)
    """.replace("@", str(layer))


def build_transformer(vocabulary=256, past=False, batch="batch", ending="Identity"):
    """Two layers and a tied head, with an attention mask and position ids."""
    pasts = [f"past_{layer}_{kind}" for layer in range(2) for kind in ("key", "value")]
    inputs = f"""int64[{batch}, length] input_ids, int64[{batch}, length] position_ids,
                 int64[{batch}, {"total" if past else "length"}] attention_mask"""
    inputs += "".join(f", float[{batch}, 2, before, 4] {name}" for name in pasts if past)
    graph = f"""m ({inputs}) => (float[{batch}, length, {vocabulary}] logits) {{
        {make_integers(split_heads=[0, 0, 6, 4], join_heads=[0, 0, WIDTH], down=[1, 3], along=[1, 2])}
        never = Constant <value_float = -1e9> ()
        queries = Unsqueeze (position_ids, down)
        keys = Unsqueeze (position_ids, along)
        earlier = LessOrEqual (keys, queries)
        mask = Unsqueeze (attention_mask, along)
        present = Cast <to = 9> (mask)
        allowed = And (earlier, present)
        words = Gather (embedding, input_ids)
        places = Gather (positions, position_ids)
        h0 = Add (words, places)
        {build_attention(0, past)}
        {build_attention(1, past)}
        head = Transpose (embedding)
        untied = MatMul (h2, turn)
        scores = MatMul (untied, head)
        logits = {ending} (scores)
    }}"""
    shapes = {"embedding": (vocabulary, WIDTH), "positions": (1024, WIDTH), "turn": (WIDTH, WIDTH)}
    for layer in range(2):
        shapes |= {f"scale{layer}": (WIDTH,), f"w{layer}": (WIDTH, 3 * WIDTH)}
    return build(graph, **shapes)


def build_recurrent(vocabulary=256):
    """A causal convolution and an LSTM: nothing that looks like attention."""
    graph = f"""m (int64[batch, length] input_ids) => (float[batch, length, {vocabulary}] logits) {{
        {make_integers(one=[1])}
        words = Gather (embedding, input_ids)
        channels = Transpose <perm = [0, 2, 1]> (words)
        mixed = Conv <pads = [2, 0]> (channels, taps)
        steps = Transpose <perm = [2, 0, 1]> (mixed)
        states = LSTM <hidden_size = 5> (steps, w, r)
        squeezed = Squeeze (states, one)
        rows = Transpose <perm = [1, 0, 2]> (squeezed)
        logits = MatMul (rows, head)
    }}"""
    shapes = {"w": (1, 20, WIDTH), "r": (1, 20, 5), "head": (5, vocabulary)}
    return build(graph, embedding=(vocabulary, WIDTH), taps=(WIDTH, WIDTH, 3), **shapes)


def make_inputs(ids):
    ids = np.array(ids, np.int64)
    positions = np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": positions}


def split_windows(tokens, window=WINDOW):
    """The arrays that `--text` stands for."""
    size = (len(tokens) - 1) // window * window
    target = np.reshape(tokens[1 : size + 1], (-1, window))
    return make_inputs(np.reshape(tokens[:size], (-1, window))) | {"target": target}
