"""Models as files: what is wrong with them, and what is written back."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from conftest import EMULATOR_FLAGS, ONNXC, run
from graphs import Graph, build
from onnx import TensorProto, numpy_helper
from oracle import Oracle, assert_close

MODEL = Graph((3,), "a = Gemm(h, w(3, 7), w(7)) t = Tanh(a) y = Gemm<transB=1>(t, w(2, 7), w(2))")
DATA = {"x": np.arange(12, dtype=np.float32).reshape(4, 3) / 9, "target": np.full((4, 2), 0.5)}


def get_error_message(path):
    done = run(ONNXC, path, "-o", path.with_name("trainer"), status=1)
    assert not path.with_name("trainer").exists()
    return done.stderr


def weights(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an ONNX model"),
        (build(MODEL).SerializeToString()[:-40], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=["empty", "truncated", "pointer"],
)
def test_non_onnx_file_is_refused(content, message, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    assert message in get_error_message(tmp_path / "model.onnx")


def test_corrupt_file_never_crashes_compiler(tmp_path):
    content = build(MODEL).SerializeToString()
    for at in range(0, len(content), 7):
        (tmp_path / "model.onnx").write_bytes(content[:at] + b"\x7f" + content[at + 1 :])
        run(ONNXC, tmp_path / "model.onnx", "--emit", "mlir", status=(0, 1))


@pytest.mark.parametrize("kind", [TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE])
def test_weights_are_written_back_in_their_own_type(kind, compile_model):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind)
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        graph (float[N, 3] x) => (float[N, 2] y) { f = Cast<to=1>(w) y = MatMul(x, f) }""")
    start = np.arange(6).reshape(3, 2) / 4
    model.graph.initializer.append(numpy_helper.from_array(start.astype(dtype), "w"))
    trainer = compile_model(model, "--optimizer", "sgd", "--keep-16-bit")
    trained = weights(trainer.train(DATA, "--lr", 0.1))["w"]
    expected = start - 0.1 * DATA["x"].T @ (DATA["x"] @ start - DATA["target"]) / 4
    assert trained.dtype == dtype
    np.testing.assert_allclose(
        trained.astype(np.float64), expected.astype(dtype).astype(float), 1e-6
    )


def build_float16_model():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        graph (float16[N, 3] x) => (float16[N, 2] y, float16[N, 2] doubled) {
            y = MatMul(x, w)
            single = Cast<to=1>(y)
            half = Cast<to=10>(single)
            doubled = Add(y, half)
        }""")
    model.graph.initializer.append(numpy_helper.from_array(np.ones((3, 2), np.float16), "w"))
    return onnx.shape_inference.infer_shapes(model)


def test_small_updates_of_float16_weights_survive(compile_model):
    model = build_float16_model()
    trained = compile_model(model, "--loss", "mse").train(DATA, "--lr", 1e-4, "--weight-decay", 0)
    np.testing.assert_allclose(weights(trained)["w"], 1 - 1e-4, atol=1e-6)
    assert (trained.graph.input, trained.graph.output) == (model.graph.input, model.graph.output)
    onnx.checker.check_model(trained, full_check=True)
    session = onnxruntime.InferenceSession(trained.SerializeToString())
    y, doubled = session.run(None, {"x": np.float16([[1000, 0, -999]])})
    assert y.dtype == np.float16
    np.testing.assert_allclose([y, doubled / 2], 1, atol=1e-3)


def test_trainer_loads_weights_that_were_kept_in_16_bits(compile_model):
    rounding = compile_model(build_float16_model(), "--loss", "mse", "--keep-16-bit")
    expected = weights(rounding.train(DATA, "--lr", 0.25))["w"]
    flags = ("--weights", rounding.path.with_name("trained.onnx"), "--steps", 0)
    actual = weights(compile_model(build_float16_model(), "--loss", "mse").train(DATA, *flags))["w"]
    assert expected.dtype == np.float16 and (actual == expected).all() and (actual != 1).all()


def test_adapters_are_refused_by_model_they_were_merged_into(compile_model, tmp_path):
    flags = ("--loss", "mse", "--lora", 1)
    trainer = compile_model(build(MODEL), *flags)
    trainer.on("train", DATA, "--lr", 0.1, "-o", tmp_path / "a.safetensors")
    merged = compile_model(trainer.train(DATA, "--lr", 0.1), *flags)
    done = merged.on("eval", DATA, "--weights", tmp_path / "a.safetensors", status=1)
    assert "already merged" in done.stderr


def test_compiler_outputs_never_replace_other_files(tmp_path):
    for name in ("model.onnx", "other.onnx", "a=b.onnx", "a: b.onnx"):
        onnx.save(build(MODEL), tmp_path / name)
    for name in ("mine.hpp", "source.cpp", "op.o"):
        (tmp_path / name).write_text("// The user's own.\n")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for flags, message in [
        ("model.onnx -o other.onnx", "other.onnx, which is an ONNX model"),
        ("model.onnx -o t --depfile ./model.onnx", "--depfile would overwrite the input"),
        ("model.onnx -o t --depfile t", "both name t"),
        ("model.onnx --link op.o -o op.o", "the input op.o"),
        ("model.onnx --emit static -o libmine.a", "mine.hpp, which onnxc did not generate"),
        ("model.onnx --emit cpp -o source.cpp", "source.cpp, which onnxc did not generate"),
        ("a=b.onnx -o t --depfile t.d", 'cannot name "a=b.onnx"'),
    ]:
        command = [ONNXC, *flags.split(), "--loss", "mse", "--cpu", "native"]
        assert message in run(*command, cwd=tmp_path, status=(1, 2)).stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    run(ONNXC, "a: b.onnx", "--emit", "mlir", "-o", "t", "--depfile", "t.d", cwd=tmp_path)
    assert (tmp_path / "t.d").read_text() == "t: a\\:\\ b.onnx\n"


def test_new_head_trains_on_frozen_backbone(compile_model):
    trainer = compile_model(build(MODEL), "--head", 5, "--train-from", "Gemm:y")
    before, after = weights(build(MODEL)), weights(trainer.train(DATA | {"target": [4, 0, 2, 3]}))
    assert (after["w3"].shape, after["w4"].shape) == ((5, 7), (5,))
    assert after["w4"].any()
    assert_close(after, {name: before[name] for name in ("w0", "w1", "w2")}, 0)


def test_adapters_train_and_are_merged_into_weights(compile_model):
    flags = ("--loss", "mse", "--optimizer", "sgd", "--batch", 4)
    trainer = compile_model(build(MODEL), *flags, "--lora", 1)
    start = Oracle(build(MODEL), *flags, "--lora", 1).get("parameter")
    full = Oracle(build(MODEL), *flags).load(DATA)
    expected = full.get("parameter")
    factors = {name: [start[f"lora_{side}.{name}"] for side in "PQ"] for name in ("w1", "w3")}
    for _ in range(4):
        gradients = full.grad("mse")
        for name, (p, q) in factors.items():
            factors[name] = p - 0.2 * gradients[name] @ q.T, q - 0.2 * p.T @ gradients[name]
            expected[name] = expected[name] - p @ q + np.matmul(*factors[name])
        full.set("parameter", expected)
    assert not np.allclose(expected["w1"], weights(build(MODEL))["w1"], atol=1e-3)
    assert_close(weights(trainer.train(DATA, "--steps", 4, "--lr", 0.2)), expected, 1e-5)
    resumed = trainer.eval(DATA, "--weights", trainer.path.with_name("trained.onnx"))
    assert resumed["loss"] == pytest.approx(full.loss("mse"), rel=1e-4)


def test_adapters_are_saved_alone_and_load_into_any_trainer_of_model(compile_model, tmp_path):
    trainer = compile_model(build(MODEL), "--loss", "mse", "--lora", 2, "--lora-on", "w1")
    adapters, merged = tmp_path / "adapters.safetensors", tmp_path / "merged.onnx"
    for output in (adapters, merged):
        trainer.on("train", DATA, "--steps", 20, "--lr", 0.05, "--scale", "x=2", "-o", output)

    def names(path):
        content = path.read_bytes()
        return set(json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")]))

    assert names(adapters) == {"lora_P.w1", "lora_Q.w1", "__metadata__"}
    expected = trainer.predict(DATA, "--weights", merged)
    assert not np.allclose(expected["y"], trainer.predict(DATA, "--scale", "x=2")["y"], atol=0.01)
    for reader in (trainer, compile_model(build(MODEL), "--loss", "mse")):
        assert_close(reader.predict(DATA, "--weights", adapters), expected, 1e-5)

    # Adapters on top of other weights than the compiled ones are of no use without those.
    trainer.on("train", DATA, "--weights", merged, "--steps", 0, "-o", adapters)
    assert "w1" in names(adapters)
    assert_close(trainer.predict(DATA, "--weights", adapters), expected, 1e-5)
    other = compile_model(build(MODEL), "--loss", "mse", "--lora", 1)
    assert "another model" in other.on("eval", DATA, "--weights", adapters, status=1).stderr


def test_inspect_matches_trainer_info(tmp_path, compile_model, pytestconfig):
    onnx.save(build(MODEL), tmp_path / "model.onnx")
    flags = ("--batch", 8, "--loss", "mse", "--freeze", "w0")
    target = EMULATOR_FLAGS if pytestconfig.getoption("cuda") else ()
    command = [ONNXC, "inspect", tmp_path / "model.onnx", "--json", *flags, *target]
    report = json.loads(run(*command).stdout)
    assert [layer["shape"] for layer in report["layers"]] == [[8, 3], [8, 7], [8, 7], [8, 2]]
    assert [tensor["role"] for tensor in report["initializers"]] == ["frozen", *4 * ["parameter"]]
    assert report["parameters"] == 21 + 7 + 14 + 2
    assert report["flops_per_step"] >= 2 * 8 * (2 * 21 + 3 * 14)
    info = json.loads(compile_model(tmp_path / "model.onnx", *flags)("info", "--json").stdout)
    assert report["memory_bytes"] in info.values()


def test_unknown_field_with_number_of_known_one(compile_model):
    model = build(MODEL)
    expected = compile_model(model, "--loss", "mse").predict(DATA)
    for message, number in [(model, 7), (model.graph, 5), (model.graph.initializer[0], 9)]:
        message.MergeFromString(bytes([number << 3, 1]))  # The number 1, where a message belongs.
    assert_close(compile_model(model, "--loss", "mse").predict(DATA), expected, 0)
