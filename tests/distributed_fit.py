"""The script that `test_distributed` starts with torchrun."""

import atexit
import os
import sys
from pathlib import Path

import joblib
import numpy as np
import pytest
import torch
from skorch.callbacks import EarlyStopping, Freezer

from skad import ACBAutoencoder, CAEDetector, SparseCAEDetector
from tests.data import parts, rows


class Watched(torch.utils.data.Dataset):
    def __init__(self, images):
        self.images, self.read = images, set()

    def __len__(self):
        return len(self.images)

    def __getitem__(self, row):
        self.read.add(row)
        return self.images[row]


def fail_if_gloo_still_runs():
    if any("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm")):
        os._exit(1)


if __name__ == "__main__":
    atexit.register(fail_if_gloo_still_runs)  # which runs last
    folder, images = sys.argv[1], Watched(parts(101))
    thesis = {"preset": "thesis", "channels": (4, 4), "image_size": 32, "max_epochs": 2}
    detectors = [
        ACBAutoencoder(max_epochs=40, device="cpu", checkpoint_dir=folder).fit(images),
        CAEDetector(device="cpu", callbacks=[Freezer("encoder*")], **thesis).fit(parts(21)),
        CAEDetector(device="cpu", contamination=0.1, callbacks=[EarlyStopping()]).fit(rows(301)),
        CAEDetector(device="cpu", max_epochs=2).fit(parts(16, (40, 40))),
        SparseCAEDetector(device="cpu").fit(np.where(rows(301, 1) > 2, np.nan, rows(301))),
    ]
    order = np.random.default_rng(int(os.environ["RANK"])).permutation(40)
    for X in (rows(40)[order], list(parts(40)[order]), torch.utils.data.Subset(parts(40), order)):
        with pytest.raises(ValueError, match="same order"):
            CAEDetector(device="cpu").fit(X)
    joblib.dump((detectors, images.read), f"{folder}/{os.environ['RANK']}.joblib")
