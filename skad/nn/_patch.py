"""Convolutions whose stride equals their kernel, each computed as one matrix product."""

import torch.nn.functional as F
from torch import Tensor, nn


class PatchConv2d(nn.Conv2d):
    """`nn.Conv2d` over patches that do not overlap. Fastest in channels-last memory."""

    def __init__(self, in_channels: int, out_channels: int, patch: tuple[int, ...]) -> None:
        height, width = patch
        super().__init__(
            in_channels, out_channels, (height, width), stride=(height, width), device="meta"
        )

    def forward(self, input: Tensor) -> Tensor:
        return self.convolve(input, self.weight)

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        return _shrink(x, *self.as_linear(weight), weight.shape[2:])

    def as_linear(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        assert self.bias is not None
        return weight.permute(0, 2, 3, 1).flatten(1), self.bias


class PatchConvTranspose2d(nn.ConvTranspose2d):
    """`nn.ConvTranspose2d` onto patches that do not overlap."""

    def __init__(self, in_channels: int, out_channels: int, patch: tuple[int, ...]) -> None:
        height, width = patch
        super().__init__(
            in_channels, out_channels, (height, width), stride=(height, width), device="meta"
        )

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        return self.convolve(input, self.weight)

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        return _grow(x, *self.as_linear(weight), weight.shape[2:])

    def as_linear(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        assert self.bias is not None
        bias = self.bias.expand(weight.shape[2] * weight.shape[3], -1).flatten()
        return weight.permute(0, 2, 3, 1).flatten(1).T, bias


class FrozenPatches(nn.Module):
    """Either of the above, with its matrix laid out once, in the way that multiplies fastest."""

    def __init__(self, conv: PatchConv2d | PatchConvTranspose2d) -> None:
        super().__init__()
        matrix, bias = conv.as_linear(conv.weight.detach())
        self.matrix, self.bias = nn.Buffer(matrix.contiguous()), nn.Buffer(bias.detach().clone())
        self.patch, self.step = conv.weight.shape[2:], _grow if conv.transposed else _shrink

    def forward(self, x: Tensor) -> Tensor:
        return self.step(x, self.matrix, self.bias, self.patch)


def _shrink(x: Tensor, matrix: Tensor, bias: Tensor, patch: tuple[int, ...]) -> Tensor:
    (_, channels, height, width), (kh, kw) = x.shape, patch
    grid = x.permute(0, 2, 3, 1).reshape(-1, kh, width // kw, kw * channels)
    rows = F.linear(grid.transpose(1, 2).reshape(-1, kh * kw * channels), matrix, bias)
    return rows.view(-1, height // kh, width // kw, matrix.shape[0]).permute(0, 3, 1, 2)


def _grow(x: Tensor, matrix: Tensor, bias: Tensor, patch: tuple[int, ...]) -> Tensor:
    (_, channels, height, width), (kh, kw) = x.shape, patch
    rows = F.linear(x.permute(0, 2, 3, 1).reshape(-1, channels), matrix, bias)
    grid = rows.view(-1, width, kh, matrix.shape[0] // kh).transpose(1, 2)
    pixels = grid.reshape(-1, height * kh, width * kw, matrix.shape[0] // (kh * kw))
    return pixels.permute(0, 3, 1, 2)
