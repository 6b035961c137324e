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
from sklearn.utils import Tags
from skorch.history import History

from skad._labels import Coding, read_labels
from skad._parameters import Parameters, check_parameters
from skad._warn import warn
from skad.detectors._calibration import best_f1_threshold, check_unchanged, new_reference
from skad.detectors._inspection import (
    Inspection,
    MapSize,
    check_size,
    examine,
    inspect_maps,
    own_sizes,
    reconstructions,
    resize_maps,
)
from skad.detectors._storage import dump_state, load_state
from skad.detectors._validation import (
    labels_of_rows,
    learn_schema,
    open_first,
    open_later,
    sample_frames,
)
from skad.inputs import Pictures, Rows, Samples, Subset, UnreadableImageError, samples_in
from skad.scoring import Drift, Reference, Rule, Threshold, View
from skad.synthetic import image_anomalies, row_anomalies
from skad.training import (
    AutoencoderNet,
    EarlierFit,
    Hooks,
    Model,
    ViewMethod,
    fit_model,
    net_of,
    warn_of_wrong_images,
)

OnUnreadable = Callable[[UnreadableImageError], None] | None


@dataclass(kw_only=True, eq=False, repr=False)
class AutoencoderDetector(OutlierMixin, BaseEstimator, Hooks):
    """The base of all detectors. A subclass says only how its network and loss differ.

    `X` is a table, an array of images, a folder, a video, a sequence of paths or PIL images, or a
    torch `Dataset`. See `Parameters` for the parameters.

    Attributes
    ----------
    threshold_ : float
        Errors above it are anomalies.
    training_scores_ : ndarray
        For each row given to `fit`, its `anomaly_score` as an unseen sample. It is NaN for the
        frames of a long video that were passed over.
    n_caught_ : (int, int) or None
        With `use_anomalies`, how many of the known anomalies it would have flagged unseen: without
        learning from the others, and with that.
    false_alarm_interval_ : (low, high)
        The 95% interval of the share of new normal samples that the threshold flags.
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

    __metadata_request__fit = {"groups": True, "products": True, "reviewed": True}  # noqa: RUF012
    # `Pipeline.score` routes this even when it is None, and fails if no step knows of it.
    __metadata_request__score = {"sample_weight": None}  # noqa: RUF012

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Document the shared parameters in each detector, before its examples."""
        super().__init_subclass__(**kwargs)
        if cls.__doc__ and Parameters.__doc__:
            own, heading, examples = inspect.cleandoc(cls.__doc__).partition("Examples\n---")
            shared = inspect.cleandoc(Parameters.__doc__).partition("\n\n")[2]
            cls.__doc__ = f"{own.rstrip()}\n\n{shared}\n\n{heading}{examples}"

    def fit(
        self, X: Any, y: Any = None, groups: Any = None, products: Any = None, reviewed: Any = None
    ) -> Self:
        """Train on the normal rows of `X`, and set the threshold.

        If `fit` fails or is interrupted, the detector stays as it was.

        Parameters
        ----------
        X : table or images
        y : array-like, optional
            Which rows are normal. By default, all are.
        groups : array-like, optional
            Each sample's source, such as a patient or a video. New samples are of new groups, so
            the threshold comes from scores of groups that were not trained on.
        products : array-like, optional
            Which product or variant each sample shows. New samples are of the same products, and
            each is judged on its own scale. Scoring needs no such label.
        reviewed : array-like of bool, optional
            Marks the normal samples that were added because they were false alarms. They are
            trained on, but have no say in the threshold, which they would only lift.
        """
        draft = object.__new__(type(self))
        draft.__dict__.update(self.__dict__)
        with torch.inference_mode(False), torch.enable_grad():
            draft._fit(X, y, groups, products, reviewed)
        self.__dict__ = draft.__dict__
        return self

    def _fit(self, X: Any, y: Any, groups: Any, products: Any, reviewed: Any) -> None:
        check_parameters(self)
        earlier = None
        if self.warm_start and self.__sklearn_is_fitted__():
            earlier = EarlierFit(self._model, self.history_, len(self._reference.errors))
            earlier.check(self)
        source = self._open(X, y is None) if earlier else open_first(self, X, y is None)
        known_coding = self.coding_ if earlier else None
        is_normal, coding = read_labels(
            y, len(source), self.normal_label, known=known_coding, training=True
        )
        is_normal = np.ones(len(source), bool) if is_normal is None else is_normal
        source = learn_schema(source, np.flatnonzero(is_normal))
        normal = sample_frames(source, np.flatnonzero(is_normal))
        anomalies = sample_frames(source, np.flatnonzero(~is_normal))
        labels = labels_of_rows(source, normal, groups, products, reviewed)
        used_anomalies = anomalies if self.use_anomalies else anomalies[:0]
        if self.use_anomalies and not len(anomalies):
            warn("use_anomalies has no effect, since y marks no row as an anomaly.")

        outcome = fit_model(self, source, normal, used_anomalies, labels, earlier)

        self._model: Model = outcome.model
        self._net: AutoencoderNet = outcome.net
        self.coding_: Coding = known_coding or coding
        self.history_: History = History({**row, "batches": []} for row in outcome.net.history)
        if isinstance(source, Pictures) and not earlier:
            self.n_features_in_ = self._model.form.shape[1]
        self._set_thresholds(outcome.reference)
        self.n_caught_ = outcome.scores.n_caught(Rule.of(self))
        self.training_scores_ = np.full(len(source), np.nan)
        self.training_scores_[np.r_[normal, used_anomalies]] = outcome.scores.unseen
        if len(anomalies) > len(used_anomalies):
            self.training_scores_[anomalies] = self._scores_or_nan(source, anomalies)
        if not (self._model.form.is_table or self.contamination):
            warn_of_wrong_images(source, normal, self.training_scores_[normal], outcome.is_isolated)

    def _scores_or_nan(self, source: Any, rows: Rows) -> np.ndarray:
        """Rows that a fit does not use must not stop it, whatever they hold."""
        unreadable: list[int] = []
        samples = Subset(self._samples(source, lambda error: None, unreadable), rows)
        try:
            scores = self._model.apply(self._model.scorer, samples, self.verbose)
        except ValueError:
            return np.full(len(rows), np.nan)
        return np.where(np.isin(rows, unreadable), np.nan, scores)

    def fit_predict(
        self, X: Any, y: Any = None, groups: Any = None, products: Any = None, reviewed: Any = None
    ) -> np.ndarray:
        """`fit`, then `predict` on the same `X`."""
        return self.fit(X, y, groups, products, reviewed).predict(X)

    def calibrate(self, X_normal: Any = None, y: Any = None, *, best_f1: bool = False) -> Self:
        """Set the threshold again from the current parameters, without training.

        Parameters
        ----------
        X_normal : optional
            Normal samples, of which any that were trained on are left out. By default, the
            stored scores are used.
        y : optional
            Labels, if `X_normal` also holds anomalies. Only its normal rows then set μ and σ.
        best_f1 : bool, default False
            Take the threshold with the best F1 on `X_normal` and `y`. It replaces the saved rule,
            whose parameters go back to their defaults. The p-values stay as they are.
        """
        model = self._fitted()
        check_parameters(self)
        check_unchanged(self, model)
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
        found, was_trained_on = model.measure(self._samples(source), self.verbose)
        if best_f1:
            rule = Rule(tail=self.tail)
            best = best_f1_threshold(model, self._reference, rule, found, is_normal, was_trained_on)
            self.set_params(**vars(rule))
            self._set_thresholds(self._reference)
            self.threshold_ = best
            return self
        reference, rows = new_reference(model, self._reference, found, is_normal, was_trained_on)
        self._set_thresholds(reference)
        if not model.form.is_table:
            warn_of_wrong_images(source, rows, reference.errors)
        return self

    def _set_thresholds(self, reference: Reference) -> None:
        self._threshold: Threshold
        self._threshold, self.mask_threshold_ = reference.thresholds(Rule.of(self))
        self._reference: Reference = reference

    def check_drift(self, X: Any) -> Drift:
        """Whether a batch as a whole still looks like the samples that set the threshold.

        A few anomalies in a batch are no drift. It takes about 20 samples to tell a small one.
        """
        model = self._fitted()
        self._reference.require_unseen("check_drift")
        found, _ = model.measure(self._samples(self._open(X)), self.verbose)
        return self._reference.drift(model.formula, found)

    def anomaly_score(self, X: Any, *, on_unreadable: OnUnreadable = None) -> np.ndarray:
        """The score of each sample, from its reconstruction errors: higher for anomalies.

        With `on_unreadable`, a file that cannot be read is passed to it and scores NaN.
        """
        return self._errors(self._open(X), self.verbose, on_unreadable)

    def _errors(self, source: Any, verbose: int, on_unreadable: OnUnreadable = None) -> np.ndarray:
        model = self._fitted()
        if len(source) == 1 and model.score_one_row:
            score = model.score_one_row(source[0])
            if score is not None:
                return np.array([score])
        unreadable: list[int] = []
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
        """The share of the reference scores that are at least as odd: a conformal p-value."""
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
            make_pairs = row_anomalies if model.form.is_table else image_anomalies
            pairs = make_pairs(source, model.form)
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
        return self._by_main_view(View.encode, X)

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
        check_size(size)
        model, samples = self._fitted(), self._samples(self._open(X))
        return resize_maps(model, examine(model, samples, self.verbose).heat, samples, size)

    def defect_mask(self, X: Any, size: MapSize = None) -> Any:
        """Where the defects are: somewhere in each flagged sample, and nowhere in the others."""
        return self.inspect(X, size).masks

    def inspect(
        self, X: Any, size: MapSize = "input", *, on_unreadable: OnUnreadable = None
    ) -> Inspection:
        """Scores, labels, p-values, heat maps, masks, regions and reasons, in one pass.

        `size` is as in `anomaly_map`, and `on_unreadable` as in `anomaly_score`.
        """
        check_size(size)
        model = self._fitted()
        unreadable: list[int] = []
        samples = self._samples(self._open(X), on_unreadable, unreadable)
        found = examine(model, samples, self.verbose)
        found.heat[unreadable] = 0
        scores = model.formula.scores(found).double().numpy()
        scores[unreadable] = np.nan
        flags = self.is_anomalous(scores)
        has_defect = flags & ~np.isnan(scores)
        maps = resize_maps(model, found.heat, samples, size)
        schema = model.form.schema
        columns: Any = schema.names if schema else getattr(self, "feature_names_in_", None)
        masks, regions = inspect_maps(
            maps, own_sizes(samples), has_defect, self.mask_threshold_, columns
        )
        reasons = model.formula.reasons(found, self.error_mean_)
        return Inspection(
            scores=scores,
            labels=self.coding_.labels(flags),
            p_values=self._p_values_of(scores),
            maps=maps,
            masks=masks,
            regions=regions,
            reasons=np.where(has_defect, reasons, "").tolist(),
            products=model.formula.product_names(found),
        )

    def _by_main_view(self, method: ViewMethod, X: Any) -> np.ndarray:
        model, samples = self._fitted(), self._samples(self._open(X))
        return model.apply(lambda x: model.by_main_view(method, x), samples, self.verbose)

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
    def false_alarm_interval_(self) -> tuple[float, float]:
        threshold = self._fitted_threshold()
        if not self._reference.unseen:  # training errors say nothing of new samples
            return 0.0, 1.0
        return threshold.false_alarm_rate(self._reference.errors)[1:]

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
        plans = [
            self._plan(view.parts, view.network.architecture.shape, model.form)
            for view in model.scorer.views.values()
        ]
        return net_of(self, plans, model.ensemble, self.history_)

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
