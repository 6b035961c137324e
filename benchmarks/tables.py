"""ADBench's tables, and mixed ones: skad against PyOD and scikit-learn, all with their defaults."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pyod.models.auto_encoder import AutoEncoder
from pyod.models.knn import KNN
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import IsolationForest
from sklearn.impute import SimpleImputer
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import LocalOutlierFactor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from benchmarks.common import SEEDS, Row, data_folder, race, resumable, show, timed
from benchmarks.data import Split, mixed, mixed_names, table, table_names
from skad import ACBAutoencoder, CAEDetector, MultiHypothesisAE, SparseCAEDetector
from skad.detectors import AutoencoderDetector

METHODS: dict[str, Callable[[int], Any]] = {
    "CAEDetector": lambda seed: CAEDetector(random_state=seed),
    "SparseCAEDetector": lambda seed: SparseCAEDetector(random_state=seed),
    "ACBAutoencoder": lambda seed: ACBAutoencoder(random_state=seed),
    "MultiHypothesisAE": lambda seed: MultiHypothesisAE(random_state=seed),
    "PyOD AutoEncoder": lambda seed: AutoEncoder(random_state=seed, verbose=0),
    "PyOD 5-NN": lambda seed: KNN(),
    "LocalOutlierFactor": lambda seed: LocalOutlierFactor(novelty=True),
    "IsolationForest": lambda seed: IsolationForest(random_state=seed),
}


def normality(model: Any, split: Split) -> np.ndarray:
    """Fit and score; higher is more normal. PyOD takes flat rows, and has the other sign."""
    if hasattr(model, "score_samples"):
        return model.fit(split.train).score_samples(split.test)
    model.fit(split.train.reshape(len(split.train), -1))
    return -model.decision_function(split.test.reshape(len(split.test), -1))


@resumable
def measure(data: Path, method: str, seed: int) -> list[Row]:
    normality(METHODS[method](seed), table(data, "45_wine", seed))  # imports are not timed
    rows = []
    for name in table_names(data):
        split = table(data, name, seed)
        scores, seconds = timed(normality, METHODS[method](seed), split)
        auc = roc_auc_score(split.y, scores)
        rows.append({"method": method, "seed": seed, "table": name, "AUC": auc, "s": seconds})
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
def measure_mixed(data: Path, method: str, seed: int) -> list[Row]:
    """skad in the pipeline of docs/tables.md. The peers' numbers are filled in and scaled too."""
    rows = []
    for name in mixed_names(data):
        split, model = mixed(data, name, seed), METHODS[method](seed)
        numbers = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
        columns = make_column_transformer(
            (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_exclude="number")),
            remainder="passthrough" if isinstance(model, AutoencoderDetector) else numbers,
            sparse_threshold=0,
        ).fit(split.train)
        encoded = Split(columns.transform(split.train), columns.transform(split.test), split.y)
        auc = roc_auc_score(split.y, normality(model, encoded))
        rows.append({"method": method, "seed": seed, "table": name, "AUC": auc})
    return rows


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
    how = {"AUC": "mean", "s": "sum"} if "s" in runs else {"AUC": "mean"}
    totals = runs.groupby(["method", "seed"], sort=False).agg(how).droplevel(1).reset_index()
    show(f"{title}: over all tables", totals.to_dict("records"), ["method"])


if __name__ == "__main__":
    data = data_folder(__doc__)
    for title, job in {"ADBench": measure, "Mixed": measure_mixed}.items():
        rows = [row for seed in SEEDS for method in METHODS for row in job(data, method, seed)]
        report(title, pd.DataFrame(rows))
    show("Scoring one row of 62 columns", one_row(data), digits=2)
    show("200,000 rows", [large(m) for m in ("SparseCAEDetector", "PyOD 5-NN")], digits=1)
