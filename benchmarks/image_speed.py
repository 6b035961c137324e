"""From files to a fit and to scores: skad and anomalib's peers take turns, on each image set."""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import torch

from benchmarks.common import Row, race, resumable, show, timed
from benchmarks.data import image_sets, image_split
from benchmarks.export import QUANTIZED_ON, run_graph
from benchmarks.peers import AnomalyDINO, PatchCore
from skad import SparseCAEDetector, to_onnx
from skad.training._device import has_bfloat16

N_SCORED = 16


def methods() -> dict[str, Callable]:
    """Makers of each, in float32, and in bfloat16 if the processor has it."""
    precisions = ["float32", *["bfloat16"] * has_bfloat16(torch.device("cpu"))]
    makers: dict[str, Callable] = {"skad, no download": partial(SparseCAEDetector, random_state=0)}
    for precision in precisions:
        makers[f"skad, {precision}"] = partial(
            SparseCAEDetector, backbone="auto", precision=precision, random_state=0
        )
        for peer in (AnomalyDINO, PatchCore):
            makers[f"{peer.__name__}, {precision}"] = partial(peer, precision == "bfloat16")
    return makers


@resumable
def measure(data: Path, name: str) -> list[Row]:
    split = image_split(data, name)
    files = split.test[:N_SCORED]
    fitted, fit_seconds = {}, {}
    for method, make in methods().items():
        fitted[method], fit_seconds[method] = timed(make().fit, split.train)
    runners = {method: partial(model.inspect, files) for method, model in fitted.items()}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "detector.onnx")
        to_onnx(fitted["skad, float32"], path, quantize=split.train[:QUANTIZED_ON])
        session = onnxruntime.InferenceSession(path)
    runners["skad, int8 graph"] = partial(run_graph, session, files)
    return [
        {
            "set": name,
            "images": len(split.train),
            "method": method,
            "fit, s": fit_seconds.get(method, np.nan),
            "score, ms an image": 1000 * seconds / len(files),
        }
        for method, seconds in race(2, 1, **runners).items()
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds mvtec/, defects/ and varied/")
    parser.add_argument("sets", nargs="*", help="default: all")
    args = parser.parse_args()
    names = args.sets or list(image_sets(args.data))
    for make in methods().values():  # imports and downloads are not timed
        make().fit(image_split(args.data, names[0]).train[:5])
    rows = [row for name in names for row in measure(args.data, name)]
    show("Each set", rows, digits=1)
    how = {"fit, s": lambda own: own.sum(min_count=1), "score, ms an image": "mean"}
    totals = pd.DataFrame(rows).groupby("method", sort=False).agg(how)
    show("All sets", totals.reset_index().to_dict("records"), digits=1)
