"""Each unit's own coefficients: its subgroup's mean plus the BLUP of its random effect."""

from dataclasses import dataclass

import numpy as np

from mtl_stream.mixed.forms import Forms
from mtl_stream.mixed.gls import Membership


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
    kept = np.tensordot(relative, weighted.precision, 1).transpose(2, 0, 1)
    precision = weighted.precision.copy()
    return Effects((means + relative @ scores).T, np.eye(forms.q) - kept, precision)


def own_estimates(forms: Forms, beta: np.ndarray) -> np.ndarray:
    """Return (M, q) each unit's least-squares theta given beta, NaN where its z lacks rank."""
    q = forms.q
    theta = np.append(-beta, 1.0) @ forms.rows[:, q:]
    for a in reversed(range(q)):
        theta[a] -= np.einsum("bm,bm->m", forms.rows[a, a + 1 : q], theta[a + 1 :])
        theta[a] /= np.where(forms.rank == q, forms.rows[a, a], np.nan)
    return theta.T
