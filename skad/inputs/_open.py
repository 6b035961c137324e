"""Telling what kind of input `X` is."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from sklearn.utils import check_array
from torch.utils.data import DataLoader, Dataset, IterableDataset

from skad.inputs._folders import StrPath, list_images, list_one_folder
from skad.inputs._pictures import Pictures, unwrap
from skad.inputs._tables import refuse_table_file
from skad.inputs._video import Frame, is_video, list_frames


def open_input(X: Any, *, all_normal: bool = False) -> Any:
    """`Pictures` for images that are read one by one, an array for others, else the table as is.

    A video gives a row for each of its frames.
    `all_normal` says that `X` will be trained on without labels.
    """
    if isinstance(X, str | os.PathLike):
        return Pictures(_with_frames(_images_at(X, all_normal)))
    if isinstance(X, Image.Image | Frame):
        return Pictures([X])
    if isinstance(X, Pictures):
        return X
    if isinstance(X, Dataset):
        return _open_dataset(X)
    if isinstance(X, DataLoader):
        raise TypeError("X is a DataLoader. Pass its `dataset`.")
    if isinstance(X, Iterator | set):
        raise TypeError(
            f"X is a {type(X).__name__}, which has no order to match results to. Pass a list, "
            "such as sorted(X)."
        )
    if isinstance(X, np.ma.MaskedArray):
        X = np.ma.filled(X.astype(float), np.nan) if np.ma.is_masked(X) else X.data
    if isinstance(X, torch.Tensor):
        X = unwrap(X)
    if getattr(X, "shape", None) == (0,) or (isinstance(X, list | tuple) and not X):
        raise ValueError("X has 0 samples, while a minimum of 1 is required.")
    if isinstance(X, list) and all(isinstance(item, str) and len(item) == 1 for item in X):
        raise ValueError(
            "X is a list of single characters: a search has split a folder's name. "
            "Give it skad.list_images(folder) instead."
        )
    if _holds_images(X):
        return Pictures(_with_frames(X))
    if getattr(X, "ndim", 2) > 2 or (isinstance(X, list) and np.ndim(X[:1]) > 2):
        return _image_array(X)
    return X


def is_table(source: Any) -> bool:
    """Whether an opened input has two axes (or too few, which scikit-learn then reports)."""
    return not isinstance(source, Pictures) and getattr(source, "ndim", 2) <= 2


def _images_at(path: StrPath, all_normal: bool) -> Sequence[StrPath]:
    refuse_table_file(path)
    if not os.path.exists(path):
        raise FileNotFoundError(f"No such file or folder: {os.fspath(path)!r}")
    if not os.path.isdir(path):
        return [path]
    remedy = (
        "Pass the folder of normal images alone, or, if all are normal, skad.list_images(folder)."
    )
    return list_one_folder(path, remedy) if all_normal else list_images(path)


def _with_frames(items: Iterable[Any]) -> list[Any]:
    """`items`, with each video's frames in its place."""
    pictures: list[Any] = []
    for item in items:
        pictures += list_frames(item) if is_video(item) else [item]
    return pictures


def _holds_images(X: Any) -> bool:
    is_sequence = isinstance(X, list | tuple) or getattr(X, "ndim", None) == 1
    first = next(iter(X), None) if is_sequence else None
    is_picture = isinstance(first, str | os.PathLike | Image.Image | Frame)
    return is_picture or getattr(first, "ndim", 0) >= 2


def _open_dataset(dataset: Any) -> Any:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise TypeError(
            "A torch Dataset needs __len__ and __getitem__, so that it can be shuffled."
        )
    if len(dataset) == 0:
        raise ValueError("Found a Dataset with 0 samples, while a minimum of 1 is required.")
    if getattr(unwrap(dataset[0]), "ndim", None) == 1:
        return np.stack([unwrap(dataset[row]) for row in range(len(dataset))])
    return Pictures(dataset)


def _image_array(X: Any) -> np.ndarray:
    array = np.asarray(X)
    if array.dtype.kind not in "buif":
        array = check_array(array, dtype=np.float32, allow_nd=True)
    if array.ndim > 4 or array.size == 0:
        raise ValueError(
            "Expected at least one image, as (n, height, width), (n, height, width, channels) or "
            f"(n, channels, height, width), but X has shape {array.shape}."
        )
    return array
