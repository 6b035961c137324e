"""The thesis's two ideas for future work, and an example of extending skad through its hooks."""

from dataclasses import dataclass

import torch
from torch import Generator, Tensor, nn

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


class CornerAutoencoder(CAEDetector):
    def _make_network(
        self, view: ViewRecipe, architecture: Architecture, generator: Generator
    ) -> Autoencoder:
        network = view.make_network(architecture, generator)
        for chain in (network.encoder, *network.decoders):
            for at, layer in enumerate(chain):
                if min(getattr(layer, "kernel_size", [0])) >= 3:
                    chain[at] = CornerBlock(layer)
        return network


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
