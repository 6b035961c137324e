"""Seven defect sets and six varied ones: skad against anomalib's PatchCore and AnomalyDINO."""

import argparse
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
    each,
    in_new_process,
    peak_megabytes,
    race,
    resumable,
    show,
    timed,
)
from benchmarks.data import defect_sets, image_sets, varied_sets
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
FAMILIES = {"defects": defect_sets, "varied": varied_sets}
RATES = ["false alarms", "found"]


def rates(flagged: np.ndarray, y: np.ndarray) -> Row:
    """The shares of the good images and of the anomalies that are flagged."""
    return {"false alarms": flagged[y == 1].mean(), "found": flagged[y == -1].mean()}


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
    folder = image_sets(data)[name]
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
    row |= rates(flagged, test.y)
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
    result = in_new_process(run_skad, image_sets(data)[name], SETTINGS[method], seed)
    return {"set": name, "method": method, **result}


def fitted(data: Path, name: str, kind: str, backbone: bool, n: int | None, seed: int) -> Any:
    """On `n` training images, drawn by the seed. Features are cached, so this is not for timing."""
    params = {"backbone": "auto", "memory": RESULTS / "features"} if backbone else {}
    train = load_mvtec(image_sets(data)[name], random_state=seed)
    return DETECTORS[kind](random_state=seed, **params).fit(train.X[:n])


@resumable
def accuracy(data: Path, name: str, kind: str, backbone: bool, n: int | None, seed: int) -> Row:
    test = load_mvtec(image_sets(data)[name], subset="test")
    detector = fitted(data, name, kind, backbone, n, seed)
    scores = detector.anomaly_score(test.X)
    row = {"detector": kind, "backbone": backbone, "images": n or "all", "set": name}
    row["AUC"] = roc_auc_score(-test.y, scores)
    return row | rates(detector.is_anomalous(scores), test.y)


@resumable
def false_alarms(data: Path, name: str, n: int, seed: int) -> Row:
    test = load_mvtec(image_sets(data)[name], subset="test")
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


def compare_methods(data: Path, family: str, with_peers: bool) -> None:
    """The peers set no threshold from the training images, so they have no `RATES`."""
    names = list(FAMILIES[family](data))
    rows = [peer(data, name, method) for method in PEERS for name in names] if with_peers else []
    rows += [ours(data, name, method, 0) for method in SETTINGS for name in names]
    runs = pd.DataFrame(rows).set_index(["method", "set"])
    by_set = runs[["image AUC", *RATES, "fit, s"]].reset_index()
    show(f"{family}: each set", by_set.to_dict("records"))
    how = {c: "sum" if c.endswith(", s") else "mean" for c in runs} | {"peak MB": "max"}
    totals = runs.groupby("method", sort=False).agg(how)
    show(f"{family}: all sets", totals.reset_index().to_dict("records"))


def compare_detectors(data: Path, family: str) -> None:
    names = list(FAMILIES[family](data))
    rows = each(accuracy, [data], names, DETECTORS, [True, False], [None], SEEDS)
    rows += each(accuracy, [data], names, ["sparse"], [True], [4], SEEDS)
    runs = pd.DataFrame(rows)
    for column in ("AUC", *RATES):
        table = runs.pivot_table(column, ["images", "backbone", "detector"], "set", sort=False)
        table = table.assign(mean=table.mean(axis=1))
        show(f"{family}: {column}", table.reset_index().to_dict("records"))
    rows = each(false_alarms, [data], names, [5, 10, 25], SEEDS)
    show(f"{family}: false alarms after a few training images", rows, by=["images"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds mvtec/, defects/ and varied/")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--no-peers", action="store_true", help="for a run without anomalib")
    args = parser.parse_args()
    for family in args.families:
        compare_methods(args.data, family, with_peers=not args.no_peers)
    for family in args.families:
        compare_detectors(args.data, family)
