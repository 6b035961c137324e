"""Folders, paths, PIL images and Datasets, through the public detectors."""

import io
import struct
import sys
import zlib
from collections import Counter
from pathlib import Path

import imagecodecs
import joblib
import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from skad import CAEDetector, list_images
from skad.inputs import InputFormat, Pictures, UnreadableImageError, progress_bar, samples_in

# The inverse of what each EXIF orientation asks a viewer to do.
STORED_AS = {
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: np.rot90,
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}


def pictures(n, height=16, width=24, seed=0):
    """Smooth colour pictures that grow brighter towards one corner, so that a turn shows."""
    rng = np.random.default_rng(seed)
    y, x = np.meshgrid((np.arange(height) + 0.5) / height, (np.arange(width) + 0.5) / width)
    ramp = (40 + 110 * x.T + 50 * y.T)[..., None]
    phases = rng.uniform(0, 6, (n, 1, 1, 3))
    return (ramp + 30 * np.sin(5 * (x.T - y.T)[..., None] + phases)).round().astype(np.uint8)


COLOUR = pictures(24)
GREY = COLOUR[..., 0]
PICTURE = pictures(1, seed=1)[0]
NOISE = np.random.default_rng(0).integers(0, 16, COLOUR.shape, np.uint16)
TWELVE_BIT = COLOUR.astype(np.uint16) * 16 + NOISE


def detector(**params):
    quick = {"max_epochs": 2, "channels": (4, 8), "precision": "float32", "device": "cpu"}
    quick["validation_fraction"] = 0.25  # cross-fitting takes four times as long
    return CAEDetector(**quick | params, random_state=0)


def save(pixels, path, mode=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(np.ascontiguousarray(pixels))
    (image.convert(mode) if mode else image).save(path, **options)
    return path


def save_all(images, folder, write=save, suffix="png"):
    folder.mkdir(parents=True, exist_ok=True)
    return [write(image, folder / f"{at:03}.{suffix}") for at, image in enumerate(images)]


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def save_png16(pixels, path, size=None):
    """Pillow cannot write 16-bit colour."""
    height, width, channels = np.atleast_3d(pixels).shape
    colour_type = {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    header = struct.pack(">2I5B", *(size or (width, height)), 16, colour_type, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    chunks = png_chunk(b"IHDR", header) + png_chunk(b"IDAT", rows) + png_chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)
    return path


def save_tiff16(pixels, path, order="<", deflate=False, **tags):
    height, width, channels = np.atleast_3d(pixels).shape
    data = pixels.astype(f"{order}u2").tobytes()
    data = zlib.compress(data) if deflate else data
    data += b"\0" * (len(data) % 2)
    tags = {
        "ImageWidth": width,
        "ImageLength": height,
        "BitsPerSample": 16,
        "Compression": 8 if deflate else 1,
        "PhotometricInterpretation": 1 if channels == 1 else 2,
        "StripOffsets": 8,
        "SamplesPerPixel": channels,
        "StripByteCounts": len(data),
    } | tags
    numbered = sorted((ExifTags.Base[name], value) for name, value in tags.items())
    entries = b"".join(struct.pack(f"{order}HHIH2x", tag, 3, 1, value) for tag, value in numbered)
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(data))
    path.write_bytes(header + data + struct.pack(f"{order}H", len(tags)) + entries + bytes(4))
    return path


def save_tiff(pixels, path, planar=False, **options):
    if pixels.ndim == 3:
        options |= {"photometric": "rgb", "planarconfig": "separate" if planar else "contig"}
        pixels = np.moveaxis(pixels, 2, 0) if planar else pixels
    tifffile.imwrite(path, pixels, **options)
    return path


def save_ppm(pixels, path, white=65535, plain=False):
    magic = 2 + (pixels.ndim == 3) + 3 * (not plain)
    header = f"P{magic}\n# camera 2\n{pixels.shape[1]} {pixels.shape[0]}\n{white}\n".encode()
    body = " ".join(map(str, pixels.flat)).encode() if plain else pixels.astype(">u2").tobytes()
    path.write_bytes(header + body)
    return path


def save_jpeg2000(pixels, path, **options):
    path.write_bytes(imagecodecs.jpeg2k_encode(np.ascontiguousarray(pixels), level=0, **options))
    return path


def opaque(pixels):
    return np.dstack([pixels, np.full(pixels.shape[:2], 65535, np.uint16)])


def orientation(value):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = value
    return exif


def assert_same_score(fitted, picture, pixels, rtol=1e-4):
    assert_allclose(fitted.anomaly_score([picture]), fitted.anomaly_score(pixels[None]), rtol=rtol)


@pytest.fixture(scope="module")
def colour():
    return detector().fit(COLOUR)


@pytest.fixture(scope="module")
def grey():
    return detector().fit(GREY)


@pytest.fixture(scope="module")
def deep_colour():
    return detector().fit(TWELVE_BIT)


@pytest.fixture(scope="module")
def deep_grey():
    return detector().fit(TWELVE_BIT[..., 0])


@pytest.fixture
def folder(tmp_path):
    save_all(COLOUR, tmp_path / "good")
    return tmp_path / "good"


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("a.png", None, {}),
        ("a.png", "RGBA", {}),
        ("a.bmp", None, {}),
        ("a.ppm", None, {}),
        ("a.tif", None, {}),
        ("a.tif", "CMYK", {}),
        ("a.tif", "RGBA", {}),
        ("a.tiff", None, {"compression": "tiff_lzw"}),
        ("a.tiff", None, {"compression": "tiff_adobe_deflate"}),
        ("a.webp", None, {"lossless": True}),
        ("pièce n° 1, côté.PNG", None, {}),
        ("a png called.jpg", None, {"format": "PNG"}),
    ],
)
def test_lossless_formats_score_as_the_picture(colour, tmp_path, name, mode, options):
    path = save(PICTURE, tmp_path / name, mode, **options)
    assert list_images(tmp_path) == [str(path)]
    assert_same_score(colour, path, PICTURE)


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("a.JPG", None, {"subsampling": 0}),
        ("a.jpeg", None, {"subsampling": 0, "progressive": True}),
        ("a.jpg", "CMYK", {}),
        ("a.webp", None, {}),
    ],
)
def test_lossy_formats_score_nearly_as_the_picture(colour, tmp_path, name, mode, options):
    path = save(PICTURE, tmp_path / name, mode, quality=98, **options)
    assert_same_score(colour, path, PICTURE, rtol=0.1)


@pytest.mark.parametrize("suffix", ["png", "gif", "bmp", "tif"])
def test_a_palette_is_looked_up(colour, tmp_path, suffix):
    image = Image.fromarray(PICTURE).quantize(64)
    image.save(tmp_path / f"a.{suffix}")
    assert_same_score(colour, tmp_path / f"a.{suffix}", np.asarray(image.convert("RGB")))


def test_what_is_transparent_is_white(colour, tmp_path):
    alpha, seen = np.full(PICTURE.shape[:2], 255, np.uint8), PICTURE.copy()
    alpha[:4], seen[:4] = 0, 255
    stored = np.dstack([PICTURE, alpha])
    assert_same_score(colour, save(stored, tmp_path / "a.png"), seen)
    assert_same_score(colour, save_png16(stored * np.uint16(257), tmp_path / "b.png"), seen)


@pytest.mark.parametrize("turn", STORED_AS)
@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        ("jpg", {"quality": 100, "subsampling": 0}),
        ("png", {}),
        ("tif", {}),
        ("tif", {"compression": "tiff_lzw"}),
        ("webp", {"lossless": True}),
    ],
)
def test_exif_orientation_is_applied(colour, grey, tmp_path, suffix, options, mode, turn):
    fitted, pixels = (colour, PICTURE) if mode == "RGB" else (grey, PICTURE[..., 0])
    path = tmp_path / f"a.{suffix}"
    save(STORED_AS[turn](pixels), path, exif=orientation(turn), **options)
    with Image.open(path) as lazy:
        for picture in (path, lazy):
            assert_same_score(fitted, picture, pixels, rtol=0.03 if suffix == "jpg" else 1e-4)
            assert fitted.anomaly_map([picture], "input").shape == (1, 16, 24)


DEEP_WRITERS = {
    "png": save_png16,
    "png with alpha": lambda pixels, path: save_png16(opaque(pixels), path),
    "tiff": save_tiff16,
    "big-endian tiff": lambda pixels, path: save_tiff16(pixels, path, ">"),
    "compressed tiff": lambda pixels, path: save_tiff16(pixels, path, deflate=True),
    "compressed big-endian tiff": lambda pixels, path: save_tiff16(pixels, path, ">", True),
    "turned tiff": lambda pixels, path: save_tiff16(np.rot90(pixels), path, Orientation=6),
    "planar tiff": lambda pixels, path: save_tiff(pixels, path, planar=True),
    "tiled bigtiff": lambda pixels, path: save_tiff(
        pixels, path, bigtiff=True, tile=(16, 16), compression="lzw", predictor=True
    ),
    "ppm": save_ppm,
    "plain ppm": lambda pixels, path: save_ppm(pixels, path, plain=True),
    "jp2": save_jpeg2000,
    "j2k with alpha": lambda pixels, path: save_jpeg2000(opaque(pixels), path, codecformat="j2k"),
}


@pytest.mark.parametrize("kind", DEEP_WRITERS)
def test_16_bit_files_keep_every_bit(colour, grey, deep_colour, deep_grey, tmp_path, kind):
    write, path = DEEP_WRITERS[kind], tmp_path / "a"
    for fitted, pixels in [(deep_colour, TWELVE_BIT[0]), (deep_grey, TWELVE_BIT[0, ..., 0])]:
        assert_same_score(fitted, write(pixels, path), pixels)
        assert_same_score(fitted, Image.open(io.BytesIO(path.read_bytes())), pixels)
    for fitted, pixels in [(colour, PICTURE), (grey, PICTURE[..., 0])]:
        assert_same_score(fitted, write(pixels * np.uint16(257), path), pixels)


@pytest.mark.parametrize("alpha", [1, 2], ids=["premultiplied", "straight"])
def test_16_bit_tiff_with_alpha(deep_colour, tmp_path, alpha):
    path = save_tiff16(opaque(TWELVE_BIT[0]), tmp_path / "a.tif", ExtraSamples=alpha)
    assert_same_score(deep_colour, path, TWELVE_BIT[0])


def test_white_is_zero_tiff(grey, tmp_path):
    negative = 65535 - GREY[0] * np.uint16(257)
    path = save_tiff16(negative, tmp_path / "a.tif", PhotometricInterpretation=0)
    assert_same_score(grey, path, GREY[0])


@pytest.mark.parametrize(
    "write",
    [
        lambda pixels, path: save_ppm(pixels, path, white=4095),
        lambda pixels, path: save_jpeg2000(pixels, path, bitspersample=12),
        lambda pixels, path: save_tiff(pixels, path, bitspersample=12),
    ],
    ids=["ppm", "jp2", "tiff"],
)
def test_files_that_state_12_bits(colour, deep_colour, deep_grey, tmp_path, write):
    path = tmp_path / "a"
    for fitted, pixels in [(deep_colour, TWELVE_BIT[0]), (deep_grey, TWELVE_BIT[0, ..., 0])]:
        assert_same_score(fitted, write(pixels, path), pixels)
    assert_same_score(colour, write(TWELVE_BIT[0], path), TWELVE_BIT[0] / 4095 * 255)
    assert_same_score(detector().fit(COLOUR * np.uint16(257)), path, TWELVE_BIT[0] / 4095 * 65535)
    on_files = detector().fit(save_all(TWELVE_BIT, tmp_path / "good", write))
    assert_allclose(on_files.anomaly_score(TWELVE_BIT), deep_colour.anomaly_score(TWELVE_BIT), 1e-3)


NUMBERS = {
    "int8": COLOUR - 128.0,
    "int16": TWELVE_BIT - 2000.0,
    "int32": TWELVE_BIT * 100.0,
    "uint32": COLOUR * 2.0**24,
    "float16": COLOUR / 255,
    "float32": COLOUR / 255,
    "float64": COLOUR / 7,
}


@pytest.mark.parametrize("dtype", NUMBERS)
@pytest.mark.parametrize("channels", [0, slice(3)], ids=["grey", "colour"])
def test_a_tiff_of_any_type_scores_as_its_array(tmp_path, dtype, channels):
    array = NUMBERS[dtype][..., channels].astype(dtype)
    save_all(array, tmp_path, save_tiff, "tif")
    on_array = detector().fit(array)
    expected = on_array.anomaly_score(array)
    assert_allclose(on_array.anomaly_score(tmp_path), expected, rtol=1e-4)
    assert_allclose(detector().fit(tmp_path).anomaly_score(array), expected, rtol=1e-3)


def test_a_tiff_with_five_bands(colour, tmp_path):
    array = np.concatenate([TWELVE_BIT, TWELVE_BIT[..., :2] // 2], axis=3)
    tifffile.imwrite(path := tmp_path / "a.tif", array[0], photometric=1, planarconfig="contig")
    assert_same_score(detector().fit(array), path, array[0])
    tifffile.imwrite(path, array[0].astype(np.uint8), photometric=1, planarconfig="contig")
    with pytest.raises(UnreadableImageError, match="5 channel"):
        colour.predict(path)


@pytest.mark.parametrize("truncate", [False, True], ids=["a directory each", "one directory"])
def test_imagej_channels_are_one_image(colour, deep_colour, tmp_path, truncate):
    path, options = tmp_path / "a.tif", {"imagej": True, "truncate": truncate}
    for fitted, pixels in [(colour, PICTURE), (deep_colour, TWELVE_BIT[0])]:
        tifffile.imwrite(path, np.moveaxis(pixels, 2, 0), metadata={"axes": "CYX"}, **options)
        assert_same_score(fitted, path, pixels)


@pytest.mark.parametrize("tile", [None, (16, 16)])
@pytest.mark.parametrize("kept", [0.5, 0.7, 0.9])
def test_truncated_imagej_channels_are_named(deep_colour, tmp_path, tile, kept):
    path, channels = tmp_path / "cut.tif", np.moveaxis(TWELVE_BIT[0], -1, 0)
    tifffile.imwrite(path, channels, imagej=True, tile=tile, metadata={"axes": "CYX"})
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(UnreadableImageError, match="cut"):
        deep_colour.predict(path)


def test_plain_imagej_images_are_read(colour, grey, tmp_path):
    for fitted, pixels in [(colour, PICTURE), (grey, GREY[0])]:
        tifffile.imwrite(tmp_path / "a.tif", pixels, imagej=True)
        assert_same_score(fitted, tmp_path / "a.tif", pixels)


@pytest.mark.parametrize("truncate", [False, True], ids=["a directory each", "one directory"])
@pytest.mark.parametrize("axes", ["ZYX", "TYX", "TCYX", "TYXS"])
def test_an_imagej_stack_is_refused(grey, tmp_path, axes, truncate):
    stack = {"TCYX": np.moveaxis(COLOUR, 3, 1), "TYXS": COLOUR}.get(axes, GREY)[:3]
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, stack, imagej=True, truncate=truncate, metadata={"axes": axes})
    with pytest.raises(UnreadableImageError, match="several frames"):
        grey.predict(path)


@pytest.mark.parametrize("place", ["after", "before", "unmarked", "child", "parent"])
def test_a_thumbnail_in_a_tiff_is_passed_over(colour, deep_colour, tmp_path, place):
    for fitted, pixels in [(colour, PICTURE), (deep_colour, TWELVE_BIT[0])]:
        pages = [(pixels, 0), (PICTURE[::2, ::2], int(place != "unmarked"))]
        first, second = pages[:: -1 if place in ("before", "parent") else 1]
        with tifffile.TiffWriter(path := tmp_path / "a.tif") as tiff:
            tiff.write(first[0], subfiletype=first[1], subifds=int(place in ("child", "parent")))
            tiff.write(second[0], subfiletype=second[1])
        assert_same_score(fitted, path, pixels)


def test_the_preview_of_a_raw_file_is_not_taken_for_the_picture(colour, tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.dng") as tiff:
        tiff.write(PICTURE[::2, ::2], subfiletype=1, subifds=1)
        tiff.write(TWELVE_BIT[0, ..., 0], photometric="cfa")
    with pytest.raises(UnreadableImageError, match="raw"):
        colour.predict(path)


@pytest.mark.parametrize("kind", DEEP_WRITERS)
def test_a_truncated_16_bit_file_is_named(deep_colour, tmp_path, kind):
    path = DEEP_WRITERS[kind](TWELVE_BIT[0], tmp_path / "cut")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(UnreadableImageError, match="cut"):
        deep_colour.predict(path)


def test_an_icc_profile_is_ignored(colour, tmp_path):
    profile = imagecodecs.cms_profile("adobergb")
    for name in ("a.png", "a.tif"):
        assert_same_score(colour, save(PICTURE, tmp_path / name, icc_profile=profile), PICTURE)


def cutouts(shade):
    """Shapes of one shade that only alpha draws, and the same as opacities."""
    alpha = np.where(GREY > 120, 255, 0).astype(np.uint8)[..., None]
    return np.concatenate([np.full_like(COLOUR, shade), alpha], axis=3), alpha.repeat(3, 3) / 255


@pytest.mark.parametrize(("shade", "background"), [(255, 0), (240, 0), (128, 255), (0, 255)])
def test_shapes_on_a_transparent_ground_stay_visible(tmp_path, shade, background):
    stored, opacity = cutouts(shade)
    stored[0, -3:, -3:, :3] = 90  # a mark must not change the background
    seen = stored[..., :3] * opacity + background * (1 - opacity)
    joblib.dump(detector().fit(save_all(stored, tmp_path / "good")), tmp_path / "saved")
    expected = detector().fit(seen).anomaly_score(seen)
    assert_allclose(
        joblib.load(tmp_path / "saved").anomaly_score(tmp_path / "good"), expected, 1e-3
    )


def test_no_shape_vanishes_on_the_background_of_the_training_images(colour, tmp_path):
    (white, opacity), (black, _) = cutouts(255), cutouts(0)
    on_white = detector().fit(save_all(white, tmp_path / "good"))
    assert_same_score(on_white, save(black[0], tmp_path / "a.png"), 255 - 255 * opacity[0])
    for path in [
        save(white[0], tmp_path / "a.png"),
        save(white[0], tmp_path / "b.png", "LA"),
        save(white[0], tmp_path / "c.gif"),
        save_png16(white[0] * np.uint16(257), tmp_path / "d.png"),
        save_tiff(white[0] * (white[0, ..., 3:] > 0), tmp_path / "e.tif", extrasamples=[1]),
    ]:
        assert_same_score(colour, path, 255 * opacity[0])


@pytest.mark.parametrize(
    ("white", "hot"), [(1, 2.5), (1, 1e4), (1, -0.6), (1, -9999), (255, 400), (255, 65535)]
)
@pytest.mark.parametrize(
    "where",
    [np.s_[3, 5, 7, 0], np.s_[:, 5, 7], np.s_[3, 2:9, 2:9]],
    ids=["one value", "in every image", "a patch"],
)
def test_hot_pixels_in_training_arrays_leave_the_scale_of_files_alone(tmp_path, white, hot, where):
    array = COLOUR / 255 * white
    array[where] = hot
    fitted = detector(max_epochs=1).fit(array)
    assert_same_score(fitted, save(PICTURE, tmp_path / "a.png"), PICTURE / 255 * white)
    with pytest.raises(ValueError, match="another scale"):
        fitted.predict(COLOUR / 255 * (256 - white))


@pytest.mark.parametrize(
    ("dtype", "floor", "spot"), [("u1", 0, 255), ("u1", 1, 90), ("u2", 99, 4000)]
)
def test_a_few_bright_pixels_on_a_dark_ground_keep_their_scale(tmp_path, dtype, floor, spot):
    array = ((NOISE[..., 0] % 2 + 1) * floor).astype(dtype)
    array[np.arange(24), 8, np.arange(24)] = spot
    fitted = detector().fit(array.astype(float))
    assert_same_score(fitted, save(array[0], tmp_path / "a.png"), array[0])


@pytest.mark.parametrize(
    ("stored", "write", "array"),
    [
        (COLOUR, save, COLOUR),
        (GREY, save, GREY),
        (COLOUR * np.uint16(257), save_png16, COLOUR * np.uint16(257)),
        (TWELVE_BIT, save_png16, TWELVE_BIT),
        (TWELVE_BIT[..., 0], save_tiff16, TWELVE_BIT[..., 0]),
    ],
    ids=["colour", "grey", "16-bit", "12-bit", "12-bit grey"],
)
@pytest.mark.parametrize("image_size", ["auto", 12])
def test_files_and_arrays_are_interchangeable(tmp_path, stored, write, array, image_size):
    save_all(stored, tmp_path, write)
    on_files, on_array = (detector(image_size=image_size).fit(X) for X in (tmp_path, array))
    expected = on_array.anomaly_score(array)
    assert_allclose(on_array.anomaly_score(tmp_path), expected, rtol=1e-4)
    assert_allclose(on_files.anomaly_score(array), expected, rtol=1e-3)
    assert_allclose(on_files.anomaly_score(tmp_path), expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("stored", "write", "array"),
    [
        (COLOUR, save, COLOUR / 255),
        (COLOUR, save, COLOUR * np.uint16(257)),
        (COLOUR * np.uint16(257), save_png16, COLOUR / 255),
        (TWELVE_BIT, save_png16, TWELVE_BIT / 65535),
    ],
    ids=["8-bit to 0-1", "8-bit to 16-bit", "16-bit to 0-1", "12-bit to 0-1"],
)
def test_files_are_brought_to_the_scale_of_training_arrays(tmp_path, stored, write, array):
    fitted, paths = detector().fit(array), save_all(stored, tmp_path, write)
    assert_allclose(fitted.anomaly_score(paths), fitted.anomaly_score(array), rtol=1e-3)


def test_fractions_are_refused_after_files(folder):
    with pytest.raises(ValueError, match="another scale"):
        detector().fit(folder).predict(COLOUR / 255)


def test_12_bit_and_8_bit_files_do_not_mix(colour, deep_colour, folder):
    twelve = save_png16(TWELVE_BIT[0], folder / "twelve.png")
    with pytest.raises(UnreadableImageError, match=r"twelve\.png.*12 of 16 bits are used in it"):
        colour.predict([twelve])
    with pytest.raises(UnreadableImageError, match=r"000\.png.*used in the training images"):
        deep_colour.predict([folder / "000.png"])
    with pytest.raises(UnreadableImageError, match=r"twelve\.png"):
        detector().fit(folder)


def test_16_bit_and_8_bit_files_mix(colour, folder):
    save_png16(COLOUR[3] * np.uint16(257), folder / "003.png")
    scores = detector().fit(folder).anomaly_score(COLOUR)
    assert_allclose(scores, colour.anomaly_score(COLOUR), rtol=1e-3)


def test_dark_and_saturated_files_are_anomalies(deep_grey, tmp_path):
    frames = [TWELVE_BIT[0, ..., 0] // 16, np.zeros((16, 24)), np.full((16, 24), 65535)]
    assert_array_equal(deep_grey.predict(save_all(frames, tmp_path, save_png16)), -1)


def test_files_are_refused_after_standardised_arrays(folder):
    with pytest.raises(UnreadableImageError, match="rescaled numbers"):
        detector().fit((COLOUR - 120.0) / 50).predict(folder)


def test_floating_point_tiffs(tmp_path):
    array = (GREY / 255).astype(np.float32)
    fitted = detector().fit(save_all(array, tmp_path, suffix="tif"))
    assert_allclose(fitted.anomaly_score(tmp_path), fitted.anomaly_score(array), rtol=1e-4)
    save(array[0] * np.nan, tmp_path / "nan.tif")
    with pytest.raises(UnreadableImageError, match=r"nan\.tif.*NaN"):
        detector().fit(tmp_path)


def test_grey_files_among_colour_ones(grey, folder):
    path = save(GREY[0], folder / "000.png")
    assert_same_score(detector().fit(folder), path, np.dstack([GREY[0]] * 3))
    luma = np.asarray(Image.fromarray(COLOUR[1]).convert("L"))
    assert_same_score(grey, folder / "001.png", luma, rtol=0.02)


def test_mixed_sizes_and_aspect_ratios(folder):
    wide, tall = pictures(1, 20, 90)[0], pictures(1, 50, 9)[0]
    paths = [save(wide, folder / "wide.png"), save(tall, folder / "tall.png")]
    fitted = detector().fit(folder)
    assert fitted.image_size_ == (16, 24)
    assert_same_score(fitted, paths[0], wide)
    assert_same_score(fitted, paths[1], tall)
    assert [heat.shape for heat in fitted.anomaly_map(paths, "input")] == [(20, 90), (50, 9)]


@pytest.mark.parametrize("turn", [1, 6])
def test_a_large_jpeg_is_decoded_small_and_scores_the_same(colour, tmp_path, monkeypatch, turn):
    large = pictures(1, 160, 240)[0]
    stored = np.rot90(large) if turn == 6 else large
    path = save(stored, tmp_path / "a.jpg", quality=95, exif=orientation(turn))
    areas, load = [], Image.Image.load
    monkeypatch.setattr(Image.Image, "load", lambda im: areas.append(np.prod(im.size)) or load(im))
    assert_same_score(colour, path, large, rtol=0.02)
    assert max(areas) == 40 * 60


def test_pil_images_score_as_files_and_are_left_unchanged(colour, tmp_path):
    large = pictures(3, 64, 96)
    lazy = [Image.open(path) for path in save_all(large, tmp_path, suffix="jpg")]
    scores = colour.anomaly_score(lazy)
    assert all(image.tile and image.size == (96, 64) for image in lazy)  # still not loaded
    loaded = np.stack(lazy)
    assert_allclose(scores, colour.anomaly_score(loaded), rtol=1e-4)
    assert_allclose(scores, colour.anomaly_score(lazy), rtol=1e-4)
    assert_array_equal(np.stack(lazy), loaded)


def test_a_chosen_frame_is_scored_but_a_file_of_frames_is_refused(colour, tmp_path):
    path = tmp_path / "stack.tif"
    save(COLOUR[0], path, save_all=True, append_images=[Image.fromarray(COLOUR[1])])
    with Image.open(path) as image:
        image.seek(1)
        assert_same_score(colour, image, COLOUR[1])
    with pytest.raises(UnreadableImageError, match=r"stack\.tif.*several frames"):
        colour.predict(path)


def test_a_closed_pil_image_is_named(colour, folder):
    with Image.open(folder / "000.png") as image:
        pass
    with pytest.raises(UnreadableImageError, match=r"000\.png.*closed"):
        colour.predict([image])


def test_results_come_in_the_order_of_list_images(colour, tmp_path):
    names = ["10.png", "9.png", "B.png", "a/z.png", "a b.png", "a.png", "é.png"]
    paths = [str(save(image, tmp_path / name)) for image, name in zip(COLOUR, names, strict=False)]
    assert list_images(tmp_path) == paths
    assert_allclose(colour.anomaly_score(tmp_path), colour.anomaly_score(COLOUR[:7]), rtol=1e-4)


@settings(derandomize=True, deadline=None, max_examples=20, database=None)
@given(
    st.sets(
        st.lists(st.text("ab1 ,-_", min_size=1, max_size=3), min_size=1, max_size=3).map(tuple),
        min_size=1,
    )
)
def test_the_order_is_by_name_at_each_level(tmp_path_factory, trees):
    root = tmp_path_factory.mktemp("tree")
    paths = [root.joinpath(*parts[:-1], f"{parts[-1]}.png") for parts in trees]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert list(map(Path, list_images(root))) == sorted(paths, key=lambda path: path.parts)


def test_junk_is_passed_over(folder):
    expected = list_images(folder)
    junk = {
        ".DS_Store": b"\0\0\0\1Bud1",
        "._000.png": b"\0\5\x16\7",
        "Thumbs.db": b"\xd0\xcf\x11\xe0\0",
        "desktop.ini": "[.ShellClassInfo]".encode("utf-16"),
        "notes.txt": "Line 3".encode("utf-16"),
        "README": "Line 3".encode("utf-16"),
        "LISEZ.MOI": "Côté gauche\r\n".encode("cp1252"),
        "Shortcut.lnk": b"L\0\0\0\1\x14\2\0",
        "good alias": b"book\0\0\0\0mark\0\0\0\0",
        "labels.xlsx": b"PK\3\4\0",
    }
    for name, data in junk.items():
        (folder / name).write_bytes(data)
    for hidden in (".thumbnails", "__MACOSX", "@eaDir"):
        save(PICTURE, folder / hidden / "a.png")
    (folder / "loop").symlink_to(folder)
    assert list_images(folder) == expected


def damaged(format):
    file = io.BytesIO()
    Image.fromarray(NOISE.reshape(96, 96, 3).astype(np.uint8) * 16).save(file, format)
    return file.getvalue()[: file.tell() // 2]


BAD_FILES = {
    "a.heic": b"\0\0\0\x18ftypheic" + bytes(40),
    "a.dcm": bytes(128) + b"DICM",
    "IM0001": bytes(128) + b"DICM",
    "1.2.840.113": bytes(128) + b"DICM",
    "sensor.raw": b"\x80" * 2000,
    "empty.png": b"",
    **{f"cut.{format}": damaged(format) for format in ("png", "jpeg", "tiff", "bmp", "webp")},
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_an_unreadable_file_is_named_before_training(folder, monkeypatch, name):
    (folder / name).write_bytes(BAD_FILES[name])
    monkeypatch.setattr("skorch.NeuralNet.initialize", lambda net: pytest.fail("training began"))
    with pytest.raises(UnreadableImageError) as caught:
        detector().fit(folder)
    assert caught.value.path == str(folder / name)
    assert name in str(caught.value)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9_000, 10_000, 60_000])
def test_an_oversized_file_is_named(folder, side):
    save_png16(GREY[0], folder / "huge.png", size=(side, side))
    with pytest.raises(UnreadableImageError, match=r"huge\.png.*80,000,000 pixels"):
        detector().fit(folder)


def test_scoring_can_go_on_past_unreadable_files(colour, folder):
    (folder / "001.png").write_bytes(b"")
    errors, expected = [], colour.anomaly_score(COLOUR)
    expected[1] = np.nan
    assert_allclose(colour.anomaly_score(folder, on_unreadable=errors.append), expected, rtol=1e-4)
    assert [error.path for error in errors] == [str(folder / "001.png")]


def test_missing_and_empty_inputs(colour, tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        colour.predict(tmp_path / "nowhere")
    with pytest.raises(UnreadableImageError, match=r"image 'nowhere\.png': No such file"):
        colour.predict(np.array(["nowhere.png"]))
    with pytest.raises(ValueError, match="Found no images"):
        colour.predict(tmp_path)


def test_each_file_is_decoded_once_in_a_fit(folder, monkeypatch):
    decoded, get_decoder = Counter(), Image._getdecoder

    def count(mode, name, *args):
        decoded[name] += 1
        return get_decoder(mode, name, *args)

    monkeypatch.setattr(Image, "_getdecoder", count)
    detector(max_epochs=3, validation_fraction="auto").fit(folder)
    assert decoded == {"zip": len(COLOUR)}


@pytest.mark.parametrize(
    "folders", [("train/good", "test/good", "ground_truth/cut"), ("good", "cut"), (".", "masks")]
)
def test_a_labelled_root_is_refused(tmp_path, folders):
    for name in folders:
        save_all(COLOUR[:12], tmp_path / name)
    with pytest.raises(ValueError, match="may hold anomalies or masks"):
        detector().fit(tmp_path)
    assert detector(validation_fraction="auto").fit(list_images(tmp_path)).image_size_ == (16, 24)


CONTAINERS = {
    "paths": list,
    "tuple": tuple,
    "strings": lambda paths: np.array(paths, str),
    "objects": np.array,
    "series": lambda paths: pd.Series(map(str, paths), index=range(len(paths), 0, -1)),
    "pil": lambda paths: [Image.open(io.BytesIO(path.read_bytes())) for path in paths],
}


@pytest.mark.filterwarnings("ignore:.*held.out")
@pytest.mark.parametrize("kind", CONTAINERS)
def test_sequences_of_pictures_work_in_a_search_over_a_pipeline(tmp_path, kind):
    images, y = pictures(48), np.tile([1, 1, 1, -1], 12)
    images[y < 0, ::2] = 255
    X = CONTAINERS[kind](save_all(images, tmp_path))
    grid = {"caedetector__latent_dim": [4]}
    search = GridSearchCV(make_pipeline(detector()), grid, scoring="roc_auc", cv=2).fit(X, y)
    assert search.best_score_ == 1
    assert_allclose(search.score_samples(X), search.score_samples(images), rtol=1e-4)


class Items(Dataset):
    def __init__(self, items):
        self.items, self.n_reads = items, 0

    def __len__(self):
        return len(self.items)

    def __getitem__(self, row):
        self.n_reads += 1
        return self.items[row]


@pytest.mark.parametrize(
    "dataset",
    [
        TensorDataset(torch.tensor(COLOUR).permute(0, 3, 1, 2), torch.zeros(24)),
        Items(COLOUR),
        Items([(Image.fromarray(image), 0) for image in COLOUR]),
        Items([{"image": torch.tensor(image).float(), "label": 0} for image in COLOUR]),
    ],
    ids=["tensors", "arrays", "pil", "dicts"],
)
def test_datasets_train_and_score_as_arrays(colour, dataset):
    scores = detector().fit(dataset).anomaly_score(dataset)
    assert_allclose(scores, colour.anomaly_score(COLOUR), rtol=1e-3)


def test_a_dataset_is_not_read_again_for_each_epoch():
    short, long = Items(COLOUR), Items(COLOUR)
    detector(max_epochs=1).fit(short)
    detector(max_epochs=4).fit(long)
    assert short.n_reads == long.n_reads


def test_inputs_without_an_order_are_refused(colour, folder):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(COLOUR)

    for X, advice in [
        (folder.glob("*.png"), "sorted"),
        (set(folder.iterdir()), "sorted"),
        (DataLoader(Items(COLOUR)), "dataset"),
        (Stream(), "__len__"),
    ]:
        with pytest.raises(TypeError, match=advice):
            colour.predict(X)


def test_a_survey_reads_all_headers_but_few_items_of_a_dataset(folder):
    dataset, rows = Items([PICTURE] * 640), np.arange(640)
    assert Pictures(dataset).survey(rows, None) == [(16, 24, 3, None, None)] * 64
    assert dataset.n_reads == 64
    files = Pictures([folder / "000.png"] * 640)
    assert files.survey(rows, None) == [(16, 24, 3, 255, None)] * 640


def test_a_png_whose_orientation_follows_its_pixels(colour, tmp_path):
    save(np.rot90(PICTURE), path := tmp_path / "a.png", exif=orientation(6))
    data = path.read_bytes()
    tags, pixels, end = (data.index(name) - 4 for name in (b"eXIf", b"IDAT", b"IEND"))
    path.write_bytes(data[:tags] + data[pixels:end] + data[tags:pixels] + data[end:])
    assert_same_score(colour, path, PICTURE, rtol=1e-4)
    assert sizes_of([path]) == {0: (16, 24)}


def sizes_of(items):
    samples = samples_in(Pictures(items), InputFormat((3, 8, 8), (8, 8), file_white=255), print)
    samples.read(np.arange(len(items)))
    return samples.sizes


def test_reading_records_the_upright_sizes_as_stored(tmp_path):
    large = pictures(1, 161, 243)[0]
    items = [
        save(np.rot90(large), tmp_path / "a.jpg", exif=orientation(6)),
        tmp_path / "missing.png",
        save(np.rot90(large), tmp_path / "a.tif", "CMYK", exif=orientation(6)),
        Image.fromarray(PICTURE),
        torch.zeros(3, 9, 11),
    ]
    assert sizes_of(items) == {0: (161, 243), 2: (161, 243), 3: (16, 24), 4: (9, 11)}


def test_a_drafted_pil_image_is_scored_as_drafted(tmp_path):
    with Image.open(save(pictures(1, 64, 96)[0], tmp_path / "a.jpg")) as image:
        image.draft(None, (48, 32))
        assert sizes_of([image]) == {0: (32, 48)}


def test_one_file_starts_no_threads(colour, folder, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    expected = colour.anomaly_score(folder)[0]
    monkeypatch.setattr("threading.Thread.start", lambda _: pytest.fail("a thread was started"))
    assert_allclose(colour.anomaly_score(folder / "000.png"), expected, rtol=1e-4)


def progress_output(capsys):
    with progress_bar("Reading", "sample", 3) as bar:
        for _ in range(3):
            bar.update()
    bar.close()
    return capsys.readouterr().err


def test_a_log_gets_one_plain_line_for_a_progress_bar(capsys):
    [line] = progress_output(capsys).splitlines()  # which also splits at carriage returns
    assert line.startswith("Reading: 100%") and "3/3" in line and line.isascii()


def test_a_terminal_gets_a_moving_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "\rReading:   0%" in progress_output(capsys)


def test_a_notebook_gets_a_moving_bar(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", object())
    assert "\rReading:   0%" in progress_output(capsys)
