import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import roc_auc_score
from torch.utils.flop_counter import FlopCounterMode

from skad import ACBAutoencoder, CAEDetector, MultiHypothesisAE, SparseCAEDetector, VAEDetector
from skad.nn import ACB, Dictionary
from tests.data import DETECTORS, QUICK, labelled_rows, parts, rows
from tests.spies import TrainingRows

VARIANTS = [
    *((detector, {"beta": 0.1} if detector is VAEDetector else {}) for detector in DETECTORS),
    (CAEDetector, {"loss": "bce"}),
    (CAEDetector, {"error": "plain"}),
    (MultiHypothesisAE, {"training": "independent", "asymmetric": True, "sparsity": 0.1}),
]


@pytest.mark.filterwarnings("ignore:There is no kernel")
@pytest.mark.parametrize(("detector", "params"), VARIANTS)
@pytest.mark.parametrize("kind", ["table", "images"])
def test_training_is_what_finds_the_anomalies(detector, params, kind, monkeypatch):
    if kind == "table":
        normal, X = rows(300), np.concatenate([rows(100, 1), rows(100, 2, broken=True)])
    else:
        normal, X = parts(80), np.concatenate([parts(100, seed=1), parts(100, seed=2, turned=True)])
    y, params = np.repeat([1, -1], 100), {"validation_fraction": 0, **params}
    trained = detector(max_epochs=60, random_state=0, **params).fit(normal)
    untrained = detector(max_epochs=1, lr=1e-12, random_state=0, **params)
    monkeypatch.setattr(Dictionary, "start_from", lambda *_: None)  # its atoms are its training
    untrained.fit(normal)
    assert roc_auc_score(y, trained.score_samples(X)) > 0.93
    assert roc_auc_score(y, untrained.score_samples(X)) < 0.8


@pytest.mark.parametrize(("latent_dim", "strong"), [("auto", 0.1), (24, 0.6)])
def test_the_code_gets_sparser_as_sparsity_grows(digits, latent_dim, strong):
    def active(**params):
        detector = SparseCAEDetector(max_epochs=100, latent_dim=latent_dim, random_state=0)
        detector.set_params(**params).fit(digits[0])
        return (detector.encode(digits[0]) > 0).mean()

    assert active(sparsity=0) > active(sparsity=0.1) > active(sparsity=0.6) > active(sparsity=3)
    assert 0 < active(sparsity=strong) < 0.25


def test_blocks_train_in_encoder_and_decoder_and_cost_nothing_to_score(images):
    acb, plain = ACBAutoencoder(**QUICK).fit(images), CAEDetector(**QUICK).fit(images)
    for half in (acb.net_.module_.encoder, acb.net_.module_.decoders):
        blocks = [layer for layer in half.modules() if isinstance(layer, ACB)]
        assert blocks
        assert all(block.horizontal.any() and block.vertical.any() for block in blocks)
    counts = []
    for detector in (acb, plain):
        with FlopCounterMode(display=False) as counter:
            detector.score_samples(images)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_blocks_on_a_table_warn_of_image_shape(table):
    with pytest.warns(UserWarning, match="image_shape"):
        ACBAutoencoder(**QUICK).fit(table)


def test_the_winning_decoder_gives_reconstruction_and_score(images):
    detector = MultiHypothesisAE(error="plain", max_epochs=20, random_state=0).fit(images)
    assert len(set(detector.winning_decoder(images))) > 1
    squared = ((detector.reconstruct(images) - images) / 127.5) ** 2
    assert_allclose(squared.mean((1, 2, 3)), detector.anomaly_score(images), rtol=1e-3)


@pytest.mark.parametrize(
    "shape", [(28, 28), (39, 39, 3), (3, 64, 32), (512, 512), (16, 16, 7), (1, 9), (1,), (5,)]
)
def test_outputs_have_the_shape_of_the_input(shape):
    X = np.random.default_rng(0).uniform(size=(20, *shape))
    detector = VAEDetector(validation_fraction=0.25, **QUICK).fit(X)
    assert detector.reconstruct(X).shape == X.shape
    assert detector.encode(X).ndim == 2
    maps = detector.anomaly_map(X)
    assert maps.shape[1:] == tuple(n for n in shape if len(shape) < 3 or n > 7)
    maps = detector.set_params(pooling="mean").fit(X).anomaly_map(X)
    assert_allclose(maps.reshape(20, -1).mean(1), detector.anomaly_score(X), rtol=0.02)


def test_reconstruction_is_in_the_units_of_the_input():
    X = rows(300) * [1, 1e-3, 1e4, 1, 1, 1] + 1e6
    residual = CAEDetector(random_state=0).fit(X).reconstruct(X) - X
    assert (np.abs(residual).mean(0) < 0.2 * X.std(0)).all()


def test_the_map_of_a_table_names_the_column():
    detector = CAEDetector(random_state=0).fit(rows(300))
    X = rows(20, seed=1)
    X[:, 2] += 4
    assert_array_equal(detector.anomaly_map(X).argmax(1), 2)
    assert detector.defect_mask(X)[:, 2].all()


def test_peak_pooling_and_the_mask_find_a_small_defect():
    detector = CAEDetector(pooling="peak", max_epochs=80, random_state=0).fit(parts(100, (48, 48)))
    clean = parts(30, (48, 48), seed=1)
    damaged = clean.copy()
    damaged[:, 30:34, 10:14] += 25
    assert detector.anomaly_score(damaged).min() > detector.anomaly_score(clean).max()
    masks = detector.defect_mask(damaged)
    assert masks[:, 31, 11].all()
    assert masks.mean() < 0.03
    assert detector.defect_mask(clean).any((1, 2)).mean() < 0.3


def test_the_thesis_preset_builds_its_network():
    X = parts(4, (32, 32))
    detector = SparseCAEDetector(preset="thesis", max_epochs=1, precision="float32").fit(X)
    network = detector.net_.module_
    assert 36e6 < sum(p.numel() for p in network.parameters()) < 41e6
    assert detector.image_size_ == (128, 128)
    code = detector.encode(X)
    assert code.shape == (4, 300)
    assert code.min() >= 0
    assert code.max() <= 1
    assert_allclose(detector.error_mean_, detector.anomaly_score(X).mean(), rtol=1e-4)


@pytest.mark.parametrize("detector", DETECTORS)
def test_a_score_does_not_depend_on_its_batch(detector, images):
    fitted = detector(**QUICK).fit(images)
    alone = [fitted.anomaly_score(image[None])[0] for image in images[:5]]
    assert_allclose(alone, fitted.anomaly_score(images)[:5], rtol=1e-4)


def test_awkward_but_valid_input(table, images):
    table[:, 1] = 0.1
    detector = CAEDetector(batch_size=99, **QUICK).fit(table)  # 100 rows train: 99, and one more
    assert np.isfinite(detector.anomaly_score(table)).all()
    assert_array_equal(detector.predict(table[:3] * 1e200), -1)
    blank = np.zeros_like(images)
    detector = CAEDetector(**QUICK).fit(blank)
    assert_array_equal(detector.predict(blank), 1)
    assert_array_equal(detector.predict(images), -1)


def test_torch_modes_of_the_caller_change_nothing(images):
    expected = VAEDetector(**QUICK).fit(images).anomaly_score(images)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert_array_equal(VAEDetector(**QUICK).fit(images).anomaly_score(images), expected)
    torch.set_default_dtype(torch.float64)
    try:
        assert_array_equal(VAEDetector(**QUICK).fit(images).anomaly_score(images), expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_contamination_keeps_anomalies_out_of_the_loss():
    X, _ = labelled_rows(600, 0)
    cluster = rows(30, seed=3) * 0.1 + [2, -2, 2, -2, 2, -2]
    dirty = np.concatenate([X, cluster])
    told = CAEDetector(contamination=0.05, random_state=0).fit(dirty)
    untold = CAEDetector(random_state=0).fit(dirty)
    assert told.anomaly_score(cluster).mean() > 10 * untold.anomaly_score(cluster).mean()
    assert_array_equal(told.predict(cluster), -1)
    assert (told.predict(dirty) == -1).mean() == pytest.approx(0.05, abs=0.002)


def test_large_integers_score_as_the_same_floats():
    X = (rows(100) * 20).astype(np.int64) + 1_700_000_000
    scores = [CAEDetector(**QUICK).fit(table).anomaly_score(table) for table in (X, X / 1)]
    assert_array_equal(*scores)


@pytest.mark.parametrize("constant", [0.001, 0.1, 7])
def test_a_change_in_a_constant_column_shows_in_any_units(constant):
    detector = CAEDetector(random_state=0).fit(np.c_[rows(300), np.full(300, constant)])
    same, changed = (np.c_[rows(100, seed=1), np.full(100, constant * k)] for k in (1, 2))
    assert (detector.predict(same.astype(np.float32)) == 1).mean() > 0.8
    assert (detector.predict(changed) == -1).all()


def test_held_out_rows_have_no_say_in_the_scaling():
    X, spy = np.c_[rows(300), np.full((300, 2), [0.05, -0.05])], TrainingRows()
    params = {"validation_fraction": 0.1, **QUICK}
    usual = CAEDetector(callbacks=[spy], **params).fit(X)
    row, new = (~spy.covers(usual, X)).argmax(), np.ones((1, 8))
    X[row, -1] = 1  # a rare category, centred: it must not lift the threshold either
    assert CAEDetector(**params).fit(X).threshold_ < 1.5 * usual.threshold_
    X[row, -2] = 1
    assert CAEDetector(**params).fit(X).anomaly_score(new) == usual.anomaly_score(new)


def test_an_empty_list_is_called_empty(images):
    with pytest.raises(ValueError, match="0 samples"):
        CAEDetector(**QUICK).fit(images).predict([])
