"""Further factors against dense algebra, lme4, pyfixest's figures and simulated truth."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize

import mtl_stream as mtl
from mtl_stream.further import blocks
from tests.support import factors, lme4, public

ONE = {"n_subgroups": 1, "noise": "common"}


def small(seed, n=420):
    """Cells of several rows, weights, a unit of one row, and two subgroups."""
    rng = np.random.default_rng(seed)
    d = pd.DataFrame(
        {name: rng.integers(k, size=n) for name, k in {"u": 24, "a": 7, "b": 5}.items()}
    )
    d.loc[0, "u"] = 24
    d["x"], d["z"], d["s"] = rng.normal(size=(3, n)) + 0.3 * d.a.to_numpy()
    d["w"], d["nest"] = rng.uniform(0.5, 2, n), d.u // 4
    d["y"] = d.x + 3 * (d.u % 2) + rng.normal(size=n) / np.sqrt(d.w)
    for key, slope in (("u", d.z), ("a", d.s), ("b", 0), ("nest", 0)):
        level, tilt = rng.normal(size=(2, 25))[:, d[key]]
        d["y"] += level + 0.5 * tilt * slope
    return d


def by_level(d, key, terms):
    """Return (n, levels * terms) the columns of a bar."""
    values = np.column_stack([np.ones(len(d)) if t == "Intercept" else d[t] for t in terms])
    return (pd.get_dummies(d[key]).to_numpy()[:, :, None] * values[:, None]).reshape(len(d), -1)


def dense(d, fixed, variances, sigma2):
    """Return the coefficients, their covariance, the REML log-likelihood and the BLUPs."""
    parts = {}
    for key, table in variances.items():
        columns = by_level(d, key, table.index)
        parts[key] = columns, np.kron(np.eye(d[key].nunique()), table)
    weight = np.linalg.inv(np.diag(sigma2 / d.w) + sum(z @ g @ z.T for z, g in parts.values()))
    covariance = np.linalg.inv(fixed.T @ weight @ fixed)
    rest = d.y.to_numpy() - fixed @ (coefficients := covariance @ fixed.T @ weight @ d.y)
    deviance = -np.linalg.slogdet(covariance)[1] - np.linalg.slogdet(weight)[1]
    deviance += rest @ weight @ rest + (len(d) - fixed.shape[1]) * np.log(2 * np.pi)
    blups = {key: g @ z.T @ weight @ rest for key, (z, g) in parts.items()}
    return coefficients, covariance, -deviance / 2, blups


def fixed_columns(d, fit):
    """Return the columns of `coef_table`'s rows."""

    def column(term):
        name, _, level = term.partition("[")
        if level:
            return (d[name] == int(level.split("]")[0])) * (d.s if ":" in level else 1)
        return np.ones(len(d)) if term == "Intercept" else d[term]

    inside = lambda s: 1 if pd.isna(s) else fit.labels[d.u].to_numpy() == s  # noqa: E731
    rows = fit.coef_table().itertuples()
    return np.column_stack([column(row.term) * inside(row.subgroup) for row in rows]).astype(float)


FORMULAS = [
    "y ~ x + (1 + z | u) + (1 | a)",
    "y ~ x + (0 + z | u) + (1 + s | a) + (1 | b)",
    "y ~ x + s + (1 + z || u) + (1 + s || a) + (1 | nest)",
    "y ~ x + (1 + z | u) + absorb(a) + (1 | b)",
    "y ~ x + s + (1 | u) + absorb(a) + absorb(b) + absorb(s | a)",
]


@pytest.mark.parametrize("formula", FORMULAS)
@pytest.mark.parametrize("n_subgroups", [1, 2])
def test_dense_algebra(formula, n_subgroups):
    d = small(len(formula))
    labels = {u: u % n_subgroups for u in range(25)}
    fit = mtl.fit(d, formula, weights="w", labels=labels, noise="common")
    fixed, table = fixed_columns(d, fit), fit.coef_table(clustered=False)
    coefficients, covariance, loglik, blups = dense(d, fixed, fit.variances, fit.sigma2)
    np.testing.assert_allclose(table.estimate, coefficients, atol=1e-6)
    np.testing.assert_allclose(table.std_error, np.sqrt(np.diag(covariance)), rtol=1e-5)
    assert fit.loglik == pytest.approx(loglik, abs=1e-6)
    for key, values in blups.items():
        np.testing.assert_allclose(fit.effects(key).to_numpy().ravel(), values, atol=1e-6)
    fitted = fixed @ coefficients
    fitted += sum(by_level(d, key, fit.variances[key].index) @ blups[key] for key in blups)
    np.testing.assert_allclose(fit.predict(d), fitted, atol=1e-5)
    # No variance can be scaled to gain anything.
    for key in fit.variances:
        for times in (0.95, 1.05):
            other = fit.variances | {key: times * fit.variances[key]}
            assert dense(d, fixed, other, fit.sigma2)[2] < loglik + 1e-7


def test_a_general_optimiser_finds_the_same_variances():
    d = small(3, 200)
    fit = mtl.fit(d, "y ~ x + (1 | u) + (1 | a) + (1 | nest)", weights="w", **ONE)
    fixed = fixed_columns(d, fit)

    def deviance(roots):
        variances = {
            k: 0 * v + root**2
            for (k, v), root in zip(fit.variances.items(), roots[1:], strict=True)
        }
        return -2 * dense(d, fixed, variances, roots[0] ** 2)[2]

    found = minimize(deviance, np.ones(4)).x ** 2
    ours = [fit.sigma2, *(each.iloc[0, 0] for each in fit.variances.values())]
    np.testing.assert_allclose(ours, found, atol=1e-3)


@pytest.mark.parametrize("term", ["(1 | period)", "(1 + x | period)", "factor(period)"])
def test_single_levels_as_blocks_give_nearly_the_exact_fit(term, monkeypatch):
    drawn = factors.shocks(1, term, n_units=200, kept=0.2)
    options = {"labels": dict(enumerate(drawn.labels)), "noise": "common"}
    exact = mtl.fit(drawn.data, drawn.formula, **options)
    monkeypatch.setattr(blocks, "_MOST_PAIRS", 0)
    fit = mtl.fit(drawn.data, drawn.formula, **options)
    ours, theirs = fit.coef_table(), exact.coef_table()
    assert fit.converged
    assert ((ours.estimate - theirs.estimate) / theirs.std_error).abs().max() < 0.01
    np.testing.assert_allclose(ours.std_error, theirs.std_error, rtol=0.02)
    assert fit.loglik != exact.loglik
    assert fit.loglik == pytest.approx(exact.loglik, abs=0.5)
    for key, variance in exact.variances.items():
        np.testing.assert_allclose(fit.variances[key], variance, atol=0.01 * variance.max().max())


@pytest.mark.parametrize("part", ["| sample", "| second", "/ childid", "| year", "|| nr"])
def test_the_figures_of_lme4(part):
    references = json.loads(public.shared("panels/lme4_reference.json").read_text())
    [known] = [each for each in references if part in each["formula"]]
    fit = mtl.fit(public.shared(f"panels/{known['file']}"), known["formula"], **ONE)
    table, errors = lme4.by_lme4_name(fit), pd.Series(known["se"])
    table.index, errors.index = (each.index.str.replace(" ", "") for each in (table, errors))
    assert (
        (table.estimate[errors.index] - list(known["coef"].values())) / errors
    ).abs().max() < 0.01
    np.testing.assert_allclose(table.std_error[errors.index], errors, rtol=0.01)
    assert fit.loglik == pytest.approx(known["loglik"], abs=0.01)
    ours = [np.diag(fit.psi)] if "||" in part else fit.variances.values()
    ours, theirs = (
        np.concatenate([*map(np.ravel, each)]) for each in (ours, known["variances"].values())
    )
    np.testing.assert_allclose([*ours, fit.sigma2], [*theirs, known["sigma2"]], rtol=0.01)


def test_a_trend_beside_absorbed_years_loses_the_last_level_as_in_lme4():
    d, bar = public.load("Guns"), "I(year - 1988) + (1 + I(year - 1988) | state)"
    expanded = mtl.fit(d, f"log(violent) ~ law + factor(year) + {bar}", **ONE)
    fit = mtl.fit(d, f"log(violent) ~ law + absorb(factor(year)) + {bar}", **ONE)
    pd.testing.assert_frame_equal(
        fit.coef_table(clustered=False).drop(columns=["p_value"]),
        expanded.coef_table(clustered=False).drop(columns=["p_value"]),
        atol=1e-4,
    )
    assert fit.loglik == pytest.approx(expanded.loglik, abs=1e-6)
    assert fit.coef_table().std_error[0] == pytest.approx(
        expanded.coef_table().std_error[0], rel=0.03
    )


def test_a_column_or_a_factor_that_an_absorbed_one_spans_adds_nothing():
    d = small(0).assign(index=lambda d: d.a**2, half=lambda d: d.a // 4)
    plain = mtl.fit(d, "y ~ x + absorb(a) + (1 | u)", **ONE)
    fit = mtl.fit(d, "y ~ index + x + absorb(a) + absorb(half) + (1 | u)", **ONE)
    pd.testing.assert_series_equal(fit.beta, plain.beta, atol=1e-6)
    assert fit.loglik == pytest.approx(plain.loglik, abs=1e-6)
    assert any(each.startswith("index is a linear combination of a") for each in fit.findings)


@pytest.mark.parametrize("seed", range(3))
def test_a_factor_without_variance(seed):
    d = small(seed).assign(none=np.arange(420) % 9)
    formula = "y ~ x + (0 + z | u) + (1 | a)"
    fit, plain = (mtl.fit(d, formula + extra, **ONE) for extra in (" + (1 + s | none)", ""))
    assert fit.converged
    assert plain.loglik - 1e-6 < fit.loglik < plain.loglik + 5


def test_clusters_against_dense_algebra():
    """With no spread between units the fit is least squares, whose sandwich is plain."""
    d = small(1)
    fixed = np.column_stack([d.x, np.ones(len(d))])
    inverse = np.linalg.inv(fixed.T * d.w.to_numpy() @ fixed)
    scores = pd.DataFrame(fixed).mul(d.w * (d.y - fixed @ inverse @ fixed.T @ (d.w * d.y)), axis=0)

    def meat(*keys):
        sums = scores.groupby([d[key] for key in keys]).sum().to_numpy()
        return sums.T @ sums

    cases = {
        ("a",): (meat("a"), 7),
        ("nest",): (meat("nest"), 7),
        ("u", "a"): (meat("u") + meat("a") - meat("u", "a"), 7),
        ("a", "nest"): (meat("a") + meat("nest") - meat("a", "nest"), 7),
    }
    for keys, (middle, n) in cases.items():
        fit = mtl.fit(d, "y ~ x + (1 | u)", weights="w", clustered=keys, psi=0, **ONE)
        expected = inverse @ middle @ inverse * n / (n - 1) * (len(d) - 1) / (len(d) - 2)
        np.testing.assert_allclose(fit.vcov(), expected, rtol=1e-6)


# What pyfixest 0.60 gives for brand 1, with a fixed effect for each store and CRV1 errors.
PYFIXEST = {
    "store": [0.05268, 0.00783, 0.01221],
    "week": [0.20341, 0.05261, 0.12575],
    ("store", "week"): [0.20722, 0.05232, 0.12488],
}


@pytest.mark.parametrize("keys", PYFIXEST)
def test_clustered_errors_on_orange_juice(keys):
    d = public.load("orangeJuice").query("brand == 1")
    fit = mtl.fit(d, "logmove ~ log(price1) + deal + feat + (1 | store)", clustered=keys)
    np.testing.assert_allclose(fit.coef_table().std_error[:3], PYFIXEST[keys], rtol=0.1)


@pytest.mark.parametrize(
    "drawn",
    [
        factors.shocks(0, "factor(period)", unequal=0.4),
        factors.shocks(0, n_subgroups=1),
        factors.schools(0, n_children=5),
        factors.schools(2, n_schools=8, n_children=40),
        factors.schools(0, n_subgroups=1, skewed=True),
    ],
)
def test_subgroups_given_the_rest(drawn):
    fit = mtl.fit(drawn.data, drawn.formula)
    assert fit.n_subgroups == len(drawn.alpha)
    assert pd.crosstab(fit.labels.to_numpy(), drawn.labels).max().sum() > 0.95 * fit.n_units
    row = fit.coef_table().iloc[0]
    assert abs(row.estimate - drawn.beta["x"]) < 3 * row.std_error


@pytest.mark.parametrize("column", ["y", "x"])
@pytest.mark.parametrize("value", [-9999, 1e20])
@pytest.mark.parametrize("from_summaries", [False, True])
def test_a_wild_value_does_not_spread_through_its_level(column, value, from_summaries):
    drawn = factors.shocks(4, "factor(period)")
    clean = mtl.fit(drawn.data, drawn.formula)
    drawn.data.loc[[10, 2000], column] = value
    summaries = mtl.summarize(drawn.data, drawn.formula)
    fit = mtl.fuse(summaries) if from_summaries else mtl.fit(drawn.data, drawn.formula)
    assert fit.n_subgroups == 3
    assert fit.n_dropped == 2 * (not from_summaries)
    assert ((fit.beta - clean.beta).abs() / clean.coef_table().std_error[:80].to_numpy()).max() < 1


def test_intervals_of_units_and_predictions_with_nesting():
    drawn = factors.schools(5, n_schools=150, n_children=3, n_subgroups=1, n_rows=12)
    d = drawn.data
    new_school, new_child = d.school >= 110, (d.child % 5 == 0) & (d.school < 110)
    new_row = (d.index % 3 == 0) & ~new_school & ~new_child
    fit = mtl.fit(d[~(new_school | new_child | new_row)], drawn.formula)
    found = fit.predict(d, interval=0.9)
    inside = (found.lower < d.y) & (d.y < found.upper)
    assert inside[new_row].mean() == pytest.approx(0.9, abs=0.03)
    assert inside[new_child].mean() == pytest.approx(0.9, abs=0.05)
    assert inside[new_school].mean() == pytest.approx(0.9, abs=0.07)
