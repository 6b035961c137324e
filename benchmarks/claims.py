"""The papers' claims and the thesis's future work, with all else equal."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.ndimage import rotate
from sklearn.base import clone
from sklearn.metrics import roc_auc_score

from benchmarks.common import SEEDS, Row, data_folder, each, resumable, show
from benchmarks.data import ham10000, lesion_aucs, named
from benchmarks.future_work import CornerAutoencoder, ManifoldAutoencoder, NormalisedACBAutoencoder
from skad import ACBAutoencoder, CAEDetector, MultiHypothesisAE, SparseCAEDetector

VARIANTS = {
    "CAE": CAEDetector(),
    "CAE, twice the rate": CAEDetector(lr=6e-3),
    "sparse, 0.1": SparseCAEDetector(sparsity=0.1),
    "sparse, 0.6": SparseCAEDetector(sparsity=0.6),
    "sparse, 0.1, manifold": ManifoldAutoencoder(sparsity=0.1),
    "ACB": ACBAutoencoder(),
    "ACB, batch norm on each branch": NormalisedACBAutoencoder(),
    "corner blocks": CornerAutoencoder(),
    "3 decoders, independent": MultiHypothesisAE(training="independent"),
    "3 decoders, winner takes all": MultiHypothesisAE(training="winner_takes_all"),
}
SCORES = {"papers'": {"error": "plain", "noise": 0}, "default": {"pooling": "mean"}}
SETS = ["ham10000", "mnist/8"]


@resumable
def measure(data: Path, name: str, score: str, variant: str, seed: int) -> Row:
    split = named(data, name)
    detector = clone(VARIANTS[variant]).set_params(random_state=seed, **SCORES[score])
    detector.set_params(image_size=min(64, split.train.shape[1])).fit(split.train)
    errors = detector.anomaly_score(split.test)
    auc = roc_auc_score(-split.y, errors)
    if name == "ham10000":
        auc = lesion_aucs(ham10000(data, "test"), errors)["all"]
    normal = split.test[split.y == 1][:100]
    turned = rotate(normal, 20, axes=(1, 2), reshape=False, order=1, mode="reflect")
    change = np.log(detector.anomaly_score(turned) / detector.anomaly_score(normal))
    active = (detector.encode(split.test) != 0).mean(1)
    return {
        **{"set": name.split("/")[0], "score": score, "variant": variant, "seed": seed},
        "AUC": auc,
        "active, normal": active[split.y == 1].mean(),
        "active, anomalies": active[split.y == -1].mean(),
        "change under rotation": np.abs(change).mean(),
    }


if __name__ == "__main__":
    runs = pd.DataFrame(each(measure, [data_folder(__doc__)], SETS, SCORES, VARIANTS, SEEDS))
    keys = ["set", "score", "variant"]
    means = runs.groupby([*keys, "seed"], sort=False).mean().droplevel("seed").reset_index()
    show("Claims", means.to_dict("records"), by=keys)
