"""The ADMM iteration over all pairs of units."""

import numpy as np

from mtl_stream.accelerate import kernel


@kernel
def shrink(length: float, rule: np.ndarray) -> float:
    """Return what the proximal step multiplies a vector of this length by (see `Shrinkage`)."""
    near = length <= rule[0]
    cut = rule[1] if near else rule[4]
    gain = rule[2] if near else rule[5]
    return 1.0 if length > rule[3] else gain * max(length - cut, 0.0) / max(length, 1e-300)


@kernel
def iterate(
    theta: np.ndarray,
    size: np.ndarray,
    base: np.ndarray,
    inverse: np.ndarray,
    gather: np.ndarray,
    scatter: np.ndarray,
    rule: np.ndarray,
    dual: np.ndarray,
    fused: np.ndarray,
    tolerances: np.ndarray,
    max_iterations: int,
) -> int:
    """Update `theta` (q, M) until it converges; return the iterations, negated if it did not.

    For the pair (i, j), delta = prox(theta_i - theta_j + dual) and dual takes the remainder.
    Only `dual` (q, pairs) and `fused` (pairs,), which is delta == 0, are stored. With pull_i the
    sum over j of size_j (delta - dual), the theta step is block diagonal plus low rank:
    theta = base + inverse pull - scatter' (gather pull), for `inverse` (q, q, M) and `gather`
    and `scatter` (rank, q, M). `tolerances` bound the squared primal residual and squared step.
    """
    q, n = theta.shape
    pull = np.empty((q, n))
    factor = np.empty(n)
    shared = np.empty(len(gather))
    for iteration in range(1, max_iterations + 1):
        for a in range(q):
            for i in range(n):
                pull[a, i] = 0.0
        primal, first = 0.0, 0
        for i in range(n - 1):
            count = n - 1 - i
            sizes, zero = size[i + 1 :], fused[first : first + count]
            for j in range(count):
                factor[j] = 0.0
            for a in range(q):
                own, others, duals = theta[a, i], theta[a, i + 1 :], dual[a, first : first + count]
                for j in range(count):
                    factor[j] += (own - others[j] + duals[j]) ** 2
            for j in range(count):
                factor[j] = shrink(np.sqrt(factor[j]), rule)
                zero[j] = factor[j] == 0.0
            for a in range(q):
                own, others, duals = theta[a, i], theta[a, i + 1 :], dual[a, first : first + count]
                pulls, own_size, total = pull[a, i + 1 :], size[i], 0.0
                for j in range(count):
                    gap = own - others[j]
                    delta = factor[j] * (gap + duals[j])
                    duals[j] += gap - delta
                    primal += (gap - delta) ** 2
                    total += sizes[j] * (delta - duals[j])
                    pulls[j] -= own_size * (delta - duals[j])
                pull[a, i] += total
            first += count

        for r in range(len(gather)):
            total = 0.0
            for a in range(q):
                for i in range(n):
                    total += gather[r, a, i] * pull[a, i]
            shared[r] = total
        moved = 0.0
        for a in range(q):
            for i in range(n):
                value = base[a, i]
                for b in range(q):
                    value += inverse[a, b, i] * pull[b, i]
                for r in range(len(gather)):
                    value -= scatter[r, a, i] * shared[r]
                moved += (value - theta[a, i]) ** 2
                theta[a, i] = value
        if primal <= tolerances[0] and moved <= tolerances[1]:
            return iteration
    return -max_iterations


@kernel
def components(fused: np.ndarray, root: np.ndarray) -> None:
    """Set `root` (M,), which starts as 0..M-1, to the first unit that each is joined to."""
    pair = 0
    for i in range(len(root)):
        for j in range(i + 1, len(root)):
            if fused[pair] and root[i] != root[j]:
                kept, lost = min(root[i], root[j]), max(root[i], root[j])
                for unit in range(lost, len(root)):
                    if root[unit] == lost:
                        root[unit] = kept
            pair += 1
