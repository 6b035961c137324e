"""Labels, splits and shuffling, the same for every loader."""

from typing import Literal

import numpy as np
from sklearn.utils import Bunch, check_random_state

SubsetName = Literal["train", "test", "all"]
Seed = int | np.random.RandomState | None


def find_normal(classes: np.ndarray, normal: int | str) -> np.ndarray:
    """Which samples are of the class `normal`."""
    is_normal = classes.astype(str) == str(normal)
    if not is_normal.any():
        raise ValueError(
            f"The normal class {normal!r} is not among the classes {np.unique(classes).tolist()}."
        )
    return is_normal


def split_groups(
    groups: np.ndarray, is_normal: np.ndarray, test_size: float, seed: int
) -> np.ndarray:
    """Each sample's side, "train" or "test". A group with nothing to train on is for testing."""
    if not 0 < test_size < 1:
        raise ValueError(f"test_size must be between 0 and 1, not {test_size!r}.")
    # Unlike a Generator, a RandomState gives the same numbers in every version of NumPy.
    candidates = np.random.RandomState(seed).permutation(np.unique(groups[is_normal]))
    n_test = min(max(1, round(test_size * len(candidates))), len(candidates) - 1)
    if n_test == 0:
        raise ValueError("A split needs at least 2 normal samples from different groups.")
    return np.where(np.isin(groups, candidates[n_test:]), "train", "test")


def take_subset(
    data: Bunch,
    is_normal: np.ndarray,
    sides: np.ndarray,
    subset: SubsetName,
    shuffle: bool,
    random_state: Seed,
) -> Bunch:
    """The rows of `subset` from each field of the whole `data`, with their labels."""
    members = {
        "train": (sides == "train") & is_normal,
        "test": sides == "test",
        "all": np.ones_like(is_normal),
    }
    if subset not in members:
        raise ValueError(f"subset must be 'train', 'test' or 'all', not {subset!r}.")
    rows = np.flatnonzero(members[subset])
    if shuffle:
        check_random_state(random_state).shuffle(rows)
    return Bunch(
        **{name: None if column is None else column[rows] for name, column in data.items()},
        y=np.where(is_normal[rows], 1, -1),
        class_names=np.unique(data.classes).tolist(),
    )
