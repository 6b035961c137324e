"""HAM10000: dermatoscopic images of skin lesions."""

import csv
import os
import re
from pathlib import Path

import numpy as np
from sklearn.utils import Bunch

from skad.datasets._subsets import Seed, SubsetName, find_normal, split_groups, take_subset
from skad.inputs import list_images

_DIAGNOSES = ("akiec", "bcc", "bkl", "df", "mel", "nv", "vasc")
_MASK_FOLDER = re.compile(r"(?<![a-z])(mask|segmentation)|ground.?truth")


def load_ham10000(
    folder: str | os.PathLike[str],
    *,
    normal: str = "nv",
    subset: SubsetName = "train",
    test_size: float = 0.2,
    split_seed: int = 0,
    shuffle: bool = True,
    random_state: Seed = 0,
) -> Bunch:
    """List the images of HAM10000, with nevi as normal.

    Parameters
    ----------
    folder : str or path-like
        Holds `HAM10000_metadata.csv` or `.tab`, and the images in any folders below it. If it has
        a `split.csv`, with the columns `image_id` and `split`, that is the split.
    normal : str, default "nv"
        The normal diagnosis.
    subset : {"train", "test", "all"}, default "train"
    test_size : float, default 0.2
        Without `split.csv`: the share of the normal lesions that are tested on, beside all the
        other lesions. The images of a lesion stay on one side.
    split_seed : int, default 0
        Without `split.csv`: picks those lesions.
    shuffle : bool, default True
    random_state : int, RandomState or None, default 0
        Sets the order.

    Returns
    -------
    Bunch
        `X` holds paths, `classes` diagnoses and `groups` lesion ids. `follow_up` is True for an
        image from follow-up imaging, which only nevi have.
    """
    names = [Path(folder, f"HAM10000_metadata{suffix}") for suffix in (".csv", ".tab", ".tsv", "")]
    metadata, split = next(filter(Path.is_file, names), names[0]), Path(folder, "split.csv")
    ids, lesions, classes, methods = _read_table(metadata, "lesion_id", "dx", "dx_type")
    _require_among(metadata, "dx", classes, _DIAGNOSES)
    is_normal = find_normal(classes, normal)
    if split.exists():
        sides = _read_sides(split, ids)
    else:
        sides = split_groups(lesions, is_normal, test_size, split_seed)
    follow_up = np.char.lower(methods) == "follow_up"
    data = Bunch(X=_find_images(folder, ids), classes=classes, groups=lesions, follow_up=follow_up)
    return take_subset(data, is_normal, sides, subset, shuffle, random_state)


def _read_table(path: Path, *columns: str) -> list[np.ndarray]:
    """`image_id` and the other `columns` of a file with a row for each image, and no gaps."""
    names = ("image_id", *columns)
    # The columns that are used are ASCII, whatever the encoding of the others.
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        delimiter = "\t" if "\t" in file.readline() else ","
        file.seek(0)
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
        lines = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    lines = [(number, cells) for number, cells in lines if any(cells)]
    header = [cell.lower() for cell in lines[0][1]] if lines else []
    if any(header.count(name) != 1 for name in names):
        raise ValueError(
            f"'{path}' must be tab- or comma-separated UTF-8 that starts with a header with each "
            f"of {', '.join(names)} once, but it starts with {','.join(header)[:80]!r}."
        )
    rows: dict[str, dict[str, str]] = {}
    for number, cells in lines[1:]:
        row = dict(zip(header, cells, strict=False))
        if missing := [name for name in names if not row.get(name)]:
            raise ValueError(f"Line {number} of '{path}' has no {missing[0]}.")
        if row["image_id"] in rows:
            raise ValueError(f"'{path}' lists {row['image_id']!r} more than once.")
        rows[row["image_id"]] = row
    return [np.array([row[name] for row in rows.values()], dtype=str) for name in names]


def _read_sides(path: Path, ids: np.ndarray) -> np.ndarray:
    """An image that the file does not list is on neither side."""
    listed, sides = _read_table(path, "split")
    _require_among(path, "split", sides, ("train", "test"))
    if unknown := np.setdiff1d(listed, ids).tolist():
        raise ValueError(f"'{path}' lists {unknown[0]!r}, which is not in the metadata.")
    side_of = dict(zip(listed, sides, strict=True))
    return np.array([side_of.get(image, "") for image in ids])


def _find_images(folder: str | os.PathLike[str], ids: np.ndarray) -> np.ndarray:
    """Masks may bear their images' names. They are told by their folder, or as not being JPEG."""
    wanted = set(ids.tolist())
    paths = [
        path
        for path in list_images(folder)
        if Path(path).stem in wanted
        and not _MASK_FOLDER.search(str(Path(path).relative_to(folder)).lower())
    ]
    path_of: dict[str, str] = {}
    for path in [path for path in paths if path.lower().endswith((".jpg", ".jpeg"))] or paths:
        first = path_of.setdefault(Path(path).stem, path)
        if first != path and os.path.getsize(first) != os.path.getsize(path):  # not a mere copy
            raise ValueError(f"{first!r} and {path!r} are different files for one image.")
    if missing := [image for image in ids.tolist() if image not in path_of]:
        raise FileNotFoundError(
            f"'{folder}' lacks {len(missing)} of the {len(ids)} images in its metadata, "
            f"such as {missing[0]!r}."
        )
    return np.array([path_of[image] for image in ids])


def _require_among(path: Path, column: str, values: np.ndarray, known: tuple[str, ...]) -> None:
    if unknown := np.setdiff1d(values, known).tolist():
        raise ValueError(f"'{path}' has the {column} {unknown[0]!r}, which is not one of {known}.")
