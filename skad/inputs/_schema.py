"""What `fit` learns about the columns of a data frame, and the matrix that they become."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import narwhals.stable.v2 as nw
import numpy as np

from skad.inputs._frames import (
    cells_of,
    columns_of,
    is_frame,
    level_key,
    names_of,
    numbers_of,
    seconds_of,
    what_it_holds,
    with_nulls,
)
from skad.inputs._kinds import are_dates, are_identifiers, is_counter, refuse_numbers_as_text

Kind = Literal["number", "duration", "category", "date", "identifier", "counter", "empty"]
Level = str | int | float | bool

UNSEEN = -1  # the code of a level that `fit` did not see

# Each kind of ignored column: what it is called, and how to use it after all.
_IGNORED = {
    "date": "dates or times (to use one, derive what recurs, such as the hour or the weekday)",
    "identifier": "identifiers (to use one, derive what recurs, such as a prefix or the length)",
    "counter": (
        "row numbers, serial numbers or timestamps (to use one, take the steps between rows, or "
        "pass the table as a NumPy array)"
    ),
    "empty": "empty",
}
_NAMED = 10


@dataclass(frozen=True)
class Column:
    """One column of a data frame.

    Attributes
    ----------
    name : str, number or tuple
    kind : str
        A "number", a "duration" or a "category" is used. A "date", an "identifier" (text), a
        "counter" (numbers) and a column that was "empty" are ignored.
    levels : tuple
        Of a category, the commonest spelling of each level, in the order of the codes.
    """

    name: Hashable
    kind: Kind
    levels: tuple[Level, ...] = ()

    @property
    def is_ignored(self) -> bool:
        return self.kind in _IGNORED

    @cached_property
    def _codes(self) -> dict[str, float]:
        codes = {level_key(level): float(code) for code, level in enumerate(self.levels)}
        return {**codes, "": np.nan}

    def code_of(self, cell: object) -> float:
        """The code of the cell's level, -1 if that is unseen, or NaN for a missing value."""
        return self._codes.get(level_key(cell), UNSEEN)


@dataclass(frozen=True)
class Schema:
    """The columns of a data frame, each of which is one column of the encoded matrix.

    A number stays as it is, a duration becomes seconds, and a category becomes its code. A missing
    value is NaN, and so is all of an ignored column.
    """

    columns: tuple[Column, ...]

    @classmethod
    def learn(cls, frame: Any, rows: np.ndarray) -> Self:
        """From the `rows` of a pandas, polars or pyarrow `frame` that are normal."""
        pairs = zip(names_of(frame), columns_of(frame), strict=True)
        return cls(tuple(_learn_column(_plain(name), cells, rows) for name, cells in pairs))

    @classmethod
    def of_numbers(cls, names: list[Hashable], matrix: np.ndarray, rows: np.ndarray) -> Self:
        """As `learn`, but faster, for a frame of numbers that is a `matrix` already."""
        pairs = zip(names, matrix.T, strict=True)
        return cls(tuple(Column(_plain(name), _kind_of(values[rows])) for name, values in pairs))

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Self:
        """From what `dataclasses.asdict` made of a schema."""
        columns = saved["columns"]
        return cls(tuple(Column(c["name"], c["kind"], tuple(c["levels"])) for c in columns))

    @property
    def names(self) -> list[Hashable]:
        return [column.name for column in self.columns]

    @property
    def n_levels(self) -> tuple[int, ...]:
        return tuple(len(column.levels) for column in self.columns)

    @cached_property
    def ignored(self) -> list[int]:
        """The positions of the ignored columns."""
        return [at for at, column in enumerate(self.columns) if column.is_ignored]

    @cached_property
    def kinds(self) -> frozenset[Kind]:
        return frozenset(column.kind for column in self.columns)

    @property
    def is_numeric(self) -> bool:
        """Whether an array of numbers can stand for the frame."""
        return self.kinds <= {"number", "counter", "empty"}

    def describe_ignored(self) -> str:
        """What the ignored columns were taken for, and how to use them after all."""
        sentences = []
        for kind, description in _IGNORED.items():
            names = [column.name for column in self.columns if column.kind == kind]
            more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
            if names:
                sentences.append(f"{names[:_NAMED]}{more} as {description}")
        return "; ".join(sentences)

    def encode(self, frame: Any) -> np.ndarray:
        """A `frame` of any of the three libraries, with the columns of `fit`, as float64."""
        self.check_order(frame)
        matrix = np.full(frame.shape, np.nan)
        for at, (column, cells) in enumerate(zip(self.columns, columns_of(frame), strict=True)):
            if column.kind == "number":
                matrix[:, at] = numbers_of(cells)
            elif column.kind == "duration":
                matrix[:, at] = seconds_of(cells)
            elif column.kind == "category":
                matrix[:, at] = _encode_category(column, cells)
        return matrix

    def without_ignored(self, matrix: np.ndarray) -> np.ndarray:
        """As `encode`, for a `matrix` that stands for a frame of numbers."""
        if self.ignored:
            matrix = matrix.astype(float)
            matrix[:, self.ignored] = np.nan
        return matrix

    def check_order(self, frame: Any) -> None:
        """scikit-learn checks only names that are strings, and would read years by position."""
        names = names_of(frame)
        if names == self.names:
            return
        positions = {str(name): at for at, name in enumerate(self.names)}
        if any(positions.get(str(name), at) != at for at, name in enumerate(names)):
            raise ValueError(
                f"The columns must be in the same order as in fit, {self.names[:_NAMED]}, but X "
                f"has {names[:_NAMED]}."
            )

    def decode(self, matrix: np.ndarray, like: Any) -> Any:
        """A frame of the numbers and codes in `matrix`.

        Parameters
        ----------
        matrix : ndarray
            Codes are rounded. NaN, and a code that no level has, become missing values.
        like : data frame
            With as many rows. The result has its library, its index and its ignored columns.
        """
        decoded = [
            _decode_column(column, values, cells)
            for column, values, cells in zip(self.columns, matrix.T, columns_of(like), strict=True)
            if not column.is_ignored
        ]
        return nw.from_native(like, eager_only=True).with_columns(decoded).to_native()

    def restore(self, matrix: np.ndarray, like: Any) -> Any:
        """As `decode`, but an array if the frame of `fit` held only numbers."""
        if not self.is_numeric:
            return self.decode(matrix, like)
        counters = [at for at in self.ignored if self.columns[at].kind == "counter"]
        if not counters:
            return matrix
        matrix = matrix.astype(float)
        if is_frame(like):
            given = columns_of(like)
            matrix[:, counters] = np.column_stack([numbers_of(given[at]) for at in counters])
        else:
            matrix[:, counters] = np.asarray(like)[:, counters]
        return matrix


def _learn_column(name: Hashable, column: nw.Series, rows: np.ndarray) -> Column:
    holds = what_it_holds(column)
    if holds == "numbers":
        return Column(name, _kind_of(numbers_of(column)[rows]))
    if holds == "durations":
        kind = _kind_of(seconds_of(column)[rows])
        if kind == "number":
            return Column(name, "duration")
        return Column(name, "date" if kind == "counter" else kind)  # the time since a start
    if holds == "dates":
        return Column(name, "date")

    counts = Counter(cells_of(column[rows]))
    spellings: dict[str, Hashable] = {}
    n_cells = 0
    for cell, count in counts.most_common():
        key = level_key(cell)
        if key:
            spellings.setdefault(key, cell)
            n_cells += count
    if not spellings:
        return Column(name, "empty")
    if are_dates([str(cell) for cell in spellings.values()]):
        return Column(name, "date")
    if holds == "text":  # of all rows, since any stray cell may be what made it text
        refuse_numbers_as_text(name, [str(cell) for cell in dict.fromkeys(cells_of(column))])
    if are_identifiers(len(spellings), n_cells):
        return Column(name, "identifier")
    return Column(name, "category", _as_levels([spellings[key] for key in sorted(spellings)]))


def _kind_of(values: np.ndarray) -> Kind:
    if np.isnan(values).all():
        return "empty"
    return "counter" if is_counter(values) else "number"


def _as_levels(cells: list[Any]) -> tuple[Level, ...]:
    """Plain values of one type, which any library can hold in a column."""
    cells = [cell.item() if isinstance(cell, np.generic) else cell for cell in cells]
    is_plain = set(map(type, cells)) in ({int}, {float}, {bool})
    return tuple(cells if is_plain else map(str, cells))


def _plain(name: Hashable) -> Hashable:
    """A name that is saved without a class of pandas or NumPy."""
    if isinstance(name, tuple):
        return tuple(map(_plain, name))
    if isinstance(name, np.number):
        return name.item()
    return name if type(name) in (int, float, bool) else str(name)


def _encode_category(column: Column, given: nw.Series) -> np.ndarray:
    cells = cells_of(given)
    if cells and what_it_holds(given) in ("dates", "durations"):
        raise ValueError(
            f"Column {column.name!r} held categories in fit, but now has the type {given.dtype}."
        )
    codes = {cell: column.code_of(cell) for cell in set(cells)}
    return with_nulls(given, [codes[cell] for cell in cells])


def _decode_column(column: Column, values: np.ndarray, like: nw.Series) -> nw.Series:
    library = like.implementation
    if column.kind == "number":
        return nw.new_series(like.name, values, backend=library)
    if column.kind == "duration":
        durations = np.rint(values.astype(float) * 1e6).astype("timedelta64[us]")
        return nw.new_series(like.name, durations, backend=library)
    levels = dict(enumerate(column.levels))
    cells = [levels.get(code) for code in np.rint(values).tolist()]
    decoded = nw.new_series(like.name, cells, backend=library)
    # Only pandas can cast numbers to a category.
    can_cast = library.is_pandas() or decoded.dtype == nw.String
    if can_cast and like.dtype in (nw.Categorical, nw.Enum):
        return decoded.cast(nw.Categorical)
    return decoded
