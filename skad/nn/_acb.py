"""Asymmetric convolution blocks (Ding et al., ACNet), and their exact fold."""

import copy
import functools
from collections.abc import Callable
from typing import TypeGuard

import torch
from torch import Tensor, nn

from skad.nn._patch import PatchConv2d, PatchConvTranspose2d

Conv = nn.Conv2d | nn.ConvTranspose2d


class ACB(nn.Module):
    """A square, a horizontal and a vertical convolution, summed.

    The two thin kernels cover the central cross of the square one: one line of an odd kernel,
    two of an even one. They start at zero, so a new block computes what `conv` did. The kernels
    are summed before the convolution, which therefore runs once.

    Parameters
    ----------
    conv : torch.nn.Conv2d or torch.nn.ConvTranspose2d
        The square branch, with any stride, padding, dilation and groups.

    Examples
    --------
    >>> import torch
    >>> from skad.nn import ACB
    >>> block = ACB(torch.nn.Conv2d(3, 8, kernel_size=3))
    >>> block.horizontal.shape, block.vertical.shape
    (torch.Size([8, 3, 1, 3]), torch.Size([8, 3, 3, 1]))
    """

    def __init__(self, conv: Conv) -> None:
        super().__init__()
        self.square = conv
        self.rows, self.columns = map(_centre, conv.kernel_size)
        trains = conv.weight.requires_grad
        self.horizontal = nn.Parameter(torch.zeros_like(conv.weight[:, :, self.rows]), trains)
        self.vertical = nn.Parameter(torch.zeros_like(conv.weight[..., self.columns]), trains)

    def kernel(self) -> Tensor:
        """The one kernel that does the work of the three."""
        return _CrossSum.apply(
            self.square.weight, self.horizontal, self.vertical, self.rows, self.columns
        )

    def forward(self, x: Tensor) -> Tensor:
        conv, kernel = self.square, self.kernel()
        if isinstance(conv, PatchConv2d | PatchConvTranspose2d):
            return conv.convolve(x, kernel)
        return torch.func.functional_call(conv, {"weight": kernel}, x)

    def fold(self) -> Conv:
        """A plain convolution that computes the same."""
        conv = copy.deepcopy(self.square)
        with torch.no_grad():
            conv.weight.copy_(self.kernel())
        return conv


class _CrossSum(torch.autograd.Function):
    """Adds the branches. Autograd's own backward pass for this takes ten kernel-sized steps."""

    @staticmethod
    def forward(  # type: ignore[no-untyped-def]
        ctx, square: Tensor, horizontal: Tensor, vertical: Tensor, rows: slice, columns: slice
    ) -> Tensor:
        ctx.rows = 2, rows.start, horizontal.shape[2]
        ctx.columns = 3, columns.start, vertical.shape[3]
        kernel = square.clone()
        kernel.narrow(*ctx.rows).add_(horizontal)
        kernel.narrow(*ctx.columns).add_(vertical)
        return kernel

    @staticmethod
    def backward(ctx, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[no-untyped-def]
        return grad, grad.narrow(*ctx.rows).clone(), grad.narrow(*ctx.columns).clone(), None, None


def to_acb(model: nn.Module) -> nn.Module:
    """Copy `model`, with an `ACB` in place of each convolution of at least 3×3.

    The copy computes the same until it is trained. Subclasses of torch's convolutions are left
    as they are, since they may use their weight in another way.

    Examples
    --------
    >>> from torch import nn
    >>> from skad.nn import fold_acb, to_acb
    >>> cnn = to_acb(nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 2, 1)))
    >>> [type(layer).__name__ for layer in cnn]
    ['ACB', 'ReLU', 'Conv2d']
    >>> [type(layer).__name__ for layer in fold_acb(cnn)]
    ['Conv2d', 'ReLU', 'Conv2d']
    """
    return _replace(model, lambda layer: ACB(layer) if has_cross(layer) else layer)


def fold_acb(model: nn.Module) -> nn.Module:
    """Copy `model`, with each `ACB` folded into a plain convolution."""
    return _replace(model, lambda layer: layer.fold() if isinstance(layer, ACB) else layer)


def has_cross(layer: nn.Module) -> TypeGuard[Conv]:
    """Whether `layer` is a convolution whose kernel is more than its central cross."""
    is_plain = type(layer) in (nn.Conv2d, nn.ConvTranspose2d, PatchConv2d, PatchConvTranspose2d)
    return is_plain and isinstance(layer, Conv) and min(layer.kernel_size) >= 3


def _centre(size: int) -> slice:
    return slice((size - 1) // 2, size // 2 + 1)


def _replace(model: nn.Module, convert: Callable[[nn.Module], nn.Module]) -> nn.Module:
    convert = functools.cache(convert)  # a layer that is used twice stays one layer
    holder, replaced = nn.Sequential(copy.deepcopy(model)), None
    for name, layer in list(holder.named_modules(remove_duplicate=False))[1:]:
        if not name.startswith(f"{replaced}."):  # the convolution inside a block stays as it is
            replaced = name if isinstance(layer, ACB) else replaced
            holder.set_submodule(name, convert(layer))
    return holder[0]
