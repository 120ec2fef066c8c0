"""The choice of the features that vary between units."""

import numpy as np
import pytest

import mtl_stream as mtl
from tests.support.dense import make_case


def test_heterogeneity_finds_the_terms_that_vary():
    data = make_case(4, [150] * 40).data.rename(columns={"unit": "the unit"})
    data["size"] = np.sqrt(data["the unit"])
    found = mtl.heterogeneity(mtl.summarize(data, "y ~ z + x2 + size + (x1 | `the unit`)"))
    assert found.formula == "y ~ x1 + x2 + size + (1 + z | `the unit`)"
    assert found.table.sd["z"] == pytest.approx(np.sqrt(1.5**2 + 0.2), rel=0.15)
    assert found.table.p_value["z"] < 1e-10
    assert np.isnan(found.table.p_value["size"])
    assert list(found.unit_coefs) == ["Intercept", "x1", "z", "x2"]


@pytest.mark.parametrize(("first", "limit"), [(1895, 1.002), (1996, 0.985), (1999, 0.85)])
def test_climate_predictions_against_a_regression_for_each_division(climate, first, limit):
    features = ["summer", "fall", "winter", "pdsi", "phdi", "pcpn", "zndx"]
    train, test = (
        climate[climate.year.between(first, 2000)],
        climate[climate.year.between(2001, 2016)],
    )
    squares = 0
    for (_, past), (_, future) in zip(
        train.groupby("division"), test.groupby("division"), strict=True
    ):
        coefficients = np.linalg.lstsq(past[features].assign(one=1).to_numpy(float), past.tavg)[0]
        squares += ((future.tavg - future[features].assign(one=1) @ coefficients) ** 2).sum()
    summaries = mtl.summarize(train, f"tavg ~ {' + '.join(features)} + (1 | division)")
    fit = mtl.fuse(summaries, formula=mtl.heterogeneity(summaries).formula)
    assert np.mean((fit.predict(test) - test.tavg) ** 2) <= limit**2 * squares / len(test)
