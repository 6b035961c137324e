"""How every public method and command grows with its input, on generated data."""

import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import joblib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from joblib.externals.loky import get_reusable_executor
from PIL import Image
from scipy.ndimage import gaussian_filter
from sklearn.model_selection import GridSearchCV

from benchmarks.common import Row, in_new_process, peak_megabytes, resumable, show, timed
from skad import MultiHypothesisAE, SparseCAEDetector, list_images, plot, to_onnx
from skad.datasets import load_class_folders
from skad.model_selection import NoveltySplit, average_precision_scorer, f1_scorer
from skad.synthetic import make_anomalies

SIZES = {"table": (10, 5000, 50_000), "array": (10, 120, 1200), "folder": (10, 120, 1200)}
METHODS = (
    *("decision_function", "score_samples", "anomaly_score", "p_values", "winning_decoder"),
    *("encode", "reconstruct", "anomaly_map", "defect_mask", "inspect", "score", "fit_predict"),
)


def generate(kind: str, n: int, scratch: Path) -> Any:
    rng = np.random.default_rng(0)
    if kind == "table":
        rows = np.tanh(rng.normal(size=(n, 5)) @ rng.normal(size=(5, 37)))
        return pd.DataFrame(rows).add_prefix("column ")
    blobs = gaussian_filter(rng.normal(size=(100, 50, 70, 3)), (0, 5, 5, 0))
    images = (128 + 600 * blobs).clip(0, 255).astype(np.uint8)
    if kind == "array":
        return images[np.arange(n) % 100]
    (folder := scratch / "good").mkdir()
    for at in range(n):
        if at < 100:
            Image.fromarray(images[at]).save(folder / f"{at}.png")
        else:
            os.link(folder / f"{at % 100}.png", folder / f"{at}.png")
    return folder


def time_everything(kind: str, n: int) -> Row:
    warnings.simplefilter("ignore")
    plt.switch_backend("agg")
    with tempfile.TemporaryDirectory() as scratch:
        X, saved = generate(kind, n, Path(scratch)), f"{scratch}/.detector"
        detector, y = MultiHypothesisAE(random_state=0), np.resize([1, 1, -1], n)
        row = {name: timed(getattr(detector, name), X)[1] for name in ("fit", "predict")}
        row["peak MB of fit and predict"] = peak_megabytes()
        row |= {name: timed(getattr(detector, name), X)[1] for name in METHODS}
        calls = {
            "make_anomalies": lambda: make_anomalies(X),
            "f1_scorer": lambda: f1_scorer(detector, X, y),
            "average_precision_scorer": lambda: average_precision_scorer(detector, X, y),
            "NoveltySplit": lambda: list(NoveltySplit().split(y, y)),
            "WorstSamplesDisplay": lambda: plot.WorstSamplesDisplay.from_estimator(detector, X),
            "ScoreDistributionDisplay": (
                lambda: plot.ScoreDistributionDisplay.from_estimator(detector, X, y)
            ),
            "TrainingCurveDisplay": lambda: plot.TrainingCurveDisplay.from_estimator(detector),
            "dump and load": lambda: joblib.load(joblib.dump(detector, saved)[0]),
            "to_onnx": lambda: to_onnx(detector, f"{saved}.onnx"),
        }
        row |= {name: timed(call)[1] for name, call in calls.items()}
        if kind == "folder":
            row["list_images"] = timed(list_images, X)[1]
            row["load_class_folders"] = timed(lambda: load_class_folders(scratch, normal="good"))[1]
            row |= time_commands(str(X), saved)
        return row


def time_commands(folder: str, saved: str) -> Row:
    """Each in a new process, as a shell runs them."""

    def run(*arguments: str) -> None:
        subprocess.run([sys.executable, "-m", "skad", *arguments], check=True, capture_output=True)

    commands = {
        "fit": [folder, "-o", saved, "--model", "multi-hypothesis"],
        "score": [saved, folder, "-o", f"{saved}.csv", "--report", f"{saved}.html"],
        "calibrate": [saved, "-o", saved],
        "export": [saved, "-o", f"{saved}.onnx"],
        "demo": ["-o", f"{saved}.html"],
    }
    return {f"skad {name}": timed(run, name, *rest)[1] for name, rest in commands.items()}


@resumable
def measure(kind: str, n: int) -> Row:
    return in_new_process(time_everything, kind, n)


@resumable
def search(n_folds: int) -> Row:
    X, grid = generate("array", 1500, Path()), {"sparsity": [0.03, 0.1, 0.3]}
    runs = {
        "n_jobs=1": ("loky", 1),
        "n_jobs=2, starting its workers": ("loky", 2),
        "n_jobs=2, again": ("loky", 2),
        "n_jobs=2, on threads": ("threading", 2),
    }
    row: Row = {"fits": 3 * n_folds + 1}
    for name, (backend, n_jobs) in runs.items():
        searcher = GridSearchCV(SparseCAEDetector(random_state=0), grid, cv=n_folds, n_jobs=n_jobs)
        with joblib.parallel_config(backend):
            row[name] = timed(searcher.fit, X)[1]
    get_reusable_executor().shutdown()  # or the next search would find its workers started
    return row


if __name__ == "__main__":
    runs = {f"{kind}, {n:,}": measure(kind, n) for kind, sizes in SIZES.items() for n in sizes}
    show("Seconds", pd.DataFrame(runs).reset_index(names="call").to_dict("records"))
    show("Seconds for a search", [search(n_folds) for n_folds in (2, 6)], digits=1)
