"""Packed sequences and run-time loop bounds give the results of the padded program."""

import re

import numpy as np
import onnx
import pytest
from conftest import BUILD, EMULATOR_FLAGS, ONNXC, compile_source, run
from oracle import Oracle, assert_close

pytestmark = pytest.mark.one_target

LENGTH, WIDTH, VOCABULARY = 21, 16, 11
MASKS = {
    "additive": "m = Unsqueeze(valid, axis1) b = Where(m, zero, lowest)",
    "BERT's": "f = Cast<to=1>(valid) g = Sub(one, f) n = Mul(g, bert) b = Unsqueeze(n, axis1)",
    "causal": "m = Unsqueeze(valid, axis1) c = And(m, past) b = Where(c, zero, lowest)",
    "sliding": "m = Unsqueeze(valid, axis1) c = And(m, near) b = Where(c, zero, lowest)",
    "leaky": "m = Unsqueeze(valid, axis1) b = Where(m, zero, leak)",
}
HEADS = {
    "tokens": "y = MatMul(h2, head)",
    "first token": "p = Gather<axis=1>(h2, first) y = MatMul(p, head)",
    "masked mean": """u = Unsqueeze(valid, axis2) k = Cast<to=1>(u) s = Mul(h2, k)
        p = ReduceMean<keepdims=0>(s, axis1) y = MatMul(p, head)""",
    "mean with padding": "p = ReduceMean<keepdims=0>(h2, axis1) y = MatMul(p, head)",
}


def build_transformer(mask, head, class_count=3):
    random = np.random.default_rng(0)
    shapes = {
        "table": (VOCABULARY, WIDTH),
        "positions": (LENGTH, WIDTH),
        "head": (WIDTH, class_count),
    }
    layers = ""
    for i in (0, 1):
        shapes |= {f"w{name}{i}": (WIDTH, WIDTH) for name in "qkvf"} | {f"gain{i}": (WIDTH,)}
        layers += f"""
            q{i} = MatMul(h{i}, wq{i}) k{i} = MatMul(h{i}, wk{i}) v{i} = MatMul(h{i}, wv{i})
            t{i} = Transpose<perm=[0, 2, 1]>(k{i}) s{i} = MatMul(q{i}, t{i}) z{i} = Add(s{i}, b)
            p{i} = Softmax(z{i}) a{i} = MatMul(p{i}, v{i}) r{i} = Add(a{i}, h{i})
            n{i} = LayerNormalization(r{i}, gain{i}) f{i} = MatMul(n{i}, wf{i})
            g{i} = Gelu(f{i}) h{i + 1} = Add(g{i}, n{i})"""
    query, key = np.indices((LENGTH, LENGTH))
    constants = {"past": key <= query, "near": abs(key - query) < 3, "first": np.int64(0)}
    constants |= {"axis1": np.int64([1]), "axis2": np.int64([2])}
    # With −10,000 and small scores, a row of only padding stays within float32's precision.
    scalars = {"zero": 0, "one": 1, "leak": -2, "bert": -1e4, "lowest": -3e38}
    constants |= {name: np.float32(value) for name, value in scalars.items()}
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21]>
        transformer (int64[N, {LENGTH}] ids, int64[N, {LENGTH}] mask) => (float[] y) {{
            valid = Cast<to=9>(mask) e = Gather(table, ids) h0 = Add(e, positions)
            {MASKS[mask]} {layers} {HEADS[head]}
        }}""")
    for name, value in constants.items():
        tensor = onnx.numpy_helper.from_array(np.array(value))
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], [name], value=tensor))
    for name, shape in shapes.items():
        values = random.normal(size=shape).astype(np.float32) / 4
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


def make_batches(head, batch_size, allows_empty_rows=True):
    """Right padding, left padding, holes and empty rows, in full and short batches."""
    random = np.random.default_rng(1)
    for row_count in (batch_size, batch_size, max(1, batch_size // 2), 1):
        shape = (row_count, LENGTH)
        mask = np.arange(LENGTH) < random.integers(1, LENGTH + 1, (row_count, 1))
        mask[1::4] = mask[1::4, ::-1]
        mask[2::4] &= random.random(shape)[2::4] < 0.7
        mask[3::4] = not allows_empty_rows
        mask[2::4, 0] |= not allows_empty_rows
        labels = random.integers(3, size=shape)
        # Some padding has a label, and some valid tokens have none.
        is_counted = random.random(shape) < np.where(mask, 0.6, 0.05)
        is_counted[0, 0] = True
        yield {
            "ids": random.integers(VOCABULARY, size=shape),
            "mask": mask.astype(np.int64),
            "target": np.where(is_counted, labels, -100) if head == "tokens" else labels[:, 0],
        }


def get_flags(batch_size):
    return ("--loss", "cross-entropy", "--batch", batch_size)


def create_padded_oracle(model, batch_size):
    """A GPU's program is not packed."""
    return Oracle(model, *get_flags(batch_size), *EMULATOR_FLAGS)


def find_bounded_share(model, directory, batch_size):
    """The share of the step's multiplications that a token count bounds."""
    onnx.save(model, directory / "model.onnx")
    layer_ir = run(ONNXC, directory / "model.onnx", *get_flags(batch_size), "--emit", "mlir").stdout
    passes = ("--cpu-expand-contractions", "--layer-fuse", "--kernel-infer-bounds=min-points=0")
    kernel_ir = run(BUILD / "bin/onnxc-opt", *passes, input=layer_ir).stdout
    step = kernel_ir[kernel_ir.index('func.func @"step') :]
    rows = re.search(r"(%\d+) = kernel.buffer @rows", step)[1]
    work = {False: 0, True: 0}
    for nest in step.split("kernel.nest")[1:]:
        if re.search(r"(%\d+) = arith.mulf .*\n.*kernel.reduce add \1", nest):
            counts = re.findall(r"kernel.load (%\d+).*\n.*kernel.bound", nest)
            extents = re.findall(r"\d+", nest.split("{")[0])
            work[bool(set(counts) - {rows})] += np.prod([int(extent) for extent in extents])
    return work[True] / sum(work.values())


@pytest.mark.parametrize(
    ("mask", "head", "batch_size"),
    [
        *((mask, "tokens", 6) for mask in MASKS),
        *(("additive", head, 6) for head in HEADS if head != "tokens"),
        ("causal", "tokens", 1),
    ],
)
def test_packed_program_matches_padded(mask, head, batch_size, compile_model):
    model = build_transformer(mask, head)
    trainer = compile_model(model, *get_flags(batch_size))
    oracle = create_padded_oracle(model, batch_size)
    # Float32 cannot resolve scores near −10,000 as the float64 oracle does.
    for data in make_batches(head, batch_size, allows_empty_rows=mask != "BERT's"):
        assert_close(trainer.grad(data), oracle.load(data).grad("cross-entropy"), 1e-4)
        expected = oracle.predict()["y"][: len(data["ids"])]
        assert_close(trainer.predict(data), {"y": expected}, 1e-4)


@pytest.mark.parametrize("head", HEADS)
def test_padding_is_skipped_unless_it_is_read(head, tmp_path):
    share = find_bounded_share(build_transformer("additive", head), tmp_path, 6)
    assert (share > 0.9) == (head != "mean with padding")


def test_large_vocabulary_is_computed_only_for_labels(compile_model):
    model = build_transformer("causal", "tokens", class_count=1 << 17)
    data = next(make_batches("tokens", 4))
    trainer = compile_model(model, *get_flags(4))
    padded = compile_model(model, *get_flags(4), *EMULATOR_FLAGS)
    assert_close(trainer.grad(data), padded.grad(data), 1e-4)
    layer_ir = run(ONNXC, trainer.path.with_name("model.onnx"), *get_flags(4), "--emit", "mlir")
    step = layer_ir.stdout[layer_ir.stdout.index('func.func @"step') :]
    assert step.count("layer.scatter replace") == 2  # One packing for the layers, one for labels.


def test_packed_program_in_source(tmp_path):
    model = build_transformer("additive", "first token")
    trainer = compile_source(model, tmp_path, *get_flags(6))
    oracle = create_padded_oracle(model, 6)
    for data in make_batches("first token", 6):
        expected = oracle.load(data).grad("cross-entropy")
        assert_close(expected, trainer.gradients(*data.values()), 1e-4)


def test_sparse_embedding_gradient_sums_repeated_rows(compile_model):
    random = np.random.default_rng(0)
    table = random.normal(size=(1 << 17, 8)).astype(np.float32)
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        lookup (int64[N, 3] ids) => (float[N, 3, 8] y) { y = Gather(table, ids) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    ids = random.choice([0, 7, 7, 99_999, len(table) - 1], size=(5, 3))
    data = {"ids": ids, "target": np.zeros((5, 3, 8), np.float32)}
    expected = np.zeros_like(table)
    np.add.at(expected, ids, 2 * table[ids] / data["target"].size)
    gradients = compile_model(model, "--loss", "mse", "--batch", 8).grad(data)
    np.testing.assert_allclose(gradients["table"], expected, atol=1e-6)
