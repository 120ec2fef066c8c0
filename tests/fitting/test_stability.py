"""Refits on draws of the units."""

import numpy as np
import pandas as pd
import pytest

import mtl_stream as mtl
from tests.support.fitted import ALPHA, FORMULA, draw

ROWS = draw(n_units=60)


@pytest.fixture(scope="module")
def summaries():
    return mtl.summarize(ROWS, FORMULA)


def sites(theta):
    covariances = np.tile(0.05 * np.eye(2), (len(theta), 1, 1))
    return mtl.from_estimates(pd.DataFrame(theta, columns=["a", "b"]), covariances)


@pytest.mark.parametrize("options", [{}, {"min_subgroup_size": 12}], ids=str)
def test_clear_subgroups_are_always_found(summaries, options):
    calls = []
    found = mtl.stability(summaries, refits=3, progress=lambda *c: calls.append(c), **options)
    assert (found.share, found.counts.to_dict(), found.n_drawn) == (1, {3: 3}, 40)
    assert found.table.to_numpy().tolist() == [[20, 1, 1]] * 3
    assert "100% give 3 subgroups" in repr(found)
    assert list(dict.fromkeys(calls)) == [(done, 3) for done in range(4)]


def test_tiers_of_one_cloud_of_sites_are_unstable_and_the_seed_fixes_the_draws():
    cloud = sites(np.random.default_rng(0).normal(size=(90, 2)))
    assert mtl.stability(cloud, refits=3).counts.to_dict() == {1: 3}
    one, same, other = (mtl.stability(cloud, refits=4, n_subgroups=4, seed=s) for s in (0, 0, 1))
    assert one.table["found"].max() < 1
    assert one.table.equals(same.table)
    assert not one.table.equals(other.table)


def test_a_subgroup_that_the_papers_method_invents_is_shown_up(summaries):
    found = mtl.stability(summaries, refits=3, method="paper")
    assert found.n_subgroups == mtl.fuse(summaries, method="paper").n_subgroups > 3
    assert found.share < 0.5


def test_group_on_holds_in_the_refits():
    rng, place = np.random.default_rng(0), np.arange(120)
    theta = np.c_[9 * (place % 3), 6 * (place % 2)] + rng.normal(0, 0.4, (120, 2))
    found = mtl.stability(sites(theta), refits=3, group_on="b")
    assert found.table.to_numpy().tolist() == [[60, 1, 1]] * 2


@pytest.mark.parametrize("rare", ["a", "z"])
def test_a_draw_may_miss_a_level(rare):
    kind = np.where(ROWS["unit"] == 0, rare, np.where(ROWS.index % 2, "m", "n"))
    summaries = mtl.summarize(ROWS.assign(kind=kind), "y ~ x + kind + (1 + z | unit)")
    assert mtl.stability(summaries, refits=8).counts.to_dict() == {3: 8}


def test_a_refit_that_fails_is_a_miss():
    found = mtl.stability(sites(ALPHA), refits=2, n_subgroups=3, psi=0.1)
    assert (found.share, found.table["found"].tolist()) == (0, [0, 0, 0])
    assert "2 failed, and count as misses: 2 units cannot fill" in repr(found)


@pytest.mark.parametrize(
    "options",
    [{"labels": {}}, {"holdout": 1}, {"lam": 1}, {"refits": 0}, {"seed": -1}, {"progress": True}],
    ids=str,
)
def test_mistakes_are_named(summaries, options):
    with pytest.raises(mtl.MtlError, match=f"(?i){next(iter(options))}"):
        mtl.stability(summaries, **options)
