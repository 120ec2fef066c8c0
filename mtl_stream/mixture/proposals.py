"""Starting points from the fusion path, on units condensed into a few weighted nodes."""

from dataclasses import dataclass, replace

import numpy as np

from mtl_stream.fusion.admm import Fusion, Problem, Solver
from mtl_stream.fusion.penalties import Penalty
from mtl_stream.mixed.basis import square_root
from mtl_stream.mixture.likelihood import Likelihood, Mixture


class UnitEstimates:
    """Each unit's BLUP under one subgroup: defined for every unit, however few its rows."""

    def __init__(self, pooled: Likelihood) -> None:
        self.pooled = mixture = pooled.mixture
        weighted = pooled.forms.weigh(mixture.factor)
        # A floor keeps the points apart in directions where Psi is zero.
        spread = mixture.factor @ mixture.factor.T + 0.05 * np.linalg.inv(pooled.mean_precision)
        scores = weighted.scores(mixture.alpha.T, mixture.beta)
        self.points = mixture.alpha + (spread @ scores).T  # (M, q)
        reliability = np.einsum("ab,bam->m", spread, weighted.precision)
        self.weight = (reliability / reliability.max()) ** 2 + 1e-9  # (M,)
        mean_precision = weighted.precision @ self.weight / self.weight.sum()
        relative = mixture.factor @ mixture.factor.T
        self.error = relative - relative @ mean_precision @ relative

    def start(self, labels: np.ndarray) -> Mixture:
        """Return the mixture that a grouping of the units suggests."""
        alpha, _ = _centres(self.points, self.weight, labels)
        gaps = self.points - alpha[labels]
        scatter = (gaps.T * self.weight) @ gaps / self.weight.sum() / self.pooled.sigma2
        return replace(
            self.pooled,
            alpha=alpha,
            share=np.bincount(labels) / len(labels),
            factor=square_root(scatter + self.error),
        )


@dataclass(frozen=True)
class NodePath:
    """The fusion path of the nodes."""

    steps: list[Fusion]  # from the largest lambda down; theta is in working coordinates
    node: np.ndarray  # (M,) the node of each unit

    def grouping(self, most: int) -> np.ndarray:
        """Return (M,) the labels of the path's finest grouping of at most `most` subgroups.

        A path can jump from few subgroups to many (L1 does). Then the next one is taken.
        """
        finest = max(
            (step for step in self.steps if step.n_subgroups <= most),
            key=lambda step: step.n_subgroups,
            default=self.steps[0],
        )
        if finest.n_subgroups < most / 2:
            finest = next((step for step in self.steps if step.n_subgroups > most), finest)
        return finest.labels[self.node]


def fuse_nodes(
    units: UnitEstimates,
    metric: np.ndarray,
    penalty: Penalty,
    *,
    n_nodes: int,
    most: int,
    lam: float | None = None,
) -> NodePath:
    """Condense the units and fuse the nodes, with distances measured by `metric` (q, q).

    Distances are scaled so that the units lie 1 from their mean, in root mean square.
    """
    centre = np.average(units.points, axis=0, weights=units.weight)
    root = square_root(metric)
    points = (units.points - centre) @ root
    spread = max(np.sqrt(np.average((points**2).sum(axis=1), weights=units.weight)), 1e-100)
    points, root = points / spread, root / spread
    node = condense(points, units.weight, n_nodes)
    means, mass = _centres(points, units.weight, node)

    # The loss is slight beside rho = 1, as it is for the units themselves on the 1/(2N) scale.
    # The root of the mass keeps a crowd from swallowing a small subgroup beside it.
    size = np.sqrt(mass) / np.sqrt(mass).mean()
    forms = np.concatenate([np.tile(np.eye(len(root)), (len(means), 1, 1)), means[:, :, None]], 2)
    solver = Solver(
        Problem(1e-3 * size[:, None, None] * forms, np.zeros((1, 1)), size, means), penalty
    )
    steps = []
    rough = solver.path(0.8, tolerance=1e-3, max_iterations=300)
    for step in rough if lam is None else [solver.solve(lam)]:
        steps.append(step)
        if step.n_subgroups > most:
            break
    back = np.linalg.inv(root)
    return NodePath([replace(step, theta=centre + step.theta @ back) for step in steps], node)


def condense(points: np.ndarray, weight: np.ndarray, n_nodes: int) -> np.ndarray:
    """Return (M,) the nearest of about `n_nodes` seeds, drawn far from each other (k-means++)."""
    columns = np.ascontiguousarray(points.T)
    nearest, node = np.full(len(points), np.inf), np.zeros(len(points), int)
    odds = weight.cumsum()
    for seed, draw in enumerate(np.random.default_rng(0).random(min(n_nodes, len(points)))):
        chosen = odds.searchsorted(draw * odds[-1])
        distance = ((columns - columns[:, chosen, None]) ** 2).sum(axis=0)
        node[distance < nearest] = seed
        np.minimum(nearest, distance, out=nearest)
        odds = (weight * nearest).cumsum()
        if odds[-1] <= 1e-20:
            break
    return np.unique(node, return_inverse=True)[1]


def _centres(
    points: np.ndarray, weight: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted mean (S, q) and the total weight (S,) of each label."""
    mass = np.bincount(labels, weight)
    sums = np.stack([np.bincount(labels, weight * column) for column in points.T], axis=1)
    return sums / mass[:, None], mass
