"""Large images: the commutator at its own size, a small scratch in a mosaic, and memory."""

from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.metrics import roc_auc_score

from benchmarks.common import (
    Row,
    data_folder,
    in_new_process,
    peak_megabytes,
    resumable,
    show,
    timed,
)
from benchmarks.data import defect_sets
from skad import SparseCAEDetector
from skad.datasets import load_mvtec

TILE = 384


@resumable
def commutator(data: Path, backbone: str | None, change: str) -> Row:
    train, test = (load_mvtec(defect_sets(data)["commutator"], subset=s) for s in ("train", "test"))
    changes = {"own size": {"image_size": (1260, 500)}, "roi": {"roi": np.arange(10)[:, None] % 9}}
    detector = SparseCAEDetector(backbone=backbone, random_state=0, **changes[change]).fit(train.X)
    return {"backbone": backbone, "change": change, "AUC": detector.score(test.X, test.y)}


def mosaic(paths: np.ndarray, rng: np.random.Generator, scratched: bool) -> np.ndarray:
    """Sixteen bottles. A scratch of 25×3 pixels halves what is bright, or lifts what is dark."""
    tiles = np.stack([Image.open(path) for path in rng.choice(paths, 16, replace=False)])
    if scratched:
        angle, radius = rng.uniform(0, 2 * np.pi), rng.uniform(20, 150)
        top, left = (TILE / 2 + radius * np.array([np.sin(angle), np.cos(angle)])).astype(int)
        patch = tiles[rng.integers(16), top : top + 3, left : left + 25]
        patch[:] = patch / 2 if patch.mean() > 110 else (patch + 70.0).clip(max=255)
    return tiles.reshape(4, 4, TILE, TILE, 3).swapaxes(1, 2).reshape(4 * TILE, 4 * TILE, 3)


@resumable
def scratch(data: Path, backbone: str | None) -> Row:
    paths, rng = load_mvtec(defect_sets(data)["bottle"]).X, np.random.default_rng(0)
    train, y = np.stack([mosaic(paths[:130], rng, False) for _ in range(12)]), np.arange(40) >= 20
    detector = SparseCAEDetector(backbone=backbone, image_size=4 * TILE, random_state=0).fit(train)
    scores = detector.anomaly_score([mosaic(paths[130:], rng, scratched) for scratched in y])
    return {"backbone": backbone, "AUC": roc_auc_score(y, scores)}


def fit_and_inspect(backbone: str | None, size: tuple[int, int]) -> Row:
    X = np.random.default_rng(0).integers(100, 156, (2, *size, 3), np.uint8)
    detector = SparseCAEDetector(backbone=backbone, image_size=size, validation_fraction=0).fit(X)
    return {"s an image": timed(detector.inspect, X[:1])[1], "peak MB": peak_megabytes()}


@resumable
def cost(backbone: str | None, size: tuple[int, int]) -> Row:
    return {"backbone": backbone, "size": size, **in_new_process(fit_and_inspect, backbone, size)}


if __name__ == "__main__":
    data, both = data_folder(__doc__), (None, "auto")
    show("Commutator", [commutator(data, "auto", change) for change in ("own size", "roi")])
    show("A scratch in a mosaic", [scratch(data, backbone) for backbone in both])
    show("Cost", [cost(b, size) for b in both for size in [(4096, 256), (4096, 4096)]], digits=1)
