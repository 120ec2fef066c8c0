"""The likelihood of the mixture of subgroups, with the sums that its gradient needs."""

import numpy as np

from mtl_stream.accelerate import kernel
from mtl_stream.mixed.kernels import TILE, whiten_tile

# exp(-40) is lost in rounding beside 1.
_NEGLIGIBLE = -40.0


@kernel
def sweep(
    rows: np.ndarray,
    rank: np.ndarray,
    factor: np.ndarray,
    sigma2: float,
    alpha: np.ndarray,
    beta: np.ndarray,
    log_share: np.ndarray,
    tail: float,
    sums: np.ndarray,
    beta_score: np.ndarray,
    units: np.ndarray,
) -> tuple[float, float, float]:
    """Visit every unit once.

    With e the whitened residual of a unit from subgroup s, d = |e|^2 / sigma2, the density is
    normal for `tail` = 0 and Student's with 1 / tail degrees of freedom otherwise. r is the
    posterior probability of s, w is r times Student's weight, g = A'e and P = A'A for the
    whitened Rzz. `sums` (S, 2 q + 2, q) gains, for each s: w g g' and r P (upper triangles),
    w g, and r. `beta_score` (p,) gains the score of beta, times sigma2. Unless it is empty,
    `units` (S + 2, M) receives r, the mean d and the log density before log det K and constants.

    Returns the log-likelihood up to constants, the sum of w d, and the sum of r log(1 + tail d).
    """
    q, k, n_units = rows.shape
    n_subgroups = len(alpha)
    work = np.empty((2, q, q, TILE))
    white = np.empty((q, k, TILE))
    errors = np.empty((n_subgroups, q, TILE))
    distance = np.empty((n_subgroups, TILE))
    share = np.empty((n_subgroups, TILE))
    weight = np.empty((n_subgroups, TILE))
    score = np.empty((q, TILE))
    loglik, squares, logs = 0.0, 0.0, 0.0
    for start in range(0, n_units, TILE):
        n = min(TILE, n_units - start)
        loglik -= 0.5 * whiten_tile(rows, start, n, factor, work, white)
        for a in range(q):
            for j in range(q, k - 1):
                value = beta[j - q]
                for u in range(n):
                    white[a, k - 1, u] -= value * white[a, j, u]
        for s in range(n_subgroups):
            for u in range(n):
                distance[s, u] = 0.0
            for a in range(q):
                for u in range(n):
                    errors[s, a, u] = white[a, k - 1, u]
                for b in range(q):
                    value = alpha[s, b]
                    for u in range(n):
                        errors[s, a, u] -= value * white[a, b, u]
                for u in range(n):
                    distance[s, u] += errors[s, a, u] ** 2 / sigma2

        for u in range(n):
            power = 1.0 + tail * rank[start + u]
            top = -np.inf
            for s in range(n_subgroups):
                cost = distance[s, u]
                if tail > 0.0:
                    weight[s, u] = np.log(1.0 + tail * cost)
                    cost = weight[s, u] * power / tail
                share[s, u] = log_share[s] - 0.5 * cost
                top = max(top, share[s, u])
            total = 0.0
            for s in range(n_subgroups):
                gap = share[s, u] - top
                share[s, u] = 1.0 if gap == 0.0 else np.exp(gap) if gap > _NEGLIGIBLE else 0.0
                total += share[s, u]
            density = top if total == 1.0 else top + np.log(total)
            loglik += density
            mean_distance = 0.0
            for s in range(n_subgroups):
                share[s, u] /= total
                mean_distance += share[s, u] * distance[s, u]
                if tail > 0.0:
                    logs += share[s, u] * weight[s, u]
                    weight[s, u] = share[s, u] * power / (1.0 + tail * distance[s, u])
                else:
                    weight[s, u] = share[s, u]
                squares += weight[s, u] * distance[s, u]
            if units.shape[1]:
                for s in range(n_subgroups):
                    units[s, start + u] = share[s, u]
                units[n_subgroups, start + u] = mean_distance
                units[n_subgroups + 1, start + u] = density

        for a in range(q):
            for b in range(a, q):
                for u in range(n):
                    work[0, a, b, u] = 0.0
                for c in range(q):
                    for u in range(n):
                        work[0, a, b, u] += white[c, a, u] * white[c, b, u]
        for s in range(n_subgroups):
            for b in range(q):
                for u in range(n):
                    score[b, u] = 0.0
                for c in range(q):
                    for u in range(n):
                        score[b, u] += white[c, b, u] * errors[s, c, u]
                for a in range(b + 1):
                    outer, precision = 0.0, 0.0
                    for u in range(n):
                        outer += weight[s, u] * score[a, u] * score[b, u]
                        precision += share[s, u] * work[0, a, b, u]
                    sums[s, a, b] += outer
                    sums[s, q + a, b] += precision
                total, count = 0.0, 0.0
                for u in range(n):
                    total += weight[s, u] * score[b, u]
                    count += share[s, u]
                sums[s, 2 * q, b] += total
                sums[s, 2 * q + 1, b] += count
                for j in range(q, k - 1):
                    total = 0.0
                    for u in range(n):
                        total += weight[s, u] * errors[s, b, u] * white[b, j, u]
                    beta_score[j - q] += total
    for s in range(n_subgroups):
        for a in range(q):
            for b in range(a):
                sums[s, a, b] = sums[s, b, a]
                sums[s, q + a, b] = sums[s, q + b, a]
    return loglik, squares, logs
