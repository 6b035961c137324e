"""Decisions on a line: four products in one detector, and defects among the training images."""

import argparse
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.common import SEEDS, Row, each, resumable, show
from benchmarks.data import defect_sets, image_sets, image_split
from benchmarks.defects import SETTINGS, rates
from skad import SparseCAEDetector
from skad.datasets import load_mvtec

PRODUCTS = {"bottle": 150, "solar_cell": 60, "screw": 40, "toothbrush": 10}  # training images
DIRTY_SHARE = 0.05


@resumable
def four_products(data: Path, setting: str, seed: int) -> list[Row]:
    """Each product under a detector of its own, and under one of all, with or without names."""
    folders = image_sets(data)
    train = {n: load_mvtec(folders[n], random_state=seed).X[:k] for n, k in PRODUCTS.items()}
    together = np.concatenate(list(train.values()))
    names = np.repeat(list(PRODUCTS), list(PRODUCTS.values()))

    def fitted(X: np.ndarray, products: np.ndarray | None = None) -> SparseCAEDetector:
        return SparseCAEDetector(random_state=seed, **SETTINGS[setting]).fit(X, products=products)

    joint = {"named": fitted(together, names), "unnamed": fitted(together)}
    rows = []
    for name in PRODUCTS:
        split = image_split(data, name)
        for kind, detector in {"own": fitted(train[name]), **joint}.items():
            scores = detector.anomaly_score(split.test)
            row = {"setting": setting, "product": name, "detector": kind}
            row["AUC"] = roc_auc_score(-split.y, scores)
            rows.append(row | rates(detector.is_anomalous(scores), split.y))
    return rows


@resumable
def dirty(data: Path, name: str, setting: str, contamination: str | None, seed: int) -> Row:
    """Some defects move from the test set to the training set, without their labels."""
    split = image_split(data, name)
    count = round(len(split.train) * DIRTY_SHARE / (1 - DIRTY_SHARE))
    moved = np.random.default_rng(seed).permutation(np.flatnonzero(split.y == -1))[:count]
    rest = np.setdiff1d(np.arange(len(split.y)), moved)
    detector = SparseCAEDetector(contamination=contamination, random_state=seed)
    detector.set_params(**SETTINGS[setting])
    flagged = detector.fit_predict(np.concatenate([split.train, split.test[moved]])) == -1
    out_of_fold = detector.is_anomalous(detector.training_scores_)
    return {
        "setting": setting,
        "contamination": str(contamination),
        "set": name,
        "defects flagged": flagged[-count:].mean(),
        "by training_scores_": out_of_fold[-count:].mean(),
        "good flagged": flagged[:-count].mean(),
        "AUC": roc_auc_score(split.y[rest], detector.score_samples(split.test[rest])),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds mvtec/ and defects/")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=["backbone", "none"])
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    args = parser.parse_args()
    rows = each(
        dirty, [args.data], defect_sets(args.data), args.settings, [None, "auto"], args.seeds
    )
    show("Defects in training, by set", rows, by=["setting", "contamination", "set"], digits=2)
    rows = [{key: value for key, value in row.items() if key != "set"} for row in rows]
    show("Defects in training", rows, by=["setting", "contamination"])
    runs = each(four_products, [args.data], args.settings, args.seeds)
    rows = [row for run in runs for row in run]
    show("Four products", rows, by=["setting", "product", "detector"], digits=2)
