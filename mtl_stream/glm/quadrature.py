"""One unit's likelihood with its random effect integrated out, by adaptive quadrature.

With theta = alpha + root u and u standard normal, the posterior of u is log-concave. Newton's
method finds its mode, and Gauss-Hermite nodes are laid along the axes of the curvature there.
"""

from functools import cache

import numpy as np

from mtl_stream.accelerate import kernel
from mtl_stream.glm.kernels import cumulants, exp

# An axis gets more nodes the further eta spreads along it, since that is what bends the
# likelihood away from a normal one. Past each spread, the count before it errs by about 1e-4.
_COUNTS = (3, 4, 5, 7, 11, 17, 31, 63, 127, 255)
_SPREADS = (0.001, 0.02, 0.08, 0.3, 0.8, 2.0, 4.0, 10.0, 28.0)
# So wide a posterior has a cliff on one side and a long tail on the other. Past this count the
# nodes are evenly spaced, out to this many deviations.
_MOST_HERMITE, _REACH = 31, 11.0
MOST_NODES = 600  # in all, which bounds the time that one unit takes
_AT_MODE = 1e-4  # the squared length, in deviations, of a Newton step that needs no check
_MOST_STEPS = 200  # of Newton's method, with those that halve a step


@cache
def rules(q: int) -> tuple[np.ndarray, np.ndarray]:
    """Return (2, counts, nodes) the nodes and their log weights, and (n, q') the corners.

    A product of rules would grow too fast beyond three axes. All but the first two then share
    some corners of a cube, which are exact to the third degree.
    """
    table = np.zeros((2, len(_COUNTS), max(_COUNTS)))
    for place, count in enumerate(_COUNTS):
        if count <= _MOST_HERMITE:
            nodes, weights = np.polynomial.hermite_e.hermegauss(count)
            weights *= np.exp(nodes**2 / 2)
        else:
            nodes = np.linspace(-_REACH, _REACH, count)
            weights = np.gradient(nodes)
        table[:, place, :count] = nodes, np.log(weights / np.sqrt(2 * np.pi))
    if q <= 3:
        return table, np.empty((1, 0))
    signs = np.ones((1, 1))
    while len(signs) < q - 2:
        signs = np.block([[signs, signs], [signs, -signs]])
    return table, np.ascontiguousarray(np.vstack([signs, -signs])[:, : q - 2])


@kernel
def find_mode(
    family: int,
    split: int,
    n: int,
    own: np.ndarray,
    table: np.ndarray,
    u: np.ndarray,
    axes: np.ndarray,
    work: np.ndarray,
) -> float:
    """Move `u` to the mode, and return Laplace's value of the log-likelihood.

    `own` has the n rows' hits, trials, eta at u = 0, and z'root. Those from `split` on are normal.
    `axes` (q, q) receives the lower
    triangular root of the inverse curvature. `work` is (q + 2, q).
    """
    q, best = len(u), -np.inf
    for _ in range(_MOST_STEPS):
        value = 0.0
        for r in range(n):
            table[0, r] = own[2, r]
        for a in range(q):
            value -= u[a] ** 2 / 2
            for r in range(n):
                table[0, r] += own[3 + a, r] * u[a]
        cumulants(family, split, n, table)
        for r in range(n):
            value += own[0, r] * table[0, r] - own[1, r] * table[1, r]
        if best > -np.inf and not value >= best - 1e-12 * abs(best):
            for a in range(q):  # the step overshot: go back half of the way
                work[q + 1, a] /= 2
                u[a] -= work[q + 1, a]
            continue
        best, length = value, 0.0
        for a in range(q - 1, -1, -1):  # the curvature is U U', with U upper triangular
            slope = -u[a]
            for r in range(n):
                slope += own[3 + a, r] * (own[0, r] - own[1, r] * table[2, r])
            for b in range(a, -1, -1):
                total = 1.0 if a == b else 0.0
                for r in range(n):
                    total += own[3 + a, r] * own[3 + b, r] * own[1, r] * table[3, r]
                for c in range(a + 1, q):
                    total -= work[a, c] * work[b, c]
                work[b, a] = np.sqrt(max(total, 1.0)) if a == b else total / work[a, a]
            for c in range(a + 1, q):
                slope -= work[a, c] * work[q, c]
            work[q, a] = slope / work[a, a]
            length += work[q, a] ** 2
        volume = 1.0
        for a in range(q):
            work[q + 1, a] = 0.0
            for b in range(q):
                total = 1.0 if a == b else 0.0
                for c in range(b, a):
                    total -= work[c, a] * axes[c, b]
                axes[a, b] = total / work[a, a]
                work[q + 1, a] += axes[a, b] * work[q, b]
            u[a] += work[q + 1, a]
            volume *= axes[a, a]
        if not length > _AT_MODE:
            return value + length / 2 + np.log(volume)
    return -np.inf


@kernel
def lay_nodes(
    n: int,
    own: np.ndarray,
    mode: np.ndarray,
    axes: np.ndarray,
    rule: np.ndarray,
    corners: np.ndarray,
    levels: np.ndarray,
    nodes: np.ndarray,
) -> int:
    """Return how many nodes there are. `nodes` gets their u - mode (q), and their log weights."""
    q, size, volume = len(mode), len(corners), 1.0 / len(corners)
    n_axes = q - corners.shape[1]
    for a in range(n_axes):
        spread, informed = 0.0, 1.0
        for r in range(n):
            along = 0.0
            for b in range(a, q):
                along += own[3 + b, r] * axes[b, a]
            spread += along * along / n
        for b in range(a, q):
            informed -= axes[b, a] ** 2
        levels[a] = 0
        for bound in _SPREADS:  # a narrow posterior that is mostly the prior's is nearly normal
            levels[a] += spread * min(informed + spread, 1.0) > bound
        size *= _COUNTS[levels[a]]
    while size > MOST_NODES:
        a = n_axes - 1 - np.argmax(levels[:n_axes][::-1])
        size = size // _COUNTS[levels[a]] * _COUNTS[levels[a] - 1]
        levels[a] -= 1

    for a in range(q):
        volume *= axes[a, a]
    size, start = len(corners), np.log(volume) + corners.shape[1] / 2
    for k in range(size):
        nodes[q, k] = start
        for b in range(q):
            nodes[b, k] = 0.0
            for a in range(n_axes, q):
                nodes[b, k] += axes[b, a] * corners[k, a - n_axes]
    for a in range(n_axes):
        for j in range(_COUNTS[levels[a]] - 1, -1, -1):
            for b in range(q + 1):
                step = rule[1, levels[a], j] if b == q else axes[b, a] * rule[0, levels[a], j]
                for k in range(np.uint64(size)):
                    nodes[b, np.uint64(j * size) + k] = nodes[b, k] + step
        size *= _COUNTS[levels[a]]
    for b in range(q):
        for k in range(size):
            nodes[q, k] -= (mode[b] + nodes[b, k]) ** 2 / 2
    return size


@kernel
def integrate(
    family: int,
    split: int,
    n: int,
    size: int,
    own: np.ndarray,
    mode: np.ndarray,
    nodes: np.ndarray,
    table: np.ndarray,
    means: np.ndarray,
    moments: np.ndarray,
) -> float:
    """Return the log-likelihood, from `size` nodes.

    With d = u - mode, `means` (n, q + 3) gets each row's posterior mean of b, b', b'' and b' d (q),
    and `moments` (q + 1, q) that of d d' and of d.
    """
    q, count = len(mode), np.uint64(size)
    for r in range(n):
        centre, first = own[2, r], np.uint64(r * size)
        for a in range(q):
            centre += own[3 + a, r] * mode[a]
        for k in range(count):
            table[0, first + k] = centre
        for a in range(q):
            along = own[3 + a, r]
            for k in range(count):
                table[0, first + k] += along * nodes[a, k]
    cumulants(family, split * size, n * size, table)
    for r in range(n):
        hits, trials, first = own[0, r], own[1, r], np.uint64(r * size)
        for k in range(count):
            nodes[q, k] += hits * table[0, first + k] - trials * table[1, first + k]
    top, total = -np.inf, 0.0
    for k in range(count):
        top = max(top, nodes[q, k])
    for k in range(count):
        nodes[q, k] = exp(nodes[q, k] - top)
        total += nodes[q, k]
    for k in range(count):
        nodes[q, k] /= total
    for r in range(n):
        level = slope = curve = 0.0
        first = np.uint64(r * size)
        for k in range(count):
            level += nodes[q, k] * table[1, first + k]
            slope += nodes[q, k] * table[2, first + k]
            curve += nodes[q, k] * table[3, first + k]
        means[r, 0], means[r, 1], means[r, 2] = level, slope, curve
        for a in range(q):
            product = 0.0
            for k in range(count):
                product += nodes[q, k] * table[2, first + k] * nodes[a, k]
            means[r, 3 + a] = product
    for a in range(q):
        value = 0.0
        for k in range(count):
            value += nodes[q, k] * nodes[a, k]
        moments[q, a] = value
        for b in range(a + 1):
            value = 0.0
            for k in range(count):
                value += nodes[q, k] * nodes[a, k] * nodes[b, k]
            moments[a, b] = moments[b, a] = value
    return top + np.log(total)


@kernel
def recentre(
    n: int,
    own: np.ndarray,
    mode: np.ndarray,
    means: np.ndarray,
    moments: np.ndarray,
    system: np.ndarray,
) -> None:
    """Take `integrate`'s moments about the mean of u, which goes in `moments[q]`.

    The log posterior's slope has mean 0, and covariance -I with u. What the nodes miss of that is
    their error, which a unit's curvature would magnify in its scores, so a Newton step takes it
    out. `system` (q, 2 q + 1) is room for the mean curvature and those two.
    """
    q = len(mode)
    for a in range(q):
        for r in range(n):
            means[r, 3 + a] -= means[r, 1] * moments[q, a]
        for b in range(q):
            moments[a, b] -= moments[q, a] * moments[q, b]
    for a in range(q):
        slope = -mode[a] - moments[q, a]
        for r in range(n):
            slope += own[3 + a, r] * (own[0, r] - own[1, r] * means[r, 1])
        system[a, 2 * q] = slope
        for b in range(q):
            curve, product = 1.0 * (a == b), 1.0 * (a == b) - moments[a, b]
            for r in range(n):
                curve += own[3 + a, r] * own[1, r] * means[r, 2] * own[3 + b, r]
                product -= own[3 + a, r] * own[1, r] * means[r, 3 + b]
            system[a, b], system[a, q + b] = curve, product
    for a in range(q):  # Gauss-Jordan elimination
        pivot = max(system[a, a], 1.0)
        for c in range(a + 1, 2 * q + 1):
            system[a, c] /= pivot
            for b in range(q):
                if b != a:
                    system[b, c] -= system[b, a] * system[a, c]
    for a in range(q):
        step = system[a, 2 * q]
        moments[q, a] += mode[a] + step
        for r in range(n):
            means[r, 0] += means[r, 1] * own[3 + a, r] * step
            means[r, 1] += means[r, 2] * own[3 + a, r] * step
            for b in range(q):
                means[r, 3 + b] += means[r, 2] * own[3 + a, r] * system[a, q + b]
