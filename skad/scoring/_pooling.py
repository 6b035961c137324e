"""From an error map to one number for each sample."""

from dataclasses import dataclass

from torch import Tensor

from skad._parts import Part
from skad.features import positions_inside
from skad.nn import blur


@dataclass(frozen=True, eq=False, kw_only=True)
class Pooling(Part):
    """A way to sum up error maps `(n, height, width)`, or errors by feature `(n, features)`.

    Parameters
    ----------
    sigma : float
        Of the Gaussian blur of a map, in positions.
    """

    sigma: float = 0.0

    def __call__(self, errors: Tensor, inside: Tensor | None) -> Tensor:
        """One value for each sample. `inside` has ones in the region of interest."""
        raise NotImplementedError

    def smooth(self, errors: Tensor, inside: Tensor | None) -> Tensor:
        """The errors as they are shown: empty outside the region of interest, and blurred."""
        return blur(_masked(errors, inside), self.sigma)


@dataclass(frozen=True, eq=False, kw_only=True)
class Mean(Pooling):
    """The mean error."""

    def __call__(self, errors: Tensor, inside: Tensor | None) -> Tensor:
        return _masked(errors, inside).flatten(1).mean(1)


@dataclass(frozen=True, eq=False, kw_only=True)
class MeanAbsolute(Pooling):
    """The square of the mean absolute residual, which no single feature dominates."""

    def __call__(self, errors: Tensor, inside: Tensor | None) -> Tensor:
        return errors.sqrt().mean(1).square()


@dataclass(frozen=True, eq=False, kw_only=True)
class Peak(Pooling):
    """The mean of the highest errors, after the blur.

    Parameters
    ----------
    share : float
        The share of the positions that it averages.
    most : int, optional
        A limit on their number, so that a large image does not dilute a small defect.
    """

    share: float
    most: int | None = None

    def __call__(self, errors: Tensor, inside: Tensor | None) -> Tensor:
        flat = self.smooth(errors, inside).flatten(1)
        count = max(1, round(self.share * flat.shape[1]))
        count = min(count, self.most or count)
        return flat.topk(count, sorted=False).values.mean(1)


def _masked(errors: Tensor, inside: Tensor | None) -> Tensor:
    if inside is None or errors.ndim < 3:
        return errors
    return errors * positions_inside(inside, errors.shape[1:])
