"""CSV files as people save them, and the preprocessing that is saved with a model."""

import csv
import json

import numpy as np
import onnx
import pytest
from small_models import build, cross_entropy, get_weights, linear

CLEAN = "a,b,c,d,kind\n0.5,1,-2,3,0\n1.25,0,4,-1,2\n2,0.125,0,1,1\n"
X = np.array([[0.5, 1, -2, 3], [1.25, 0, 4, -1], [2, 0.125, 0, 1]])
WEIGHTS = get_weights(linear())
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def compute_logits(x):
    return x @ WEIGHTS["w"] + WEIGHTS["b"]


@pytest.fixture(scope="module")
def trainer(compile_model):
    return compile_model(linear(), "--loss", "cross-entropy", "--batch", 2)


@pytest.fixture
def run_on_text(trainer, tmp_path):
    def run_on_text(command, text, *flags, status=0):
        (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return trainer(command, "--data", "t.csv", *flags, status=status, cwd=tmp_path)

    return run_on_text


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").strip(),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", " , ").replace("-", "\u2212"),
        CLEAN.replace("\n", ",\n\n,,,,,\n"),
        CLEAN.replace("1.25", '"+125e-2"').replace("a,", '"a ""one"",\nor so",'),
        "Results, 2024\n\n" + CLEAN,
        GERMAN,
        CLEAN.replace("\n", "\r\r\n"),
        CLEAN.replace(",1,-2", ",True,-2").replace(",0,4", ",FALSE,4"),
        "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
        "Messungen;;;;\n" + GERMAN,
        CLEAN.replace(",0\n", ",ant\n").replace(",1\n", ",bee\n").replace(",2\n", ",cow\n"),
    ],
)
def test_csv_dialects_give_same_result(run_on_text, text):
    result = json.loads(run_on_text("eval", text, "--label", "kind", "--json").stdout)
    assert result["loss"] == pytest.approx(cross_entropy(compute_logits(X), [0, 2, 1]), rel=1e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace(",4,", ",,"), 't.csv:3: error: column "c" is empty'),
        (CLEAN.replace(",4,", ",NaN,"), 't.csv:3: error: column "c" is "NaN"'),
        (
            CLEAN.replace(",4,", ",4kg,"),
            't.csv:3: error: column "c" is "4kg", which is not a number',
        ),
        (CLEAN.replace(",4,", ",\x1b[2J,"), 'column "c" is "\\x1b[2J"'),
        (CLEAN.replace(",2\n", ",two\n"), 't.csv:3: error: column "kind" is "two"'),
        (
            "\n" + CLEAN.replace(",2\n", ",12\n"),
            't.csv:4: error: column "kind" is 12, but the model has 3',
        ),
        (CLEAN.replace(",4,", ","), "t.csv:3: error: the row has 4 cells, but the header has 5"),
        (CLEAN.replace(",4,", ',"4,'), "t.csv:3: error: a quote is opened and never closed"),
        (CLEAN.split("\n", 1)[1], "t.csv:1: error: the first row holds numbers"),
        ("a;b;c;d;kind\n1;2;3;1.500;0\n", 't.csv:2: error: column "d" is "1.500", where the mark'),
        ("a\tb\tc\td\tkind\n1\t2\t3\t1.500\t0\n", 'column "d" is "1.500", where the mark'),
        ('a,b,c,d,kind\n1,"2,5",3,1.500,0\n', 'column "d" is "1.500", where the mark'),
        (CLEAN + "3.75,1.125,2,3,0\n", "t.csv:5: error: the row holds the sums"),
        (CLEAN.replace("kind\n", "kind\n3.75,1.125,2,3,0\n"), "t.csv:2: error: the row holds"),
        ("a,b,c,d,kind\n1,2,3,4,ant\n5,6,7,8,cow\n", "names 2 of the model's 3 classes"),
        ("a,b,c,d,e,kind\n1,2,3,4,5,0\n", 'input "x" takes 4 values, but 5 come'),
        (CLEAN.replace("kind", "Kind"), 'there is no column "kind"'),
        (CLEAN.replace("b,", "a,"), '2 columns are named "a"'),
        ("", "the file has no rows"),
        (b"\xff\xfe\x00\xdd", "t.csv: error: the file has a UTF-16"),
    ],
)
def test_invalid_tables_are_reported(run_on_text, text, message):
    assert message in run_on_text("eval", text, "--label", "kind", status=1).stderr


@pytest.mark.parametrize(("mark", "value"), [("point", 1.5), ("comma", 1500)])
def test_flags_resolve_ambiguities(run_on_text, tmp_path, mark, value):
    run_on_text("predict", "1;2;3;1.500\n", "--no-header", "--decimal", mark, "-o", "y.npy")
    np.testing.assert_allclose(
        np.load(tmp_path / "y.npy"), compute_logits(np.array([[1, 2, 3, value]])), rtol=1e-5
    )


def test_preprocessing_is_saved(run_on_text, tmp_path):
    table = "id,size,colour,kind\n1,10,red,=cmd()\n2,20,green,b\n3,30,blue,c\n"
    flags = ["--label", "kind", "--ignore", "id", "--categorical", "colour", "--standardize"]
    run_on_text("train", table, *flags, "--steps", 0, "-o", "m.onnx")
    sizes = np.linspace(-200, 200, 9)
    reordered = "colour,other,size\n" + "".join(f"green,x,{size}\n" for size in sizes)
    run_on_text("predict", reordered, "--weights", "m.onnx", "-o", "y.csv")

    header, *rows = csv.reader((tmp_path / "y.csv").open())
    expected = compute_logits(
        np.array([[(size - 20) / np.std([10, 20, 30]), 0, 1, 0] for size in sizes])
    )
    assert header == ["class", "y_0", "y_1", "y_2"]
    np.testing.assert_allclose(np.array(rows)[:, 1:].astype(float), expected, atol=1e-5)
    assert [row[0] for row in rows] == [
        ["'=cmd()", "b", "c"][best] for best in expected.argmax(axis=1)
    ]
    assert "'=cmd()" in [row[0] for row in rows]

    failure = run_on_text(
        "predict", "size,colour\n1,pink\n", "--weights", "m.onnx", "-o", "y.csv", status=1
    )
    assert 't.csv:2: error: column "colour" is "pink"' in failure.stderr


def test_statistics_exclude_validation_rows(run_on_text, tmp_path):
    flags = ["--label", "kind", "--standardize", "--valid-split", 0.3, "--no-shuffle"]
    run_on_text("train", CLEAN, *flags, "-o", "m.onnx")
    preprocessing = json.loads(onnx.load(tmp_path / "m.onnx").metadata_props[0].value)
    assert preprocessing["standardization"]["x"]["moments"][0]["mean"] == 0.875


def test_train_warns_about_ids_and_large_values(run_on_text):
    rows = "".join(f"{row},{row % 2 * 50000},{row % 3},1,{row % 3}\n" for row in range(30))
    stderr = run_on_text(
        "train", "n,price,c,d,kind\n" + rows, "--label", "kind", "-o", "m.onnx"
    ).stderr
    assert 'column "n" looks like an id' in stderr and 'values in "price" exceed' in stderr


@pytest.fixture
def predict_text(run_on_text, tmp_path):
    """Asserts that the model receives the rows `expected`."""

    def predict_text(text, expected, *flags):
        run_on_text("predict", text, *flags, "-o", "y.npy")
        actual = np.load(tmp_path / "y.npy")
        np.testing.assert_allclose(actual, compute_logits(np.array(expected)), rtol=1e-5, atol=1e-6)

    return predict_text


def test_only_numeric_columns_determine_decimal_mark(predict_text):
    text = "a;b;c;d;version\n1.125;2;3;4.5;1,2\n2.250;2;3;4;3,4\n"
    predict_text(text, [[1.125, 2, 3, 4.5], [2.25, 2, 3, 4]], "--ignore", "version")


def test_saved_decimal_mark_applies_to_same_dialect(run_on_text, predict_text):
    run_on_text("train", GERMAN, "--label", "kind", "--steps", 0, "-o", "m.onnx")
    predict_text("a;b;c;d\n1.500;2;3;4\n", [[1500, 2, 3, 4]], "--weights", "m.onnx")
    predict_text("a;b;c;d\n1.500;2.5;3;4\n", [[1.5, 2.5, 3, 4]], "--weights", "m.onnx")
    predict_text("a,b,c,d\n1.500,2,3,4\n", [[1.5, 2, 3, 4]], "--weights", "m.onnx")


@pytest.mark.parametrize(("first", "last"), [('"tall', '"short'), ('"', '"'), ('"6 ft', '7"')])
def test_stray_quotes_never_merge_rows(run_on_text, first, last):
    text = f"a,b,remark,c,d\n1,2,{first},3,4\n5,6,none,7,8\n9,1,{last},2,3\n"
    stderr = run_on_text("predict", text, "--ignore", "remark", "-o", "y.npy", status=1).stderr
    assert "t.csv:2: error: a quote is opened" in stderr


def test_multiline_cell_is_one_row(predict_text):
    text = 'a,b,address,c,d\n1,2,"Flat 3, Elm St, Leeds\nYorkshire, UK, LS1",3,4\n'
    predict_text(text, [[1, 2, 3, 4]], "--ignore", "address")


def test_predict_refuses_empty_row_before_other_rows(run_on_text, predict_text):
    predict_text("a,b,c,d\n1,2,3,4\n\n5,6,7,8\n,,,\n", [[1, 2, 3, 4], [5, 6, 7, 8]])
    stderr = run_on_text(
        "predict", "a,b,c,d\n1,2,3,4\n,,,\n5,6,7,8\n", "-o", "y.npy", status=1
    ).stderr
    assert "t.csv:3: error: the row is empty" in stderr


def test_single_integer_column_is_exact_and_keeps_its_rows(compile_model, tmp_path):
    model = build("m (int64[N] id) => (int64[N] y) { y = Neg (id) }")
    trainer = compile_model(model, "--loss", "none")

    def predict(text, status=0):
        (tmp_path / "t.csv").write_text(text)
        return trainer("predict", "--data", "t.csv", "-o", "y.npy", cwd=tmp_path, status=status)

    ids = [2**63 - 1, -(2**53) - 1]
    predict(f",id\n0,{ids[0]}\n1,{ids[1]}\n")
    assert (-np.load(tmp_path / "y.npy")).tolist() == ids
    assert "all its digits" in predict("id\n1.23457E+18\n", status=1).stderr
    for empty in ("", '""'):
        assert "t.csv:3: error" in predict(f"id\n1\n{empty}\n2\n", status=1).stderr


def test_names_with_commas_and_class_named_na(run_on_text, tmp_path):
    text = 'a,"b, cm",c,d,"area, code"\n9,0,0,0,NA\n0,9,0,0,EU\n0,0,9,0,AS\n'
    flags = ["--label", "area, code", "--columns", "a,b, cm,c,d", "-o", "m.onnx"]
    assert '"NA"' in run_on_text("train", text, *flags, status=1).stderr
    run_on_text("train", text, *flags, "--categorical", "area, code", "--epochs", 30, "--lr", 0.05)
    run_on_text("predict", text, "--weights", "m.onnx", "-o", "y.TSV")
    rows = csv.DictReader((tmp_path / "y.TSV").open(), delimiter="\t")
    assert [row["class"] for row in rows] == ["NA", "EU", "AS"]


def test_flags_that_conflict_with_saved_columns_are_refused(run_on_text):
    run_on_text("train", CLEAN, "--label", "kind", "-o", "m.onnx")
    for flags in (["--ignore", "a"], ["--columns", "d,c,b,a"], ["--categorical", "b"]):
        stderr = run_on_text("eval", CLEAN, "--weights", "m.onnx", *flags, status=1).stderr
        assert f"{flags[0]} conflicts with the weights" in stderr
