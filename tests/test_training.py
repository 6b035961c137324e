import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from sklearn.base import clone
from skorch import NeuralNet
from skorch.callbacks import (
    Checkpoint,
    EarlyStopping,
    GradientNormClipping,
    LRScheduler,
    PrintLog,
    ProgressBar,
)

from skad import CAEDetector, SparseCAEDetector, VAEDetector
from tests.data import QUICK, parts, rows
from tests.spies import Raise, TrainingRows


def test_skorch_callbacks_work(table, tmp_path):
    lines = []
    callbacks = [
        ("schedule", LRScheduler("StepLR", step_size=1, gamma=0.5)),
        Checkpoint(dirname=tmp_path, f_pickle="net.pkl"),
        GradientNormClipping(1.0),
        ProgressBar(),
        PrintLog(sink=lines.append),
        EarlyStopping(patience=2, threshold=0.9, load_best=True, sink=lines.append),
    ]
    detector = CAEDetector(lr=0.004, callbacks=callbacks, verbose=1, random_state=0).fit(table)
    assert isinstance(detector.net_, NeuralNet)
    assert len(detector.history_) == 3
    assert detector.history_[:, "event_lr"] == [0.004, 0.002, 0.001]
    assert "valid_loss" in lines[0]
    assert torch.load(tmp_path / "params.pt").keys() == detector.net_.module_.state_dict().keys()
    assert not hasattr(callbacks[0][1], "lr_scheduler_")


def test_a_failed_write_of_skorchs_checkpoint_is_an_error(table, tmp_path):
    (tmp_path / "params.pt").mkdir()
    with pytest.raises((OSError, RuntimeError), match=r"params\.pt|directory"):
        CAEDetector(callbacks=[Checkpoint(dirname=tmp_path)], **QUICK).fit(table)


def test_only_verbose_shows_progress(table, capsys):
    CAEDetector(**QUICK).fit(table)
    assert capsys.readouterr() == ("", "")
    CAEDetector(verbose=1, **QUICK).fit(table)
    assert "100%" in capsys.readouterr().err


def test_a_warm_start_goes_on_and_keeps_its_held_out_rows(table):
    spy = TrainingRows()
    detector = CAEDetector(warm_start=True, max_epochs=5, callbacks=[spy])
    detector.fit(table, np.zeros(len(table), int))
    first = detector.threshold_, detector.anomaly_score(table).mean()
    more = np.concatenate([table, rows(60, seed=1)])[::-1].copy()
    detector.set_params(max_epochs=100).fit(more)
    assert detector.history_[:, "epoch"] == list(range(1, 106))
    assert detector.threshold_ != first[0]
    assert detector.anomaly_score(table).mean() < first[1]
    assert set(detector.predict(more * 2)) == {0, 1}
    unseen = detector.anomaly_score(more[~spy.covers(detector, more)])
    assert detector.error_mean_ == pytest.approx(unseen.mean())


def test_a_warm_start_refuses_what_it_cannot_do(table):
    detector = CAEDetector(warm_start=True, validation_fraction=0, **QUICK).fit(table)
    with pytest.raises(ValueError, match="already trained"):
        detector.set_params(validation_fraction=0.2).fit(table.astype(np.float32))
    with pytest.raises(ValueError, match="cannot change the network"):
        detector.set_params(validation_fraction=0, latent_dim=3).fit(table)


@pytest.mark.parametrize("warm_start", [False, True])
@pytest.mark.parametrize(
    ("params", "X", "error", "message"),
    [
        ({"callbacks": [Raise(KeyboardInterrupt("now"), 2)]}, rows(50), KeyboardInterrupt, "now"),
        (
            {"callbacks": [EarlyStopping(), Raise(KeyboardInterrupt(), 1)]},
            rows(50),
            KeyboardInterrupt,
            None,
        ),
        ({"lr": 1e4}, rows(50), ValueError, "diverged"),
        ({"lr": 1e30}, rows(50), ValueError, "diverged"),
        ({"sparsity": -1}, rows(50), ValueError, "sparsity"),
        ({"tail": "lower"}, rows(50), ValueError, "tail"),
        ({"channels": (0,)}, rows(50), ValueError, "channels"),
        ({"device": "cuda:99"}, rows(50), ValueError, "not available"),
        ({}, rows(50) * np.nan, ValueError, "NaN"),
        ({}, rows(50)[:0], ValueError, "0 sample"),
    ],
)
def test_a_failed_fit_changes_nothing(params, X, error, message, warm_start):
    table = rows(60, seed=5)
    detector = SparseCAEDetector(max_epochs=4, random_state=0).fit(table)
    before = detector.decision_function(table)
    with pytest.raises(error, match=message):
        detector.set_params(warm_start=warm_start, **params).fit(X)
    assert_array_equal(detector.decision_function(table), before)
    assert len(detector.history_) == 4


def test_a_seed_repeats_under_threads_and_leaves_global_state_alone(images):
    def scores(seed):
        return VAEDetector(max_epochs=4, random_state=seed).fit(images).anomaly_score(images)

    def global_state():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before, expected = global_state(), scores(0)
    with ThreadPoolExecutor(3) as pool:
        same, other, again = pool.map(scores, [0, 1, 0])
    assert_array_equal(same, expected)
    assert_array_equal(again, expected)
    assert not np.allclose(other, expected)
    assert global_state() == before


def test_one_detector_scores_from_several_threads(images):
    detector = VAEDetector(**QUICK).fit(images)
    batches = [images[start:] for start in range(24)]
    with ThreadPoolExecutor(4) as pool:
        for found, batch in zip(pool.map(detector.anomaly_score, batches), batches, strict=True):
            assert_array_equal(found, detector.anomaly_score(batch))


def test_streamed_batches_train_as_resident_ones_do(images, monkeypatch):
    detector = CAEDetector(precision="float32", **QUICK)
    resident = clone(detector).fit(images).anomaly_score(images)
    monkeypatch.setattr("skad.training._batches._RESIDENT_CPU_BYTES", 0)
    np.testing.assert_allclose(detector.fit(images).anomaly_score(images), resident, rtol=1e-4)


def test_fit_makes_no_copy_of_its_images():
    X = np.tile(parts(50, (64, 64)), (60, 1, 1, 1))
    detector = CAEDetector(max_epochs=1, channels=(2,), latent_dim=2).fit(X[:50])
    tracemalloc.start()
    detector.fit(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 3


def test_a_warm_start_begins_a_users_schedule_again(table):
    schedule = LRScheduler(torch.optim.lr_scheduler.OneCycleLR, max_lr=0.01, total_steps=4)
    detector = CAEDetector(warm_start=True, max_epochs=3, callbacks=[schedule])
    rates = detector.fit(table).fit(table).history_[:, "event_lr"]
    assert rates[:3] == rates[3:]


def test_a_card_that_torch_cannot_run_on_is_passed_over(table, monkeypatch):
    def ones(*args, device=None, real=torch.ones, **kwargs):
        if str(device).startswith("cuda"):
            raise RuntimeError("no kernel image is available")
        return real(*args, device=device, **kwargs)

    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 100)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 99)
    monkeypatch.setattr(torch, "ones", ones)
    with pytest.warns(UserWarning, match="cannot run on cuda:99"):
        assert CAEDetector(**QUICK).fit(table).net_.device.type == "cpu"
