"""Opening `X`, with scikit-learn's checks of its columns."""

from functools import partial
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from skad._warn import warn
from skad.inputs import (
    EncodedFrame,
    InputFormat,
    RawFrame,
    as_numbers,
    in_schema,
    is_frame,
    is_table,
    open_input,
    refuse_sensor_windows,
    refuse_series,
)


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
