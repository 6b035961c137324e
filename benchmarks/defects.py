"""Seven defect sets, from files to results: skad against anomalib's PatchCore and AnomalyDINO."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from sklearn.metrics import f1_score, roc_auc_score

from benchmarks.common import (
    SEEDS,
    Row,
    data_folder,
    in_new_process,
    peak_megabytes,
    race,
    resumable,
    show,
    timed,
)
from benchmarks.data import defect_sets
from benchmarks.peers import PEERS, run_peer
from skad import SparseCAEDetector
from skad.datasets import load_masks, load_mvtec
from skad.metrics import aupro_score, pixel_auc_score
from skad.nn import rescale

SIZE = (256, 256)
SETTINGS = {
    "skad, backbone": {"backbone": "auto"},
    "skad": {},
    "skad, backbone, peak": {"backbone": "auto", "pooling": "peak"},
}


def judge(folder: Path, scores: np.ndarray, maps: np.ndarray, masks: np.ndarray) -> Row:
    test = load_mvtec(folder, subset="test")
    row = {"image AUC": roc_auc_score(-test.y, scores)}
    if (folder / "ground_truth").exists():
        truth = load_masks(test.masks, SIZE)
        row |= {"pixel AUC": pixel_auc_score(truth, maps), "AUPRO": aupro_score(truth, maps)}
        row["mask F1"] = f1_score(truth.ravel(), masks.ravel())
    return row


@resumable
def peer(data: Path, name: str, method: str) -> Row:
    folder = defect_sets(data)[name]
    run = run_peer(folder, method)
    maps = rescale(torch.from_numpy(run["maps"]), SIZE).numpy()
    # It has no held-out images, so the good test images set the level, by skad's rule.
    peaks = maps[load_mvtec(folder, subset="test").y == 1].max((1, 2))
    masks = maps > peaks.mean() + 1.5 * peaks.std()
    return {
        "set": name,
        "method": method,
        **judge(folder, run["scores"], maps, masks),
        **run["costs"],
    }


def run_skad(folder: Path, params: dict[str, Any], seed: int) -> Row:
    train, test = load_mvtec(folder), load_mvtec(folder, subset="test")
    detector = SparseCAEDetector(random_state=seed, **params)
    SparseCAEDetector(max_epochs=1, validation_fraction=0, **params).fit(train.X[:2])  # imports
    row = {"fit, s": timed(detector.fit, train.X)[1]}
    result, row["score, s"] = timed(detector.inspect, test.X, SIZE)
    row["one image, ms"] = 1000 * race(3, 1, one=lambda: detector.inspect(test.X[:1]))["one"]
    row["peak MB"] = peak_megabytes()
    flagged = result.labels == -1
    row |= {"false alarms": flagged[test.y == 1].mean(), "found": flagged[test.y == -1].mean()}
    if (folder / "ground_truth").exists():
        found = np.flatnonzero(flagged & (test.y == -1))
        row["box on the defect"] = np.mean(
            [touches(result.regions[at][0].box, test.masks[at]) for at in found]
        )
    return judge(folder, result.scores, result.maps, result.masks) | row


def touches(box: tuple[int, ...], mask_file: str) -> bool:
    with Image.open(mask_file) as image:
        mask = load_masks([mask_file], image.size[::-1])[0]
    return bool(mask[box[0] : box[2], box[1] : box[3]].any())


@resumable
def ours(data: Path, name: str, method: str, seed: int) -> Row:
    result = in_new_process(run_skad, defect_sets(data)[name], SETTINGS[method], seed)
    return {"set": name, "method": method, **result}


if __name__ == "__main__":
    data = data_folder(__doc__)
    rows = [peer(data, name, method) for method in PEERS for name in defect_sets(data)]
    rows += [
        ours(data, name, m, seed) for seed in SEEDS for m in SETTINGS for name in defect_sets(data)
    ]
    means = pd.DataFrame(rows).groupby(["method", "set"], sort=False).mean()
    for column in ("image AUC", "fit, s"):
        show(column, means[column].unstack(sort=False).reset_index().to_dict("records"))
    totals = {name: "sum" if name.endswith(", s") else "mean" for name in means} | {
        "peak MB": "max"
    }
    show(
        "All sets", means.groupby("method", sort=False).agg(totals).reset_index().to_dict("records")
    )
