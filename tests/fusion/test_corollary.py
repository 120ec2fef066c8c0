"""Corollary 4.1: fused estimates beat those of any single unit."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

import mtl_stream as mtl
from mtl_stream.datasets import simulate
from tests.support.paper_accuracy import FORMULA, KNOWN, SingleUnits, accuracy


def test_fused_estimates_beat_the_best_unit_and_their_intervals_cover():
    rows = []
    for seed in range(30):
        truth = simulate(n_units=30, rows_per_unit=100, seed=seed)
        summaries = mtl.summarize(truth.data, FORMULA)
        oracle = mtl.fuse(summaries, labels=truth.labels, **KNOWN)
        units = SingleUnits.of(truth)
        rows.append(accuracy(mtl.fuse(summaries), oracle, units, truth))
    results = pd.DataFrame(rows)
    assert results.filter(like="variance_ratio").max().max() < 1
    assert results.filter(like="mse_ratio").mean().max() < 0.25
    # 150 and 270 intervals: the standard error is under 0.02.
    assert results.filter(like="covered").mean().between(0.9, 0.995).all()


def test_single_units_are_the_dense_gls_of_equation_7():
    truth = simulate(n_units=3, rows_per_unit=20)
    units, rows = SingleUnits.of(truth), truth.data.query("unit == 1")
    features, z = rows.filter(regex="^[xz]").to_numpy(), rows.filter(like="z").to_numpy()
    weight = np.linalg.inv(np.eye(20) + 0.3 * z @ z.T)
    covariance = np.linalg.inv(features.T @ weight @ features)
    assert_allclose(units.covariances[1], covariance, atol=1e-10)
    assert_allclose(units.estimates[1], covariance @ features.T @ weight @ rows.y, atol=1e-10)
