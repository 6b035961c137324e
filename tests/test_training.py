import pickle
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from skorch import NeuralNet
from skorch.callbacks import (
    Callback,
    Checkpoint,
    EarlyStopping,
    Freezer,
    GradientNormClipping,
    LoadInitState,
    LRScheduler,
    PrintLog,
    ProgressBar,
)

from skad import CAEDetector, MultiHypothesisAE, SparseCAEDetector, VAEDetector
from skad.training import pick_device
from tests.data import QUICK, parts, rows, small_backbone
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
    detector = CAEDetector(warm_start=True, max_epochs=5, callbacks=[spy], random_state=0)
    detector.set_params(validation_fraction=0.2)
    detector.fit(table, np.zeros(len(table), int))
    first = detector.threshold_, detector.anomaly_score(table).mean()
    more = np.concatenate([table, rows(60, seed=1)])[::-1].copy()
    detector.set_params(max_epochs=100).fit(more)
    assert detector.history_[:, "epoch"] == list(range(1, 106))
    assert detector.threshold_ != first[0]
    assert detector.anomaly_score(table).mean() < first[1]
    assert set(detector.predict(more * 2)) == {0, 1}
    unseen = detector.anomaly_score(more[~spy.covers(detector, more)])
    assert detector.p_values(more[:1] + 99) == 1 / (len(unseen) + 1)
    assert np.median(unseen) * 0.8 < detector.error_mean_ <= unseen.mean() * 1.001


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
    detector = SparseCAEDetector(sparsity=0, max_epochs=4, random_state=0).fit(table)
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
    script = """if True:
        import re, numpy, pathlib, skad
        status = pathlib.Path("/proc/self/status")
        peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", status.read_text())[1]) * 1024
        X = numpy.random.default_rng(0).integers(256, size=(8000, 96, 96, 3), dtype="uint8")
        detector = skad.CAEDetector(max_epochs=1, channels=(2,), latent_dim=2, pooling="mean")
        detector.fit(X[:700])
        before = peak()
        detector.fit(X)
        print((peak() - before) / X.nbytes)
    """
    if sys.platform != "linux":
        pytest.skip("reads the peak memory from /proc")
    assert float(subprocess.check_output([sys.executable, "-c", script])) < 0.5


def test_a_warm_start_begins_a_users_schedule_again(table):
    schedule = LRScheduler(torch.optim.lr_scheduler.OneCycleLR, max_lr=0.01, total_steps=4)
    detector = CAEDetector(warm_start=True, max_epochs=3, callbacks=[schedule])
    rates = detector.fit(table).fit(table).history_[:, "event_lr"]
    assert rates[:3] == rates[3:]


def test_bfloat16_is_not_emulated(images, monkeypatch):
    detector = CAEDetector(backbone=small_backbone(), precision="bfloat16", **QUICK).fit(images[:6])
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    assert not pickle.loads(pickle.dumps(detector))._model.scorer.extractor.in_bfloat16
    assert not detector.fit(images[:6]).net_.bfloat16


def test_a_gpu_that_torch_cannot_run_on_is_passed_over(monkeypatch):
    def ones(*args, device=None, real=torch.ones, **kwargs):
        if str(device).startswith("cuda"):
            raise RuntimeError("no kernel image is available")
        return real(*args, device=device, **kwargs)

    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 100)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 99)
    monkeypatch.setattr(torch, "ones", ones)
    with pytest.warns(UserWarning, match="cannot run on cuda:99"):
        assert pick_device("auto", needs_float64=False, strict=True).type == "cpu"


@pytest.mark.parametrize("shape", [(6,), (3, 24, 24), (3, 48, 48)])
def test_the_net_predicts_before_and_after_saving(shape):
    X = rows(30) if len(shape) == 1 else parts(30, shape[1:])
    detector = MultiHypothesisAE(**QUICK).fit(X)
    batch = np.random.default_rng(0).normal(size=(5, *shape))
    reconstruction, code = detector.net_.forward(batch)
    assert (reconstruction.shape, len(code)) == (batch.shape, 5)
    loaded = pickle.loads(pickle.dumps(detector))
    for net in (detector.net_, loaded.net_):
        assert_allclose(net.predict(batch.astype(np.float32)), reconstruction, atol=1e-5)


def test_a_checkpoint_in_safetensors_restores_the_best_weights(tmp_path):
    from safetensors.torch import load_file

    checkpoint = Checkpoint(
        dirname=tmp_path, f_optimizer=None, use_safetensors=True, load_best=True
    )
    detector = CAEDetector(callbacks=[checkpoint], **QUICK).fit(parts(20, (48, 48)))
    torch.testing.assert_close(
        load_file(tmp_path / "params.pt"), dict(detector.net_.module_.state_dict())
    )


class Rates(Callback):
    def __init__(self):
        self.seen = []

    def on_batch_end(self, net, training, **kwargs):
        self.seen += [net.optimizer_.param_groups[0]["lr"]] * training


def test_the_rate_runs_its_course_after_a_loaded_state(table, tmp_path):
    checkpoint, first, second = Checkpoint(dirname=tmp_path, monitor=None), Rates(), Rates()
    CAEDetector(max_epochs=20, callbacks=[checkpoint, first]).fit(table)
    resumed = CAEDetector(max_epochs=20, callbacks=[LoadInitState(checkpoint), second]).fit(table)
    assert len(resumed.history_) == 40
    assert second.seen == first.seen
    assert first.seen[-1] < 0.01 * max(first.seen)


def test_a_freezer_holds_for_its_own_fit_only(table):
    def encoder(detector):
        return torch.cat([p.detach().flatten() for p in detector.net_.module_.encoder.parameters()])

    untrained = encoder(CAEDetector(lr=1e-30, **QUICK).fit(table))
    detector = CAEDetector(callbacks=[Freezer("encoder*")], warm_start=True, **QUICK).fit(table)
    assert encoder(detector).equal(untrained)
    assert not encoder(detector.set_params(callbacks=None).fit(table)).equal(untrained)


def test_early_stopping_gets_held_out_samples_or_an_error(images):
    detector = CAEDetector(preset="thesis", channels=(4, 4), image_size=32, max_epochs=30)
    detector.set_params(callbacks=[EarlyStopping(patience=1, threshold=0.9)])
    assert len(detector.fit(images).history_) == 2
    with pytest.raises(ValueError, match="monitors the held-out loss"):
        detector.set_params(validation_fraction=0).fit(images)


def test_progress_needs_no_console(table, monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    monkeypatch.setattr(sys, "stdout", None)
    assert len(CAEDetector(verbose=1, **QUICK).fit(table).predict(rows(300))) == 300


def test_a_full_temporary_folder_is_named(images, monkeypatch):
    if sys.platform != "linux":
        pytest.skip("needs /dev/full")
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: open("/dev/full", "r+b"))  # noqa: SIM115
    with pytest.raises(OSError, match="TMPDIR") as caught:
        CAEDetector(image_size=16).fit(images)
    assert caught.value.filename == tempfile.gettempdir()


@pytest.mark.parametrize(
    ("params", "X"),
    [
        ({"image_size": 8}, rows(20)),
        ({"roi": np.ones((2, 2))}, rows(20)),
        ({"memory": "cache"}, parts(8)),
        ({"error": "plain", "pooling": "mean", "backbone": small_backbone()}, parts(8)),
    ],
)
def test_a_parameter_without_effect_says_so(params, X):
    with pytest.warns(UserWarning, match=f"^{next(iter(params))} .*no effect"):
        CAEDetector(**params, **QUICK).fit(X)
