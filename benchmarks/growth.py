"""How every public method and command grows with its input, on generated data."""

import os
import tempfile
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas as pd
from PIL import Image
from scipy.ndimage import gaussian_filter
from sklearn.model_selection import GridSearchCV

from benchmarks.common import Row, in_new_process, peak_megabytes, race, resumable, show, timed
from skad import MultiHypothesisAE, SparseCAEDetector
from skad.cli import main
from skad.synthetic import make_anomalies

SIZES = {"table": (10, 20_000, 200_000), "array": (10, 1000, 10_000), "folder": (10, 1000, 10_000)}
METHODS = (
    *("fit", "predict", "decision_function", "score_samples", "p_values", "winning_decoder"),
    *("encode", "reconstruct", "anomaly_map", "defect_mask", "calibrate", "score"),
)


def generate(kind: str, n: int, scratch: Path) -> Any:
    rng = np.random.default_rng(0)
    if kind == "table":
        return np.tanh(rng.normal(size=(n, 5)) @ rng.normal(size=(5, 37)))
    blobs = gaussian_filter(rng.normal(size=(100, 50, 70, 3)), (0, 5, 5, 0))
    images = (128 + 600 * blobs).clip(0, 255).astype(np.uint8)
    if kind == "array":
        return images[np.arange(n) % 100]
    (folder := scratch / "images").mkdir()
    for at in range(n):
        if at < 100:
            Image.fromarray(images[at]).save(folder / f"{at}.png")
        else:
            os.link(folder / f"{at % 100}.png", folder / f"{at}.png")
    return folder


def time_everything(kind: str, n: int) -> Row:
    with tempfile.TemporaryDirectory() as scratch:
        X, saved = generate(kind, n, Path(scratch)), f"{scratch}/detector"
        SparseCAEDetector(max_epochs=1).fit(np.eye(20))  # imports are not timed
        detector = MultiHypothesisAE(random_state=0)
        row = {name: timed(getattr(detector, name), X)[1] for name in METHODS[:2]}
        row["peak MB of fit and predict"] = peak_megabytes()
        row |= {name: timed(getattr(detector, name), X)[1] for name in METHODS[2:]}
        row["make_anomalies"] = timed(make_anomalies, X)[1]
        row["dump and load"] = timed(lambda: joblib.load(joblib.dump(detector, saved)[0]))[1]
        commands = {
            "fit": [str(X), "-o", saved, "--quiet"],
            "score": [saved, str(X), "-o", f"{saved}.csv", "--report", f"{saved}.html", "--quiet"],
            "calibrate": [saved, str(X), "-o", saved, "--quiet"],
            "export": [saved, "-o", f"{saved}.onnx"],
        }
        for name, arguments in commands.items() if kind == "folder" else ():
            status, row[f"skad {name}"] = timed(main, [name, *arguments])
            assert status == 0
        return row


@resumable
def measure(kind: str, n: int) -> Row:
    return in_new_process(time_everything, kind, n)


@resumable
def searches() -> list[Row]:
    X, grid = generate("array", 1500, Path()), {"sparsity": [0.03, 0.1, 0.3]}
    detector = SparseCAEDetector(max_epochs=15, random_state=0)
    one, two = (GridSearchCV(detector, grid, cv=2, n_jobs=n, refit=False) for n in (1, 2))
    first = timed(two.fit, X)[1]
    seconds = race(1, 1, one=lambda: one.fit(X), two=lambda: two.fit(X))
    return [
        {"n_jobs=1": seconds["one"], "n_jobs=2": seconds["two"], "with its workers' start": first}
    ]


if __name__ == "__main__":
    runs = {f"{kind}, {n:,}": measure(kind, n) for kind, sizes in SIZES.items() for n in sizes}
    show("Seconds", pd.DataFrame(runs).reset_index(names="call").to_dict("records"))
    show("Seconds for a search", searches(), digits=1)
