"""Warnings that point at the user's code."""

import inspect
import warnings


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn from the first caller outside skad, however deep this call is."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals["__name__"].startswith("skad."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
