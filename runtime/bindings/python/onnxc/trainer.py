"""The C API of a compiled library, through ctypes."""

import ctypes
import enum
import functools
import hashlib
import mmap
import os
import tempfile
import weakref
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

API_VERSION = 2
WEIGHTS, CHECKPOINT = 0, 1
DTYPES = [np.dtype(np.float32), np.dtype(np.int64), np.dtype(np.bool_)]


class Error(Exception):
    """A call failed, and changed nothing."""


class Role(enum.IntEnum):
    INPUT = 0
    TARGET = 1
    OUTPUT = 2
    PARAMETER = 3
    FROZEN = 4
    STATISTIC = 5
    OPTIMIZER_STATE = 6
    HYPERPARAMETER = 7
    GRADIENT = 8


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Score(NamedTuple):
    loss: float
    accuracy: float


class _Description(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("shape", POINTER(c_int64)),
        ("rank", c_size_t),
        ("bytes", c_size_t),
        ("type", c_int),
    )


class _Library:
    """A loaded library. Copies share it, and a pickle holds its contents."""

    def __init__(self, contents: bytes) -> None:
        # The loader caches by path, and would miss that a library has been compiled again.
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, f"libonnxc-{len(_libraries)}.so")
            path.write_bytes(contents)
            self.functions = ctypes.CDLL(str(path))
            with path.open("rb") as file:
                self._contents = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if self.functions.onnxc_api_version() != API_VERSION:
            raise Error("the library was compiled by another version of onnxc")
        self.functions.onnxc_last_error.restype = c_char_p

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Library":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_contents, (bytes(self._contents),)


_libraries: dict[bytes, _Library] = {}


def _load_contents(contents: bytes) -> _Library:
    digest = hashlib.sha256(contents).digest()
    if digest not in _libraries:
        _libraries[digest] = _Library(contents)
    return _libraries[digest]


@functools.cache
def _load_file(path: str, version: tuple[int, int, int]) -> _Library:
    return _load_contents(Path(path).read_bytes())


def _convert_array(values: ArrayLike, tensor: Tensor, first_axis: int) -> NDArray[Any]:
    """Rejects what a size check would accept: a transposed array, or floats as labels."""
    array = np.asarray(values, order="C")
    actual, expected = array.shape[first_axis:], tensor.shape[first_axis:]
    if actual == expected and array.dtype is tensor.dtype:
        return array
    if actual != expected and [n for n in actual if n != 1] != [n for n in expected if n != 1]:
        message = f'"{tensor.name}" has shape {array.shape}, but the model takes {tensor.shape}'
        if tensor.dtype != np.float32 and len(actual) == len(expected) == 1:
            message += "; sequences must share one length, which may be below --dim only in a model with an attention_mask"
        raise Error(message)
    return array.astype(tensor.dtype, casting="same_kind", copy=False)


def _get_address(array: NDArray[Any]) -> int:
    try:  # Three times as fast as `array.ctypes`, but needs a writable, non-empty array.
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))
    except (TypeError, ValueError):
        return array.ctypes.data


class Trainer:
    """One set of weights and optimizer state, for one thread at a time. Arrays are rows first."""

    def __init__(
        self, library: str | Path, *, threads: int = 1, seed: int = 0, **hyperparameters: float
    ) -> None:
        status = os.stat(library)
        version = (status.st_dev, status.st_ino, status.st_mtime_ns)
        self._create_instance(_load_file(os.fspath(library), version), threads, seed)
        self.set(**hyperparameters)

    def __getstate__(self) -> dict[str, Any]:
        """A copy gets its own instance, with the weights, optimizer state and gradients."""
        saved = (c_size_t * 2)()
        self._check_status(self._c.onnxc_save_memory(self._handle, CHECKPOINT, saved))
        gradients = {name: self.read(name, Role.GRADIENT) for name in self._tensors[Role.GRADIENT]}
        return {
            "library": self._library,
            "threads": self._threads,
            "checkpoint": bytes((ctypes.c_char * saved[1]).from_address(saved[0])),
            # `write` rejects values that are not finite, and so would `update`.
            "gradients": {
                name: values
                for name, values in gradients.items()
                if values.any() and np.isfinite(values).all()
            },
            "attributes": {
                name: value for name, value in vars(self).items() if name not in self._own_names
            },
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._create_instance(state["library"], state["threads"], seed=0)
        checkpoint = state["checkpoint"]
        size = c_size_t(len(checkpoint))
        self._check_status(self._c.onnxc_load_memory(self._handle, CHECKPOINT, checkpoint, size))
        for name, gradient in state["gradients"].items():
            self.write(name, gradient, Role.GRADIENT)
        vars(self).update(state["attributes"])

    def _create_instance(self, library: _Library, threads: int, seed: int) -> None:
        other_names = set(vars(self))
        self._library, self._threads = library, threads
        self._c = library.functions
        self._model = byref(ctypes.c_char.in_dll(self._c, "onnxc_model"))
        self._handle = c_void_p()
        options = (c_int64 * 4)(threads, seed)
        self._check_status(self._c.onnxc_create(self._model, options, byref(self._handle)))
        weakref.finalize(self, self._c.onnxc_destroy, self._handle)

        self.batch: int = self._c.onnxc_batch(self._model)
        self._tensors = {role: self._describe_tensors(role) for role in Role}
        self._inputs = list(self._tensors[Role.INPUT].values())
        self._outputs = list(self._tensors[Role.OUTPUT].values())
        self._targets = list(self._tensors[Role.TARGET].values())
        self._examples = self._inputs + self._targets
        self._length_axes = self._find_length_axes()
        self._length = 0  # Of the latest call's sequences.
        self._buffers = (c_size_t * (2 * len(self._examples + self._outputs)))()
        self._score = (c_float * 2)()
        self._own_names: frozenset[str] = frozenset({*vars(self), "_own_names"} - other_names)

    def step(self, *inputs_and_target: ArrayLike) -> float:
        """Trains on 1 to `batch` rows, and returns their loss before the update."""
        self._call_function(
            self._c.onnxc_step, self._convert_arrays(inputs_and_target, self._examples)
        )
        return float(self._score[0])

    def evaluate(self, *inputs_and_target: ArrayLike) -> Score:
        self._call_function(
            self._c.onnxc_evaluate, self._convert_arrays(inputs_and_target, self._examples)
        )
        return Score(*self._score)

    def gradients(self, *inputs_and_target: ArrayLike) -> dict[str, NDArray[Any]]:
        self._call_function(
            self._c.onnxc_gradients, self._convert_arrays(inputs_and_target, self._examples)
        )
        return {name: self.read(name, Role.GRADIENT) for name in self._tensors[Role.GRADIENT]}

    def predict(self, *inputs: ArrayLike) -> dict[str, NDArray[Any]]:
        return self._call_with_outputs(
            self._c.onnxc_predict, self._convert_arrays(inputs, self._inputs), self._outputs
        )

    def forward(self, *inputs: ArrayLike) -> dict[str, NDArray[Any]]:
        """For `loss="external"`: the outputs in training mode, which `backward` then refers to."""
        return self._call_with_outputs(
            self._c.onnxc_forward, self._convert_arrays(inputs, self._inputs), self._outputs
        )

    def backward(self, *output_gradients: ArrayLike) -> dict[str, NDArray[Any]]:
        """Adds to the parameters' gradients, and returns those of the float inputs."""
        arrays = self._convert_arrays(output_gradients, self._targets)
        float_inputs = [tensor for tensor in self._inputs if tensor.dtype == np.float32]
        return self._call_with_outputs(self._c.onnxc_backward, arrays, float_inputs)

    def update(self) -> None:
        """Applies the accumulated gradients, and clears them."""
        self._check_status(self._c.onnxc_update(self._handle))

    def zero_gradients(self) -> None:
        self._check_status(self._c.onnxc_zero_gradients(self._handle))

    def tensors(self, role: Role = Role.PARAMETER) -> list[Tensor]:
        return list(self._tensors[role].values())

    def read(self, name: str, role: Role = Role.PARAMETER) -> NDArray[Any]:
        tensor = self._tensors[role][name]
        values = np.empty(tensor.shape, tensor.dtype)
        self._transfer_tensor(self._c.onnxc_read, role, name, values)
        return values

    def write(self, name: str, values: ArrayLike, role: Role = Role.PARAMETER) -> None:
        self._transfer_tensor(
            self._c.onnxc_write, role, name, _convert_array(values, self._tensors[role][name], 0)
        )

    def set(self, **hyperparameters: float) -> None:
        for name, value in hyperparameters.items():
            self.write(name, value, Role.HYPERPARAMETER)

    def blend(self, source: "Trainer", fraction: float) -> None:
        """Moves each weight this fraction of the way to `source`'s."""
        self._check_status(self._c.onnxc_blend(self._handle, source._handle, c_float(fraction)))

    def save_onnx(self, path: str | Path) -> None:
        self._check_status(self._c.onnxc_save(self._handle, WEIGHTS, os.fsencode(path)))

    def load_weights(self, path: str | Path) -> None:
        self._check_status(self._c.onnxc_load(self._handle, WEIGHTS, os.fsencode(path)))

    def save_checkpoint(self, path: str | Path) -> None:
        self._check_status(self._c.onnxc_save(self._handle, CHECKPOINT, os.fsencode(path)))

    def load_checkpoint(self, path: str | Path) -> None:
        self._check_status(self._c.onnxc_load(self._handle, CHECKPOINT, os.fsencode(path)))

    def _check_status(self, status: int) -> None:
        if status:
            raise Error(self._c.onnxc_last_error().decode(errors="replace"))

    def _describe_tensors(self, role: Role) -> dict[str, Tensor]:
        tensors, found = {}, _Description()
        for index in range(self._c.onnxc_tensor_count(self._model, role)):
            self._check_status(
                self._c.onnxc_describe(self._model, role, c_size_t(index), byref(found))
            )
            name = found.name.decode()
            tensors[name] = Tensor(name, tuple(found.shape[: found.rank]), DTYPES[found.type])
        return tensors

    def _find_length_axes(self) -> dict[Tensor, int]:
        if not hasattr(self._c, "onnxc_length_axis"):  # Earlier releases lack it.
            return {}
        return {
            tensor: axis
            for role in (Role.INPUT, Role.TARGET, Role.OUTPUT)
            for name, tensor in self._tensors[role].items()
            if (axis := self._c.onnxc_length_axis(self._model, role, name.encode()))
        }

    def _set_length(self, values: Sequence[ArrayLike], tensors: list[Tensor]) -> None:
        """Takes the length from the first array that has one."""
        for array, tensor in zip(values, tensors, strict=True):
            if axis := self._length_axes.get(tensor):
                shape, max_length = np.shape(array), tensor.shape[axis]
                length = shape[axis] if len(shape) == len(tensor.shape) else max_length
                if length > max_length:
                    raise Error(
                        f'"{tensor.name}" has length {length}, but the model takes at most '
                        f"{max_length}; truncate the sequences, or compile with a larger --dim"
                    )
                self._check_status(self._c.onnxc_set_length(self._handle, c_int64(length)))
                self._length = length
                return

    def _apply_length(self, tensors: list[Tensor]) -> list[Tensor]:
        def shorten_tensor(tensor: Tensor) -> Tensor:
            if not (axis := self._length_axes.get(tensor)):
                return tensor
            shape = (*tensor.shape[:axis], self._length, *tensor.shape[axis + 1 :])
            return tensor._replace(shape=shape)

        return list(map(shorten_tensor, tensors))

    def _convert_arrays(
        self, values: Sequence[ArrayLike], tensors: list[Tensor]
    ) -> list[NDArray[Any]]:
        if len(values) != len(tensors):
            raise Error(f"the call takes {len(tensors)} arrays, not {len(values)}")
        if self._length_axes:
            self._set_length(values, tensors)
            tensors = self._apply_length(tensors)
        first_axis = 1 if self.batch else 0
        return [_convert_array(values[i], tensor, first_axis) for i, tensor in enumerate(tensors)]

    def _call_function(self, function: Any, arrays: list[NDArray[Any]]) -> None:
        for i, array in enumerate(arrays):
            self._buffers[2 * i] = _get_address(array)
            self._buffers[2 * i + 1] = array.nbytes
        self._check_status(
            function(self._handle, self._buffers, c_size_t(len(arrays)), self._score)
        )

    def _call_with_outputs(
        self, function: Any, arrays: list[NDArray[Any]], outputs: list[Tensor]
    ) -> dict[str, NDArray[Any]]:
        if self._length_axes:
            outputs = self._apply_length(outputs)
        rows = arrays[0].shape[:1] if self.batch and arrays else ()
        results = {out.name: np.empty(rows + out.shape[len(rows) :], out.dtype) for out in outputs}
        self._call_function(function, [*arrays, *results.values()])
        return results

    def _transfer_tensor(self, function: Any, role: Role, name: str, array: NDArray[Any]) -> None:
        self._check_status(
            function(self._handle, role, name.encode(), array.ctypes, c_size_t(array.nbytes))
        )
