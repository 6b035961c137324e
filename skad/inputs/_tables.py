"""Tables as they come: with gaps, sparse, in a data frame, or in a shape that hides them."""

import os
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.utils import check_array

_TABLE_FILES = (".csv", ".csv.gz", ".tsv", ".parquet", ".feather", ".xls", ".xlsx")
_TEMPORAL = re.compile("date|time|duration|period", re.IGNORECASE)
_OPTIONS = {"accept_sparse": "csr", "ensure_all_finite": "allow-nan"}


class SparseRows:
    """A sparse matrix, of which only the rows that are asked for become an array."""

    ndim = 2

    def __init__(self, matrix: Any) -> None:
        self.matrix, self.shape = matrix, matrix.shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> np.ndarray:
        return self.matrix[rows].toarray()


def as_numbers(table: Any, check: Callable[..., Any] = check_array) -> Any:
    """`table` as an array or `SparseRows`, with NaN for gaps. `check` is like `check_array`."""
    names = list(getattr(table, "columns", ()))
    kinds = list(getattr(table, "dtypes", [getattr(table, "dtype", None)]))
    # These would convert to numbers, by which every later row is an anomaly.
    if temporal := {kind for kind in set(kinds) if _TEMPORAL.match(str(kind))}:
        dated = [name for name, kind in zip(names, kinds, strict=False) if kind in temporal]
        raise _not_numbers(dated or "all")
    try:
        array = check(table, **_OPTIONS)
        # scikit-learn 1.6 lets the text columns of pandas 3 through.
        array = check_array(array, **_OPTIONS) if array.dtype == object else array
    except (TypeError, ValueError) as error:
        if names and len(table) and len(set(names)) == len(names):
            _blame_columns(table, names, error)
        raise
    return SparseRows(array) if issparse(array) else array


def _blame_columns(frame: Any, names: list[Any], error: Exception) -> None:
    others, infinite = [], []
    for name in names:
        try:
            values = check_array(frame[[name]], dtype=float, ensure_all_finite=False)
            if np.isinf(values).any():
                infinite.append(name)
        except (TypeError, ValueError):
            others.append(name)
    if others:
        raise _not_numbers(others) from error
    if infinite:
        raise ValueError(f"These columns hold infinity: {infinite[:10]}. A gap is NaN.") from error


def _not_numbers(columns: Any) -> ValueError:
    return ValueError(
        f"These columns are not numeric: {columns[:10]}. Drop them, or encode text, dates and "
        "durations in an earlier step of a Pipeline."
    )


def refuse_table_file(path: str | os.PathLike[str]) -> None:
    if os.fspath(path).lower().endswith(_TABLE_FILES) and not os.path.isdir(path):
        raise ValueError(
            f"{os.fspath(path)!r} is a table, but a path must lead to images, and the command line "
            "takes nothing else. Read a table in Python and pass it, as in "
            "SparseCAEDetector().fit(pandas.read_csv(path))."
        )


def refuse_sensor_windows(array: np.ndarray) -> None:
    """As grey images, sensors would share one scale, on which the faint ones vanish.

    Neighbouring lines of an image may differ in level, as stripes do, but their noise is alike.
    Sensors differ in scale.
    """
    sample = array[:: max(1, array.size // 2**18)].astype(float)
    if array.itemsize == 1 or not 1 < np.abs(sample).max() < np.inf:
        return
    for axis in (1, 2):
        scales = _scales_of_lines(np.moveaxis(sample, axis, 0))
        is_jump = np.abs(np.diff(np.log(scales))) > np.log(30)
        if is_jump.sum() > len(is_jump) / 12:
            raise ValueError(
                f"X has shape {array.shape}, as grey images do, but its scale changes along axis "
                f"{axis}, as that of sensors does. Pass windows as a table, X.reshape(len(X), -1), "
                f"so that each gets its own scale. For images, pass image_shape={array.shape[1:]}."
            )


def _scales_of_lines(lines: np.ndarray) -> np.ndarray:
    """Each line's typical step from one value to the next, which no level or edge affects.

    `lines` is `(lines, samples, values)`. Mostly flat ones have no scale, and are left out.
    """
    steps = np.abs(np.diff(lines, axis=2)).reshape(len(lines), -1)
    if steps.size == 0:
        return np.empty(0)
    scales = np.median(steps, axis=1)
    return scales[scales > 0]
