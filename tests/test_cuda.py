import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from skad import ACBAutoencoder
from tests.data import DETECTORS, QUICK, parts, rows, small_backbone

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")


def on_the_cpu(detector):
    return pickle.loads(pickle.dumps(detector.set_params(device="cpu")))


@pytest.mark.parametrize("detector", DETECTORS)
@pytest.mark.parametrize("resident", [True, False])
def test_it_learns_on_the_card_and_scores_alike_on_a_cpu(detector, resident, monkeypatch):
    if not resident:
        monkeypatch.setattr("skad.training._batches._RESIDENT_CPU_BYTES", 0)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 0))
    fitted = detector(max_epochs=60, random_state=0).fit(parts(80))
    assert next(fitted.net_.module_.parameters()).is_cuda
    X = np.concatenate([parts(50, seed=1), parts(50, seed=2, turned=True)])
    assert fitted.score(X, np.repeat([1, -1], 50)) > 0.93
    assert_allclose(fitted.anomaly_score(X), on_the_cpu(fitted).anomaly_score(X), rtol=0.01)


@pytest.mark.parametrize("pooling", ["mean", "peak"])
def test_tables_and_backbones(pooling):
    for X, backbone in ((rows(100), None), (parts(40), small_backbone())):
        fitted = ACBAutoencoder(backbone=backbone, pooling=pooling, **QUICK).fit(X)
        maps = fitted.anomaly_map(X)
        assert_allclose(maps, on_the_cpu(fitted).anomaly_map(X), atol=0.01 * maps.max())
