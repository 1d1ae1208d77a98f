"""Small models with fixed random weights, and data for them, shared by the trainer's tests."""

from pathlib import Path

import numpy as np
import onnx


def build(graph, **shapes):
    """A model in ONNX's text syntax, with a random initializer of each shape."""
    model = onnx.parser.parse_model('<ir_version: 9, opset_import: ["" : 18]>' + graph)
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = random.uniform(-0.5, 0.5, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


def linear(inputs=4, outputs=3):
    graph = f"linear (float[N, {inputs}] x) => (float[N, {outputs}] y) {{ y = Gemm (x, w, b) }}"
    return build(graph, w=(inputs, outputs), b=(outputs,))


def mlp(inputs=4, hidden=16, outputs=3):
    graph = f"""mlp (float[N, {inputs}] x) => (float[N, {outputs}] y) {{
        [first] h = Gemm (x, w, b)
        [squash] a = Tanh (h)
        [second] y = Gemm (a, v, c)
    }}"""
    return build(graph, w=(inputs, hidden), b=(hidden,), v=(hidden, outputs), c=(outputs,))


def two_heads(first=3, second=1, names=("y", "z"), extra=0):
    """One hidden layer and two outputs, or one if the second has no name. `extra` adds an input."""
    y, z = names
    action, joined = (
        (f", float[N, {extra}] action", "Concat <axis = 1> (x, action)")
        if extra
        else ("", "Identity (x)")
    )
    graph = f"""heads (float[N, 4] x{action}) => (float[N, {first}] {y}, float[N, {second}] {z}) {{
        all = {joined}
        h = Gemm (all, w, b)
        a = Tanh (h)
        {y} = MatMul (a, u)
        {z} = MatMul (a, v)
    }}"""
    model = build(graph, w=(4 + extra, 5), b=(5,), u=(5, first), v=(5, second))
    if not z:
        del model.graph.output[1], model.graph.node[-1]
    return model


def recipe(name):
    """The arrays that recorded/record_recipes.py kept under this name."""
    with np.load(Path(__file__).with_name("recorded") / "recipes.npz") as file:
        return {key.split("/")[1]: file[key] for key in file if key.startswith(f"{name}/")}


def get_weights(model):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def make_labelled_data(rows=21, seed=0):
    """Four small integers in each row, which every type holds exactly, and one of 3 labels."""
    x = np.random.default_rng(seed).integers(0, 6, (rows, 4))
    return {"x": x.astype(np.float32), "target": x[:, :3].argmax(axis=1)}


def cross_entropy(logits, labels):
    logits = logits.astype(np.float64)
    return np.mean(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(labels)), labels])
