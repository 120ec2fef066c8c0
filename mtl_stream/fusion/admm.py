"""Minimise a sum of quadratic forms plus a penalty on every pair of units."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from mtl_stream.fusion.admm_kernel import components, iterate
from mtl_stream.fusion.penalties import Penalty

MAX_ITERATIONS = 2000  # reaching it gives a warning, if that lambda is chosen
TOLERANCE = 1e-6  # squared: pairs are settled to a thousandth of the threshold


@dataclass(frozen=True)
class Problem:
    """The loss `sum_i c_i' G_i c_i / 2` for c_i = (-theta_i, -beta, 1).

    The penalty on a pair counts `size_i * size_j` times, so that one unit of size n behaves
    as n identical units do.
    """

    units: np.ndarray  # (M, q, k) the first q rows of each G_i
    pooled: np.ndarray  # (p + 1, p + 1) the rest of G_i, summed
    size: np.ndarray  # (M,)
    start: np.ndarray  # (M, q) the units' own estimates


@dataclass(frozen=True)
class Fusion:
    """The solution at one lambda."""

    lam: float
    theta: np.ndarray  # (M, q)
    labels: np.ndarray  # (M,) from 0, in order of first appearance
    iterations: int
    converged: bool

    @property
    def n_subgroups(self) -> int:
        return int(self.labels.max()) + 1


def pair_bytes(n_units: int, q: int) -> int:
    """Return the memory that the solver needs for its pairs."""
    return n_units // 2 * n_units * (8 * q + 1)


class Solver:
    """ADMM for one problem and penalty. The theta step is factored once for all lambdas."""

    def __init__(self, problem: Problem, penalty: Penalty) -> None:
        self.problem, self.penalty = problem, penalty
        size, (_, q) = problem.size, problem.start.shape
        own, cross = problem.units[:, :, :q], problem.units[:, :, q:-1]
        linear, total, p = problem.units[:, :, -1], size.sum(), cross.shape[2]

        self.curvature = float(np.einsum("maa->", own) / (q * total))
        self.convex = not np.isfinite(penalty.gamma)
        # A concave penalty needs rho above its own curvature. The convex one converges fastest
        # when the coupling matches the curvature of the loss.
        self.rho = rho = 3 * self.curvature / total if self.convex else 1.0

        # The Laplacian is total diag(size) - size size'. With m = sum_i size_i theta_i, the
        # blocks are coupled only through (beta, m). Each sum for m is written so that the
        # large multiples of rho cancel on paper and not in floating point.
        blocks = np.linalg.inv(own + rho * total * size[:, None, None] * np.eye(q))
        coupling = np.concatenate([cross, -rho * size[:, None, None] * np.eye(q)], axis=2)
        scatter = blocks @ coupling
        gather = np.concatenate([cross, own / total], axis=2).mT @ blocks
        core = -np.einsum("mra,mas->rs", gather, coupling)
        core[:p, :p] += problem.pooled[:-1, :-1]
        core[p:, :p] += cross.sum(axis=0) / total
        right = np.append(problem.pooled[:-1, -1], linear.sum(axis=0) / total)
        right -= np.einsum("mra,ma->r", gather, linear)
        scale = 1 / np.sqrt(np.abs(np.diag(core)))
        core_inverse = scale[:, None] * np.linalg.pinv(core * np.outer(scale, scale)) * scale

        base = np.einsum("mab,mb->ma", blocks, linear) - scatter @ (core_inverse @ right)
        weight = rho * size[:, None, None]
        self._step = tuple(
            np.array(part, order="C")
            for part in (
                base.T,
                (weight * blocks).transpose(1, 2, 0),
                (-weight * (core_inverse @ gather)).transpose(1, 2, 0),
                scatter.transpose(2, 1, 0),
            )
        )
        centred = problem.start - np.average(problem.start, axis=0, weights=size)
        self.radius = max(float(np.sqrt((centred**2).sum(axis=1).max())), 1e-300)

    def largest_lam(self) -> float:
        """Return a lambda that is about the least to fuse all units."""
        if self.convex:
            return 2 * self.radius * self.curvature / self.problem.size.sum()
        return 2 * self.radius / self.penalty.gamma

    def solve(
        self, lam: float, *, tolerance: float = TOLERANCE, max_iterations: int = MAX_ITERATIONS
    ) -> Fusion:
        """Start from the units' own estimates, and read subgroups off the fused pairs.

        It stops when the squared primal residual is under `tolerance` times (lam / rho)^2.
        A concave penalty has many local minima, and the one wanted lies near the start; the
        convex one has a single minimum, so there the step must vanish as well.
        """
        n, q = self.problem.start.shape
        theta = np.ascontiguousarray(np.tile(self.problem.start.T, 2))
        dual, fused = np.zeros((n // 2, q, n)), np.zeros((n // 2, n), bool)
        bound = float(tolerance * max(lam / self.rho, 1e-6 * self.radius) ** 2)
        rule: Any = tuple(map(float, self.penalty.shrinkage(lam, self.rho, self.penalty.gamma)))
        size, bounds = np.tile(self.problem.size, 2), (bound, bound / n if self.convex else np.inf)
        iterations = iterate(theta, size, self._step, rule, dual, fused, bounds, max_iterations)
        root = np.arange(n)
        components(fused, root)
        labels = (np.cumsum(root == np.arange(n)) - 1)[root]
        return Fusion(lam, theta[:, :n].T, labels, abs(iterations), iterations > 0)

    def path(
        self, ratio: float, *, tolerance: float = TOLERANCE, max_iterations: int = MAX_ITERATIONS
    ) -> Iterator[Fusion]:
        """Yield solutions from one subgroup to all units apart, each lambda `ratio` of the last."""
        solve = partial(self.solve, tolerance=tolerance, max_iterations=max_iterations)
        steps = [solve(self.largest_lam())]
        while steps[-1].n_subgroups > 1 and len(steps) < 60:
            steps.append(solve(steps[-1].lam / ratio))
        yield from reversed(steps)
        step = steps[0]
        while step.n_subgroups < len(step.labels) and step.lam > 1e-6 * steps[0].lam:
            yield (step := solve(step.lam * ratio))
