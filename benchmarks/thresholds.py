"""What each threshold rule flags, and what `contamination` wins back."""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupShuffleSplit

from benchmarks.common import Row, data_folder, each, resumable, show
from benchmarks.data import ham10000, named, table, table_names
from skad import CAEDetector

SPLITS = 20
RULES = {"1.5σ": None, "5%": 0.05, "1%": 0.01}


@resumable
def rates(data: Path, name: str, seed: int) -> Row:
    """Fit on half of the normal samples, and count the flags on the other half."""
    split = named(data, f"mnist/{seed % 10}" if name == "mnist" else name, seed)
    normal, anomalies = split.train, split.test[split.y == -1][:1000]
    groups = ham10000(data, "train").groups if name == "ham10000" else np.arange(len(normal))
    halves = GroupShuffleSplit(1, test_size=0.5, random_state=seed)
    train, unseen = next(halves.split(normal, groups=groups))
    detector = CAEDetector(false_alarm_rate=0.01, random_state=seed)
    detector.set_params(image_size=64 if name == "ham10000" else "auto")
    detector.fit(normal[train], groups=groups[train])
    errors = detector.anomaly_score(normal[unseen]), detector.anomaly_score(anomalies)
    row: Row = {"set": name}
    for rule, rate in RULES.items():
        detector.set_params(false_alarm_rate=rate).calibrate()
        alarms, detected = (100 * detector.is_anomalous(e).mean() for e in errors)
        row |= {f"{rule}: false alarms": alarms, f"{rule}: detected": detected}
    return row


@resumable
def contaminated(data: Path, name: str, seed: int) -> Row:
    split, rng = named(data, name, seed), np.random.default_rng(seed)
    anomalies, wanted = rng.permutation(np.flatnonzero(split.y == -1)), len(split.train) // 19
    mixed = anomalies[: min(wanted, len(anomalies) // 2)]  # repeated if there are too few
    dirty = np.concatenate([split.train, split.test[np.resize(mixed, wanted)]])
    test = np.setdiff1d(np.arange(len(split.y)), mixed)
    fits = {"clean": (split.train, None), "dirty": (dirty, None), "told": (dirty, 0.05)}
    row: Row = {"set": name.split("/")[0], "seed": seed}
    for key, (X, share) in fits.items():
        detector = CAEDetector(contamination=share, random_state=seed).fit(X)
        row[key] = roc_auc_score(split.y[test], detector.score_samples(split.test[test]))
    return row


if __name__ == "__main__":
    data = data_folder(__doc__)
    tables = [f"adbench/{name}" for name in table_names(data)]
    large = [f"adbench/{n}" for n in table_names(data) if len(table(data, n, 0).train) >= 400]
    runs = pd.DataFrame(each(rates, [data], ["ham10000", "mnist", *large], range(SPLITS)))
    show("Percent flagged", runs.groupby("set").mean().reset_index().to_dict("records"), digits=1)
    families = runs.groupby(runs.pop("set").str.split("/").str[0])
    summary = families.mean().map("{:.2f}".format) + " ± " + families.sem().map("{:.2f}".format)
    show("By family, ± the standard error", summary.reset_index().to_dict("records"))

    runs = each(contaminated, [data], [f"mnist/{digit}" for digit in range(10)], [0])
    runs += each(contaminated, [data], tables, range(3))
    means = pd.DataFrame(runs).drop(columns="seed").groupby("set").mean()
    means["won back"] = (means.told - means.dirty) / (means.clean - means.dirty)
    show("AUC with 5% anomalies in the training data", means.reset_index().to_dict("records"))
