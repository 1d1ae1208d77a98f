"""Models as C++ source, against the same models as compiled libraries."""

import json
import shutil

import numpy as np
import onnx
import onnxc
import pytest
from conftest import ONNXC, ROOT, compile_source, run
from small_models import build, get_weights, linear, make_labelled_data, mlp

STRICT = ["-std=c++17", "-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Werror"]
GCC = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
DATA = make_labelled_data(8)
X, TARGET = DATA["x"], DATA["target"]


def emit(directory, model, *flags, name="model"):
    onnx.save(model, directory / "model.onnx")
    run(ONNXC, "model.onnx", "--emit", "cpp", "-o", f"{name}.cpp", *flags, cwd=directory)
    return directory / f"{name}.cpp"


def compile_source_and_library(directory, model, compiler=("clang++", "-O1"), **flags):
    """The model as source and as a library."""
    source = emit(directory, model, *(f"--{k.replace('_', '-')}={v}" for k, v in flags.items()))
    run(*compiler, *STRICT, "-shared", "-fPIC", source, "-o", directory / "libsource.so")
    library = onnxc.compile_model(
        directory / "model.onnx", directory / "libm.so", cpu="native", **flags
    )
    return directory / "libsource.so", library


def assert_same_weights(ours, theirs, tolerance=2e-5):
    for tensor in theirs.tensors():
        np.testing.assert_allclose(ours.read(tensor.name), theirs.read(tensor.name), atol=tolerance)


@pytest.fixture(scope="module")
def classifiers(tmp_path_factory):
    return compile_source_and_library(
        tmp_path_factory.mktemp("source"), mlp(), loss="cross-entropy", batch=8
    )


def build_varied_model():
    return build(
        """m (float[N, 3, 9, 9] x, int64[N] token) => (float[N, 5] y)
              <float drop = {0.25}, bool on = {1}, float three = {3}> {
            [stem] a = Conv <pads = [1, 1, 1, 1]> (x, taps)
            b = Softplus (a)
            c = MaxPool <kernel_shape = [3, 3], strides = [2, 2]> (b)
            d = Flatten (c)
            e = Gemm (d, w)
            f = Gather (table, token)
            g = Sin (f)
            h = Erf (e)
            i = Add (g, h)
            j = LayerNormalization (i, scale)
            k = Dropout (j, drop, on)
            l = Mod <fmod = 1> (k, three)
            m = Elu (l)
            n = Tanh (m)
            y = Gemm (n, v)
        }""",
        taps=(6, 3, 3, 3),
        w=(96, 11),
        table=(7, 11),
        scale=(11,),
        v=(11, 5),
    )


@pytest.mark.parametrize(
    "compiler",
    [
        ("clang++", "-O1", "-march=native", "-fsanitize=undefined", "-fsanitize-trap=undefined"),
        pytest.param(("g++", "-O1", "-march=native"), marks=GCC),
        ("clang++", "-O0", "-DONNXC_PLAIN_ARRAYS"),
    ],
    ids=["clang", "gcc", "arrays"],
)
def test_source_matches_library(tmp_path, compiler):
    paths = compile_source_and_library(
        tmp_path, build_varied_model(), compiler, loss="cross-entropy", batch=6, optimizer="sgd"
    )
    assert "void run_stem" in (tmp_path / "model.cpp").read_text()
    ours, theirs = (onnxc.Trainer(path, lr=0.05, seed=3) for path in paths)
    random = np.random.default_rng(0)
    for rows in [6, 4, 1]:
        inputs = random.normal(size=(rows, 3, 9, 9)).astype("f"), random.integers(0, 7, rows)
        labels = random.integers(0, 5, rows)
        assert ours.step(*inputs, labels) == pytest.approx(theirs.step(*inputs, labels), rel=1e-4)
        assert ours.evaluate(*inputs, labels).accuracy == theirs.evaluate(*inputs, labels).accuracy
        np.testing.assert_allclose(
            ours.predict(*inputs)["y"], theirs.predict(*inputs)["y"], atol=1e-4
        )
    assert_same_weights(ours, theirs)


def test_tasks_that_end_in_smaller_tiles(tmp_path):
    model = mlp(inputs=203, hidden=331, outputs=37)
    ours, theirs = (
        onnxc.Trainer(p) for p in compile_source_and_library(tmp_path, model, loss="mse", batch=101)
    )
    x = np.random.default_rng(0).normal(size=(101, 203)).astype("f")
    expected = theirs.gradients(x, x[:, :37])
    for name, gradient in ours.gradients(x, x[:, :37]).items():
        np.testing.assert_allclose(gradient, expected[name], atol=1e-5)


def test_source_and_library_share_file_formats(classifiers, tmp_path):
    for writer, reader in [classifiers, reversed(classifiers)]:
        first = onnxc.Trainer(writer, lr=0.1)
        first.step(X, TARGET)
        first.save_onnx(tmp_path / "m.onnx")
        first.save_checkpoint(tmp_path / "m.safetensors")
        for name, values in get_weights(onnx.load(tmp_path / "m.onnx")).items():
            np.testing.assert_array_equal(values, first.read(name))
        second = onnxc.Trainer(reader)
        for file in ["m.onnx", "m.safetensors"]:
            second.load_weights(tmp_path / file)
            assert_same_weights(second, first, tolerance=0)
        second.load_checkpoint(tmp_path / "m.safetensors")
        first.step(X, TARGET), second.step(X, TARGET)
        assert_same_weights(second, first)


def test_preprocessing_metadata_is_preserved(classifiers, compile_model, tmp_path):
    rows = "\n".join(
        f'{",".join(map(str, x))},"class ""{y}"""' for x, y in zip(X, TARGET, strict=True)
    )
    (tmp_path / "t.csv").write_text("é,b,c,d,kind\n" + rows)
    trainer = compile_model(mlp(), "--loss", "cross-entropy")
    files = ["-o", tmp_path / "m.onnx", "--checkpoint", tmp_path / "m.safetensors"]
    trainer("train", "--data", tmp_path / "t.csv", "--label", "kind", "--scale", "x=2", *files)
    for file in ["m.onnx", "m.safetensors"]:
        ours = onnxc.Trainer(classifiers[0])
        ours.load_weights(tmp_path / file)
        ours.save_checkpoint(tmp_path / "again.safetensors")
        ours = onnxc.Trainer(classifiers[0])
        ours.load_checkpoint(tmp_path / "again.safetensors")
        ours.save_onnx(tmp_path / "again.onnx")
        assert (tmp_path / "again.onnx").read_bytes() == (tmp_path / "m.onnx").read_bytes()


def test_bad_values_and_corrupt_files_change_nothing(classifiers, tmp_path):
    ours, untouched = onnxc.Trainer(classifiers[0]), onnxc.Trainer(classifiers[0])
    with pytest.raises(onnxc.Error, match='value 4 of "x" is nan'):
        ours.step(np.where(np.arange(32).reshape(8, 4) == 4, np.nan, X).astype("f"), TARGET)
    with pytest.raises(onnxc.Error, match="has 3 classes"):
        ours.step(X, TARGET + 3)

    other = onnxc.Trainer(classifiers[1], lr=0.1)
    other.step(X, TARGET)
    other.save_checkpoint(tmp_path / "good")
    other.save_onnx(tmp_path / "good.onnx")
    good, model = (tmp_path / "good").read_bytes(), (tmp_path / "good.onnx").read_bytes()
    corrupt = [(ours.load_checkpoint, good[:end]) for end in range(0, len(good), 97)]
    corrupt += [(ours.load_weights, model[:end]) for end in range(0, len(model), 31)]
    corrupt += [(ours.load_checkpoint, good[:-9] + bytes([good[-9] ^ 1]) + good[-8:])]
    for load, contents in corrupt:
        (tmp_path / "bad").write_bytes(contents)
        with pytest.raises(onnxc.Error):
            load(tmp_path / "bad")
    with pytest.raises(onnxc.Error, match="cannot write"):
        ours.save_onnx(tmp_path / "missing/m.onnx")
    assert_same_weights(ours, untouched, tolerance=0)


def test_source_and_library_report_same_errors(classifiers, compile_model, tmp_path):
    files = [tmp_path / "m.onnx", tmp_path / "run"]
    flags = ["--standardize", "-o", files[0], "--checkpoint", files[1]]
    compile_model(mlp(), "--loss", "cross-entropy").on("train", DATA, *flags)
    for library in classifiers:
        for file in files:
            with pytest.raises(onnxc.Error, match="compile"):
                onnxc.Trainer(library).load_weights(file)
        for name, value in [("beta1", 1), ("beta2", -0.5), ("lr", -1)]:
            with pytest.raises(onnxc.Error, match=name):
                onnxc.Trainer(library, **{name: value})


def test_safetensors_metadata_may_be_null(classifiers, tmp_path):
    header, data = {"__metadata__": None}, b""
    for name, values in get_weights(mlp()).items():
        offsets = [len(data), len(data := data + (values + 1).tobytes())]
        header[name] = {"dtype": "F32", "shape": values.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    (tmp_path / "weights").write_bytes(len(text).to_bytes(8, "little") + text + data)
    for library in classifiers:
        trainer = onnxc.Trainer(library)
        trainer.load_weights(tmp_path / "weights")
        np.testing.assert_array_equal(trainer.read("v"), get_weights(mlp())["v"] + 1)


def test_safetensors_names_may_have_unicode_escapes(tmp_path):
    model = mlp()
    model.graph.node[0].input[1] = model.graph.initializer[0].name = "é€𝄞"
    header, data = {}, b""
    for name, values in get_weights(model).items():
        offsets = [len(data), len(data := data + (values + 1).tobytes())]
        header[name] = {"dtype": "F32", "shape": values.shape, "data_offsets": offsets}
    text = json.dumps(header, ensure_ascii=True).encode()
    (tmp_path / "weights").write_bytes(len(text).to_bytes(8, "little") + text + data)
    for library in compile_source_and_library(tmp_path, model, loss="mse", batch=2):
        trainer = onnxc.Trainer(library)
        trainer.load_weights(tmp_path / "weights")
        np.testing.assert_array_equal(trainer.read("é€𝄞"), get_weights(model)["é€𝄞"] + 1)


@pytest.mark.parametrize("kind", ["FLOAT16", "BFLOAT16", "DOUBLE"])
def test_weights_are_saved_in_their_own_type(tmp_path, kind):
    number = getattr(onnx.TensorProto, kind)
    model = build("m (float[N, 64] x) => (float[N, 64] y) { v = Cast <to = 1> (w) y = Add (x, v) }")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(number)
    values = np.geomspace(1e-9, 6e4, 64) * np.resize([1, -1], 64)
    model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype(dtype), "w"))
    ours = compile_source(model, tmp_path, "--loss", "mse", "--train", "w", "--keep-16-bit")
    np.testing.assert_array_equal(ours.read("w"), values.astype(dtype).astype("f"))
    ours.write("w", (values * 0.7).astype("f"))
    ours.save_onnx(tmp_path / "m.onnx")
    saved = get_weights(onnx.load(tmp_path / "m.onnx"))["w"]
    np.testing.assert_array_equal(saved, (values * 0.7).astype("f").astype(dtype))


def test_caller_can_compute_loss(tmp_path):
    ours, theirs = (
        onnxc.Trainer(p, lr=0.1)
        for p in compile_source_and_library(tmp_path, mlp(), loss="external")
    )
    for trainer in [ours, theirs]:
        for part in [X[:5], X[5:]]:
            trainer.backward(trainer.forward(part)["y"] - 1)
        trainer.update()
    assert_same_weights(ours, theirs)


def test_two_models_in_one_c_program(tmp_path):
    emit(tmp_path, mlp(), "--loss", "cross-entropy", name="classifier")
    emit(tmp_path, linear(), "--loss", "mse", name="regressor")
    run("clang++", *STRICT, "-c", "-fno-exceptions", "classifier.cpp", cwd=tmp_path)
    run(
        "clang++",
        *STRICT,
        "-c",
        "-fno-exceptions",
        "-DONNXC_MODEL_ONLY",
        "regressor.cpp",
        cwd=tmp_path,
    )
    source = ROOT / "test/bindings/train.c"
    run("clang", "-I.", source, "classifier.o", "regressor.o", "-lm", cwd=tmp_path)
    run(tmp_path / "a.out")


def test_cortex_m_needs_only_memory_and_math_functions(tmp_path):
    triple = "thumbv7em-none-eabihf"
    model = mlp()
    model.graph.node[0].name = model.graph.initializer[0].name = model.graph.node[0].input[1] = (
        '"??/\n*/é'
    )
    source = emit(tmp_path, model, "--loss", "mse", "--batch", "1", "--triple", triple)
    flags = [f"--target={triple}", "-mcpu=cortex-m4", "-Os", "-ffreestanding", "-nostdlibinc"]
    flags += ["-fno-exceptions", "-fno-rtti", "-I.", "-c", "--no-default-config"]
    run("clang++", *STRICT, *flags, source, ROOT / "test/bindings/firmware.cpp", cwd=tmp_path)
    run("ld.lld", "-r", "model.o", "firmware.o", "-o", "all.o", cwd=tmp_path)
    needed = run("llvm-nm", "--undefined-only", "--just-symbol-name", tmp_path / "all.o").stdout
    others = {name for name in needed.split() if not name.startswith("__aeabi_")}
    assert others <= {"memcpy", "memset", "sqrtf", "fmaf", "nearbyintf"}
