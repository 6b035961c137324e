"""ADBench, OddBench and mixed tables: skad against PyOD and scikit-learn, with their defaults."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pyod.models.auto_encoder import AutoEncoder
from pyod.models.ecod import ECOD
from pyod.models.knn import KNN
from sklearn.ensemble import IsolationForest
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.neighbors import LocalOutlierFactor

from benchmarks.common import SEEDS, Row, race, resumable, show, timed
from benchmarks.data import TABLES, Split, encoded, table, unlabelled
from skad import ACBAutoencoder, CAEDetector, MultiHypothesisAE, SparseCAEDetector
from skad.detectors import AutoencoderDetector

METHODS: dict[str, Callable[[int], Any]] = {
    "CAEDetector": lambda seed: CAEDetector(random_state=seed),
    "SparseCAEDetector": lambda seed: SparseCAEDetector(random_state=seed),
    "ACBAutoencoder": lambda seed: ACBAutoencoder(random_state=seed),
    "MultiHypothesisAE": lambda seed: MultiHypothesisAE(random_state=seed),
    "PyOD AutoEncoder": lambda seed: AutoEncoder(random_state=seed, verbose=0),
    "PyOD 5-NN": lambda seed: KNN(),
    "PyOD ECOD": lambda seed: ECOD(),
    "LocalOutlierFactor": lambda seed: LocalOutlierFactor(novelty=True),
    "IsolationForest": lambda seed: IsolationForest(random_state=seed),
}
UNLABELLED_METHODS: dict[str, Callable[[int], Any]] = {
    "SparseCAEDetector": METHODS["SparseCAEDetector"],
    "SparseCAEDetector, contamination=auto": (
        lambda seed: SparseCAEDetector(contamination="auto", random_state=seed)
    ),
    "PyOD ECOD": METHODS["PyOD ECOD"],
    "IsolationForest": METHODS["IsolationForest"],
}
ALL_METHODS = METHODS | UNLABELLED_METHODS
UNLABELLED = "unlabelled-"
PROTOCOLS = [*TABLES, f"{UNLABELLED}adbench", f"{UNLABELLED}oddbench"]


def normality(model: Any, split: Split) -> np.ndarray:
    """Fit and score; higher is more normal. PyOD takes flat rows, and has the other sign."""
    if hasattr(model, "score_samples"):
        return model.fit(split.train).score_samples(split.test)
    model.fit(split.train.reshape(len(split.train), -1))
    return -model.decision_function(split.test.reshape(len(split.test), -1))


@resumable
def measure(data: Path, protocol: str, method: str, seed: int) -> list[Row]:
    """skad takes each table as it is loaded, even with categories and gaps."""
    family = TABLES[protocol.removeprefix(UNLABELLED)]
    make = ALL_METHODS[method]
    normality(make(seed), table(data, "45_wine", seed))  # imports are not timed
    rows = []
    for name in family.names(data):
        split = family.load(data, name, seed)
        if protocol.startswith(UNLABELLED):
            split = unlabelled(split, seed)
        model = make(seed)
        if not isinstance(model, AutoencoderDetector):
            split = encoded(split)
        scores, seconds = timed(normality, model, split)
        row = {"method": method, "seed": seed, "table": name, "s": seconds}
        row["AUC"] = roc_auc_score(split.y, scores)
        row["AP"] = average_precision_score(split.y == -1, -scores)
        rows.append(row)
    return rows


@resumable
def one_row(data: Path) -> list[Row]:
    split = table(data, "5_campaign", 0)
    runners = {}
    for method, make in METHODS.items():
        model = make(0).fit(split.train)
        runners[method] = partial(model.decision_function, split.test[:1])
    return [{"method": name, "ms": 1000 * s} for name, s in race(5, 20, **runners).items()]


@resumable
def large(method: str) -> Row:
    """200,000 rows to fit and as many to score, of 40 columns that follow from 10."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400_000, 10)) @ rng.normal(size=(10, 40)) + rng.normal(size=(400_000, 40))
    split = Split(*np.split(X, 2), np.ones(200_000))
    return {"method": method, "s": timed(normality, METHODS[method](0), split)[1]}


def report(title: str, runs: pd.DataFrame) -> None:
    by_table = runs.pivot_table("AUC", "table", "method", sort=False).reset_index()
    show(f"{title}: AUC by table", by_table.to_dict("records"))
    how = {"AUC": "mean", "AP": "mean", "s": "sum"}
    totals = runs.groupby(["method", "seed"], sort=False).agg(how).droplevel(1).reset_index()
    show(f"{title}: over all tables", totals.to_dict("records"), ["method"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds adbench/, oddbench/ and mixed/")
    parser.add_argument("--protocols", nargs="*", choices=PROTOCOLS, default=PROTOCOLS)
    parser.add_argument("--methods", nargs="+", choices=ALL_METHODS, default=ALL_METHODS)
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--no-speed", action="store_true", help="skip one row and 200,000 rows")
    args = parser.parse_args()
    for protocol in args.protocols:
        offered = UNLABELLED_METHODS if protocol.startswith(UNLABELLED) else METHODS
        methods = [method for method in offered if method in args.methods]
        runs = [measure(args.data, protocol, m, seed) for seed in args.seeds for m in methods]
        if runs:
            report(protocol, pd.DataFrame([row for run in runs for row in run]))
    if not args.no_speed:
        show("Scoring one row of 62 columns", one_row(args.data), digits=2)
        show("200,000 rows", [large(m) for m in ("SparseCAEDetector", "PyOD 5-NN")], digits=1)
