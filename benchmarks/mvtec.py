"""MVTec AD: skad with a backbone against anomalib's PatchCore, from files to scores."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score

from benchmarks.common import (
    SEEDS,
    Row,
    data_folder,
    in_new_process,
    peak_megabytes,
    resumable,
    show,
    timed,
)
from benchmarks.data import categories
from skad import CAEDetector
from skad.datasets import load_masks, load_mvtec

SIZE = (256, 256)


class PatchCore:
    """anomalib's model and its default preprocessing, with a 1% coreset, without Lightning."""

    def __init__(self, seed: int) -> None:
        from anomalib.models.image.patchcore.torch_model import PatchcoreModel

        torch.manual_seed(seed)
        self.build = lambda: PatchcoreModel(["layer2", "layer3"], "wide_resnet50_2")

    def fit(self, paths: np.ndarray) -> None:
        self.model = self.build().train()
        self._run(paths)
        self.model.subsample_embedding(0.01)
        self.model.eval()

    def anomaly_score(self, paths: np.ndarray) -> np.ndarray:
        self.outputs = self._run(paths)
        return torch.cat([output.pred_score for output in self.outputs]).numpy()

    def anomaly_map(self, paths: np.ndarray, size: Any) -> np.ndarray:
        return torch.cat([output.anomaly_map[:, 0] for output in self.outputs]).numpy()

    @torch.no_grad()
    def _run(self, paths: np.ndarray) -> list[Any]:
        mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
        outputs = []
        for batch in np.array_split(paths, -(-len(paths) // 8)):
            images = [Image.open(p).convert("RGB").resize(SIZE, Image.BILINEAR) for p in batch]
            x = (torch.from_numpy(np.stack(images)) / 255 - mean) / std
            outputs.append(self.model(x.permute(0, 3, 1, 2).contiguous()))
        return outputs


def run(folder: Path, method: str, seed: int) -> Row:
    train, test = load_mvtec(folder), load_mvtec(folder, subset="test")
    if method == "PatchCore":
        model: Any = PatchCore(seed)
    else:
        model = CAEDetector(backbone="auto", pooling="peak", random_state=seed)
    fit_seconds = timed(model.fit, train.X)[1]
    errors, score_seconds = timed(model.anomaly_score, test.X)
    megabytes = peak_megabytes()
    maps, masks = model.anomaly_map(test.X, size=SIZE), load_masks(test.masks, SIZE)
    flagged = model.is_anomalous(errors) if method == "skad" else np.full(len(errors), np.nan)
    return {
        "image AUC": roc_auc_score(-test.y, errors),
        "pixel AUC": roc_auc_score(masks.ravel(), maps.ravel()),
        "fit, s": fit_seconds,
        "images/s": len(errors) / score_seconds,
        "peak MB": megabytes,
        "false alarms": flagged[test.y == 1].mean(),
        "detected": flagged[test.y == -1].mean(),
    }


@resumable
def measure(data: Path, category: str, method: str, seed: int) -> Row:
    result = in_new_process(run, data / "mvtec" / category, method, seed)
    return {"category": category, "method": method, **result}


if __name__ == "__main__":
    data = data_folder(__doc__)
    runs = [("PatchCore", 0), *(("skad", seed) for seed in SEEDS)]
    rows = [measure(data, category, *one) for one in runs for category in categories(data)]
    show("MVTec AD", rows, by=["category", "method"], digits=4)
