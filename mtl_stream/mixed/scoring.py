"""How well a fit predicts rows that it has not seen, from their summaries alone."""

import numpy as np
from scipy.special import logsumexp

from mtl_stream.mixed.forms import Forms


def predictive_score(
    forms: Forms,
    beta: np.ndarray,
    sigma2: float,
    membership: np.ndarray,
    means: np.ndarray,
    covariance: np.ndarray,
) -> tuple[np.ndarray, float]:
    """Return (m,) the log density of each unit's rows, and the sum of squared prediction errors.

    Unit i is in subgroup s with probability `membership` (m, S), and its theta is then normal
    with `means` (m, S, q) and `covariance` (m, q, q). What the units pool is shared evenly.
    """
    q, tail = forms.q, np.append(-beta, 1.0)
    rows = forms.rows.transpose(2, 0, 1)
    errors = (rows[:, :, q:] @ tail)[:, :, None] - rows[:, :, :q] @ means.mT  # (m, q, S)
    spread = np.eye(q) + rows[:, :, :q] @ covariance @ rows[:, :, :q].mT / sigma2
    distance = (errors * np.linalg.solve(spread, errors)).sum(axis=1) / sigma2
    within = tail @ forms.within @ tail
    log_density = logsumexp(-distance / 2, b=membership, axis=1)
    log_density -= np.linalg.slogdet(spread)[1] / 2
    log_density -= (forms.n_rows * np.log(2 * np.pi * sigma2) + within / sigma2) / 2 / len(rows)
    return log_density, float(within + np.sum((errors @ membership[:, :, None]) ** 2))
