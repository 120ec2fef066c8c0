"""The mixture's sweep against dense algebra, a unit at a time."""

import numpy as np
import pytest
from scipy.special import logsumexp

from mtl_stream.mixed.forms import Forms, unit_products
from mtl_stream.mixed.reml import Known
from mtl_stream.mixture import elementary
from mtl_stream.mixture.likelihood import Likelihood, Mixture, posterior


def test_exp_and_log_are_right_to_rounding():
    x = np.linspace(-40, 0, 1001)
    np.testing.assert_allclose([*map(elementary.exp, x)], np.exp(x), rtol=1e-14)
    x = np.append(1 + np.logspace(-15, 300, 1001), 1.0)
    np.testing.assert_allclose([*map(elementary.log, x)], np.log(x), rtol=1e-14)
    assert np.isnan([elementary.log(np.inf), elementary.log(np.nan)]).all()


@pytest.mark.parametrize(("q", "p", "tail"), [(1, 2, 0.0), (3, 0, 0.2), (19, 2, 0.0), (9, 1, 0.2)])
def test_the_sweep_agrees_with_dense_algebra(q, p, tail):
    rng, n_units = np.random.default_rng(q), 300
    rows = np.triu(rng.normal(size=(n_units, q, q + p + 1)))
    rows[::7, q // 2] = 0.0  # units that have lost rank
    factor = rng.normal(size=(q, q)) * (np.arange(q) != 1)  # and a singular Psi
    forms = Forms(np.ascontiguousarray(rows.transpose(1, 2, 0)), np.eye(p + 1), 1e4)
    alpha, beta, share = rng.normal(size=(3, q)), rng.normal(size=p), np.array([0.5, 0.3, 0.2])
    mixture = Mixture(alpha, beta, share, factor, 1.5, tail)

    z = rows[:, :, :q]
    inverse = np.linalg.inv(np.eye(q) + z @ factor @ factor.T @ z.mT)
    errors = (rows[:, :, q:] @ np.append(-beta, 1.0))[:, :, None] - z @ alpha.T
    distance = (errors * (inverse @ errors)).sum(axis=1) / 1.5
    rank, cost, weight = forms.rank[:, None], distance, 1.0
    if tail:
        cost = (1 / tail + rank) * np.log1p(tail * distance)
        weight = (1 + tail * rank) / (1 + tail * distance)
    density = logsumexp(logs := np.log(share) - cost / 2, axis=1)
    chance, scores = np.exp(logs - density[:, None]), z.mT @ inverse @ errors
    products = rows.mT @ inverse @ rows

    found, fitted = posterior(forms, mixture), Likelihood(forms, Known(), mixture)
    weighted = forms.weigh(factor)
    for ours, theirs in (
        (found.log_density, density),
        (found.membership, chance.T),
        (found.distance, (chance * distance).sum(axis=1)),
        (fitted.score, np.einsum("ms,mas->sa", chance * weight, scores)),
        (fitted.outer, np.einsum("ms,mas,mbs->sab", chance * weight, scores, scores)),
        (fitted.precision, np.einsum("ms,mab->sab", chance, products[:, :q, :q])),
        (weighted.units, products[:, :q].transpose(1, 2, 0)),
        (weighted.pooled, products[:, q:, q:].sum(axis=0) + forms.within),
        (weighted.log_det, -np.linalg.slogdet(inverse)[1].sum()),
        (unit_products(forms.rows[:, :q], forms.rows), (z @ rows).transpose(1, 2, 0)),
    ):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-10)
