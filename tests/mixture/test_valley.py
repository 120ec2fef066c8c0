"""The test for a valley, against scikit-learn's isotonic regression and known densities."""

import numpy as np
import pytest
from scipy.special import xlogy
from sklearn.isotonic import isotonic_regression

from mtl_stream.mixture.valley import CELLS, _one_mode, _rising, find_valley

EVERYWHERE = np.array([-np.inf, np.inf])


def counts(seed):
    rng = np.random.default_rng(seed)
    return rng.poisson(rng.gamma(1, 4, 30)) * 1.0


@pytest.mark.parametrize("seed", range(5))
def test_the_rising_fit_is_isotonic_regression(seed):
    seen, fitted, scores = counts(seed), np.empty(30), np.empty(31)
    _rising(seen, fitted, scores)
    np.testing.assert_allclose(fitted, isotonic_regression(seen))
    starts = [xlogy(seen[:end], isotonic_regression(seen[:end])).sum() for end in range(1, 31)]
    np.testing.assert_allclose(scores[1:], starts, atol=1e-9)


@pytest.mark.parametrize("seed", range(5))
def test_one_mode_is_the_best_of_every_place_for_it(seed):
    seen, fitted = counts(seed), np.empty(30)
    _one_mode(seen, fitted)
    fits = [
        np.r_[isotonic_regression(seen[:at]), isotonic_regression(seen[at:], increasing=False)]
        for at in range(1, 30)
    ]
    assert xlogy(seen, fitted).sum() == pytest.approx(max(xlogy(seen, f).sum() for f in fits))


def valley(true, noise=0.0):
    seen = true + np.sqrt(noise) * np.random.default_rng(1).normal(size=len(true))
    return find_valley(seen, np.full(len(true), noise), EVERYWHERE, CELLS // 2, 0.5)


@pytest.mark.parametrize("noise", [0.0, 4.0])
def test_one_peak_gives_no_more_than_chance(noise):
    rng = np.random.default_rng(0)
    for true in (rng.normal(24, 6, 600), 8 + rng.gamma(2, 5, 600), rng.uniform(8, 40, 600)):
        assert valley(true, noise)[0] < 8


@pytest.mark.parametrize("noise", [0.0, 4.0])
def test_the_height_is_that_of_the_true_values(noise):
    true = np.random.default_rng(0).normal(np.tile([16, 32], 1500), 4)
    evidence, height = valley(true, noise)
    assert evidence > 50
    assert height == pytest.approx(2 * np.exp(-2), abs=0.1)  # two normals 4 deviations apart


def test_an_empty_window_has_no_valley():
    assert find_valley(np.array([5.0, 40.0]), np.zeros(2), np.array([10, 30]), 24, 0.5) == (0, 1)
