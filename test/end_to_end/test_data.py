"""Array files, however they were saved, give one result; bad ones are refused by file and row."""

import gzip
import json
import struct

import numpy as np
import pytest
from small_models import build, cross_entropy, get_weights, linear, make_labelled_data

DATA = make_labelled_data()
X, TARGET = DATA["x"], DATA["target"]
WEIGHTS = get_weights(linear())
LOGITS = X @ WEIGHTS["w"] + WEIGHTS["b"]
LOSS = pytest.approx(cross_entropy(LOGITS, TARGET), rel=1e-5)


@pytest.fixture(scope="module")
def trainer(compile_model):
    return compile_model(linear(), "--loss", "cross-entropy", "--batch", 8)


def compute_loss(trainer, *flags):
    return json.loads(trainer("eval", "--json", *flags).stdout)["loss"]


def encode_idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + bytes(
        array.astype("u1")
    )


def test_eval_scores_every_row(trainer):
    assert trainer.eval(DATA) == {
        "loss": LOSS,
        "accuracy": pytest.approx(np.mean(LOGITS.argmax(axis=1) == TARGET)),
        "baseline": pytest.approx(np.bincount(TARGET).max() / len(TARGET)),
    }


@pytest.mark.parametrize("dtype", ["<f8", ">f4", "f2", "u1", "i1", ">i2", "i4", ">u8"])
def test_every_numeric_dtype(trainer, dtype):
    assert trainer.eval({"x": X.astype(dtype), "target": TARGET.astype(dtype)})["loss"] == LOSS


@pytest.mark.parametrize(
    "change",
    [
        {"x": np.asfortranarray(X.reshape(-1, 2, 2))},
        {"x": X[:, None, :, None], "target": TARGET[:, None]},
        {"notes": np.array(["unused", "text"])},
    ],
)
def test_byte_orders_and_layouts(trainer, change):
    assert trainer.eval(DATA | change)["loss"] == LOSS


def test_compressed_npz(trainer, tmp_path):
    np.savez_compressed(tmp_path / "a=b.npz", **DATA)
    assert compute_loss(trainer, "--data", tmp_path / "a=b.npz") == LOSS


def test_npy_and_gzipped_idx_with_scale(trainer, tmp_path):
    pixels = encode_idx(4 * X)
    (tmp_path / "x.gz").write_bytes(gzip.compress(pixels[:30]) + gzip.compress(pixels[30:]))
    np.save(tmp_path / "target.npy", TARGET)
    files = ["--data", f"x={tmp_path}/x.gz", "--data", f"target={tmp_path}/target.npy"]
    assert compute_loss(trainer, *files, "--scale", "x=0.25") == LOSS


def test_safetensors(trainer, tmp_path):
    bfloat16 = (X.view("u4") >> 16).astype("u2").tobytes()
    data = bfloat16 + TARGET.tobytes()
    header = {
        "x": {"dtype": "BF16", "shape": X.shape, "data_offsets": [0, len(bfloat16)]},
        "target": {
            "dtype": "I64",
            "shape": TARGET.shape,
            "data_offsets": [len(bfloat16), len(data)],
        },
    }
    text = json.dumps(header).encode()
    (tmp_path / "data").write_bytes(struct.pack("<Q", len(text)) + text + data)
    assert compute_loss(trainer, "--data", tmp_path / "data") == LOSS


def test_scale_is_saved_and_applied_once(trainer, compile_model):
    scaled = DATA | {"x": 2 * X}
    trained = trainer.train(scaled, "--scale", "x=0.5", "--steps", 0)
    weights = ["--weights", trainer.path.with_name("trained.onnx")]
    assert trainer.eval(scaled, *weights)["loss"] == LOSS
    assert trainer.eval(scaled, *weights, "--scale", "x=0.5")["loss"] == LOSS

    assert trainer.eval(DATA, *weights, "--reset-preparation")["loss"] == LOSS

    recompiled = compile_model(trained, "--loss", "cross-entropy")
    assert recompiled.eval(scaled)["loss"] == LOSS
    again = recompiled.train(DATA, "--scale", "x=1", "--steps", 0)
    assert [entry.key for entry in again.metadata_props] == ["onnxc.preparation"]
    assert (
        recompiled.eval(DATA, "--weights", recompiled.path.with_name("trained.onnx"))["loss"]
        == LOSS
    )


def replace_value(name, index, value):
    array = DATA[name].astype(np.float64)
    array[index] = value
    return DATA | {name: array}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (replace_value("x", (17, 2), np.nan), 'value 2 in row 17 of "x" is nan'),
        (replace_value("x", (3, 0), 1e300), 'row 3 of "x" is 1e+300, but must be a finite float32'),
        (replace_value("target", 20, 3), 'row 20 of "target" is 3, but the model has 3 classes'),
        (replace_value("target", 5, -1), 'row 5 of "target" is -1'),
        (replace_value("target", 5, 0.5), "is 0.5, but must be an integer"),
        (DATA | {"x": X[:, :3]}, '"x" has shape [21, 3], but the model takes [rows, 4]'),
        (DATA | {"target": np.eye(3)[TARGET]}, "takes [rows], holding class numbers"),
        (DATA | {"target": TARGET[:20]}, '"target" has 20 rows, but "x" has 21'),
        ({"x": X[:0], "target": TARGET[:0]}, '"x" has no rows'),
        ({"x": X, "labels": TARGET}, 'no array "target"; there are "labels", "x"'),
        (DATA | {"x": X.astype(complex)}, "\"x\": the dtype is '<c16'"),
    ],
)
def test_bad_data_is_reported_and_nothing_is_written(trainer, tmp_path, data, message):
    (tmp_path / "old.onnx").write_text("precious")
    stderr = trainer.on("train", data, "-o", tmp_path / "old.onnx", status=1).stderr
    assert "data.npz: error: " in stderr and message in stderr
    assert [file.read_text() for file in tmp_path.iterdir()] == ["precious"]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_corrupt_archive_is_refused_or_read_correctly(trainer, tmp_path, save):
    file = tmp_path / "data.npz"
    save(file, **DATA)
    whole = file.read_bytes()
    for at in range(0, len(whole), 7):
        file.write_bytes(whole[:at])
        trainer("eval", "--data", file, status=1)
        file.write_bytes(whole[:at] + bytes([whole[at] ^ 0xFF]) + whole[at + 1 :])
        done = trainer("eval", "--json", "--data", file, status=(0, 1))
        assert done.returncode == 1 or json.loads(done.stdout)["loss"] == LOSS


def test_channels_last_is_never_silent_reshape(compile_model):
    model = build("same (float[N, 3, 2, 4] x) => (float[N, 3, 2, 4] y) { y = Neg (x) }")
    trainer = compile_model(model, "--loss", "none", "--batch", 2)
    images = np.arange(5 * 24, dtype=np.uint8).reshape(5, 2, 4, 3)
    failure = trainer.on("predict", {"x": images}, "-o", "/dev/null", status=1)
    assert "pass --channels-last x" in failure.stderr
    result = trainer.predict({"x": images}, "--channels-last", "x")["y"]
    np.testing.assert_array_equal(-result, images.transpose(0, 3, 1, 2))


def test_predict_accepts_infinity_but_refuses_overflow(trainer):
    assert np.isinf(trainer.predict(replace_value("x", (0, 0), np.inf))["y"][0]).all()
    failure = trainer.on("predict", replace_value("x", (2, 0), 1e200), "-o", "/dev/null", status=1)
    assert 'row 2 of "x" is 1e+200' in failure.stderr


def test_nan_scores_have_no_class_and_unknown_formats_are_refused(trainer, tmp_path):
    trainer.on("predict", replace_value("x", (1, 3), np.nan), "-o", tmp_path / "y.csv")
    classes = [line.split(",")[0] for line in (tmp_path / "y.csv").read_text().splitlines()]
    assert classes[1:3] == [f'"{LOGITS[0].argmax()}"', '""']
    assert '".json"' in trainer.on("predict", DATA, "-o", tmp_path / "y.json", status=1).stderr


def test_flags_for_tables_are_not_silently_ignored(trainer):
    assert "for CSV files" in trainer.on("eval", DATA, "--ignore", "id", status=1).stderr


def test_tokens(compile_model):
    graph = "next (int64[N, 5] x) => (float[N, 5, 7] y) { [embed] y = Gather (table, x) }"
    model = build(graph, table=(7, 7))
    trainer = compile_model(model, "--loss", "cross-entropy", "--batch", 4)
    tokens = np.random.default_rng(0).integers(0, 7, (6, 5))
    assert "--shift-labels" in trainer.on("eval", {"x": tokens, "target": tokens}, status=1).stderr
    logits = get_weights(model)["table"][tokens[:, :-1].ravel()]
    expected = cross_entropy(logits, tokens[:, 1:].ravel())
    assert trainer.eval({"x": tokens}, "--shift-labels")["loss"] == pytest.approx(
        expected, rel=1e-5
    )

    mask = np.arange(5) < np.c_[[5, 4, 3, 2, 2, 4]]
    padded = {"x": tokens, "attention_mask": mask}
    is_label = mask[:, 1:].ravel()
    expected = cross_entropy(logits[is_label], tokens[:, 1:].ravel()[is_label])
    trainer.train(padded, "--shift-labels", "--steps", 0)
    weights = ["--weights", trainer.path.with_name("trained.onnx")]
    shifted = {"x": tokens, "target": np.c_[np.where(mask, tokens, -100)[:, 1:], [-100] * 6]}
    for data in (padded, shifted):
        assert trainer.eval(data, *weights)["loss"] == pytest.approx(expected, rel=1e-5)
    assert "already" in trainer.on("eval", shifted, "--shift-labels", status=1).stderr
    unshifted = {"x": tokens, "target": np.where(mask, tokens, -100)}
    assert "pass --shift-labels" in trainer.on("eval", unshifted, status=1).stderr

    tokens[4, 1] = 7
    stderr = trainer.on("predict", {"x": tokens}, "-o", "/dev/null", status=1).stderr
    assert 'value 1 in row 4 of "x" is 7, but node "embed"' in stderr


def test_target_determines_automatic_loss(compile_model):
    trainer = compile_model(linear())
    assert trainer.eval(DATA)["loss"] == LOSS
    real = DATA | {"target": LOGITS + 2}
    assert trainer.eval(real) == {"loss": pytest.approx(4, rel=1e-5)}
    assert "--loss" in trainer.on("eval", DATA | {"target": np.eye(3)[TARGET]}, status=1).stderr
    one_wide = compile_model(linear(outputs=1))
    assert "--loss" in one_wide.on("eval", DATA | {"target": TARGET % 2}, status=1).stderr
    assert "accuracy" not in one_wide.eval(DATA)


def test_inferred_loss_is_saved(compile_model):
    trainer = compile_model(linear())
    weights, table = (trainer.path.with_name(name) for name in ("trained.onnx", "answers.csv"))
    for target, classifies in [(TARGET, True), (LOGITS + 2, False)]:
        trainer.train(DATA | {"target": target})
        trainer.on("predict", DATA, "--weights", weights, "-o", table)
        assert table.read_text().startswith('"class"') == classifies
