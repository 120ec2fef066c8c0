"""Climb on the panel, and read the rows again until its stand-ins hold where the climb ends."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mtl_stream.glm import sampled
from mtl_stream.glm.condensing import drift, moves
from mtl_stream.glm.estimates import Centre, Estimates
from mtl_stream.glm.integral import NOMINAL, Integral, Pairs, Problem
from mtl_stream.glm.objective import Frame, Objective, Point
from mtl_stream.glm.passes import Passes
from mtl_stream.mixture.search import CLOSE

MAX_PASSES = 40  # twice what separation, the slowest case, takes
# In standard errors. A unit that is torn between subgroups, or rows between bins, can keep the
# stand-ins from settling. The second bound then does, once passes no longer shrink their error.
_SETTLED, _STALLED = 0.02, 0.2
_ROUGH = 3.0  # times the mean squared distance of a sample's optimum, which is seldom further
_SHRINKING = 0.8  # the slowest real progress, along a separated term, leaves 0.6 of it a pass


class Optimum(NamedTuple):
    point: Point  # of the units that have a say
    integral: Integral  # of all units there
    unconverged: str  # the iteration that reached its cap, if one did


def tolerance(n_units: int) -> float:
    """Return the squared distance from the optimum, in standard errors, at which a climb ends.

    Steps are cheap among few units, and nothing is gained by them among very many.
    """
    return float(np.clip(1e-12 * n_units**2, 1e-8, 2e-3))


class Climber:
    """The panel of the latest pass."""

    def __init__(self, passes: Passes, centre: Centre) -> None:
        self._last_pass = passes.rows.count + MAX_PASSES
        self.passes, self.panel = passes, passes.hold(centre)

    def problem(self, pairs: Pairs, power: np.ndarray = NOMINAL) -> Problem:
        return Problem(self.panel, pairs, power, self.passes.threads)

    def fit(
        self,
        objective: Objective,
        of: tuple[Problem, np.ndarray] | None = None,
        *,
        rough: bool = False,
    ) -> Optimum:
        """Climb `objective`, which may be `of` the units that (M,) marks in a larger problem.

        A `rough` fit is as close as one of a sample of the units would be.
        """
        (whole, inliers), converged = of or (objective.problem, None), True
        n_units = len(whole.panel.count)
        of_a_sample = n_units * len(objective.best.x) / sampled.SAMPLE
        close = _ROUGH * of_a_sample if rough else tolerance(n_units)

        def climb() -> Integral:
            nonlocal objective, whole, converged
            if whole.panel is not self.panel:
                whole = replace(whole, panel=self.panel)
                problem = whole if inliers is None else whole.take(inliers)
                objective = Objective(problem, objective.frame, objective.best.estimates)
            converged, best = sampled.climb(objective, close), objective.best
            return best.integral if inliers is None else Integral(whole, best.estimates)

        integral, unconverged = self.follow(climb)
        return Optimum(
            objective.best,
            integral,
            unconverged or "The search for the estimates" * (not converged),
        )

    def warm(self, frame: Frame, start: Estimates) -> Estimates:
        """Return a better start for one subgroup, from a sample of the units."""
        labels = np.zeros(len(self.panel.count), int)
        problem = self.problem(Pairs.given(np.ones((1, len(labels))))).take(sampled.sample(labels))
        (objective := Objective(problem, frame, start)).climb(CLOSE)
        # A rare column may be separated in the sample alone.
        return (
            start
            if objective.best.separated(self.passes.ranges).any()
            else objective.best.estimates
        )

    def follow(self, work: Callable[[], Integral]) -> tuple[Integral, str]:
        """Do `work` on the panel, and again after each pass that its result calls for."""
        least = np.inf
        while True:
            integral = work()
            ranges = self.passes.ranges[len(integral.estimates.root) :]
            off = drift(self.panel, integral.curve, to := integral.centre, ranges)
            if self.passes.frozen or off < _SETTLED or _SHRINKING * least < off < _STALLED:
                return integral, ""
            if self.passes.rows.count >= self._last_pass:
                return integral, f"The fit, after {MAX_PASSES} passes over the rows,"
            # No stand-ins settle for a likelihood that is nearly a step, as under separation.
            if off > least and self.passes.keep(moves(self.panel, integral.curve, to) > 1):
                assert self.panel.condensed is not None
                self.panel = self.passes.hold(self.panel.condensed.centre)
            else:
                self._move(to)
            least = min(least, off)

    def _move(self, to: Centre) -> None:
        """Condense the rows at `to`, or nearer if they fit much worse there than was foreseen."""
        old = self.panel.condensed
        assert old is not None
        before = old.exact[:, 0].sum()
        while True:
            new = self.passes.condense(self.panel, to)
            assert new.condensed is not None
            # The quadratic in beta is Newton's, whose step can overshoot.
            floor = before - abs(self.panel.foreseen(to) - before) - len(old.units)
            if (
                new.condensed.exact[:, 0].sum() >= floor
                or self.passes.rows.count >= self._last_pass
            ):
                self.panel = new
                return
            to = old.centre.halfway(to)
