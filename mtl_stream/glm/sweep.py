"""The quadrature for every unit and component, and the posterior means that follow from it."""

import numpy as np

from mtl_stream.accelerate import kernel
from mtl_stream.families import GAUSSIAN, NEGATIVE_BINOMIAL
from mtl_stream.glm.kernels import LEAST_CURVE, canonical
from mtl_stream.glm.quadrature import MOST_NODES, find_mode, integrate, lay_nodes, recentre

_UNLIKELY = 14.0  # log odds against a component at which Laplace's value will do for it
# The columns of `pairs`. The scores are for log phi, alpha (q) and the root (q, q).
LOGLIK, SHARE, SCORES = range(3)


@kernel
def sweep(
    start: int,
    stop: int,
    panel: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray],
    choices: tuple[np.ndarray, np.ndarray, np.ndarray, bool],
    model: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
    quadrature: tuple[np.ndarray, np.ndarray],
    modes: np.ndarray,
    pairs: np.ndarray,
    rows: np.ndarray,
    posteriors: np.ndarray,
) -> None:
    """Integrate over each of P pairs of a unit, from `start` to `stop`, and a component.

    panel: each unit's first row (M + 1,) and family (M,); z (q, N); eta but for z'theta (N,); and
    the `values` of a `Block`, with a unit's normal rows last. choices: each unit's first pair
    (M + 1,); each pair's component and chance (P,); and whether the rows update that chance.
    model: alpha (S, q), the root, and by family phi and the power of the likelihood. `modes` (P, q)
    are read as starts, and written.

    `pairs` is filled. `rows` (2, N) gains each row's posterior mean score and curvature, and
    `posteriors` (M, q + 1, q) each unit's covariance and mean of theta. All three start at zero.
    """
    (first_row, families, z, fixed, values), (alpha, root, phis, powers) = panel, model
    (first_pair, component, chance, updated), (rule, corners) = choices, quadrature
    q, longest = len(z), np.diff(first_row[start : stop + 1]).max()
    own, means = np.empty((3 + q, longest)), np.empty((longest, 3 + q))
    table, nodes = np.empty((4, longest)), np.empty((q + 1, MOST_NODES))
    all_axes = np.empty((np.diff(first_pair[start : stop + 1]).max(), q, q))
    system = np.empty((q, 2 * q + 1))
    work, moments, levels = np.empty((q + 2, q)), np.empty((q + 1, q)), np.empty(q, np.int64)
    for unit in range(start, stop):
        family, first, n = families[unit], first_row[unit], first_row[unit + 1] - first_row[unit]
        phi, power, constant, split = phis[family], powers[family], 0.0, 0
        shift = np.log(phi) if family == NEGATIVE_BINOMIAL else 0.0
        for r in range(n):
            y, weight = values[0, first + r], values[1, first + r]
            if values[2, first + r]:
                hits, trials, rest = canonical(GAUSSIAN, y + shift, weight, 1.0)
            else:
                hits, trials, rest = canonical(family, y, weight, phi)
                split += 1
            own[0, r], own[1, r] = power * hits, power * trials
            constant += power * rest
            for b in range(q):
                own[3 + b, r] = 0.0
                for a in range(q):
                    own[3 + b, r] += z[a, first + r] * root[a, b]

        top, total = -np.inf, 0.0
        for integrating in (False, True):
            for pair in range(first_pair[unit], first_pair[unit + 1]):
                s, mode, axes = component[pair], modes[pair], all_axes[pair - first_pair[unit]]
                prior = np.log(chance[pair]) if updated else 0.0
                if integrating and updated and pairs[pair, LOGLIK] + prior < top - _UNLIKELY:
                    pairs[pair, LOGLIK] += constant
                    continue
                for r in range(n):
                    own[2, r] = fixed[first + r] + shift
                    for a in range(q):
                        own[2, r] += z[a, first + r] * alpha[s, a]
                if not integrating:
                    pairs[pair, LOGLIK] = find_mode(family, split, n, own, table, mode, axes, work)
                    top = max(top, pairs[pair, LOGLIK] + prior)
                    continue

                size = lay_nodes(n, own, mode, axes, rule, corners, levels, nodes)
                if n * size > table.shape[1]:
                    table = np.empty((4, 2 * n * size))
                loglik = integrate(family, split, n, size, own, mode, nodes, table, means, moments)
                recentre(n, own, mode, means, moments, system)
                share = np.exp(loglik + prior - top) if updated else chance[pair]
                pairs[pair, LOGLIK], pairs[pair, SHARE] = loglik + constant, share
                total += share

                for a in range(q):
                    work[q, a] = alpha[s, a]
                    for b in range(q):
                        work[q, a] += root[a, b] * moments[q, b]
                        work[a, b] = 0.0
                        for c in range(q):
                            work[a, b] += root[a, c] * moments[c, b]
                for a in range(q):
                    posteriors[unit, q, a] += share * work[q, a]
                    for b in range(q):
                        square = work[q, a] * work[q, b]
                        for c in range(q):
                            square += work[a, c] * root[b, c]
                        posteriors[unit, a, b] += share * square
                for r in range(n):
                    score = own[0, r] - own[1, r] * means[r, 1]
                    rows[0, first + r] += share * score
                    rows[1, first + r] += share * own[1, r] * max(means[r, 2], LEAST_CURVE)
                    for a in range(q):
                        pairs[pair, SCORES + 1 + a] += z[a, first + r] * score
                        for b in range(q):
                            product = score * moments[q, b] - own[1, r] * means[r, 3 + b]
                            pairs[pair, SCORES + 1 + q + a * q + b] += z[a, first + r] * product
                    y, weight = values[0, first + r], values[1, first + r] / phi
                    if family == NEGATIVE_BINOMIAL and r < split:
                        pairs[pair, SCORES] += score + weight * means[r, 0]
                    elif family == GAUSSIAN:
                        pairs[pair, SCORES] += weight * (y * y / 2 - y * means[r, 1] + means[r, 0])

        for pair in range(first_pair[unit], first_pair[unit + 1]):
            pairs[pair, SHARE] /= total
        for r in range(first, first + n):
            rows[0, r] /= total
            rows[1, r] /= total
        for a in range(q):
            posteriors[unit, q, a] /= total
        for a in range(q):
            for b in range(q):
                posteriors[unit, a, b] /= total
                posteriors[unit, a, b] -= posteriors[unit, q, a] * posteriors[unit, q, b]
