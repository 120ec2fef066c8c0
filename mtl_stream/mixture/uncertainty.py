"""The variance that estimates gain because the labels are not known."""

import numpy as np
from scipy.linalg import block_diag

from mtl_stream.mixed.basis import square_root
from mtl_stream.mixed.forms import BLOCK_VALUES, Forms, Weighted
from mtl_stream.mixed.gls import solve_gls
from mtl_stream.mixed.reml import Known
from mtl_stream.mixture.likelihood import Mixture, Posterior

_CERTAIN = 1e-12  # a smaller probability adds nothing but rounding


def label_covariance(forms: Forms, known: Known, mixture: Mixture, found: Posterior) -> np.ndarray:
    """Return what to add to the covariance of (alpha, beta) that known labels would give.

    By Louis's identity the information in the data is that with known labels, less the variance
    of each unit's score over its possible subgroups. The shares and the variance components take
    part, since overlapping subgroups trade off against them.
    """
    (n_subgroups, q), n_units = mixture.alpha.shape, forms.n_units
    n_coefficients = n_subgroups * q + forms.p
    unsure = np.flatnonzero(found.membership.max(axis=0) < 1 - 100 * _CERTAIN)
    if not len(unsure):
        return np.zeros((n_coefficients, n_coefficients))

    weighted = forms.weigh(mixture.factor)
    shares = n_units * (np.diag(mixture.share) - np.outer(mixture.share, mixture.share))
    inefficiency = (1 + mixture.tail * (q + 2)) / (1 + mixture.tail * q)
    blocks = [
        inefficiency * mixture.sigma2 * solve_gls(weighted, found.membership).covariance(),
        np.linalg.pinv(shares, hermitian=True, rtol=1e-12),
        inefficiency * _variance_covariance(forms, known, weighted),
    ]
    root = block_diag(*map(square_root, blocks))

    missing = np.zeros_like(root)
    step = max(64, BLOCK_VALUES // len(root))
    for start in range(0, len(unsure), step):
        units = unsure[start : start + step]
        # Student's weight is nearly the same for the subgroups that compete for a unit.
        weight = (1 + mixture.tail * forms.rank[units]) / (1 + mixture.tail * found.distance[units])
        scores = _centred_scores(
            weighted.units[:, :, units], mixture, found.membership[:, units], weight
        )
        missing += scores.T @ scores

    fractions, directions = np.linalg.eigh(root @ missing @ root)
    # The fraction of missing information is itself known only to about 1 / sqrt(M).
    fractions = np.clip(fractions, 0.0, 1 - 1 / np.sqrt(n_units + 100))
    extra = root[:n_coefficients] @ directions * np.sqrt(fractions / (1 - fractions))
    return extra @ extra.T


def _variance_covariance(forms: Forms, known: Known, weighted: Weighted) -> np.ndarray:
    """Return the inverse information of the upper triangle of Psi / sigma2, and log sigma2."""
    q, (a, b) = forms.q, np.triu_indices(forms.q)
    half = np.where(a == b, 0.5, 1.0)
    flat = weighted.precision.reshape(q * q, -1)
    products = (flat @ flat.T).reshape(q, q, q, q)
    pairs = products[a[:, None], a, b[:, None], b] + products[a[:, None], b, b[:, None], a]
    cross = (half * weighted.precision.sum(axis=2)[a, b])[:, None]
    information = np.block([[pairs * np.outer(half, half), cross], [cross.T, forms.n_rows / 2]])
    free = np.append(np.full(len(a), known.root is None), known.sigma2 is None)
    scale = np.divide(free, np.sqrt(np.diag(information) + 1e-300))
    scales = np.outer(scale, scale)
    return np.linalg.pinv(information * scales, hermitian=True, rtol=1e-10) * scales


def _centred_scores(
    units: np.ndarray, mixture: Mixture, membership: np.ndarray, weight: np.ndarray
) -> np.ndarray:
    """Return a row sqrt(r) (score - mean score) for each possible pair of unit and subgroup.

    units: (q, k, m) as in `Weighted`; membership: (S, m); weight: (m,). Terms of the score that
    are the same for every subgroup are left out, since the centring would remove them.
    """
    (n_subgroups, q), (a, b) = mixture.alpha.shape, np.triu_indices(len(units))
    unit, subgroup = np.nonzero(membership.T > _CERTAIN)
    rows, alpha = units.transpose(2, 0, 1)[unit], mixture.alpha[subgroup]
    fitted = np.einsum("na,nak->nk", alpha, rows)
    offset = rows[:, :, q:] @ np.append(-mixture.beta, 1.0)
    g, scale = offset - fitted[:, :q], (weight[unit] / mixture.sigma2)[:, None]
    chosen = subgroup[:, None] == np.arange(n_subgroups)
    scores = np.hstack(
        [
            (chosen[:, :, None] * (scale * g)[:, None]).reshape(len(unit), -1),
            -scale * fitted[:, q:-1],
            chosen,
            scale * g[:, a] * g[:, b] * np.where(a == b, 0.5, 1.0),
            -scale * (alpha * (offset + g)).sum(axis=1, keepdims=True) / 2,
        ]
    )
    share = membership[subgroup, unit][:, None]
    means = np.add.reduceat(share * scores, np.flatnonzero(np.diff(unit, prepend=-1)))
    return np.sqrt(share) * (scores - means[unit])
