"""Learning the scaler from the training rows."""

import functools
import math
import operator

import torch

from skad.detectors._plan import Plan
from skad.inputs import InputFormat, Rows, Samples, read_chunks
from skad.nn import Moments, Scaler
from skad.training import Team

# Of images, a sample of the positions of a sample of the images is plenty.
_IMAGES, _POSITIONS = 128, 2**15


def fit_scaler(plan: Plan, form: InputFormat, features: Samples, rows: Rows, team: Team) -> Scaler:
    kind = plan.architecture.kind
    if kind == "pyramid" and plan.scaling == "bounded":
        assert form.values is not None
        low, high = (torch.full(features.shape[:1], float(end)) for end in form.values.nominal)
        return Scaler.bounding(low, high).in_float32()

    step = 1
    if kind != "dense":
        rows = rows[:: max(1, len(rows) // _IMAGES)]
        step = round(len(rows) * math.prod(features.shape[1:]) / _POSITIONS) | 1
        while math.gcd(step, features.shape[2]) > 1:  # or some columns would never be met
            step += 2
    parts = [
        Moments.of(batch.movedim(1, -1).flatten(0, -2)[::step], plan.scaling)
        for batch in read_chunks(features, rows)
    ]
    moments = functools.reduce(operator.add, team.gather(functools.reduce(operator.add, parts)))

    if plan.scaling == "whitened":
        scaler = Scaler.whitening(moments, floor=0.05 if kind == "local" else 0.003)
    elif plan.scaling == "bounded":
        scaler = Scaler.bounding(moments.low, moments.high)
    else:
        scaler = Scaler.standardising(moments)
    # A table's scores must not depend on the batch to 1e-7, which takes float64.
    return scaler if form.is_table else scaler.in_float32()
