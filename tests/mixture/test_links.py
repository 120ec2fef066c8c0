import pytest

import mtl_stream as mtl
from tests.support import fitted, panels, shapes


def test_a_tail_joins_its_own_subgroup_and_not_one_beyond():
    sample = shapes.scatter("lognormal", 0, 600, 3)
    fit = mtl.fit(sample.data, panels.FORMULA, group_on="z")
    ranges = fit.unit_estimates.z.groupby(fit.labels).agg(["min", "max"]).sort_values("min")
    assert (ranges["min"].to_numpy()[1:] > ranges["max"].to_numpy()[:-1] - 0.3).all()


def test_an_outlier_is_labelled_with_the_nearest_subgroup():
    fit = mtl.fit(fitted.erratic_rows(), fitted.FORMULA)
    assert fit.labels[fit.outliers].tolist() == [fit.alpha.z.idxmin()]


@pytest.mark.parametrize("seed", range(4))
def test_tiers_of_a_continuum_have_the_least_size(seed):
    rows = shapes.scatter("gamma", seed, 150, 1).data
    fit = mtl.fit(rows, panels.FORMULA, n_subgroups=3, min_subgroup_size=30)
    assert len(fit.sizes) == 3
    assert fit.sizes.min() >= 30
