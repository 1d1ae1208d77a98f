"""Compiles an ONNX file into a library."""

import subprocess
from pathlib import Path

from onnxc.trainer import Error


def compile_model(model: str | Path, library: str | Path, **flags: object) -> Path:
    """Runs the onnxc on PATH. Keywords are its flags; a list repeats one, and True is a bare flag."""
    command = ["onnxc", str(Path(model).absolute()), "--emit=shared", f"--output={library}"]
    for flag, values in flags.items():
        for value in values if isinstance(values, list) else [values]:
            command.append(f"--{flag.replace('_', '-')}" + ("" if value is True else f"={value}"))
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise Error(result.stderr.strip())
    return Path(library)
