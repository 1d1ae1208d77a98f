"""Writes small valid files for a fuzzer to start from: seeds.py FUZZER DIRECTORY."""

import gzip
import io
import json
import struct
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxc
from graphs import GRAPHS, build
from language_models import build_recurrent
from PIL import Image
from small_models import linear, make_labelled_data


def generate_models() -> Iterator[bytes]:
    for number, graph in enumerate(GRAPHS.values()):
        yield build(graph, ["N", 1, 2][number % 3]).SerializeToString()
    language = build_recurrent(7)
    language.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 3
    yield language.SerializeToString()


def save_to_bytes(save, *arguments, **options) -> bytes:
    save(file := io.BytesIO(), *arguments, **options)
    return file.getvalue()


def generate_data_files() -> Iterator[bytes]:
    data = make_labelled_data(3)
    yield from (save_to_bytes(np.savez, **data), save_to_bytes(np.savez_compressed, **data))
    yield from (save_to_bytes(np.save, x) for x in (data["x"], data["x"].T.astype(">i2"), np.True_))
    yield (idx := b"\0\0\x0b\x02" + struct.pack(">II4h", 2, 2, 1, 2, 3, 4))
    yield gzip.compress(idx)
    entry = {"dtype": "F16", "shape": [2, 1], "data_offsets": [0, 4]}
    header = json.dumps({"__metadata__": {"a": "b"}, "x": entry}).encode()
    yield struct.pack("<Q", len(header)) + header + bytes(4)

    table = 'Sales\r\n\r\na;"b ""c""";d\r\n1.234,5;-2e3;x\r\n7;"8";ü\r\n'
    yield from (table.encode(encoding) for encoding in ("utf-8-sig", "utf-16"))
    yield from (b"a,b\n1.5,2\n3,4\n", b"a\tb\n1 000\t2\n")

    exif = Image.Exif()
    exif[0x112] = 6
    picture = Image.fromarray(np.arange(60, dtype=np.uint8).reshape(4, 5, 3))
    yield from (
        save_to_bytes(picture.convert(mode).save, "png", exif=exif) for mode in ("RGBA", "P", "1")
    )
    yield from (
        save_to_bytes(picture.convert(mode).save, "jpeg", exif=exif) for mode in ("L", "CMYK")
    )
    yield save_to_bytes(picture.save, "jpeg", progressive=True)

    model = linear()
    model.metadata_props.add(key="onnxc.preparation", value="{}")
    model.graph.initializer[0].external_data.add(key="location", value="m.data")
    yield model.SerializeToString()


def generate_saved_states() -> Iterator[bytes]:
    with tempfile.TemporaryDirectory() as name:
        model, file = Path(__file__).with_name("tiny.onnxtxt"), Path(name, "saved")
        trainer = onnxc.Trainer(onnxc.compile_model(model, Path(name, "libtiny.so"), loss="mse"))
        trainer.step(np.eye(2), np.eye(2))
        for save in (trainer.save_onnx, trainer.save_checkpoint):
            save(file)
            yield file.read_bytes()


SEEDS = {
    "model": generate_models,
    "readers": generate_data_files,
    "library": generate_saved_states,
    "source": generate_saved_states,
}

if __name__ == "__main__":
    directory = Path(sys.argv[2])
    directory.mkdir(parents=True, exist_ok=True)
    for number, content in enumerate(SEEDS[sys.argv[1]]()):
        (directory / f"seed-{number}").write_bytes(content)
