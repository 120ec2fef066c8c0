"""The ADMM iteration over all pairs of units.

Pairs are laid out by lag: entry (d, i) is the pair of unit i and unit (i + d + 1) mod M. Every
inner loop then runs over all the units, and vectorises however few they are.
"""

import numpy as np

from mtl_stream.accelerate import kernel


@kernel
def shrink(length: float, rule: tuple[float, float, float, float, float, float]) -> float:
    """Return what the proximal step multiplies a vector of this length by (see `Shrinkage`)."""
    near = length <= rule[0]
    cut = rule[1] if near else rule[4]
    gain = rule[2] if near else rule[5]
    return 1.0 if length > rule[3] else gain * max(length - cut, 0.0) / max(length, 1e-300)


@kernel
def iterate(
    theta: np.ndarray,
    size: np.ndarray,
    step: tuple[np.ndarray, ...],
    rule: tuple[float, float, float, float, float, float],
    dual: np.ndarray,
    fused: np.ndarray,
    tolerances: tuple[float, float],
    max_iterations: int,
) -> int:
    """Update `theta` until it converges; return the iterations, negated if it did not.

    `theta` (q, 2 M) and `size` (2 M,) list the units twice over, so that no lag wraps around.
    For the pair (i, j), delta = prox(theta_i - theta_j + dual) and dual takes the remainder.
    Only `dual` (M // 2, q, M) and `fused` (M // 2, M), which is delta == 0, are stored. With
    pull_i the sum over j of size_j (delta - dual), `step` is block diagonal plus low rank:
    theta = base + inverse pull - scatter' (gather pull), for `inverse` (q, q, M) and `gather`
    and `scatter` (rank, q, M). `tolerances` bound the squared primal residual and squared step.
    """
    base, inverse, gather, scatter = step
    q, n = base.shape
    pull, push = np.empty((q, n)), np.empty((q, 2 * n))
    factor = np.empty(n)
    shared = np.empty(len(gather))
    for iteration in range(1, max_iterations + 1):
        for a in range(q):
            for i in range(n):
                pull[a, i] = push[a, i] = push[a, i + n] = 0.0
        primal = 0.0
        for d in range(n // 2):
            # At half way round, the second half of the pairs would repeat the first.
            count = np.uint64(n // 2 if 2 * (d + 1) == n else n)
            lag = np.uint64(d + 1)
            for i in range(count):
                factor[i] = 0.0
            for a in range(q):
                for i in range(count):
                    factor[i] += (theta[a, i] - theta[a, i + lag] + dual[d, a, i]) ** 2
            for i in range(count):
                factor[i] = shrink(np.sqrt(factor[i]), rule)
                fused[d, i] = factor[i] == 0.0
            for a in range(q):
                for i in range(count):
                    gap = theta[a, i] - theta[a, i + lag]
                    delta = factor[i] * (gap + dual[d, a, i])
                    rest = dual[d, a, i] + gap - delta
                    dual[d, a, i] = rest
                    primal += (gap - delta) ** 2
                    pull[a, i] += size[i + lag] * (delta - rest)
                    push[a, i + lag] += size[i] * (delta - rest)
        for a in range(q):
            for i in range(n):
                pull[a, i] -= push[a, i] + push[a, i + n]

        for r in range(len(gather)):
            total = 0.0
            for a in range(q):
                for i in range(n):
                    total += gather[r, a, i] * pull[a, i]
            shared[r] = total
        moved = 0.0
        for a in range(q):
            for i in range(n):
                factor[i] = base[a, i]
            for b in range(q):
                for i in range(n):
                    factor[i] += inverse[a, b, i] * pull[b, i]
            for r in range(len(gather)):
                for i in range(n):
                    factor[i] -= scatter[r, a, i] * shared[r]
            for i in range(n):
                moved += (factor[i] - theta[a, i]) ** 2
                theta[a, i] = theta[a, i + n] = factor[i]
        if primal <= tolerances[0] and moved <= tolerances[1]:
            return iteration
    return -max_iterations


@kernel
def components(fused: np.ndarray, root: np.ndarray) -> None:
    """Set `root` (M,), which starts as 0..M-1, to the first unit that each is joined to."""
    n = len(root)
    for d in range(len(fused)):
        for i in range(n):
            one, other = root[i], root[(i + d + 1) % n]
            if fused[d, i] and one != other:
                for unit in range(n):
                    if root[unit] == max(one, other):
                        root[unit] = min(one, other)
