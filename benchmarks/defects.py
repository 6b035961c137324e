"""Seven defect sets, from files to results: skad against anomalib's PatchCore and AnomalyDINO."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from sklearn.metrics import f1_score, roc_auc_score

from benchmarks.common import (
    RESULTS,
    SEEDS,
    Row,
    data_folder,
    each,
    in_new_process,
    peak_megabytes,
    race,
    resumable,
    show,
    timed,
)
from benchmarks.data import defect_sets
from benchmarks.peers import PEERS, run_peer
from skad import ACBAutoencoder, CAEDetector, MultiHypothesisAE, SparseCAEDetector
from skad.datasets import load_masks, load_mvtec
from skad.metrics import aupro_score, pixel_auc_score
from skad.nn import rescale

SIZE = (256, 256)
DETECTORS = {
    "sparse": SparseCAEDetector,
    "CAE": CAEDetector,
    "ACB": ACBAutoencoder,
    "MH-AE": MultiHypothesisAE,
}
SETTINGS = {
    "skad, backbone": {"backbone": "auto"},
    "skad": {},
    "skad, backbone, peak": {"backbone": "auto", "pooling": "peak"},
}


def judge(folder: Path, scores: np.ndarray, maps: np.ndarray, masks: np.ndarray) -> Row:
    test = load_mvtec(folder, subset="test")
    row = {"image AUC": roc_auc_score(-test.y, scores)}
    if (folder / "ground_truth").exists():
        truth = load_masks(test.masks, SIZE)
        row |= {"pixel AUC": pixel_auc_score(truth, maps), "AUPRO": aupro_score(truth, maps)}
        row["mask F1"] = f1_score(truth.ravel(), masks.ravel())
    return row


@resumable
def peer(data: Path, name: str, method: str) -> Row:
    folder = defect_sets(data)[name]
    run = run_peer(folder, method)
    maps = rescale(torch.from_numpy(run["maps"]), SIZE).numpy()
    # It has no held-out images, so the good test images set the level, by skad's rule.
    peaks = maps[load_mvtec(folder, subset="test").y == 1].max((1, 2))
    masks = maps > peaks.mean() + 1.5 * peaks.std()
    return {
        "set": name,
        "method": method,
        **judge(folder, run["scores"], maps, masks),
        **run["costs"],
    }


def run_skad(folder: Path, params: dict[str, Any], seed: int) -> Row:
    train, test = load_mvtec(folder), load_mvtec(folder, subset="test")
    detector = SparseCAEDetector(random_state=seed, **params)
    SparseCAEDetector(max_epochs=1, validation_fraction=0, **params).fit(train.X[:2])  # imports
    row = {"fit, s": timed(detector.fit, train.X)[1]}
    result, row["score, s"] = timed(detector.inspect, test.X, SIZE)
    row["one image, ms"] = 1000 * race(3, 1, one=lambda: detector.inspect(test.X[:1]))["one"]
    row["peak MB"] = peak_megabytes()
    flagged = result.labels == -1
    row |= {"false alarms": flagged[test.y == 1].mean(), "found": flagged[test.y == -1].mean()}
    if (folder / "ground_truth").exists():
        found = np.flatnonzero(flagged & (test.y == -1))
        row["box on the defect"] = np.mean(
            [touches(result.regions[at][0].box, test.masks[at]) for at in found]
        )
    return judge(folder, result.scores, result.maps, result.masks) | row


def touches(box: tuple[int, ...], mask_file: str) -> bool:
    with Image.open(mask_file) as image:
        mask = load_masks([mask_file], image.size[::-1])[0]
    return bool(mask[box[0] : box[2], box[1] : box[3]].any())


@resumable
def ours(data: Path, name: str, method: str, seed: int) -> Row:
    result = in_new_process(run_skad, defect_sets(data)[name], SETTINGS[method], seed)
    return {"set": name, "method": method, **result}


def fitted(data: Path, name: str, kind: str, backbone: bool, n: int | None, seed: int) -> Any:
    """On `n` training images, drawn by the seed. Features are cached, so this is not for timing."""
    params = {"backbone": "auto", "memory": RESULTS / "features"} if backbone else {}
    train = load_mvtec(defect_sets(data)[name], random_state=seed)
    return DETECTORS[kind](random_state=seed, **params).fit(train.X[:n])


@resumable
def accuracy(data: Path, name: str, kind: str, backbone: bool, n: int | None, seed: int) -> Row:
    test = load_mvtec(defect_sets(data)[name], subset="test")
    auc = fitted(data, name, kind, backbone, n, seed).score(test.X, test.y)
    return {"detector": kind, "backbone": backbone, "images": n or "all", "set": name, "AUC": auc}


@resumable
def false_alarms(data: Path, name: str, n: int, seed: int) -> Row:
    test = load_mvtec(defect_sets(data)[name], subset="test")
    detector = fitted(data, name, "sparse", True, n, seed)
    errors = detector.anomaly_score(test.X[test.y == 1])
    row = {"images": n, "μ + 1.5σ": detector.is_anomalous(errors).mean()}
    for rate in (
        r for r in (0.05, 0.01) if n * r >= 1 and len(detector._reference.errors) * r > 0.9
    ):
        row[f"{rate:.0%}"] = (
            detector.set_params(false_alarm_rate=rate).calibrate().is_anomalous(errors).mean()
        )
    return row


if __name__ == "__main__":
    data = data_folder(__doc__)
    names = list(defect_sets(data))
    rows = [peer(data, name, method) for method in PEERS for name in names]
    rows += [ours(data, name, method, 0) for method in SETTINGS for name in names]
    runs = pd.DataFrame(rows).set_index(["method", "set"])
    for column in ("image AUC", "fit, s"):
        show(column, runs[column].unstack(sort=False).reset_index().to_dict("records"))
    totals = {c: "sum" if c.endswith(", s") else "mean" for c in runs} | {"peak MB": "max"}
    show(
        "All sets", runs.groupby("method", sort=False).agg(totals).reset_index().to_dict("records")
    )

    rows = each(accuracy, [data], names, DETECTORS, [True, False], [None], SEEDS)
    rows += each(accuracy, [data], names, ["sparse"], [True], [4], SEEDS)
    table = pd.DataFrame(rows).pivot_table(
        "AUC", ["images", "backbone", "detector"], "set", sort=False
    )
    show("Image AUC", table.assign(mean=table.mean(axis=1)).reset_index().to_dict("records"))
    show("False alarms", each(false_alarms, [data], names, [5, 10, 25], SEEDS), by=["images"])
