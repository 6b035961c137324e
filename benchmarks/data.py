"""The protocols: what each data set trains and tests on."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils import Bunch

from skad.datasets import load_ham10000, load_mnist, load_mvtec

LESIONS = ("mel", "bcc", "akiec", "bkl", "df", "vasc")


class Split(NamedTuple):
    train: np.ndarray
    test: np.ndarray
    y: np.ndarray  # of `test`: +1 normal, -1 anomaly
    kinds: np.ndarray | None = None  # of `test`: each sample's class


@functools.cache
def ham10000(data: Path, subset: str) -> Bunch:
    """With `X` decoded at 128×128, as in the thesis."""
    bunch = load_ham10000(data / "ham10000", subset=subset)
    bunch.X = np.stack([Image.open(p).resize((128, 128), Image.BILINEAR) for p in bunch.X])
    return bunch


def lesion_aucs(test: Bunch, errors: np.ndarray) -> dict[str, float]:
    """Each class against the nevi, their mean, and that mean without the follow-up images."""

    def aucs(kept: np.ndarray) -> dict[str, float]:
        pairs = {name: kept & np.isin(test.classes, [name, "nv"]) for name in LESIONS}
        return {name: roc_auc_score(-test.y[at], errors[at]) for name, at in pairs.items()}

    every, fair = aucs(np.ones(len(errors), bool)), aucs(~test.follow_up)
    return {**every, "all": np.mean([*every.values()]), "no follow-up": np.mean([*fair.values()])}


@functools.cache
def mnist(data: Path, digit: int, folder: str = "mnist") -> Split:
    train, test = (load_mnist(data / folder, normal=digit, subset=s) for s in ("train", "test"))
    return Split(train.X, test.X, test.y)


def mvtec(data: Path, category: str) -> Split:
    train, test = (load_mvtec(data / "mvtec" / category, subset=s) for s in ("train", "test"))
    return Split(train.X, test.X, test.y)


def categories(data: Path) -> list[str]:
    return sorted(path.parent.name for path in (data / "mvtec").glob("*/train"))


def defect_sets(data: Path) -> dict[str, Path]:
    folders = [
        *sorted((data / "mvtec").glob("*/train")),
        *sorted((data / "defects").glob("*/train")),
    ]
    return {path.parent.name: path.parent for path in folders}


def varied_sets(data: Path) -> dict[str, Path]:
    """Sets in the same layout, whose good images differ far more from each other."""
    return {path.parent.name: path.parent for path in sorted((data / "varied").glob("*/train"))}


def image_sets(data: Path) -> dict[str, Path]:
    return defect_sets(data) | varied_sets(data)


def image_split(data: Path, name: str, seed: int = 0) -> Split:
    """The paths of one of `image_sets`, or "skin": a few of HAM10000. `seed` orders `train`."""
    if name == "skin":
        train, test = (load_ham10000(data / "ham10000", subset=s) for s in ("train", "test"))
        nevi = np.random.default_rng(seed).permutation(train.X[:300])
        return Split(nevi, test.X[:400], test.y[:400], test.classes[:400])
    folder = image_sets(data)[name]
    train, test = load_mvtec(folder, random_state=seed), load_mvtec(folder, subset="test")
    return Split(train.X, test.X, test.y, test.classes)


def table_names(data: Path) -> list[str]:
    return sorted(path.stem for path in (data / "adbench").glob("*.npz"))


def table(data: Path, name: str, seed: int) -> Split:
    """Half the normal rows train (5,000 at most); the rest and the anomalies test (20,000)."""
    with np.load(data / "adbench" / f"{name}.npz") as file:
        X, y = file["X"].astype(float), 1 - 2 * file["y"].astype(int)
    train, test = _halves(y, seed)
    scaler = StandardScaler().fit(X[train])
    return Split(scaler.transform(X[train]), scaler.transform(X[test]), y[test])


def mixed_names(data: Path) -> list[str]:
    return sorted(path.stem for path in (data / "mixed").glob("*.csv"))


def mixed(data: Path, name: str, seed: int) -> Split:
    """As `table`, in data frames with categories and gaps."""
    frame = pd.read_csv(data / "mixed" / f"{name}.csv")
    y = 1 - 2 * frame.pop("is_anomaly").to_numpy()
    train, test = _halves(y, seed)
    return Split(frame.iloc[train], frame.iloc[test], y[test])


def oddbench_names(data: Path) -> list[str]:
    return sorted(path.stem for path in (data / "oddbench").glob("*.npz"))


def oddbench(data: Path, name: str, seed: int) -> Split:
    """Unscaled, and in OddBench's own split, whatever the seed."""
    with np.load(data / "oddbench" / f"{name}.npz") as file:
        y = 1 - 2 * file["y"].astype(int)
        return Split(file["train"].astype(float), file["test"].astype(float), y)


def unlabelled(split: Split, seed: int) -> Split:
    """At most 2,000 normal rows and a twentieth as many anomalies, both to fit and to score."""
    rng = np.random.default_rng(seed)
    normal = np.concatenate([split.train, split.test[split.y == 1]])
    normal = rng.permutation(normal)[:2000]
    anomalies = rng.permutation(split.test[split.y == -1])[: len(normal) // 20]
    y = np.repeat([1, -1], [len(normal), len(anomalies)])
    order = rng.permutation(len(y))
    X = np.concatenate([normal, anomalies])[order]
    return Split(X, X, y[order])


def encoded(split: Split) -> Split:
    """For the peers: gaps take the median, numbers are standardised and categories are one-hot."""
    train, test = pd.DataFrame(split.train), pd.DataFrame(split.test)
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_exclude="number")),
        remainder=make_pipeline(SimpleImputer(strategy="median"), StandardScaler()),
        sparse_threshold=0,
    ).fit(train)
    return Split(columns.transform(train), columns.transform(test), split.y)


class Family(NamedTuple):
    names: Callable[[Path], list[str]]
    load: Callable[[Path, str, int], Split]


TABLES = {
    "adbench": Family(table_names, table),
    "oddbench": Family(oddbench_names, oddbench),
    "mixed": Family(mixed_names, mixed),
}


def _halves(y: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    normal = rng.permutation(np.flatnonzero(y == 1))
    train = normal[: min(len(normal) // 2, 5000)]
    return train, rng.permutation(np.setdiff1d(np.arange(len(y)), train))[:20_000]


def named(data: Path, name: str, seed: int = 0) -> Split:
    """`name` is "mnist/3", "ham10000", "mvtec/screw" or "adbench/45_wine"."""
    family, _, member = name.partition("/")
    if family == "ham10000":
        train, test = ham10000(data, "train"), ham10000(data, "test")
        return Split(train.X, test.X, test.y)
    if family == "mnist":
        return mnist(data, int(member))
    return mvtec(data, member) if family == "mvtec" else table(data, member, seed)
