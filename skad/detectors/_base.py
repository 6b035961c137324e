"""The scikit-learn contract, for all detectors."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, OutlierMixin
from sklearn.exceptions import NotFittedError, UndefinedMetricWarning
from sklearn.metrics import roc_auc_score
from sklearn.utils import Tags, column_or_1d
from skorch.history import History

from skad._labels import Coding, read_labels
from skad._parameters import Parameters, check_parameters
from skad._warn import warn
from skad.detectors._inspection import Inspection, MapSize, explain, inspect_maps, reconstructions
from skad.detectors._storage import dump_state, load_state
from skad.detectors._threshold import Reference, Rule, Threshold
from skad.detectors._validation import learn_schema, open_first, open_later
from skad.inputs import Pictures, Samples, UnreadableImageError, samples_in
from skad.training import AutoencoderNet, Model, Recipe, fit_model, net_of, warn_of_outliers

OnUnreadable = Callable[[UnreadableImageError], None] | None
_FEWEST_LEFT = 10


@dataclass(kw_only=True, eq=False, repr=False)
class AutoencoderDetector(OutlierMixin, BaseEstimator, Recipe):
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
        In a flagged sample, `defect_mask` marks what lies above it in `anomaly_map`.
    coding_ : object
        Its `normal` and `anomaly` are the two labels that `predict` gives.
    image_size_ : (height, width) or None
        The size that images are brought to.
    history_ : skorch.history.History
        One row for each epoch.
    n_features_in_ : int
        `X.shape[1]` in `fit`; for files, their height.
    net_ : skorch.NeuralNet
        The net that did the training. Its `predict` reconstructs a scaled batch.
    """

    __metadata_request__fit = {"groups": True}  # noqa: RUF012 (scikit-learn's own convention)
    # `Pipeline.score` routes this even when it is None, and fails if no step knows of it.
    __metadata_request__score = {"sample_weight": None}  # noqa: RUF012

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Document the shared parameters in each detector, before its examples."""
        super().__init_subclass__(**kwargs)
        if cls.__doc__ and Parameters.__doc__:
            own, heading, examples = inspect.cleandoc(cls.__doc__).partition("Examples\n---")
            shared = inspect.cleandoc(Parameters.__doc__).partition("\n\n")[2]
            cls.__doc__ = f"{own.rstrip()}\n\n{shared}\n\n{heading}{examples}"

    def fit(self, X: Any, y: Any = None, groups: Any = None) -> Self:
        """Train on the normal rows of `X`, and set the threshold.

        Rows with the same value in `groups` stay on one side of the internal split. If `fit`
        fails or is interrupted, the detector stays as it was.
        """
        draft = object.__new__(type(self))
        draft.__dict__.update(self.__dict__)
        with torch.inference_mode(False), torch.enable_grad():
            draft._fit(X, y, groups)
        self.__dict__ = draft.__dict__
        return self

    def _fit(self, X: Any, y: Any, groups: Any) -> None:
        check_parameters(self)
        warm = self.warm_start and self.__sklearn_is_fitted__()
        source = self._open(X, y is None) if warm else open_first(self, X, y is None)
        known = self.coding_ if warm else None
        is_normal, coding = read_labels(
            y, len(source), self.normal_label, known=known, training=True
        )
        rows = np.arange(len(source)) if is_normal is None else np.flatnonzero(is_normal)
        source = learn_schema(source, rows)
        if groups is not None:
            if len(groups) != len(source):
                raise ValueError(f"X has {len(source)} samples, but groups has {len(groups)}.")
            groups = column_or_1d(groups)[rows]
        earlier = (
            (self._model, self.history_, len(self._reference.errors)) if warm else (None, [], 0)
        )
        fit = fit_model(self, source, rows, groups, *earlier)
        self._model: Model = fit.model
        self._net: AutoencoderNet = fit.net
        self.coding_: Coding = known or coding
        self.history_: History = History({**row, "batches": []} for row in fit.net.history)
        if isinstance(source, Pictures) and not warm:
            self.n_features_in_ = self._model.form.shape[1]
        chosen, unseen = fit.split.reference, fit.split.is_unseen
        reference, odd = Reference.of(fit.measures[chosen], Rule.of(self), unseen, fit.all_errors)
        self._set_thresholds(reference)
        if not self.contamination:
            warn_of_outliers(source, np.union1d(rows[~fit.split.usable], rows[chosen][odd]))

    def fit_predict(self, X: Any, y: Any = None, groups: Any = None) -> np.ndarray:
        """`fit`, then `predict` on the same `X`."""
        return self.fit(X, y, groups).predict(X)

    def calibrate(self, X_normal: Any = None, y: Any = None, *, best_f1: bool = False) -> Self:
        """Set the threshold again from the current parameters, without training.

        Parameters
        ----------
        X_normal : optional
            Normal samples, of which any that were trained on are left out. By default, the
            stored errors are used.
        y : optional
            Labels, if `X_normal` also holds anomalies. Only its normal rows then set μ and σ.
        best_f1 : bool, default False
            Take the threshold with the best F1 on `X_normal` and `y`. It replaces the saved
            rule: `n_sigma`, `false_alarm_rate` and `contamination` go back to their defaults.
        """
        model = self._fitted()
        check_parameters(self)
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
        measures, trained = model.measure(self._samples(source), self.verbose)
        rows = np.flatnonzero(is_normal & ~trained)
        if len(rows) < min(is_normal.sum() / 2, _FEWEST_LEFT) or len(rows) < 2:
            raise ValueError(
                f"The detector was trained on all but {len(rows)} of these {is_normal.sum()} "
                "normal samples, so their errors run low. Pass new ones, or none to use the stored "
                "errors."
            )
        rule = Rule(Parameters.n_sigma, self.tail, None, None) if best_f1 else Rule.of(self)
        reference, odd = Reference.of(measures[rows], rule, unseen=True)
        if best_f1:
            self.set_params(**vars(rule))
        self._set_thresholds(reference)
        if best_f1:
            counted = ~(is_normal & trained)
            self.threshold_ = self._threshold.best_f1(measures[counted, 0], ~is_normal[counted])
        warn_of_outliers(source, rows[odd])
        return self

    def _set_thresholds(self, reference: Reference) -> None:
        self._threshold: Threshold
        self._threshold, self.mask_threshold_ = reference.thresholds(Rule.of(self))
        self._reference: Reference = reference

    def anomaly_score(self, X: Any, *, on_unreadable: OnUnreadable = None) -> np.ndarray:
        """The reconstruction error of each sample: higher for anomalies.

        With `on_unreadable`, a file that cannot be read is passed to it and scores NaN.
        """
        return self._errors(self._open(X), self.verbose, on_unreadable)

    def _errors(self, source: Any, verbose: int, on_unreadable: OnUnreadable = None) -> np.ndarray:
        model, unreadable = self._fitted(), list[int]()
        if len(source) == 1 and (score := model.first_view.score_one(source)) is not None:
            return np.array([score])
        samples = self._samples(source, on_unreadable, unreadable)
        errors = model.apply(model.scorer, samples, verbose).astype(float, copy=False)
        errors[unreadable] = np.nan
        return errors

    def score_samples(self, X: Any) -> np.ndarray:
        """Higher for normal samples: minus the error, or minus its distance from μ if two-sided."""
        errors = self.anomaly_score(X)
        return -self._threshold.deviation(errors)

    def decision_function(self, X: Any) -> np.ndarray:
        """The margin to the threshold, positive for the greater of the two labels."""
        return (self.score_samples(X) - self.offset_) * self.coding_.sign

    def predict(self, X: Any) -> np.ndarray:
        """+1 for normal and -1 for an anomaly, or the two labels that `fit` was given."""
        errors = self.anomaly_score(X)
        return self.coding_.labels(self.is_anomalous(errors))

    def is_anomalous(self, errors: Any) -> np.ndarray:
        """Which of the values from `anomaly_score` the threshold flags. NaN is one of them."""
        return self._fitted_threshold().flags(np.asarray(errors, float))

    def p_values(self, X: Any) -> np.ndarray:
        """The share of held-out normal samples that look at least as odd: a conformal p-value."""
        errors = self.anomaly_score(X)
        self._reference.require_unseen("p_values")
        return self._p_values_of(errors)

    def _p_values_of(self, errors: np.ndarray) -> np.ndarray:
        """NaN for a sample without an error, and for all if none was held out."""
        values = self._threshold.p_values(errors, self._reference.errors)
        return np.where(self._reference.unseen & ~np.isnan(errors), values, np.nan)

    def score(self, X: Any, y: Any = None) -> float:
        """ROC AUC: against `y`, or without one, against synthetic anomalies made from `X`."""
        model, source = self._fitted(), self._open(X, all_normal=y is None)
        is_normal = read_labels(y, len(source), self.normal_label, known=self.coding_)[0]
        if is_normal is None:
            pairs = model.scorer.views[0].anomalies(source, model.form)
            errors = np.hstack([[self._errors(part, 0) for part in pair] for pair in pairs])
            is_normal = np.repeat([True, False], errors.shape[1])
        elif is_normal.all() or not is_normal.any():
            message = "y has one class, so there is no AUC. Leave y out to use synthetic anomalies."
            warn(message, UndefinedMetricWarning)
            return math.nan
        else:
            errors = self._errors(source, self.verbose)
        return float(roc_auc_score(is_normal, -self._threshold.deviation(errors.ravel())))

    def encode(self, X: Any) -> np.ndarray:
        """The latent code, one row for each sample."""
        return self._by_first_view("encode", self._open(X))

    def reconstruct(self, X: Any) -> Any:
        """The reconstruction, in the layout and units of `X`; of files, at `image_size_`.

        It is an array, but for a data frame that holds more than numbers, such a data frame.
        """
        model = self._fitted()
        result = reconstructions(model, self._open(X), self.verbose)
        return model.form.schema.restore(result, X) if model.form.schema else result

    def anomaly_map(self, X: Any, size: MapSize = None) -> Any:
        """Where the error lies: `(n, height, width)` for images, `(n, n_features)` for tables.

        Maps have the size of an array's images, or for files, `image_size_`. `size` may give
        another, or be "input" for each file's own; files of mixed sizes then give a list.
        """
        return explain(self._fitted(), self._samples(self._open(X)), size, self.verbose)[1]

    def defect_mask(self, X: Any, size: MapSize = None) -> Any:
        """Where the defects are: somewhere in each flagged sample, and nowhere in the others."""
        return self.inspect(X, size).masks

    def inspect(
        self, X: Any, size: MapSize = "input", *, on_unreadable: OnUnreadable = None
    ) -> Inspection:
        """Scores, labels, p-values, heat maps, masks and regions, in one pass.

        `size` is as in `anomaly_map`, and `on_unreadable` as in `anomaly_score`.
        """
        unreadable: list[int] = []
        samples = self._samples(self._open(X), on_unreadable, unreadable)
        scores, maps, sizes = explain(self._fitted(), samples, size, self.verbose)
        scores[unreadable] = np.nan
        for row in unreadable:
            maps[row][:] = 0
        flags, p_values = self.is_anomalous(scores), self._p_values_of(scores)
        schema = self._model.form.schema
        names: Any = schema.names if schema else getattr(self, "feature_names_in_", None)
        found = inspect_maps(maps, sizes, flags & ~np.isnan(scores), self.mask_threshold_, names)
        return Inspection(scores, self.coding_.labels(flags), p_values, maps, *found)

    def _by_first_view(self, method: str, source: Any) -> np.ndarray:
        model = self._fitted()
        function = getattr(model.scorer.views[0], method)
        samples = self._samples(source)
        return model.apply(
            lambda x: function(*model.scorer.features(x, [0])), samples, self.verbose
        )

    def _open(self, X: Any, all_normal: bool = False) -> Any:
        return open_later(self, X, self._fitted().form, all_normal)

    def _samples(
        self, source: Any, on_unreadable: OnUnreadable = None, rows: list[int] | None = None
    ) -> Samples:
        """With `on_unreadable`, the files that are passed to it are noted in `rows`."""

        def report(row: int, error: UnreadableImageError) -> None:
            assert on_unreadable is not None and rows is not None
            on_unreadable(error)
            rows.append(row)

        return samples_in(source, self._model.form, on_unreadable and report)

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
        before = self._fitted_threshold()
        self._threshold = replace(before, upper=float(value))
        if 0 < before.upper < math.inf and 0 < value < math.inf:  # the masks move along
            self.mask_threshold_ *= value / before.upper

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
        model = self._fitted()
        if "_net" in vars(self):
            return self._net
        return net_of(self, self._plans(model.scorer.views), model.network, self.history_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.image_shape is None
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return "_model" in vars(self)

    def __getstate__(self) -> dict[str, Any]:
        return dump_state(self.__dict__)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.__dict__ = load_state(self, state)
