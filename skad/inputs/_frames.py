"""The cells of a pandas, polars or pyarrow data frame, through Narwhals."""

import datetime
import decimal
import math
import re
import unicodedata
from collections.abc import Hashable
from numbers import Real
from typing import Any, Literal

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import is_into_dataframe, is_pandas_dataframe

Holds = Literal["numbers", "durations", "dates", "categories", "text"]

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?", re.ASCII | re.IGNORECASE)
_BOOLEANS = {"true": "1", "false": "0"}
_EXACT = decimal.Context(prec=decimal.MAX_PREC)
_NOT_SCALARS = (list, dict, set, np.ndarray, complex, bytes)


def is_frame(X: object) -> bool:
    return is_into_dataframe(X)


def names_of(frame: Any) -> list[Hashable]:
    if is_pandas_dataframe(frame):
        return frame.columns.tolist()
    return list(nw.from_native(frame, eager_only=True).columns)


def columns_of(frame: Any) -> list[nw.Series]:
    return list(nw.from_native(frame, eager_only=True).iter_columns())


def has_only_numbers(frame: Any) -> bool:
    """Whether all columns have an integer or a float type, so that they convert at once."""
    if is_pandas_dataframe(frame):  # thirty times as fast, and it knows of sparse columns
        return all(dtype.kind in "iuf" for dtype in set(frame.dtypes))
    dtypes = nw.from_native(frame, eager_only=True).schema.dtypes()
    return all(dtype.is_integer() or dtype.is_float() for dtype in dtypes)


def what_it_holds(column: nw.Series) -> Holds:
    """By the column's type, or where that says nothing, by the types of its cells."""
    dtype = column.dtype
    if dtype.is_numeric():
        return "numbers"
    if dtype == nw.Duration:
        return "durations"
    if dtype.is_temporal():
        return "dates"
    if dtype in (nw.Categorical, nw.Enum, nw.Boolean):
        return "categories"
    types = set(map(type, cells_of(column)))
    if any(issubclass(each, _NOT_SCALARS) for each in types):
        raise ValueError(
            f"Column {column.name!r} holds lists, records, bytes or complex numbers. Drop it, or "
            "turn it into columns of numbers or text."
        )
    by_type: dict[Holds, tuple[type, ...]] = {
        "categories": (bool, np.bool_),
        "durations": (datetime.timedelta, np.timedelta64),
        "numbers": (Real, decimal.Decimal),
        "dates": (datetime.date, datetime.time),
    }
    for holds, bases in by_type.items():
        if types and all(issubclass(each, bases) for each in types):
            return holds
    return "text"


def cells_of(column: nw.Series) -> list[Hashable]:
    """The cells that are not null."""
    return column.drop_nulls().to_list()


def level_key(cell: object) -> str:
    """What all spellings of one category have in common. It is empty for a missing value."""
    if isinstance(cell, float) and math.isnan(cell):
        return ""
    text = str(cell).strip().casefold()
    text = unicodedata.normalize("NFC", text)  # an accent may be a character of its own
    # A reader of CSV files may turn "007" into 7, and with a missing value beside it, into 7.0.
    if is_number(text):
        return format(decimal.Decimal(text).normalize(_EXACT), "f")
    return _BOOLEANS.get(text, text)


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def with_nulls(column: nw.Series, values: np.ndarray | list[float]) -> np.ndarray:
    """One value for each of `cells_of(column)`, with NaN put back for the nulls."""
    result = np.full(len(column), np.nan)
    result[~column.is_null().to_numpy()] = values
    return result


def numbers_of(column: nw.Series) -> np.ndarray:
    """As float64, also where the numbers were read as text."""
    if column.dtype.is_integer() or column.dtype.is_float():
        values = column.cast(nw.Float64).to_numpy()
    else:
        values = with_nulls(column, [_as_number(cell, column.name) for cell in cells_of(column)])
    if np.isinf(values).any():
        raise infinity_error([column.name])
    return values


def _as_number(cell: Any, name: Hashable) -> float:
    if isinstance(cell, str) and not cell.strip():
        return math.nan
    try:
        return float(cell)
    except TypeError, ValueError:
        raise ValueError(
            f"Column {name!r} held numbers in fit, but now holds {cell!r}. Convert it to numbers, "
            "with NaN for a missing value."
        ) from None


def seconds_of(column: nw.Series) -> np.ndarray:
    if what_it_holds(column) == "durations":
        durations = column.drop_nulls().to_numpy().astype("timedelta64[us]")
        return with_nulls(column, durations / np.timedelta64(1, "s"))
    if any(map(level_key, cells_of(column))):  # a plain number has no unit
        raise ValueError(
            f"Column {column.name!r} held durations in fit, but now has the type {column.dtype}. "
            "Convert it to durations."
        )
    return np.full(len(column), np.nan)


def infinity_error(names: list[Hashable]) -> ValueError:
    return ValueError(f"These columns hold infinity: {names[:10]}. A missing value is NaN.")
