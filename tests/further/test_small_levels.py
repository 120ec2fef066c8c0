"""Effects that rest on few units must not shape those units into subgroups."""

import numpy as np
import pytest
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
