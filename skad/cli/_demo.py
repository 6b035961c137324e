"""`skad demo`."""

from argparse import Namespace
from dataclasses import replace

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from skad.cli._files import check_output
from skad.cli._measuring import measure
from skad.cli._report import write_report
from skad.cli._results import Results
from skad.cli._wording import share
from skad.detectors import ACBAutoencoder, MultiHypothesisAE, SparseCAEDetector


def demo(args: Namespace) -> None:
    check_output(args.report)
    digits = load_digits()
    train, test = train_test_split(
        np.arange(len(digits.target)), test_size=1 / 3, stratify=digits.target, random_state=0
    )
    zeros, unseen = digits.images[train[digits.target[train] == 0]], digits.images[test]
    names = [f"digit {digits.target[row]}, row {row}" for row in test]
    classes = [f"digit {digit}" for digit in digits.target[test]]
    print(f"Learning the digit 0 from {len(zeros)} images, then scoring {len(test)} unseen digits.")
    print(f"\n{'Detector':<20}{'AUC':>6}{'False alarms':>20}{'Detections':>20}", flush=True)
    runs = []
    for model in (SparseCAEDetector, ACBAutoencoder, MultiHypothesisAE):
        detector = model(random_state=0).fit(zeros)
        found = measure(detector._fitted(), detector._samples(unseen))
        results = Results.of(detector, unseen, names, found)
        results = replace(results, classes=classes, normal="digit 0")
        results.drift = results.drift_in(found)
        alarms = share(results.flags[results.is_normal])
        detections = share(results.flags[results.is_anomaly])
        print(f"{model.__name__:<20}{results.auc:>6.3f}{alarms:>20}{detections:>20}", flush=True)
        runs.append(results)
    write_report(runs[0], "scikit-learn's digits", args.report)
    print(f"\nOpen {args.report!r} to see what the first of them flagged, and why.")
