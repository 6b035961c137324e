"""Heat maps, masks, regions and reconstructions, in the size and layout of the user's input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from scipy import ndimage
from torch import Tensor

from skad.features import roi_at
from skad.inputs import ArraySamples, Pictures, Samples, chunk_length, samples_in
from skad.nn import rescale
from skad.scoring import Measurements, View
from skad.training import Model

MapSize = tuple[int, int] | Literal["input"] | None

# As shares of a defect's peak: a strong one's halo is left out, and a weak one's core kept.
_LEAST_LEVEL, _MOST_LEVEL = 0.6, 0.8


@dataclass(frozen=True)
class Region:
    """One connected part of a defect mask, in the input's own pixels; or one column of a table.

    Attributes
    ----------
    box : (top, left, bottom, right)
        As for slicing.
    area : int
    centroid : (row, column)
    score : float
        The highest value of the heat map in it.
    column : str, int or None
        For a table, the column's name, or without names its number.
    """

    box: tuple[int, int, int, int]
    area: int
    centroid: tuple[float, float]
    score: float
    column: str | int | None = None


@dataclass(frozen=True, eq=False)
class Inspection:
    """All that a detector says of some samples.

    Attributes
    ----------
    scores, labels, p_values : ndarray
        As from `anomaly_score`, `predict` and `p_values`. The p-values are NaN if the detector has
        only training errors.
    maps, masks : ndarray, or a list of them for images of mixed sizes
        As from `anomaly_map` and `defect_mask`.
    regions : list of list of Region
        For each sample, the worst first. A flagged one has at least one, and the others none.
    reasons : list of str
        What raised a flagged sample's score the most: "detail", "layout", "whole", "image quality"
        or "known anomaly". It is empty for the others, and for a file that cannot be read.
    products : ndarray
        The product that each sample was judged as: its name, or its number if `fit` found it.
    """

    scores: np.ndarray
    labels: np.ndarray
    p_values: np.ndarray
    maps: Any
    masks: Any
    regions: list[list[Region]]
    reasons: list[str]
    products: np.ndarray

    @property
    def columns(self) -> list[list[str | int | None]]:
        """For each row of a table, the columns to blame, the worst first."""
        return [[region.column for region in regions] for regions in self.regions]


def examine(model: Model, samples: Samples, verbose: int) -> Measurements:
    """The measurements of `samples`, with heat maps on the views' own grid."""
    found = Measurements.concatenate(model.run(model.scorer.examine, samples, verbose))
    return found._replace(heat=model.formula.heat_maps(found))


def check_size(size: MapSize) -> None:
    is_own = isinstance(size, str) and size == "input"
    if not (size is None or is_own or np.shape(size) == (2,)):
        raise ValueError(f"size must be (height, width), 'input' or None, not {size!r}.")


def own_sizes(samples: Samples) -> list[tuple[int, ...]]:
    """The size that each image came in, once it has been read. A table has none."""
    if len(samples.shape) == 1:
        return []
    usual, sizes = _usual_size(samples), getattr(samples, "sizes", {})
    return [sizes.get(row, usual) for row in range(len(samples))]


def resize_maps(model: Model, heat: Tensor, samples: Samples, size: MapSize) -> Any:
    """The heat maps of `samples` at `size`: an array, or a list if their sizes differ."""
    if heat.ndim == 2:  # by column
        return heat.numpy()
    n, roi = len(samples), model.scorer.extractor.roi
    if isinstance(size, str):
        sizes = own_sizes(samples)
    else:
        sizes = [_usual_size(samples) if size is None else tuple(size)] * n
    is_even = len(set(sizes)) == 1
    maps: Any = np.empty((n, *sizes[0]), np.float32) if is_even else [None] * n
    step = chunk_length(sizes[0]) if is_even else 1
    for at in range(0, n, step):
        piece = rescale(heat[at : at + step], sizes[at])
        if roi is not None:
            piece = piece * roi_at(roi, sizes[at])
        maps[at : at + step] = piece.numpy()
    return maps


def _usual_size(samples: Samples) -> tuple[int, ...]:
    """That of an array's images. Files have many, so they get the size that is worked at."""
    return samples.array.shape[1:3] if isinstance(samples, ArraySamples) else samples.shape[1:]


def inspect_maps(
    maps: Any, sizes: list, flags: np.ndarray, level: float, names: Sequence[str] | None
) -> tuple[Any, list[list[Region]]]:
    """The flagged samples' masks and regions. Images came in `sizes`."""
    is_list = isinstance(maps, list)
    masks: Any = [np.zeros(m.shape, bool) for m in maps] if is_list else np.zeros(maps.shape, bool)
    regions: list[list[Region]] = [[] for _ in flags]
    for row in np.flatnonzero(flags):
        heat = maps[row]
        if not np.isfinite(heat.max()):  # overflow
            heat = np.nan_to_num(heat, nan=np.finfo(heat.dtype).max)
        np.greater_equal(heat, min(level, _MOST_LEVEL * heat.max()), out=masks[row])
        if sizes:
            _remove_halos(heat, masks[row])
            found = _regions(heat, masks[row], sizes[row])
        else:
            found = _columns(heat, masks[row], names)
        regions[row] = sorted(found, key=lambda region: -region.score)
    return masks, regions


def _remove_halos(heat: np.ndarray, mask: np.ndarray) -> None:
    """Narrow each connected part of `mask` by its own peak, so that a stronger one hides none."""
    labels = ndimage.label(mask, np.ones((3, 3)))[0]
    for label, box in enumerate(ndimage.find_objects(labels), start=1):
        is_own = labels[box] == label
        peak = heat[box].max(where=is_own, initial=0)
        mask[box] &= ~is_own | (heat[box] >= _LEAST_LEVEL * peak)


def _regions(heat: np.ndarray, mask: np.ndarray, size: tuple[int, int]) -> list[Region]:
    rows, columns = (np.flatnonzero(mask.any(axis)) for axis in (1, 0))
    window = slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)
    labels = ndimage.label(mask[window], np.ones((3, 3)))[0]
    zoom, regions = np.divide(size, mask.shape), []
    for label, box in enumerate(ndimage.find_objects(labels), start=1):
        inside = labels[box] == label
        start = np.array([rows[0] + box[0].start, columns[0] + box[1].start])
        profiles = np.count_nonzero(inside, axis=1), np.count_nonzero(inside, axis=0)
        area = profiles[0].sum()
        centre = start + [profile @ np.arange(len(profile)) / area for profile in profiles]
        corners = np.r_[np.floor(start * zoom), np.ceil((start + inside.shape) * zoom - 1e-9)]
        regions.append(
            Region(
                tuple(corners.astype(int).tolist()),
                max(1, round(area * zoom.prod())),
                tuple(((centre + 0.5) * zoom - 0.5).tolist()),
                float(heat[window][box].max(where=inside, initial=0)),
            )
        )
    return regions


def _columns(errors: np.ndarray, mask: np.ndarray, names: Sequence[str] | None) -> list[Region]:
    return [
        Region(
            (0, at, 1, at + 1), 1, (0, at), float(errors[at]), at if names is None else names[at]
        )
        for at in np.flatnonzero(mask).tolist()
    ]


def reconstructions(model: Model, source: Any, verbose: int) -> np.ndarray:
    """The main view's reconstructions, in the layout of `source`."""
    samples = samples_in(source, model.form)
    if model.scorer.extractor.is_pretrained:
        raise ValueError("With a backbone, features are reconstructed. See anomaly_map instead.")

    def reconstruct(x: Tensor) -> Tensor:
        y = model.by_main_view(View.reconstruct, x).cpu()
        return y if y.ndim == 2 else rescale(y, _usual_size(samples)).movedim(1, -1)

    result = model.apply(reconstruct, samples, verbose)
    if isinstance(source, Pictures):
        return result[..., 0] if result.shape[3] == 1 else result
    if result.ndim == 4 and model.form.images_in(source[:1])[1]:  # channels first
        result = result.transpose(0, 3, 1, 2)
    return result.reshape(source.shape)
