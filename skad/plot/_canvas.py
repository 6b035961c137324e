"""Where a display draws."""

from typing import Any

from skad._extras import import_extra


def pyplot() -> Any:
    return import_extra("matplotlib.pyplot", "plot")


def axes_or_new(ax: Any) -> Any:
    return pyplot().subplots(layout="constrained")[1] if ax is None else ax
