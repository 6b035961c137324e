"""Arrays of images, through the public detectors: layouts, dtypes and scales."""

import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from torch.utils.data import TensorDataset

from skad import CAEDetector
from skad.inputs import ValueRange, resize

quick = settings(derandomize=True, deadline=None, max_examples=25, database=None)


def images(*shape, n=24):
    """One fixed scene, as from a steady camera, with a little noise."""
    rng = np.random.default_rng(0)
    return (rng.integers(20, 120, shape) + rng.integers(0, 6, (n, *shape))).astype(np.uint8)


COLOUR = images(12, 16, 3)
GREY = images(12, 16)


def detector(**params):
    small = {"max_epochs": 2, "channels": (4, 8), "precision": "float32", "device": "cpu"}
    small["validation_fraction"] = 0.25  # cross-fitting takes four times as long
    return CAEDetector(**small | params, random_state=0)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.fixture(scope="module")
def colour():
    return detector().fit(COLOUR)


@pytest.fixture(scope="module")
def grey():
    return detector().fit(GREY)


DTYPES = ["int8", "uint16", "int32", "int64", "float16", "float32", "float64", ">f4", ">u2", "O"]
FORMS = {
    **{dtype: lambda X, dtype=dtype: X.astype(dtype) for dtype in DTYPES},
    "channels first": lambda X: X.transpose(0, 3, 1, 2).copy(),
    "fortran": np.asfortranarray,
    "reversed": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "strided": lambda X: X.repeat(2, axis=2)[:, :, ::2],
    "read-only": read_only,
    "list of arrays": list,
    "list of read-only arrays": lambda X: list(read_only(X)),
    "nested lists": np.ndarray.tolist,
    "tensor": lambda X: torch.tensor(X).permute(0, 3, 1, 2),
    "tensor with gradients": lambda X: torch.tensor(X).float().requires_grad_(),
    "bfloat16": lambda X: torch.tensor(X).bfloat16(),
    "list of tensors": lambda X: list(torch.tensor(X).permute(0, 3, 1, 2)),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS)
def test_the_same_numbers_train_and_score_the_same(colour, form):
    X, expected = FORMS[form](COLOUR), colour.anomaly_score(COLOUR)
    assert_allclose(colour.anomaly_score(X), expected, rtol=1e-4)
    assert_allclose(detector().fit(X).anomaly_score(COLOUR), expected, rtol=1e-3)


@pytest.mark.parametrize("X", [GREY, GREY[:, None], GREY[..., None]], ids=np.shape)
def test_grey_layouts_agree_and_are_kept(grey, X):
    assert_allclose(grey.anomaly_score(X), grey.anomaly_score(GREY), rtol=1e-4)
    assert_allclose(grey.reconstruct(X), grey.reconstruct(GREY).reshape(X.shape), rtol=1e-4)


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((9, 14, 2), (9, 14)),
        ((4, 9, 14), (9, 14)),
        ((10, 10, 7), (10, 10)),
        ((5, 12, 16), (12, 16)),
    ],
)
def test_the_channel_axis_is_found(shape, size):
    X = images(*shape)
    fitted = detector().fit(X)
    assert fitted.anomaly_map(X).shape == (24, *size)
    assert fitted.reconstruct(X).shape == X.shape


def test_an_ambiguous_channel_axis_needs_image_shape():
    X = images(8, 9, 10)
    with pytest.raises(ValueError, match="image_shape"):
        detector().fit(X)
    assert detector(image_shape=(8, 9, 10)).fit(X).image_size_ == (8, 9)
    assert detector(image_shape=(9, 10, 8)).fit(X).image_size_ == (9, 10)


def test_boolean_images_score_as_zeros_and_ones():
    X = GREY > 70
    fitted = detector().fit(X)
    assert_allclose(fitted.anomaly_score(X), fitted.anomaly_score(X * 1.0), rtol=1e-4)


def test_another_size_is_resized(colour):
    large = COLOUR.repeat(3, axis=1).repeat(2, axis=2)
    assert_allclose(colour.anomaly_score(large), colour.anomaly_score(large * 1.0), rtol=1e-4)
    assert colour.reconstruct(large).shape == large.shape
    assert colour.anomaly_map(large).shape == (24, 36, 32)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("image_size", ["auto", 8])
def test_the_input_is_left_unchanged(dtype, image_size):
    X = COLOUR.astype(dtype)
    detector(image_size=image_size, noise=0.5, validation_fraction="auto").fit(X).reconstruct(X)
    assert_array_equal(X, COLOUR)


def test_a_memory_map_is_read_in_pieces(colour, tmp_path):
    np.save(tmp_path / "X.npy", images(64, 64, 3, n=2000))
    X = np.load(tmp_path / "X.npy", mmap_mode="r")
    tracemalloc.start()
    fitted = detector(image_size=8, max_epochs=1).fit(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 2
    assert_allclose(fitted.anomaly_score(X[:5]), fitted.anomaly_score(np.array(X[:5])), rtol=1e-4)


def test_a_dataset_of_rows_is_a_table():
    table = GREY[:, 0].astype(np.float32)
    fitted = CAEDetector(max_epochs=2, random_state=0).fit(TensorDataset(torch.tensor(table)))
    assert fitted.anomaly_map(table).shape == (24, 16)


@pytest.mark.parametrize("X", [COLOUR, COLOUR.transpose(0, 3, 1, 2)], ids=np.shape)
def test_flat_images_score_as_folded_ones(colour, X):
    flat = X.reshape(24, -1)
    fitted = detector(image_shape=X.shape[1:]).fit(flat)
    assert_allclose(fitted.anomaly_score(flat), colour.anomaly_score(COLOUR), rtol=1e-3)
    assert_allclose(fitted.reconstruct(flat), fitted.reconstruct(X).reshape(24, -1), rtol=1e-4)
    with pytest.raises(ValueError, match="575 features"):
        fitted.predict(flat[:, 1:])


@pytest.mark.parametrize("scaler", [StandardScaler, MinMaxScaler])
def test_a_scaler_may_take_anomalies_far_out_of_range(scaler):
    flat = GREY.reshape(24, -1)
    pipeline = make_pipeline(scaler(), detector(image_shape=(12, 16))).fit(flat)
    anomalies = np.stack([flat[0] + 121, flat[0] * 0, flat[0] * 0 + 255, flat[0, ::-1]])
    assert_array_equal(pipeline.predict(anomalies), -1)
    with pytest.raises(ValueError, match="another scale"):
        pipeline[-1].predict(flat)


def test_standardised_digits_are_not_taken_for_0_to_255():
    digits = load_digits().data[:600] * 15  # rarely inked pixels get z-scores of over 20
    pipeline = make_pipeline(StandardScaler(), detector(image_shape=(8, 8), pooling="mean")).fit(
        digits
    )
    average = digits.mean(axis=0) + 0.3 * digits.std(axis=0) * np.resize([1, -1], 64)
    assert_array_equal(pipeline.predict(average[None]), 1)
    with pytest.raises(ValueError, match="another scale"):
        pipeline[-1].predict(digits)
    with pytest.raises(ValueError, match="rescaled numbers"):
        pipeline[-1].predict([Image.new("L", (8, 8))])


SCALES = {
    "0-1": COLOUR / 255,
    "0-255": COLOUR,
    "12-bit": COLOUR.astype(np.uint16) * 16,
    "16-bit": COLOUR.astype(np.uint16) * 257,
    "signed": COLOUR / 64 - 1,
}


@pytest.mark.parametrize(
    ("trained", "others"),
    [
        ("0-1", ["0-255", "12-bit", "16-bit"]),
        ("0-255", ["0-1", "16-bit", "signed"]),
        ("12-bit", ["0-1", "0-255"]),
        ("16-bit", ["0-1", "0-255"]),
        ("signed", ["0-255", "16-bit"]),
    ],
)
def test_another_scale_is_refused_but_anomalies_are_not(trained, others):
    X = SCALES[trained]
    fitted = detector().fit(X)
    for other in others:
        with pytest.raises(ValueError, match="another scale"):
            fitted.predict(np.concatenate([X, SCALES[other][:1]]))
    hot, blank = X[0].astype(float), np.zeros(X.shape[1:])
    hot[3, 4] = 100.0 * X.max()
    odd = np.stack([hot, blank, blank + X.max(), X[0] * 2, X[0] // 2])
    assert np.isfinite(fitted.anomaly_score(odd)).all()


def test_a_dark_frame_of_a_12_bit_camera_is_an_anomaly():
    black_level = 100 + COLOUR[:1] % 8
    assert_array_equal(detector().fit(SCALES["12-bit"]).predict(black_level), -1)


@pytest.mark.parametrize("trained", ["0-1", "0-255", "12-bit"])
@pytest.mark.parametrize("top", [4095, 65535])
def test_a_saturated_frame_is_an_anomaly(trained, top):
    fitted = detector().fit(SCALES[trained])
    assert_array_equal(fitted.predict(np.full(COLOUR[:1].shape, top, np.uint16)), -1)


def test_a_nearly_saturated_frame_of_a_12_bit_camera_is_an_anomaly():
    frames = np.stack([65535 - COLOUR[0].astype(int), np.full(COLOUR[0].shape, 65535)])
    frames[1, 0] = SCALES["12-bit"][0, 0]
    assert_array_equal(detector().fit(SCALES["12-bit"]).predict(frames), -1)


def test_a_saturated_training_frame_leaves_the_scale_alone():
    X = SCALES["12-bit"].copy()
    X[5] = 65535
    with pytest.raises(ValueError, match="another scale"):
        detector().fit(X).predict(SCALES["16-bit"] * 2)


@quick
@given(st.sampled_from(list(SCALES)), st.integers(1, 23), st.integers(0, 23), st.floats(5, 1e6))
def test_a_hot_pixel_does_not_move_white_however_the_images_are_batched(scale, cut, row, factor):
    X = torch.tensor(SCALES[scale].astype(np.float32)).movedim(3, 1)
    clean = ValueRange.of(X).without_outliers()
    assert (clean.low, clean.high) == (X.min(), X.max())
    X[row, :, 3, 4] = factor * X.abs().max()
    found = (ValueRange.of(X[:cut]) | ValueRange.of(X[cut:])).without_outliers()
    assert found.nominal == pytest.approx(clean.nominal, abs=0.1)


def test_blank_training_images():
    fitted = detector().fit(np.zeros_like(GREY))
    assert_array_equal(fitted.predict(np.zeros_like(GREY[:1])), 1)


@quick
@given(arrays(np.uint8, st.tuples(st.just(1), st.integers(1, 30), st.integers(5, 30), st.just(3))))
def test_no_8_bit_picture_is_refused_and_all_forms_of_it_agree(colour, X):
    expected = colour.anomaly_score(X)
    assert np.isfinite(expected).all()
    assert_allclose(colour.anomaly_score(X.astype(float)), expected, rtol=1e-4)
    assert_allclose(colour.anomaly_score([Image.fromarray(X[0])]), expected, rtol=1e-4)


@quick
@given(st.lists(st.integers(0, 23), min_size=1))
def test_a_score_does_not_depend_on_the_batch(colour, rows):
    expected = colour.anomaly_score(COLOUR)[rows]
    assert_allclose(colour.anomaly_score(COLOUR[rows]), expected, rtol=1e-3)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e300])
def test_values_that_are_not_finite_are_refused(colour, value):
    X = COLOUR.astype(float)
    X[5, 1, 2, 0] = value
    for method in (detector().fit, detector(image_size=8).fit, colour.predict):
        with pytest.raises(ValueError, match="NaN, infinity"):
            method(X)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (COLOUR[:0], "at least one image"),
        (COLOUR[None], "at least one image"),
        (COLOUR[0], r"X\[None\]"),
        (GREY[0], r"X\[None\]"),
        (GREY, "3 channel"),
        (COLOUR[..., :2], "3 channel"),
        (COLOUR * 1j, "Complex"),
    ],
)
def test_wrong_shapes_are_refused(colour, X, message):
    with pytest.raises(ValueError, match=message):
        colour.predict(X)


def test_one_colour_image_is_not_taken_for_many_grey_ones(grey):
    with pytest.raises(ValueError, match="one colour image"):
        grey.predict(COLOUR[0])


@quick
@given(st.tuples(*[st.integers(365, 600)] * 2), st.tuples(*[st.integers(1, 500)] * 2))
def test_large_images_resize_as_torch_resizes_them(before, after):
    pixels = torch.from_numpy(
        np.random.default_rng(0).integers(256, size=(2, 2, *before), dtype="u1")
    )
    expected = F.interpolate(pixels.double(), after, mode="bilinear", antialias=True)
    assert_allclose(resize(pixels, after), expected, atol=0.05)


def test_a_tall_strip_is_shortened_before_it_is_widened(monkeypatch):
    monkeypatch.setattr(F, "interpolate", lambda *_, **__: pytest.fail("20,000² values"))
    strip = torch.arange(20_000.0).view(1, 1, -1, 1)
    assert_allclose(resize(strip, (1, 20_000)), np.full((1, 1, 1, 20_000), 9999.5), rtol=1e-3)
