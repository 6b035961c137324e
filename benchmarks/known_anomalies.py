"""`use_anomalies` with five and ten known anomalies, against no labels and against classifiers."""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, roc_auc_score

from benchmarks.common import RESULTS, SEEDS, Row, each, resumable, show
from benchmarks.data import TABLES, Split, encoded, image_sets, image_split
from benchmarks.features import pooled_features
from skad import SparseCAEDetector

COUNTS = (5, 10)
FEWEST_ANOMALIES = 20
WITHOUT, WITH = "skad, no labels", "skad, use_anomalies"
TABLE_FAMILIES = ("adbench", "oddbench")
IMAGE_SETTINGS = {
    "images": {},
    "images-backbone": {"backbone": "auto", "memory": RESULTS / "features"},
}


class Draw(NamedTuple):
    split: Split  # its `train` ends in the known anomalies, which its `test` lacks
    train_y: np.ndarray  # +1 normal, -1 anomaly


def draw_known(split: Split, count: int, seed: int) -> Draw:
    """Move `count` anomalies from the test set to the training set."""
    anomalies = np.flatnonzero(split.y == -1)
    known = np.random.default_rng(seed).permutation(anomalies)[:count]
    rest = np.setdiff1d(np.arange(len(split.y)), known)
    train = np.concatenate([split.train, split.test[known]])
    train_y = np.repeat([1, -1], [len(split.train), count])
    return Draw(Split(train, split.test[rest], split.y[rest]), train_y)


def table_scores(method: str, draw: Draw, seed: int) -> np.ndarray:
    """Fit, and score the test rows: higher for anomalies."""
    if method in (WITHOUT, WITH):
        detector = SparseCAEDetector(use_anomalies=method == WITH, random_state=seed)
        return detector.fit(draw.split.train, draw.train_y).anomaly_score(draw.split.test)
    split = encoded(draw.split)
    is_anomaly = (draw.train_y == -1).astype(int)
    if method == "ExtraTreesClassifier":
        trees = ExtraTreesClassifier(random_state=seed).fit(split.train, is_anomaly)
        return trees.predict_proba(split.test)[:, 1]
    from pyod.models.xgbod import XGBOD  # it needs xgboost, which PyOD does not install

    return XGBOD(random_state=seed).fit(split.train, is_anomaly).decision_function(split.test)


def judge(draw: Draw, scores: np.ndarray) -> Row:
    is_anomaly = draw.split.y == -1
    return {
        "AUC": roc_auc_score(is_anomaly, scores),
        "AP": average_precision_score(is_anomaly, scores),
    }


@resumable
def on_table(data: Path, family: str, name: str, method: str, count: int, seed: int) -> list[Row]:
    split = TABLES[family].load(data, name, seed)
    draw = draw_known(split, count, seed)
    scores = table_scores(method, draw, seed)
    return [{"set": name, "known": count, "method": method, "seed": seed, **judge(draw, scores)}]


@resumable
def on_images(data: Path, family: str, name: str, count: int, seed: int) -> list[Row]:
    draw = draw_known(image_split(data, name), count, seed)
    train, test = draw.split.train, draw.split.test
    scores = {}
    for method in (WITH, WITHOUT):
        detector = SparseCAEDetector(use_anomalies=method == WITH, random_state=seed)
        detector.set_params(**IMAGE_SETTINGS[family])
        scores[method] = detector.fit(train, draw.train_y).anomaly_score(test)
    if detector.backbone:
        regression = LogisticRegression(max_iter=1000)
        regression.fit(pooled_features(detector, train), draw.train_y == -1)
        scores["LogisticRegression"] = regression.decision_function(pooled_features(detector, test))
    return [
        {"set": name, "known": count, "method": method, "seed": seed, **judge(draw, own)}
        for method, own in scores.items()
    ]


def has_enough_anomalies(split: Split) -> bool:
    return np.count_nonzero(split.y == -1) >= FEWEST_ANOMALIES


def table_methods() -> list[str]:
    methods = [WITHOUT, WITH, "ExtraTreesClassifier"]
    if find_spec("xgboost"):
        return [*methods, "XGBOD"]
    print("XGBOD is left out, since xgboost is not installed.", file=sys.stderr)
    return methods


def measure(data: Path, family: str) -> list[Row]:
    if family in IMAGE_SETTINGS:
        names = [name for name in image_sets(data) if has_enough_anomalies(image_split(data, name))]
        runs = each(on_images, [data], [family], names, COUNTS, SEEDS)
    else:
        list_names, load = TABLES[family]
        names = [name for name in list_names(data) if has_enough_anomalies(load(data, name, 0))]
        runs = each(on_table, [data], [family], names, table_methods(), COUNTS, SEEDS)
    return [row for run in runs for row in run]


def report(title: str, runs: pd.DataFrame) -> None:
    aucs = runs.pivot_table("AUC", ["known", "set"], "method", sort=False)
    show(f"{title}: AUC by set", aucs.reset_index().to_dict("records"))
    means = runs.groupby(["known", "method", "seed"], sort=False)[["AUC", "AP"]].mean()
    means = means.droplevel("seed").reset_index()
    show(f"{title}: over all sets", means.to_dict("records"), by=["known", "method"])
    gains = []
    for count, own in aucs.groupby("known"):
        gain = own[WITH] - own[WITHOUT]
        error = 1 - own[WITHOUT].mean()
        row = {"known": count, "mean gain": gain.mean(), "least gain": gain.min()}
        gains.append(row | {"share of the error removed": gain.mean() / error})
    show(f"{title}: AUC gained from the labels", gains)


if __name__ == "__main__":
    families = [*TABLE_FAMILIES, *IMAGE_SETTINGS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds adbench/, oddbench/ and the image sets")
    parser.add_argument("--families", nargs="+", choices=families, default=families)
    args = parser.parse_args()
    for family in args.families:
        report(family, pd.DataFrame(measure(args.data, family)))
