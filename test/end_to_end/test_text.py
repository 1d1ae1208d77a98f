"""From a corpus to a language model, and from that to text."""

import gzip
import json
import resource

import numpy as np
import onnx
import pytest
from conftest import ONNXC, ROOT, run
from language_models import WINDOW, build_recurrent, build_transformer, make_inputs, split_windows
from oracle import assert_close
from small_models import build, get_weights, linear

FLAGS = ("--dim", f"length={WINDOW}", "--loss", "cross-entropy", "--batch", 3)
VERSE = "Größe zählt: the quick brown fox\njumps over  the lazy dog ☃\n"


@pytest.fixture(scope="module")
def trainer(compile_model):
    return compile_model(build_transformer(), *FLAGS)


def score(trainer, path, *flags, **options):
    return json.loads(trainer("eval", "--text", path, "--json", *flags, **options).stdout)


def generate(trainer, prompt, count, *flags):
    ids = ",".join(map(str, prompt))
    text = trainer("generate", "--prompt-ids", ids, "--tokens", count, *flags).stdout
    return json.loads(f"[{text}]")


def get_next_logits(trainer, tokens):
    """From a run over the whole window."""
    padded = [*tokens, *[0] * (WINDOW - len(tokens))]
    return trainer.predict(make_inputs([padded]))["logits"][0, len(tokens) - 1]


def test_corpus_windows_are_labelled_with_next_tokens(trainer, tmp_path):
    text = VERSE * 3
    tokens = np.frombuffer(text.encode(), np.uint8)
    expected = trainer.eval(split_windows(tokens))
    np.save(tmp_path / "ids.npy", tokens.astype(">i4"))
    files = {
        "plain": text.encode(),
        "windows": text.replace("\n", "\r\n").encode("utf-8-sig"),
        "unicode": text.encode("utf-16"),
        "zipped": gzip.compress(text.encode()),
        "ids": (tmp_path / "ids.npy").read_bytes(),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
        perplexity = pytest.approx(np.exp(expected["loss"]))
        assert score(trainer, tmp_path / name) == expected | {"perplexity": perplexity}, name
    trainer("train", "--text", tmp_path / "plain", "-o", tmp_path / "trained.onnx")
    trained = onnx.load(tmp_path / "trained.onnx")
    assert_close(get_weights(trained), get_weights(trainer.train(split_windows(tokens))), 0)


def test_inputs_for_past_keys_and_values_are_left_empty(trainer, compile_model, tmp_path):
    data = split_windows(list(VERSE.encode()))
    decoder = compile_model(build_transformer(past=True), *FLAGS)
    trained = decoder.train(data)
    assert trained.graph.input == build_transformer(past=True).graph.input
    assert_close(get_weights(trained), get_weights(trainer.train(data)), 1e-6)
    assert generate(decoder, [1, 2], 9) == generate(trainer, [1, 2], 9)


@pytest.mark.one_target
def test_corpus_may_be_larger_than_memory(trainer, tmp_path):
    limit = 40 << 20
    with (tmp_path / "corpus").open("wb") as file:
        file.write(VERSE.encode() * (limit // len(VERSE)))

    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))

    flags = ("--text", tmp_path / "corpus", "--steps", 2, "--threads", 1)
    long = trainer.path.with_name("long")
    run(ONNXC, long.with_name("model.onnx"), "--dim", "length=256", *FLAGS[2:], "-o", long)
    done = run(long, "train", *flags, "-o", tmp_path / "out.onnx", preexec_fn=limit_memory)
    assert f"{((tmp_path / 'corpus').stat().st_size - 1) // 256} rows" in done.stderr


@pytest.mark.parametrize(
    "model",
    [
        build_transformer(),
        build_transformer(batch=1),
        build_transformer(ending="Softmax"),
        build_recurrent(),
    ],
    ids=["transformer", "one row", "softmax", "recurrent"],
)
def test_kv_cache_matches_full_window(model, compile_model):
    trainer = compile_model(model, *FLAGS)
    for prompt in ([5, 77, 3], list(range(WINDOW + 2))):
        expected, start = list(prompt), max(len(prompt) - WINDOW, 0)
        for _ in range(WINDOW + 2):
            if len(expected) - start > WINDOW:
                start = len(expected) - WINDOW // 2
            expected.append(int(get_next_logits(trainer, expected[start:]).argmax()))
        assert generate(trainer, prompt, WINDOW + 2, "--temperature", 0) == expected
        assert len(set(expected[len(prompt) :])) > 2


def test_token_costs_one_position(tmp_path):
    onnx.save(build_transformer(), tmp_path / "model.onnx")
    flags = ("--dim", "length=37", "--batch", 3, "--loss", "none", "--emit", "mlir")
    decode = run(ONNXC, tmp_path / "model.onnx", *flags).stdout.split("@decode")[1]
    products = [line for line in decode.splitlines() if "layer.matmul" in line]
    assert len(products) == 8 and decode.count("layer.write @kv_cache") == 4
    assert all(line.split("x")[-3].endswith("1") for line in products), products


@pytest.mark.one_target
@pytest.mark.parametrize(("k", "p"), [(256, 1), (3, 1), (256, 0.6), (5, 0.7)])
def test_samples_follow_filtered_distribution(k, p, trainer):
    logits = get_next_logits(trainer, [7]).astype(float) / 0.05
    order = np.argsort(-logits)[:k]
    chances = np.exp(logits[order] - logits.max())
    chances = chances[np.cumsum(chances) - chances < p * chances.sum()]
    expected = np.bincount(order[: len(chances)], chances / chances.sum(), 256)
    flags = ("--temperature", 0.05, "--top-k", k, "--top-p", p)
    draws = [generate(trainer, [7], 1, *flags, "--seed", seed)[1] for seed in range(200)]
    assert expected.max() < 0.9 and expected[draws].all()
    np.testing.assert_allclose(np.bincount(draws, minlength=256) / 200, expected, atol=0.11)


def test_generation_honours_seed_and_stop_token(trainer):
    tokens = generate(trainer, [1], 9, "--seed", 4)
    assert tokens == generate(trainer, [1], 9, "--seed", 4) != generate(trainer, [1], 9)
    assert generate(trainer, [1], 9, "--seed", 4, "--stop", tokens[5]) == tokens[:5]
    text = run("sh", "-c", '"$0" generate --prompt é --tokens 5 | od -An -tu1', trainer.path).stdout
    assert list(map(int, text.split())) == [*generate(trainer, "é".encode(), 5), ord("\n")]


@pytest.mark.one_target
@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_trained_tokenizer_is_saved_with_model(kind, compile_model, tmp_path):
    corpus, pieces, trained = ROOT / "LICENSE", tmp_path / "pieces.model", tmp_path / "trained.onnx"
    run(ONNXC, "tokenizer", corpus, "--vocabulary", 400, "--kind", kind, "-o", pieces)
    trainer = compile_model(build_transformer(400), *FLAGS, "--tokenizer", pieces)
    assert "sentencepiece" in run("ldd", trainer.path).stdout
    assert trainer("generate", "--prompt", VERSE, "--tokens", 0).stdout == VERSE + "\n"

    (tmp_path / "phrase").write_text(
        "".join("the terms of this License ☃" + "\n" * (n % 5) for n in range(60))
    )
    flags = ("--steps", 600, "--schedule", "cosine", "--lr", 0.03, "-o", trained)
    rows = int(trainer("train", "--text", tmp_path / "phrase", *flags).stderr.split(" rows")[0])
    assert rows * WINDOW < (tmp_path / "phrase").stat().st_size * 0.6
    again = compile_model(trained, *FLAGS)
    text = again("generate", "--prompt", "the terms of", "--temperature", 0, "--tokens", 30).stdout
    assert text.startswith("the terms of this License ☃")


@pytest.mark.parametrize("mixing", ["random", "zero"])
def test_model_that_can_read_later_tokens_is_refused(mixing, compile_model, tmp_path):
    graph = """m (int64[N, 6] ids) => (float[N, 6, 256] logits) {
        words = Gather (table, ids)
        context = MatMul (mixing, words)
        both = Add (words, context)
        logits = MatMul (both, head)
    }"""
    model = build(graph, mixing=(6, 6), table=(256, 4), head=(4, 256))
    if mixing == "zero":
        model.graph.initializer[0].raw_data = bytes(6 * 6 * 4)
    trainer = compile_model(model, "--loss", "cross-entropy", "--batch", 2, "--train", "mixing")
    (tmp_path / "corpus").write_text(VERSE)
    flags = ("-o", tmp_path / "m.onnx")
    failure = trainer("train", "--text", tmp_path / "corpus", *flags, status=1)
    assert "not causal" in failure.stderr
    data = {"ids": np.arange(18).reshape(3, 6)}
    assert "not causal" in trainer.on("train", data, "--shift-labels", *flags, status=1).stderr


@pytest.mark.one_target
def test_bytes_are_tokens_of_larger_vocabulary_only_on_request(compile_model, tmp_path):
    (tmp_path / "corpus").write_text(VERSE)
    failure = compile_model(build_transformer(300), *FLAGS)(
        "eval", "--text", tmp_path / "corpus", status=1
    )
    assert "--tokenizer bytes" in failure.stderr
    trainer = compile_model(build_transformer(300), *FLAGS, "--tokenizer", "bytes")
    expected = trainer.eval(split_windows(list(VERSE.encode())))["loss"]
    assert score(trainer, tmp_path / "corpus")["loss"] == expected
    assert "sentencepiece" not in run("ldd", trainer.path).stdout


@pytest.mark.one_target
def test_foreign_tokenizer_must_have_size_of_vocabulary(tmp_path):
    own, foreign = tmp_path / "own.model", tmp_path / "foreign.model"
    run(ONNXC, "tokenizer", ROOT / "LICENSE", "--vocabulary", 400, "-o", own)
    foreign.write_bytes(own.read_bytes() + b"\x12\x03\x0a\x01x")  # trainer_spec { input: "x" }

    def compile_with(tokenizer, vocabulary, *flags, status=0):
        onnx.save(build_transformer(vocabulary), tmp_path / "model.onnx")
        flags = (*FLAGS, "--tokenizer", tokenizer, "--emit", "mlir", *flags)
        return run(ONNXC, tmp_path / "model.onnx", *flags, status=status).stderr

    assert "400 pieces but the model has 402" in compile_with(foreign, 402, status=1)
    compile_with(foreign, 402, "--tokenizer-ids-match")
    compile_with(foreign, 400)
    compile_with(own, 402)


@pytest.mark.one_target
def test_invalid_arguments_are_reported(trainer, compile_model, tmp_path):
    def get_error_message(content, program=trainer):
        (tmp_path / "corpus").write_bytes(content)
        return program("eval", "--text", tmp_path / "corpus", status=1).stderr

    assert "sentencepiece" not in run("ldd", trainer.path).stdout
    assert "the corpus has 5 tokens, but one window of 12 needs 13" in get_error_message(b"short")
    assert "neither text nor" in get_error_message(bytes(99))
    assert "text needs a model from" in get_error_message(
        b"words", compile_model(linear(), "--loss", "mse")
    )
    np.save(tmp_path / "ids.npy", [0] * 20 + [256] + [0] * 20)
    assert "token 20 is 256" in get_error_message((tmp_path / "ids.npy").read_bytes())
    np.save(tmp_path / "ids.npy", np.tile([5, 6, 7, 0, 0, 0], (9, 1)))
    assert "padded with token 0" in get_error_message((tmp_path / "ids.npy").read_bytes())
    assert "the token 999" in trainer("generate", "--prompt-ids", 999, status=1).stderr

    model, corpus = trainer.path.with_name("model.onnx"), ROOT / "LICENSE"
    flags = ("--tokenizer", corpus, "-o", tmp_path / "out")
    assert "not a SentencePiece model" in run(ONNXC, model, *FLAGS, *flags, status=1).stderr
    flags = ("--vocabulary", 9000, "-o", tmp_path / "out")
    assert "vocabulary of 9000 tokens" in run(ONNXC, "tokenizer", corpus, *flags, status=1).stderr


@pytest.mark.parametrize(
    ("batch", "length"), [(4, 128), pytest.param(2, 384, marks=pytest.mark.one_target)]
)
def test_large_vocabulary_is_chunked(batch, length, compile_model):
    """A batch of one row is too small to split into chunks, so it gives the reference."""
    vocabulary = 4099
    model = build_transformer(vocabulary)
    flags = ("--dim", f"length={length}", "--loss", "cross-entropy", "--optimizer", "sgd")
    trainer = compile_model(model, *flags, "--batch", batch)
    code = run(
        ONNXC, trainer.path.with_name("model.onnx"), *flags, "--batch", batch, "--emit", "mlir"
    )
    step = code.stdout.split('@"step')[1].split("func.func")[0]
    assert f"x{vocabulary}xf32" in step and f"{batch * length}x{vocabulary}" not in step
    assert f"{batch}x{length}x{vocabulary}" not in step

    whole = compile_model(model, *flags, "--batch", 1)
    rows = 2 * batch - 1
    data = split_windows(
        np.random.default_rng(0).integers(0, vocabulary, rows * length + 1), length
    )
    data["target"] = np.where(data["target"] % 5 == 0, -100, data["target"])
    expected = whole.grad(data)
    assert_close(trainer.grad(data), expected, 1e-4)
    assert trainer.eval(data)["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    expected = whole.grad({name: array[:batch] for name, array in data.items()})
    before = get_weights(model)
    after = get_weights(trainer.train(data, "--steps", 1, "--no-shuffle", "--lr", 10))
    assert_close(expected, {name: (before[name] - after[name]) / 10 for name in before}, 1e-4)


@pytest.mark.one_target
def test_large_tied_table_is_read_trained_and_saved_in_its_panels(compile_model):
    graph = """m (int64[batch, 64] input_ids) => (float[batch, 64, 4099] logits) {
        words = Gather (table, input_ids)
        turned = Mul (words, scale)
        head = Transpose (table)
        logits = MatMul (turned, head)
    }"""
    model = build(graph, table=(4099, 512), scale=(512,))
    table, scale = (get_weights(model)[name].astype(float) for name in ("table", "scale"))
    ids, labels = np.random.default_rng(0).integers(0, 4099, (2, 256))
    logits = table[ids] * scale @ table.T
    errors = np.exp(logits - logits.max(1, keepdims=True))
    errors = (errors / errors.sum(1, keepdims=True) - np.eye(4099)[labels]) / 256
    expected = {
        "table": errors.T @ (table[ids] * scale),
        "scale": (errors @ table * table[ids]).sum(0),
    }
    np.add.at(expected["table"], ids, errors @ table * scale)

    trainer = compile_model(model, "--loss", "cross-entropy", "--optimizer", "sgd", "--batch", 4)
    data = {"input_ids": ids.reshape(4, 64), "target": labels.reshape(4, 64)}
    after = get_weights(trainer.train(data, "--steps", 1, "--lr", 100))
    moved = {"table": (table - after["table"]) / 100, "scale": (scale - after["scale"]) / 100}
    assert_close(moved, expected, 1e-4)
    assert generate(trainer, ids[:1], 1, "--temperature", 0)[1] == logits[0].argmax()
