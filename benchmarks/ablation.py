"""What each factor of an image's score adds, and what tuning their weights is worth on a new set.

It recombines the errors that `defects` keeps, so after that it takes seconds.
"""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import logsumexp
from sklearn.metrics import roc_auc_score

from benchmarks.common import SEEDS, Row, data_folder, each, show
from benchmarks.data import defect_sets, image_sets, image_split
from benchmarks.defects import of_skad
from skad.recipes import IMAGE_COMBINING

SCALES = (0, 1 / 3, 1, 3)  # of each weight but the detail's


def auc(run: Row, y: np.ndarray, scales: dict[str, float], multiplied: bool = True) -> float:
    """With the weight of each factor times its value in `scales`. The first is the detail."""
    factors = run["factors"]
    if not factors:
        return run["AUC"]
    names = ["detail", *factors["views"][1:]]
    weights = [w * scales.get(name, 1) for name, w in zip(names, factors["weights"], strict=True)]
    order = IMAGE_COMBINING.order
    scores = logsumexp(order * np.array(factors["deviations"]), axis=1, b=weights) / order
    return roc_auc_score(-y, scores + multiplied * np.log(factors["multipliers"]))


def study(data: Path, setting: str) -> None:
    names = list(image_sets(data))
    runs = each(of_skad, [data], names, ["sparse"], [setting], [None], SEEDS)
    labels = {name: image_split(data, name).y for name in names}
    wholes = list(
        dict.fromkeys(view for run in runs for view in run["factors"].get("views", [])[1:])
    )

    def by_set(scales: dict[str, float], multiplied: bool = True) -> pd.Series:
        aucs = pd.Series([auc(run, labels[run["set"]], scales, multiplied) for run in runs])
        return aucs.groupby([run["set"] for run in runs]).mean()

    variants = {"all": by_set({})}
    variants |= {f"without {name}": by_set({name: 0}) for name in ["detail", *wholes]}
    variants["detail alone"] = by_set(dict.fromkeys(wholes, 0))
    variants["without the multipliers"] = by_set({}, multiplied=False)

    grid = itertools.product(SCALES, repeat=len(wholes))
    candidates = pd.DataFrame([by_set(dict(zip(wholes, each, strict=True))) for each in grid])
    chosen = {name: candidates.drop(columns=name).mean(axis=1).idxmax() for name in names}
    left_out = {name: candidates.loc[at, name] for name, at in chosen.items()}
    variants["weights chosen on the other sets"] = pd.Series(left_out)

    table = pd.DataFrame(variants).T
    is_defects = table.columns.isin(defect_sets(data))
    losses = table.rsub(table.loc["all"])
    summary = {
        "defects": table.loc[:, is_defects].mean(axis=1),
        "varied": table.loc[:, ~is_defects].mean(axis=1),
        "greatest loss": losses.max(axis=1),
        "on": losses.idxmax(axis=1),
    }
    show(setting, pd.DataFrame(summary).reset_index(names="factors").to_dict("records"))


if __name__ == "__main__":
    data = data_folder(__doc__)
    for setting in ("backbone", "none"):
        study(data, setting)
