import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from sklearn.metrics import roc_auc_score

from skad.metrics import aupro_score, pixel_auc_score

# A defect of one pixel, one of four, and ten normal pixels with the values 1 to 10.
MASK = np.array([[1, 0, 0, 1, 1], [0, 0, 0, 1, 1], [0, 0, 0, 0, 0]])
HEAT = np.array([[9.5, 1, 2, 20, 20], [3, 4, 5, 20, 0], [6, 7, 8, 9, 10]])


def test_values_worked_out_on_paper():
    assert pixel_auc_score([MASK], [HEAT]) == pytest.approx((0.9 + 3 + 0) / 5)
    assert aupro_score([MASK], [HEAT]) == pytest.approx((2 / 3 + 3 / 4) / 2)
    assert aupro_score(MASK * 255, HEAT, max_fpr=1) == pytest.approx((0.9 + 3 / 4) / 2)


def test_perfect_inverted_and_constant_maps():
    maps = [MASK], [-MASK], [MASK * 0]
    assert [pixel_auc_score([MASK], heat) for heat in maps] == pytest.approx([1, 0, 0.5])
    assert [aupro_score([MASK], heat) for heat in maps] == pytest.approx([1, 0, 0.15])


def test_pixels_that_touch_at_a_corner_are_one_defect():
    mask = np.eye(3)
    assert aupro_score([mask, mask[:1]], [mask, -mask[:1]]) == pytest.approx(0.5)


def aupro_by_every_threshold(masks, maps, limit):
    normal = np.concatenate([heat[~mask] for mask, heat in zip(masks, maps, strict=True)])
    defects = []
    for mask, heat in zip(masks, maps, strict=True):
        labels, count = ndimage.label(mask, np.ones((3, 3)))
        defects += [heat[labels == label] for label in range(1, count + 1)]
    levels = [np.inf, *np.unique(np.concatenate([normal, *defects]))[::-1]]
    rates = [(normal >= level).mean() for level in levels]
    overlaps = [np.mean([(own >= level).mean() for own in defects]) for level in levels]
    return np.interp((np.arange(100_000) + 0.5) / 100_000 * limit, rates, overlaps).mean()


@settings(derandomize=True, deadline=None, max_examples=25)
@given(seed=st.integers(0, 999), levels=st.sampled_from([2, 7, 500]), limit=st.floats(0.01, 1))
def test_mixed_sizes_and_ties_follow_the_definitions(seed, levels, limit):
    rng = np.random.default_rng(seed)
    masks = [rng.random(rng.integers(5, 10, 2)) < share for share in (0, 0.2, 0.4)]
    maps = [((rng.random(mask.shape) + mask / 3) * levels).round() for mask in masks]
    expected = roc_auc_score(*(np.concatenate(each, axis=None) for each in (masks, maps)))
    assert pixel_auc_score(masks, maps) == pytest.approx(expected)
    expected = aupro_by_every_threshold(masks, maps, limit)
    assert aupro_score(masks, maps, max_fpr=limit) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("score", [pixel_auc_score, aupro_score])
@pytest.mark.parametrize(
    ("masks", "maps", "words"),
    [
        ([MASK], [HEAT, HEAT], "2 for 1"),
        ([], [], "0 for 0"),
        ([MASK, MASK], [HEAT, HEAT.T], r"Mask 1 has shape \(3, 5\) and its map \(5, 3\)"),
        ([[MASK]], [[HEAT]], "height, width"),
        ([HEAT], [MASK], "masks come first"),
        ([MASK], [HEAT * np.nan], "Map 0 contains NaN"),
        ([MASK * 0], [HEAT], "no defective pixel"),
        ([MASK + 1], [HEAT], "no normal pixel"),
    ],
)
def test_mistakes_are_named(score, masks, maps, words):
    with pytest.raises(ValueError, match=words):
        score(masks, maps)


@pytest.mark.parametrize("limit", [0, 30, np.nan])
def test_the_limit_is_a_rate(limit):
    with pytest.raises(ValueError, match="max_fpr"):
        aupro_score([MASK], [HEAT], max_fpr=limit)
