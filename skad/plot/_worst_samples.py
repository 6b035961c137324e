"""The samples that score worst, and where their error lies."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.utils import check_scalar

from skad._display import (
    OUTLINE,
    clock,
    outline,
    preview,
    printable,
    pyplot,
    reconstructed_pictures,
    require_fitted,
    take,
    worst_rows,
)
from skad.detectors import AutoencoderDetector
from skad.inputs import Frame, Pictures, open_input

_PANEL_INCHES = 1.4
_MOST_COLUMNS = 30
_LONGEST_NAME = 18


@dataclass(kw_only=True, eq=False, repr=False)
class WorstSamplesDisplay:
    """Input, reconstruction and heat map of the worst samples; for a table, the error by column.

    Defects are outlined, and all heat maps share one colour scale, which starts at zero.

    Parameters
    ----------
    rows : ndarray
        The samples' positions in `X`, the worst first.
    names : sequence of str
        The ends of their paths (with a frame's time), a DataFrame's index, or row numbers.
    scores, maps : ndarray
        Their `anomaly_score` and `anomaly_map`.
    images, reconstructions : ndarray, optional
        8-bit RGB. A table has neither, and with a backbone there are no reconstructions.
    columns : sequence of str, optional
        A table's column names.
    masks : ndarray, optional
        The images' `defect_mask`.

    Attributes
    ----------
    figure_ : matplotlib Figure
    axes_ : 2-D ndarray of matplotlib Axes
        A row for each kind of picture and a column for each sample. A table has a single one.
    """

    rows: np.ndarray
    names: Sequence[str]
    scores: np.ndarray
    maps: np.ndarray
    images: np.ndarray | None = None
    reconstructions: np.ndarray | None = None
    columns: Sequence[str] | None = None
    masks: np.ndarray | None = None

    @classmethod
    def from_estimator(
        cls,
        detector: AutoencoderDetector,
        X: Any,
        *,
        n_samples: int = 6,
        cmap: Any = "inferno",
        figure: Any = None,
    ) -> Self:
        """Score `X`, and draw its `n_samples` worst samples."""
        check_scalar(n_samples, "n_samples", Integral, min_val=1)
        require_fitted(detector)
        source = open_input(X)
        scores = detector.anomaly_score(source)
        rows = worst_rows(detector, scores, n_samples)
        worst = take(source, rows)
        display = cls(
            rows=rows,
            names=[_name(source, row) for row in rows],
            scores=scores[rows],
            maps=detector.anomaly_map(worst),
            columns=_column_names(detector),
        )
        if display.maps.ndim == 3:  # images, which are all shown in one shape
            shape = detector._fitted().form.shape[1:]
            previews = [preview(detector, source, row, shape) for row in rows]
            display.images = np.stack([shown.picture for shown in previews])
            display.maps = np.stack([shown.heat for shown in previews])
            display.masks = np.stack([shown.mask for shown in previews])
            display.reconstructions = reconstructed_pictures(detector, worst)
        return display.plot(cmap=cmap, figure=figure)

    def plot(self, *, cmap: Any = "inferno", figure: Any = None) -> Self:
        """Draw on an empty `figure` or subfigure, or on a new one."""
        scale = {"cmap": cmap, "vmin": 0, "vmax": self.maps[np.isfinite(self.maps)].max(initial=0)}
        draw = self._draw_table if self.maps.ndim == 2 else self._draw_images
        draw(figure, scale)
        self.figure_.colorbar(self.axes_[-1, -1].images[0], ax=self.axes_, label="Error", pad=0.02)
        return self

    def _draw_images(self, figure: Any, scale: dict[str, Any]) -> None:
        kinds = {"Input": self.images, "Reconstruction": self.reconstructions, "Error": self.maps}
        shown = {kind: pictures for kind, pictures in kinds.items() if pictures is not None}
        count, height, width = self.maps.shape
        row_inches = _PANEL_INCHES * np.clip(height / width, 0.8, 2)
        inches = (_PANEL_INCHES * count + 1.2, row_inches * len(shown) + 0.45)
        self._lay_out(figure, (len(shown), count), inches)
        for axes, (kind, pictures) in zip(self.axes_, shown.items(), strict=True):
            axes[0].set_ylabel(kind)
            for ax, picture in zip(axes, pictures, strict=True):
                ax.imshow(picture, **(scale if pictures is self.maps else {}))
                ax.set(xticks=[], yticks=[])
        for ax, name, score in zip(self.axes_[0], self.names, self.scores, strict=True):
            ax.set_title(f"{name}\nscore {score:.3g}", fontsize="small", parse_math=False)
        for ax, mask in zip(self.axes_[0], () if self.masks is None else self.masks, strict=False):
            # One line, with a NaN after each piece to break it.
            ends = np.pad(outline(mask) - 0.5, [(0, 0), (0, 1), (0, 0)], constant_values=np.nan)
            ax.plot(*ends.reshape(-1, 2).T, color=OUTLINE, linewidth=1, scalex=False, scaley=False)

    def _draw_table(self, figure: Any, scale: dict[str, Any]) -> None:
        # Of a wide table, the columns with the most error, in the table's own order.
        kept = np.sort(np.argsort(-self.maps.max(0), kind="stable")[:_MOST_COLUMNS])
        self._lay_out(figure, (1, 1), (0.4 * len(kept) + 3.5, 0.35 * len(self.rows) + 2))
        ax = self.axes_[0, 0]
        ax.imshow(self.maps[:, kept], aspect="auto", **scale)
        columns = kept if self.columns is None else np.asarray(self.columns)[kept]
        ax.set_xticks(range(len(kept)), columns, rotation=45, ha="right", parse_math=False)
        labels = [f"{n}, score {s:.3g}" for n, s in zip(self.names, self.scores, strict=True)]
        ax.set_yticks(range(len(labels)), labels, parse_math=False)
        ax.set_xlabel("Column")

    def _lay_out(self, figure: Any, grid: tuple[int, int], inches: tuple[float, float]) -> None:
        self.figure_ = figure or pyplot().figure(figsize=inches, layout="constrained")
        self.axes_ = self.figure_.subplots(*grid, squeeze=False)


def _column_names(detector: AutoencoderDetector) -> list[str] | None:
    """scikit-learn keeps only names that are strings, but the schema has them all."""
    schema = detector._fitted().form.schema
    names = schema.names if schema else getattr(detector, "feature_names_in_", None)
    return None if names is None else [str(name) for name in names]


def _name(source: Any, row: int) -> str:
    item = source[row] if isinstance(source, Pictures) else None
    if isinstance(item, Frame):
        return f"{_shortened(printable(Path(item.path).name))}\nat {clock(item.time)}"
    if isinstance(item, str | os.PathLike):  # the folder often tells the class
        return _shortened(printable(os.path.join(*Path(item).parts[-2:])))
    return _shortened(f"row {source.index[row] if hasattr(source, 'iloc') else row}")


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"…{name[1 - _LONGEST_NAME :]}"
