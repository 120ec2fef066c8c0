"""What drift adds to a prediction, and the variance of a prediction that has it."""

from dataclasses import replace

import numpy as np
import pandas as pd

from mtl_stream.columns.blocks import Block
from mtl_stream.drift.states import Belief, Drift, Knots
from mtl_stream.formula.expressions import evaluate
from mtl_stream.formula.features import Factors
from mtl_stream.formula.terms import time_of
from mtl_stream.model.inference import t_growth
from mtl_stream.model.record import Model
from mtl_stream.model.times import as_numbers


class DriftTerm:
    """`belief` is of the rows' places. Unless `by_unit`, none has a drift of its own."""

    def __init__(
        self,
        fit: Model,
        drift: Drift,
        belief: Belief | None,
        interval: float | None,
        *,
        by_unit: bool,
    ) -> None:
        self._drift = drift if by_unit else replace(drift, knots=Knots.room(np.zeros(0, int)))
        self._basis, self._belief, self.time = fit.solution.basis, belief, str(fit.time)
        self._features = fit.design.features[: self._basis.q]
        # Few periods leave the variance of the shared effect in doubt.
        self._growth = t_growth(np.array([drift.shared.df]), interval)[0] if interval else 1.0

    def add(
        self, block: Block, factors: Factors, places: np.ndarray, eta: np.ndarray
    ) -> np.ndarray | None:
        """Add to `eta`, and return its variance if there is a belief."""
        drift, basis, q = self._drift, self._basis, self._basis.q
        codes, distinct = pd.factorize(evaluate(time_of(self.time), block))
        distinct = as_numbers(distinct, self.time, drift.dated)
        # A missing time has the code -1.
        shared, times = (
            np.hstack([drift.shared.at(distinct), [[np.nan]] * 2]),
            np.append(distinct, 0),
        )
        z = np.empty((0, 0))
        if self._belief:
            z = np.array([factors.column(feature) for feature in self._features], np.float64)
            z = basis.matrix[:q, :q].T @ (z - basis.centre[:q, None])
        level, spread = drift.level_at(places, times[codes], z, self._belief)
        eta += level / basis.y_scale + shared[0, codes]
        return spread / basis.y_scale**2 + self._growth * shared[1, codes] if self._belief else None
