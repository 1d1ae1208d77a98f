"""Train models that onnxc compiled, from NumPy."""

from onnxc.compiler import compile_model
from onnxc.export import export_torch
from onnxc.trainer import Error, Role, Score, Tensor, Trainer

__all__ = ["Error", "Role", "Score", "Tensor", "Trainer", "compile_model", "export_torch"]
