"""The defect sets, from files to scores: a detector beside its float and its int8 ONNX graph."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
from PIL import Image
from sklearn.metrics import roc_auc_score

from benchmarks.common import Row, resumable, show, timed
from benchmarks.data import defect_sets
from skad import SparseCAEDetector, to_onnx
from skad.datasets import load_mvtec

POOLINGS = ("auto", "peak")
QUANTIZED_ON = 16  # training images


def run_graph(session: onnxruntime.InferenceSession, files: list[str]) -> np.ndarray:
    """A score and a label for each file. One at a time, since their sizes may differ."""
    mode = "RGB" if len(session.get_inputs()[0].shape) == 4 else "L"
    images = (np.asarray(Image.open(file).convert(mode), np.float32)[None] for file in files)
    return np.hstack([session.run(["anomaly_score", "label"], {"X": X}) for X in images])


@resumable
def measure(data: Path, name: str, pooling: str, most: int | None) -> list[Row]:
    train, test = (load_mvtec(defect_sets(data)[name], subset=s) for s in ("train", "test"))
    chosen = np.random.default_rng(0).permutation(len(test.X))[:most]
    files, y, train = [test.X[at] for at in chosen], test.y[chosen], train.X[:most]
    detector = SparseCAEDetector(backbone="auto", pooling=pooling, random_state=0).fit(train)

    runs, extractor = {}, detector._model.scorer.extractor
    # Float32 is how the same detector scores on a processor without bfloat16.
    for method, in_bfloat16 in (("detector, float32", False), ("detector", extractor.in_bfloat16)):
        extractor.use_bfloat16(in_bfloat16)
        scores, seconds = timed(detector.anomaly_score, files)
        runs[method] = scores, detector.is_anomalous(scores), seconds

    normal = train[:: max(1, len(train) // QUANTIZED_ON)]
    for method, quantize in (("float graph", None), ("int8 graph", normal)):
        with tempfile.TemporaryDirectory() as folder:
            to_onnx(detector, path := Path(folder, "detector.onnx"), quantize=quantize)
            session = onnxruntime.InferenceSession(path)
        run_graph(session, files[:1])
        (scores, labels), seconds = timed(run_graph, session, files)
        runs[method] = scores, labels == -1, seconds
    return [
        {
            "set": name,
            "pooling": pooling,
            "method": method,
            "AUC": roc_auc_score(-y, scores),
            "false alarms": flagged[y == 1].mean(),
            "found": flagged[y == -1].mean(),
            "largest difference from float32": abs(scores / runs["detector, float32"][0] - 1).max(),
            "score, s": seconds,
            "images a second": len(files) / seconds,
        }
        for method, (scores, flagged, seconds) in runs.items()
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds mvtec/ and defects/")
    parser.add_argument("sets", nargs="*", help="default: all")
    parser.add_argument("--pooling", nargs="+", choices=POOLINGS, default=POOLINGS)
    parser.add_argument("--most", type=int, help="training images, and as many test images")
    args = parser.parse_args()
    names = args.sets or defect_sets(args.data)
    rows = [r for p in args.pooling for n in names for r in measure(args.data, n, p, args.most)]
    show("Each set", rows, digits=4)
    totals = dict.fromkeys(["AUC", "false alarms", "found"], "mean")
    totals |= {"largest difference from float32": "max", "score, s": "sum"}
    means = pd.DataFrame(rows).groupby(["pooling", "method"], sort=False).agg(totals)
    show("All sets", means.reset_index().to_dict("records"), digits=4)
