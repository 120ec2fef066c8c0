"""The further effects of one model and one set of summaries, from a first guess to the record."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from mtl_stream.drift.timeline import Timeline
from mtl_stream.errors import ModelError
from mtl_stream.fitting.rivals import Nest
from mtl_stream.formula.categories import reference
from mtl_stream.formula.design import Design
from mtl_stream.formula.features import sorted_labels
from mtl_stream.formula.ranking import Orders, in_order, reference_first
from mtl_stream.formula.terms import Further, key_name
from mtl_stream.further.blocks import Blocks
from mtl_stream.further.joint import Joint, SpannedError, Start, fit_joint
from mtl_stream.further.system import Setting, between
from mtl_stream.mixed.basis import CollinearError
from mtl_stream.mixed.evidence import Evidence, gather_evidence
from mtl_stream.mixed.gls import Membership
from mtl_stream.mixed.reml import Known, MixedFit, first_guess
from mtl_stream.model.further import LevelEffects, table_of
from mtl_stream.model.times import as_numbers
from mtl_stream.summaries.cells import labels_of
from mtl_stream.summaries.moments import Moments
from mtl_stream.summaries.summaries import Summaries

# The first effects are hardly shrunk: their spread is taken as this many times the response's.
_WIDE = 3.0
_UNSHRUNK = 30.0  # times that, for the periods of a time, whose own series shrinks them later
# Effects that take less of the residual variance than this are as good as known after one solve.
_SLIGHT = 0.005
# Tolerances in the deviance: of a fit for the search, of the last fit, and with exact blocks.
ROUGH, _CLOSE, _EXACT = 0.1, 1e-3, 1e-7
_QUICK = 0.01  # exact blocks that take more of their budget than this serve the last steps only
_ROUNDING = 1e-4  # of the largest effect, which an iterative solve may leave in the others
_FIRST = 100.0  # of the first solve, whose variances are only guesses


class Part(NamedTuple):
    """Some of the units, as a joint fit sees them."""

    units: np.ndarray  # their places
    evidence: Evidence  # of the rows as they were read
    membership: Membership
    outliers: np.ndarray


def _ranked(part: Further, levels: pd.Index, orders: Orders) -> np.ndarray:
    """Return the places of the levels in the order of a category's."""
    if levels.nlevels > 1 or (levels.dtype.kind != "O" and not orders):
        return np.arange(len(levels))
    labels = labels_of(levels)
    ranked = in_order(key_name(part.written), sorted_labels(labels), orders)
    return pd.Index(labels, object).get_indexer(pd.Index(ranked, object))


class Levels:
    """Holds the latest effects. Reference levels, and levels that others span, have none."""

    def __init__(self, summaries: Summaries, design: Design, threads: int) -> None:
        self.moments, self._design = summaries.moments(design), design
        self.table, self.labels = table_of(summaries, design, threads)
        assert summaries.cells is not None
        self._ranks, factors = [], []
        for number, (part, factor) in enumerate(
            zip(design.parsed.further, self.table.factors, strict=True)
        ):
            orders = summaries.cells.orders[factor.key - 1]
            self._ranks.append(_ranked(part, self.labels[number], orders))
            if part.random:
                factor = factor._replace(white=self._white(summaries, number))
            elif self._has_mean(number):
                factor.free[self._reference(number, summaries.weights is not None)] = False
            factors.append(factor)
        self.table = replace(self.table, factors=factors)
        self.timeline = None
        if summaries.time:
            times = np.asarray(summaries.cells.levels[0])
            times = as_numbers(times, summaries.time, times.dtype.kind == "M")
            self.timeline = Timeline.of(self.table, times, _UNSHRUNK)
            self.table = self.timeline.table
        self._quick = Blocks(self.table, _QUICK)
        self._blocks = self._quick if self._quick.exact else Blocks(self.table)
        self.values = np.zeros(len(self.table.free))  # (L,) on the user's response
        keys = summaries.keys
        names = [key[0].value if len(key) == 1 and key[0].op == "column" else None for key in keys]
        self.clusters = [
            1 + names.index(name) if name in names else 0 for name in summaries.clustered
        ]

    def _has_mean(self, number: int) -> bool:
        """Tell whether the rest of the model already has an absorbed term's mean."""
        parsed = self._design.parsed
        earlier = [each.terms[0] for each in parsed.further[:number] if not each.random]
        terms, categories = (*parsed.heterogeneous, *parsed.common, *earlier), self._design.levels
        return set(parsed.further[number].terms[0]) in (set(t) - set(categories) for t in terms)

    def _reference(self, number: int, weighted: bool) -> int:
        """Return the level that the formula names, or else the first that has more than one row."""
        part, levels = self._design.parsed.further[number], self.labels[number]
        if len(part.written) == 1 and reference(part.written[0]) is not None:
            labels = labels_of(levels)
            return labels.index(reference_first(part.written[0], labels)[0])
        rows, rank = np.zeros(len(levels)), self._ranks[number]
        for keys, values in self.table.pieces:
            least = np.maximum(values[0] ** 2 * (not weighted), 1.0)
            rows += np.bincount(keys[self.table.factors[number].key], least, len(levels))
            if rows[rank[0]].round() > 1:
                break
        return int(rank[np.argmax(rows[rank].round() > 1)])

    def _white(self, summaries: Summaries, number: int) -> np.ndarray:
        features, part = self._design.further[number], self._design.parsed.further[number]
        if len(self.labels[number]) < 2:
            raise ModelError(
                f"{key_name(part.key)} has one level only, so {part.text} has no variance to "
                "estimate. Drop it from the formula."
            )
        if len(self.labels[number]) >= summaries.n_rows:
            raise ModelError(
                f"{key_name(part.key)} has a level for each row, so {part.text} cannot be told "
                "from the noise. Drop it from the formula."
            )
        if part.terms == ((),):
            return np.ones((1, 1))
        whole = summaries.moments()
        columns = np.append(summaries.places(features, self._design.levels), whole.columns[-1])
        names = tuple(feature.name for feature in features)
        try:
            basis = gather_evidence(
                replace(whole, heterogeneous=names, common=(), columns=columns)
            ).basis
        except CollinearError as error:
            raise ModelError(f"In {part.text}: {error}") from None
        return basis.jacobian[: basis.q, : basis.q] * basis.y_scale

    def net(self) -> Moments:
        return self.table.net(self.moments, self.values[None]) if len(self.values) else self.moments

    def _setting(self, part: Part, tolerance: float | None) -> Setting:
        evidence, table = part.evidence, self.table.take(part.units)
        rows, basis = evidence.forms.rows, evidence.basis
        loadings = basis.matrix.T @ table.centred(basis)
        products = np.einsum("cjm,cam->jam", rows, rows[:, : len(rows)], order="C")
        blocks = self._quick if tolerance == ROUGH else self._blocks
        tolerance = tolerance or (_EXACT if blocks.exact else _CLOSE)
        return Setting(table, blocks, loadings, evidence.weight, products, part.outliers, tolerance)

    def _keep(self, point: Joint, part: Part) -> Joint:
        self._start = point.restart()
        self.values = point.user_effects(point.estimates) / part.evidence.basis.y_scale
        return point

    def solve(
        self, part: Part, factor: np.ndarray, known: Known, start: Start, tolerance: float | None
    ) -> Joint:
        """Estimate the effects at given variances."""
        forms, setting = part.evidence.without(part.outliers).forms, self._setting(part, tolerance)
        x = np.concatenate([factor.ravel(), *start.values])
        known = replace(known, root=None, pattern=None)
        return self._keep(Joint(x, forms, part.membership, known, setting, start), part)

    def fit(
        self, part: Part, factor: np.ndarray, known: Known, tolerance: float | None = None
    ) -> tuple[MixedFit, Joint]:
        """Estimate the variances too, from the units' `factor` and the latest others."""
        forms, start = part.evidence.without(part.outliers).forms, self._start
        if tolerance is None and self._blocks.exact and not self._quick.exact:
            near, point = self.fit(part, factor, known, ROUGH)
            factor, start = near.factor, point.start
        setting = self._setting(part, tolerance)
        fitted, point = fit_joint(forms, part.membership, known, setting, factor, start, tolerance)
        return fitted, self._keep(point, part)

    def begin(self, part: Part, known: Known) -> None:
        """Find the effects for one subgroup. Set `first`, `matters` and `within_leverage`."""
        factor, sigma2 = first_guess(part.evidence.forms, known)
        wide = [
            None if each.white is None else np.eye(len(each.white)) * _WIDE / np.sqrt(sigma2)
            for each in self.table.factors
        ]
        random = [root is not None for root in wide]
        if not (random and all(random)):
            none = Start([None if root is None else 0 * root for root in wide])
            point = self._without_spanned(part, factor, known, none)
        if any(random):
            point = self.solve(
                part, factor, known, Start(wide), ROUGH if self._blocks.exact else _FIRST
            )
        self.matters = point.leverage[0].mean() + point.leverage[1] > _SLIGHT
        if self.matters and (self.timeline is None or any(random[:-1])):
            point = self.fit(part, factor, known, ROUGH)[1]
            point = self.with_periods(part, point, wide[-1]) if self.timeline else point
        self.first, self.within_leverage = (point, part), point.leverage[1]

    def with_periods(self, part: Part, point: Joint, root: np.ndarray | None) -> Joint:
        """Return a fit's effects with another `root` for the periods of a time."""
        return self.solve(part, point.factor, point.known, Start([*point.roots[:-1], root]), ROUGH)

    def _without_spanned(self, part: Part, factor: np.ndarray, known: Known, start: Start) -> Joint:
        """Solve for the absorbed effects, less the levels that add nothing to the model."""
        forms, further = part.evidence.forms, self._design.parsed.further
        absorbed = [key_name(each.written) for each in further if not each.random]
        if self.table.n_absorbed >= forms.n_rows - forms.q - forms.p:
            raise ModelError(
                f"{' and '.join(absorbed)} has as many levels as there are rows, so no noise "
                "is left to estimate. Check that it is no id or measurement."
            )
        while True:
            try:
                point = self.solve(part, factor, known, start, _FIRST)
                if not (spare := point.system.redundant).any():
                    return point
            except SpannedError as error:
                columns, effects = error.args
                if columns[0] >= forms.q:
                    names = [(*part.evidence.terms, None)[j] for j in columns]
                    raise _spanned(names, absorbed) from None
                spare = np.arange(effects.shape[1]) == self._last_of(effects[0])
            self.table = self.table.without(spare)

    def _last_of(self, effects: np.ndarray) -> int:
        """Return the last level among `effects` (L,). It goes, and a bar's term keeps its mean."""
        pairs = zip(self._ranks, self.table.ends, strict=False)
        order = np.concatenate([rank + first for rank, first in pairs])
        size = np.abs(effects[order])
        return int(order[np.flatnonzero(size > _ROUNDING * size.max())[-1]])

    def nest(self, units: np.ndarray) -> Nest | None:
        """Return the finest random factor with an intercept that these units are nested in."""
        parts, factors = self._design.parsed.further, self.table.factors
        for number in sorted(range(len(parts)), key=lambda number: -len(self.labels[number])):
            part, key = parts[number], factors[number].key
            if part.random and not part.terms[0] and (level := self.table.nesting(key)) is not None:
                return Nest(number, units, np.argsort(self._ranks[number])[level[units]])
        return None

    def record(self, point: Joint, y_scale: float, sigma2: float) -> tuple[LevelEffects, ...]:
        found, variance = [], sigma2 / y_scale**2
        for number, (factor, rank) in enumerate(zip(self.table.factors, self._ranks, strict=False)):
            scale = point.system.scales[number] * np.sqrt(variance)
            spread, errors = (
                between(scale[:, :, None], each[number][:, :, rank]) * factor.free[rank]
                for each in (point.level_spread, point.level_errors)
            )
            root = 0 * scale if factor.white is None else factor.white @ point.roots[number]
            found.append(
                LevelEffects(
                    self.labels[number][rank],
                    self.table.split(self.values)[number][:, rank],
                    np.sqrt(np.maximum(np.einsum("aal->al", errors), 0.0)),
                    spread,
                    variance * root @ root.T,
                    self.table.nesting(factor.key) is not None,
                )
            )
        return tuple(found)


def _spanned(names: list[str | None], absorbed: list[str]) -> ModelError:
    if None in names:
        return ModelError(
            f"The response is an exact function of {', '.join(absorbed)} and the other terms, so "
            "there is no noise to estimate."
        )
    error = CollinearError(f"{names[0]!r} is a linear combination of {', '.join(absorbed)}.")
    error.aliases = {str(name): dict.fromkeys(absorbed, 0.0) for name in names}
    return error
