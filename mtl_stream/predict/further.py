"""What further factors add to a prediction, and to its variance."""

import threading
from copy import copy
from typing import Any

import numpy as np

from mtl_stream.columns.blocks import Block, decoded, take
from mtl_stream.columns.matching import UnitFinder
from mtl_stream.formula.expressions import evaluate
from mtl_stream.formula.features import Factors, Feature
from mtl_stream.formula.terms import Further
from mtl_stream.model.further import LevelEffects, unseen_level
from mtl_stream.streaming.rows import unusable_value


class Finder:
    """A `UnitFinder` that threads may share, and that can travel to a worker.

    A copy has the same ids, and no memory of those that this one has met.
    """

    def __init__(self, ids: Any) -> None:
        self._ids, self._local = ids, threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return Finder, (self._ids,)

    def __call__(self, columns: Any) -> np.ndarray:
        if not hasattr(self._local, "finder"):
            self._local.finder = UnitFinder(self._ids)
        return self._local.finder(columns)


class LevelTerm:
    """One further part. Unless `by_level`, every row has a level that is not known."""

    def __init__(
        self, part: Further, features: list[Feature], effects: LevelEffects, *, by_level: bool
    ) -> None:
        self._part, self._features, self._nested = part, features, effects.nested
        self._find = Finder(effects.levels) if by_level else None
        self.columns = [name for node in part.key for name in node.columns()] * by_level
        # After the levels come a new one, whose error includes their mean's, and a missing one.
        new = effects.variance[:, :, None] * (1 + 1 / len(effects.levels))
        self._values = np.hstack([effects.values, np.tile([0.0, np.nan], (len(features), 1))])
        self._spread = np.concatenate([effects.spread, new, new], axis=2)

    def afresh(self) -> "LevelTerm":
        """Return the same term, with no memory of the levels that it has met."""
        term = copy(self)
        term._find = copy(self._find)
        return term

    def add(
        self,
        block: Block,
        factors: Factors,
        eta: np.ndarray,
        variance: np.ndarray | None,
        borrowed: np.ndarray | float,
    ) -> None:
        """`borrowed` (rows,) is the weight that the unit's theta puts on its subgroup."""
        new, places = self._values.shape[1] - 2, np.full(1, -2)
        if self._find:
            places = self._find([evaluate(node, block) for node in self._part.key])
            if not self._part.random and (unseen := (places == new) & ~np.isnan(eta)).any():
                row = take(block, np.flatnonzero(unseen)[:1])
                raise unseen_level(
                    self._part, (decoded(evaluate(n, row))[0] for n in self._part.key)
                )
        columns = [factors.column(feature) for feature in self._features]
        for feature, column, values in zip(self._features, columns, self._values, strict=True):
            if np.isinf(column).any():
                raise unusable_value(feature.name)
            eta += values.take(places) * column
        if variance is not None:
            own = sum(
                self._spread[a, b].take(places) * left * right
                for a, left in enumerate(columns)
                for b, right in enumerate(columns)
            )
            # A unit's own rows have made up for most of the error of the one level that it has.
            variance += own * np.where(places == new, 1.0, borrowed**2) if self._nested else own
