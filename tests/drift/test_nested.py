"""A time beside a bar that the units are nested in."""

import numpy as np
import pandas as pd
import pytest

import mtl_stream as mtl
from tests.support.factors import as_family, families
from tests.support.forecasts import in_regions


@pytest.mark.parametrize("n_subgroups", [1, 3])
@pytest.mark.parametrize("further", ["(1 | region)", "(1 | region) + absorb(part)"])
def test_with_nothing_in_time_the_fit_is_the_one_without_it(n_subgroups, further):
    drawn = in_regions(0, n_subgroups=n_subgroups, drift=0.0, shared=0.0)
    rows, formula = drawn.data.eval("part = region // 10"), f"y ~ x + (1 + z | unit) + {further}"
    timed, plain = (mtl.fit(rows, formula, time=time) for time in ("time", None))
    assert timed.n_subgroups == n_subgroups
    found, expected = (
        fit.coef_table().dropna(subset="subgroup").sort_values("estimate") for fit in (timed, plain)
    )
    np.testing.assert_allclose(found.estimate, expected.estimate, atol=0.1)
    np.testing.assert_allclose(found.std_error, expected.std_error, rtol=0.2)


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_regions_take_none_of_the_subgroups_gaps(family, given):
    drawn = in_regions(1)
    drawn = drawn if family == "gaussian" else as_family(drawn, family, 1, scale=0.3, shift=1.5)
    labels = pd.Series(drawn.labels) if given else None
    fit = mtl.fit(drawn.data, drawn.formula, family=family, time="time", labels=labels)
    assert np.ptp(fit.alpha.Intercept) == pytest.approx(np.ptp(drawn.alpha[:, 0]), rel=0.06)


def test_doubt_about_a_family_spoils_no_forecast_and_no_update():
    drawn = families(1, n_subgroups=3)
    rows = drawn.data.assign(time=np.tile(np.arange(10), 600))
    fit = mtl.fit(rows[rows.time < 6], drawn.formula, time="time")
    doubted = fit.membership.max(axis=1).to_numpy() < 0.8
    assert doubted.sum() > 20
    later = rows[(rows.time == 9) & rows.member.isin(fit.units.get_level_values(-1)[doubted])]
    for model in (fit, fit.with_units(rows[rows.time.between(6, 8)])):
        # A member's mean of six rows has an error of 0.2, and the subgroups are 4 apart.
        assert (model.predict(later) - later["mean"]).std() < 0.3
