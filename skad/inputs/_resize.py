"""The one way in which images change size, whether they came as arrays or as files."""

import torch.nn.functional as F
from torch import Tensor


def resize(images: Tensor, size: tuple[int, ...]) -> Tensor:
    """Resize `(n, channels, height, width)` in float32, so that the dtype makes no difference."""
    if images.shape[2:] == size:
        return images
    return F.interpolate(images.float(), size, mode="bilinear", antialias=True)
