"""Which tensors train, which exports are refused, and the names that weights go by."""

import json

import numpy as np
import onnx
import pytest
from conftest import ONNXC, run
from onnx import numpy_helper
from small_models import build
from torch_metadata import add_calls, add_folding, add_signature

SIGNATURE = "g (float[N, 4] x) => (float[N, 4] y)"


def inspect_roles(model, directory, *flags):
    onnx.save(model, directory / "model.onnx")
    result = run(ONNXC, "inspect", directory / "model.onnx", "--loss", "mse", "--json", *flags)
    return {entry["name"]: entry["role"] for entry in json.loads(result.stdout)["initializers"]}


def list_parameters(model, directory, *flags):
    roles = inspect_roles(model, directory, *flags)
    return {name for name, role in roles.items() if role == "parameter"}


def compile_to_ir(model, directory, *flags, status=0):
    onnx.save(model, directory / "model.onnx")
    command = (ONNXC, directory / "model.onnx", "--loss", "mse", "--emit", "mlir", *flags)
    return run(*command, status=status).stderr


def read_safetensors(path):
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    return {
        name: np.frombuffer(content[start:][slice(*entry["data_offsets"])], np.float32).reshape(
            entry["shape"]
        )
        for name, entry in json.loads(content[8:start]).items()
        if name != "__metadata__"
    }


def write_safetensors(path, arrays):
    header, data = {}, b""
    for name, array in arrays.items():
        offsets = [len(data), len(data) + array.nbytes]
        header[name] = {"dtype": "F32", "shape": array.shape, "data_offsets": offsets}
        data += array.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def read_initializers(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def test_literals_stored_as_initializers_are_constants(tmp_path):
    graph = f"""{SIGNATURE} {{
        h = MatMul (x, const_1)
        biased = Add (h, const_2)
        halved = Mul (biased, half)
        squares = Mul (halved, halved)
        shifted = Add (squares, epsilon)
        root = Sqrt (shifted)
        y = Mul (root, const_3)
    }}"""
    model = build(graph, const_1=(4, 4), const_2=(4,), half=(), const_3=(1, 1))
    model.graph.initializer.append(numpy_helper.from_array(np.float32([1e-5]), "epsilon"))
    assert list_parameters(model, tmp_path) == {"const_1", "const_2"}
    assert "2 trainable, 0 frozen, 3 constant" in compile_to_ir(model, tmp_path)


def test_named_scalar_of_torchscript_trains(tmp_path):
    model = build(f"{SIGNATURE} {{ h = Tanh (x) y = Div (h, temperature) }}", temperature=())
    model.producer_name = "pytorch"
    assert list_parameters(model, tmp_path) == {"temperature"}


def test_input_statistics_are_constants(tmp_path):
    graph = f"""{SIGNATURE} {{
        centred = Sub (x, centre)
        deviation = Sqrt (variance)
        scaled = Div (centred, deviation)
        y = MatMul (scaled, w)
    }}"""
    assert list_parameters(build(graph, centre=(4,), variance=(4,), w=(4, 4)), tmp_path) == {"w"}


def test_weights_in_constant_nodes_and_subgraphs_train(tmp_path):
    model = build("""g (int64[N] x) => (float[N, 2] y) {
        table = Constant <value = float[2, 2] {1, 2, 3, 4}> ()
        y = Gather (table, x)
    }""")
    assert list_parameters(model, tmp_path) == {"table"}
    model = build("""g (float[N, 2] x) => (float[N, 2] y) <bool flag = {1}> {
        y = If (flag) <
            then_branch = a () => (float[N, 2] u) <float[2, 2] w = {1, 2, 3, 4}> { u = MatMul (x, w) },
            else_branch = b () => (float[N, 2] v) { v = Identity (x) }>
    }""")
    assert list_parameters(model, tmp_path) == {"w"}


def test_equal_values_alone_do_not_tie_parameters(tmp_path):
    model = build(f"{SIGNATURE} {{ h = MatMul (x, first) y = MatMul (h, second) }}", first=(4, 4))
    second = numpy_helper.from_array(read_initializers(model)["first"].T, "second")
    model.graph.initializer.append(second)
    assert list_parameters(model, tmp_path) == {"first", "second"}


def test_merged_scales_of_different_modules_are_untied(tmp_path):
    model = build(f"""{SIGNATURE} <float[4] "a.weight" = {{1, 1, 1, 1}}> {{
        ["/a/LayerNormalization"] h = LayerNormalization (x, "a.weight")
        ["/b/LayerNormalization"] k = LayerNormalization (h, "a.weight")
        ["/a_1/LayerNormalization"] y = LayerNormalization (k, "a.weight")
    }}""")
    assert list_parameters(model, tmp_path) == {"a.weight", "b.weight"}


def build_folded_exponential():
    model = build(f"{SIGNATURE} {{ h = Mul (x, exp) y = MatMul (h, w) }}", exp=(4,), w=(4, 4))
    return add_folding(add_signature(model, ["log_std", "w"]), exp=["log_std"])


def build_expanded_table():
    model = build(f"{SIGNATURE} {{ h = MatMul (x, embedding) y = MatMul (h, w) }}", w=(4, 4))
    table = np.float32([[1, 2, 3, 4], [5, 6, 7, 8]])[[0, 1, 1, 0]]
    model.graph.initializer.append(numpy_helper.from_array(table, "embedding"))
    return add_folding(add_signature(model, ["table", "w"]), embedding=["table", "arange"])


def build_mutated_buffer():
    model = build(f"{SIGNATURE} {{ h = Sub (x, ema) y = MatMul (h, w) }}", ema=(4,), w=(4, 4))
    return add_signature(model, ["w"], ["ema"], mutated=["ema"])


def build_deleted_scalar():
    model = add_signature(build(f"{SIGNATURE} {{ y = MatMul (x, w) }}", w=(4, 4)), ["gain", "w"])
    return add_calls(model, y="matmul(%mul, %p_w)")


def build_folded_batch_norm():
    graph = """g (float[N, 2, 3] x) => (float[N, 2, 3] y) {
        h = Conv (x, "onnx::Conv_7", "onnx::Conv_8")
        y = MatMul (h, w)
    }"""
    return build(graph, **{"onnx::Conv_7": (2, 2, 1), "onnx::Conv_8": (2,), "w": (3, 3)})


@pytest.mark.parametrize(
    ("build_model", "name", "suggestion"),
    [
        (build_folded_exponential, "log_std", "optimize=False"),
        (build_expanded_table, "table", "optimize=False"),
        (build_mutated_buffer, "ema", "export_torch"),
        (build_deleted_scalar, "gain", "optimize=False"),
        (build_folded_batch_norm, "onnx::Conv_7", "do_constant_folding=False"),
    ],
)
def test_lossy_export_is_refused_only_if_tensor_would_train(
    build_model, name, suggestion, tmp_path
):
    message = compile_to_ir(build_model(), tmp_path, status=1)
    assert f'error: "{name}" cannot train' in message and suggestion in message
    assert "warning" in compile_to_ir(build_model(), tmp_path, "--train-as-exported")
    assert name not in compile_to_ir(build_model(), tmp_path, "--freeze", name)


def test_dropout_that_is_not_mask_is_refused(tmp_path):
    graph = f"""{SIGNATURE} {{
        ["/dropout/RandomNormalLike"] noise = RandomNormalLike <mean = 1.0> (x)
        h = Mul (x, noise)
        y = MatMul (h, w)
    }}"""
    assert "export_torch" in compile_to_ir(build(graph, w=(4, 4)), tmp_path, status=1)


def test_patterns_match_scope_of_unnamed_matrix(tmp_path):
    graph = f"""{SIGNATURE} {{
        ["/encoder/layer/layer.0/query/MatMul"] h = MatMul (x, "onnx::MatMul_1")
        ["/head/MatMul"] y = MatMul (h, "onnx::MatMul_2")
    }}"""
    model = build(graph, **{"onnx::MatMul_1": (4, 4), "onnx::MatMul_2": (4, 4)})
    assert list_parameters(model, tmp_path, "--freeze", "encoder.layer.0.*") == {"onnx::MatMul_2"}
    compile_to_ir(model, tmp_path, "--lr-scale", "head.weight=0.5")


def test_safetensors_use_names_and_layouts_of_pytorch(compile_model, tmp_path):
    graph = """g (float[N, 5, 4] x) => (float[N, 2] y) <int64[1] axis = {0}> {
        steps = Transpose <perm = [1, 0, 2]> (x)
        all, last = LSTM <hidden_size = 3> (steps, val_1, val_2, val_3)
        state = Squeeze (last, axis)
        y = MatMul (state, val_4)
    }"""
    model = build(graph, val_1=(1, 12, 4), val_2=(1, 12, 3), val_3=(1, 24), val_4=(3, 2))
    sources = {
        "val_1": ["rnn.weight_ih_l0"],
        "val_2": ["rnn.weight_hh_l0"],
        "val_3": ["rnn.bias_hh_l0", "rnn.bias_ih_l0"],
        "val_4": ["head.weight"],
    }
    add_folding(add_signature(model, sum(sources.values(), [])), **sources)
    trainer = compile_model(model, "--loss", "mse", "--batch", 2)
    data = {"x": np.ones((2, 5, 4), np.float32), "target": np.ones((2, 2), np.float32)}
    path = tmp_path / "state.safetensors"
    trainer.on("train", data, "--steps", 0, "-o", path)

    def reorder_gates(stacked):  # From input, output, forget, cell to input, forget, cell, output.
        return np.concatenate([np.split(stacked, 4)[gate] for gate in (0, 2, 3, 1)])

    weights, state = read_initializers(model), read_safetensors(path)
    expected = {
        "rnn.weight_ih_l0": reorder_gates(weights["val_1"][0]),
        "rnn.weight_hh_l0": reorder_gates(weights["val_2"][0]),
        "rnn.bias_ih_l0": reorder_gates(weights["val_3"][0, :12]),
        "rnn.bias_hh_l0": reorder_gates(weights["val_3"][0, 12:]),
        "head.weight": weights["val_4"].T,
    }
    np.testing.assert_equal(state, expected)

    write_safetensors(path, {name: 2 * array for name, array in expected.items()})
    loaded = read_initializers(trainer.train(data, "--weights", path, "--steps", 0))
    for name in sources:
        np.testing.assert_equal(loaded[name], 2 * weights[name])
    del expected["rnn.bias_hh_l0"]
    write_safetensors(path, expected)
    assert "rnn.bias_hh_l0" in trainer.on("eval", data, "--weights", path, status=1).stderr


def test_default_loss_skips_constant_output(compile_model):
    graph = """g (float[N, 4] x) => (float[1] version, float[N, 4] y) {
        version = Constant <value = float[1] {3}> ()
        y = MatMul (x, w)
    }"""
    model = build(graph, w=(4, 4))
    data = {"x": np.eye(4, dtype=np.float32), "target": np.zeros((4, 4), np.float32)}
    loss = compile_model(model, "--loss", "mse").eval(data)["loss"]
    assert loss == pytest.approx(np.mean(read_initializers(model)["w"] ** 2))
