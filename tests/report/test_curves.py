"""The curves are what `predict` gives, with the other features at their means."""

import io

import numpy as np
import pandas as pd
import pytest

import mtl_stream as mtl
from tests.support.fitted import FORMULA, draw

ROWS = draw().assign(
    t=lambda rows: np.exp(rows.z / 3), g=lambda rows: np.where(rows.x > 0, "a", "b")
)
THIRDS = {unit: unit % 3 for unit in range(45)}


def lines(figure):
    figure.savefig(io.BytesIO(), dpi=20)
    return [line.get_xydata().T for line in figure.axes[0].lines]


@pytest.mark.parametrize(
    ("formula", "over"),
    [
        ("y ~ x + (1 + t | unit)", None),
        ("y ~ x + (ns(t, 2) | unit)", None),
        ("y ~ x + poly(t, 2) + (1 + t | unit)", None),
        ("y ~ x * scale(t) + I(t^2) + (scale(t) | unit)", None),
        ("y ~ x + (log(t) | unit)", (0.5, 2)),
    ],
)
def test_curves_are_the_predictions(formula, over):
    fit = mtl.fit(ROWS, formula, labels=THIRDS)
    drawn = lines(fit.plot.curves("t" if over else None, over=over))
    assert len(drawn) == 3
    for unit, (t, y) in enumerate(drawn):
        rows = pd.DataFrame({"unit": unit, "t": t, "x": ROWS.x.mean()})
        np.testing.assert_allclose(y, fit.predict(rows, level="subgroup"), atol=1e-8)
        assert ROWS.t.between(t[0], t[-1]).mean() > 0.85
        assert np.ptp(t) < np.ptp(ROWS.t)


def test_categories_and_absorbed_terms_are_averaged():
    rows = ROWS.assign(day=ROWS.index % 5)
    fit = mtl.fit(rows, "y ~ g * z + absorb(day) + (z | unit)", labels=THIRDS)
    z, y = lines(fit.plot.curves())[1]
    expected = sum(
        share
        / 5
        * fit.predict(pd.DataFrame({"unit": 1, "z": z, "g": g, "day": day}), level="subgroup")
        for g, share in rows.g.value_counts(normalize=True).items()
        for day in range(5)
    )
    np.testing.assert_allclose(y, expected)


def test_a_band_is_the_interval_of_the_coefficients():
    fit = mtl.fit(ROWS, "y ~ (z | unit)", labels=THIRDS)
    band = fit.plot.curves(over=(0, 1), level=0.8).axes[0].collections[0].get_paths()[0].vertices
    at_zero = band[band[:, 0] == 0, 1]
    row = fit.coef_table(level=0.8).iloc[0]
    np.testing.assert_allclose([at_zero.min(), at_zero.max()], [row.ci_low, row.ci_high], atol=0.01)


def test_a_curve_stops_where_its_subgroup_does():
    rows = ROWS.assign(t=ROWS.groupby("unit").cumcount() * np.where(ROWS.unit % 3, 1, 0.3))
    for formula in ("y ~ (t | unit)", "y ~ ns(t, 3) + (1 | unit)"):
        short, long, _ = lines(mtl.fit(rows, formula, labels=THIRDS).plot.curves())
        assert [short[0, 0], short[0, -1], long[0, -1]] == pytest.approx(
            [0, 5.7, 19], rel=0.1, abs=1
        )


def test_counts_are_on_either_scale():
    rows = ROWS.assign(y=np.random.default_rng(0).poisson(np.exp(ROWS.y / 4)))
    fit = mtl.fit(rows, FORMULA, family="poisson", labels=THIRDS)
    (z, mean), (_, eta) = (lines(fit.plot.curves(scale=s))[0] for s in ("response", "link"))
    expected = fit.alpha.Intercept[0] + fit.alpha.z[0] * z + fit.beta.x * rows.x.mean()
    np.testing.assert_allclose([eta, np.log(mean)], [expected, expected])


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ g + (1 | unit)", {}, "no numeric feature"),
        ("y ~ g + (z | unit)", {"features": "g"}, "no numeric feature 'g'"),
        ("y ~ (log(t) | unit)", {"features": "t"}, "over="),
        ("y ~ (z | unit)", {"over": (1, 0)}, "two rising numbers"),
        ("y ~ x + (z | unit)", {"features": ["x", "z"], "over": (0, 1)}, "one feature"),
        ("y ~ I(x * z) + (z | unit)", {}, "no one curve"),
        ("y ~ x:z + (z | unit)", {}, "x is no term of its own"),
    ],
)
def test_refusals(formula, options, message):
    with pytest.raises(mtl.ModelError, match=message):
        mtl.fit(ROWS, formula, n_subgroups=1).plot.curves(**options)
