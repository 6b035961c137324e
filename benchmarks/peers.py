"""The peers on images, from files to scores and maps. anomalib's run without Lightning."""

from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from sklearn.neighbors import NearestNeighbors

from skad.recipes import DINO

_MEAN, _STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


class Peer:
    """A torch model behind anomalib's default preprocessing; with `bfloat16`, under autocast."""

    model: Any
    side: int
    resampling: Image.Resampling

    def __init__(self, bfloat16: bool = False) -> None:
        self.bfloat16 = bfloat16

    def inspect(self, paths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        outputs = self._run(paths)
        scores = torch.cat([output.pred_score.flatten() for output in outputs])
        maps = torch.cat([output.anomaly_map[:, 0] for output in outputs])
        return scores.float().numpy(), maps.float().numpy()

    @torch.no_grad()
    def _run(self, paths: np.ndarray) -> list[Any]:
        outputs, size = [], (self.side, self.side)
        for batch in np.array_split(paths, -(-len(paths) // 8)):
            images = [Image.open(p).convert("RGB").resize(size, self.resampling) for p in batch]
            x = (torch.from_numpy(np.stack(images)) / 255 - _MEAN) / _STD
            with torch.autocast("cpu", torch.bfloat16, enabled=self.bfloat16):
                outputs.append(self.model(x.permute(0, 3, 1, 2).contiguous()))
        return outputs


class PatchCore(Peer):
    """Wide ResNet-50, with a 1% coreset."""

    side, resampling = 256, Image.Resampling.BILINEAR

    def fit(self, paths: np.ndarray) -> Self:
        from anomalib.models.image.patchcore.torch_model import PatchcoreModel

        torch.manual_seed(0)
        self.model = PatchcoreModel(["layer2", "layer3"], "wide_resnet50_2").train()
        self._run(paths)
        self.model.embedding_store[:] = [each.float() for each in self.model.embedding_store]
        self.model.subsample_embedding(0.01)
        self.model.eval()
        return self


class AnomalyDINO(Peer):
    side, resampling = 252, Image.Resampling.BICUBIC

    def fit(self, paths: np.ndarray) -> Self:
        from anomalib.models.image.anomaly_dino.torch_model import AnomalyDINOModel

        self.model = AnomalyDINOModel().train()
        self._run(paths)
        self.model.fit()
        self.model.eval()
        return self


class ClassToken(Peer):
    """The mean cosine distance to five neighbours, by the class token of skad's own DINOv2."""

    side, resampling = 252, Image.Resampling.BICUBIC

    def fit(self, paths: np.ndarray) -> Self:
        import timm

        self.model = timm.create_model(DINO, pretrained=True, img_size=self.side).eval()
        self.search = NearestNeighbors(n_neighbors=5, metric="cosine").fit(self._tokens(paths))
        return self

    def inspect(self, paths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scores = self.search.kneighbors(self._tokens(paths))[0].mean(1)
        return scores, scores[:, None, None]  # it has no positions

    def _tokens(self, paths: np.ndarray) -> np.ndarray:
        return torch.cat(self._run(paths)).float().numpy()


PEERS = {"PatchCore": PatchCore, "AnomalyDINO": AnomalyDINO, "class token": ClassToken}
