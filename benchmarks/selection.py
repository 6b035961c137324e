"""Choosing a model without anomalies, and the fast way to search."""

from pathlib import Path

import numpy as np
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, HalvingGridSearchCV, train_test_split

from benchmarks.common import RESULTS, Row, data_folder, each, resumable, show, timed
from benchmarks.data import categories, mnist, named, table_names
from skad import SparseCAEDetector

CANDIDATES = [
    {"sparsity": 0},
    {"sparsity": 0.1},
    {"sparsity": 0.6},
    {"sparsity": 30},
    {"sparsity": 0, "latent_dim": 1},
    {"sparsity": 0, "latent_dim": 6},
    {"sparsity": 0, "latent_dim": 256, "noise": 0},  # copies best
    {"sparsity": 0, "lr": 1e-6},  # hardly trained
]
SETTINGS = {
    "ham10000": {"image_size": 64},
    "mvtec": {"backbone": "auto", "pooling": "peak", "memory": RESULTS / "features"},
}


@resumable
def candidates(data: Path, name: str, seed: int) -> list[Row]:
    split, rows = named(data, name, seed), []
    train, valid = train_test_split(split.train, test_size=0.25, random_state=seed)
    for params in CANDIDATES:
        settings = {**params, **SETTINGS.get(name.split("/")[0], {})}
        detector = SparseCAEDetector(random_state=seed, **settings).fit(train)
        real = roc_auc_score(split.y, detector.score_samples(split.test))
        rows.append({"real": real, "score": detector.score(valid), "error": detector.error_mean_})
    return rows


def losses(name: str, rows: list[Row]) -> Row:
    real, score, error = (
        np.array([row[key] for row in rows]) for key in ("real", "score", "error")
    )
    return {
        "set": name,
        "best AUC": real.max(),
        "lost by score": real.max() - real[score.argmax()],
        "lost by least error": real.max() - real[error.argmin()],
        "lost at random": real.max() - real.mean(),
    }


@resumable
def halving(data: Path, digit: int) -> list[Row]:
    split, grid = mnist(data, digit), {"sparsity": [0, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10]}
    detector = SparseCAEDetector(max_epochs=9, random_state=0).fit(split.train[:100])
    searches = {
        "full grid": GridSearchCV(detector, grid, cv=2),
        "halving": HalvingGridSearchCV(
            detector, grid, resource="max_epochs", max_resources=9, cv=2, return_train_score=False
        ),
    }
    rows = []
    for name, search in searches.items():
        seconds = timed(search.fit, split.train)[1]
        auc = roc_auc_score(split.y, search.score_samples(split.test))
        rows.append({"search": name, "AUC": auc, "s": seconds})
    return rows


if __name__ == "__main__":
    data = data_folder(__doc__)
    names = ["ham10000", *(f"mvtec/{name}" for name in categories(data))]
    names += [f"mnist/{digit}" for digit in range(10)]
    names += [f"adbench/{name}" for name in table_names(data)]
    rows = list(map(losses, names, each(candidates, [data], names, [0]), strict=True))
    show("AUC lost against the best candidate", rows)
    show("By family", [{**row, "set": row["set"].split("/")[0]} for row in rows], by=["set"])
    searches = [row for digit in (2, 4, 6, 8) for row in halving(data, digit)]
    show("Searching for λ on four digits", searches, by=["search"], digits=4)
