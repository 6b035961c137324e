"""Opening `X`, with scikit-learn's checks of its columns."""

from functools import partial
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import column_or_1d, validate_data

from skad._warn import warn
from skad.inputs import (
    EncodedFrame,
    InputFormat,
    Pictures,
    RawFrame,
    Rows,
    as_numbers,
    in_schema,
    is_frame,
    is_table,
    open_input,
    refuse_sensor_windows,
    refuse_series,
)
from skad.recipes import MOST_FRAMES
from skad.training import Labels


def open_first(detector: BaseEstimator, X: Any, all_normal: bool) -> Any:
    """Open the input of a new fit, and note its columns on `detector`.

    Only the result's length is of use until it has been through `learn_schema`.
    """
    source = open_input(X, all_normal=all_normal)
    if is_frame(source) and detector.image_shape is None:
        validate_data(detector, source, reset=True, skip_check_array=True)
        return RawFrame(source)
    if is_table(source):
        return _validate(detector, source, reset=True)
    if getattr(source, "ndim", None) == 3 and detector.image_shape is None:
        refuse_sensor_windows(source)
    vars(detector).pop("feature_names_in_", None)
    detector.n_features_in_ = getattr(source, "shape", (0, 0))[1]
    return source


def learn_schema(source: Any, rows: np.ndarray) -> Any:
    """Encode a new data frame as its normal `rows` call for. Other sources stay as they are."""
    if not isinstance(source, RawFrame):
        return source
    encoded = source.encode(rows)
    if isinstance(encoded, EncodedFrame) and encoded.schema.ignored:
        warn(f"These columns are ignored: {encoded.schema.describe_ignored()}.")
    return encoded


def sample_frames(source: Any, rows: Rows) -> Rows:
    """`rows`, with no more than a bounded, evenly spread sample of each video's frames."""
    videos = _videos_of(source, rows)
    is_kept = videos < 0
    for video in np.unique(videos[videos >= 0]):
        places = np.flatnonzero(videos == video)
        # With the last one, which shows whether the file is cut short.
        picks = np.linspace(0, len(places) - 1, min(len(places), MOST_FRAMES)).round()
        is_kept[places[picks.astype(int)]] = True
    return rows[is_kept]


def labels_of_rows(source: Any, rows: Rows, groups: Any, products: Any, reviewed: Any) -> Labels:
    """What the arguments of `fit` say of its normal `rows`."""
    is_reviewed = _of_rows("reviewed", reviewed, len(source), rows)
    if is_reviewed is not None and not np.isin(is_reviewed, [0, 1]).all():
        raise ValueError("reviewed must be True or False for each sample.")
    return Labels(
        groups=_of_rows("groups", groups, len(source), rows),
        products=_of_rows("products", products, len(source), rows),
        videos=_videos_of(source, rows),
        reviewed=np.zeros(len(rows), bool) if is_reviewed is None else is_reviewed.astype(bool),
    )


def _videos_of(source: Any, rows: Rows) -> np.ndarray:
    return source.sources[rows] if isinstance(source, Pictures) else np.full(len(rows), -1)


def _of_rows(name: str, values: Any, n_samples: int, rows: Rows) -> np.ndarray | None:
    if values is None:
        return None
    if isinstance(values, str):
        raise ValueError(f"{name} needs a value for each sample, such as frame[{values!r}].")
    if len(values) != n_samples:
        raise ValueError(f"X has {n_samples} samples, but {name} has {len(values)}.")
    own = column_or_1d(values)[rows]
    if (own.dtype == object and len(set(map(type, own))) > 1) or (own != own).any():
        raise ValueError(f"{name} has missing values, or values of mixed types.")
    return own


def open_later(detector: BaseEstimator, X: Any, form: InputFormat, all_normal: bool) -> Any:
    """Open an input for a detector that was fitted on `form`."""
    has_names = hasattr(detector, "feature_names_in_")
    is_plain = form.schema is None or form.schema.kinds == {"number"}
    if form.is_table and is_plain and not has_names and _is_one_valid_row(X, form):
        return X  # scikit-learn's checks would take longer than scoring it
    if form.is_table:
        refuse_series(X)  # a row that starts with text would be taken for paths
    source = open_input(X, all_normal=all_normal)
    if not is_table(source):
        if form.is_table:
            raise ValueError("The detector was fitted on a table, but X holds images.")
        return source
    if form.schema:
        return in_schema(source, form.schema, partial(validate_data, detector, reset=False))
    if form.is_table or has_names:
        return _validate(detector, source, reset=False)
    # Images may be flat in one call and folded in the next, so their format checks them.
    return as_numbers(source)[:]


def _validate(detector: BaseEstimator, table: Any, reset: bool) -> Any:
    array = as_numbers(table, partial(validate_data, detector, reset=reset))
    return array if detector.image_shape is None else array[:]  # flat images are never sparse


def _is_one_valid_row(X: Any, form: InputFormat) -> bool:
    is_row = type(X) is np.ndarray and X.dtype.kind == "f" and X.shape == (1, *form.shape)
    return is_row and bool(np.isfinite(X).all())
