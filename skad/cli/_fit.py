"""`skad fit`, `calibrate` and `export`: the commands that write a detector."""

import math
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

import joblib
import numpy as np

import skad
from skad._atomic import atomic_path
from skad._display import printable, worst_rows
from skad.cli._files import (
    check_apart,
    check_output,
    list_files,
    list_normal,
    load_detector,
    path_of,
)
from skad.cli._moments import one_per_moment
from skad.cli._parser import MODELS
from skad.cli._training_set import TrainingSet
from skad.cli._wording import false_alarms, name_of, noun
from skad.detectors import AutoencoderDetector, Parameters
from skad.inputs import Frame, open_input
from skad.scoring import inlier_weights

_RULES = ("n_sigma", "false_alarm_rate", "contamination")
_MOST_LISTED = 10


def fit(args: Namespace) -> None:
    detector = getattr(skad, MODELS[args.model])(verbose=int(not args.quiet))
    if args.anomalies is not None:
        detector.set_params(use_anomalies=True)
    detector.set_params(**args.params)
    roi = detector.roi if isinstance(detector.roi, str) else None
    data = TrainingSet.of(args, roi)
    inputs = {path_of(item) for item in data.items}
    check_output(args.output, [*inputs, roi] if roi else [*inputs])

    y = np.where(data.is_anomaly, -1, 1) if data.is_anomaly.any() else None
    with warnings.catch_warnings(), _one_as_normal(detector):
        if not args.quiet:  # the summary lists them
            warnings.filterwarnings("ignore", r"\d+ of the normal images look wrong")
        detector.fit(data.items, y, data.groups, data.products, data.is_reviewed)
    _save(detector, args.output)
    if not args.quiet:
        print(*_summary(detector, data, args.output), *_wrong_images(detector, data), sep="\n")


def calibrate(args: Namespace) -> None:
    if args.anomalies and not args.folder:
        raise ValueError("--anomalies needs a FOLDER of normal images too.")
    if args.threshold is not None and not 0 < args.threshold < math.inf:
        raise ValueError(f"--threshold must be a number above 0, not {args.threshold}.")
    if "confidence" in args.params and (args.anomalies or args.threshold):
        raise ValueError("--confidence goes only with --false-alarm-rate.")
    detector = load_detector(args.detector)
    normal = list_normal(args.folder, args.all_normal) if args.folder else []
    anomalies = list_files(args.anomalies) if args.anomalies else []
    check_apart({"FOLDER": normal, "--anomalies": anomalies})
    check_output(args.output, normal + anomalies)  # it may replace the detector

    if args.params.keys() & _RULES:  # a new rule replaces the saved one
        defaults = {name: getattr(Parameters, name) for name in _RULES}
        detector.set_params(**defaults, confidence=None)
    detector.set_params(**args.params, verbose=int(not args.quiet))
    before = detector.threshold_
    if anomalies:
        _take_best_f1(detector, normal, anomalies)
    else:
        detector.calibrate(normal or None)
    if args.threshold is not None:
        detector.threshold_ = args.threshold
    _save(detector, args.output)
    if not args.quiet:
        print(f"Threshold {detector.threshold_:.4g}, was {before:.4g}. Wrote {args.output!r}.")
        print(false_alarms(detector))


def export(args: Namespace) -> None:
    detector = load_detector(args.detector)
    images = None if args.quantize is None else list_normal(args.quantize, args.all_normal)
    check_output(args.output, [args.detector, *(images or [])])
    size = (args.input_size,) * 2 if isinstance(args.input_size, int) else args.input_size
    skad.to_onnx(detector, args.output, input_size=size, quantize=images)
    print(f"Wrote {args.output!r}.")


def _save(detector: AutoencoderDetector, path: str) -> None:
    with atomic_path(path) as scratch:
        # The progress bars were for this command, not for the program that loads the file.
        joblib.dump(detector.set_params(verbose=0), scratch)


@contextmanager
def _one_as_normal(detector: AutoencoderDetector) -> Iterator[None]:
    """The commands label normal images 1, whatever name the detector knows them by."""
    own_label = detector.normal_label
    detector.set_params(normal_label=1)
    yield
    detector.set_params(normal_label=own_label)


def _take_best_f1(detector: AutoencoderDetector, normal: list[str], anomalies: list[str]) -> None:
    good, bad = open_input(normal).items, open_input(anomalies).items
    with _one_as_normal(detector):
        detector.calibrate(good + bad, [1] * len(good) + [-1] * len(bad), best_f1=True)


def _summary(detector: AutoencoderDetector, data: TrainingSet, output: str) -> Iterator[str]:
    is_used = ~np.isnan(detector.training_scores_)  # of a long video, only some frames are
    normal = np.flatnonzero(is_used & ~data.is_anomaly)
    trained_on = f"{len(normal):,} {noun(data.items[row] for row in normal)}"
    products = detector._fitted().formula.products
    if products and len(products.names) > 1:
        trained_on += f" of {len(products.names):,} products"
    if data.is_reviewed.any():
        trained_on += f" ({data.is_reviewed[normal].sum():,} reviewed)"
    yield (
        f"Fitted {type(detector).__name__} on {trained_on}, with a threshold of "
        f"{detector.threshold_:.4g}. Wrote {output!r}."
    )
    yield false_alarms(detector)
    if any(isinstance(item, Frame) for item in data.items):
        yield "Frames of one video are alike, so expect more in another. Fit on several if you can."
    if detector.n_caught_:
        unaided, aided = detector.n_caught_
        yield (
            f"It would have caught {aided:,} of {(is_used & data.is_anomaly).sum():,} known "
            f"anomalies unseen, and {unaided:,} without learning from the others."
        )


def _wrong_images(detector: AutoencoderDetector, data: TrainingSet) -> Iterator[str]:
    """The training images that would be flagged, but for those that were reviewed already."""
    rows = np.flatnonzero(~(np.isnan(detector.training_scores_) | data.is_anomaly))
    rows = rows[~data.is_reviewed[rows]]
    items, scores = [data.items[row] for row in rows], detector.training_scores_[rows]
    is_far_out = inlier_weights(scores) < 1
    is_wrong = detector.is_anomalous(scores) | is_far_out  # one far out can lift the threshold
    if not is_wrong.any():
        return
    yield (
        f"Training {noun(items)} that look wrong: {is_wrong.sum():,} of {len(rows):,}. A few "
        "normal ones always do; remove any others. The worst first:"
    )
    order = worst_rows(detector, scores, len(scores))
    frames = {row: item for row, item in enumerate(items) if isinstance(item, Frame)}
    for row in one_per_moment(order[is_wrong[order]], _MOST_LISTED, frames, is_wrong):
        remark = "  (far out)" if is_far_out[row] else ""
        yield f"{scores[row]:>10.4g}  {printable(name_of(items[row]))}{remark}"
