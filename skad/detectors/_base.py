"""The scikit-learn contract, for all detectors."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, OutlierMixin
from sklearn.exceptions import NotFittedError, UndefinedMetricWarning
from sklearn.metrics import roc_auc_score
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.validation import validate_data
from skorch.history import History
from torch import Tensor

from skad._labels import Coding, read_labels
from skad.detectors._fitting import Fit
from skad.detectors._model import Model, in_chunks
from skad.detectors._parameters import check_parameters
from skad.detectors._plan import Design, make_schedule
from skad.detectors._storage import dump_state, load_state
from skad.detectors._threshold import Reference, Rule, Threshold, warn_of_an_outlier
from skad.inputs import Pictures, UnreadableImageError, is_table, open_input, samples_in
from skad.nn import resize
from skad.synthetic import anomaly_batches
from skad.training import AutoencoderNet, make_net

MapSize = tuple[int, int] | Literal["input"] | None


@dataclass(kw_only=True, eq=False, repr=False)
class AutoencoderDetector(OutlierMixin, BaseEstimator, Design):
    """The base of all detectors. A subclass says only how its network and loss differ.

    `X` is a table, an array of images, a folder, a sequence of paths or PIL images, or a torch
    `Dataset`. See `Parameters` for the parameters.

    Attributes
    ----------
    threshold_ : float
        Errors above it are anomalies.
    offset_ : float
        `score_samples` is below it for anomalies.
    error_mean_, error_std_ : float
        μ and σ of the errors of the normal samples that set the threshold.
    mask_threshold_ : float
        `defect_mask` marks what lies above it in `anomaly_map`.
    coding_ : object
        Its `normal` and `anomaly` are the two labels that `predict` gives.
    image_size_ : (height, width) or None
        The size that images are brought to.
    history_ : skorch.history.History
        One row for each epoch.
    n_features_in_ : int
        `X.shape[1]` in `fit`; for files, their height.
    net_ : skorch.NeuralNet
        The net that did the training.
    """

    __metadata_request__fit = {"groups": True}  # noqa: RUF012 (scikit-learn's own convention)
    # `Pipeline.score` routes this even when it is None, and fails if no step knows of it.
    __metadata_request__score = {"sample_weight": None}  # noqa: RUF012

    def fit(self, X: Any, y: Any = None, groups: Any = None) -> Self:
        """Train on the normal rows of `X`, and set the threshold.

        Rows with the same value in `groups` stay on one side of the internal split. If `fit`
        fails or is interrupted, the detector stays as it was.
        """
        draft = object.__new__(type(self))
        draft.__dict__.update(self.__dict__)
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            draft._fit(X, y, groups)
        self.__dict__ = draft.__dict__
        return self

    def _fit(self, X: Any, y: Any, groups: Any) -> None:
        check_parameters(self)
        warm = self.warm_start and self.__sklearn_is_fitted__()
        source = self._open(X, reset=not warm, all_normal=y is None)
        known = self.coding_ if warm else None
        is_normal, coding = read_labels(
            y, len(source), self.normal_label, known=known, training=True
        )
        rows = np.arange(len(source)) if is_normal is None else np.flatnonzero(is_normal)
        if groups is not None:
            if len(groups) != len(source):
                raise ValueError(f"X has {len(source)} samples, but groups has {len(groups)}.")
            groups = column_or_1d(groups)[rows]
        fit = Fit(self, source, rows, self._model if warm else None)
        self._model: Model
        self._model, reference, self._net = fit.run(groups, self.history_ if warm else [])
        self.coding_: Coding = known or coding
        self.history_: History = History({**row, "batches": []} for row in self._net.history)
        if isinstance(source, Pictures) and not warm:
            self.n_features_in_ = self._model.form.shape[1]
        self._set_thresholds(reference)

    def fit_predict(self, X: Any, y: Any = None, groups: Any = None) -> np.ndarray:
        """`fit`, then `predict` on the same `X`."""
        return self.fit(X, y, groups).predict(X)

    def calibrate(self, X_normal: Any = None, y: Any = None, *, best_f1: bool = False) -> Self:
        """Set the threshold again from the current parameters, without training.

        Parameters
        ----------
        X_normal : optional
            Normal samples that were not trained on. By default, the stored errors are used.
        y : optional
            Labels, if `X_normal` also holds anomalies. Only its normal rows then set μ and σ.
        best_f1 : bool, default False
            Take the threshold with the best F1 on `X_normal` and `y` instead.
        """
        model = self._fitted()
        check_parameters(self)
        if best_f1 and (self.false_alarm_rate or self.contamination):
            raise ValueError("best_f1 contradicts false_alarm_rate and contamination: unset them.")
        if X_normal is None:
            if y is not None or best_f1:
                raise ValueError("y and best_f1 need the samples that the labels belong to.")
            self._set_thresholds(self._reference)
            return self
        source = self._open(X_normal, all_normal=y is None)
        is_normal = read_labels(y, len(source), self.normal_label, known=self.coding_)[0]
        is_normal = np.ones(len(source), bool) if is_normal is None else is_normal
        if is_normal.sum() < 2:
            raise ValueError(f"calibrate needs at least 2 normal samples, not {is_normal.sum()}.")
        if best_f1 and is_normal.all():
            raise ValueError("best_f1 needs a y with at least one anomaly.")
        errors, peaks = self._apply(model.scorer.measure, source).astype(float).T
        self._set_thresholds(Reference(errors[is_normal], peaks[is_normal], unseen=True))
        if best_f1:
            self.threshold_ = self._threshold.best_f1(errors, ~is_normal)
        return self

    def _set_thresholds(self, reference: Reference) -> None:
        if self.false_alarm_rate:
            _require_unseen(reference, "false_alarm_rate")
        rule = Rule.of(self)
        threshold = Threshold.fit(reference.errors, rule, reference.all_errors)
        if not self.contamination and len(reference.errors) > 1:
            warn_of_an_outlier(reference.errors, self.n_sigma)
        self.mask_threshold_ = Threshold.fit(reference.peaks, replace(rule, tail="upper")).upper
        self._reference: Reference = reference
        self._threshold: Threshold = threshold

    def anomaly_score(
        self, X: Any, *, on_unreadable: Callable[[UnreadableImageError], None] | None = None
    ) -> np.ndarray:
        """The reconstruction error of each sample: higher for anomalies.

        With `on_unreadable`, a file that cannot be read is passed to it and scores NaN.
        """
        scorer, unreadable = self._fitted().scorer, []

        def report(row: int, error: UnreadableImageError) -> None:
            assert on_unreadable is not None
            on_unreadable(error)
            unreadable.append(row)

        errors = self._apply(lambda x: scorer(x).score, self._open(X), on_unreadable and report)
        errors = errors.astype(float, copy=False)
        errors[unreadable] = np.nan
        return errors

    def score_samples(self, X: Any) -> np.ndarray:
        """Higher for normal samples: minus the error, or minus its distance from μ if two-sided."""
        errors = self.anomaly_score(X)
        return -self._threshold.oddness(errors)

    def decision_function(self, X: Any) -> np.ndarray:
        """The margin to the threshold, positive for the greater of the two labels."""
        return (self.score_samples(X) - self.offset_) * self.coding_.sign

    def predict(self, X: Any) -> np.ndarray:
        """+1 for normal and -1 for an anomaly, or the two labels that `fit` was given."""
        errors = self.anomaly_score(X)
        return self.coding_.labels(self.is_anomalous(errors))

    def is_anomalous(self, errors: Any) -> np.ndarray:
        """Which of the values from `anomaly_score` the threshold flags."""
        return self._fitted_threshold().flags(np.asarray(errors))

    def p_values(self, X: Any) -> np.ndarray:
        """The share of held-out normal samples that look at least as odd: a conformal p-value."""
        errors = self.anomaly_score(X)
        _require_unseen(self._reference, "p_values")
        return self._threshold.p_values(errors, self._reference.errors)

    def score(self, X: Any, y: Any = None) -> float:
        """ROC AUC: against `y`, or without one, against synthetic anomalies made from `X`."""
        form = self._fitted().form
        source = self._open(X, all_normal=y is None)
        is_normal = read_labels(y, len(source), self.normal_label, known=self.coding_)[0]
        if is_normal is not None and (is_normal.all() or not is_normal.any()):
            message = "y has one class, so there is no AUC. Leave y out to use synthetic anomalies."
            warnings.warn(message, UndefinedMetricWarning, stacklevel=2)
            return math.nan
        if is_normal is None:
            errors: list[list[float]] = [[], []]
            for pair in anomaly_batches(source, form):
                for found, batch in zip(errors, pair, strict=True):
                    found.extend(self._errors(batch))
            is_normal = np.arange(2 * len(errors[0])) < len(errors[0])
            scores = np.concatenate(errors)
        else:
            scores = self._errors(source)
        return float(roc_auc_score(is_normal, -self._threshold.oddness(scores)))

    def _errors(self, source: Any) -> np.ndarray:
        return self._apply(lambda x: self._model.scorer(x).score, source).astype(float)

    def encode(self, X: Any) -> np.ndarray:
        """The latent code, one row for each sample."""
        return self._apply(self._fitted().scorer.encode, self._open(X))

    def reconstruct(self, X: Any) -> np.ndarray:
        """The reconstruction, in the layout and units of `X`; of files, at `image_size_`."""
        model, source = self._fitted(), self._open(X)
        if model.scorer.backbone is not None:
            raise ValueError(
                "With a backbone, features are reconstructed. See anomaly_map instead."
            )
        if model.form.is_table:
            return self._apply(model.scorer.reconstruct, source)
        size = self._map_size(source, None)
        images = self._apply(
            lambda x: resize(model.scorer.reconstruct(x), size).movedim(1, -1), source
        )
        if isinstance(source, Pictures):
            return images[..., 0] if images.shape[3] == 1 else images
        channels_first = model.form.images_in(source[:1])[1]
        return (images.transpose(0, 3, 1, 2) if channels_first else images).reshape(source.shape)

    def anomaly_map(self, X: Any, size: MapSize = None) -> Any:
        """Where the error lies: `(n, height, width)` for images, `(n, n_features)` for tables.

        Maps have the size of an array's images, or for files, `image_size_`. `size` may give
        another, or be "input" for each file's own; files of mixed sizes then give a list.
        """
        model, source = self._fitted(), self._open(X)

        def maps(rows: Any, shape: Any) -> np.ndarray:
            def heat(batch: Tensor) -> Tensor:
                errors = model.scorer.explain(batch.to(model.device))[1]
                return errors if shape is None else resize(errors[:, None], shape)[:, 0]

            return in_chunks(heat, samples_in(source, model.form), model.device, rows)

        if size != "input" or not isinstance(source, Pictures):
            return maps(None, None if model.form.is_table else self._map_size(source, size))
        sizes = [header[:2] for header in source.headers(np.arange(len(source)), self.image_shape)]
        if len(set(sizes)) == 1:
            return maps(None, sizes[0])
        return [maps(np.array([row]), own)[0] for row, own in enumerate(sizes)]

    def defect_mask(self, X: Any, size: MapSize = None) -> Any:
        """Where `anomaly_map` rises above the usual peak of a normal sample's map."""
        maps = self.anomaly_map(X, size)
        if isinstance(maps, list):
            return [errors > self.mask_threshold_ for errors in maps]
        return maps > self.mask_threshold_

    def _map_size(self, source: Any, size: MapSize) -> Any:
        if size is not None and size != "input":
            if np.shape(size) != (2,):
                raise ValueError(f"size must be (height, width), 'input' or None, not {size!r}.")
            return tuple(size)
        form = self._model.form
        return (
            form.size if isinstance(source, Pictures) else form.images_in(source[:1])[0].shape[1:3]
        )

    def _open(self, X: Any, *, reset: bool = False, all_normal: bool = False) -> Any:
        source = open_input(X, all_normal=all_normal)
        if not reset and self._model.form.is_table and not is_table(source):
            raise ValueError("The detector was fitted on a table, but X holds images.")
        if is_table(source):
            if not reset and self._is_plainly_valid(source):
                return source
            # Images may be flat in one call and folded in the next, so their format checks them.
            if reset or self._model.form.is_table or hasattr(self, "feature_names_in_"):
                return validate_data(self, source, reset=reset)
            return check_array(source)
        if reset:
            self.__dict__.pop("feature_names_in_", None)
            self.n_features_in_ = getattr(source, "shape", (0, 0))[1]
        return source

    def _is_plainly_valid(self, X: Any) -> bool:
        """scikit-learn's checks take longer than scoring a row."""
        if type(X) is not np.ndarray or X.dtype.kind != "f" or hasattr(self, "feature_names_in_"):
            return False
        return X.shape[1:] == self._model.form.shape and len(X) == 1 and bool(np.isfinite(X).all())

    def _apply(
        self, function: Callable[[Tensor], Tensor], source: Any, on_unreadable: Any = None
    ) -> np.ndarray:
        """`function` of the features of an opened input."""
        model = self._model
        samples = samples_in(source, model.form, on_unreadable)
        progress = "Scoring" if self.verbose and len(samples) > 256 else None
        return in_chunks(
            lambda x: function(model.features(x)), samples, model.device, None, progress
        )

    def _fitted(self) -> Model:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        return self._model

    def _fitted_threshold(self) -> Threshold:
        self._fitted()
        return self._threshold

    @property
    def threshold_(self) -> float:
        return self._fitted_threshold().upper

    @threshold_.setter
    def threshold_(self, value: float) -> None:
        self._threshold = replace(self._fitted_threshold(), upper=float(value))

    @property
    def offset_(self) -> float:
        return -self._fitted_threshold().limit

    @property
    def error_mean_(self) -> float:
        return self._fitted_threshold().mean

    @property
    def error_std_(self) -> float:
        return self._fitted_threshold().std

    @property
    def image_size_(self) -> tuple[int, int] | None:
        return self._fitted().form.size

    @property
    def net_(self) -> AutoencoderNet:
        network = self._fitted().network
        if "_net" in vars(self):
            return self._net
        # A loaded detector has the weights and the history, but not the optimiser's state.
        plan, device = self._plan(network.architecture.shape), torch.device("cpu")
        schedule = make_schedule(self, plan, len(self._model.trained), device)
        loss = self._make_loss(plan.objective)
        return make_net(network, loss, schedule, device=device, history=self.history_)

    def __sklearn_is_fitted__(self) -> bool:
        return "_model" in vars(self)

    def __getstate__(self) -> dict[str, Any]:
        return dump_state(self.__dict__)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.__dict__ = load_state(self, state)


def _require_unseen(reference: Reference, user: str) -> None:
    if not reference.unseen:
        raise ValueError(
            f"{user} needs held-out samples, but this detector has only training errors. "
            "Calibrate it on new normal samples, or fit with a validation_fraction above 0."
        )
