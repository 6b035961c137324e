"""A folder for each class."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from sklearn.utils import Bunch

from skad.datasets._subsets import Seed, SubsetName, find_normal, split_groups, take_subset
from skad.inputs import list_images


def load_class_folders(
    folder: str | os.PathLike[str],
    *,
    normal: str,
    groups: Callable[[Path], str | int] | None = None,
    subset: SubsetName = "train",
    test_size: float = 0.2,
    split_seed: int = 0,
    shuffle: bool = True,
    random_state: Seed = 0,
) -> Bunch:
    """List the images of a data set that has a folder for each class.

    Parameters
    ----------
    folder : str or path-like
        Each folder in it is a class, with its images at any depth.
    normal : str
        The name of the normal class's folder.
    groups : callable, optional
        From an image's `pathlib.Path` to its group: a person, a part, a video. A group stays on
        one side of the split, so the anomalies of a training group are only in "all".
    subset : {"train", "test", "all"}, default "train"
    test_size : float, default 0.2
        The share of the normal images, or of their groups, that are tested on.
    split_seed : int, default 0
        Picks those images or groups.
    shuffle : bool, default True
    random_state : int, RandomState or None, default 0
        Sets the order.

    Returns
    -------
    Bunch
        `X` holds paths, and `classes` the names of their folders.
    """
    X, classes = list_classes(folder)
    is_normal = find_normal(classes, normal)
    found = None if groups is None else np.array([_group_of(Path(path), groups) for path in X])
    if subset == "all":
        sides = np.full(len(X), "")  # so that a single group, which has no split, still loads
    else:
        sides = split_groups(X if found is None else found, is_normal, test_size, split_seed)
    data = Bunch(X=X, classes=classes, groups=found)
    return take_subset(data, is_normal, sides, subset, shuffle, random_state)


def list_classes(folder: str | os.PathLike[str]) -> tuple[np.ndarray, np.ndarray]:
    """The images below `folder`, and for each, the folder in `folder` that holds it."""
    paths, classes = list_images(folder), []
    for path in paths:
        name, *below = Path(path).relative_to(folder).parts
        if not below:
            raise ValueError(
                f"{path!r} has no class: '{folder}' must hold a folder for each class, and no "
                "images of its own."
            )
        classes.append(name)
    return np.array(paths), np.array(classes)


def _group_of(path: Path, groups: Callable[[Path], str | int]) -> str | int:
    group = groups(path)
    if group is None:
        raise ValueError(f"groups gave None for '{path}'. Every image needs a group.")
    return group
