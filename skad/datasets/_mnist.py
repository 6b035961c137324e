"""MNIST, and the sets that share its IDX files."""

import gzip
import math
import os
import re
import zlib
from pathlib import Path

import numpy as np
from sklearn.utils import Bunch

from skad.datasets._subsets import Seed, SubsetName, find_normal, take_subset


def load_mnist(
    folder: str | os.PathLike[str],
    *,
    normal: int = 1,
    subset: SubsetName = "train",
    shuffle: bool = True,
    random_state: Seed = 0,
) -> Bunch:
    """Load MNIST or a set like it, such as Fashion-MNIST, with one class as normal.

    Parameters
    ----------
    folder : str or path-like
        Holds the four IDX files, gzipped or not.
    normal : int, default 1
        The normal class.
    subset : {"train", "test", "all"}, default "train"
        The normal class's training images, all the test images, or every image.
    shuffle : bool, default True
    random_state : int, RandomState or None, default 0
        Sets the order.

    Returns
    -------
    Bunch
        `X` is uint8, `(n, 28, 28)`. `classes` holds the integer labels, and `groups` is None.
    """
    train, test = (_read_side(Path(folder), side) for side in ("train", "t10k|test"))
    X, classes = map(np.concatenate, zip(train, test, strict=True))
    sides = np.repeat(["train", "test"], [len(train[0]), len(test[0])])
    is_normal = find_normal(classes, normal)
    data = Bunch(X=X, classes=classes, groups=None)
    return take_subset(data, is_normal, sides, subset, shuffle, random_state)


def _read_side(folder: Path, side: str) -> tuple[np.ndarray, np.ndarray]:
    paths = _find(folder, side, "images", 3), _find(folder, side, "labels", 1)
    images, labels = _read_idx(paths[0], 3), _read_idx(paths[1], 1)
    if len(images) != len(labels):
        raise ValueError(
            f"'{paths[0]}' has {len(images)} images, but '{paths[1]}' has {len(labels)} labels."
        )
    return images, labels.astype(int)


def _find(folder: Path, side: str, content: str, ndim: int) -> Path:
    pattern = re.compile(rf"(?!\.)(.*)(?:{side})-{content}[-.]idx{ndim}-ubyte(?:\.gz)?")
    by_prefix = {
        match[1]: path
        for path in sorted(folder.iterdir(), reverse=True)  # an unzipped copy is quicker
        if (match := pattern.fullmatch(path.name)) and path.is_file()
    }
    if not by_prefix:
        name = f"{side.partition('|')[0]}-{content}-idx{ndim}-ubyte"
        raise FileNotFoundError(f"'{folder}' has no {name} or {name}.gz.")
    if len(by_prefix) > 1:
        names = sorted(path.name for path in by_prefix.values())
        raise ValueError(f"'{folder}' holds several data sets, {names}. Give each its own folder.")
    return by_prefix.popitem()[1]


def _read_idx(path: Path, ndim: int) -> np.ndarray:
    data = path.read_bytes()
    if data.startswith(b"\x1f\x8b"):  # not by name: browsers unzip a download and keep its name
        try:
            data = gzip.decompress(data)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"'{path}' is truncated or damaged: {error}") from error
    start = 4 + 4 * ndim
    if len(data) < start or not data.startswith(bytes([0, 0, 8, ndim])):
        raise ValueError(f"'{path}' does not start as an IDX file of {ndim}-dimensional bytes.")
    shape = np.frombuffer(data, ">u4", ndim, offset=4).tolist()
    if len(data) - start != math.prod(shape):
        raise ValueError(
            f"'{path}' is truncated or damaged: it should hold {math.prod(shape):,} values, "
            f"but has {len(data) - start:,}."
        )
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)
