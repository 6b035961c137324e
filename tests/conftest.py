import os

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

from tests.data import parts, rows

if "PYTEST_XDIST_WORKER" in os.environ:  # each has one core, for its children too
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def digits():
    """Zeros to train on, then other digits and unseen zeros with their +1/-1 labels."""
    data = load_digits()
    zeros = np.flatnonzero(data.target == 0)[:120]
    rest = np.setdiff1d(np.arange(len(data.target)), zeros)
    return data.images[zeros], data.images[rest], np.where(data.target[rest] == 0, 1, -1)


@pytest.fixture
def table():
    return rows(120)


@pytest.fixture
def images():
    return parts(40)
