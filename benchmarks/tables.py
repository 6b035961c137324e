"""ADBench's tables: skad against PyOD and scikit-learn, all with their defaults."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pyod.models.auto_encoder import AutoEncoder
from pyod.models.knn import KNN
from sklearn.ensemble import IsolationForest
from sklearn.metrics import roc_auc_score

from benchmarks.common import SEEDS, Row, data_folder, race, resumable, show, timed
from benchmarks.data import Split, table, table_names
from skad import CAEDetector, MultiHypothesisAE, SparseCAEDetector

METHODS: dict[str, Callable[[int], Any]] = {
    "CAEDetector": lambda seed: CAEDetector(random_state=seed),
    "SparseCAEDetector": lambda seed: SparseCAEDetector(random_state=seed),
    "MultiHypothesisAE": lambda seed: MultiHypothesisAE(random_state=seed),
    "PyOD AutoEncoder": lambda seed: AutoEncoder(random_state=seed, verbose=0),
    "PyOD 5-NN": lambda seed: KNN(),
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


if __name__ == "__main__":
    data = data_folder(__doc__)
    runs = pd.DataFrame([r for seed in SEEDS for m in METHODS for r in measure(data, m, seed)])
    by_table = runs.pivot_table("AUC", "table", "method", sort=False).reset_index()
    show("AUC by table", by_table.to_dict("records"))
    totals = runs.groupby(["method", "seed"], sort=False).agg({"AUC": "mean", "s": "sum"})
    show(
        "Mean AUC and total time", totals.droplevel(1).reset_index().to_dict("records"), ["method"]
    )
    show("Scoring one row of 62 columns", one_row(data), digits=2)
