"""The command line as an inspection station uses it: files, masks, regions and false alarms."""

import json
import os
import re
import shutil
from pathlib import Path

import joblib
import numpy as np
import pytest
from PIL import Image
from scipy import stats

import skad
from skad.cli import _score
from skad.cli._fit import false_alarm_rate
from tests.test_cli import QUICK, _in_a_copy, prepared, read_csv, run  # noqa: F401 (fixtures)


def read_json():
    return json.loads(Path("r.json").read_text("utf-8"), parse_constant=pytest.fail)


def enlarge(source, target, size):
    Image.open(source).resize(size[::-1], Image.Resampling.NEAREST).save(target)


def test_files_and_folders_are_scored_in_the_order_given(capsys):
    assert run("score d.joblib test/spot/01.png -o scores.csv") == 0
    assert [(r["path"], r["is_anomaly"]) for r in read_csv()] == [("test/spot/01.png", "True")]
    inputs = "test/spot/03.png test/good test/spot"
    assert run(f"score d.joblib {inputs} -o scores.csv --normal good --report r.html") == 0
    expected = ["test/spot/03.png", *skad.list_images("test")[:-1]]
    assert [row["path"] for row in read_csv()] == expected
    assert "AUC 1.000" in capsys.readouterr().out


def test_p_values_are_those_of_the_detector():
    assert run("score d.joblib test -o scores.csv") == 0
    expected = joblib.load("d.joblib").p_values("test").tolist()
    assert [float(row["p_value"]) for row in read_csv()] == expected


def test_training_errors_give_no_p_values_and_no_rate(capsys):
    assert run(f"fit train -o d.joblib --set validation_fraction=0 {QUICK}") == 0
    assert "false-alarm rate is unknown" in capsys.readouterr().out
    assert run("score d.joblib test -o scores.csv --regions r.json") == 0
    assert {row["p_value"] for row in read_csv()} == {""}
    assert {entry["p_value"] for entry in read_json()} == {None}


def test_masks_and_regions_are_those_of_inspect():
    enlarge("test/spot/00.png", "test/spot/00.png", (60, 48))
    assert run("score d.joblib test -o plain.csv") == 0
    assert run("score d.joblib test -o scores.csv --masks out/masks --regions r.json") == 0
    assert read_csv() == read_csv("plain.csv")
    found, entries = joblib.load("d.joblib").inspect("test"), read_json()
    assert [entry["path"] for entry in entries] == skad.list_images("test")
    assert (entries[20]["size"], entries[20]["mask"]) == ([60, 48], "out/masks/spot/00.png.png")
    top, left, bottom, right = entries[20]["regions"][0]["box"]
    assert top < 25 < bottom and left < 15 < right
    for entry, mask, regions in zip(entries, found.masks, found.regions, strict=True):
        np.testing.assert_array_equal(Image.open(entry["mask"]), 255 * mask)
        assert [tuple(region["box"]) for region in entry["regions"]] == [r.box for r in regions]
        assert entry["is_anomaly"] == bool(regions)


def test_chunks_are_sized_by_pixels(monkeypatch):
    enlarge("test/good/05.png", "test/good/05.png", (60, 48))
    lengths, inspect = [], skad.SparseCAEDetector.inspect

    def counted(self, X, **options):
        lengths.append(len(X))
        return inspect(self, X, **options)

    monkeypatch.setattr(skad.SparseCAEDetector, "inspect", counted)
    monkeypatch.setattr(_score, "_CHUNK_PIXELS", 10 * 12 * 16)
    assert run("score d.joblib test -o scores.csv --regions r.json") == 0
    assert lengths == [5, 1, 10, 8]
    expected = joblib.load("d.joblib").anomaly_score("test")
    assert [entry["anomaly_score"] for entry in read_json()] == pytest.approx(expected, 1e-4)


def test_like_names_get_a_mask_each():
    for name in ("00.bmp", "00.png.png", "00"):
        shutil.copy("test/spot/00.png", f"test/spot/{name}")
    shutil.copy("test/spot/00.png", "00.png")
    assert run("score d.joblib test train 00.png ./00.png -o scores.csv --masks masks") == 0
    assert len(list(Path("masks").rglob("*.png"))) == 27 + 40 + 1


def test_an_unreadable_file_does_not_pass_and_keeps_no_old_mask():
    command = "score d.joblib test/good -o scores.csv --masks masks --regions r.json"
    assert run(command) == 0
    Path("test/good/00.png").write_bytes(b"")
    assert run(command) == 3
    missing = dict.fromkeys(["anomaly_score", "p_value", "size", "mask"])
    first = {"path": "test/good/00.png", "is_anomaly": True, "regions": [], **missing}
    assert read_json()[0] == first
    assert sorted(os.listdir("masks")) == [f"{row:02}.png.png" for row in range(1, 20)]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("score d.joblib a.png nowhere.png -o x", "No such file or folder: 'nowhere.png'"),
        ("score d.joblib rows.csv -o x", "is a table"),
        ("score d.joblib a.png -o a.png", "also an input"),
        ("score d.joblib a.png -o x --regions a.png", "also an input"),
        ("score d.joblib a.png -o x --regions ./x", "same file"),
        ("score d.joblib a.png a.png.png -o x --masks .", "an input and the mask of"),
        ("score d.joblib a.png -o a.png.png --masks .", "--output and the mask of"),
        ("score d.joblib test -o x --masks x", "same file"),
        ("score d.joblib test -o x --masks test", "would be scored"),
        ("score d.joblib test -o x --masks test/masks", "would be scored"),
        ("score d.joblib test -o x --masks a.png", "a.png"),
        ("fit train -o a.png --roi a.png", "also an input"),
        ("fit train -o x --roi nowhere.png", "nowhere.png"),
        ("calibrate d.joblib -o x --threshold nan", "above 0"),
    ],
)
def test_a_mistake_changes_no_file(command, words, capsys):
    for name in ("a.png", "a.png.png", "rows.csv"):
        shutil.copy("test/spot/00.png", name)
    before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    assert run(command) == 1
    assert words in capsys.readouterr().err
    assert {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")} == before


def test_a_spot_outside_the_roi_is_not_seen(capsys):
    Image.fromarray(np.array([[False, True]])).save("train/roi.png")
    assert run(f"fit train -o d.joblib --roi train/roi.png {QUICK}") == 0
    assert "on 40 images" in capsys.readouterr().out
    os.remove("train/roi.png")
    spotted = np.array(Image.open("test/good/00.png"))
    spotted[2:8, 2:8] = 255
    Image.fromarray(spotted).save("left.png")
    Image.fromarray(spotted[:, ::-1]).save("right.png")
    assert run("score d.joblib test/good/00.png left.png right.png -o scores.csv") == 0
    good, left, right = (float(row["anomaly_score"]) for row in read_csv())
    assert left == pytest.approx(good, 1e-5)
    assert right > 3 * good


def test_the_printed_rate(capsys):
    def printed():
        return re.search(r"about (\S+)% .*: (\S+)% to (\S+)%.* by (\d+) ", capsys.readouterr().out)

    assert run(f"fit train -o d.joblib --false-alarm-rate 0.025 {QUICK}") == 0
    assert printed().groups() == ("2.4", "0.063", "8.8", "40")  # 1/41, and 1 - q ** (1/40)
    assert run("calibrate d.joblib -o d.joblib --threshold 1e9") == 0
    assert printed().groups() == ("1.2", "0", "8.8", "40")
    assert joblib.load("d.joblib").threshold_ == 1e9
    assert run("calibrate d.joblib -o d.joblib --contamination 0.1") == 0
    assert "anomalies among those count too" in capsys.readouterr().out


@pytest.mark.parametrize("n", [5, 20, 200])
@pytest.mark.parametrize("rule", [np.max, lambda scores: scores.mean() + 1.5 * scores.std()])
def test_the_interval_holds_the_true_rate(n, rule):
    samples = np.random.default_rng(n).lognormal(size=(1000, n))
    limits = [rule(scores) for scores in samples]
    rate, low, high = np.transpose(list(map(false_alarm_rate, samples, limits)))
    truth = stats.lognorm.sf(limits, 1)
    assert ((low <= truth) & (truth <= high)).mean() > 0.93
    assert rate.mean() == pytest.approx(truth.mean(), rel=0.25)
