"""Features that need no download: oriented edges and lines at several scales, and colour."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from skad.nn._maps import greyscale, halve, rescale


class EdgeFilters(nn.Module):
    """A fixed backbone. It takes images from 0 to 1, and gives one map of stride `2 * cell`.

    Parameters
    ----------
    kernels : sequence of sequences of 9 floats
        The 3×3 filters, row by row. Each must sum to zero.
    n_scales : int
        How often they are applied, each time to an image of half the size.
    cell : int
        The side, in pixels, of the squares that responses are averaged over.
    colour_weight : float
        The weight of a cell's mean colour beside its responses.
    noise_floor : float
        Added to the responses before their square root, so that it does not magnify noise.
    """

    def __init__(
        self,
        kernels: Sequence[Sequence[float]],
        n_scales: int,
        cell: int,
        colour_weight: float,
        noise_floor: float,
    ) -> None:
        super().__init__()
        weights = torch.tensor(kernels, dtype=torch.float32, device="cpu").view(-1, 1, 3, 3)
        self.kernels = nn.Buffer(weights.to(memory_format=torch.channels_last), persistent=False)
        self.n_scales = n_scales
        self.cell = cell
        self.colour_weight = colour_weight
        self.noise_floor = noise_floor

    def forward(self, images: Tensor) -> Tensor:
        colour = F.avg_pool2d(images, self.cell)
        grey = greyscale(images)[:, None]
        # The filters ignore an offset, but a GPU's rounding of their input would not.
        grey = grey - grey.mean((2, 3), keepdim=True)
        maps = [colour * self.colour_weight]
        for scale in range(self.n_scales):
            responses = self._responses(grey, max(self.cell >> scale, 1))
            maps.append(rescale(responses, colour.shape[2:]))
            grey = halve(grey)
        # A position is described by its four diagonal neighbours, which gives it a shape.
        cells = F.pad(torch.cat(maps, dim=1), (1, 1, 1, 1), mode="replicate")
        ends = slice(None, -2, 2), slice(2, None, 2)
        return torch.cat([cells[..., rows, columns] for rows in ends for columns in ends], dim=1)

    def _responses(self, grey: Tensor, cell: int) -> Tensor:
        """Bright on dark and dark on bright apart, around each cell, so that shifts matter less."""
        responses = F.conv2d(F.pad(grey, (1, 1, 1, 1), mode="replicate"), self.kernels)
        responses = responses.contiguous(memory_format=torch.channels_last)
        signed = F.avg_pool2d(responses, cell)
        size = F.avg_pool2d(responses.abs(), cell)
        energy = torch.cat([size + signed, size - signed], dim=1)
        energy = F.avg_pool2d(energy, 3, 1, 1, count_include_pad=False)
        return (energy / 2 + self.noise_floor).sqrt()
