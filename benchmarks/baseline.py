"""What a user would write without skad: the same network in a stock skorch `NeuralNet`."""

import copy
from typing import Any

import numpy as np
import torch
from skorch import NeuralNet
from torch import Tensor, nn

from skad.nn import ACB
from skad.nn._autoencoder import Rectifier


class ThreeConvolutions(nn.Module):
    """An asymmetric block as the thesis describes it, for a stride that equals the kernel."""

    def __init__(self, block: ACB) -> None:
        super().__init__()
        conv, self.rows, self.columns = block.square, block.rows, block.columns
        self.square = _stock_convolution(conv, conv.kernel_size, bias=True)
        self.horizontal = _stock_convolution(conv, block.horizontal.shape[2:], bias=False)
        self.vertical = _stock_convolution(conv, block.vertical.shape[2:], bias=False)

    def forward(self, x: Tensor) -> Tensor:
        top, left = self.rows.start, self.columns.start
        if not self.square.transposed:
            return self.square(x) + self.horizontal(x[:, :, top:]) + self.vertical(x[..., left:])
        pad = nn.functional.pad
        wide, tall = pad(self.horizontal(x), (0, 0, top, top)), pad(self.vertical(x), (left, left))
        return self.square(x) + wide + tall


def _stock_convolution(like: Any, kernel: Any, bias: bool) -> Any:
    kind = nn.ConvTranspose2d if like.transposed else nn.Conv2d
    return kind(like.in_channels, like.out_channels, tuple(kernel), like.stride, bias=bias)


def _stock(layer: nn.Module) -> nn.Module:
    if isinstance(layer, ACB):
        return ThreeConvolutions(layer)
    if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
        return _stock_convolution(layer, layer.kernel_size, bias=True)
    return nn.Identity() if isinstance(layer, Rectifier) else copy.deepcopy(layer).float()


class Baseline:
    """The network of a fitted `detector`, in float32, with skorch's default loader."""

    def __init__(self, detector: Any) -> None:
        net = detector.net_
        [network] = net.module_.members
        layers = [*network.encoder, *network.decoders[0]]
        layers += [nn.Tanh()] * network.architecture.bounded
        self.net = NeuralNet(
            nn.Sequential(*map(_stock, layers)),
            nn.MSELoss,
            optimizer=torch.optim.Adam,
            lr=1e-3,
            max_epochs=net.max_epochs,
            batch_size=net.batch_size,
            iterator_train__shuffle=True,
            device=str(net.device),
            verbose=0,
        )

    def fit(self, X: np.ndarray) -> Baseline:
        """skorch holds out a fifth of `X`, and so must the detector that it is compared with."""
        x = self._prepare(X)
        self.net.fit(x, x)
        return self

    def score_samples(self, X: np.ndarray) -> np.ndarray:
        x = self._prepare(X)
        return -np.square(self.net.predict(x) - x).reshape(len(x), -1).mean(1)

    @staticmethod
    def _prepare(X: np.ndarray) -> np.ndarray:
        if X.ndim == 2:
            return X.astype(np.float32)
        x = X.reshape(*X.shape[:3], -1).transpose(0, 3, 1, 2).astype(np.float32, order="C")
        x /= 127.5
        x -= 1
        return x
