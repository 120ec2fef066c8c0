"""Climb among very many units, with most of the steps taken on a sample of them.

The sample's objective is tilted to have the gradient of the whole. Its optimum is then that of the
whole but for the sample's error in the curvature, so a step on all units gains over a digit.
"""

from functools import partial

import numpy as np

from mtl_stream.glm.objective import MOST_STEPS, Objective, Point
from mtl_stream.mixed.minimise import minimise

SAMPLE, _OF_EACH = 3000, 1000  # units in all, and at the least of each subgroup
_LARGEST_SHARE = 0.2  # of the units. The five or so steps on a larger sample would save nothing
_INNER = 1e-4  # of its first promise, at which a climb on the sample ends: under the sample's error
_MOST_ROUNDS, _MOST_INNER_STEPS = 6, 15  # it takes about half of each where the sample serves


def are_many(n_units: int) -> bool:
    """Tell whether a sample of the units is worth drawing."""
    return n_units >= 2 * SAMPLE


def sample(labels: np.ndarray) -> np.ndarray:
    """Mark (M,) enough of the units, with these `labels`, to show what their kind is like."""
    if not are_many(len(labels)):
        return np.ones(len(labels), bool)
    chance = np.maximum(SAMPLE / len(labels), _OF_EACH / np.maximum(np.bincount(labels), 1))
    return np.random.default_rng(0).random(len(labels)) < chance[labels]


class _Tilted:
    """The objective of a `part` of the units at `x`, plus `tilt` times the way from its best."""

    def __init__(self, part: Objective, tilt: np.ndarray, x: np.ndarray) -> None:
        point = part(x)
        self.x, self.cancelled, self.metric = x, point.cancelled, point.metric
        self.deviance = point.deviance + tilt @ (x - part.best.x)
        with np.errstate(all="ignore"):  # a step too far gives NaN, and the search shortens it
            self.gradient = point.gradient + tilt


def _proposal(part: Objective, best: Point, tolerance: float) -> np.ndarray | None:
    """Return where the sample puts the optimum, or None if `best` is within `tolerance` of it."""
    share = len(part.problem.panel.count) / len(best.objective.problem.panel.count)
    part.best, gradient = part(best.x), share * best.gradient
    if (promise := gradient @ part.best.metric() @ gradient / 2) <= share * tolerance:
        return None
    return minimise(
        partial(_Tilted, part, gradient - part.best.gradient),
        best.x,
        tolerance=max(_INNER * promise, share * tolerance / 10),
        far=part.far,
        max_iterations=_MOST_INNER_STEPS,
        slack=part.slack,
    ).point.x


def climb(objective: Objective, tolerance: float, steps: int = MOST_STEPS) -> bool:
    """As `Objective.climb`, which takes over wherever the sample misleads."""
    n_units = len(objective.problem.panel.count)
    share = max(SAMPLE / n_units, _OF_EACH / max(objective.best.sizes.min(), 1))
    if share <= _LARGEST_SHARE:
        chosen = np.random.default_rng(0).random(n_units) < share
        part = Objective(objective.problem.take(chosen), objective.frame, objective.best.estimates)
        for _ in range(_MOST_ROUNDS):
            if (x := _proposal(part, objective.best, tolerance)) is None:
                return True
            if not (trial := objective(x)).deviance < objective.best.deviance + objective.slack:
                break
            objective.best = trial
    return objective.climb(tolerance, steps)
