"""The values of predictions and their intervals."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

import mtl_stream as mtl
from tests.support.fitted import FORMULA, draw

Z95 = stats.norm.ppf(0.975)


@pytest.fixture(scope="module")
def rows():
    return draw()


@pytest.fixture(scope="module")
def fit(rows):
    return mtl.fit(rows, FORMULA)


def columns_of(frame):
    """Return the fixed effects' design (alpha by subgroup, then x), and z."""
    z = np.column_stack([np.ones(len(frame)), frame["z"]])
    subgroup = np.eye(3)[frame["unit"] % 3]
    return np.column_stack([(subgroup[:, :, None] * z[:, None]).reshape(-1, 6), frame["x"]]), z


def test_against_dense_algebra():
    every = draw(30, 12, seed=1)
    every["w"] = np.random.default_rng(0).uniform(0.5, 2, len(every))
    every[["x", "z"]] += [2.0, 1.0]
    old, new = every.iloc[:270], every.iloc[270:]
    psi, sigma2 = np.array([[0.3, 0.1], [0.1, 0.2]]), 1.3
    labels = {unit: unit % 3 for unit in range(30)}
    fit = mtl.fit(old, FORMULA, weights="w", labels=labels, psi=psi, sigma2=sigma2)
    fit = replace(fit, solution=fit.solution.with_errors(errors=fit.solution.population.model))

    (f, z), (f_new, z_new) = columns_of(old), columns_of(new)
    unit, unit_new = old["unit"].to_numpy(), new["unit"].to_numpy()
    inverse = np.linalg.inv((unit[:, None] == unit) * (z @ psi @ z.T) + np.diag(sigma2 / old["w"]))
    covariance = np.linalg.inv(f.T @ inverse @ f)
    effects = covariance @ f.T @ inverse @ old["y"]
    cross = (unit_new[:, None] == unit) * (z_new @ psi @ z.T)
    own = np.einsum("na,ab,nb->n", z_new, psi, z_new) + sigma2 / new["w"]

    for level, gain in [("unit", cross @ inverse), ("subgroup", np.zeros_like(cross))]:
        mean = f_new @ effects + gain @ (old["y"] - f @ effects)
        left = f_new - gain @ f
        variance = own - (gain * cross).sum(1) + np.einsum("na,ab,nb->n", left, covariance, left)
        result = fit.predict(new, level=level, interval=0.95)
        np.testing.assert_allclose(result["prediction"], mean, rtol=1e-8)
        # Ours takes the errors of beta and of theta as independent, which is off by O(1 / N).
        np.testing.assert_allclose(result["upper"] - mean, Z95 * np.sqrt(variance), rtol=0.01)
        np.testing.assert_allclose(mean - result["lower"], result["upper"] - mean)


def test_levels_follow_the_reported_coefficients(fit, rows):
    def with_theta(theta):
        return fit.beta["x"] * rows["x"] + theta[..., 0] + theta[..., 1] * rows["z"]

    places = fit.units.get_indexer(rows["unit"])
    subgroup = (fit.membership @ fit.alpha).to_numpy()
    np.testing.assert_allclose(fit.predict(rows), with_theta(fit.unit_coefs.to_numpy()[places]))
    np.testing.assert_allclose(fit.predict(rows, level="subgroup"), with_theta(subgroup[places]))
    population = fit.predict(rows.drop(columns="unit"), level="population")
    np.testing.assert_allclose(population, with_theta(subgroup.mean(axis=0)), atol=1e-4)


def test_unseen_units_get_the_population_and_wider_intervals(fit, rows):
    strangers = fit.predict(rows.assign(unit=rows["unit"] + 1000), interval=0.9)
    pd.testing.assert_frame_equal(strangers, fit.predict(rows, level="population", interval=0.9))
    known = fit.predict(rows, interval=0.9)
    assert (strangers["upper"] - strangers["lower"] > known["upper"] - known["lower"]).all()


def test_small_units_beat_the_alternatives_and_intervals_cover():
    every = draw(400, 40, seed=2)
    train = every.groupby("unit").cumcount() < 5 + every["unit"] % 16
    old, new = every[train], every[~train]
    result = mtl.fit(old, FORMULA).predict(new, interval=0.95)

    def least_squares(old, new):
        design, other = (part[["x", "z"]].assign(one=1.0) for part in (old, new))
        return other @ np.linalg.lstsq(design, old["y"])[0]

    by_unit = dict(list(old.groupby("unit")))
    rivals = [
        pd.concat(least_squares(by_unit[unit], part) for unit, part in new.groupby("unit")),
        least_squares(old, new),
        mtl.fit(old, FORMULA, n_subgroups=1).predict(new),
    ]
    ours = ((result["prediction"] - new["y"]) ** 2).mean()
    assert all(ours < ((rival - new["y"]) ** 2).mean() for rival in rivals)
    assert 0.93 < new["y"].between(result["lower"], result["upper"]).mean() < 0.97


def test_what_a_subgroup_never_saw_has_no_interval(rows):
    never = rows["unit"] % 3 == 0
    seen = rows.assign(z=rows["z"].mask(never, 0.5))
    fit = mtl.fit(seen, FORMULA, labels={unit: unit % 3 for unit in range(45)})
    assert fit.predict(seen, interval=0.9).notna().all(axis=None)
    result = fit.predict(rows, interval=0.9)
    assert result["prediction"].notna().all()
    assert result["lower"].isna().equals(never)


def test_a_far_origin_changes_nothing(fit, rows):
    far = rows.assign(x=rows["x"] + 1e8, z=rows["z"] + 1e8)
    moved = mtl.fit(far, FORMULA).predict(far, interval=0.95)
    np.testing.assert_allclose(moved, fit.predict(rows, interval=0.95), atol=1e-4)


@given(st.lists(st.integers(0, 899), max_size=40), st.sampled_from(["unit", "x", "z"]))
def test_a_row_depends_on_itself_alone(fit, rows, taken, holed):
    some = rows.iloc[taken].astype({"unit": "Int64"})
    some.loc[some.index % 5 == 0, holed] = None
    expected = fit.predict(rows, interval=0.8).iloc[taken]
    expected.loc[expected.index % 5 == 0] = np.nan
    pd.testing.assert_frame_equal(fit.predict(some, interval=0.8), expected)


def test_categories_transforms_and_offsets(rows):
    rows = rows.assign(kind=np.array(["a", "b", "c"])[np.arange(len(rows)) % 3], o=rows["x"] ** 3)
    rows["y"] += rows["o"]
    fit = mtl.fit(rows, "y ~ kind + I(x^2) + kind:x + offset(o) + (z | unit)", n_subgroups=1)
    beta, theta = fit.beta, fit.unit_coefs.loc[rows["unit"]].to_numpy()
    expected = (
        rows["o"]
        + theta[:, 0]
        + theta[:, 1] * rows["z"]
        + beta["I(x^2)"] * rows["x"] ** 2
        + rows["kind"].map(lambda kind: beta.get(f"kind[{kind}]", 0.0))
        + rows["kind"].map(lambda kind: beta[f"kind[{kind}]:x"]) * rows["x"]
    )
    np.testing.assert_allclose(fit.predict(rows), expected)
    only_c = rows[rows["kind"] == "c"]
    np.testing.assert_allclose(fit.predict(only_c), expected[only_c.index])
    assert fit.predict(rows.assign(kind=rows["kind"].mask(rows.index < 4))).isna().sum() == 4
    with pytest.raises(mtl.DataError, match="kind has the category 'd'"):
        fit.predict(rows.replace({"kind": {"c": "d"}}))


@pytest.mark.parametrize(("family", "link"), [("binomial", special.expit), ("poisson", np.exp)])
def test_other_families_go_through_the_link(fit, rows, family, link):
    other, rows = replace(fit, family=family), rows.head(5)
    eta, response = (other.predict(rows, interval=0.95, scale=s) for s in ("link", "response"))
    deviation = (eta["upper"] - eta["prediction"]) / Z95
    noisy = fit.predict(rows, interval=0.95)
    np.testing.assert_allclose(
        deviation**2 + fit.sigma2, ((noisy["upper"] - noisy["prediction"]) / Z95) ** 2
    )
    np.testing.assert_allclose(response[["lower", "upper"]], link(eta[["lower", "upper"]]))
    means = [
        integrate.quad(lambda t, m=m, s=s: link(m + s * t) * stats.norm.pdf(t), -9, 9)[0]
        for m, s in zip(eta["prediction"], deviation, strict=True)
    ]
    np.testing.assert_allclose(response["prediction"], means, rtol=1e-6)
    np.testing.assert_allclose(other.predict(rows), means, rtol=1e-6)


def test_each_unit_has_its_own_family(fit, rows):
    names = np.array(["gaussian", "binomial", "poisson"])[fit.units % 3]
    mixed = replace(fit, family="mixed", unit_family=names)
    for level in ("unit", "population"):
        result = mixed.predict(rows, level=level)
        for family in set(names):
            own = rows[names[rows["unit"]] == family]
            alone = replace(fit, family=family).predict(own, level=level)
            np.testing.assert_allclose(result[own.index], alone)
    with pytest.raises(mtl.DataError, match="family is not known"):
        mixed.predict(rows.assign(unit=-1))


@pytest.mark.parametrize(
    ("fitted", "given"),
    [
        (np.arange(45), np.arange(45).astype(str)),
        (np.arange(45), np.arange(45.0)),
        (np.arange(45), np.arange(45.0).astype(str)),
        (np.arange(45).astype(str), np.arange(45)),
        (2**62 + np.arange(45), (2**62 + np.arange(45)).astype(str)),
        (2**62 + np.arange(45), (2**62 + np.arange(45)).astype(np.uint64)),
        (np.arange(45) / 10, (np.arange(45) / 10).astype(np.float32)),
        (np.arange(45) / 10, (np.arange(45) / 10).astype(str)),
        (np.arange(45).astype("M8[D]").astype("M8[s]"), np.arange(45).astype("M8[D]").astype(str)),
    ],
)
def test_ids_are_recognised_in_another_type(fit, rows, fitted, given):
    renamed = replace(fit, units=pd.Index(fitted, name="unit"))
    np.testing.assert_allclose(renamed.predict(draw(ids=given)), fit.predict(rows))


def test_ids_that_lost_their_zeros_are_refused(fit, rows):
    padded = [f"{number:02}" for number in range(45)]
    with pytest.raises(mtl.DataError, match=r"id '0\d' in 'unit'.*leading zeros"):
        replace(fit, units=pd.Index(padded, name="unit")).predict(rows)
    with pytest.raises(mtl.DataError, match="leading zeros"):
        fit.predict(draw(ids=padded))


def test_units_of_several_columns(fit, rows):
    three = rows.assign(a=rows["unit"] % 2, b=rows["unit"] % 5 * 0.5, c=(rows["unit"] // 10))
    three = three.astype({"c": str})
    several = mtl.fit(three, "y ~ x + (1 + z | a:b:c)")
    three.loc[0, "b"], three.loc[1, "b"] = np.nan, 77.0
    three.loc[2, ["a", "b", "c"]] = [1, 0.0, "4"]  # each is known, but not the three together
    expected = fit.predict(rows)
    expected[0], expected[[1, 2]] = np.nan, fit.predict(rows, level="population")[[1, 2]]
    np.testing.assert_allclose(several.predict(three), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda rows: rows.rename(columns={"z": "Z"}), {}, "no column 'z'. Did you mean 'Z'"),
        (lambda rows: rows.assign(x=np.inf), {}, "'x' has an infinite"),
        (lambda rows: rows.assign(x="high"), {}, "high"),
        (pd.DataFrame, {"level": "units"}, "Did you mean 'unit'"),
        (pd.DataFrame, {"level": 0.95}, "give interval=0.95"),
        (pd.DataFrame, {"interval": 95}, "between 0 and 1"),
        (pd.DataFrame, {"scale": "logit"}, "no scale"),
        (pd.DataFrame, {"keep": ["y"]}, "Give out="),
    ],
)
def test_mistakes_are_named(fit, rows, change, options, message):
    with pytest.raises(mtl.MtlError, match=message):
        fit.predict(change(rows), **options)
