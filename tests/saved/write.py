"""Writes one tiny detector of each kind in the current format: `python -m tests.saved.write`.

Run it once for each new format version. The files of a released version are never rewritten.
"""

from pathlib import Path

import joblib
import numpy as np

from skad import ACBAutoencoder, CAEDetector, MultiHypothesisAE, SparseCAEDetector, VAEDetector
from skad.detectors._storage import FORMAT_VERSION
from tests.data import parts, rows, small_backbone

TINY = {"channels": (4,), "latent_dim": 3, "max_epochs": 10, "random_state": 0}
KINDS = {
    "sparse": SparseCAEDetector(pooling="peak", **TINY),
    "acb": ACBAutoencoder(image_size=(16, 20), tail="both", **TINY),
    "hypotheses": MultiHypothesisAE(asymmetric=True, false_alarm_rate=0.1, **TINY),
    "bce": CAEDetector(loss="bce", **TINY),
    "vae": VAEDetector(**TINY),
    "table": CAEDetector(contamination=0.1, **TINY),
    "thesis": SparseCAEDetector(preset="thesis", image_size=16, **{**TINY, "channels": (4, 4)}),
    "backbone-mean": CAEDetector(backbone=small_backbone(), image_size=24, **TINY),
    "backbone-peak": ACBAutoencoder(
        backbone=small_backbone(), pooling="peak", image_size=24, **TINY
    ),
}

if __name__ == "__main__":
    for kind, detector in KINDS.items():
        if kind == "table":
            normal, X = rows(60), np.concatenate([rows(2, seed=1), 3 * rows(2, seed=2)])
        else:
            normal, X = parts(60, (18, 18)), parts(4, (18, 18), seed=1)
            X[2:, 4:12, 4:12] = 255
        detector.fit(normal, np.zeros(60, int) if kind == "vae" else None)
        stem = Path(__file__).with_name(f"v{FORMAT_VERSION}-{kind}")
        joblib.dump(detector, f"{stem}.joblib", compress=3)
        np.savez_compressed(
            stem,
            X=X,
            scores=detector.anomaly_score(X),
            maps=detector.anomaly_map(X),
            labels=detector.predict(X),
            threshold=detector.threshold_,
        )
