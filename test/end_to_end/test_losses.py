"""Weighted, summed and user-written losses, and input gradients, against PyTorch's numbers."""

import numpy as np
import onnx
import pytest
from conftest import ONNXC, ROOT, run
from oracle import assert_close
from small_models import build, recipe, two_heads

DATA = recipe("data")
EXAMPLES = ROOT / "examples/objectives"
CLASSES = ["--class-weights", "0.5,2,1.25"]
SUM = ["y=cross-entropy", "--loss", "z=l1", "--loss-weights", "1,0.3"]


@pytest.mark.parametrize(
    ("name", "targets", "flags"),
    [
        ("class weights", {"target": "labels"}, ["cross-entropy", *CLASSES]),
        (
            "smoothed class weights",
            {"target": "labels"},
            ["cross-entropy", *CLASSES, "--label-smoothing", 0.2],
        ),
        (
            "soft labels",
            {"target": "shares"},
            ["soft-cross-entropy", *CLASSES, "--label-smoothing", 0.1],
        ),
        ("positive weights", {"target": "shares"}, ["bce", *CLASSES]),
        ("row weights", {"target": "labels"}, ["cross-entropy", "--row-weights"]),
        ("second output", {"target": "real"}, ["z=mse"]),
        ("two outputs", {"target.y": "labels", "target.z": "real"}, [*SUM, "--batch", 12]),
    ],
)
def test_loss(name, targets, flags, compile_model):
    """Batches of 4 leave a short one, and give each a different divisor."""
    batch = [] if "--batch" in flags else ["--batch", 4]
    trainer = compile_model(two_heads(), *batch, "--input-gradients", "--loss", *flags)
    data = DATA | {target: DATA[source] for target, source in targets.items()}
    assert_close(trainer.grad(data), recipe(name), 1e-5)
    score = trainer.eval(data)
    assert score["loss"] == pytest.approx(recipe(name)["loss"], rel=1e-5)
    if "labels" in targets.values():
        right = trainer.predict(data)["y"].argmax(axis=1) == DATA["labels"]
        assert score["accuracy"] == pytest.approx(right[DATA["labels"] >= 0].mean())


def test_ppo_from_file(compile_model):
    model = two_heads(names=("logits", "value"))
    flags = ["--batch", 4, "--input-gradients", "--loss", EXAMPLES / "ppo.onnxtxt"]
    trainer = compile_model(model, *flags)
    assert_close(trainer.grad(DATA), recipe("ppo"), 1e-5)
    trained = trainer.train(DATA, "--epochs", 20, "--lr", 0.02)
    assert [input.name for input in trained.graph.input] == ["x"]
    weights = ["--weights", trainer.path.with_name("trained.onnx")]
    assert trainer.eval(DATA, *weights)["loss"] < recipe("ppo")["loss"] - 0.1
    assert set(trainer.predict({"x": DATA["x"]})) == {"logits", "value"}
    failure = trainer.on("eval", DATA | {"action": DATA["action"] + 3}, status=1).stderr
    assert "action" in failure or "an index is outside" in failure


@pytest.mark.parametrize("rows", ["N", 1])
def test_onnx_loss_operator_excludes_padding_rows(rows, compile_model, tmp_path):
    graph = f"""loss (float[{rows}, 3] y, int64[{rows}] target) => (float mean) {{
        mean = SoftmaxCrossEntropyLoss (y, target)
    }}"""
    onnx.save(build(graph), tmp_path / "loss.onnx")
    data = {"x": DATA["x"], "target": DATA["action"]}
    from_file, built_in = (
        compile_model(two_heads(), "--batch", 4, "--loss", loss).grad(data)
        for loss in (tmp_path / "loss.onnx", "cross-entropy")
    )
    assert_close(from_file, built_in, 1e-5)


@pytest.mark.parametrize(
    "ones",
    [
        "ones = ConstantOfShape <value = float[1] {1}> (size)",
        "whole = ConstantOfShape <value = int64[1] {1}> (size) ones = Cast <to = 1> (whole)",
        "one = Constant <value_float = 1.0> () ones = Expand (one, size)",
    ],
)
def test_sum_of_ones_counts_only_valid_rows(ones, compile_model, tmp_path):
    graph = f"""loss (float[N, 3] y, float[N, 3] target) => (float mean) {{
        error = Sub (y, target)
        squares = ReduceSumSquare <keepdims = 0> (error)
        size = Shape (y)
        {ones}
        count = ReduceSum <keepdims = 0> (ones)
        mean = Div (squares, count)
    }}"""
    onnx.save(build(graph), tmp_path / "loss.onnx")
    data = {"x": DATA["x"], "target": np.ones((len(DATA["x"]), 3), np.float32)}
    from_file, built_in = (
        compile_model(two_heads(), "--batch", 4, "--loss", loss).grad(data)
        for loss in (tmp_path / "loss.onnx", "mse")
    )
    assert_close(from_file, built_in, 1e-5)


def test_contrastive_loss_requires_full_batches(compile_model):
    model = two_heads(3, 3, names=("query", "key"))
    flags = ["--batch", 11, "--input-gradients", "--loss", EXAMPLES / "contrastive.onnxtxt"]
    trainer = compile_model(model, *flags)
    longer = {"x": np.concatenate([DATA["x"], DATA["next"][:3]])}
    assert_close(trainer.grad(longer, "--drop-last"), recipe("contrastive"), 1e-5)
    failure = trainer.on("train", longer, "-o", "/dev/null", status=1).stderr
    assert "contrastive.onnxtxt" in failure and "--drop-last" in failure
    dropped = trainer.train(longer, "--drop-last", "--no-shuffle", "--epochs", 2)
    assert dropped == trainer.train(DATA, "--no-shuffle", "--epochs", 2)
    assert len(trainer.predict(longer)["query"]) == 14


def test_column_fills_array_of_its_name(compile_model, tmp_path):
    trainer = compile_model(two_heads(), "--loss", "cross-entropy", "--row-weights")
    table = np.column_stack([DATA["row_weight"], DATA["x"], DATA["labels"]])
    flags = ["eval", "--data", tmp_path / "t.csv", "--label", "k"]
    np.savetxt(flags[2], table, delimiter=",", header="row_weight,a,b,c,d,k", comments="")
    loss = float(trainer(*flags).stdout.split()[1])
    assert loss == pytest.approx(recipe("row weights")["loss"], rel=1e-5)
    np.savetxt(flags[2], -table, delimiter=",", header="row_weight,a,b,c,d,k", comments="")
    assert 't.csv:2: error: column "row_weight" is -' in trainer(*flags, status=1).stderr


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--loss", "q=mse"], 1, 'no output named "q"'),
        (["--loss", "mse", *CLASSES], 1, "--class-weights needs"),
        (["--loss", "cross-entropy", "--class-weights", "1,2"], 1, "has 3 classes"),
        (["--loss", "mse", "--loss-weights", "nan"], 1, "numbers of 0 or more"),
        (["--loss", "mse", "--loss-weights", "1,2"], 1, "one number for each"),
        (["--loss", "mse", "--loss", "auto"], 2, "cannot be combined"),
        (["--loss", "external"], 2, "is for a library"),
        (["--loss", "absent.onnx"], 1, "absent.onnx: "),
        (["--loss", EXAMPLES / "ppo.onnxtxt"], 1, "named as one of the model's outputs"),
        (["--optimizer", EXAMPLES / "ppo.onnxtxt"], 1, "is not new_weight"),
        (["--optimizer", EXAMPLES / "lars.onnxtxt"], 1, "pass --setting momentum=X"),
        (["--setting", "momentum=0.5"], 1, "matches no setting"),
        (["--lr-scale", "nothing=0.5"], 1, "matches no parameter"),
        (["--lr-scale", "w=fast"], 1, "a number of 0 or more"),
        (
            ["--optimizer", "sgld", "--decay-scale", "w=0"],
            1,
            'no hyperparameter "weight_decay" to scale',
        ),
    ],
)
def test_incompatible_flags_are_refused(flags, status, message, tmp_path):
    onnx.save(two_heads(), tmp_path / "model.onnx")
    assert (
        message in run(ONNXC, "model.onnx", "-o", "t", *flags, cwd=tmp_path, status=status).stderr
    )
