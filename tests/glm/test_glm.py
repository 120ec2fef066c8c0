"""Binary and count responses, against glmer, quadrature and simulated truth."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

import mtl_stream as mtl
from mtl_stream.glm import climber, passes
from tests.support import lme4
from tests.support.glm_scenarios import FORMULA, SCENARIOS, Scenario, draw

BINARY = draw(Scenario(("binomial",), 40, 150, 2, 0.0, gap=3.0), 0).data
COUNTS = draw(Scenario(("poisson",), 40, 40, 2, 0.5), 0).data


def same(one, other, tolerance=1e-6):
    assert one.labels.equals(other.labels)
    pd.testing.assert_frame_equal(one.coef_table(), other.coef_table(), atol=tolerance, rtol=0)


@pytest.mark.parametrize("number", [6, 7])
def test_one_subgroup_equals_glmer(tmp_path, number):
    reference = lme4.REFERENCES[number]
    rows = lme4.rows(reference, tmp_path)
    fit = mtl.fit(rows, reference["formula"], family=reference["family"], n_subgroups=1)
    table = lme4.by_lme4_name(fit)
    errors = pd.Series(reference["se"])
    assert set(table.index) == set(errors.index)
    assert ((table.estimate - pd.Series(reference["coef"])) / errors).abs().max() < 0.05
    np.testing.assert_allclose(fit.psi, reference["psi"], rtol=0.1)
    assert fit.loglik == pytest.approx(reference["loglik"], abs=1)


@pytest.mark.parametrize("name", SCENARIOS)
def test_finds_the_true_subgroups(name):
    sample = draw(SCENARIOS[name], 1)
    fit = mtl.fit(sample.data, FORMULA, family=sample.family)
    assert fit.n_subgroups == len(sample.alpha)
    assert adjusted_rand_score(sample.labels, fit.labels) > 0.7
    assert (np.abs(fit.beta - sample.beta) < 3.5 * fit.coef_table().std_error[:2].to_numpy()).all()
    assert fit.n_passes <= 9
    assert (fit.dispersion.get("poisson", 1) > 1) == ("overdispersed" in name)
    assert fit.sigma2 == pytest.approx(4 if "mixed" in name else 1, rel=0.1)


@pytest.fixture(scope="module")
def binary_fit():
    return mtl.fit(BINARY, FORMULA, family="binomial")


def test_every_spelling_of_a_binary_response(binary_fit):
    same(mtl.fit(BINARY.assign(y=BINARY.y == 1), FORMULA, family="binomial"), binary_fit)
    text = BINARY.assign(y=np.where(BINARY.y == 1, "yes", "no")).sort_values("y")
    fit = mtl.fit(text, FORMULA, family="binomial")
    same(fit, binary_fit)
    assert "the response is 'yes'" in fit.summary()
    with pytest.raises(mtl.DataError, match="holds 'No', and the fit knows 'no' and 'yes'"):
        fit.with_units(text[:5].assign(unit=99, y="No"))


def test_grouped_trials_equal_their_rows():
    rows = BINARY.assign(z=1.0 * (BINARY.z > 0), x1=1.0 * (BINARY.x1 > 0))
    grouped = (
        rows.groupby(["unit", "z", "x1"]).y.agg(hits="sum", n="size", rate="mean").reset_index()
    )
    right, options = "~ x1 + (1 + z | unit)", {"family": "binomial", "n_subgroups": 1}
    one_by_one = mtl.fit(rows, f"y {right}", **options)
    counted = mtl.fit(grouped, f"cbind(hits, n - hits) {right}", **options)
    same(counted, mtl.fit(grouped, f"rate {right}", weights="n", **options))
    np.testing.assert_allclose(counted.alpha, one_by_one.alpha, atol=0.005)
    np.testing.assert_allclose(counted.psi, one_by_one.psi, atol=0.01)


def test_an_offset_shifts_the_coefficients():
    plain = mtl.fit(COUNTS, FORMULA, family="poisson")
    exposed = COUNTS.assign(days=np.exp(9 + 0.2 * COUNTS.x1))
    fit = mtl.fit(exposed, f"{FORMULA} + offset(log(days))", family="poisson")
    np.testing.assert_allclose(fit.beta, plain.beta - [0.2, 0], atol=1e-3)
    np.testing.assert_allclose(fit.alpha, plain.alpha - [9, 0], atol=1e-3)
    np.testing.assert_allclose(fit.predict(exposed), plain.predict(COUNTS), rtol=1e-2)
    assert plain.predict(COUNTS).mean() == pytest.approx(COUNTS.y.mean(), rel=0.01)


def test_filters_and_missing_values_drop_rows(binary_fit):
    junk = BINARY[:30].assign(
        y=[np.nan] * 10 + [1.0] * 10 + [7.0] * 10, unit=99, keep=[1] * 20 + [0] * 10
    )
    junk.loc[10:19, "x1"] = np.nan
    fit = mtl.fit(
        pd.concat([junk, BINARY.assign(keep=1)]), FORMULA, family="binomial", where="keep == 1"
    )
    same(fit, binary_fit)
    assert (fit.n_dropped, fit.n_rows) == (20, len(BINARY))


@pytest.mark.parametrize("n_odd", [1, 12])
@pytest.mark.parametrize(
    ("family", "outcome"),
    [("binomial", "0 * z"), ("binomial", "1.0 * (z > 0)"), ("poisson", "0 * z")],
)
def test_units_with_one_outcome_or_separation_stay_finite(family, outcome, n_odd):
    data = BINARY if family == "binomial" else COUNTS
    fit = mtl.fit(
        data.assign(y=data.y.mask(data.unit < n_odd, data.eval(outcome))), FORMULA, family=family
    )
    assert fit.n_units == 40
    assert fit.converged
    assert (fit.unit_coefs.abs() < 1000).all(axis=None)
    assert np.isfinite(fit.coef_table().std_error).all()
    assert fit.labels[:n_odd].nunique() == 1


def test_new_units_are_placed_and_fits_are_saved(tmp_path):
    sample = draw(replace(SCENARIOS["mixed families"], n_units=45, rows=100), 0)
    mtl.fit(sample.data, FORMULA, family=sample.family).save(tmp_path / "fit.zarr")
    fit = mtl.load(tmp_path / "fit.zarr")
    twins = sample.data[sample.data.unit < 3].eval("unit = unit + 100")
    grown = fit.with_units(twins, family={unit + 100: sample.family[unit] for unit in range(3)})
    np.testing.assert_allclose(grown.unit_coefs[45:], fit.unit_coefs[:3], atol=0.01)
    np.testing.assert_allclose(
        grown.predict(twins), fit.predict(sample.data[:300]), rtol=0.03, atol=0.01
    )


@pytest.mark.parametrize(
    "options", [{"method": "paper"}, {"labels": {unit: unit % 2 for unit in range(40)}}]
)
def test_other_groupings_work(options):
    fit = mtl.fit(COUNTS, FORMULA, family="poisson", **options)
    np.testing.assert_allclose(fit.beta, [0.5, -0.3], atol=0.06)
    assert -3000 < fit.loglik < -2000


@pytest.mark.parametrize(
    ("data", "family", "message"),
    [
        (COUNTS, "binomial", "must be 0 or 1 for family binomial"),
        (COUNTS.assign(y=COUNTS.y - 1), "poisson", "holds -1, and must be a whole number"),
        (COUNTS.assign(y=COUNTS.y + 0.5), "poisson", "must be a whole number"),
        (
            COUNTS.assign(y=(COUNTS.y % 3).map("level {}".format)),
            "binomial",
            "must have two values",
        ),
        (COUNTS.assign(y=0), "poisson", "'y' has the same value"),
        (COUNTS, "poison", "Did you mean 'poisson'"),
        (COUNTS, {0: "poisson"}, "no family for unit 1"),
        (COUNTS.assign(y=COUNTS.y + 0.5), "negative_binomial", "must be a whole number"),
    ],
)
def test_bad_responses_are_named(data, family, message):
    with pytest.raises(mtl.MtlError, match=message):
        mtl.fit(data, FORMULA, family=family)


def test_running_out_of_passes_is_reported(monkeypatch):
    monkeypatch.setattr(passes, "_FEW_ROWS", 0)
    monkeypatch.setattr(climber, "MAX_PASSES", 2)
    with pytest.warns(mtl.ConvergenceWarning, match="after 2 passes"):
        assert not mtl.fit(COUNTS, FORMULA, family="poisson").converged
