import socket
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
from numpy.testing import assert_array_equal

from tests.data import parts, rows


def test_two_processes_train_one_detector(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [*launcher, "-m", "tests.distributed_fit", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True, timeout=300)
    (first, read_0), (second, read_1) = (joblib.load(tmp_path / f"{rank}.joblib") for rank in "01")

    assert read_0 == set(range(0, 101, 2))
    assert read_1 - {0} == set(range(1, 101, 2))  # the first item tells images from rows
    images = np.concatenate([parts(50, seed=1), parts(50, seed=2, turned=True)])
    inputs = images, images, rows(20), images, rows(20)
    for one, other, X in zip(first, second, inputs, strict=True):
        assert_array_equal(one.anomaly_score(X), other.anomaly_score(X))
        assert one.threshold_ == other.threshold_
    assert first[0].score(images, np.repeat([1, -1], 50)) > 0.93
    assert (first[2].predict(rows(301)) == -1).sum() in (30, 31)
