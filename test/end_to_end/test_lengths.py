"""Sequences that are shorter than --dim give the results of the padded batch."""

import numpy as np
import onnxc
import pytest
from conftest import compile_source, run
from language_models import build_transformer, make_inputs
from small_models import build, get_weights

MAX_LENGTH, LENGTH, ROW_COUNT = 12, 5, 6
FLAGS = ["--dim", f"length={MAX_LENGTH}", "--batch", 4]
LIBRARY_FLAGS = {"dim": f"length={MAX_LENGTH}", "batch": 4}


def make_tokens(length=LENGTH):
    random = np.random.default_rng(0)
    data = make_inputs(random.integers(1, 20, (ROW_COUNT, length)))
    data["attention_mask"][1, -2:] = 0
    data["target"] = random.integers(20, size=(ROW_COUNT, length))
    return {name: data[name] for name in ["input_ids", "position_ids", "attention_mask", "target"]}


def pad_arrays(data):
    return {
        name: np.pad(
            array,
            [(0, 0), (0, MAX_LENGTH - array.shape[1])],
            constant_values=-100 if name == "target" else 0,
        )
        for name, array in data.items()
    }


def build_tagger(mask="int64[batch, length] attention_mask", output="batch, 3, length"):
    """Its features and scores are channels first, and its bias reaches the padding."""
    graph = f"""m (float[batch, 2, length] x, {mask}) => (float[{output}] y) {{
        axes = Constant <value_ints = [1]> ()
        keep = Cast <to = 1> ({mask.split()[-1]})
        channel = Unsqueeze (keep, axes)
        masked = Mul (x, channel)
        y = Conv <pads = [1, 1]> (masked, w, b)
    }}"""
    return build(graph, w=(3, 2, 3), b=(3,))


def make_features():
    random = np.random.default_rng(0)
    return {
        "x": random.standard_normal((ROW_COUNT, 2, LENGTH), np.float32),
        "attention_mask": np.ones((ROW_COUNT, LENGTH), np.int64),
        "target": random.random((ROW_COUNT, 3, LENGTH), np.float32),
    }


def assert_all_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], 1e-5, 1e-6, strict=True)


@pytest.fixture(scope="module")
def transformer(compile_model):
    return compile_model(build_transformer(20), *FLAGS)


def test_trainer_matches_padded_data(transformer):
    data = make_tokens()
    padded = pad_arrays(data)
    assert transformer.eval(data) == transformer.eval(padded)
    assert_all_close(transformer.grad(data), transformer.grad(padded))
    logits = transformer.predict(padded)["logits"]
    assert_all_close(transformer.predict(data), {"logits": logits[:, :LENGTH]})


@pytest.mark.parametrize("flags", [[], ["--shift-labels"]])
def test_training_and_validation_lengths_may_differ(transformer, flags, tmp_path):
    weights, losses = [], []
    for convert in [dict, pad_arrays]:
        training, validation = convert(make_tokens()), convert(make_tokens(7))
        if flags:
            del training["target"], validation["target"]
        np.savez(tmp_path / "valid.npz", **validation)
        options = ["--valid", tmp_path / "valid.npz", "--epochs", 2, *flags]
        weights.append(get_weights(transformer.train(training, *options)))
        trained = transformer.path.with_name("trained.onnx")
        losses.append(transformer.eval(validation, "--weights", trained))
    assert_all_close(*weights)
    assert losses[0] == losses[1]


def test_mask_may_span_an_empty_kv_cache(compile_model):
    trainer = compile_model(build_transformer(20, past=True), "--loss", "none", *FLAGS)
    logits = trainer.predict(pad_arrays(make_tokens()))["logits"]
    assert_all_close(trainer.predict(make_tokens()), {"logits": logits[:, :LENGTH]})


@pytest.mark.parametrize("loss", ["mse", "bce", "kl", "output:y"])
def test_per_token_loss_excludes_padding(compile_model, loss):
    flags = ["--loss", loss, "--input-gradients", "--batch", 4]
    padded, exact = (
        compile_model(build_tagger(), *flags, "--dim", f"length={length}")
        for length in [MAX_LENGTH, LENGTH]
    )
    data = make_features()
    assert padded.eval(data) == pytest.approx(exact.eval(data), rel=1e-5)
    assert_all_close(padded.grad(data), exact.grad(data))
    assert_all_close(padded.predict(data), exact.predict(data))


def test_longer_and_unequal_lengths_are_rejected(transformer):
    message = transformer.on("eval", make_tokens(13), status=1).stderr
    assert '"input_ids" has length 13, but the model takes at most 12; truncate' in message
    data = make_tokens() | {"attention_mask": make_tokens(6)["attention_mask"]}
    message = transformer.on("eval", data, status=1).stderr
    assert '[6, 6], but the model takes [rows, 5], since "input_ids" has length 5' in message


@pytest.mark.parametrize(
    ("mask", "output", "flags"),
    [
        ("bool[batch, length] key_padding_mask", "batch, 3, length", []),
        ("float[batch, length] attention_mask", "batch, 3, length", []),
        ("int64[batch, length] attention_mask", "batch, 3, unknown", []),
        ("int64[batch, length] attention_mask", "batch, 3, length", ["--class-axis", 2]),
    ],
)
def test_padding_that_could_change_results_is_rejected(compile_model, mask, output, flags):
    trainer = compile_model(build_tagger(mask, output), "--loss", "kl", *FLAGS, *flags)
    data = make_features()
    data[mask.split()[-1]] = data.pop("attention_mask")
    message = trainer.on("eval", data, status=1).stderr
    assert '"x" has shape [6, 2, 5], but the model takes [rows, 2, 12]' in message
    assert "compile with a --dim of that length" in message


@pytest.mark.parametrize("kind", ["library", "source"])
def test_library_matches_padded_data(compile_library, kind, tmp_path):
    model = build_transformer(20)
    if kind == "library":
        trainer = onnxc.Trainer(compile_library(model, loss="cross-entropy", **LIBRARY_FLAGS))
    else:
        trainer = compile_source(model, tmp_path, "--loss", "cross-entropy", *FLAGS)
    for row_count in [1, 3]:
        data = {name: array[:row_count] for name, array in make_tokens().items()}
        short, padded = list(data.values()), list(pad_arrays(data).values())
        logits = trainer.predict(*padded[:3])["logits"]
        assert_all_close(trainer.predict(*short[:3]), {"logits": logits[:, :LENGTH]})
        assert_all_close(trainer.gradients(*short), trainer.gradients(*padded))
        assert trainer.evaluate(*padded).loss == pytest.approx(trainer.step(*short), rel=1e-6)
    with pytest.raises(onnxc.Error, match="has length 13, but the model takes at most 12"):
        trainer.step(*(array[:3] for array in make_tokens(13).values()))
    with pytest.raises(onnxc.Error, match='"target" has shape'):
        trainer.step(*short[:3], padded[3])


def test_external_loss_takes_shorter_gradients(compile_library):
    exact, padded = (
        onnxc.Trainer(
            compile_library(build_tagger(), loss="external", batch=8, dim=f"length={length}")
        )
        for length in [LENGTH, MAX_LENGTH]
    )
    x, mask, gradient = make_features().values()
    assert_all_close(padded.forward(x, mask), exact.forward(x, mask))
    padded.predict(x[..., :3], mask[:, :3])
    assert_all_close(padded.backward(gradient), exact.backward(gradient))
    with pytest.raises(onnxc.Error, match="the forward pass had length 5, not 4"):
        padded.backward(gradient[..., :4])


def test_cpp_header_sets_length(compile_library, tmp_path):
    library = compile_library(build_tagger(), loss="mse", cpu="native", **LIBRARY_FLAGS)
    (tmp_path / "main.cpp").write_text("""#include <cassert>
        #include "model.hpp"
        int main() {
          model::Trainer trainer;
          std::vector<float> x(2 * 12), y(3 * 12), shortX{1, 2}, shortY(3);
          std::vector<int64_t> mask(12), shortMask{1};
          x[0] = 1, x[12] = 2, mask[0] = 1;
          trainer.predict(x, mask, y);
          trainer.set_length(1);
          assert(onnxc_set_length(trainer.handle(), 13) == ONNXC_BAD_ARGUMENT);
          trainer.predict(shortX, shortMask, shortY);
          assert((shortY == std::vector{y[0], y[12], y[24]}));
        }""")
    flags = [f"-I{library.parent}", f"-Wl,-rpath,{library.parent}"]
    run("clang++", "main.cpp", library, *flags, cwd=tmp_path)
    run(tmp_path / "a.out")
