"""Builds each language's package, and trains a model through it. Run by tools/dev test-bindings.

With -s, it prints what a step on one row takes through each.
"""

import shutil
import timeit

import numpy as np
import onnx
import onnxc
import pytest
from conftest import ONNXC, ROOT, run
from onnx.reference import ReferenceEvaluator
from small_models import build

pytestmark = pytest.mark.bindings
BINDINGS, PROGRAMS = ROOT / "runtime/bindings", ROOT / "test/bindings"
JAVA = ["java", "-ea", "--enable-native-access=ALL-UNNAMED"]


@pytest.fixture(scope="module")
def jar(tmp_path_factory):
    directory = tmp_path_factory.mktemp("java")
    run("javac", "--release", 22, "-d", directory / "classes", *(BINDINGS / "java").rglob("*.java"))
    run("jar", "--create", "--file", directory / "onnxc.jar", "-C", directory / "classes", ".")
    return directory / "onnxc.jar"


@pytest.fixture(scope="module")
def external(library):
    directory = library.parent
    return onnxc.compile_model(
        directory / "mlp.onnx", directory / "libexternal.so", loss="external", batch=8
    )


@pytest.fixture(scope="module")
def report_time(library):
    """Prints what a step takes, beside what it takes from C."""
    program = library.with_name("time")
    flags = ["-O2", f"-I{library.parent}", f"-Wl,-rpath,{library.parent}", "-o", program]
    run("clang", PROGRAMS / "time.c", library, *flags)

    def report_time(language, microseconds):
        from_c = float(run(program).stdout)
        print(f"{language}: {microseconds:.2f} us, C: {from_c:.2f} us")

    return report_time


def compile_sequence_library(directory):
    graph = """m (int64[N, length] input_ids, int64[N, length] attention_mask)
               => (float[N, length, 3] y) {
        masked = Mul (input_ids, attention_mask)
        y = Gather (table, masked)
    }"""
    model, library = directory / "sequences.onnx", directory / "libsequences.so"
    onnx.save(build(graph, table=(4, 3)), model)
    return onnxc.compile_model(model, library, loss="cross-entropy", dim="length=2", cpu="native")


def assert_trains(library, external, directory, *command):
    """Returns what the program printed."""
    sequences = compile_sequence_library(directory)
    printed = run(*command, library, directory / "trained.onnx", external, sequences).stdout
    x = np.array([[5, 0, 0, 1], [0, 5, 0, 1], [0, 0, 5, 1]], np.float32)
    [scores] = ReferenceEvaluator(str(directory / "trained.onnx")).run(None, {"x": x})
    assert scores.argmax(axis=1).tolist() == [2, 0, 1]
    return printed


def from_source(directory, loss):
    source = directory / f"{loss}.cpp"
    run(ONNXC, directory / "mlp.onnx", "--loss", loss, "--batch", 8, "--emit", "cpp", "-o", source)
    run("clang++", "-O1", "-shared", "-fPIC", source, "-o", source.with_suffix(".so"))
    return source.with_suffix(".so")


def test_python(library, report_time):
    trainer = onnxc.Trainer(library)
    x, label = np.array([[5, 0, 0, 1]], np.float32), np.array([2])
    first = trainer.step(x, label)
    rounds = timeit.repeat(lambda: trainer.step(x, label), number=1000, repeat=100)
    report_time("Python", 1e3 * min(rounds))
    assert trainer.step(x, label) < first / 10


def test_java(library, external, jar, report_time, tmp_path):
    command = [*JAVA, "-cp", jar, PROGRAMS / "Train.java"]
    report_time("Java", float(assert_trains(library, external, tmp_path, *command)))


def test_kotlin(library, jar, tmp_path):
    example = tmp_path / "online.jar"
    run(
        "kotlinc", ROOT / "examples/online/Online.kt", "-cp", jar, "-include-runtime", "-d", example
    )
    assert "rule 1" in run(*JAVA, "-cp", f"{jar}:{example}", "OnlineKt", library).stdout


@pytest.mark.parametrize("language", ["csharp", "fsharp"])
def test_dotnet(library, external, report_time, tmp_path, language):
    package = shutil.copytree(BINDINGS / "dotnet", tmp_path / "package")
    program = shutil.copytree(PROGRAMS / language, tmp_path / "program")
    local = ["--source", tmp_path, "--disable-build-servers"]
    environment = {"NUGET_PACKAGES": str(tmp_path / "cache")}
    run("dotnet", "pack", package, "--output", tmp_path, *local, env=environment)
    run("dotnet", "build", program, "--output", tmp_path / "bin", *local, env=environment)
    printed = assert_trains(library, external, tmp_path, "dotnet", tmp_path / "bin/Train.dll")
    if language == "csharp":
        report_time("C#", float(printed))
        # As on Windows, where the library is built from source.
        sources = [from_source(library.parent, loss) for loss in ["cross-entropy", "external"]]
        assert_trains(*sources, tmp_path, "dotnet", tmp_path / "bin/Train.dll")


def test_ocaml(library, external, report_time, tmp_path):
    shutil.copytree(PROGRAMS / "ocaml", tmp_path, dirs_exist_ok=True)
    shutil.copytree(BINDINGS / "ocaml", tmp_path / "onnxc")
    run("dune", "build", "--root", tmp_path)
    program = tmp_path / "_build/default/train.exe"
    report_time("OCaml", float(assert_trains(library, external, tmp_path, program)))
