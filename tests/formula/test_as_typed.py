import numpy as np
import pandas as pd
import pytest

import mtl_stream as mtl

rng = np.random.default_rng(0)
ROWS = pd.DataFrame({"u": np.arange(400) % 20, "t": rng.integers(4, size=400)})
ROWS["x"] = rng.normal(size=400)
ROWS["y"] = ROWS.x + ROWS.t**2 + rng.normal(size=20)[ROWS.u] + rng.normal(size=400)
MORE = ROWS.assign(date=pd.Timestamp("1970-01-11") + pd.to_timedelta(ROWS.t, "D"), आयु=ROWS.x)


def beta(terms, data=MORE):
    return mtl.fit(data, f"y ~ {terms} + (1 | u)", n_subgroups=1, noise="common").beta


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ("आयु", "x"),
        ("date + date:x", "t + I((t + 10) * x)"),
        ("poly(t, degree = 2, raw = T)", "t + I(t^2)"),
        ("poly(t, 2, raw=TRUE) / x", "t + I(t^2) + t:x + I(t^2):x"),
        ("relevel(factor(t), ref = '2')", "I(t == 0) + I(t == 1) + I(t == 3)"),
        ("C(t, Treatment(reference=2))", "I(t == 0) + I(t == 1) + I(t == 3)"),
        ("C(t, Treatment)", "factor(t)"),
        (". - date - आयु", "t + x"),
    ],
)
def test_a_term_has_the_coefficients_of_its_plain_spelling(typed, plain):
    np.testing.assert_allclose(beta(typed), beta(plain), rtol=1e-5)


def test_a_date_is_a_trend_in_every_format(tmp_path):
    MORE.to_csv(tmp_path / "rows.csv", index=False)
    MORE.to_parquet(tmp_path / "rows.parquet")
    store = mtl.convert(MORE, tmp_path / "rows.zarr")
    grid = MORE.drop_duplicates(["u", "date"]).set_index(["u", "date"])[["y"]]
    for data in (tmp_path / "rows.csv", tmp_path / "rows.parquet", store, grid.to_xarray()):
        assert mtl.summarize(data, "y ~ date + (1 | u)").design().common == ("date",)


def test_the_dot_is_spelt_out_and_leaves_the_weights():
    summaries = mtl.summarize(ROWS.assign(w=2.0), "y ~ . + (1 | u)", weights="w")
    assert summaries.formula == "y ~ (t + x) + (1 | u)"


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("relevel(factor(t), ref = 9)", "reference '9', which no row"),
        ("C(t, Sum)", "treatment coding"),
        ("poly(t, power = 2)", "takes x, degree"),
        ("I(t = 2)", "compare with =="),
    ],
)
def test_a_mistaken_argument_is_named(terms, message):
    with pytest.raises(mtl.MtlError, match=message):
        beta(terms)
