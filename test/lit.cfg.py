"""Tells lit to run the RUN lines of .mlir and .onnxtxt files with the built tools on PATH."""

import os
from pathlib import Path

import lit.formats

tests = Path(__file__).parent
build = Path(os.environ.get("ONNXC_BUILD", tests.parent / "build"))

config.name = "onnxc"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".onnxtxt"]
config.excludes = ["Inputs", "end_to_end", "fuzz"]
config.test_source_root = str(tests)
config.test_exec_root = str(build / "test")
config.environment["PATH"] = f"{build / 'bin'}{os.pathsep}{os.environ['PATH']}"
