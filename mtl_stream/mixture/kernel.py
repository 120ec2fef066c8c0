"""The likelihood of the mixture of subgroups, with the sums that its gradient needs."""

import numpy as np

from mtl_stream.accelerate import inner, kernel
from mtl_stream.mixed.kernels import (
    PAD,
    add_gram,
    add_multiples,
    add_products,
    triangle_of,
    whiten_tile,
)
from mtl_stream.mixture.elementary import exp, log

# exp(-40) is lost in rounding beside 1.
_NEGLIGIBLE = -40.0


@inner
def _share_out(
    distance: np.ndarray,
    rank: np.ndarray,
    log_share: np.ndarray,
    tail: float,
    share: np.ndarray,
    weight: np.ndarray,
    own: np.ndarray,
) -> tuple[float, float, float]:
    """Fill `share` with r and `weight` with w, both (S, line), for the units that have `rank`.

    `own` (3, line) receives their mean d and their log density. Returns this tile's part of
    what `sweep` does, without log det K.
    """
    n, n_subgroups = len(rank), len(log_share)
    mean, top, total = own[0], own[1], own[2]
    for u in range(n):
        mean[u], top[u], total[u] = 0.0, -np.inf, 0.0
    for s in range(n_subgroups):
        prior = log_share[s]
        if tail > 0.0:
            for u in range(n):
                weight[s, u] = log(1.0 + tail * distance[s, u])
                share[s, u] = prior - 0.5 * (1.0 / tail + rank[u]) * weight[s, u]
        else:
            for u in range(n):
                share[s, u] = prior - 0.5 * distance[s, u]
        for u in range(n):
            top[u] = max(top[u], share[s, u])
    for s in range(n_subgroups):
        for u in range(n):
            gap = share[s, u] - top[u]
            share[s, u] = exp(max(gap, _NEGLIGIBLE)) * (gap > _NEGLIGIBLE)
            total[u] += share[s, u]
    loglik, squares, logs = 0.0, 0.0, 0.0
    for u in range(n):
        top[u] += log(total[u])
        total[u] = 1.0 / total[u]
        loglik += top[u]
    for s in range(n_subgroups):
        for u in range(n):
            share[s, u] *= total[u]
            mean[u] += share[s, u] * distance[s, u]
        if tail > 0.0:
            for u in range(n):
                logs += share[s, u] * weight[s, u]
                weight[s, u] = share[s, u] * (1.0 + tail * rank[u]) / (1.0 + tail * distance[s, u])
                squares += weight[s, u] * distance[s, u]
        else:
            for u in range(n):
                weight[s, u] = share[s, u]
                squares += share[s, u] * distance[s, u]
    return loglik, squares, logs


@kernel
def sweep(
    first: int,
    stop: int,
    rows: np.ndarray,
    tile: int,
    rank: np.ndarray,
    factor: np.ndarray,
    sigma2: float,
    alpha: np.ndarray,
    beta: np.ndarray,
    log_share: np.ndarray,
    tail: float,
    sums: np.ndarray,
    beta_score: np.ndarray,
    gram: np.ndarray,
    units: np.ndarray,
) -> tuple[float, float, float]:
    """Visit the units from `first` to `stop`.

    With e the whitened residual of a unit from subgroup s, d = |e|^2 / sigma2, the density is
    normal for `tail` = 0 and Student's with 1 / tail degrees of freedom otherwise. r is the
    posterior probability of s, w is r times Student's weight, g = A'e and P = A'A for the
    whitened Rzz. `sums` (S, 2 q + 2, q) gains, for each s: w g g' and r P (upper triangles),
    w g, and r. `beta_score` (p,) gains the score of beta, times sigma2. Unless they are
    empty, `gram` (p, p) gains the whitened products of x, and
    `units` (S + 2, M) receives r, the mean d and the log density before log det K and constants.

    Returns the log-likelihood up to constants, the sum of w d, and the sum of r log(1 + tail d).
    """
    (q, k, _), line = rows.shape, tile + PAD
    n_subgroups = len(alpha)
    zero = int(np.intp(0))  # a literal 0 would compile `add_products` again
    work, white, triangle = np.empty((2 * q, q, line)), np.empty((k, q, line)), triangle_of(factor)
    errors = np.empty((n_subgroups, q, line))
    score = np.empty((2, q, line))  # g, and the sum of w e
    distance, own = np.empty((n_subgroups, line)), np.empty((3, line))
    share, weight = np.empty((n_subgroups, line)), np.empty((n_subgroups, line))
    loglik, squares, logs = 0.0, 0.0, 0.0
    for start in range(first, stop, tile):
        n = min(tile, stop - start)
        loglik -= 0.5 * whiten_tile(rows, start, n, triangle, work, white)
        add_gram(white, n, gram)
        for a in range(q):
            for j in range(q, k - 1):
                value = beta[j - q]
                for u in range(n):
                    white[k - 1, a, u] -= value * white[j, a, u]
        for s in range(n_subgroups):
            for u in range(n):
                distance[s, u] = 0.0
            for a in range(q):
                for u in range(n):
                    errors[s, a, u] = white[k - 1, a, u]
                add_multiples(errors, (s, a), white, alpha, (a, s), (a, q), -1.0, n)
                for u in range(n):
                    distance[s, u] += errors[s, a, u] ** 2 / sigma2

        part = _share_out(distance, rank[start : start + n], log_share, tail, share, weight, own)
        loglik, squares, logs = loglik + part[0], squares + part[1], logs + part[2]
        for s in range(len(units)):
            source = share[s] if s < n_subgroups else own[s - n_subgroups]
            for u in range(n):
                units[s, start + u] = source[u]

        for b in range(q):
            for u in range(n):
                score[1, b, u] = 0.0
            for a in range(b + 1):
                for u in range(n):
                    work[b, a, u] = 0.0
                add_products(work, (b, a), white, white, (a, b), (zero, a + 1), 1.0, n)
        for s in range(n_subgroups):
            for b in range(q):
                for u in range(n):
                    score[0, b, u] = 0.0
                add_products(score, (zero, b), white, errors, (b, s), (zero, b + 1), 1.0, n)
                for a in range(b + 1):
                    outer, precision = 0.0, 0.0
                    for u in range(n):
                        outer += weight[s, u] * score[0, a, u] * score[0, b, u]
                        precision += share[s, u] * work[b, a, u]
                    sums[s, a, b] += outer
                    sums[s, q + a, b] += precision
                total, count = 0.0, 0.0
                for u in range(n):
                    total += weight[s, u] * score[0, b, u]
                    count += share[s, u]
                sums[s, 2 * q, b] += total
                sums[s, 2 * q + 1, b] += count
                if len(beta):
                    for u in range(n):
                        score[1, b, u] += weight[s, u] * errors[s, b, u]
        for j in range(len(beta)):
            total = 0.0
            for b in range(q):
                for u in range(n):
                    total += score[1, b, u] * white[q + j, b, u]
            beta_score[j] += total
    for s in range(n_subgroups):
        for a in range(q):
            for b in range(a):
                sums[s, a, b] = sums[s, b, a]
                sums[s, q + a, b] = sums[s, q + b, a]
    return loglik, squares, logs
