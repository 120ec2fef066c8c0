"""Effects that rest on few units neither shape those into subgroups, nor pass for known."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from scipy.stats import multivariate_normal
from sklearn.metrics import adjusted_rand_score

import mtl_stream as mtl
from tests.support.factors import as_family, families


@pytest.mark.parametrize(("size", "seed"), [(2, 0), (2, 1), (4, 2), (4, 3)])
def test_one_skewed_population_stays_one(size, seed):
    drawn = families(seed, 600 // size, size)
    fit = mtl.fit(drawn.data, drawn.formula)
    assert fit.n_components > 1
    assert fit.n_subgroups == 1


@pytest.mark.parametrize("n_subgroups", [1, 3])
def test_counts_have_their_true_subgroups(n_subgroups):
    drawn = as_family(families(0, n_subgroups=n_subgroups), "poisson", 0, scale=0.3, shift=2.5)
    assert mtl.fit(drawn.data, drawn.formula, family="poisson").n_subgroups == n_subgroups


def test_real_subgroups_give_the_fit_of_their_labels():
    drawn = families(0, n_subgroups=3)
    rows = drawn.data.assign(y=drawn.data.y + 12 * drawn.labels[drawn.data.member])
    found = mtl.fit(rows, drawn.formula)
    given = mtl.fit(rows, drawn.formula, labels=found.labels)
    assert adjusted_rand_score(drawn.labels, found.labels) == 1
    np.testing.assert_allclose(found.psi, given.psi, rtol=1e-3)
    # The two differ by the labels' own chances, and by REML's term for four coefficients.
    labelled = given.loglik + found.sizes @ np.log(found.sizes / 600)
    assert found.loglik == pytest.approx(labelled, abs=15)


def enumerated(rows, fit):
    """Return each member's and each family's posterior means, from every labelling of a family."""
    means = (rows.y - fit.beta["x"] * rows.x).groupby(rows.member).mean().to_numpy().reshape(-1, 4)
    labellings = np.array(list(product(range(3), repeat=4)))
    tau2, own = fit.variances["family"].iloc[0, 0], fit.psi.iloc[0, 0] + fit.sigma2 / 10
    errors = means[:, None] - fit.alpha.iloc[:, 0].to_numpy()[labellings]
    prior = np.log(fit.membership.mean().to_numpy())[labellings].sum(axis=1)
    chances = softmax(
        multivariate_normal(cov=tau2 + own * np.eye(4)).logpdf(errors) + prior, axis=1
    )
    membership = np.einsum("lc,cis->lis", chances, np.eye(3)[labellings]).reshape(-1, 3)
    return membership, (chances * errors.sum(axis=2)).sum(axis=1) * tau2 / (4 * tau2 + own)


@pytest.mark.parametrize("names", ["{:03d}", "{}"])
def test_a_family_that_could_be_one_subgroup_higher_is_in_doubt(names):
    """The second names sort in another order than their numbers."""
    drawn = families(1, n_subgroups=3)
    rows = drawn.data.assign(family="f" + drawn.data.family.map(names.format))
    fit = mtl.fit(rows, drawn.formula)
    membership, effects = enumerated(rows, fit)
    assert (membership.max(axis=1) < 0.9).sum() > 40
    # A member that lies midway between two subgroups is placed by the search, which is rougher.
    assert np.quantile(np.abs(fit.membership.sort_index(level=1) - membership), 0.99) < 0.03
    found = fit.effects("family").loc[rows.family.unique()].iloc[:, 0]
    assert np.quantile(np.abs(found - effects), 0.99) < 0.1
    # A member's own mean is the same in every account.
    assert np.abs(fit.predict(rows) - rows["mean"]).max() < 0.6


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_doubt_about_families_widens_the_errors_of_alpha(family):
    drawn = families(0, n_subgroups=3)
    if family == "poisson":
        drawn = as_family(drawn, family, 0, scale=0.3, shift=2.5)
    found = mtl.fit(drawn.data, drawn.formula, family=family)
    given = mtl.fit(drawn.data, drawn.formula, family=family, labels=found.labels)
    ratio = (found.coef_table().std_error / given.coef_table().std_error).groupby(
        found.coef_table().term
    )
    # The exact likelihood's errors are about 1.2 times those of known labels.
    assert ratio.mean().to_dict() == pytest.approx({"Intercept": 1.2, "x": 1.0}, abs=0.1)
    right = pd.crosstab(found.labels.to_numpy(), drawn.labels).max(axis=1).sum() / 600
    assert found.membership.max(axis=1).mean() == pytest.approx(right, abs=0.03)


def test_given_labels_keep_their_gaps_out_of_the_effects_of_counts():
    drawn = as_family(families(0, n_subgroups=3), "poisson", 0, scale=0.3, shift=2.5)
    formula = "y ~ x + (1 | member) + (1 | family)"
    fit = mtl.fit(drawn.data, formula, family="poisson", labels=pd.Series(drawn.labels))
    np.testing.assert_allclose(np.diff(fit.alpha.iloc[:, 0]), 0.3 * 4, atol=0.05)
    assert np.sqrt(fit.psi.iloc[0, 0]) == pytest.approx(0.3 * 0.5, rel=0.15)
