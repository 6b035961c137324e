"""Folding batch norm into the layer before it."""

from itertools import pairwise

from torch import nn
from torch.nn.utils import fuse_conv_bn_eval, fuse_linear_bn_eval


def fold_batch_norm_(model: nn.Module) -> None:
    """Fold, in place, each batch norm that follows a linear layer in an `nn.Sequential`."""
    for chain in [module for module in model.eval().modules() if isinstance(module, nn.Sequential)]:
        for at, (layer, norm) in enumerate(pairwise(list(chain))):
            if isinstance(norm, nn.BatchNorm1d) and isinstance(layer, nn.Linear):
                chain[at] = fuse_linear_bn_eval(layer, norm)
            elif isinstance(norm, nn.BatchNorm2d) and isinstance(
                layer, nn.Conv2d | nn.ConvTranspose2d
            ):
                chain[at] = fuse_conv_bn_eval(layer, norm, transpose=layer.transposed)
            else:
                continue
            chain[at + 1] = nn.Identity()
