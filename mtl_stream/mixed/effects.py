"""Each unit's own coefficients: its subgroup's mean plus the BLUP of its random effect."""

from dataclasses import dataclass

import numpy as np

from mtl_stream.mixed.basis import Basis
from mtl_stream.mixed.forms import Forms
from mtl_stream.mixed.gls import Membership
from mtl_stream.summaries.moments import Moments


@dataclass(frozen=True)
class Effects:
    """What is known of each unit's theta, in working coordinates.

    Were the unit certainly in subgroup s, its theta would have mean `theta + borrowed (alpha_s -
    its mean alpha)` and covariance `borrowed Psi`.
    """

    theta: np.ndarray  # (M, q) averaged over the unit's possible subgroups
    borrowed: np.ndarray  # (M, q, q) the weight that theta puts on the subgroup's mean
    score: np.ndarray  # (q, M) sigma2 z'W (y - x beta - z alpha), at the unit's mean alpha
    precision: np.ndarray  # (q, q, M) sigma2 z'Wz


def unit_effects(
    forms: Forms, membership: Membership, alpha: np.ndarray, beta: np.ndarray, factor: np.ndarray
) -> Effects:
    weighted, relative = forms.weigh(factor), factor @ factor.T
    means = alpha.T @ membership
    scores = weighted.scores(means, beta)
    kept = np.tensordot(relative, weighted.precision, 1).transpose(2, 0, 1)
    precision = weighted.precision.copy()
    return Effects((means + relative @ scores).T, np.eye(forms.q) - kept, scores, precision)


def own_estimates(forms: Forms, beta: np.ndarray) -> np.ndarray:
    """Return (M, q) each unit's least-squares theta given beta, NaN where its z lacks rank."""
    q = forms.q
    theta = np.append(-beta, 1.0) @ forms.rows[:, q:]
    for a in reversed(range(q)):
        theta[a] -= np.einsum("bm,bm->m", forms.rows[a, a + 1 : q], theta[a + 1 :])
        theta[a] /= np.where(forms.rank == q, forms.rows[a, a], np.nan)
    return theta.T


def residual_products(
    moments: Moments, basis: Basis, theta: np.ndarray, beta: np.ndarray
) -> np.ndarray:
    """Return (M, k) [z x y]'(y - x beta - z theta_i) for each unit, in working coordinates."""
    stored = moments.columns >= 0
    matrix = np.zeros((moments.mean.shape[1], len(stored)))
    matrix[moments.columns[stored]] = basis.matrix[stored]
    centre = np.zeros(len(matrix))
    centre[moments.columns[stored]] = basis.centre[stored]
    constant = basis.matrix[~stored].sum(axis=0)

    scores = np.empty((len(theta), len(stored)))
    step = max(64, (1 << 18) // moments.cross.shape[1])
    for start in range(0, len(theta), step):
        units = slice(start, start + step)
        tail = np.broadcast_to(np.append(-beta, 1.0), (len(theta[units]), len(beta) + 1))
        residual = np.hstack([-theta[units], tail])
        mean = (moments.mean[units] - centre) @ matrix + constant
        level = moments.weight[units] * np.einsum("mk,mk->m", mean, residual)
        # Each unit's packed symmetric matrix times its own vector, one row of the triangle a step.
        vector, cross = matrix @ residual.T, np.ascontiguousarray(moments.cross[units].T)
        product, first = np.zeros_like(vector), 0
        for j in range(len(matrix)):
            row = cross[first : first + len(matrix) - j]
            product[j] += np.einsum("cm,cm->m", row, vector[j:])
            product[j + 1 :] += row[1:] * vector[j]
            first += len(row)
        scores[units] = product.T @ matrix + level[:, None] * mean
    return scores
