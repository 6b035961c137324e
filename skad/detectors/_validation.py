"""Opening `X`, with scikit-learn's checks of its columns."""

from functools import partial
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from skad.inputs import InputFormat, as_numbers, is_table, open_input, refuse_sensor_windows


def open_first(detector: BaseEstimator, X: Any, all_normal: bool) -> Any:
    """Open the input of a new fit, and note its columns on `detector`."""
    source = open_input(X, all_normal=all_normal)
    if is_table(source):
        return _validate(detector, source, reset=True)
    if getattr(source, "ndim", None) == 3 and detector.image_shape is None:
        refuse_sensor_windows(source)
    vars(detector).pop("feature_names_in_", None)
    detector.n_features_in_ = getattr(source, "shape", (0, 0))[1]
    return source


def open_later(detector: BaseEstimator, X: Any, form: InputFormat, all_normal: bool) -> Any:
    """Open an input for a detector that was fitted on `form`."""
    has_names = hasattr(detector, "feature_names_in_")
    if form.is_table and not has_names and _is_one_valid_row(X, form):
        return X  # scikit-learn's checks would take longer than scoring it
    source = open_input(X, all_normal=all_normal)
    if not is_table(source):
        if form.is_table:
            raise ValueError("The detector was fitted on a table, but X holds images.")
        return source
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
