import base64
import copy
import io
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

from skad import CAEDetector
from skad._display import LEFT_OUT, clock, outline
from skad.cli._drawing import timeline
from skad.cli._report import write_report
from skad.cli._results import Results

NAME = "<i>é & $title.png"


@pytest.fixture(scope="module")
def results():
    """40 normal images, two with a bright patch, and one that is as good as the normal ones."""
    X = np.random.default_rng(0).integers(100, 130, (43, 12, 16), dtype=np.uint8)
    X[40, 1:5, 11:15], X[41, 7:11, 1:5] = 255, 200
    detector = CAEDetector(max_epochs=2, channels=(4, 8), random_state=0).fit(X[:40])
    scores = detector.anomaly_score(X)
    scores[42] = np.median(scores[:40])
    names = [f"{row}.png" for row in range(40)] + [NAME, "41.png", "42.png"]
    return Results(detector, X, names, scores, ["good"] * 40 + ["<b>", "<b>", "same"], "good")


def report(results, folder):
    write_report(results, NAME, folder / "report.html")
    return (folder / "report.html").read_text("utf-8")


def pictures(page):
    encoded = re.findall(r'src="data:image/\w+;base64,([^"]+)"', page)
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(data)))) for data in encoded]


def section(page, title):
    return page.split(f"<h2>{title}</h2>")[1].split("<h2>")[0]


def table(page, title):
    rows = re.findall("<tr>(.*?)</tr>", section(page, title))
    return [re.findall("<td>(.*?)</td>", row) for row in rows[1:]]


def names_in(page, title):
    return re.findall("<br><code>(.*?)</code>", section(page, title))


def test_figures(results, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    page = report(results, tmp_path)
    assert f"{(results.scores > results.detector.threshold_).sum()} of 43 images flagged" in page
    assert "against the normal one is 0.833" in page
    rows = [(name, size, auc) for name, size, _, _, auc in table(page, "Classes")]
    assert rows == [("good", "40", "normal"), ("&lt;b&gt;", "2", "1.000"), ("same", "1", "0.500")]


def test_the_false_alarm_interval(results, tmp_path):
    interval = re.search(r"95% interval: (\S+)% to (\S+)%", report(results, tmp_path)).groups()
    expected = results.detector.false_alarm_interval_
    assert np.array(interval, float) / 100 == pytest.approx(expected, rel=0.05)


def test_reasons_and_products(results, tmp_path):
    scores = np.r_[np.full(40, 0.5), 3, 2, 0.5] * results.detector.threshold_
    reasons = ["detail"] * 41 + ["image quality", "whole"]
    products = ["nut"] * 39 + ["<i>"] * 4
    page = report(replace(results, scores=scores, reasons=reasons, products=products), tmp_path)
    assert table(page, "Reasons") == [["detail", "1"], ["image quality", "1"]]
    assert table(page, "Products") == [["&lt;i&gt;", "4", "2", "50.0%"], ["nut", "39", "0", "0.0%"]]
    assert re.findall("<b>(.*?)</b>", page) == ["Flagged: detail", "Flagged: image quality"]
    assert "<i>" not in page


def test_a_long_timeline_is_small_and_keeps_its_peak_and_its_gap():
    scores = np.random.default_rng(0).uniform(1, 2, 200_000)
    scores[50_000], scores[100_000:110_000] = 10, np.nan
    chart = timeline(np.arange(200_000) / 25, scores, np.zeros(200_000, bool), [3])
    curve = re.search('class="curve" d="(.*?)"', chart)[1]
    assert len(chart) < 20_000
    assert curve.count(" 30V") == 1  # the top of the axes
    assert curve.count("M") == 2
    assert ">1:15:00<" in chart


def test_times_read_as_in_a_player():
    assert [clock(time) for time in (0.04, 59.999, 3725.5)] == ["0:00.04", "1:00.00", "1:02:05.50"]


def test_worst_images_share_one_colour_scale(results, tmp_path):
    page = section(report(results, tmp_path), "Worst images")
    worst, worst_heat, second, second_heat, *_ = pictures(page)
    np.testing.assert_array_equal([worst[..., 0], second[..., 0]], results.X[40:42])
    hottest = (252, 255, 164)
    assert (worst_heat[1:5, 11:15] == hottest).all(2).any()
    assert second_heat[7:11, 1:5].sum(2).max() == second_heat.sum(2).max() < sum(hottest) - 100


def enclosed(lines, shape):
    """The pixels with an odd number of lines to their left; and the same from above."""
    crossings = np.zeros((2, shape[0] + 1, shape[1] + 1), int)
    for (left, top), (right, bottom) in lines:
        crossings[0, top:bottom, left] += 1
        crossings[1, top, left:right] += 1
    return np.stack([crossings[0].cumsum(1), crossings[1].cumsum(0)])[:, :-1, :-1] % 2 == 1


@settings(derandomize=True, deadline=None)
@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=7)))
def test_an_outline_encloses_exactly_its_mask(mask):
    assert (enclosed(outline(mask), mask.shape) == mask).all()


def test_flagged_images_have_their_masks_outlined(results, tmp_path):
    figures = section(report(results, tmp_path), "Worst images").split("<figure")[1:]
    assert [("<svg" in figure) for figure in figures] == [("<b>F" in figure) for figure in figures]
    path = re.search('class="outline" d="(.*?)"', figures[0])[1]
    lines = np.array(re.findall(r"\d+", path), int).reshape(-1, 2, 2)
    assert (enclosed(lines, (12, 16)) == results.detector.defect_mask(results.X[40:41])).all()


@pytest.mark.parametrize(
    ("size", "shown", "layout"),
    [((1260, 500), (508, 202), "upright"), ((64, 4096), (16, 1024), "strip")],
)
def test_images_keep_their_own_shape(results, size, shown, layout, tmp_path):
    X = [Image.fromarray(results.X[40]).resize(size[::-1])]
    one = Results(results.detector, X, ["a"], results.detector.anomaly_score(X), ["."])
    page = report(one, tmp_path)
    assert [picture.shape[:2] for picture in pictures(page)] == [shown, shown]
    assert f'<figure class="{layout}">' in page


def test_what_is_outside_the_roi_is_shown_as_left_out(results, tmp_path):
    assert "left out" not in report(results, tmp_path)
    detector = CAEDetector(roi=[[0, 1]], max_epochs=1, random_state=0).fit(results.X[:40])
    page = report(replace(results, detector=detector), tmp_path)
    picture, heat, *_ = pictures(section(page, "Worst images"))
    assert "left out by the region of interest" in page
    np.testing.assert_array_equal(picture[:, 8:, 0], results.X[40, :, 8:])
    assert np.abs(picture[:, :8] - np.array(LEFT_OUT)).max() < 30
    assert (heat == LEFT_OUT).all(2).tolist() == [[True] * 8 + [False] * 8] * 12


def test_the_worst_mistakes_come_first(results, tmp_path):
    scores = np.linspace(0.5, 0.9, 43)
    scores[[3, 7, 40, 41, 42]] = 2, 3, 4, 0.8, 0.2
    page = report(replace(results, scores=scores * results.detector.threshold_), tmp_path)
    assert names_in(page, "Worst misses") == ["42.png", "41.png"]
    assert names_in(page, "Worst false alarms") == ["7.png", "3.png"]
    assert "Anomalies passed: 2 of 3 (66.7%)" in page
    page = report(replace(results, normal=None), tmp_path)
    assert re.findall("<h2>(.*?)</h2>", page) == ["Scores", "Classes", "Worst images"]


@pytest.mark.parametrize("tail", ["upper", "both"])
@pytest.mark.parametrize("spread", [0.3, 1e-5])
def test_each_other_threshold_does_what_the_table_says(results, tail, spread, tmp_path):
    detector = copy.deepcopy(results.detector).set_params(tail=tail).calibrate()
    is_bad = np.arange(43) >= 30
    noise = np.random.default_rng(1).normal(size=43) + 1.5 * is_bad
    scores = detector.threshold_ * np.exp(spread * noise)
    mixed = replace(results, detector=detector, scores=scores)
    mixed.classes = np.where(is_bad, "bad", "good").tolist()
    rows, counts = table(report(mixed, tmp_path), "Other thresholds"), []
    in_use = detector.threshold_
    for threshold, *cells in rows:
        detector.threshold_ = in_use if "in use" in threshold else float(threshold)
        flags = detector.is_anomalous(scores)
        counts.append([flags[is_bad].sum(), flags[~is_bad].sum()])
        assert [int(cell.split()[0]) for cell in cells] == counts[-1]
    assert counts == sorted(counts)
    assert (counts[0][1], counts[-1][0]) == (0, 13)
    assert len(rows) > 3


def test_the_page_stays_small_for_100_000_images(results, tmp_path):
    n = 100_000
    names = [f"{row % 5000}/{row}.png" for row in range(n)]
    scores = np.random.default_rng(0).lognormal(size=n)
    scores[:1000] = np.nan
    many = Results(
        results.detector,
        np.broadcast_to(results.X[0], (n, 12, 16)),
        names,
        scores,
        classes=[os.path.dirname(name) for name in names],
        normal="0",
        unreadable={(name, None): "it is empty" for name in names[:1000]},
    )
    page = report(many, tmp_path)
    assert len(page) < 100_000
    for words in ("of 99,000 images flagged", "And 950 more", "And 4,970 more"):
        assert words in page


def test_nothing_readable(results, tmp_path):
    nothing = Results(results.detector, [NAME], [NAME], np.array([np.nan]), ["."])
    nothing.unreadable = {(NAME, None): "it is empty"}
    page = report(nothing, tmp_path)
    assert "0 of 0 images flagged" in page
    assert "&lt;i&gt;é &amp; $title.png</code>: it is empty" in page


def test_in_a_browser(results, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser:
        pytest.skip("chromium is not on PATH")
    report(results, tmp_path)
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync --window-size=1000,2400 --dump-dom"
    )
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    command = [browser, *flags.split(), *["--no-sandbox"] * as_root]
    command += [f"--user-data-dir={tmp_path / 'profile'}", f"--screenshot={tmp_path / 'shot.png'}"]
    command.append((tmp_path / "report.html").as_uri())
    dom = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()

    assert "<code>&lt;i&gt;é &amp; $title.png</code>" in dom
    assert not re.search(r'<i>|<script|href=|url\(|src="(?!data:)', dom)
    assert section(dom, "Worst images").count("<figure ") == 24
    # The second worst image's patch has this grey, so the embedded pictures were drawn.
    shot = np.asarray(Image.open(tmp_path / "shot.png").convert("RGB"))
    assert (shot == 200).all(2).sum() > 900
    assert (np.abs(shot - np.array([0, 229, 255])).max(2) < 40).sum() > 100  # the outlines
