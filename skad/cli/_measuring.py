"""One pass over the images, a batch at a time, so that memory does not grow with their maps."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from skad.cli._files import Item
from skad.detectors import (
    AutoencoderDetector,
    Region,
    examine,
    inspect_maps,
    own_sizes,
    resize_maps,
)
from skad.inputs import Pictures, Samples, UnreadableImageError, read_header, samples_in
from skad.scoring import Measurements
from skad.training import Model

_BATCH_PIXELS, _BATCH_IMAGES = 2**24, 256


class Batch(NamedTuple):
    """What was found in some images. Without defects, it has no masks and no regions."""

    items: list[Item]
    found: Measurements  # without heat maps
    is_read: np.ndarray
    masks: Sequence[np.ndarray] = ()
    regions: Sequence[list[Region]] = ()


def measure(model: Model, samples: Samples) -> Measurements:
    """The measurements without heat maps, which cost no more than the scores alone."""
    scorer = model.scorer

    def measure_chunk(x: Tensor) -> Measurements:
        features = scorer.extractor.extract(x, scorer.features)
        return _without_heat(scorer.measure(features, with_heat=False))

    return Measurements.concatenate(list(model.run(measure_chunk, samples)))


def split(detector: AutoencoderDetector, items: list[Item], defects: bool) -> Iterator[list[Item]]:
    """As many images at a time as have heat maps that fit in a fixed amount of memory."""
    least = _BATCH_PIXELS // _BATCH_IMAGES
    working_pixels = math.prod(detector.image_size_ or ())
    batch: list[Item] = []
    total = 0
    for item in items:
        pixels = max(least, working_pixels, _n_pixels(item)) if defects else least
        if batch and total + pixels > _BATCH_PIXELS:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += pixels
    yield batch


def read_batch(
    detector: AutoencoderDetector,
    items: list[Item],
    defects: bool,
    on_unreadable: Callable[[UnreadableImageError], None],
) -> Batch:
    """With `defects`, it has the masks and regions that `inspect` gives."""
    model = detector._fitted()
    is_read = np.ones(len(items), bool)

    def note_unreadable(row: int, error: UnreadableImageError) -> None:
        is_read[row] = False
        on_unreadable(error)

    samples = samples_in(detector._open(Pictures(items)), model.form, note_unreadable)
    if not defects:
        return Batch(items, measure(model, samples), is_read)
    found = examine(model, samples, verbose=0)
    flags = detector.is_anomalous(model.formula.scores(found).double().numpy()) & is_read
    maps = resize_maps(model, found.heat, samples, "input")
    masks, regions = inspect_maps(maps, own_sizes(samples), flags, detector.mask_threshold_, None)
    return Batch(items, _without_heat(found), is_read, masks, regions)


def _without_heat(found: Measurements) -> Measurements:
    return found._replace(heat=found.errors[:, :0])


def _n_pixels(item: Item) -> int:
    try:
        header = read_header(item)
    except UnreadableImageError:  # it is reported when it is read
        return 0
    return header.height * header.width
