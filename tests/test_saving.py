import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pytest
import skops.io
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skorch.callbacks import EarlyStopping, LRScheduler

from skad import ACBAutoencoder, CAEDetector, SparseCAEDetector, recipes
from tests.data import QUICK, parts, small_backbone
from tests.saved.write import as_input, normal_samples
from tests.spies import TrainingRows

SAVED = Path(__file__).with_name("saved")


@pytest.mark.parametrize("stem", sorted(path.stem for path in SAVED.glob("*.joblib")))
def test_saved_detectors_of_every_format_open_whole(stem):
    detector, expected = joblib.load(SAVED / f"{stem}.joblib"), np.load(SAVED / f"{stem}.npz")
    kind = stem.partition("-")[2]
    X = as_input(kind, expected["X"])
    # The tolerance between machines, which docs/deploying.md states.
    assert_allclose(detector.anomaly_score(X), expected["anomaly_score"], rtol=1e-4)
    assert_array_equal(detector.predict(X), expected["predict"])
    for method in {"anomaly_map", "p_values", "encode"} & set(expected):
        assert_allclose(getattr(detector, method)(X), expected[method], rtol=1e-3, atol=1e-4)
    assert_allclose(detector.calibrate().threshold_, expected["threshold"])
    assert_array_equal(
        np.array(detector.inspect(X).reasons) != "",
        detector.is_anomalous(expected["anomaly_score"]),
    )
    saved_again = pickle.loads(pickle.dumps(detector))
    assert_array_equal(saved_again.anomaly_score(X), detector.anomaly_score(X))

    epochs = len(detector.history_)
    detector.set_params(warm_start=True, max_epochs=1)
    detector.fit(as_input(kind, normal_samples(kind, 40, seed=9)))
    assert len(detector.history_) == epochs + 1


@pytest.mark.parametrize("kind", ["auto", "edges", "modes"])
def test_retuning_the_recipes_changes_no_saved_score(kind, monkeypatch):
    for name, value in vars(recipes).items():
        if name.isupper() and name != "EDGE_FILTERS" and isinstance(value, int | float):
            monkeypatch.setattr(recipes, name, 2 * value)
    monkeypatch.setattr(recipes, "EDGE_FILTERS", {**recipes.EDGE_FILTERS, "noise_floor": 1})
    for path in SAVED.glob(f"v*-{kind}.joblib"):
        expected = np.load(path.with_suffix(".npz"))
        scores = joblib.load(path).anomaly_score(expected["X"])
        assert_allclose(scores, expected["anomaly_score"], rtol=1e-4)


def test_a_callback_of_the_training_script_is_left_out(table, monkeypatch):
    monkeypatch.setattr(np.testing.assert_, "__module__", "__main__")
    monkeypatch.setattr(sys.modules["__main__"], "assert_", np.testing.assert_, raising=False)
    detector = CAEDetector(**QUICK).fit(table)
    detector.set_params(callbacks=[EarlyStopping(sink=np.testing.assert_)])
    with pytest.warns(UserWarning, match="training script"):
        assert pickle.loads(pickle.dumps(detector)).callbacks is None
    detector.set_params(callbacks=[EarlyStopping(monitor="__main__")])
    assert pickle.loads(pickle.dumps(detector)).callbacks[0].monitor == "__main__"


def test_detector_pipeline_and_search_open_in_a_new_process(table, tmp_path):
    detector = SparseCAEDetector(**QUICK)
    search = GridSearchCV(detector, {"sparsity": [0.1, 1]}, cv=2)
    pipeline = make_pipeline(StandardScaler(), CAEDetector(**QUICK))
    models = [model.fit(table) for model in (detector, pipeline, search)]
    detector.set_params(device="cuda:7")  # as if trained on a GPU that is not there
    joblib.dump((models, table), tmp_path / "in")
    script = (
        "import joblib; models, X = joblib.load('in', mmap_mode='r');"
        "joblib.dump([m.decision_function(X) for m in models], 'out')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_allclose(joblib.load(tmp_path / "out"), [m.decision_function(table) for m in models])


def test_the_file_holds_weights_once_and_no_torch_object(images):
    detector = ACBAutoencoder(**QUICK).fit(images)
    data = pickle.dumps(detector)
    words = {arg for _, arg, _ in pickletools.genops(data) if isinstance(arg, str)}
    assert {w for w in words if w.startswith(("torch", "skorch", "skad"))} == {
        ACBAutoencoder.__module__
    }
    assert len(data) < 1.1 * sum(p.nbytes for p in detector.net_.module_.parameters())
    loaded = pickle.loads(data)
    assert loaded.history_[:, "train_loss"] == loaded.net_.history[:, "train_loss"]
    assert loaded.history_[:, "train_loss"] == detector.history_[:, "train_loss"]


def test_a_users_callback_brings_no_optimiser_along(table):
    detector = CAEDetector(callbacks=[LRScheduler("StepLR", step_size=1)], **QUICK).fit(table)
    assert b"exp_avg" not in pickle.dumps(detector)


def test_a_callback_that_cannot_be_saved_or_found_costs_only_itself(table, monkeypatch, tmp_path):
    scheduler = LRScheduler("LambdaLR", lr_lambda=lambda epoch: 0.9**epoch)
    detector = CAEDetector(callbacks=[scheduler], checkpoint_dir=tmp_path, **QUICK).fit(table)
    with pytest.warns(UserWarning, match="without its callbacks"):
        loaded = pickle.loads(pickle.dumps(detector))
    assert (loaded.callbacks, loaded.checkpoint_dir) == (None, str(tmp_path))

    data = pickle.dumps(detector.set_params(callbacks=[TrainingRows()]))
    assert isinstance(pickle.loads(data).callbacks[0], TrainingRows)
    monkeypatch.delattr("tests.spies.TrainingRows")
    with pytest.warns(UserWarning, match="without its callbacks"):
        assert_array_equal(pickle.loads(data).anomaly_score(table), detector.anomaly_score(table))


def test_a_users_backbone_is_saved_once_and_as_it_was_fitted(images):
    module = small_backbone()
    detector = CAEDetector(backbone=module, image_size=24, **QUICK).fit(images)
    expected = detector.anomaly_score(images)
    assert pickle.dumps(detector).count(module[2].weight.detach().numpy().tobytes()) == 1
    module[2].weight.data.zero_()
    detector.set_params(precision="bfloat16")
    assert_array_equal(pickle.loads(pickle.dumps(detector)).anomaly_score(images), expected)


def test_the_fitted_architecture_is_saved_and_not_the_parameters(images):
    detector = CAEDetector(**QUICK).fit(images)
    expected = detector.decision_function(images)
    detector.set_params(latent_dim=3, pooling="peak", image_size=8, tail="both", error="plain")
    assert_array_equal(pickle.loads(pickle.dumps(detector)).decision_function(images), expected)


def test_a_newer_format_is_refused_by_name(table, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("skad.detectors._storage.FORMAT_VERSION", 99)
        data = pickle.dumps(CAEDetector(**QUICK).fit(table))
    with pytest.raises(ValueError, match=r"format version 99.*Upgrade skad"):
        pickle.loads(data)


def test_skops_sees_all_that_a_file_holds(tmp_path):
    X = parts(20, (40, 40))
    detector = SparseCAEDetector(callbacks=[EarlyStopping(patience=7)], roi=np.tri(8), **QUICK)
    detector.fit(X).set_params(memory=joblib.Memory(tmp_path))
    data = skops.io.dumps(detector)
    assert not any(isinstance(value, bytes) for value in detector.__getstate__().values())
    unknown = skops.io.get_untrusted_types(data=data)
    assert set(unknown) == {f"{SparseCAEDetector.__module__}.SparseCAEDetector", "builtins.print"}
    loaded = skops.io.loads(data, trusted=unknown)
    assert_array_equal(loaded.anomaly_score(X), detector.anomaly_score(X))
    assert (loaded.callbacks[0].patience, loaded.memory) == (7, str(tmp_path))


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("name", ["callbacks", "memory"])
def test_the_pickles_inside_a_version_1_file_run_no_code(name, tmp_path, monkeypatch):
    states = []
    with monkeypatch.context() as patch:
        patch.setattr(CAEDetector, "__setstate__", lambda self, state: states.append(state))
        joblib.load(SAVED / "v1-table.joblib")
    detector = CAEDetector()
    with pytest.warns(UserWarning, match=f"without its {name}"):
        detector.__setstate__({**states[0], name: pickle.dumps(Touches(tmp_path / "ran"))})
    assert not (tmp_path / "ran").exists()

    usual = {"callbacks": [EarlyStopping(patience=7)], "memory": joblib.Memory(tmp_path)}
    detector.__setstate__({**states[0], **{k: pickle.dumps(v) for k, v in usual.items()}})
    assert (detector.callbacks[0].patience, detector.memory) == (7, str(tmp_path))
