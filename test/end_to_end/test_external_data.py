"""Weights in files beside a model: reading them, writing them, and keeping them in their directory."""

import os
import resource
import signal

import numpy as np
import onnx
import onnxc
import pytest
from conftest import ONNXC, run
from oracle import assert_close
from small_models import get_weights, make_labelled_data, mlp

DATA = make_labelled_data()
FLAGS = ("--loss", "cross-entropy")


def model():
    return mlp(hidden=300)


def save_externally(directory, location="weights.bin"):
    (directory / location).parent.mkdir(exist_ok=True, parents=True)
    options = {"save_as_external_data": True, "location": location, "size_threshold": 0}
    onnx.save(model(), directory / "model.onnx", **options)
    return directory / "model.onnx"


def get_error_message(path):
    done = run(ONNXC, path, "-o", path.with_name("trainer"), status=1)
    assert not path.with_name("trainer").exists()
    return done.stderr


def read_contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture(scope="module")
def external_model(compile_model):
    return compile_model(model(), *FLAGS, "--external-data")


def test_model_that_fits_is_written_back_as_one_file(tmp_path, compile_model, external_model):
    trainer = compile_model(save_externally(tmp_path, "inner/weights.bin"), *FLAGS)
    assert_close(get_weights(trainer.train(DATA)), get_weights(external_model.train(DATA)), 0)
    assert not list(trainer.path.parent.glob("*.data"))


def test_model_with_external_data_round_trips(external_model, compile_model, tmp_path):
    path = tmp_path / "a b.onnx"
    external_model.on("train", DATA, "--scale", "x=0.5", "--lr", 0.1, "-o", path)
    assert sorted(read_contents(tmp_path)) == ["a b.onnx", "a b.onnx.data"]
    assert path.stat().st_size < 1000
    onnx.checker.check_model(path)
    expected = compile_model(path, *FLAGS).eval(DATA)
    assert external_model.eval(DATA, "--weights", path) == expected != external_model.eval(DATA)


def test_saving_replaces_models_own_data_and_no_other(external_model, tmp_path):
    path = tmp_path / "m.onnx"
    external_model.on("train", DATA, "-o", path)
    kept = path.rename(tmp_path / "kept.onnx")
    before = external_model.eval(DATA, "--weights", kept)
    for _ in range(3):
        external_model.on("train", DATA, "--epochs", 2, "-o", path)
    assert len(read_contents(tmp_path)) == 4 and "m.onnx.data" in read_contents(tmp_path)
    assert (
        external_model.eval(DATA, "--weights", kept)
        == before
        != external_model.eval(DATA, "--weights", path)
    )


def test_copy_of_replaced_model_never_finds_other_weights(external_model, tmp_path):
    path, names = tmp_path / "m.onnx", set()
    for epochs in range(1, 5):
        external_model.on("train", DATA, "--epochs", epochs, "-o", path)
        names |= set(read_contents(tmp_path)) - {"m.onnx"}
    assert len(names) == 4


@pytest.mark.parametrize("too_large", ["the data", "the model"])
def test_failed_save_keeps_existing_files(too_large, compile_model, tmp_path):
    described = model()
    described.doc_string = "a long description " * 2000
    trainer = compile_model(described, *FLAGS, "--external-data")
    trainer.on("train", DATA, "-o", tmp_path / "m.onnx")
    before = read_contents(tmp_path)

    def limit_file_size():
        size = len(before["m.onnx.data"]) + (1 if too_large == "the model" else -1)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    flags = ("--epochs", 2, "-o", tmp_path / "m.onnx")
    done = trainer.on("train", DATA, *flags, status=1, preexec_fn=limit_file_size)
    assert "cannot write" in done.stderr and read_contents(tmp_path) == before


def test_library_round_trips_external_data(tmp_path):
    onnx.save(model(), tmp_path / "model.onnx")
    flags = (*FLAGS, "--external-data", "--emit", "shared", "--cpu", "native")
    run(ONNXC, tmp_path / "model.onnx", *flags, "-o", tmp_path / "libparted.so")
    first, second = (onnxc.Trainer(tmp_path / "libparted.so") for _ in range(2))
    first.step(DATA["x"], DATA["target"])
    first.save_onnx(tmp_path / "saved.onnx")
    second.load_weights(tmp_path / "saved.onnx")
    np.testing.assert_array_equal(second.read("w"), first.read("w"))
    np.testing.assert_array_equal(
        get_weights(onnx.load(tmp_path / "saved.onnx"))["w"], first.read("w")
    )


def test_external_data_must_be_complete_and_is_not_overwritten(tmp_path):
    path = save_externally(tmp_path)
    assert "overwrite" in run(ONNXC, path, "-o", tmp_path / "weights.bin", status=1).stderr
    (tmp_path / "weights.bin").write_bytes(bytes(20))
    assert 'initializer "b": cannot read 1200 bytes at offset 4800' in get_error_message(path)
    (tmp_path / "weights.bin").unlink()
    assert "cannot read the data file" in get_error_message(path)
    os.mkfifo(tmp_path / "weights.bin")
    assert "cannot read the data file" in get_error_message(path)


@pytest.mark.parametrize(
    "location",
    ["../weights.bin", "a/../../weights.bin", "{}/weights.bin", "link", "up/weights.bin"],
)
def test_external_data_must_be_in_models_directory(location, tmp_path):
    stored = onnx.load(save_externally(tmp_path), load_external_data=False)
    stored.graph.initializer[0].external_data[0].value = location.format(tmp_path)
    inner = tmp_path / "inner"
    inner.mkdir()
    (inner / "link").symlink_to("../weights.bin")
    (inner / "up").symlink_to("..")
    (inner / "model.onnx").write_bytes(stored.SerializeToString())
    assert "outside the model's directory" in get_error_message(inner / "model.onnx")


@pytest.mark.one_target
def test_weights_must_be_in_models_directory_too(external_model, tmp_path):
    external_model.on("train", DATA, "-o", tmp_path / "m.onnx")
    (tmp_path / "inner").mkdir()
    moved = (tmp_path / "m.onnx").rename(tmp_path / "inner/m.onnx")
    (tmp_path / "inner/m.onnx.data").symlink_to("../m.onnx.data")
    assert (
        "outside the model's"
        in external_model.on("eval", DATA, "--weights", moved, status=1).stderr
    )


def test_symlinked_download_cache_is_accepted(tmp_path):
    save_externally(tmp_path / "blobs")
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / "snapshot").mkdir(exist_ok=True)
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / name[::-1])
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{name[::-1]}")
    assert "2403" in run(ONNXC, "inspect", "model.onnx", cwd=tmp_path / "snapshot").stdout


def test_cmake_compiles_again_when_data_changes(tmp_path):
    project = tmp_path / "a project"
    data = save_externally(project, "at 12:30.bin").with_name("at 12:30.bin")
    (project / "CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.25)
        project(example C)
        find_package(onnxc REQUIRED)
        onnxc_add_trainer(net MODEL model.onnx LOSS mse CPU native SHARED)
        add_custom_target(everything ALL)
        add_dependencies(everything net)""")
    settings = [f"-DCMAKE_PREFIX_PATH={ONNXC.parents[1]}", "-DCMAKE_C_COMPILER=clang"]
    run("cmake", "-S", project, "-B", project / "build", "-G", "Ninja", *settings)

    def is_rebuilt():
        return "Compiling the model" in run("cmake", "--build", project / "build").stdout

    assert is_rebuilt() and not is_rebuilt()
    data.write_bytes(bytes(data.stat().st_size))
    assert is_rebuilt()
    assert not onnxc.Trainer(project / "build/net.onnxc/libnet.so").read("w").any()
