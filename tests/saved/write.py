"""Writes one tiny detector of each kind in the current format: `python -m tests.saved.write`.

Run it once for each new format version, or with the names of kinds to add. The files of a
released version are never rewritten.
"""

import contextlib
import sys
import tempfile
from pathlib import Path
from unittest import mock

import joblib
import numpy as np
import pandas as pd
from PIL import Image

from skad import (
    ACBAutoencoder,
    CAEDetector,
    MultiHypothesisAE,
    SparseCAEDetector,
    VAEDetector,
    recipes,
)
from skad.detectors._storage import FORMAT_VERSION
from tests.data import parts, rows, small_backbone, timm_folder

TINY = {"channels": (4,), "latent_dim": 3, "max_epochs": 10, "random_state": 0}
KINDS = {
    "sparse": SparseCAEDetector(pooling="peak", **TINY),
    "acb": ACBAutoencoder(image_size=(16, 20), tail="both", **TINY),
    "hypotheses": MultiHypothesisAE(asymmetric=True, false_alarm_rate=0.1, **TINY),
    "bce": CAEDetector(loss="bce", **TINY),
    "vae": VAEDetector(**TINY),
    "files": CAEDetector(**TINY),
    "table": CAEDetector(contamination=0.1, **TINY),
    "frame": MultiHypothesisAE(normal_label="good", **TINY),
    "thesis": SparseCAEDetector(preset="thesis", image_size=16, **{**TINY, "channels": (4, 4)}),
    "module-mean": CAEDetector(backbone=small_backbone(), pooling="mean", image_size=24, **TINY),
    "module-peak": CAEDetector(backbone=small_backbone(), pooling="peak", image_size=24, **TINY),
    "timm-mean": CAEDetector(backbone="test_vit", pooling="mean", image_size=32, **TINY),
    "timm-peak": CAEDetector(backbone="test_resnet", pooling="peak", image_size=32, **TINY),
    "coded": SparseCAEDetector(channels=(4,), max_epochs=10, random_state=0),
    "edges": SparseCAEDetector(image_size=40, roi=np.tri(6), **{**TINY, "latent_dim": 16}),
    "dictionary": SparseCAEDetector(random_state=0),
    "module": ACBAutoencoder(backbone=small_backbone(), image_size=24, **TINY),
    "timm": SparseCAEDetector(backbone="test_vit", image_size=32, **{**TINY, "latent_dim": 16}),
    "auto": SparseCAEDetector(backbone="auto", image_size=48, **{**TINY, "latent_dim": 16}),
    "modes": SparseCAEDetector(random_state=0),
    "products": SparseCAEDetector(use_anomalies=True, image_size=40, **{**TINY, "latent_dim": 16}),
    "categories": SparseCAEDetector(use_anomalies=True, random_state=0),
    "modes-dense": CAEDetector(**TINY),
}
LABELS = {"vae": np.zeros(60, int), "frame": ["good"] * 58 + ["bad"] * 2}
LABELS |= {"products": np.repeat([1, -1], [15, 3]), "categories": np.repeat([1, -1], [57, 3])}
PRODUCTS = {"products": np.resize(["light", "dark"], 18)}
N_SAMPLES = {"auto": 12, "edges": 18, "products": 18}  # whose dictionaries would be large


def normal_samples(kind, n, seed):
    if kind.startswith("modes"):  # two modes in one column, and missing values in another
        X = rows(n, seed)
        X[::2, 2] += 30
        X[::3, 0] = np.nan
        return X
    if kind in ("table", "frame", "dictionary", "categories"):
        return rows(n, seed)
    X = parts(n, (18, 18), seed)
    X[1::2] //= 2 if kind == "products" else 1
    return X


def as_input(kind, X):
    if kind == "files":
        return list(map(Image.fromarray, X))
    if kind == "categories":
        sizes = np.array(["small", "medium", "large", "huge"])[np.digitize(X[:, 2], [-1, 1, 8])]
        return pd.DataFrame(X, columns=list("abcdef")).assign(size=sizes)
    return pd.DataFrame(X, columns=list("abcdef")) if kind == "frame" else X


def write(kind, detector, stem):
    if isinstance(detector.backbone, str):
        detector.set_params(precision="float32")  # so that every machine gets the same results
    X = as_input(kind, normal_samples(kind, N_SAMPLES.get(kind, 60), seed=0))
    detector.fit(X, LABELS.get(kind), products=PRODUCTS.get(kind))
    joblib.dump(detector, f"{stem}.joblib", compress=3)
    X = normal_samples(kind, 4, seed=1)
    X[2:, 2:5] = 9  # two anomalies
    methods = ("anomaly_score", "anomaly_map", "predict", "p_values", "encode")
    methods = [name for name in methods if (kind, name) != ("thesis", "p_values")]
    results = {name: getattr(detector, name)(as_input(kind, X)) for name in methods}
    np.savez_compressed(stem, X=X, threshold=detector.threshold_, **results)


if __name__ == "__main__":
    here = Path(__file__).parent.resolve()
    # Tiny backbones of each kind stand in for the default ones.
    stand_ins = mock.patch.multiple(
        recipes,
        RESNET="test_resnet",
        DINO="test_vit",
        DINO_SIDE=48,
        EDGE_FILTERS={**recipes.EDGE_FILTERS, "n_scales": 2},
    )
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch), stand_ins:
        for name in ("test_resnet", "test_vit"):
            Path(name).mkdir()
            timm_folder(Path(name), name)
        for kind in sys.argv[1:] or KINDS:
            write(kind, KINDS[kind], here / f"v{FORMAT_VERSION}-{kind}")
