import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone
from skorch.callbacks import Callback, EarlyStopping, LRScheduler

from skad import SparseCAEDetector, VAEDetector
from tests.data import parts, rows


class Epochs(Callback):
    """Lists the epochs that run, and calls `disaster` within the fourth."""

    seen, disaster = set(), None

    def on_batch_end(self, net, **kwargs):
        Epochs.seen.add(len(net.history))
        if Epochs.disaster and len(net.history) == 4:
            Epochs.disaster()


def fit(folder):
    detector = SparseCAEDetector(max_epochs=6, random_state=0, callbacks=[Epochs()])
    return detector.set_params(checkpoint_dir=folder).fit(parts(100))


def fit_and_die(folder):
    Epochs.disaster = lambda: os.kill(os.getpid(), signal.SIGKILL)
    fit(folder)


def die_while_writing(folder):
    def fsync(descriptor):
        if 4 in Epochs.seen:
            os.ftruncate(descriptor, 100)
            os.kill(os.getpid(), signal.SIGKILL)

    os.fsync = fsync
    fit(folder)


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("death", ["fit_and_die", "die_while_writing"])
def test_a_killed_fit_resumes_to_the_same_detector(death, tmp_path):
    script = f"import sys; from tests.test_resuming import {death}; {death}(sys.argv[1])"
    child = subprocess.run([sys.executable, "-c", script, tmp_path], cwd=Path(__file__).parents[1])
    assert child.returncode == -signal.SIGKILL
    Epochs.seen.clear()
    resumed = fit(tmp_path)
    assert Epochs.seen == {4, 5, 6}
    unbroken, X = fit(None), parts(10, seed=1)
    assert resumed.history_[:, "valid_loss"] == unbroken.history_[:, "valid_loss"]
    assert resumed.threshold_ == unbroken.threshold_
    # A child may have other threads, and so round differently; this process does not.
    assert_array_equal(fit(tmp_path).anomaly_score(X), resumed.anomaly_score(X))


def test_an_unseeded_fit_resumes_with_its_split_schedule_and_patience(table, tmp_path, monkeypatch):
    callbacks = [LRScheduler("ExponentialLR", gamma=0.5), EarlyStopping(threshold=0.99), Epochs()]
    detector = VAEDetector(lr=1e-9, callbacks=callbacks, checkpoint_dir=tmp_path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Epochs, "disaster", interrupt)
        detector.fit(table)
    history = detector.fit(table).history_
    assert history[:, "event_lr"] == [1e-9 / 2**epoch for epoch in range(6)]
    assert history[:, "valid_loss"] == pytest.approx([history[0, "valid_loss"]] * 6, rel=1e-5)


def test_a_resumed_fit_does_not_screen_again(table, tmp_path, monkeypatch):
    detector = VAEDetector(max_epochs=6, contamination=0.1, random_state=0, callbacks=[Epochs()])
    expected = detector.fit(table).anomaly_score(table)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Epochs, "disaster", interrupt)
        detector.set_params(checkpoint_dir=tmp_path).fit(table)
    monkeypatch.delattr("skad.training._trainer.Trainer.untrained")
    assert_array_equal(detector.fit(table).anomaly_score(table), expected)


def test_other_data_or_parameters_start_afresh(table, tmp_path):
    detector = VAEDetector(max_epochs=2, random_state=0, callbacks=[Epochs()])
    detector.set_params(checkpoint_dir=tmp_path).fit(table)
    changed = table.copy()
    changed[77, 3] += 1e-9
    for other, X in ((clone(detector), changed), (clone(detector).set_params(beta=2), table)):
        Epochs.seen.clear()
        other.fit(X)
        assert Epochs.seen == {1, 2}


def test_a_failed_write_is_an_error(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        VAEDetector(checkpoint_dir=tmp_path).fit(rows(50))
    assert not list(tmp_path.iterdir())


def test_a_finished_fit_gives_its_result_again_and_a_diverged_one_its_error(table, tmp_path):
    detector = VAEDetector(max_epochs=3, callbacks=[LRScheduler()], checkpoint_dir=tmp_path)
    assert detector.fit(table).threshold_ == detector.fit(table).threshold_
    for _ in range(2):
        with pytest.raises(ValueError, match="diverged"):
            SparseCAEDetector(sparsity=0, max_epochs=4, lr=100, checkpoint_dir=tmp_path).fit(table)


def halving(epoch):
    return 0.5**epoch


def slow_decay(epoch):
    return 0.9**epoch


@pytest.mark.filterwarnings("ignore:A callback holds")
def test_schedules_that_differ_only_in_a_function_share_no_checkpoint(table, tmp_path):
    def fit_with(function):
        Epochs.seen.clear()
        callbacks = [LRScheduler("LambdaLR", lr_lambda=function), Epochs()]
        detector = VAEDetector(max_epochs=2, lr=0.01, callbacks=callbacks, checkpoint_dir=tmp_path)
        return detector.fit(table).history_[-1, "event_lr"]

    for function in (halving, slow_decay, lambda epoch: 0.7**epoch, lambda epoch: 0.8**epoch):
        assert fit_with(function) == 0.01 * function(1)
    assert (fit_with(halving), Epochs.seen) == (0.005, set())  # it has nothing left to do
    with pytest.warns(UserWarning, match="cannot be resumed"):
        fit_with(lambda epoch: 0.7**epoch)
