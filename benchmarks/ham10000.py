"""HAM10000 by lesion class: the thesis's five rows, several decoders, and a backbone."""

from pathlib import Path

from sklearn.base import clone
from sklearn.neighbors import NearestNeighbors
from sklearn.utils import Bunch

from benchmarks.common import RESULTS, SEEDS, Row, data_folder, each, resumable, show
from benchmarks.data import ham10000, lesion_aucs
from benchmarks.features import pooled_features
from skad import ACBAutoencoder, CAEDetector, MultiHypothesisAE, SparseCAEDetector, VAEDetector

DETECTORS = {
    "CAE, cross-entropy": CAEDetector(loss="bce"),
    "VAE": VAEDetector(),
    "CAE": CAEDetector(),
    "Sparse CAE": SparseCAEDetector(),
    "ACB": ACBAutoencoder(),
    "MH-AE": MultiHypothesisAE(),
}


@resumable
def pixels(data: Path, name: str, pooling: str, seed: int) -> Row:
    train, test = ham10000(data, "train"), ham10000(data, "test")
    detector = clone(DETECTORS[name]).set_params(pooling=pooling, random_state=seed)
    errors = detector.fit(train.X, groups=train.groups).anomaly_score(test.X)
    return {"method": f"{name}, {pooling}", **lesion_aucs(test, errors)}


@resumable
def features(data: Path, name: str, pooling: str, seed: int) -> list[Row]:
    train, test = ham10000(data, "train"), ham10000(data, "test")
    cache = RESULTS / "features" if pooling == "mean" else None  # "auto" would fill 20 GB
    detector = clone(DETECTORS[name]).set_params(backbone="auto", memory=cache)
    detector.set_params(pooling=pooling, random_state=seed).fit(train.X, groups=train.groups)
    rows = [
        {
            "method": f"{name}, backbone, {pooling}",
            **lesion_aucs(test, detector.anomaly_score(test.X)),
        }
    ]
    if (name, pooling, seed) == ("Sparse CAE", "mean", 0):
        known = pooled_features(detector, train.X)
        new = pooled_features(detector, test.X)
        distances = NearestNeighbors(n_neighbors=5).fit(known).kneighbors(new)[0][:, -1]
        rows.append({"method": "5-NN on the same features", **lesion_aucs(test, distances)})
    return rows


@resumable
def on_a_sample(data: Path, backbone: str | None, seed: int) -> Row:
    """800 nevi train and 1,200 images test, which takes a fifth of the time."""
    train, test = ham10000(data, "train"), ham10000(data, "test")
    test = Bunch(**{key: test[key][:1200] for key in ("X", "y", "classes", "follow_up")})
    detector = SparseCAEDetector(backbone=backbone, random_state=seed)
    errors = detector.fit(train.X[:800], groups=train.groups[:800]).anomaly_score(test.X)
    return {"method": f"Sparse CAE, backbone={backbone}", **lesion_aucs(test, errors)}


if __name__ == "__main__":
    data = data_folder(__doc__)
    show("A sample", each(on_a_sample, [data], [None, "auto"], SEEDS[:1]))
    rows = each(pixels, [data], DETECTORS, ["mean"], SEEDS)
    rows += each(pixels, [data], ["Sparse CAE", "ACB"], ["auto"], SEEDS)
    rows += [
        row for pooling in ("mean", "auto") for row in features(data, "Sparse CAE", pooling, 0)
    ]
    show("HAM10000", rows, by=["method"])
