"""Three ideas that skad leaves out, and examples of extending it through its hooks.

Two are the thesis's future work, and one is ACNet's batch norm on each branch.
"""

import copy
from dataclasses import dataclass

import torch
from torch import Generator, Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from skad import CAEDetector, SparseCAEDetector
from skad.nn import ACB, Architecture, Autoencoder, Loss, Objective, Output
from skad.scoring import ViewRecipe


class CornerBlock(ACB):
    """Adds a second weight to each corner of the kernel, instead of to its cross."""

    def __init__(self, conv: nn.Conv2d | nn.ConvTranspose2d) -> None:
        super().__init__(conv)
        del self.horizontal, self.vertical
        self.corners = nn.Parameter(torch.zeros_like(conv.weight))
        self.mask = nn.Buffer(torch.ones(conv.kernel_size))
        self.mask[self.rows] = self.mask[:, self.columns] = 0

    def kernel(self) -> Tensor:
        return self.square.weight + self.mask * self.corners


class NormalisedBlock(ACB):
    """As in ACNet, each of the three branches has a batch norm of its own."""

    def __init__(self, conv: nn.Conv2d | nn.ConvTranspose2d) -> None:
        super().__init__(conv)
        self.horizontal.data.copy_(conv.weight[:, :, self.rows].flip(-1))  # zeros have no norm
        self.vertical.data.copy_(conv.weight[..., self.columns].flip(-2))
        self.norms = nn.ModuleList(nn.BatchNorm2d(conv.out_channels) for _ in range(3))
        for norm in self.norms:
            nn.init.constant_(norm.weight, 1 / 3)

    def branches(self) -> list[Tensor]:
        """Each branch's kernel, at the square one's size."""
        top, left = self.rows.start, self.columns.start
        horizontal = nn.functional.pad(self.horizontal, (0, 0, top, top))
        return [self.square.weight, horizontal, nn.functional.pad(self.vertical, (left, left))]

    def forward(self, x: Tensor) -> Tensor:
        pairs = zip(self.norms, self.branches(), strict=True)
        return sum(norm(self.square.convolve(x, kernel)) for norm, kernel in pairs)

    def fold(self) -> nn.Conv2d | nn.ConvTranspose2d:
        folded = []
        for norm, kernel in zip(self.norms, self.branches(), strict=True):
            conv = copy.deepcopy(self.square).eval()
            conv.weight.data.copy_(kernel)
            folded.append(fuse_conv_bn_eval(conv, norm.eval(), transpose=conv.transposed))
        total, *others = folded
        total.weight.data += sum(conv.weight for conv in others)
        total.bias.data += sum(conv.bias for conv in others)
        return total


class CornerAutoencoder(CAEDetector):
    block: type[ACB] = CornerBlock

    def _make_network(
        self, view: ViewRecipe, architecture: Architecture, generator: Generator
    ) -> Autoencoder:
        network = view.make_network(architecture, generator)
        for chain in (network.encoder, *network.decoders):
            for at, layer in enumerate(chain):
                if min(getattr(layer, "kernel_size", [0])) >= 3:
                    chain[at] = self.block(layer)
        return network


class NormalisedACBAutoencoder(CornerAutoencoder):
    block = NormalisedBlock


class ManifoldLoss(Loss):
    """Also pulls each code towards that of the sample's nearest neighbour in the batch."""

    def __init__(self, objective: Objective, weight: float) -> None:
        super().__init__(objective)
        self.weight = weight

    def forward(self, output: Output, target: Tensor) -> Tensor:
        pixels, code = target.movedim(1, -1).flatten(1).float(), output.code.flatten(1).float()
        nearest = torch.cdist(pixels, pixels).fill_diagonal_(torch.inf).argmin(1)
        # Relative to the codes' spread, or shrinking them all would do.
        gap = (code - code[nearest]).square().mean() / (code.var(0, correction=0).mean() + 1e-6)
        return super().forward(output, target) + self.weight * gap


@dataclass(kw_only=True, eq=False, repr=False)
class ManifoldAutoencoder(SparseCAEDetector):
    manifold: float = 0.1

    def _make_loss(self, objective: Objective) -> Loss:
        return ManifoldLoss(objective, self.manifold)
