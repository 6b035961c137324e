"""Reconstructions and heat maps, in the size and layout that the user's input has."""

from typing import Any, Literal

import numpy as np
from torch import Tensor

from skad.detectors._model import Model, in_chunks
from skad.inputs import InputFormat, Pictures, Rows, resize, samples_in

MapSize = tuple[int, int] | Literal["input"] | None


def reconstructions(model: Model, source: Any, verbose: int) -> np.ndarray:
    if model.scorer.backbone is not None:
        raise ValueError("With a backbone, features are reconstructed. See anomaly_map instead.")
    if model.form.is_table:
        return model.apply(model.scorer.reconstruct, source, verbose)
    size = _own_size(model.form, source)
    images = model.apply(
        lambda x: resize(model.scorer.reconstruct(x).cpu(), size).movedim(1, -1), source, verbose
    )
    if isinstance(source, Pictures):
        return images[..., 0] if images.shape[3] == 1 else images
    channels_first = model.form.images_in(source[:1])[1]
    return (images.transpose(0, 3, 1, 2) if channels_first else images).reshape(source.shape)


def heat_maps(model: Model, source: Any, size: MapSize) -> np.ndarray | list[np.ndarray]:
    is_own = isinstance(size, str) and size == "input"
    if not (size is None or is_own or np.shape(size) == (2,)):
        raise ValueError(f"size must be (height, width), 'input' or None, not {size!r}.")
    if model.form.is_table:
        return _maps(model, source, None)
    if not (is_own and isinstance(source, Pictures)):
        own = _own_size(model.form, source)
        return _maps(model, source, own if size is None or is_own else tuple(size))
    headers = source.headers(np.arange(len(source)), model.form.flat_shape)
    sizes = [header[:2] for header in headers]
    if len(set(sizes)) == 1:
        return _maps(model, source, sizes[0])
    return [_maps(model, source, own, np.array([row]))[0] for row, own in enumerate(sizes)]


def _maps(model: Model, source: Any, size: Any, rows: Rows | None = None) -> np.ndarray:
    def heat(batch: Tensor) -> Tensor:
        errors = model.scorer.explain(batch.to(model.device))[1].cpu()  # enlarged, they may not fit
        return errors if size is None else resize(errors[:, None], size)[:, 0]

    return in_chunks(heat, samples_in(source, model.form), model.device, rows)


def _own_size(form: InputFormat, source: Any) -> Any:
    """That of an array's images. Files have many, so they get the size that is worked at."""
    return form.size if isinstance(source, Pictures) else form.images_in(source[:1])[0].shape[1:3]
