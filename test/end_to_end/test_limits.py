"""Small files that ask for too much are refused at once, in little memory."""

import gzip
import io
import resource
import zipfile

import numpy as np
import onnx
import pytest
from conftest import ONNXC, run
from small_models import build, linear

pytestmark = pytest.mark.one_target


def get_error_message(*command):
    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    return run(*command, status=1, preexec_fn=limit).stderr


def build_nested_loops(depth):
    """Each makes 9,999 iterations of the next."""
    if depth == 0:
        return "out0 = Sin (in0)"
    inner = depth - 1
    return f"""out{depth} = Loop (turns, , in{depth}) <body = b (int64 i{inner}, bool c{inner}, in{inner})
        => (bool go{inner}, out{inner}) {{ go{inner} = Identity (c{inner}) {build_nested_loops(inner)} }}>"""


def build_doubling_functions(levels):
    """Each function calls the next one twice."""
    header = '<domain: "own", opset_import: ["own": 1, "": 18]>'
    bodies = [f"t = own.f{at + 1} (a) b = own.f{at + 1} (t)" for at in range(levels)]
    return "".join(
        f"{header} f{at} (a) => (b) {{ {body} }}"
        for at, body in enumerate([*bodies, "b = Sin (a)"])
    )


HEADER = '<ir_version: 9, opset_import: ["": 18, "own": 1]> m (float[N, 2] x) => (float[] y)'
MODELS = {
    "rank": (
        f"{{ s = Constant <value_ints = {[0, 2] + [1] * 70}> () y = Reshape (x, s) }}",
        "axes",
    ),
    "size": (
        f"{{ s = Constant <value_ints = {[10**7, 10**7]}> () y = Tile (x, s) }}",
        "too many elements",
    ),
    "padding": (
        '{ p = Constant <value_ints = [0, 0, 0, 4000000000]> () y = Pad <mode = "edge"> (x, p) }',
        "table of",
    ),
    "resizing": (
        '{ s = Constant <value_floats = [1.0, 1e9]> () y = Resize <mode = "linear"> (x, , s) }',
        "table of",
    ),
    "nesting": ("{ y = If (x) <then_branch = g () => () " * 10**5, "nested"),
    "functions": ("{ y = own.f0 (x) }" + build_doubling_functions(40), "expand to more than"),
    "loops": (
        f"{{ turns = Constant <value_int = 9999> () in3 = Sin (x) {build_nested_loops(3)} y = Sin (out3) }}",
        "more than 1000000",
    ),
    "steps": (
        """{ s = Constant <value_ints = [10000000, 1, 1]> () long = Expand (x, s)
             t = Constant <value_ints = [1, 2, 2]> () w = ConstantOfShape (t) y = RNN (long, w, w) }""",
        "more than 1000000",
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_model_over_limit_is_refused(name, tmp_path):
    body, message = MODELS[name]
    (tmp_path / "model.onnxtxt").write_text(HEADER + body)
    assert message in get_error_message(
        ONNXC, tmp_path / "model.onnxtxt", "-o", tmp_path / "trainer"
    )


def test_tensors_that_all_read_one_data_file(tmp_path):
    (tmp_path / "data").write_bytes(bytes(1 << 22))
    model = build("m (float[N, 2] x) => (float[N, 2] y) { y = Sin (x) }")
    for number in range(1000):
        tensor = model.graph.initializer.add(name=str(number), data_type=1, dims=[1 << 20])
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="data")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    assert "times its size" in get_error_message(
        ONNXC, tmp_path / "model.onnx", "-o", tmp_path / "trainer"
    )


def test_compressed_bombs(compile_model, tmp_path):
    trainer = compile_model(linear(), "--loss", "mse")
    zeros = bytes(1 << 24)
    (tmp_path / "members.gz").write_bytes(gzip.compress(zeros) * 200)

    # Every entry of this archive's directory names the same member.
    with zipfile.ZipFile(tmp_path / "overlapping.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        np.save(member := io.BytesIO(), np.frombuffer(zeros, np.uint8))
        archive.writestr("x.npy", member.getvalue())
        archive.filelist *= 200
    for name in ("members.gz", "overlapping.npz"):
        assert "uncompress it" in get_error_message(trainer.path, "eval", "--data", tmp_path / name)
