"""Quasi-Newton descent on a deviance, started from its Fisher information.

SciPy's optimisers stop where differences of the deviance drown in rounding, about 1e-7 standard
errors from the optimum. This one goes on by the gradient alone, so that estimates do not depend
on the order in which rows were summed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np

MAX_ITERATIONS = 1000  # a guard; most climbs take under fifty

# In standard errors squared, for each unit: a relative error of about 1e-11.
EXACT = 1e-22
_HOPELESS = 0.01  # the share of the gap to a rival that a step must promise


class Point(Protocol):
    """A deviance evaluated at one parameter vector."""

    @property
    def deviance(self) -> float: ...

    @property
    def gradient(self) -> np.ndarray: ...

    @property
    def cancelled(self) -> float:
        """The size of the largest terms that cancel in the deviance."""

    def metric(self) -> np.ndarray:
        """Return an approximate inverse Hessian."""


P = TypeVar("P", bound=Point)


@dataclass(frozen=True)
class Minimum(Generic[P]):
    point: P
    converged: bool


def minimise(
    evaluate: Callable[[np.ndarray], P],
    start: np.ndarray,
    *,
    tolerance: float,
    far: float,
    max_iterations: int = MAX_ITERATIONS,
    slack: float = 0.0,
    rival: float = np.inf,
) -> Minimum[P]:
    """Run BFGS until the next step promises to lower the deviance by less than `tolerance`.

    After a step that gains more than `far`, the curvature learnt so far belongs to another
    place, and the metric is taken afresh. `slack` is how far the deviance may rise in a step that
    its gradient favours, where the two are not exactly of one function. It also stops once it
    has no hope of coming down to the deviance `rival`.
    """
    x, point = start, evaluate(start)
    inverse, fresh = point.metric(), True
    least, stalled = np.inf, 0
    for _ in range(max_iterations):
        step = -(inverse @ point.gradient)
        slope = -float(step @ point.gradient)
        rounding = 1e-14 * point.cancelled
        stalled = stalled + 1 if least < 1e-12 + rounding and slope > least / 2 else 0
        least = min(least, abs(slope))
        if 0 <= slope <= 2 * max(tolerance, _HOPELESS * (point.deviance - rival)) or stalled > 4:
            return Minimum(point, True)

        length, noise = 1.0, 1e-12 * (abs(point.deviance) + far) + rounding + slack
        while slope > 0 and length > 1e-8:
            trial = evaluate(x + length * step)
            gain = point.deviance - trial.deviance
            if gain >= 1e-4 * length * slope - noise:
                break
            # The minimum of the parabola through both points, kept to a sensible range.
            guess = slope * length / (2 * (slope * length - gain)) if np.isfinite(gain) else 0.0
            length *= min(0.5, max(0.1, guess))
        else:
            if fresh:
                return Minimum(point, slope < 1e-4 + rounding)
            inverse, fresh = point.metric(), True
            continue

        step *= length
        change = trial.gradient - point.gradient
        x, point = x + step, trial
        curvature = float(step @ change)
        if gain > far or length < 1e-3:
            inverse, fresh = point.metric(), True
        elif curvature > 1e-3 * length * slope:
            pushed = inverse @ change / curvature
            pair = np.array([step, step * (0.5 * (1 + change @ pushed) / curvature) - pushed])
            inverse, fresh = inverse + pair.T @ pair[::-1].copy(), False
        else:
            # The deviance bends downwards along this step: take a longer one next.
            inverse, fresh = inverse + np.outer(step, step) * (2 / (length**2 * slope)), False
    return Minimum(point, False)


def factor_metric(factor: np.ndarray, precision: np.ndarray, n_units: int) -> np.ndarray:
    """Return (q^2, q^2) the inverse information of F, were every unit's precision the mean one.

    The ridge stands for the curvature that is left where F loses rank.
    """
    q = len(factor)
    reliability = factor.T @ precision @ factor + np.eye(q) / np.sqrt(n_units)
    left, right = np.linalg.inv(np.stack([precision, reliability]))
    return (left[:, None, :, None] * right[None, :, None, :]).reshape(q * q, -1) / (4 * n_units)
