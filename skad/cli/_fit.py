"""`skad fit`, `calibrate` and `export`: the commands that write a detector."""

import math
import os
from argparse import Namespace

import joblib
import numpy as np

import skad
from skad._atomic import atomic_path
from skad.cli._files import check_output, load_detector, subfolders
from skad.cli._parser import MODELS
from skad.detectors import AutoencoderDetector, Parameters
from skad.inputs import list_images, list_one_folder

_RULES = ("n_sigma", "false_alarm_rate", "contamination")


def fit(args: Namespace) -> None:
    detector = getattr(skad, MODELS[args.model])(verbose=int(not args.quiet))
    detector.set_params(**args.params)
    paths = _normal_images(args.folder, args.all_normal or args.group_by_subfolder)
    roi = [detector.roi] if isinstance(detector.roi, str) else []
    check_output(args.output, paths + roi)
    if roi:  # it may lie among the images
        paths = [path for path in paths if os.path.realpath(path) != os.path.realpath(roi[0])]
    detector.fit(paths, groups=subfolders(paths, args.folder) if args.group_by_subfolder else None)
    _save(detector, args.output)
    if not args.quiet:
        print(
            f"Fitted {type(detector).__name__} on {len(paths):,} images, with a threshold of "
            f"{detector.threshold_:.4g}. Wrote {args.output!r}.\n{_false_alarms(detector)}"
        )


def calibrate(args: Namespace) -> None:
    if args.anomalies and not args.folder:
        raise ValueError("--anomalies needs a FOLDER of normal images too.")
    if args.threshold is not None and not 0 < args.threshold < math.inf:
        raise ValueError(f"--threshold must be a number above 0, not {args.threshold}.")
    detector = load_detector(args.detector)
    normal = _normal_images(args.folder, args.all_normal) if args.folder else []
    anomalies = list_images(args.anomalies) if args.anomalies else []
    check_output(args.output, normal + anomalies)  # it may replace the detector

    if args.params.keys() & _RULES:  # a new rule replaces the saved one
        detector.set_params(**{name: getattr(Parameters, name) for name in _RULES})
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
        print(_false_alarms(detector))


def export(args: Namespace) -> None:
    detector = load_detector(args.detector)
    images = None if args.quantize is None else _normal_images(args.quantize, args.all_normal)
    check_output(args.output, [args.detector, *(images or [])])
    size = (args.input_size,) * 2 if isinstance(args.input_size, int) else args.input_size
    skad.to_onnx(detector, args.output, input_size=size, quantize=images)
    print(f"Wrote {args.output!r}.")


def _normal_images(folder: str, all_normal: bool) -> list[str]:
    remedy = "Name the folder of normal images, or add --all-normal if all are normal."
    return list_images(folder) if all_normal else list_one_folder(folder, remedy)


def _save(detector: AutoencoderDetector, path: str) -> None:
    with atomic_path(path) as scratch:
        # The progress bars were for this command, not for the program that loads the file.
        joblib.dump(detector.set_params(verbose=0), scratch)


def _take_best_f1(detector: AutoencoderDetector, normal: list[str], anomalies: list[str]) -> None:
    if not set(map(os.path.realpath, normal)).isdisjoint(map(os.path.realpath, anomalies)):
        raise ValueError("FOLDER and --anomalies have images in common.")
    own_label = detector.normal_label  # one fitted in Python may know its normal class by any name
    y = [1] * len(normal) + [-1] * len(anomalies)
    detector.set_params(normal_label=1).calibrate(normal + anomalies, y, best_f1=True)
    detector.set_params(normal_label=own_label)


def _false_alarms(detector: AutoencoderDetector) -> str:
    reference = detector._reference
    if not reference.unseen:
        return (
            "The false-alarm rate is unknown, and may be high: the threshold comes from training "
            "errors, which run low. Run 'skad calibrate' on other normal images."
        )
    rate, low, high = detector._threshold.false_alarm_rate(reference.errors)
    caveat = " Any anomalies among those count too, so expect fewer."
    return (
        f"Expect about {_percent(rate)} false alarms (95% interval: {_percent(low)} to "
        f"{_percent(high)}), going by {len(reference.errors):,} images scored as unseen."
    ) + (caveat if detector.contamination else "")


def _percent(share: float) -> str:
    return np.format_float_positional(100 * share, 2, fractional=False, trim="-") + "%"
