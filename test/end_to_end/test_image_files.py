"""Directories of PNG and JPEG files, against Pillow's decoding and resizing."""

import csv
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps
from small_models import build

HEIGHT, WIDTH = 6, 8
COLORS = np.random.default_rng(0).integers(0, 256, (HEIGHT, WIDTH, 3), dtype=np.uint8)


def build_identity_model(compile_model, *row):
    """`seen` is the input, and `y` scores three classes."""
    size = np.prod(row)
    graph = f"""m (float[N, {str(row)[1:-1]}] x) => (float[N, 3] y, float[N, {size}] seen) {{
        seen = Flatten (x)
        y = MatMul (seen, w)
    }}"""
    return compile_model(build(graph, w=(size, 3)), "--loss", "cross-entropy", "--batch", 4)


@pytest.fixture(scope="module")
def trainer(compile_model):
    return build_identity_model(compile_model, 3, HEIGHT, WIDTH)


def decode_with_trainer(trainer, path, *flags):
    """What the model is given, in units of one level."""
    output = trainer.path.with_name("seen.npz")
    trainer("predict", "--data", path, "-o", output, *flags)
    return np.load(output)["seen"] * 255


def to_planes(image):
    return np.asarray(image).transpose(2, 0, 1).reshape(1, -1)


def composite_on_white(image):
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


@pytest.mark.parametrize(
    ("mode", "name", "options"),
    [
        *((mode, "a.png", {}) for mode in ["RGB", "RGBA", "L", "LA", "P", "1"]),
        ("P", "a.png", {"transparency": 0}),
        *((mode, "a.jpg", {}) for mode in ["RGB", "L", "CMYK"]),
        ("RGB", "a.JPEG", {"progressive": True}),
        ("RGB", "really a png.jpg", {"format": "png"}),
        ("RGB", "no extension", {"format": "jpeg"}),
    ],
)
def test_every_image_format_matches_pillow(mode, name, options, trainer, tmp_path):
    image = Image.fromarray(COLORS).convert(mode)
    if mode.endswith("A"):
        image.putalpha(Image.fromarray(COLORS[::-1, :, 0]))
    image.save(tmp_path / name, **options)
    expected = composite_on_white(Image.open(tmp_path / name)).convert("RGB")
    np.testing.assert_allclose(
        decode_with_trainer(trainer, tmp_path), to_planes(expected), atol=1.01
    )


def test_sixteen_bits_keep_their_precision_beside_eight(trainer, tmp_path):
    levels = np.arange(HEIGHT * WIDTH, dtype=np.uint16).reshape(HEIGHT, WIDTH) + 1000
    Image.fromarray(COLORS).save(tmp_path / "a.png")
    Image.fromarray(levels).save(tmp_path / "b.png")
    expected = np.concatenate([to_planes(COLORS), to_planes(np.dstack(3 * [levels / 257]))])
    np.testing.assert_allclose(decode_with_trainer(trainer, tmp_path), expected, rtol=1e-6)


@pytest.mark.parametrize("ink", [0, 255])
def test_drawing_on_transparent_background_stays_visible(ink, trainer, tmp_path):
    pixels = np.full((HEIGHT, WIDTH, 4), ink, np.uint8)
    pixels[..., 3] = 255 * np.eye(HEIGHT, WIDTH)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    expected = np.where(pixels[..., [3, 3, 3]], ink, 255 - ink)
    np.testing.assert_allclose(
        decode_with_trainer(trainer, tmp_path), to_planes(expected), atol=0.01
    )


@pytest.mark.parametrize("flags", [[], ["--standardize"]])
def test_arrays_and_images_give_same_input(flags, trainer, tmp_path):
    directory, trained = tmp_path / "set", tmp_path / "trained.onnx"
    (directory / "0").mkdir(parents=True)
    Image.fromarray(COLORS).save(directory / "0/a.png")
    levels = COLORS.transpose(2, 0, 1)[None]
    np.savez(tmp_path / "bytes.npz", x=levels, target=[0])
    np.savez(tmp_path / "levels.npz", x=levels.astype(np.float32), target=[0])
    np.savez(tmp_path / "unit.npz", x=levels / 255, target=[0])
    for training, others in [
        ("set", ["bytes.npz", "levels.npz", "unit.npz"]),
        *((name, ["set"]) for name in ("bytes.npz", "levels.npz", "unit.npz")),
    ]:
        trainer("train", "--data", tmp_path / training, *flags, "-o", trained)
        expected = decode_with_trainer(trainer, tmp_path / training, "--weights", trained)
        for other in others:
            actual = decode_with_trainer(trainer, tmp_path / other, "--weights", trained)
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-3)


def test_sixteen_bits_have_same_range_as_eight(trainer, tmp_path):
    Image.fromarray(COLORS[..., 0].astype(np.uint16) * 257).save(tmp_path / "a.png")
    np.testing.assert_allclose(
        decode_with_trainer(trainer, tmp_path), to_planes(COLORS[..., [0, 0, 0]]), atol=0.01
    )


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_exif_orientation_is_applied(suffix, trainer, tmp_path):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif.endian, exif[0x112] = "<>"[orientation % 2], orientation
        stored = COLORS if orientation < 5 else COLORS.transpose(1, 0, 2)
        Image.fromarray(stored).save(tmp_path / f"{orientation}.{suffix}", exif=exif)
    expected = [
        to_planes(ImageOps.exif_transpose(Image.open(path))) for path in sorted(tmp_path.iterdir())
    ]
    np.testing.assert_allclose(
        decode_with_trainer(trainer, tmp_path), np.concatenate(expected), atol=0.01
    )


@pytest.mark.parametrize(
    ("size", "flags", "resized"),
    [
        ((50, 31), [], (9, 6)),
        ((31, 50), [], (8, 12)),
        ((3, 3), [], (8, 8)),
        ((47, 33), ["--resize", 11], (15, 11)),
    ],
)
def test_resize_and_crop_match_torchvision(size, flags, resized, trainer, tmp_path):
    image = Image.fromarray(np.random.default_rng(1).integers(0, 256, (*size[::-1], 3), np.uint8))
    image.save(tmp_path / "a.png")
    left, top = round((resized[0] - WIDTH) / 2), round((resized[1] - HEIGHT) / 2)
    expected = image.resize(resized, Image.BILINEAR).crop((left, top, left + WIDTH, top + HEIGHT))
    np.testing.assert_allclose(
        decode_with_trainer(trainer, tmp_path / "a.png", *flags),
        to_planes(expected),
        atol=1.01,
    )


@pytest.mark.parametrize(
    ("row", "mode"),
    [((1, HEIGHT, WIDTH), "L"), ((HEIGHT, WIDTH), "L"), ((HEIGHT, WIDTH, 4), "RGBA")],
)
def test_model_chooses_channels(row, mode, compile_model, tmp_path):
    image = Image.fromarray(COLORS).convert("RGBA")
    image.putalpha(255 if mode == "L" else 77)
    image.save(tmp_path / "a.png")
    actual_value = decode_with_trainer(build_identity_model(compile_model, *row), tmp_path)
    np.testing.assert_allclose(actual_value[0], np.ravel(image.convert(mode)), atol=1.01)


def fill_directory(root_directory, classes):
    """Five images of each class, in which one channel is bright."""
    for channel, name in enumerate(classes):
        (root_directory / name / "more").mkdir(parents=True)
        for number in range(5):
            pixels = np.roll(COLORS, number) // 4 + 180 * (np.arange(3) == channel)
            path = root_directory / name / ("more" if number else "") / f"{number}.png"
            Image.fromarray(pixels.astype(np.uint8)).resize((20, 14)).save(path)
    return root_directory


def test_classes_and_preprocessing_are_saved(trainer, tmp_path):
    root_directory = fill_directory(tmp_path / "set", ["red", "green", "=blue"])
    for stray_files in [
        ".DS_Store",
        "red/._0.png",
        "red/Thumbs.db",
        "__MACOSX/red/0.png",
        "red/a.txt",
    ]:
        (root_directory / stray_files).parent.mkdir(parents=True, exist_ok=True)
        (root_directory / stray_files).write_text("not an image")
    trained, table = tmp_path / "trained.onnx", tmp_path / "table.csv"
    flags = ("--normalize", "x=0.5,0.5,0.5,0.2,0.2,0.2", "--resize", 9, "--flip", "--crop", 1)
    done = trainer(
        "train", "--data", root_directory, *flags, "--epochs", 20, "--lr", 0.05, "-o", trained
    )
    assert "15 rows" in done.stderr and "ignoring 1 " in done.stderr and "a.txt" in done.stderr

    trainer("predict", "--weights", trained, "--data", f"{root_directory}/", "-o", table)
    rows = list(csv.DictReader(io.StringIO(table.read_text())))
    assert [row["class"].lstrip("'") for row in rows] == 5 * ["=blue"] + 5 * ["green"] + 5 * ["red"]
    assert rows[-1]["file"] == str(root_directory / "red/more/4.png")
    np.testing.assert_array_equal(
        decode_with_trainer(trainer, root_directory, "--weights", trained),
        decode_with_trainer(trainer, root_directory, *flags[:4]),
    )
    some = fill_directory(tmp_path / "some", ["red"])
    assert "accuracy 100" in trainer("eval", "--weights", trained, "--data", f"{some}/").stdout
    other = fill_directory(tmp_path / "other", ["pink"])
    assert "pink: error" in trainer("eval", "--weights", trained, "--data", other, status=1).stderr


def test_directories_that_are_class_numbers_keep_them(trainer, tmp_path):
    root_directory = fill_directory(tmp_path / "set", ["2"])
    x = decode_with_trainer(trainer, root_directory).reshape(5, 3, HEIGHT, WIDTH) / 255
    loss = trainer.eval({"x": x, "target": [2] * 5})["loss"]
    assert f"loss {loss:.4g}"[:-1] in trainer("eval", "--data", root_directory).stdout


def test_unusable_images_are_reported(trainer, tmp_path):
    def get_error_message(*flags):
        return trainer("eval", "--data", tmp_path, *flags, status=1).stderr

    assert "no PNG or JPEG files" in get_error_message()
    fill_directory(tmp_path, "ac")
    assert "names 2 of the model's 3 classes" in get_error_message()
    (tmp_path / "b").mkdir()
    assert "b: error: the class has no PNG" in get_error_message()
    fill_directory(tmp_path, "b")
    Image.fromarray(COLORS).save(tmp_path / "c/5.BMP")
    assert "5.BMP: error: only PNG and JPEG" in get_error_message()
    (tmp_path / "c/5.BMP").unlink()
    assert "would not cover" in get_error_message("--resize", 7)
    whole = (tmp_path / "a/0.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 10**5, 10**5) + whole[24:29]
    Image.fromarray(COLORS).resize((99, 99)).save(tmp_path / "b/bad.jpg")
    for content, reason in [
        ((tmp_path / "b/bad.jpg").read_bytes()[:-99], "Premature end"),
        (whole[:-30], "truncated"),
        (whole[:12] + header + struct.pack(">I", zlib.crc32(header)) + whole[33:], "the limit is"),
        (b"", "not a PNG or JPEG"),
    ]:
        (tmp_path / "b/bad.jpg").write_bytes(content)
        assert "bad.jpg: error" in get_error_message() and reason in get_error_message()
    fill_directory(tmp_path, "d")
    assert "--head 4" in get_error_message()
