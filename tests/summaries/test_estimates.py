"""Fusing estimates that others computed."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.linalg import block_diag

import mtl_stream as mtl
from tests.support.dense import FORMULA, PSI, make_case

TERMS = ["Intercept", "x1", "x2", "z"]
INSIDE = ["z", "Intercept"]


@pytest.fixture(scope="module")
def sites():
    """Rows, and each site's least-squares estimates with their covariance for unit noise."""
    data = make_case(0, [15, 40, 8] * 14, gap=3.5).data.query("unit != 3")
    fits = {unit: smf.ols("y ~ x1 + x2 + z", rows).fit() for unit, rows in data.groupby("unit")}
    estimates = {unit: fit.params for unit, fit in fits.items()}
    return data, estimates, {unit: fit.normalized_cov_params for unit, fit in fits.items()}


@pytest.mark.parametrize("psi", [PSI, None])
def test_least_squares_fits_give_the_streamed_fit(sites, psi):
    data, estimates, covariances = sites
    fit = mtl.fuse(mtl.from_estimates(estimates, covariances, heterogeneous=INSIDE), psi=psi)
    streamed = mtl.fit(data, FORMULA, psi=psi, sigma2=1.0)
    assert fit.n_subgroups == 2
    pd.testing.assert_series_equal(fit.labels, streamed.labels)
    expected = streamed.coef_table(clustered=False)
    pd.testing.assert_frame_equal(fit.coef_table(), expected, rtol=0, atol=1e-8)
    np.testing.assert_allclose(fit.predict(data), streamed.predict(data), atol=1e-8)
    assert "estimates from 41 units" in repr(fit)


def test_every_layout_gives_the_same_summaries(sites, tmp_path):
    _, estimates, covariances = sites
    expected = mtl.from_estimates(estimates, covariances, heterogeneous=INSIDE)
    wide, stacked = pd.DataFrame(estimates).T, pd.concat(covariances)
    tidy = wide.stack().rename_axis(["unit", "term"]).reset_index(name="estimate")
    pairs = (
        stacked.stack().rename_axis(["unit", "term", "other_term"]).reset_index(name="covariance")
    )
    arrays = wide.to_numpy(), np.array(list(covariances.values()))
    expected.save(tmp_path / "sites.zarr")
    halves = [
        mtl.from_estimates(half, covariances, heterogeneous=INSIDE) for half in (wide[9:], wide[:9])
    ]
    for found in (
        mtl.from_estimates(wide[::-1], stacked, heterogeneous=INSIDE),
        mtl.from_estimates(tidy, pairs[pairs.term <= pairs.other_term], heterogeneous=INSIDE),
        mtl.from_estimates(*arrays, heterogeneous=[0, 3], terms=TERMS, units=wide.index),
        mtl.load(tmp_path / "sites.zarr"),
        mtl.merge(halves),
    ):
        assert (found.formula, found.estimates) == (expected.formula, True)
        assert found.units.equals(expected.units)
        np.testing.assert_allclose(found.cross, expected.cross, atol=1e-9)


@pytest.mark.parametrize("first", ["Intercept", "(Intercept)"])
def test_sites_that_lack_terms_equal_dense_gls(sites, first):
    _, estimates, covariances = sites
    kept = {unit: [term for term in TERMS if term != [*TERMS, ""][unit % 5]] for unit in estimates}
    names = {"Intercept": first}
    summaries = mtl.from_estimates(
        {unit: estimates[unit][kept[unit]].rename(names) for unit in kept},
        {
            unit: covariances[unit].loc[kept[unit], kept[unit]].rename(names).rename(columns=names)
            for unit in kept
        },
        heterogeneous=[first, "z"],
    )
    psi = pd.DataFrame(PSI, [first, "z"], [first, "z"])
    fit = mtl.fuse(summaries, n_subgroups=1, psi=psi)

    between = pd.DataFrame(PSI, INSIDE[::-1], INSIDE[::-1]).reindex(TERMS, fill_value=0).T
    between = between.reindex(TERMS, fill_value=0)
    blocks = [(covariances[unit] + between).loc[terms, terms] for unit, terms in kept.items()]
    reported = pd.concat([estimates[unit][terms] for unit, terms in kept.items()])
    design = (reported.index.to_numpy()[:, None] == TERMS) * 1.0
    weighted = np.linalg.solve(block_diag(*blocks), design).T
    table = fit.coef_table().set_index("term").loc[[first, *TERMS[1:]]]
    np.testing.assert_allclose(
        table.estimate, np.linalg.solve(weighted @ design, weighted @ reported)
    )
    np.testing.assert_allclose(table.std_error**2, np.diag(np.linalg.inv(weighted @ design)))


def test_one_term_needs_only_standard_errors():
    rng = np.random.default_rng(0)
    effects = np.repeat([0.0, 1.0], [30, 20]) + rng.normal(0, 0.1, 50)
    table = pd.DataFrame({"hospital": range(50), "term": "log HR", "estimate": effects})
    fit = mtl.fuse(mtl.from_estimates(table.assign(std_error=0.08)))
    assert fit.sizes.tolist() == [30, 20]
    np.testing.assert_allclose(fit.alpha["log HR"], [effects[:30].mean(), effects[30:].mean()])


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ([[1, 2], [2, 1]], "not positive definite"),
        ([[1, 0], [0, 0]], "not positive definite"),
        ([[1, 0.5], [0, 1]], "not symmetric"),
        ([[1, np.nan], [np.nan, 1]], "lacks a finite covariance"),
        (np.eye(3), "shape"),
    ],
)
def test_a_bad_covariance_names_its_site(matrix, message):
    estimates = pd.DataFrame([[1, 2], [3, 4]], ["north", "south"], ["a", "b"])
    with pytest.raises(mtl.DataError, match=f"Site 'south'.*{message}"):
        mtl.from_estimates(estimates, {"north": np.eye(2), "south": matrix})


def test_a_site_cannot_count_twice(sites):
    _, estimates, covariances = sites
    batches = [{unit: estimates[unit] for unit in units} for units in ([0, 1], [1, 2])]
    with pytest.raises(mtl.DataError, match="count twice"):
        mtl.merge([mtl.from_estimates(batch, covariances) for batch in batches])


def test_estimates_have_no_noise_to_give(sites):
    with pytest.raises(mtl.ModelError, match="Leave out sigma2"):
        mtl.fuse(mtl.from_estimates(*sites[1:]), sigma2=2.0)
