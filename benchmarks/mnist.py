"""One-class MNIST and Fashion-MNIST: all ten classes with defaults, and the MH-AE paper's table."""

from pathlib import Path

import numpy as np
from pyod.models.knn import KNN
from sklearn.metrics import roc_auc_score

from benchmarks import tables
from benchmarks.common import SEEDS, Row, data_folder, each, resumable, show
from benchmarks.data import Split, mnist
from skad import ACBAutoencoder, MultiHypothesisAE

OURS = {
    "SparseCAEDetector": tables.METHODS["SparseCAEDetector"],
    "CAEDetector": tables.METHODS["CAEDetector"],
    "ACBAutoencoder": lambda seed: ACBAutoencoder(random_state=seed),
    "MultiHypothesisAE": tables.METHODS["MultiHypothesisAE"],
}
PEERS = {
    "PyOD AutoEncoder": tables.METHODS["PyOD AutoEncoder"],
    "PyOD 1-NN": lambda seed: KNN(n_neighbors=1),
}
DECODERS = {
    "one decoder": {"n_hypotheses": 1},
    "three, independent": {"training": "independent"},
    "three, winner takes all": {"training": "winner_takes_all"},
}


@resumable
def ten_classes(data: Path, folder: str, method: str, seed: int) -> Row:
    aucs = []
    for digit in range(10):
        split = mnist(data, digit, folder)
        if method in PEERS:
            split = Split(split.train / np.float32(255), split.test / np.float32(255), split.y)
        aucs.append(roc_auc_score(split.y, tables.normality((OURS | PEERS)[method](seed), split)))
    return {"method": method, "class 1": aucs[1], "worst class": min(aucs), "mean": np.mean(aucs)}


@resumable
def as_in_the_paper(data: Path, decoders: str, seed: int) -> Row:
    split = mnist(data, 1)
    detector = MultiHypothesisAE(error="plain", noise=0, random_state=seed, **DECODERS[decoders])
    errors = detector.fit(split.train).anomaly_score(split.test) / 4  # pixels from 0 to 1
    auc = roc_auc_score(-split.y, errors)
    return {"decoders": decoders, "AUC": auc, "MSE of ones": errors[split.y == 1].mean()}


if __name__ == "__main__":
    data = data_folder(__doc__)
    for folder in sorted(path.name for path in data.glob("*mnist")):
        runs = each(ten_classes, [data], [folder], OURS, SEEDS)
        runs += each(ten_classes, [data], [folder], PEERS, SEEDS[:1])
        show(folder, runs, by=["method"], digits=4)
    runs = each(as_in_the_paper, [data], DECODERS, range(30))
    show("Digit 1, plain error, 30 runs", runs, by=["decoders"], digits=5)
