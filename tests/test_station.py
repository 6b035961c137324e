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
from skad.cli import _measuring
from skad.inputs import _read
from skad.scoring import Threshold
from tests.test_cli import QUICK, _in_a_copy, prepared, read_csv, run  # noqa: F401 (fixtures)


def read_json():
    return json.loads(Path("r.json").read_text("utf-8"), parse_constant=pytest.fail)


def enlarge(source, target, size):
    Image.open(source).resize(size[::-1], Image.Resampling.NEAREST).save(target)


def write_images(folder, count, low, high):
    os.makedirs(folder)
    images = np.random.default_rng(count).integers(low, high, (count, 12, 16), dtype=np.uint8)
    for index, image in enumerate(images):
        Image.fromarray(image).save(f"{folder}/{index:02}.png")


def write_video(path, count, spotted=()):
    """Ten lossless frames a second, like the images in `train`."""
    av = pytest.importorskip("av")
    frames = np.random.default_rng(count).integers(100, 130, (count, 12, 16), dtype=np.uint8)
    frames[list(spotted), 2:8, 2:8] = 255
    with av.open(path, "w") as container:
        stream = container.add_stream("ffv1", 10, width=16, height=12, pix_fmt="gray")
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "gray")))
        container.mux(stream.encode())


def listed(out):
    """The lines of the training images that look wrong, without their scores."""
    return re.findall(r"^ +\S+  (.+)$", out, re.M)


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
    assert [entry["reason"] for entry in entries] == found.reasons


def test_chunks_are_sized_by_pixels(monkeypatch):
    enlarge("test/good/05.png", "test/good/05.png", (60, 48))
    lengths, examine = [], _measuring.examine

    def counted(model, samples, verbose):
        lengths.append(len(samples))
        return examine(model, samples, verbose)

    monkeypatch.setattr(_measuring, "examine", counted)
    monkeypatch.setattr(_measuring, "_BATCH_PIXELS", 10 * 12 * 16)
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
    first = {"path": "test/good/00.png", "is_anomaly": True, "reason": "", "regions": [], **missing}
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


@pytest.mark.parametrize("options", ["", "--masks masks --regions r.json"])
def test_each_image_is_decoded_once_and_a_log_stays_clean(options, monkeypatch, capsys):
    decoded, decode = [], _read.decode

    def counted(path, *args):
        decoded.append(path)
        return decode(path, *args)

    monkeypatch.setattr(_read, "decode", counted)
    assert run(f"score d.joblib test -o scores.csv {options}") == 0
    assert sorted(decoded) == skad.list_images("test")
    assert "\r" not in capsys.readouterr().err


def test_fit_lists_the_images_that_look_wrong_once(capsys):
    shutil.copy("test/spot/00.png", "train/stray.png")
    assert run(f"fit train -o d.joblib --n-sigma 0 {QUICK}") == 0
    out, err = capsys.readouterr()
    detector, paths = joblib.load("d.joblib"), skad.list_images("train")
    worst = [paths[row] for row in np.argsort(-detector.training_scores_)]
    assert listed(out) == ["train/stray.png  (far out)", *worst[1:10]]
    assert f"look wrong: {detector.is_anomalous(detector.training_scores_).sum()} of 41." in out
    assert "stray.png" not in err
    assert run(f"fit train -o d.joblib --contamination auto {QUICK}") == 0
    assert listed(capsys.readouterr().out)[0].startswith("train/stray.png")
    assert run(f"fit train -o d.joblib --quiet {QUICK}") == 0
    assert capsys.readouterr().err.count("stray.png") == 1


def test_fit_learns_from_reviewed_rejects(capsys):
    assert run(f"fit train -o d.joblib --anomalies test/spot --false-alarms test/good {QUICK}") == 0
    out, saved = capsys.readouterr().out, joblib.load("d.joblib")
    assert "on 60 images (20 reviewed)" in out
    assert "going by 40 images" in out
    assert "caught 4 of 4 known anomalies unseen, and 4 without" in out
    assert all(line.startswith("train") for line in listed(out))
    assert saved.use_anomalies
    assert saved.predict("test/spot").tolist() == [-1] * 4


def test_products_are_named_and_stay_text(capsys):
    shutil.copytree("train", "line/grey")
    write_images("line/=é", 20, 200, 230)
    write_images("rejects/=é", 2, 200, 230)
    assert run(f"fit line -o d.joblib --product-by-subfolder --false-alarms rejects {QUICK}") == 0
    assert "62 images of 2 products" in capsys.readouterr().out
    shutil.copy("line/=é/00.png", "a.png")
    Path("b.png").touch()
    assert run("score d.joblib test/good/00.png a.png b.png -o scores.csv --regions r.json") == 3
    assert Path("scores.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    assert [row["product"] for row in read_csv()] == ["grey", "'=é", ""]
    assert [entry["product"] for entry in read_json()] == ["grey", "=é", None]


def test_drift_is_told_and_known_anomalies_are_none(capsys):
    write_images("test/noisy", 30, 70, 160)
    assert run("score d.joblib test/noisy -o scores.csv --report r.html --quiet") == 0
    drift = joblib.load("d.joblib").check_drift("test/noisy")
    for text in (capsys.readouterr().err, Path("r.html").read_text("utf-8")):
        assert f"drifted as a whole: the median score is {drift.ratio:.2f} times" in text
        assert f"Reason: {drift.reason}." in text
    assert run("score d.joblib test -o scores.csv --report r.html --normal good") == 0
    assert capsys.readouterr().err == ""
    assert "no drift" in Path("r.html").read_text("utf-8")
    assert run("score d.joblib test -o scores.csv --normal noisy") == 0
    assert "normal images of this batch have drifted" in capsys.readouterr().err


def test_fit_and_calibrate_take_videos(capsys):
    write_video("drive.mkv", 60, spotted=[30, 31])
    assert run(f"fit drive.mkv -o d.joblib {QUICK}") == 0
    out = capsys.readouterr().out
    assert "on 60 frames" in out
    assert len([line for line in listed(out) if "drive.mkv at 0:03." in line]) == 1

    for count, path in enumerate(["cars/a/1/v.mkv", "cars/a/2/v.mkv"], start=20):
        os.makedirs(os.path.dirname(path))
        write_video(path, count)
    write_video("bad.mkv", 5, spotted=range(5))
    options = "--product-by-subfolder --group-by-subfolder --anomalies bad.mkv"
    assert run(f"fit cars -o d.joblib {options} {QUICK}") == 0
    assert "caught 5 of 5 known" in capsys.readouterr().out
    write_video("good.mkv", 15)
    assert run("calibrate d.joblib good.mkv --anomalies bad.mkv -o d.joblib") == 0
    assert joblib.load("d.joblib").predict(["good.mkv", "bad.mkv"]).tolist() == [1] * 15 + [-1] * 5


def test_frames_have_their_times_and_their_own_masks():
    write_video("v.mkv", 12, spotted=[7])
    assert (
        run("score d.joblib test/good/00.png v.mkv -o scores.csv --masks m --regions r.json") == 0
    )
    still, *rows = read_csv()
    assert list(still)[-3:] == ["reason", "frame", "time"]
    assert (still["frame"], still["time"]) == ("", "")
    assert [(row["path"], row["frame"]) for row in rows] == [("v.mkv", str(i)) for i in range(12)]
    assert (rows[7]["time"], rows[7]["is_anomaly"]) == ("0.7", "True")
    entry = read_json()[8]
    assert (entry["frame"], entry["time"], entry["mask"]) == (7, 0.7, "m/v.mkv.000007.png")
    assert np.array(Image.open(entry["mask"]))[4, 4] == 255
    assert len(list(Path("m").rglob("*.png"))) == 13


def test_the_report_of_a_video_shows_moments():
    write_video("v.mkv", 120, spotted=[*range(20, 55), 90])
    Path("empty.mp4").touch()
    assert run("score d.joblib v.mkv empty.mp4 -o scores.csv --report r.html") == 3
    page = Path("r.html").read_text("utf-8")
    assert "of 120 frames flagged" in page
    assert "<code>empty.mp4</code>, frame 0: it is empty" in page
    assert page.count('aria-label="Timeline"') == 1
    shown = re.findall(r" at 0:(\S+) \(frame", page.split("<h2>Worst moments</h2>")[1])
    times = np.array(shown, float)
    assert 9.0 in times[:2]
    assert ((times > 1) & (times < 6.4)).sum() == 1
    assert np.diff(np.sort(times)).min() > 0.99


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
    thresholds = [Threshold(limit, 0, 1, two_sided=False) for limit in limits]
    estimates = map(Threshold.false_alarm_rate, thresholds, samples, strict=True)
    rate, low, high = np.transpose(list(estimates))
    truth = stats.lognorm.sf(limits, 1)
    assert ((low <= truth) & (truth <= high)).mean() > 0.93
    assert rate.mean() == pytest.approx(truth.mean(), rel=0.25)
