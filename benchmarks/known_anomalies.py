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

from benchmarks.common import SEEDS, Row, each, resumable, show
from benchmarks.data import TABLES, Split, encoded, image_sets, image_split
from benchmarks.defects import SETTINGS
from benchmarks.features import pooled_features
from skad import SparseCAEDetector

COUNTS = (5, 10)
FEWEST_ANOMALIES = 20
WITHOUT, WITH = "skad, no labels", "skad, use_anomalies"
TABLE_FAMILIES = ("adbench", "oddbench")
IMAGE_SETTINGS = {"images": SETTINGS["none"], "images-backbone": SETTINGS["backbone"]}
ONE_KIND = "5 of one kind"


class Draw(NamedTuple):
    split: Split  # its `train` ends in the known anomalies, which its `test` lacks
    train_y: np.ndarray  # +1 normal, -1 anomaly
    tested: np.ndarray  # which of the whole test set are in its `test`


def draw_known(split: Split, count: int, seed: int) -> Draw:
    """Move `count` anomalies from the test set to the training set."""
    anomalies = np.flatnonzero(split.y == -1)
    known = np.random.default_rng(seed).permutation(anomalies)[:count]
    return _moved(split, known, np.setdiff1d(np.arange(len(split.y)), known))


def draw_one_kind(split: Split, seed: int) -> Draw:
    """Five anomalies of one kind train, and only the other kinds test."""
    rng = np.random.default_rng(seed)
    kinds, counts = np.unique(split.kinds[split.y == -1], return_counts=True)
    is_shown = split.kinds == rng.choice(kinds[counts >= 5])
    return _moved(split, rng.permutation(np.flatnonzero(is_shown))[:5], np.flatnonzero(~is_shown))


def _moved(split: Split, known: np.ndarray, tested: np.ndarray) -> Draw:
    train = np.concatenate([split.train, split.test[known]])
    train_y = np.repeat([1, -1], [len(split.train), len(known)])
    return Draw(Split(train, split.test[tested], split.y[tested]), train_y, tested)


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
def on_images(data: Path, family: str, name: str, seed: int) -> list[Row]:
    split = image_split(data, name, seed)
    draws: dict[int | str, Draw] = {count: draw_known(split, count, seed) for count in COUNTS}
    if len(set(split.kinds[split.y == -1])) > 1:
        draws[ONE_KIND] = draw_one_kind(split, seed)
    detector = SparseCAEDetector(random_state=seed, **IMAGE_SETTINGS[family]).fit(split.train)
    unaided = detector.anomaly_score(split.test)
    if detector.backbone:
        files = [*split.train, *split.test]
        pooled = pd.DataFrame(pooled_features(detector, files), index=files)

    rows = []
    detector.set_params(use_anomalies=True)
    for known, draw in draws.items():
        train, test = draw.split.train, draw.split.test
        scores = {WITHOUT: unaided[draw.tested]}
        scores[WITH] = detector.fit(train, draw.train_y).anomaly_score(test)
        if detector.backbone:
            regression = LogisticRegression(max_iter=1000, class_weight="balanced")
            regression.fit(pooled.loc[train], draw.train_y == -1)
            scores["LogisticRegression"] = regression.decision_function(pooled.loc[test])
        for method, own in scores.items():
            row = {"set": name, "known": str(known), "method": method, "seed": seed}
            rows.append(row | judge(draw, own))
    return rows


def has_enough_anomalies(split: Split) -> bool:
    return np.count_nonzero(split.y == -1) >= FEWEST_ANOMALIES


def table_methods() -> list[str]:
    methods = [WITHOUT, WITH, "ExtraTreesClassifier"]
    if find_spec("xgboost"):
        return [*methods, "XGBOD"]
    print("XGBOD is left out, since xgboost is not installed.", file=sys.stderr)
    return methods


def measure(data: Path, family: str, seeds: list[int]) -> list[Row]:
    if family in IMAGE_SETTINGS:
        runs = each(on_images, [data], [family], [*image_sets(data), "skin"], seeds)
    else:
        list_names, load = TABLES[family]
        names = [name for name in list_names(data) if has_enough_anomalies(load(data, name, 0))]
        runs = each(on_table, [data], [family], names, table_methods(), COUNTS, seeds)
    return [row for run in runs for row in run]


def report(title: str, runs: pd.DataFrame) -> None:
    aucs = runs.pivot_table("AUC", ["known", "set"], "method", sort=False)
    show(f"{title}: AUC by set", aucs.reset_index().to_dict("records"))
    if title in IMAGE_SETTINGS:  # the others have no error left to remove
        unaided = aucs[WITHOUT].loc[str(COUNTS[0])]
        is_hard = runs["set"].isin(unaided.index[unaided < 0.99])
        runs = runs[is_hard | (runs["known"] == ONE_KIND)]
        aucs = runs.pivot_table("AUC", ["known", "set"], "method", sort=False)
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
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    args = parser.parse_args()
    for family in args.families:
        report(family, pd.DataFrame(measure(args.data, family, args.seeds)))
