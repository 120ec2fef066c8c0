"""The marginal likelihood of a panel at some estimates, with what it says of each unit."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from mtl_stream.families import FAMILIES
from mtl_stream.glm.estimates import Centre, Estimates
from mtl_stream.glm.panel import Panel
from mtl_stream.glm.quadrature import rules
from mtl_stream.glm.sweep import LOGLIK, SCORES, SHARE, sweep
from mtl_stream.mixed.gls import Membership
from mtl_stream.streaming.sums import Sums
from mtl_stream.summaries.moments import Moments

NOMINAL = np.ones(len(FAMILIES))
_UNLIKELY = 1e-7  # a given probability below this is left out
_THREAD_ROWS = 20_000  # fewer are done sooner than a thread starts


class Pairs(NamedTuple):
    """The P pairs of a unit and a component that it may be in, in the order of the units."""

    unit: np.ndarray
    component: np.ndarray
    chance: np.ndarray | None  # given, or None where the mixture decides

    @classmethod
    def every(cls, n_units: int, n_components: int) -> "Pairs":
        return cls(*np.divmod(np.arange(n_units * n_components), n_components), None)

    @classmethod
    def given(cls, membership: Membership) -> "Pairs":
        unit, component = (membership.T > _UNLIKELY).nonzero()
        chance = np.asarray(membership[component, unit])
        return cls(
            unit.astype(np.int64),
            component.astype(np.int64),
            chance / np.bincount(unit, chance)[unit],
        )

    def take(self, chosen: np.ndarray) -> "Pairs":
        """Return the pairs of the units that `chosen` (M,) marks."""
        kept, place = chosen[self.unit], np.cumsum(chosen) - 1
        chance = None if self.chance is None else self.chance[kept]
        return Pairs(place[self.unit[kept]], self.component[kept], chance)


@dataclass(frozen=True)
class Problem:
    """What is integrated. Each family's likelihood is raised to its `power`."""

    panel: Panel
    pairs: Pairs
    power: np.ndarray
    threads: int

    @cached_property
    def first(self) -> np.ndarray:
        """(M + 1,) where each unit's pairs begin."""
        return np.append(0, np.bincount(self.pairs.unit).cumsum())

    def take(self, chosen: np.ndarray) -> "Problem":
        return replace(self, panel=self.panel.take(chosen), pairs=self.pairs.take(chosen))


class Integral:
    """With given chances, the log-likelihood is the mean of each unit's over its components.

    `modes` (P, q) are those of an integral nearby, from which to start.
    """

    def __init__(
        self, problem: Problem, estimates: Estimates, modes: np.ndarray | None = None
    ) -> None:
        self.problem, self.estimates = problem, estimates
        panel, pairs, rows = problem.panel, problem.pairs, problem.panel.rows
        n_units, n_pairs, q = len(panel.family), len(pairs.unit), len(estimates.root)
        self.modes = np.zeros((n_pairs, q)) if modes is None else modes.copy()
        table, posteriors = (
            np.zeros((n_pairs, SCORES + 1 + q + q * q)),
            np.zeros((n_units, q + 1, q)),
        )
        both, fixed = np.zeros((2, len(rows.unit))), rows.fixed(estimates.beta)
        updated, chance = pairs.chance is None, pairs.chance
        if chance is None:
            chance = np.maximum(estimates.share, 1e-300)[pairs.component]
        arguments: Any = (
            (panel.first, panel.family, rows.columns[:q], fixed, rows.values),
            (problem.first, np.ascontiguousarray(pairs.component), chance, updated),
            (
                *map(np.ascontiguousarray, (estimates.alpha, estimates.root)),
                estimates.phi,
                problem.power,
            ),
            rules(q),
            *(self.modes, table, both, posteriors),
        )
        n_parts = min(problem.threads, n_units, len(fixed) * n_pairs // n_units // _THREAD_ROWS)
        if n_parts > 1:
            ends = np.linspace(0, n_units, min(4 * n_parts, n_units) + 1).astype(int).tolist()
            with ThreadPoolExecutor(n_parts, "mtl_stream") as pool:
                list(pool.map(lambda span: sweep(*span, *arguments), pairwise(ends)))
        else:
            sweep(0, n_units, *arguments)

        self.share, self.scores = table[:, SHARE], table[:, SCORES:]  # of each pair
        self.score, self.curve = both  # (N,) of each row, in eta
        self.theta, self.covariance = posteriors[:, q], posteriors[:, :q]
        self.logliks = logliks = table[:, LOGLIK]  # of each pair, less what is `beside`
        if updated:  # any pair's joint likelihood over its posterior probability is the unit's
            best = problem.first[:-1] + self.membership().argmax(axis=0)
            total = np.sum(logliks[best] + np.log(chance[best] / self.share[best]))
        else:
            total = self.share @ logliks
        self.loglik = float(total) + sum(
            problem.power[code] * panel.beside(code, estimates.beta, estimates.phi[code])
            for code in panel.codes
        )

    def membership(self) -> np.ndarray:
        """Return (S, M) the probabilities, where the mixture decides."""
        return self.share.reshape(len(self.theta), -1).T

    @cached_property
    def centre(self) -> Centre:
        panel, (theta, covariance) = self.problem.panel, (self.theta.copy(), self.covariance.copy())
        curve = np.add.reduceat(self.curve, panel.first[:-1]) / self.problem.power[panel.family]
        return Centre(theta, covariance, curve, self.estimates.beta, self.estimates.phi)

    def moments(self, like: Moments) -> Moments:
        """Return the moments of the working response, for the terms of `like`.

        Each row has its posterior mean score and curvature. So each unit's form has the score of
        its marginal likelihood, and its BLUP is its posterior mean.
        """
        panel, rows = self.problem.panel, self.problem.panel.rows
        response = rows.at(self.centre)[0] - rows.offset + self.score / self.curve
        sums = Sums([*like.heterogeneous, *like.common, like.response], "working weight")
        sums.add(rows.unit.copy(), len(panel.count), [*rows.columns, response], self.curve)
        found = sums.finish()[1]
        if condensed := panel.condensed:
            power = self.problem.power[panel.family[condensed.units], None]
            found["cross"][condensed.units, -condensed.rests.shape[1] :] += power * condensed.rests
        columns = np.where(like.columns < 0, -1, np.arange(len(like.columns)))
        arrays: dict[str, Any] = {name: found[name] for name in ("weight", "mean", "cross")}
        return replace(like, columns=columns, count=panel.count, log_weight=0.0, **arrays)
