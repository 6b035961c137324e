"""Features that need no download: oriented edges and lines at four scales, and colour."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from skad.nn._maps import greyscale, halve, rescale

_SCALES, _CELL = 4, 4


class EdgeFilters(nn.Module):
    """A fixed backbone. It takes images from 0 to 1, and gives one map of stride 8."""

    def __init__(self) -> None:
        super().__init__()
        kernels = torch.zeros(2, 4, 9, dtype=torch.float32, device="cpu")
        for at in range(4):  # a pixel's neighbour in each direction, and the opposite one
            length = 1.0 if at % 2 else 0.7
            kernels[0, at, at], kernels[0, at, 8 - at] = -length, length
            kernels[1, at, at], kernels[1, at, 4], kernels[1, at, 8 - at] = 1, -2, 1
        kernels = kernels.view(8, 1, 3, 3).to(memory_format=torch.channels_last)
        self.kernels = nn.Buffer(kernels, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        colour = F.avg_pool2d(images, _CELL)
        grey, maps = greyscale(images)[:, None], [colour / 2]
        for scale in range(_SCALES):
            responses = F.conv2d(F.pad(grey, (1, 1, 1, 1), mode="replicate"), self.kernels)
            responses = responses.contiguous(memory_format=torch.channels_last)
            cell = max(_CELL >> scale, 1)
            signed, size = (F.avg_pool2d(r, cell) for r in (responses, responses.abs()))
            # Bright on dark and dark on bright apart, around each cell, so that shifts matter less.
            energy = torch.cat([size + signed, size - signed], dim=1)
            energy = F.avg_pool2d(energy, 3, 1, 1, count_include_pad=False)
            maps.append(rescale((energy / 2 + 1e-3).sqrt(), colour.shape[2:]))
            grey = halve(grey)
        # A position is described by its four diagonal neighbours, which gives it a shape.
        cells = F.pad(torch.cat(maps, dim=1), (1, 1, 1, 1), mode="replicate")
        ends = slice(None, -2, 2), slice(2, None, 2)
        return torch.cat([cells[..., rows, columns] for rows in ends for columns in ends], dim=1)
