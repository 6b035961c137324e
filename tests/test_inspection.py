import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from skad import CAEDetector, SparseCAEDetector
from tests.data import QUICK, parts, rows, small_backbone

SIZE = (48, 64)


@pytest.fixture(scope="module")
def detector():
    return SparseCAEDetector(validation_fraction=0.3, random_state=0).fit(parts(60, SIZE))


def scratched(n):
    X = parts(n, SIZE, seed=1)
    X[: n // 2, 30:34, 10:20] += 40
    return X


def test_one_call_gives_what_the_others_do(detector):
    X = scratched(20)
    result = detector.inspect(X)
    assert_allclose(result.scores, detector.anomaly_score(X), rtol=1e-6)
    assert_array_equal(result.labels, detector.predict(X))
    assert_array_equal(result.p_values, detector.p_values(X))
    assert_array_equal(result.maps, detector.anomaly_map(X))
    assert_array_equal(result.masks, detector.defect_mask(X))
    for regions, mask in zip(result.regions[:10], result.masks, strict=False):
        top, left, bottom, right = regions[0].box
        assert top <= 31 < bottom and left <= 15 < right
        assert np.hypot(*np.subtract(regions[0].centroid, (31.5, 14.5))) < 4
        assert sum(region.area for region in regions) == mask.sum()


@pytest.mark.parametrize("strong", [60, 120])
def test_a_stronger_defect_hides_no_other(detector, strong):
    X = parts(10, SIZE, seed=2).astype(int)
    X[:, 36:40, 46:52] += 35
    X[:, 6:14, 6:14] += strong
    masks = detector.defect_mask(X.clip(0, 255).astype(np.uint8))
    assert masks[:, 36:40, 46:52].any((1, 2)).all() and masks[:, 6:14, 6:14].any((1, 2)).all()
    assert masks.mean() < 0.3


@pytest.mark.parametrize("zoom", [2, 3])
def test_the_region_of_interest_holds_at_another_size(zoom):
    roi, X = np.arange(24)[:, None] >= 9, parts(16)
    detector = CAEDetector(roi=roi, **QUICK).fit(X[:12])
    large = X[12:].repeat(zoom, 1).repeat(zoom, 2)
    painted = np.where(roi.repeat(zoom, 0)[..., None], large, 255).astype(np.uint8)
    assert_allclose(detector.anomaly_score(painted), detector.anomaly_score(large), rtol=1e-5)


@pytest.mark.parametrize("share", [0, 0.3, 0.8, 1])
def test_labels_and_masks_agree_wherever_the_threshold_is(detector, share):
    X, moved = scratched(20), pickle.loads(pickle.dumps(detector))
    moved.threshold_ = np.quantile(detector.anomaly_score(X), share)
    result = moved.inspect(X)
    assert_array_equal(result.masks.any((1, 2)), result.labels == -1)
    assert_array_equal(list(map(bool, result.regions)), result.labels == -1)
    assert moved.mask_threshold_ / moved.threshold_ == pytest.approx(
        detector.mask_threshold_ / detector.threshold_
    )


@pytest.mark.parametrize("size", ["input", (24, 32)])
def test_regions_are_in_each_files_own_pixels(detector, size, tmp_path):
    paths = [tmp_path / name for name in ("own.png", "large.png", "empty.png")]
    image = Image.fromarray(scratched(2)[0])
    image.save(paths[0])
    image.resize((192, 144), Image.Resampling.NEAREST).save(paths[1])
    paths[2].touch()
    result = detector.inspect(paths, size, on_unreadable=print)
    assert result.maps[1].shape == ((144, 192) if size == "input" else size)
    assert_allclose(
        result.regions[1][0].centroid, np.multiply(result.regions[0][0].centroid, 3), atol=6
    )
    assert np.isnan([result.scores[2], result.p_values[2]]).all()
    assert (result.labels[2], result.regions[2]) == (-1, [])


def test_a_table_names_the_columns_to_blame():
    detector = CAEDetector(random_state=0).fit(pd.DataFrame(rows(300), columns=list("abcdef")))
    X = pd.DataFrame(rows(5, seed=1) / 2, columns=list("abcdef"))
    X.loc[:2, "c"] += 5
    assert [names[:1] for names in detector.inspect(X).columns] == [["c"]] * 3 + [[]] * 2


@pytest.mark.parametrize("pooling", ["auto", "mean", "peak"])
@pytest.mark.parametrize("backbone", [None, small_backbone()])
@pytest.mark.parametrize("image_size", [(36, 40), SIZE, 100])
def test_nothing_outside_the_region_of_interest_counts(pooling, backbone, image_size):
    roi = np.zeros((12, 16))
    roi[2:9, 3:] = 255
    outside, X = np.kron(roi, np.ones((4, 4))) == 0, parts(8, SIZE)
    changed = X.copy()
    changed[:, outside] = np.random.default_rng(0).integers(256, size=(8, outside.sum(), 3))
    params = {"backbone": backbone, "pooling": pooling, "image_size": image_size, **QUICK}
    fits = [CAEDetector(roi=roi, validation_fraction=0, **params).fit(x) for x in (X, changed)]
    assert fits[0].threshold_ == fits[1].threshold_
    result = pickle.loads(pickle.dumps(fits[0])).inspect(changed)
    assert_array_equal(result.scores, fits[0].anomaly_score(X))
    assert not result.maps[:, outside].any()
    assert result.maps[:, ~outside].any()


def test_a_region_of_interest_from_a_file_and_an_empty_one(images, tmp_path):
    roi = np.tri(24, dtype=np.uint8)
    Image.fromarray(roi).save(tmp_path / "roi.png")
    fits = [CAEDetector(roi=r, **QUICK).fit(images[:8]) for r in (roi, tmp_path / "roi.png")]
    assert fits[0].threshold_ == fits[1].threshold_
    with pytest.raises(ValueError, match="zero everywhere"):
        CAEDetector(roi=0 * roi).fit(images)


def test_a_flash_outside_the_region_makes_no_outlier(images):
    roi, flashed = np.arange(24)[:, None] < 12, images.copy()
    flashed[3, 12:] = 255
    fits = [CAEDetector(roi=roi, **QUICK).fit(X) for X in (images, flashed)]
    assert fits[0].threshold_ == fits[1].threshold_
