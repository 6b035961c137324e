"""Synthetic anomalies, made from normal samples, for comparing detectors without real ones."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from skad.inputs import (
    InputFormat,
    Pictures,
    RawFrame,
    as_numbers,
    is_frame,
    is_table,
    open_input,
    samples_in,
)

__all__ = ["make_anomalies"]

_MOST_ROWS, _MOST_IMAGES = 10_000, 1000
_PIXELS_AT_ONCE = 2**18
_LARGEST_SIDE = 384
_MOST_SWAPS = 20  # tries to find another level for a row

Pairs = Iterator[tuple[np.ndarray, np.ndarray]]  # batches of samples, each beside its anomalies


def make_anomalies(
    X: Any, *, image_shape: tuple[int, ...] | None = None, random_state: int = 0
) -> Any:
    """Make one anomaly from each sample of `X`.

    An image is bent as a whole, or gets a patch of another image, a local warp or a local change
    of colour. A row moves away from the mean or from another row, or some of its columns take
    other rows' values. A category only ever takes another row's level.

    Parameters
    ----------
    X : table, array of images, folder, sequence of paths or PIL images, or Dataset
    image_shape : tuple of int, optional
        As for the detectors.
    random_state : int, default 0

    Returns
    -------
    numpy.ndarray or data frame
        Floats in the layout and units of `X`. Files give `(n, height, width, channels)`, reduced
        to the area of 384×384. A data frame that holds more than numbers gives such a data frame.
        Identifiers and dates stay as they are.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from skad.synthetic import make_anomalies
    >>> make_anomalies(load_digits().images).shape
    (1797, 8, 8)
    """
    source = open_input(X)
    if isinstance(source, Pictures):
        form = InputFormat.of_headers(source.headers(np.arange(len(source)), image_shape))
    else:
        if is_frame(source) and image_shape is None:
            source = RawFrame(source).encode(np.arange(len(source)))
        elif is_table(source):
            source = as_numbers(source)[:]  # sparse becomes dense
        form = InputFormat.of_array(source, image_shape)
    make_pairs = row_anomalies if form.is_table else image_anomalies
    pairs = make_pairs(source, form, random_state, reduce=False)
    anomalies = np.concatenate([odd for _, odd in pairs])
    if form.schema:
        return form.schema.restore(anomalies, X)
    return anomalies if isinstance(source, Pictures) else anomalies.reshape(source.shape)


def row_anomalies(source: Any, form: InputFormat, seed: int = 0, reduce: bool = True) -> Pairs:
    """Rows of a table beside their anomalies. With `reduce`, no more than an AUC needs."""
    rng = np.random.default_rng(seed)
    table = source[_some_rows(len(source), _MOST_ROWS if reduce else None, rng)].astype(float)
    yield table, _corrupt_rows(table, np.array(form.n_levels) > 0, rng)


def image_anomalies(source: Any, form: InputFormat, seed: int = 0, reduce: bool = True) -> Pairs:
    """As `row_anomalies`, whatever size a detector works at."""
    rng = np.random.default_rng(seed)
    rows = _some_rows(len(source), _MOST_IMAGES if reduce else None, rng)
    size, channels_first = form.shape[1:], form.channels_first
    if not isinstance(source, Pictures):
        first, channels_first = form.images_in(source[:1])
        size = first.shape[1:3]
    if reduce or isinstance(source, Pictures):
        shrink = min(1, _LARGEST_SIDE / np.sqrt(size[0] * size[1]))
        size = max(1, round(size[0] * shrink)), max(1, round(size[1] * shrink))
    samples = samples_in(source, replace(form, size=(size[0], size[1])))
    at_once = max(4, _PIXELS_AT_ONCE // (size[0] * size[1]))
    for part in np.array_split(rows, max(1, len(rows) // at_once)):
        images = samples.read(part).float()
        normal, odd = (
            (batch if channels_first else batch.movedim(1, -1)).numpy()
            for batch in (images, _corrupt_images(images, rng))
        )
        yield normal, odd


def _some_rows(n: int, most: int | None, rng: np.random.Generator) -> np.ndarray:
    return np.sort(rng.choice(n, most, replace=False)) if most and n > most else np.arange(n)


def _corrupt_rows(
    table: np.ndarray, is_category: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """They are mild, since every detector finds gross ones. Missing values stay in place."""
    (n, width), known = table.shape, np.ma.masked_invalid(table)
    mean, low, high = (part.filled(0) for part in (known.mean(0), known.min(0), known.max(0)))
    centred, donors = table - mean, known.filled(mean)
    donors[:, is_category] = table[:, is_category]  # a mean of codes is no level
    # A swap changes a share of the columns, and at least one.
    draws = rng.random((n, width))
    changed = draws <= np.maximum(rng.uniform(0.1, 0.5, (n, 1)), draws.min(1, keepdims=True))
    swapped = np.take_along_axis(donors, rng.integers(n, size=(n, width)), axis=0)
    stretched = table + 0.4 * centred
    # These three mostly keep the columns' relations, so a network that only copies misses them.
    kinds = [
        stretched,
        np.clip(table + centred * rng.uniform(0.5, 2, (n, 1)), low, high),
        table + (table - donors[rng.integers(n, size=n)]) * rng.uniform(0.3, 1, (n, 1)),
    ]
    for kind in kinds:
        kind[:, is_category] = table[:, is_category]
    kinds.append(np.where(changed & ~np.isnan(table + swapped), swapped, table))
    anomalies = np.choose(rng.integers(4, size=(n, 1)), kinds)
    anomalies = np.where(_differs(anomalies, table)[:, None], anomalies, stretched)
    if is_category.any():
        _swap_levels_of_unchanged(anomalies, table, np.flatnonzero(is_category), rng)
    return anomalies


def _swap_levels_of_unchanged(
    anomalies: np.ndarray, table: np.ndarray, categories: np.ndarray, rng: np.random.Generator
) -> None:
    """In place. A row of nothing but categories cannot be stretched."""
    rows = np.arange(len(table))
    for _ in range(_MOST_SWAPS):
        rows = rows[~_differs(anomalies[rows], table[rows])]
        columns = rng.choice(categories, len(rows))
        own = table[rows, columns]
        other = table[rng.integers(len(table), size=len(rows)), columns]
        anomalies[rows, columns] = np.where(np.isnan(own + other), own, other)


def _differs(anomalies: np.ndarray, table: np.ndarray) -> np.ndarray:
    return (np.abs(anomalies - table) > 0).any(1)


def _corrupt_images(images: Tensor, rng: np.random.Generator) -> Tensor:
    n, channels, height, width = images.shape
    grid = F.affine_grid(_floats(np.eye(2, 3)[None]), [1, 1, height, width], align_corners=False)
    kinds = np.eye(4)[rng.choice(4, n, p=[1 / 2, 1 / 6, 1 / 6, 1 / 6])]
    bends, pastes, warps, recolours = map(_floats, kinds.T)

    turned = grid @ _rotations(rng.uniform(0.5, 2 * np.pi - 0.5, n))
    turned += _floats(rng.uniform(-0.5, 0.5, (n, 1, 1, 2)))
    flow = F.interpolate(
        _floats(rng.normal(0, 0.25, (n, 2, 5, 5))), (height, width), mode="bicubic"
    )
    warped = grid + _per_image(warps + bends / 2) * flow.movedim(1, -1)
    where = torch.lerp(warped, turned, _per_image(pastes))
    source = images[torch.arange(n) - pastes.long()]  # a paste comes from the image before
    changed = F.grid_sample(source, where, padding_mode="reflection", align_corners=False)

    brightness = rng.choice([-1, 1], (n, 1)) * rng.uniform(0.5, 1.5, (n, 1))
    shift = _floats(brightness + rng.normal(0, 0.3, (n, channels)))[..., None, None]
    detail = (images - images.mean((2, 3), keepdim=True)).abs().mean(1)
    changed += shift * _per_image(recolours * 1.25 * detail.mean((1, 2)))
    blended = torch.lerp(images, changed, _regions(grid, detail, rng).maximum(_per_image(bends)))
    return blended.clamp(images.min(), images.max())


def _regions(grid: Tensor, detail: Tensor, rng: np.random.Generator) -> Tensor:
    """A soft ellipse in each image, from a speck to half of it, likelier where there is detail."""
    n = len(detail)
    odds = (detail.flatten(1) + 0.2 * detail.mean((1, 2))[:, None] + 1e-12).cumsum(1)
    at = torch.searchsorted(odds, odds[:, -1:] * _floats(rng.random((n, 1))))
    centres = grid.view(-1, 2)[at][:, None]
    smallest = min(max(0.08, 8 / min(detail.shape[1:])), 0.6)
    radii = np.exp(rng.uniform(np.log(smallest), np.log(0.7), (n, 1, 1, 2)))
    offsets = (grid - centres) @ _rotations(rng.uniform(0, np.pi, n)) / _floats(radii)
    return (3.5 - 3 * torch.hypot(*offsets.unbind(-1))).clamp(0, 1)[:, None]


def _rotations(angles: np.ndarray) -> Tensor:
    cos, sin = np.cos(angles), np.sin(angles)
    return _floats(np.stack([cos, -sin, sin, cos], axis=1).reshape(-1, 1, 2, 2))


def _floats(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values.astype(np.float32))


def _per_image(values: Tensor) -> Tensor:
    """One value for each image, shaped to broadcast over it."""
    return values.view(-1, 1, 1, 1)
