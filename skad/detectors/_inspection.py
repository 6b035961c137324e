"""Heat maps, masks, regions and reconstructions, in the size and layout of the user's input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from skad.inputs import ArraySamples, Pictures, Samples, chunk_length, samples_in
from skad.nn import rescale
from skad.training import Model
from skad.views import roi_at

MapSize = tuple[int, int] | Literal["input"] | None

# As shares of an image's peak: a strong defect's halo is left out, and a weak one's core kept.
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
    """

    scores: np.ndarray
    labels: np.ndarray
    p_values: np.ndarray
    maps: Any
    masks: Any
    regions: list[list[Region]]

    @property
    def columns(self) -> list[list[str | int | None]]:
        """For each row of a table, the columns to blame, the worst first."""
        return [[region.column for region in regions] for regions in self.regions]


def explain(model: Model, samples: Any, size: MapSize, verbose: int) -> tuple[Any, Any, list]:
    """The scores, the heat maps at `size`, and the size that each image came in."""
    is_own = isinstance(size, str) and size == "input"
    if not (size is None or is_own or np.shape(size) == (2,)):
        raise ValueError(f"size must be (height, width), 'input' or None, not {size!r}.")
    parts = zip(*model.run(model.scorer.explain, samples, verbose), strict=True)
    scores, heat = (torch.cat(part).cpu() for part in parts)
    if heat.ndim == 2:  # by column
        return scores.double().numpy(), heat.numpy(), []
    n, roi, usual = len(samples), model.scorer.extractor.roi, _usual_size(samples)
    own = [getattr(samples, "sizes", {}).get(row, usual) for row in range(n)]
    sizes: Any = own if is_own else [usual if size is None else tuple(size)] * n
    is_even = len(set(sizes)) == 1
    maps: Any = np.empty((n, *sizes[0]), np.float32) if is_even else [None] * n
    step = chunk_length(sizes[0]) if is_even else 1
    for at in range(0, n, step):
        part = rescale(heat[at : at + step], sizes[at])
        maps[at : at + step] = (part if roi is None else part * roi_at(roi, sizes[at])).numpy()
    return scores.double().numpy(), maps, own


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
        if not np.isfinite(peak := heat.max()):  # overflow
            peak = (heat := np.nan_to_num(heat, nan=np.finfo(heat.dtype).max)).max()
        least = _LEAST_LEVEL * peak if sizes else 0
        np.greater_equal(heat, min(max(level, least), _MOST_LEVEL * peak), out=masks[row])
        found = (
            _regions(heat, masks[row], sizes[row]) if sizes else _columns(heat, masks[row], names)
        )
        regions[row] = sorted(found, key=lambda region: -region.score)
    return masks, regions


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
    scorer, samples = model.scorer, samples_in(source, model.form)
    if scorer.extractor.is_pretrained:
        raise ValueError("With a backbone, features are reconstructed. See anomaly_map instead.")

    def reconstruct(x: Tensor) -> Tensor:
        y = scorer.views[0].reconstruct(scorer.features(x, [0])[0]).cpu()
        return y if y.ndim == 2 else rescale(y, _usual_size(samples)).movedim(1, -1)

    result = model.apply(reconstruct, samples, verbose)
    if isinstance(source, Pictures):
        return result[..., 0] if result.shape[3] == 1 else result
    if result.ndim == 4 and model.form.images_in(source[:1])[1]:  # channels first
        result = result.transpose(0, 3, 1, 2)
    return result.reshape(source.shape)
