"""What any installed onnxc must be able to do."""

import re
import shutil

import numpy as np
import onnx
from conftest import ROOT, run
from language_models import build_transformer
from small_models import make_labelled_data, mlp


def check_installed(prefix, directory):
    """Uses the tree at `prefix` as a user would, in a new `directory`."""
    project = shutil.copytree(ROOT / "examples/cartpole", directory)
    onnxc, bare = prefix / "bin/onnxc", {"cwd": project, "env": {"PATH": "", "LD_LIBRARY_PATH": ""}}
    onnx.save(mlp(), project / "model.onnx")
    np.savez(project / "data.npz", **make_labelled_data())
    run(onnxc, "model.onnx", "-o", "trainer", **bare)
    run("./trainer", "train", "--data", "data.npz", "-o", "trained.onnx", **bare)
    onnx.checker.check_model(project / "trained.onnx")

    onnx.save(build_transformer(400), project / "language.onnx")
    run(onnxc, "tokenizer", ROOT / "LICENSE", "--vocabulary", 400, "-o", "pieces", **bare)
    run(
        onnxc, "language.onnx", "--dim", "length=8", "--tokenizer", "pieces", "-o", "writer", **bare
    )
    assert run("./writer", "generate", "--prompt", "The", **bare).stdout.startswith("The")
    loaded = re.findall(r"=> (\S+)", run("ldd", onnxc, project / "writer").stdout)
    assert all(path.startswith((str(prefix), "/lib", "/usr/lib")) for path in loaded), loaded

    settings = [f"-DCMAKE_PREFIX_PATH={prefix}", "-DCMAKE_CXX_COMPILER=clang++"]
    run("cmake", "-B", "build", "-G", "Ninja", *settings, cwd=project)
    run("ninja", "-C", project / "build")
    run(project / "build/cartpole", cwd=project)
    assert len(onnx.load(project / "balanced.onnx").graph.initializer) == 6
    (project / "policy.onnxtxt").touch()
    assert "Compiling the model" in run("ninja", "-C", project / "build", "policy_compile").stdout
