import numpy as np
import pandas as pd
import pytest

import mtl_stream as mtl
from mtl_stream.fitting.driver import fit_model
from mtl_stream.fitting.options import FitOptions
from mtl_stream.ipd.supplier import IpdSupplier
from mtl_stream.streaming.passes import Reading

rng = np.random.default_rng(0)
ROWS = pd.DataFrame({"u": np.arange(900) % 30, "t": np.arange(900) // 300, "same": 0.1, "g": "a"})
ROWS["x"], ROWS["w"] = rng.normal(size=(2, 900))
ROWS["twice"] = 2 * ROWS.x - ROWS.t + 3
ROWS["y"] = ROWS.x + rng.normal(size=30)[ROWS.u] + rng.normal(size=900)
ROWS["won"] = ROWS.y > 0
FULL, PLAIN = "~ same + g + t + x + twice + w + (1 | u)", "~ t + x + w + (1 | u)"


@pytest.mark.parametrize(("y", "family"), [("y", "gaussian"), ("won", "binomial")])
def test_the_fit_is_that_of_the_other_columns(tmp_path, y, family):
    full, plain = (mtl.fit(ROWS, y + terms, family=family) for terms in (FULL, PLAIN))
    full.save(tmp_path / "fit.zarr")
    full, new = mtl.load(tmp_path / "fit.zarr"), ROWS.assign(u=ROWS.u + 30)
    pd.testing.assert_frame_equal(full.coef_table(), plain.coef_table())
    np.testing.assert_allclose(full.predict(ROWS, interval=0.9), plain.predict(ROWS, interval=0.9))
    np.testing.assert_allclose(full.with_units(new).unit_coefs, plain.with_units(new).unit_coefs)
    if family == "gaussian":
        np.testing.assert_allclose(full.score(new), plain.score(new))
    found = " ".join(full.findings)
    assert "same is the same in every row" in found
    assert "twice is a linear combination of t, x," in found
    assert "g is 'a' in every row" in found


def test_wild_rows_go_as_well_by_either_method():
    rows = ROWS.assign(w=ROWS.w.mask(ROWS.index == 7, -9999))
    plain = mtl.fit(rows, "y" + PLAIN)
    full = fit_model(IpdSupplier(rows, "y" + FULL, Reading()), FitOptions())
    for fit in (mtl.fit(rows, "y" + FULL), full):
        assert fit.n_dropped == 1
        np.testing.assert_allclose(fit.beta, plain.beta, rtol=1e-5)


def test_the_last_period_goes_beside_units_trends():
    fit = mtl.fit(ROWS, "y ~ t + factor(t) + (1 + t | u)", n_subgroups=1)
    assert fit.beta.index.tolist() == ["factor(t)[1]"]


def test_a_heterogeneous_column_is_not_dropped():
    with pytest.raises(mtl.ModelError, match=r"collinear: 'twice' .* 't', 'x'"):
        mtl.fit(ROWS, "y ~ (1 + t + x + twice | u)")
