"""The study behind docs/paper.md, and Corollary 4.1."""

import numpy as np
import pages
import pandas as pd
import paper_results
import paper_study
import pytest
from numpy.testing import assert_allclose

import mtl_stream as mtl
from mtl_stream.datasets import simulate


def test_fused_estimates_beat_the_best_unit_and_their_intervals_cover():
    rows = []
    for seed in range(30):
        truth = simulate(n_units=30, rows_per_unit=100, seed=seed)
        summaries = mtl.summarize(truth.data, paper_study.FORMULA)
        oracle = mtl.fuse(summaries, labels=truth.labels, **paper_study.KNOWN)
        units = paper_study.SingleUnits.of(truth)
        rows.append(paper_study.accuracy(mtl.fuse(summaries), oracle, units, truth))
    results = pd.DataFrame(rows)
    assert results.filter(like="variance_ratio").max().max() < 1
    assert results.filter(like="mse_ratio").mean().max() < 0.25
    # 150 and 270 intervals: the standard error is under 0.02.
    assert results.filter(like="covered").mean().between(0.9, 0.995).all()


def test_single_units_are_the_dense_gls_of_equation_7():
    truth = simulate(n_units=3, rows_per_unit=20)
    units, rows = paper_study.SingleUnits.of(truth), truth.data.query("unit == 1")
    features, z = rows.filter(regex="^[xz]").to_numpy(), rows.filter(like="z").to_numpy()
    weight = np.linalg.inv(np.eye(20) + 0.3 * z @ z.T)
    covariance = np.linalg.inv(features.T @ weight @ features)
    assert_allclose(units.covariances[1], covariance, atol=1e-10)
    assert_allclose(units.estimates[1], covariance @ features.T @ weight @ rows.y, atol=1e-10)


def test_a_case_is_studied_once_and_fills_the_page(tmp_path, monkeypatch, capsys):
    results = paper_study.study_case(1, 2, tmp_path)
    assert results.query("method in ['MCP', 'SCAD', 'TLP', 'default']").perfect.tolist() == [1] * 8
    monkeypatch.setattr(paper_study, "study_draw", pytest.fail)
    pd.testing.assert_frame_equal(paper_study.study_case(1, 2, tmp_path), results)

    monkeypatch.setattr(pages, "DOCS", tmp_path)
    (page := tmp_path / "paper.md").write_text("a\n<!-- t -->\nold\n<!-- /t -->\nb\n")
    table = paper_results.recovery_table(results, [1])
    pages.Page(tmp_path, docs=True).table("t", table)
    assert page.read_text() == f"a\n<!-- t -->\n{table}\n<!-- /t -->\nb\n"
    assert "| 1 | MCP | 2, 2 (2, 2) | 1.000 | 1.00 | 2, 2 (2, 2) | 0.998 | 0.99 |" in table
