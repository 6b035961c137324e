import os
import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy import sparse
from sklearn.datasets import load_wine
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline

from skad import CAEDetector
from skad.plot import ScoreDistributionDisplay, TrainingCurveDisplay, WorstSamplesDisplay

QUICK = {"max_epochs": 3, "channels": (4, 8), "validation_fraction": 0.25, "random_state": 0}


@pytest.fixture(autouse=True)
def _no_windows():
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def images():
    """40 normal images, then one with a red patch at the top right."""
    images = np.random.default_rng(0).integers(100, 130, (41, 12, 16, 3), dtype=np.uint8)
    images[40, 1:5, 11:15] = (255, 0, 0)
    return images


@pytest.fixture(scope="module")
def detector(images):
    return CAEDetector(**QUICK).fit(images[:40])


def test_worst_samples_come_first_on_one_scale(detector, images):
    display = WorstSamplesDisplay.from_estimator(detector, images, n_samples=3)
    assert display.rows.tolist() == np.argsort(-detector.anomaly_score(images))[:3].tolist()
    assert display.names[0] == "row 40"
    assert [ax.get_ylabel() for ax in display.axes_[:, 0]] == ["Input", "Reconstruction", "Error"]
    assert {ax.images[0].get_clim() for ax in display.axes_[2]} == {(0, display.maps.max())}
    assert display.maps[0, 1:5, 11:15].max() == display.maps.max()
    expected = detector.reconstruct(images[display.rows]).clip(0, 255)
    np.testing.assert_allclose(display.reconstructions, expected, atol=0.51)
    display.figure_.canvas.draw()


@pytest.mark.parametrize(
    ("convert", "params"),
    [
        (lambda X: X / 255, {}),
        (lambda X: X.astype(np.uint16) * 257, {}),
        (lambda X: torch.tensor(X).permute(0, 3, 1, 2), {}),
        (lambda X: X.reshape(len(X), -1), {"image_shape": (12, 16, 3)}),
        (lambda X: [Image.fromarray(image) for image in X], {"image_size": 8}),
    ],
    ids=["fractions", "16 bits", "channels first", "flat", "PIL"],
)
def test_every_layout_shows_the_same_picture(images, convert, params):
    images = images.copy()
    images[:, 0] = 255  # shows the detector what white is
    detector = CAEDetector(**QUICK, **params).fit(convert(images[:40]))
    display = WorstSamplesDisplay.from_estimator(detector, convert(images), n_samples=1)
    np.testing.assert_array_equal(display.images, images[40:])
    assert display.reconstructions.mean() == pytest.approx(115, abs=20)


def test_defects_are_outlined(detector, images):
    display = WorstSamplesDisplay.from_estimator(detector, images, n_samples=1)
    (found,) = detector.inspect(images[40:]).regions[0]
    x, y = display.axes_[0, 0].lines[0].get_data()
    corners = np.array([np.nanmin(y), np.nanmin(x), np.nanmax(y), np.nanmax(x)])
    assert tuple(corners + 0.5) == found.box


def test_dim_grey_images_are_brightened(images):
    dim = images[:40, ..., 0] // 8
    display = WorstSamplesDisplay.from_estimator(CAEDetector(**QUICK).fit(dim), dim)
    assert display.images.shape == (6, 12, 16, 3)
    assert (display.images.min(), display.images.max()) == (0, 255)


def test_a_folder_shows_file_names(detector, images, tmp_path):
    (tmp_path := tmp_path / "dents").mkdir()
    Image.fromarray(images[0]).save(tmp_path / "a very long name indeed.png")
    Image.fromarray(images[40]).save(tmp_path / "$_{é$.png")
    display = WorstSamplesDisplay.from_estimator(detector, os.fspath(tmp_path))
    assert display.names == ["dents/$_{é$.png", "…g name indeed.png"]
    np.testing.assert_array_equal(display.images, images[[40, 0]])
    display.figure_.canvas.draw()


def test_frames_are_named_by_file_and_time(detector, images, tmp_path):
    av = pytest.importorskip("av")
    with av.open(str(tmp_path / "drive.mkv"), "w") as container:
        stream = container.add_stream("ffv1", 10, width=16, height=12, pix_fmt="bgr0")
        for pixels in images[25:]:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    display = WorstSamplesDisplay.from_estimator(detector, tmp_path / "drive.mkv", n_samples=1)
    assert display.names == ["drive.mkv\nat 0:01.50"]
    np.testing.assert_array_equal(display.images, images[40:])


def test_a_backbone_has_no_reconstruction(images):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        backbone = torch.nn.Conv2d(3, 8, 3, padding=1)
    detector = CAEDetector(backbone=backbone, pooling="peak", **QUICK).fit(images[:40])
    figure = plt.figure()
    display = WorstSamplesDisplay.from_estimator(detector, images, figure=figure)
    assert display.figure_ is figure
    assert [ax.get_ylabel() for ax in display.axes_[:, 0]] == ["Input", "Error"]


@pytest.mark.filterwarnings("error")
def test_a_table_shows_the_error_by_column():
    X = load_wine(as_frame=True).data[:59].copy()
    detector = CAEDetector(**QUICK).fit(X)
    X.loc[7, "ash"] = 20
    display = WorstSamplesDisplay.from_estimator(detector, X)
    ax = display.axes_[0, 0]
    assert display.rows[0] == 7
    assert ax.get_xticklabels()[ax.images[0].get_array()[0].argmax()].get_text() == "ash"


@pytest.mark.parametrize("names", [[2021, 2022, 2023], [("a", 1), ("a", 2), ("b", 1)]])
def test_column_names_need_not_be_strings(names):
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 3)), columns=pd.Index(names))
    ax = WorstSamplesDisplay.from_estimator(CAEDetector(**QUICK).fit(X), X).axes_[0, 0]
    assert [label.get_text() for label in ax.get_xticklabels()] == list(map(str, names))


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_raw_frame_with_categories(library):
    make_frame = pytest.importorskip(library).DataFrame
    sizes = np.random.default_rng(0).normal(size=60) + [0, 5] * 30
    columns = {"id": [f"n{row}" for row in range(60)], "size": sizes, "kind": ["a", "b"] * 30}
    detector = CAEDetector(**QUICK)
    with pytest.warns(UserWarning, match="ignored"):
        detector.fit(make_frame(columns))
    columns["kind"][7] = "new"
    X = make_frame(columns)
    display = WorstSamplesDisplay.from_estimator(detector, X)
    assert display.names[0] == "row 7"
    assert display.columns[display.maps[0].argmax()] == "kind"
    display.figure_.canvas.draw()
    assert len(ScoreDistributionDisplay.from_estimator(detector, X, X["kind"]).ax_.patches) == 3


def test_a_wide_table_keeps_its_worst_columns():
    X = np.random.default_rng(0).normal(size=(40, 100))
    detector = CAEDetector(**QUICK).fit(X)
    X[3, 97] = 50
    labels = WorstSamplesDisplay.from_estimator(detector, X).axes_[0, 0].get_xticklabels()
    assert len(labels) == 30
    assert "97" in [label.get_text() for label in labels]


def test_a_sparse_table_without_row_access_shows_as_its_array(table):
    detector = CAEDetector(**QUICK).fit(table)
    dense = WorstSamplesDisplay.from_estimator(detector, table)
    display = WorstSamplesDisplay.from_estimator(detector, sparse.coo_matrix(table))
    np.testing.assert_allclose(display.maps, dense.maps)


def test_scores_by_class(detector, images):
    ax = ScoreDistributionDisplay.from_estimator(detector, images, ["ok"] * 40 + ["red"]).ax_
    assert ax.get_legend_handles_labels()[1] == ["ok (n=40)", "red (n=1)", "Threshold"]
    assert [line.get_xdata()[0] for line in ax.lines] == [detector.threshold_]
    assert [patch.get_data().values.sum() for patch in ax.patches] == pytest.approx([1, 1])
    assert ax.patches[1].get_data().values[-1] == 1


def test_a_two_sided_threshold_has_two_bounds_and_finds_low_scores_bad(images):
    detector = CAEDetector(tail="both", error="plain", **QUICK).fit(images[:40])
    lines = ScoreDistributionDisplay.from_estimator(detector, images).ax_.lines
    expected = detector.error_mean_ + np.array([-1.5, 1.5]) * detector.error_std_
    assert [line.get_xdata()[0] for line in lines] == pytest.approx(expected)
    X = np.concatenate([images[:9], np.full_like(images[:1], 115)])
    assert detector.anomaly_score(X).argmin() == 9
    assert WorstSamplesDisplay.from_estimator(detector, X, n_samples=1).rows.tolist() == [9]


def test_training_curve(detector):
    ax = plt.subplots()[1]
    assert TrainingCurveDisplay.from_estimator(detector, ax=ax).ax_ is ax
    for line, key in zip(ax.lines, ["train_loss", "valid_loss"], strict=True):
        assert list(line.get_xdata()) == [1, 2, 3]
        assert list(line.get_ydata()) == detector.history_[:, key]


def test_mistakes_are_named(detector, images, monkeypatch):
    with pytest.raises(NotFittedError):
        TrainingCurveDisplay.from_estimator(CAEDetector())
    with pytest.raises(TypeError, match="not a Pipeline"):
        WorstSamplesDisplay.from_estimator(make_pipeline(detector), images)
    with pytest.raises(ValueError, match="n_samples"):
        WorstSamplesDisplay.from_estimator(detector, images, n_samples=0)
    with pytest.raises(ValueError, match="inconsistent numbers"):
        ScoreDistributionDisplay.from_estimator(detector, images, [0, 1])
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"\[plot\]"):
        TrainingCurveDisplay.from_estimator(detector)


def test_a_dataframes_rows_go_by_its_index(table):
    frame = pd.DataFrame(table).rename(index="part {}".format)
    display = WorstSamplesDisplay.from_estimator(CAEDetector(**QUICK).fit(frame), frame)
    assert display.names == [f"row part {row}" for row in display.rows]
