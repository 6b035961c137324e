"""Samples as the autoencoder sees them: a backbone's features, or the samples themselves."""

from typing import Any

import joblib
import torch
from sklearn.utils.validation import check_memory
from torch import Tensor

from skad.nn import Backbone


class Extractor:
    """Runs `backbone` on batches. With `memory`, it runs once for each image, ever."""

    def __init__(self, backbone: Backbone, bfloat16: bool, memory: Any = None) -> None:
        self.backbone, self.bfloat16, self._store = backbone, bfloat16, None
        if memory is not None:
            memory = memory if hasattr(memory, "cache") else str(memory)
            self._store = check_memory(memory).cache(_stored, ignore=["features"], verbose=0)
            weights = [value.numpy(force=True) for value in backbone.state_dict().values()]
            self._key = joblib.hash((repr(backbone), backbone.spec, weights, bfloat16))

    def __call__(self, images: Tensor, device: torch.device) -> Tensor:
        if self._store is None:
            return self._run(images, device)
        # By image and not by batch, so that the folds of a search share them too.
        keys = [joblib.hash((self._key, image.float().contiguous().numpy())) for image in images]
        missing = [
            at for at, key in enumerate(keys) if not self._store.check_call_in_cache(key, None)
        ]
        fresh: Any = self._run(images[missing], device).numpy(force=True) if missing else []
        new = dict(zip(missing, fresh, strict=True))
        rows = [torch.tensor(self._store(key, new.get(at))) for at, key in enumerate(keys)]
        return torch.stack([row.movedim(0, -1) for row in rows]).movedim(-1, 1).to(device)

    def _run(self, images: Tensor, device: torch.device) -> Tensor:
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, enabled=self.bfloat16):
            return self.backbone(images.to(device))


def _stored(key: str, features: Any) -> Any:
    """Makes `joblib.Memory` a store: the first call for a key says what later ones return."""
    return features
