"""Speed against stock skorch, on the default device, and the memory of `fit`."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.baseline import Baseline
from benchmarks.common import (
    Row,
    data_folder,
    in_new_process,
    peak_megabytes,
    race,
    resumable,
    show,
)
from benchmarks.data import ham10000, mnist, table
from skad import ACBAutoencoder, CAEDetector

DEVICE = str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
DEVICE = torch.cuda.get_device_name() if DEVICE == "cuda" else DEVICE  # results are kept by it
EPOCHS = {"28×28": 6, "128×128": 4, "table": 10, "thesis": 3}


def inputs(data: Path, name: str) -> np.ndarray:
    if name == "28×28":
        return mnist(data, 1).train
    return (
        table(data, "5_campaign", 0).train if name == "table" else ham10000(data, "train").X[:2000]
    )


@resumable
def against_baseline(data: Path, name: str, device: str) -> list[Row]:
    X = inputs(data, name)
    params = {"max_epochs": EPOCHS[name], "validation_fraction": 0.2, "random_state": 0}
    params["pooling"] = "mean"  # one network, as in the baseline
    if name == "thesis":
        params["preset"] = "thesis"
    ours = {"CAE": CAEDetector(**params).fit(X)}
    if name not in ("table", "thesis"):
        ours["ACB"] = ACBAutoencoder(**params).fit(X)
        ours["CAE, float32"] = CAEDetector(precision="float32", **params).fit(X)
    models = {(kind, "skad"): detector for kind, detector in ours.items()}
    models |= {(kind, "baseline"): Baseline(detector) for kind, detector in ours.items()}
    jobs = {  # what to call, how often in a turn, and how many turns
        "fit": (lambda m: m.fit(X), 1, 3 if name == "128×128" else 7),
        "score all": (lambda m: m.score_samples(X), 1, 5),
        "score one": (lambda m: m.score_samples(X[:1]), 50, 7),
    }
    rows = []
    for job, (call, calls, turns) in jobs.items():
        runners = {" ".join(key): partial(call, model) for key, model in models.items()}
        seconds = race(turns, calls, **runners)
        for kind, detector in ours.items():
            mine, theirs = seconds[f"{kind} skad"], seconds[f"{kind} baseline"]
            with FlopCounterMode(display=False) as counter:
                detector.score_samples(X[:1])
            row = {"input": name, "job": job, "detector": kind, "skad, ms": 1000 * mine}
            row |= {"baseline, ms": 1000 * theirs, "speed-up": theirs / mine}
            row |= {"time / CAE's": mine / seconds["CAE skad"]}
            rows.append(row | {"MFLOP to score one": counter.get_total_flops() / 1e6})
    return rows


def memory_beyond_input(n_images: int) -> Row:
    X = np.empty((n_images, 128, 128, 3), np.uint8)
    X[:] = np.random.default_rng(0).integers(256, size=X.shape[1:])
    X[:, 0, 0, 0] = np.arange(n_images) % 256
    ACBAutoencoder(max_epochs=1, pooling="mean").fit(X)
    return {"images": n_images, "peak MB beyond the input": peak_megabytes() - X.nbytes / 2**20}


@resumable
def memory(n_images: int, device: str) -> Row:
    return in_new_process(memory_beyond_input, n_images)


if __name__ == "__main__":
    data = data_folder(__doc__)
    names = [name for name in EPOCHS if name != "thesis" or DEVICE != "cpu"]  # an hour on a CPU
    rows = [row for name in names for row in against_baseline(data, name, DEVICE)]
    show(f"Against stock skorch, on {DEVICE}", rows, digits=2)
    show("Memory of fit", [memory(n, DEVICE) for n in (2000, 20_000)], digits=0)
