"""Accuracy on seven defect sets and six varied ones, beside PatchCore and AnomalyDINO."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from sklearn.metrics import f1_score, roc_auc_score
from sklearn.utils import Bunch

from benchmarks.common import RESULTS, SEEDS, Row, each, resumable, show
from benchmarks.data import defect_sets, image_sets, varied_sets
from benchmarks.peers import PEERS
from skad import ACBAutoencoder, CAEDetector, MultiHypothesisAE, SparseCAEDetector
from skad.datasets import load_masks, load_mvtec
from skad.detectors import AutoencoderDetector
from skad.detectors._inspection import inspect_maps
from skad.metrics import aupro_score, pixel_auc_score
from skad.nn import rescale

SIZE = (256, 256)
DETECTORS = {
    "sparse": SparseCAEDetector,
    "CAE": CAEDetector,
    "ACB": ACBAutoencoder,
    "MH-AE": MultiHypothesisAE,
}
# Features are cached, so these are not for timing. The cache takes 8 MB for each image.
SETTINGS: dict[str, dict[str, Any]] = {
    "backbone": {"backbone": "auto", "memory": RESULTS / "features"},
    "none": {},
    "ViT-B": {"backbone": "vit_base_patch14_reg4_dinov2.lvd142m", "image_size": 252},
}
FAMILIES = {"defects": defect_sets, "varied": varied_sets}


def rates(flagged: np.ndarray, y: np.ndarray) -> Row:
    """The shares of the good images and of the anomalies that are flagged."""
    return {"false alarms": flagged[y == 1].mean(), "found": flagged[y == -1].mean()}


def judge(test: Bunch, scores: np.ndarray, maps: np.ndarray, masks: np.ndarray) -> Row:
    row = {"AUC": roc_auc_score(-test.y, scores)}
    if test.masks is not None:
        truth = load_masks(test.masks, SIZE)
        row["pixel AUC"] = pixel_auc_score(truth, maps)
        row["AUPRO"] = aupro_score(truth, maps)
        row["mask F1"] = f1_score(truth.ravel(), masks.ravel())
    return row


def upper_limit(normal: np.ndarray) -> float:
    return normal.mean() + 1.5 * normal.std()


@resumable
def of_peer(data: Path, name: str, method: str) -> Row:
    folder = image_sets(data)[name]
    test = load_mvtec(folder, subset="test")
    peer = PEERS[method]().fit(load_mvtec(folder).X)
    scores, maps = peer.inspect(test.X)
    maps = rescale(torch.from_numpy(maps), SIZE).numpy()
    # It scores no training image as unseen, so the good test images set skad's two thresholds.
    is_good = test.y == 1
    flagged = scores > upper_limit(scores[is_good])
    level = upper_limit(maps[is_good].max((1, 2)))
    masks, _ = inspect_maps(maps, [SIZE] * len(maps), flagged, level, None)
    return {"method": method, "set": name, "seed": 0, **judge(test, scores, maps, masks)}


def touches(box: tuple[int, ...], mask_file: str) -> bool:
    with Image.open(mask_file) as image:
        mask = load_masks([mask_file], image.size[::-1])[0]
    return bool(mask[box[0] : box[2], box[1] : box[3]].any())


def factors_of(detector: AutoencoderDetector, X: np.ndarray) -> Row:
    """What `ablation` recombines: the parts of each image's score."""
    model = detector._model
    found, _ = model.measure(detector._samples(detector._open(X)), verbose=0)
    combination = model.formula.combination
    if combination is None:  # a lone factor
        return {}
    deviations = combination.deviations(found.errors, found.products)
    return {
        "views": [factor.maps.grid_view for factor in model.formula.factors],
        "weights": combination.weights.tolist(),
        "deviations": deviations.tolist(),
        "multipliers": (model.formula.scores(found) / combination(deviations)).tolist(),
    }


@resumable
def of_skad(data: Path, name: str, kind: str, setting: str, n: int | None, seed: int) -> Row:
    """On `n` training images, drawn by the seed."""
    folder = image_sets(data)[name]
    train, test = load_mvtec(folder, random_state=seed), load_mvtec(folder, subset="test")
    detector = DETECTORS[kind](random_state=seed, **SETTINGS[setting]).fit(train.X[:n])
    result = detector.inspect(test.X, SIZE)
    flagged = result.labels == -1
    row = {"method": f"{kind}, {setting}", "set": name, "seed": seed}
    row |= judge(test, result.scores, result.maps, result.masks) | rates(flagged, test.y)
    found = np.flatnonzero(flagged & (test.y == -1))
    if test.masks is not None and len(found):
        hits = [touches(result.regions[at][0].box, test.masks[at]) for at in found]
        row["box on the defect"] = np.mean(hits)
    if n is None and setting != "ViT-B":
        row["factors"] = factors_of(detector, test.X)
    return row


def report(data: Path, runs: pd.DataFrame) -> None:
    runs = runs.drop(columns="factors", errors="ignore")
    by_set = runs.groupby(["method", "set"], sort=False).mean().drop(columns="seed")
    show("Each set", by_set.reset_index().to_dict("records"))
    for family, sets in FAMILIES.items():
        own = runs[runs["set"].isin(sets(data))].drop(columns="set")
        by_seed = own.groupby(["method", "seed"], sort=False).mean().droplevel("seed")
        if len(own):
            show(family, by_seed.reset_index().to_dict("records"), by=["method"])
    alarms = by_set["false alarms"].dropna().groupby("method", sort=False)
    gains = (by_set["found"] - by_set["false alarms"]).groupby("method").mean()
    decisions = {
        "false alarms, median set": alarms.median(),
        "sets above 20%": alarms.apply(lambda shares: (shares > 0.2).sum()),
        "found less false alarms": gains,
    }
    show("Decisions", pd.DataFrame(decisions).dropna().reset_index().to_dict("records"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds mvtec/, defects/ and varied/")
    parser.add_argument("--sets", nargs="+", help="default: all")
    parser.add_argument("--detectors", nargs="+", choices=DETECTORS, default=["sparse"])
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=["backbone", "none"])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--images", type=int, help="to train on; default: all")
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    args = parser.parse_args()
    names = args.sets or list(image_sets(args.data))
    rows = each(of_peer, [args.data], names, args.peers)
    for seed in args.seeds:  # in turn, so that the first fills the cache
        rows += each(
            of_skad, [args.data], names, args.detectors, args.settings, [args.images], [seed]
        )
    report(args.data, pd.DataFrame(rows))
