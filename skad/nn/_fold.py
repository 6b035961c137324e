"""From a trained network to one that computes the same in fewer steps."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval, fuse_linear_bn_eval

from skad.nn._acb import fold_acb
from skad.nn._autoencoder import Autoencoder, Rectifier
from skad.nn._dictionary import Dictionary
from skad.nn._patch import FrozenPatches, PatchConv2d, PatchConvTranspose2d


def fold(network: Autoencoder, halve: bool = False) -> Autoencoder:
    """A frozen copy without asymmetric blocks or batch norm.

    With `halve`, its output is averaged over 2×2 blocks. That needs even sides and no tanh.
    """
    if isinstance(network, Dictionary):
        return network.frozen()
    folded = cast(Autoencoder, fold_acb(network)).eval().requires_grad_(False)
    folded.encoder = _fold_chain(folded.encoder, False)
    folded.decoders = nn.ModuleList(_fold_chain(chain, halve) for chain in folded.decoders)
    return folded


def _fold_chain(chain: nn.Module, halve: bool) -> nn.Sequential:
    layers: list = []
    for layer in chain.children():
        if isinstance(layer, nn.BatchNorm1d):
            layers[-1] = fuse_linear_bn_eval(layers[-1], layer)
        elif isinstance(layer, nn.BatchNorm2d):
            layers[-1] = fuse_conv_bn_eval(layers[-1], layer, transpose=layers[-1].transposed)
        elif isinstance(layer, Rectifier):
            slope = float(layer.slope)
            if slope < 1:
                layers.append(_Leak(slope) if slope else nn.ReLU())
        else:
            layers.append(layer)
    if halve:  # the mean of a linear layer's outputs is a linear layer
        last = layers[-1]
        if isinstance(layers[-1], nn.ZeroPad2d):
            _, right, _, bottom = last.padding
            last, layers[-1] = layers[-2], nn.ZeroPad2d((0, right // 2, 0, bottom // 2))
        last.weight = nn.Parameter(F.avg_pool2d(last.weight, 2), requires_grad=False)
    for at, layer in enumerate(layers):
        if isinstance(layer, PatchConv2d | PatchConvTranspose2d):
            layers[at] = FrozenPatches(layer)
        elif isinstance(layer, nn.ReLU | nn.LeakyReLU):
            layer.inplace = True
    return _Chain(*layers)


class _Chain(nn.Sequential):
    """Calls its layers without their hooks, which for one sample cost more than the layers."""

    def forward(self, input: Tensor) -> Tensor:
        for layer in self:
            input = layer.forward(input)
        return input


class _Leak(nn.LeakyReLU):
    """In operations that ONNX Runtime also has for a table's float64."""

    def forward(self, input: Tensor) -> Tensor:
        return torch.maximum(input, self.negative_slope * input)
