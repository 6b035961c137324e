"""anomalib's PatchCore and AnomalyDINO, from files to scores and maps, without Lightning."""

from pathlib import Path
from typing import Any

import joblib
import numpy as np
import torch
from PIL import Image

from benchmarks.common import RESULTS, in_new_process, peak_megabytes, race, timed
from skad.datasets import load_mvtec

_MEAN, _STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


class Peer:
    """A torch model of anomalib's, behind its default preprocessing."""

    model: Any
    side: int
    resampling: Image.Resampling

    def inspect(self, paths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        outputs = self._run(paths)
        scores = torch.cat([output.pred_score.flatten() for output in outputs])
        return scores.numpy(), torch.cat([output.anomaly_map[:, 0] for output in outputs]).numpy()

    @torch.no_grad()
    def _run(self, paths: np.ndarray) -> list[Any]:
        outputs, size = [], (self.side, self.side)
        for batch in np.array_split(paths, -(-len(paths) // 8)):
            images = [Image.open(p).convert("RGB").resize(size, self.resampling) for p in batch]
            x = (torch.from_numpy(np.stack(images)) / 255 - _MEAN) / _STD
            outputs.append(self.model(x.permute(0, 3, 1, 2).contiguous()))
        return outputs


class PatchCore(Peer):
    """Wide ResNet-50, with a 1% coreset."""

    side, resampling = 256, Image.Resampling.BILINEAR

    def fit(self, paths: np.ndarray) -> None:
        from anomalib.models.image.patchcore.torch_model import PatchcoreModel

        self.model = PatchcoreModel(["layer2", "layer3"], "wide_resnet50_2").train()
        self._run(paths)
        self.model.subsample_embedding(0.01)
        self.model.eval()


class AnomalyDINO(Peer):
    side, resampling = 252, Image.Resampling.BICUBIC

    def fit(self, paths: np.ndarray) -> None:
        from anomalib.models.image.anomaly_dino.torch_model import AnomalyDINOModel

        self.model = AnomalyDINOModel().train()
        self._run(paths)
        self.model.fit()
        self.model.eval()


PEERS = {"PatchCore": PatchCore, "AnomalyDINO": AnomalyDINO}


def _run(folder: Path, name: str) -> dict[str, Any]:
    train, test = load_mvtec(folder), load_mvtec(folder, subset="test")
    torch.manual_seed(0)
    peer = PEERS[name]()
    peer.fit(train.X[:1])  # imports and downloads are not timed
    fit_seconds = timed(peer.fit, train.X)[1]
    (scores, maps), seconds = timed(peer.inspect, test.X)
    one = race(3, 1, one=lambda: peer.inspect(test.X[:1]))["one"]
    times = {"fit, s": fit_seconds, "score, s": seconds, "one image, ms": 1000 * one}
    return {"scores": scores, "maps": maps, "costs": times | {"peak MB": peak_megabytes()}}


def run_peer(folder: Path, name: str) -> dict[str, Any]:
    """The peer's scores, maps and costs on one set. They are kept in `results/`."""
    path = RESULTS / "peers" / f"{name}_{folder.name}.joblib"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        joblib.dump(in_new_process(_run, folder, name), path)
    return joblib.load(path)
