"""Convolutions whose stride equals their kernel, each computed as one matrix product."""

import torch.nn.functional as F
from torch import Tensor, nn


class PatchConv2d(nn.Conv2d):
    """`nn.Conv2d` over patches that do not overlap. Fastest in channels-last memory."""

    def __init__(self, in_channels: int, out_channels: int, patch: tuple[int, int]) -> None:
        super().__init__(in_channels, out_channels, patch, stride=patch, device="meta")

    def forward(self, input: Tensor) -> Tensor:
        return self.convolve(input, self.weight)

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        _, channels, height, width = x.shape
        kh, kw = self.kernel_size
        grid = x.permute(0, 2, 3, 1).reshape(-1, height // kh, kh, width // kw, kw * channels)
        patches = grid.transpose(2, 3).flatten(3)
        matrix = weight.permute(0, 2, 3, 1).flatten(1)
        return F.linear(patches, matrix, self.bias).permute(0, 3, 1, 2)


class PatchConvTranspose2d(nn.ConvTranspose2d):
    """`nn.ConvTranspose2d` onto patches that do not overlap."""

    def __init__(self, in_channels: int, out_channels: int, patch: tuple[int, int]) -> None:
        super().__init__(in_channels, out_channels, patch, stride=patch, device="meta")

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        return self.convolve(input, self.weight)

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        assert self.bias is not None
        _, _, height, width = x.shape
        kh, kw = self.kernel_size
        matrix = weight.permute(0, 2, 3, 1).flatten(1).T
        patches = F.linear(x.permute(0, 2, 3, 1), matrix, self.bias.expand(kh * kw, -1).flatten())
        grid = patches.unflatten(3, (kh, -1)).transpose(2, 3)
        return grid.reshape(-1, height * kh, width * kw, self.out_channels).permute(0, 3, 1, 2)
