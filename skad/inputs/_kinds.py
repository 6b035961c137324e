"""Telling measurements and categories from identifiers and dates, by a column's values."""

import re
from collections.abc import Collection, Hashable

import numpy as np

from skad.inputs._frames import is_number

_MOST_DISTINCT = 0.9  # as a share of the cells; with more, text is an identifier
_FEWEST_ROWS = 13  # to tell a counter from chance
_UNIX_SECONDS = (1e9, 2.5e9)  # from 2001 to 2049

_MONTH = (
    r"(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    r"|oct(ober)?|nov(ember)?|dec(ember)?)\.?"
)
_YEAR = r"(19|20)\d\d"
_DATE = re.compile(
    rf"""
    ((mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\ )?
    (
        {_YEAR}[-/.]\d\d?[-/.]\d\d?                           # 2024-01-31
      | {_YEAR}(0[1-9]|1[0-2])[0-3]\d                         # 20240131
      | \d\d?[-/.]\d\d?[-/.]{_YEAR}                           # 31.1.2024
      | \d\d?/\d\d?/\d\d | \d\d[-.]\d\d[-.]\d\d               # 1/31/24, but no version 1.3.24
      | {_YEAR}([-/][01]\d|-?[qw]\d\d?) | \d\d?/{_YEAR}       # 2024-01, 2024Q1, 1/2024
      | \d\d?(st|nd|rd|th|\.)?[-/\ ]?{_MONTH}[-/,\ ]*\d{{2,4}}  # 31-Jan-24
      | {_MONTH}[-\ ]+\d{{1,4}}(st|nd|rd|th)?                 # Jan 31, 2024
      | \d\d?:\d\d(:\d\d(\.\d+)?)?                            # 13:45
    )
    ($|[\ ,_]|[t:]\d)                                         # a time may follow
    """,
    re.VERBOSE | re.IGNORECASE,
)
_WRITTEN_NUMBER = re.compile(
    r"""
    [-+−(]?[$€£¥]?\s?[-+−]?
    (
        \d*[.,]?\d+(e[-+]?\d+)?                                                     # 1,5
      | \d{1,3}(?P<mark>[.,'\s])\d{3}((?P=mark)\d{3})*((?!(?P=mark))[.,]\d+)?       # 1.234,5
    )
    \s?[%$€£¥)]?
    """,
    re.VERBOSE | re.IGNORECASE,
)


def are_dates(texts: Collection[str]) -> bool:
    """Whether most of these distinct texts are dates or times."""
    return sum(_DATE.match(text.strip()) is not None for text in texts) > len(texts) / 2


def are_identifiers(n_distinct: int, n_cells: int) -> bool:
    return n_distinct > max(2, _MOST_DISTINCT * n_cells)


def refuse_numbers_as_text(name: Hashable, texts: Collection[str]) -> None:
    """As categories, they would lose their order, and each new value would be flagged."""
    # Digits of one width are codes, such as zip codes. A reader would have converted a quantity.
    if all(text.isdecimal() for text in texts) and len(set(map(len, texts))) == 1:
        return
    filled = [text for text in texts if text.strip()]
    n_numbers = sum(_WRITTEN_NUMBER.fullmatch(text.strip()) is not None for text in filled)
    if n_numbers > len(filled) / 2:
        example = next((text for text in texts if not is_number(text)), filled[0])
        raise ValueError(
            f"Column {name!r} is text, but holds mostly numbers, with cells such as {example!r}. "
            "If they are quantities, convert them, as by read_csv(..., decimal=',', "
            "na_values=['N/A']) in pandas. If they are codes, declare a category: "
            "astype('category') in pandas, cast(pl.Categorical) in polars, or dictionary_encode() "
            "in pyarrow."
        )


def is_counter(values: np.ndarray) -> bool:
    """Whether these numbers are row numbers, serial numbers, timestamps or dates.

    To count up or down is not enough, since a table may be sorted by a measurement.
    """
    values = values[~np.isnan(values)].astype(float, copy=False)
    if len(values) < _FEWEST_ROWS:
        return False
    low, high = values.min(), values.max()
    if low == high:
        return False
    steps = np.diff(values)
    return (
        _has_even_steps(steps)
        or _is_unix_time(steps, low, high)
        or _are_serial_numbers(values, low, high)
        or _are_compact_dates(values, low, high)
    )


def _has_even_steps(steps: np.ndarray) -> bool:
    """The steps between sorted random values vary by at least as much as their mean."""
    if steps.min() < 0 < steps.max():
        return False
    variation = (steps / steps.mean()).std()
    return bool(variation < 1 - 3.4 / np.sqrt(len(steps)))  # by that many standard errors


def _is_unix_time(steps: np.ndarray, low: float, high: float) -> bool:
    """In seconds down to nanoseconds, and nearly in order, as in a log."""
    first, last = _UNIX_SECONDS
    if not any(first * unit <= low and high <= last * unit for unit in (1, 1e3, 1e6, 1e9)):
        return False
    directions = np.sign(steps[steps != 0])
    return bool(abs(directions.mean()) > 0.8)


def _are_serial_numbers(values: np.ndarray, low: float, high: float) -> bool:
    """Whole numbers in any order that lie so close that measurements would often be equal."""
    if high - low < len(values) / 2 or not _are_whole(values):
        return False
    distinct = np.unique(values)
    n_repeats = len(values) - len(distinct)
    by_chance = len(distinct) / (2 * np.median(np.diff(distinct)))
    return bool(by_chance > 15 + 10 * n_repeats)


def _are_compact_dates(values: np.ndarray, low: float, high: float) -> bool:
    """Such as 20240131."""
    if low < 1900_01_01 or high > 2099_12_31 or not _are_whole(values):
        return False
    months, days = np.divmod(values % 10_000, 100)
    return bool(((months >= 1) & (months <= 12) & (days >= 1) & (days <= 31)).all())


def _are_whole(values: np.ndarray) -> bool:
    return bool((values == np.rint(values)).all())
