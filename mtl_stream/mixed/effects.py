"""Each unit's own coefficients: its subgroup's mean plus the BLUP of its random effect."""

from dataclasses import dataclass

import numpy as np

from mtl_stream.mixed.basis import square_root
from mtl_stream.mixed.forms import Forms
from mtl_stream.mixed.gls import Membership
from mtl_stream.mixed.reml import MixedFit

_SPREAD_VALUES = 200_000  # of the units' precisions, from which a subgroup's own Psi is estimated


@dataclass(frozen=True)
class Effects:
    """What is known of each unit's theta, in working coordinates.

    Were the unit certainly in subgroup s, its theta would have mean `theta + borrowed (alpha_s -
    its mean alpha)` and covariance `borrowed Psi`.
    """

    theta: np.ndarray  # (M, q) averaged over the unit's possible subgroups
    borrowed: np.ndarray  # (M, q, q) the weight that theta puts on the subgroup's mean
    precision: np.ndarray  # (q, q, M) sigma2 z'Wz


def unit_effects(
    forms: Forms, membership: Membership, alpha: np.ndarray, beta: np.ndarray, factor: np.ndarray
) -> Effects:
    weighted, relative = forms.weigh(factor), factor @ factor.T
    means = alpha.T @ membership
    scores = weighted.scores(means, beta)
    precision, diagonal = weighted.precision, np.arange(forms.q)
    borrowed = (-relative @ precision.reshape(forms.q, -1)).reshape(precision.shape)
    borrowed[diagonal, diagonal] += 1
    return Effects((means + relative @ scores).T, borrowed.transpose(2, 0, 1), precision)


def own_spread(forms: Forms, fitted: MixedFit, labels: np.ndarray) -> np.ndarray:
    """Return (S, q, q) each subgroup's own Psi: one step of Fisher scoring from the pooled one."""
    gls, q = fitted.gls, forms.q
    spreads = np.tile(fitted.psi, (len(gls.alpha), 1, 1))
    if len(spreads) == 1:
        return spreads
    members = np.split(np.argsort(labels, kind="stable"), np.bincount(labels).cumsum()[:-1])
    for subgroup, units in enumerate(members):
        if len(units := units[:: 1 + len(units) * q**2 // _SPREAD_VALUES]) < 2:
            continue
        weighted = forms.take(units).weigh(fitted.factor)
        g, flat = weighted.scores(gls.alpha[subgroup, :, None], gls.beta), weighted.precision
        excess = g @ g.T * len(units) / (len(units) - 1) - fitted.sigma2 * flat.sum(axis=2)
        products = flat.reshape(q * q, -1) @ flat.reshape(q * q, -1).T
        information = products.reshape(q, q, q, q).transpose(0, 2, 1, 3).reshape(q * q, -1)
        information += 1e-12 * (np.trace(information) + 1e-200) * np.eye(q * q)
        step = np.linalg.solve(information, excess.ravel()).reshape(q, q)
        root = square_root(fitted.psi + (step + step.T) / 2)
        spreads[subgroup] = root @ root.T
    return spreads


def own_estimates(forms: Forms, beta: np.ndarray) -> np.ndarray:
    """Return (M, q) each unit's least-squares theta given beta, NaN where its z lacks rank."""
    q = forms.q
    theta = np.append(-beta, 1.0) @ forms.rows[:, q:]
    for a in reversed(range(q)):
        theta[a] -= np.einsum("bm,bm->m", forms.rows[a, a + 1 : q], theta[a + 1 :])
        theta[a] /= np.where(forms.rank == q, forms.rows[a, a], np.nan)
    return theta.T
