"""Which terms differ between units: forward selection on the marginal likelihood of some rows.

The working response will not do, since in small units it shows every slope as varying. Nor will
backward elimination, whose first models would each integrate over all the terms.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mtl_stream.columns import blocks
from mtl_stream.columns.matching import UnitFinder
from mtl_stream.families import GAUSSIAN
from mtl_stream.fitting.heterogeneity import MOST_UNITS, Judged, tabulate
from mtl_stream.formula.design import Design
from mtl_stream.glm.integral import NOMINAL, Pairs, Problem
from mtl_stream.glm.objective import Frame, Objective, Point
from mtl_stream.glm.panel import Block, Panel
from mtl_stream.glm.passes import Passes, RowModel
from mtl_stream.glm.starts import widened
from mtl_stream.glm.uncertainty import pearson
from mtl_stream.mixed.evidence import gather_evidence
from mtl_stream.mixed.varying import Verdict, resplit
from mtl_stream.streaming.passes import joined
from mtl_stream.summaries.moments import Moments

_MOST_ROWS, _OF_A_UNIT = 100_000, 1000  # in the sample, so that a model takes about a second
_CLOSE = 1e-3  # in the deviance: far less than moves a p-value
_LOGISTIC = np.pi**2 / 3  # the variance of the noise behind a 0 or 1, on the scale of the link


def _draw(model: RowModel, chance: np.ndarray, read: Iterator[blocks.Block]) -> list[Block]:
    """Return the rows that are drawn, each with its unit's `chance` (M,)."""
    assert model.units is not None
    finder, rng = UnitFinder(model.units), np.random.default_rng(0)
    found = (model.block(rows, finder) for rows in model.reader().usable(read))
    return [b.take(np.flatnonzero(rng.random(len(b.unit)) < chance[b.unit])) for b in found]


def _sample(passes: Passes, whole: Panel) -> tuple[Panel, np.ndarray]:
    """Return real rows of some units, and (M,) which. Stand-ins hold for one bar only."""
    order = np.random.default_rng(0).permutation(len(whole.count))[:MOST_UNITS]
    order = order[np.minimum(whole.count[order], _OF_A_UNIT).cumsum() <= _MOST_ROWS]
    chosen = np.isin(np.arange(len(whole.count)), order)
    if whole.condensed:
        rows = passes.run(_draw, joined, chosen * _OF_A_UNIT / whole.count)
        count = np.bincount(np.concatenate([each.unit for each in rows]), minlength=len(chosen))
        whole = Panel.of(rows, None, whole.family, count)
    return whole.take(chosen), chosen


class _Selection:
    """Fits of the sample's `panel`, each from the `start` that all the rows gave."""

    def __init__(self, panel: Panel, start: Point, proportions: bool) -> None:
        self._panel, self._start, self._proportions = panel, start, proportions

    def _fit(self, moments: Moments, inside: list[int], power: np.ndarray) -> Point:
        like, at, whole = resplit(moments, inside)[0], self._start.estimates, self._start.moments
        names, q = whole.heterogeneous + whole.common, len(like.heterogeneous)
        order = [names.index(name) for name in like.heterogeneous + like.common]
        root = None if inside else np.zeros((1, 1))
        linear = GAUSSIAN in self._panel.codes
        frame = Frame.of(gather_evidence(like).basis, like, root, at.phi, linear=linear)
        values = np.append(at.alpha, at.beta)[order]
        spreads = np.append(np.linalg.norm(at.root, axis=1), 0 * at.beta)[order[:q]]
        start = replace(at, alpha=values[None, :q], beta=values[q:], root=np.diag(spreads))
        rows = self._panel.rows
        panel = replace(self._panel, rows=rows._replace(columns=rows.columns[order]))
        pairs, threads = (
            Pairs.given(np.ones((1, len(panel.count)))),
            self._start.objective.problem.threads,
        )
        objective = Objective(Problem(panel, pairs, power, threads), frame, widened(start, frame))
        objective.climb(_CLOSE)
        return objective.best

    def __call__(
        self, moments: Moments, terms: dict[str, list[int]], kept: set[str]
    ) -> tuple[dict[str, Verdict], list[str], np.ndarray]:
        """As `eliminate`, but the most varying term joins the bar, until no other varies."""
        verdicts, coefficients, chosen = dict[str, Verdict](), {}, list[str]()
        power, current = NOMINAL, self._fit(moments, [], NOMINAL)
        while left := [name for name in terms if name not in chosen]:
            left = [name for name in left if name in kept] or left
            inside = [j for name in chosen for j in terms[name]]
            if power is not NOMINAL:
                current = self._fit(moments, inside, NOMINAL)
            # Overdispersion would pass for slopes that vary.
            excess = pearson(current.integral, gather_evidence(current.moments), self._proportions)
            if (power := 1 / excess if excess.max() > 1 else NOMINAL) is not NOMINAL:
                current = self._fit(moments, inside, power)
            fits = {name: self._fit(moments, inside + terms[name], power) for name in left}
            for name, fit in fits.items():
                verdicts[name] = _against(fit, current, len(inside))
                coefficients[name] = fit.integral.theta[:, len(inside) :]
            if not (strong := [name for name in left if verdicts[name].varies or name in kept]):
                break
            chosen.append(max(strong, key=lambda name: verdicts[name].statistic))
            current = fits[chosen[-1]]
        inside = [j for name in chosen for j in terms[name]]
        for name in chosen:  # the last model describes these best
            own = np.isin(inside, terms[name])
            sd = np.sqrt(np.sum(current.estimates.root[own] ** 2) / own.sum())
            verdicts[name] = replace(verdicts[name], sd=float(sd))
            coefficients[name] = current.integral.theta[:, own]
        return verdicts, chosen, np.hstack([coefficients[name] for name in terms])


def _against(fit: Point, reduced: Point, n_others: int) -> Verdict:
    """Judge the heterogeneous columns of `fit` that follow those of `reduced`."""
    root, panel = fit.estimates.root[n_others:], fit.objective.problem.panel
    columns = panel.rows.columns[n_others : len(fit.estimates.root)]
    if n_others:  # the intercept can take up a unit's mean
        means = np.add.reduceat(columns, panel.first[:-1], axis=1) / panel.count
        columns = columns - means[:, panel.rows.unit]
    added = np.sum((root.T @ columns) ** 2, axis=0).mean()
    noise = min(1 / fit.integral.curve.mean(), _LOGISTIC)
    gain = fit.integral.loglik - reduced.integral.loglik
    return Verdict.of(gain, np.sum(root**2, axis=1), n_others, float(added / (added + noise)))


def judge_terms(passes: Passes, pooled: Point, proportions: bool) -> Judged:
    """`pooled` is the fit of one subgroup to all the rows."""
    design, units = passes.model.design, passes.model.units
    assert design is not None
    assert units is not None
    panel, chosen = _sample(passes, pooled.objective.problem.panel)
    moments = resplit(pooled.moments.take(chosen), [*range(len(design.features))])[0]
    whole = Design(design.formula, design.levels, design.weights, None, design.constants)
    return tabulate(whole, moments, units[chosen], _Selection(panel, pooled, proportions))
