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


def test_collinear_columns_stay_global_and_untested():
    data = make_case(4, [150] * 40).data
    data = data.assign(same=2.0, twice=2 * data.x2 - data.z, t=np.arange(len(data)) % 3)
    data.loc[7, "x1"] = -9999
    full, plain = (
        mtl.heterogeneity(mtl.summarize(data, f"y ~ z + x2 + t + {more} + (x1 | unit)"))
        for more in ("same + twice + factor(t)", "I(t == 1)")
    )
    assert full.table.index[full.table.p_value.isna()].tolist() == ["same", "twice", "factor(t)"]
    assert full.table.heterogeneous["z"]
    assert full.table.sd["z"] == pytest.approx(plain.table.sd["z"], rel=0.01)
    assert len(full.unit_coefs) == 39
