"""The layout of MVTec AD, with its masks."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from sklearn.utils import Bunch

from skad.datasets._class_folders import list_classes
from skad.datasets._subsets import Seed, SubsetName, find_normal, take_subset


def load_mvtec(
    category_folder: str | os.PathLike[str],
    *,
    subset: SubsetName = "train",
    shuffle: bool = True,
    random_state: Seed = 0,
) -> Bunch:
    """List the images and masks of one category of MVTec AD, or of a set in its layout.

    Parameters
    ----------
    category_folder : str or path-like
        Holds `train/good`, `test/<class>` and, if the set has masks, `ground_truth/<class>`.
    subset : {"train", "test", "all"}, default "train"
    shuffle : bool, default True
    random_state : int, RandomState or None, default 0
        Sets the order.

    Returns
    -------
    Bunch
        `X` holds paths, `classes` is "good" or the kind of defect, and `groups` is None. `masks`
        holds the path of each defect's mask, for `load_masks`, and None for a good image. If there
        are defects but the set has no masks, `masks` itself is None.
    """
    folder = Path(category_folder)
    if not ((folder / "train" / "good").is_dir() and (folder / "test").is_dir()):
        raise FileNotFoundError(
            f"'{folder}' does not have the folders train/good and test. Pass the folder of one "
            "category, such as 'mvtec/bottle'."
        )
    train, test = list_classes(folder / "train"), list_classes(folder / "test")
    X, classes = map(np.concatenate, zip(train, test, strict=True))
    sides = np.repeat(["train", "test"], [len(train[0]), len(test[0])])
    is_normal = find_normal(classes, "good")
    data = Bunch(X=X, classes=classes, groups=None, masks=np.full(len(X), None))
    defects = ~is_normal & (sides == "test")
    if subset != "train" and defects.any():
        if any(folder.glob("ground_truth/*/[!.]*")):
            data.masks[defects] = _find_masks(folder / "ground_truth", X[defects], classes[defects])
        else:
            data.masks = None
    return take_subset(data, is_normal, sides, subset, shuffle, random_state)


def load_masks(
    masks: Sequence[str | os.PathLike[str] | None] | np.ndarray | None, size: int | tuple[int, int]
) -> np.ndarray:
    """Read the `masks` of `load_mvtec`.

    Parameters
    ----------
    masks : sequence of paths or None
        An item that is None gives an empty mask. The None of a set without masks is refused.
    size : int or (height, width)

    Returns
    -------
    ndarray of bool, (n, height, width)
        True where there is a defect.
    """
    if masks is None:  # empty masks would count every defect's pixels as good
        raise ValueError("masks is None: the data set has no masks in ground_truth/<class>.")
    height, width = np.broadcast_to(size, 2).tolist()
    defects = np.zeros((len(masks), height, width), bool)
    for row, path in enumerate(masks):
        if path is not None:
            with Image.open(path) as image:
                mask = ImageOps.exif_transpose(image).convert("L")
            pixels = np.asarray(mask.resize((width, height), Image.Resampling.NEAREST))
            # Masks are drawn with 1 or with 255, and JPEG leaves specks around them.
            defects[row] = pixels > np.asarray(mask).max() / 2
    return defects


def _find_masks(folder: Path, images: np.ndarray, classes: np.ndarray) -> list[str | None]:
    mask_of = {
        (kind, Path(path).stem.removesuffix("_mask")): str(path)
        for path, kind in zip(*list_classes(folder), strict=True)
    }
    masks = [
        mask_of.get((kind, Path(path).stem)) for path, kind in zip(images, classes, strict=True)
    ]
    if None in masks:  # an empty mask in its place would count the defect's pixels as good
        raise FileNotFoundError(f"'{folder}' has no mask for '{images[masks.index(None)]}'.")
    return masks
