"""HAM10000 by lesion class: the thesis's five rows, several decoders, and a backbone."""

from pathlib import Path

from sklearn.neighbors import NearestNeighbors

from benchmarks.common import RESULTS, SEEDS, Row, data_folder, each, resumable, show
from benchmarks.data import ham10000, lesion_aucs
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
def pixels(data: Path, name: str, seed: int) -> Row:
    train, test = ham10000(data, "train"), ham10000(data, "test")
    detector = DETECTORS[name].set_params(random_state=seed).fit(train.X, groups=train.groups)
    return {"method": name, **lesion_aucs(test, detector.anomaly_score(test.X))}


@resumable
def features(data: Path, seed: int) -> list[Row]:
    train, test = ham10000(data, "train"), ham10000(data, "test")
    detector = CAEDetector(backbone="auto", memory=RESULTS / "features", random_state=seed)
    errors = detector.fit(train.X, groups=train.groups).anomaly_score(test.X)
    model = detector._model
    known, new = (model.apply(model.scorer.scaler, X) for X in (train.X, test.X))
    distances = NearestNeighbors(n_neighbors=5).fit(known).kneighbors(new)[0][:, -1]
    return [
        {"method": "CAE, backbone", **lesion_aucs(test, errors)},
        {"method": "5-NN on the same features", **lesion_aucs(test, distances)},
    ]


if __name__ == "__main__":
    data = data_folder(__doc__)
    rows = each(pixels, [data], DETECTORS, SEEDS)
    show("HAM10000", rows + [row for seed in SEEDS for row in features(data, seed)], by=["method"])
