"""`skad calibrate`."""

import os
from argparse import Namespace

from skad.cli._files import check_output, load_detector, normal_images, save_detector
from skad.detectors import AutoencoderDetector, Parameters
from skad.inputs import list_images

_RULES = ("n_sigma", "false_alarm_rate", "contamination")


def run(args: Namespace) -> None:
    if args.anomalies and not args.folder:
        raise ValueError("--anomalies needs a FOLDER of normal images too.")
    detector = load_detector(args.detector)
    normal = normal_images(args.folder, args.all_normal) if args.folder else []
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
    save_detector(detector, args.output)
    if not args.quiet:
        print(f"Threshold {detector.threshold_:.4g}, was {before:.4g}. Wrote {args.output!r}.")


def _take_best_f1(detector: AutoencoderDetector, normal: list[str], anomalies: list[str]) -> None:
    if not set(map(os.path.realpath, normal)).isdisjoint(map(os.path.realpath, anomalies)):
        raise ValueError("FOLDER and --anomalies have images in common.")
    own_label = detector.normal_label  # one fitted in Python may know its normal class by any name
    y = [1] * len(normal) + [-1] * len(anomalies)
    detector.set_params(normal_label=1).calibrate(normal + anomalies, y, best_f1=True)
    detector.set_params(normal_label=own_label)
