"""Synthetic anomalies, made from normal samples, for comparing detectors without real ones."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.utils import check_array
from torch import Tensor

from skad.inputs import InputFormat, Pictures, is_table, open_input, samples_in

__all__ = ["make_anomalies"]

_MOST_ROWS, _MOST_IMAGES = 10_000, 1000
_IMAGES_AT_ONCE = 16
_FILE_SIDE = 384


def make_anomalies(
    X: Any, *, image_shape: tuple[int, ...] | None = None, random_state: int = 0
) -> np.ndarray:
    """Make one anomaly from each sample of `X`.

    An image gets a patch of another image, a local warp, or a local change of colour. In a row,
    some columns take another row's values, or are shifted.

    Parameters
    ----------
    X : table, array of images, folder, sequence of paths or PIL images, or Dataset
    image_shape : tuple of int, optional
        As for the detectors.
    random_state : int, default 0

    Returns
    -------
    numpy.ndarray
        Floats in the layout and units of `X`. Files give `(n, height, width, channels)`, reduced
        to the area of 384×384.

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
        source = check_array(source) if is_table(source) else source
        form = InputFormat.of_array(source, image_shape)
    pairs = anomaly_batches(source, form, random_state, thin=False)
    anomalies = np.concatenate([anomalies for _, anomalies in pairs])
    return anomalies if isinstance(source, Pictures) else anomalies.reshape(source.shape)


def anomaly_batches(
    source: Any, form: InputFormat, seed: int = 0, thin: bool = True
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Samples of an opened input beside their anomalies, whatever size a detector works at."""
    rng = np.random.default_rng(seed)
    n, most = len(source), _MOST_ROWS if form.is_table else _MOST_IMAGES
    rows = np.sort(rng.choice(n, most, replace=False)) if thin and n > most else np.arange(n)
    if form.is_table:
        table = source[rows].astype(float)
        yield table, _corrupt_rows(table, rng)
        return
    if isinstance(source, Pictures):
        shrink = min(1, _FILE_SIDE / np.sqrt(form.shape[1] * form.shape[2]))
        size = max(1, round(form.shape[1] * shrink)), max(1, round(form.shape[2] * shrink))
        channels_first = form.channels_first
    else:
        first, channels_first = form.images_in(source[:1])
        size = first.shape[1], first.shape[2]
    samples = samples_in(source, replace(form, size=size))
    for part in np.array_split(rows, -(-len(rows) // _IMAGES_AT_ONCE)):
        images = samples.read(part).float()
        normal, odd = (
            (batch if channels_first else batch.movedim(1, -1)).numpy()
            for batch in (images, _corrupt_images(images, rng))
        )
        yield normal, odd


def _corrupt_rows(table: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    n, width = table.shape
    # Each row changes a share of its columns, and at least one.
    draws = rng.random((n, width))
    changed = draws <= np.maximum(rng.uniform(0.1, 0.5, (n, 1)), draws.min(1, keepdims=True))
    swapped = np.take_along_axis(table, rng.integers(n, size=(n, width)), axis=0)
    shifted = table + rng.normal(size=(n, width)) * table.std(0) * rng.uniform(1, 3, (n, 1))
    swaps = rng.random((n, 1)) < (0.5 if width > 1 else 0)
    return np.where(changed, np.where(swaps, swapped, shifted), table)


def _corrupt_images(images: Tensor, rng: np.random.Generator) -> Tensor:
    changes = (_paste, _warp, _recolour)
    corrupted = []
    for at, image in enumerate(images):
        changed = changes[rng.integers(len(changes))](image, images[at - 1], rng)
        corrupted.append(torch.lerp(image, changed, _region(image, rng)))
    return torch.stack(corrupted).clamp(images.min(), images.max())


def _grid(image: Tensor) -> Tensor:
    """`(height, width, 2)` positions from -1 to 1."""
    rows, columns = ((torch.arange(n, dtype=image.dtype) * 2 + 1) / n - 1 for n in image.shape[1:])
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1)


def _region(image: Tensor, rng: np.random.Generator) -> Tensor:
    """A soft ellipse, from a small defect to half the image, likelier where there is detail."""
    grid = _grid(image)
    detail = (image - image.mean((1, 2), keepdim=True)).abs().mean(0).flatten().double().numpy()
    detail += 0.2 * detail.mean() + 1e-12
    centre = grid.flatten(0, 1)[rng.choice(len(detail), p=detail / detail.sum())]
    smallest = min(max(0.08, 8 / min(image.shape[1:])), 0.6)
    radii = np.exp(rng.uniform(np.log(smallest), np.log(0.7), 2))
    axes = _rotation(rng.uniform(0, np.pi)) / image.new_tensor(radii)
    return (3 - 3 * ((grid - centre) @ axes).norm(dim=-1)).add(0.5).clamp(0, 1)


def _rotation(angle: float) -> Tensor:
    cos, sin = np.cos(angle), np.sin(angle)
    return torch.tensor([[cos, -sin], [sin, cos]], dtype=torch.float32)


def _sample(image: Tensor, grid: Tensor) -> Tensor:
    return F.grid_sample(image[None], grid[None], padding_mode="reflection", align_corners=False)[0]


def _paste(image: Tensor, other: Tensor, rng: np.random.Generator) -> Tensor:
    shift = image.new_tensor(rng.uniform(-0.5, 0.5, 2))
    return _sample(other, _grid(image) @ _rotation(rng.uniform(0.5, 2 * np.pi - 0.5)) + shift)


def _warp(image: Tensor, other: Tensor, rng: np.random.Generator) -> Tensor:
    flow = image.new_tensor(rng.normal(0, 0.25, (1, 2, 6, 6)))
    flow = F.interpolate(flow, image.shape[1:], mode="bicubic")
    return _sample(image, _grid(image) + flow[0].movedim(0, -1))


def _recolour(image: Tensor, other: Tensor, rng: np.random.Generator) -> Tensor:
    shift = rng.choice([-1, 1]) * rng.uniform(0.5, 1.5) + rng.normal(0, 0.3, (len(image), 1, 1))
    return image + image.new_tensor(shift) * image.std((1, 2), correction=0).mean()
