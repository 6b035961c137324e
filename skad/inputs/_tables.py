"""Tables as they come: with missing values, sparse, in a frame, or in a shape that hides them."""

import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from narwhals.dependencies import is_into_series, is_polars_lazyframe
from scipy.sparse import issparse
from sklearn.utils import check_array

from skad.inputs._frames import (
    columns_of,
    has_only_numbers,
    infinity_error,
    is_frame,
    names_of,
    numbers_of,
)
from skad.inputs._schema import Schema

_TABLE_FILES = (".csv", ".csv.gz", ".tsv", ".parquet", ".feather", ".xls", ".xlsx")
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


class EncodedFrame:
    """The matrix of a data frame, with the schema that was learned from it."""

    ndim = 2

    def __init__(self, matrix: np.ndarray, schema: Schema) -> None:
        self.matrix = matrix
        self.shape = matrix.shape
        self.schema = schema

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> np.ndarray:
        return self.matrix[rows]


@dataclass(frozen=True)
class RawFrame:
    """A data frame that waits for `y` to say from which rows its schema is learned."""

    frame: Any

    def __len__(self) -> int:
        return len(self.frame)

    def encode(self, rows: np.ndarray) -> EncodedFrame | SparseRows:
        """All of the frame, in the schema of its normal `rows`."""
        _refuse_empty(self.frame)
        if has_only_numbers(self.frame):
            matrix = as_numbers(self.frame)
            if isinstance(matrix, SparseRows):
                return matrix
            schema = Schema.of_numbers(names_of(self.frame), matrix, rows)
            matrix = schema.without_ignored(matrix)
        else:
            schema = Schema.learn(self.frame, rows)
            matrix = schema.encode(self.frame)
        if len(schema.ignored) == len(schema.columns):
            raise ValueError(
                f"No column is left to learn from. All are ignored: {schema.describe_ignored()}."
            )
        return EncodedFrame(matrix, schema)


def in_schema(table: Any, schema: Schema, validate: Callable[..., Any]) -> Any:
    """A later `table` as the matrix of `schema`. `validate` is like `validate_data`."""
    if is_frame(table) and not (schema.is_numeric and has_only_numbers(table)):
        validate(table, skip_check_array=True)
        _refuse_empty(table)
        return schema.encode(table)
    _refuse_other_containers(table)
    if not schema.is_numeric:
        raise ValueError(
            "The detector was fitted on a data frame that held more than numbers, so X must be a "
            f"data frame with the same columns, not a {type(table).__name__}."
        )
    matrix = as_numbers(table, validate)
    if is_frame(table):
        schema.check_order(table)
    return schema.without_ignored(matrix[:]) if schema.ignored else matrix


def as_numbers(table: Any, check: Callable[..., Any] = check_array) -> Any:
    """`table` as an array or `SparseRows`, with NaN if missing. `check` is like `check_array`."""
    _refuse_other_containers(table)
    # Dates would convert to numbers, by which every later row is an anomaly.
    if is_frame(table) and not has_only_numbers(table):
        _blame_columns(table)
    if isinstance(table, np.ndarray) and table.dtype.kind in "mM":
        raise ValueError(f"X is not numeric, but of type {table.dtype}. Pass a data frame.")
    try:
        array = check(table, **_OPTIONS)
    except ValueError as error:
        if is_frame(table):
            _blame_columns(table)
        elif "could not convert string" in str(error):
            raise ValueError(f"{error}. To use text as categories, fit on a data frame.") from error
        raise
    return SparseRows(array) if issparse(array) else array


def _blame_columns(frame: Any) -> None:
    others: list[Hashable] = []
    infinite: list[Hashable] = []
    for column in columns_of(frame):
        try:
            numbers_of(column)
        except ValueError:
            blamed = infinite if column.dtype.is_numeric() else others
            blamed.append(column.name)
    if others:
        raise ValueError(
            f"These columns are not numeric: {others[:10]}. Only a detector that is fitted on a "
            "data frame with text or dates takes them."
        )
    if infinite:
        raise infinity_error(infinite)


def _refuse_empty(frame: Any) -> None:
    if 0 in frame.shape:
        n_samples, n_features = frame.shape
        raise ValueError(
            f"Found a data frame with {n_samples} sample(s) and {n_features} feature(s), while a "
            "minimum of 1 is required."
        )


def _refuse_other_containers(table: object) -> None:
    refuse_series(table)
    if is_polars_lazyframe(table):
        raise TypeError("X is a LazyFrame. Pass X.collect().")


def refuse_series(X: object) -> None:
    if is_into_series(X):
        raise ValueError(
            "X is a Series, but a table has two axes. Pass a DataFrame: frame.iloc[[0]] for one "
            "row, or series.to_frame() for one column."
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
