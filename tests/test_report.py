import base64
import io
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from skad import CAEDetector
from skad.cli._findings import Findings
from skad.cli._report import write_report

NAME = "<i>é & $title.png"


@pytest.fixture(scope="module")
def findings():
    """40 normal images, two with a bright patch, and one that is as good as the normal ones."""
    X = np.random.default_rng(0).integers(100, 130, (43, 12, 16), dtype=np.uint8)
    X[40, 1:5, 11:15], X[41, 7:11, 1:5] = 255, 200
    detector = CAEDetector(max_epochs=3, channels=(4, 8), random_state=0).fit(X[:40])
    scores = detector.anomaly_score(X)
    scores[42] = np.median(scores[:40])
    names = [f"{row}.png" for row in range(40)] + [NAME, "41.png", "42.png"]
    return Findings(detector, X, names, scores, ["good"] * 40 + ["<b>", "<b>", "same"], "good")


def report(findings, folder):
    write_report(findings, NAME, folder / "report.html")
    return (folder / "report.html").read_text("utf-8")


def pictures(page):
    encoded = re.findall(r'src="data:image/\w+;base64,([^"]+)"', page)
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(data)))) for data in encoded]


def test_figures(findings, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    page = report(findings, tmp_path)
    assert f"{(findings.scores > findings.detector.threshold_).sum()} of 43 images flagged" in page
    assert "against the normal one is 0.833" in page
    rows = re.findall(r"<tr><td>(.*?)</td><td>(\d+)</td>.*?<td>([^<]*)</td></tr>", page)
    assert rows == [("good", "40", "normal"), ("&lt;b&gt;", "2", "1.000"), ("same", "1", "0.500")]


def test_worst_images_share_one_colour_scale(findings, tmp_path):
    worst, worst_heat, second, second_heat, *_ = pictures(report(findings, tmp_path))
    np.testing.assert_array_equal([worst[..., 0], second[..., 0]], findings.X[40:42])
    hottest = (252, 255, 164)
    assert (worst_heat[1:5, 11:15] == hottest).all(2).any()
    assert second_heat[7:11, 1:5].sum(2).max() == second_heat.sum(2).max() < sum(hottest) - 100


def test_the_page_stays_small_for_100_000_images(findings, tmp_path):
    n = 100_000
    names = [f"{row % 5000}/{row}.png" for row in range(n)]
    scores = np.random.default_rng(0).lognormal(size=n)
    scores[:1000] = np.nan
    many = Findings(
        findings.detector,
        np.broadcast_to(findings.X[0], (n, 12, 16)),
        names,
        scores,
        classes=[os.path.dirname(name) for name in names],
        normal="0",
        unreadable=dict.fromkeys(names[:1000], "it is empty"),
    )
    page = report(many, tmp_path)
    assert len(page) < 100_000
    for words in ("of 99,000 images flagged", "And 950 more", "And 4,970 more"):
        assert words in page


def test_nothing_readable(findings, tmp_path):
    nothing = Findings(findings.detector, [NAME], [NAME], np.array([np.nan]), ["."])
    nothing.unreadable = {NAME: "it is empty"}
    page = report(nothing, tmp_path)
    assert "0 of 0 images flagged" in page
    assert "&lt;i&gt;é &amp; $title.png</code>: it is empty" in page


def test_in_a_browser(findings, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser:
        pytest.skip("chromium is not on PATH")
    report(findings, tmp_path)
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync --window-size=1000,1400 --dump-dom"
    )
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    command = [browser, *flags.split(), *["--no-sandbox"] * as_root]
    command += [f"--user-data-dir={tmp_path / 'profile'}", f"--screenshot={tmp_path / 'shot.png'}"]
    command.append((tmp_path / "report.html").as_uri())
    dom = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()

    assert "<code>&lt;i&gt;é &amp; $title.png</code>" in dom
    assert not re.search(r'<i>|<script|href=|url\(|src="(?!data:)', dom)
    assert dom.count("<figure>") == 24
    # The second worst image's patch has this grey, so the embedded pictures were drawn.
    shot = np.asarray(Image.open(tmp_path / "shot.png").convert("RGB"))
    assert (shot == 200).all(2).sum() > 900
