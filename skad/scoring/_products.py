"""Telling which of several products a sample shows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from skad._parts import Part
from skad.features import Features, Scaler
from skad.nn import has_missing

ProductName = str | int | float | bool


@dataclass(frozen=True, eq=False, kw_only=True)
class Products(Part):
    """Takes a sample for the product that has the nearest prototype.

    Parameters
    ----------
    names : tuple
        Of the products.
    features, scaler : Features, Scaler
        What is compared.
    prototypes : Tensor of shape (prototypes, features)
        Each is the mean of several samples of one product.
    owners : Tensor of shape (prototypes,)
        The index of each one's product.
    reaches : Tensor of shape (products,)
        The squared distance beyond which a sample is of no known product.
    """

    names: tuple[ProductName, ...]
    features: Features
    scaler: Scaler
    prototypes: Tensor
    owners: Tensor
    reaches: Tensor

    def __call__(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The index of each sample's product, and a penalty that is 1 within its reach."""
        distances, nearest = self.distances(self.scaler(features)).min(1)
        products = self.owners[nearest]
        return products, (distances / self.reaches[products]).clamp(min=1)

    def distances(self, x: Tensor) -> Tensor:
        """The squared distance of each scaled sample from each prototype, where it has values."""
        x, prototypes = x.double(), self.prototypes.double()
        lengths = prototypes.square().sum(1)
        if has_missing(x):
            lengths = (~x.isnan()).double() @ prototypes.square().T
            x = torch.where(x.isnan(), 0, x)
        return (x.square().sum(1, keepdim=True) - 2 * x @ prototypes.T + lengths).clamp(min=0)
