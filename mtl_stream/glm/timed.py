"""Drift for a binary or count response: a linear model of the working response, fitted in turn.

Each row's eta is taken as normal, so this is the Gaussian variational approximation. Rows that vary
more than their family allows show as drift of a short reach.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from mtl_stream.columns.matching import UnitFinder
from mtl_stream.families import FAMILIES
from mtl_stream.fitting.members import Grouping, Purpose
from mtl_stream.fitting.options import FitOptions
from mtl_stream.fitting.supplier import Supplier
from mtl_stream.fitting.time import TimeSupplier
from mtl_stream.fusion.candidates import Candidates, FusionPath
from mtl_stream.glm.supplier import GlmSupplier
from mtl_stream.glm.working import Link, working_summaries
from mtl_stream.mixed.evidence import Evidence
from mtl_stream.mixed.reml import Known
from mtl_stream.model.record import Model
from mtl_stream.model.solution import Solution
from mtl_stream.model.updating import with_rows
from mtl_stream.predict.predictor import Predictor
from mtl_stream.streaming.rows import Rows
from mtl_stream.summaries.summaries import Summaries

_SETTLED = 0.02  # the move in a turn of each unit's eta, and of its spread, as a root mean square
_MOST_TURNS = 40


def _link(
    predictors: Sequence[Predictor], rows: Rows, _: UnitFinder
) -> tuple[np.ndarray, np.ndarray]:
    mean, variance = np.mean([each.linear(rows.block) for each in predictors], axis=0)
    return mean, variance


def _move(old: Summaries, new: Summaries) -> float:
    """Return how far the units' working rows have changed: their mean, and their weight."""
    steps = (new.mean[:, -1] - old.mean[:, -1]) ** 2 + np.log(new.weight / old.weight) ** 2
    return float(np.sqrt(steps.mean()))


class TimedGlmSupplier(GlmSupplier):
    def _working(self, link: Link | None) -> Summaries:
        with self.stages.measure("stream"):
            return working_summaries(
                self._passes.rows, self._passes.model, link, np.ones(len(FAMILIES))
            )

    def _fit(self, working: Summaries) -> tuple[Evidence, Known]:
        self._summaries = working
        self._linear = TimeSupplier(
            working, self.sample.design, self.stages, None, self._passes.threads
        )
        prepared = self._linear.prepare_estimable(self._options)
        self.drop(self._linear.sample.design.aliases)
        return prepared

    def _turns(self, fitted: Callable[[Summaries], Model]) -> tuple[Summaries, bool]:
        """Return the working rows that their own fit leaves as they are, and whether it does.

        With rare events, a wide spread of eta raises a row's weight, which narrows the spread, so
        plain turns swing. Each turn that moves no less than the last averages over one more fit.
        """
        working, last, n_kept = self._working(None), np.inf, 1
        predictors: list[Predictor] = []
        for _ in range(_MOST_TURNS):
            latest = Predictor(fitted(working), "unit", None, "response")
            predictors = [latest, *predictors][:n_kept]
            old, working = working, self._working(partial(_link, predictors))
            if (move := _move(old, working)) < _SETTLED:
                return working, True
            n_kept, last = n_kept + (move >= last), move
        return working, False

    def _one_subgroup(self, working: Summaries) -> Model:
        self._fit(working)
        solution = self._linear.settle(np.zeros(self.sample.n_units, int), Purpose())[0]
        return Model(
            **vars(self.sample),
            solution=solution,
            method="labels",
            penalty="",
            chosen_by="user",
            group_on=(),
            fusion_path=FusionPath.of([], [], 0, solution.basis.q),
            candidates=np.empty(0),
            criterion=np.empty(0),
            cautions=(),
            stages={},
        )

    def prepare(self, options: FitOptions) -> tuple[Evidence, Known]:
        self.inspect(options)
        self._options = replace(options, noise="common", sigma2=1.0)
        working, settled = self._turns(self._one_subgroup)
        self._unsettled = "" if settled else "The search for the drift"
        return self._fit(working)

    def rescore(self, found: Candidates[Grouping]) -> Candidates[Grouping]:
        return found

    def improve(self, grouping: Grouping) -> tuple[Evidence, Known] | None:
        return self._linear.improve(grouping)

    def settle(self, grouping: Grouping, purpose: Purpose) -> tuple[Solution, str]:
        solution, unconverged = self._linear.settle(grouping, purpose)
        self.sample = replace(
            self.sample,
            dispersion={self.sample.family: 1.0},
            n_passes=self._passes.rows.count,
        )
        return solution, unconverged or self._unsettled

    def cautions(self, solution: Solution) -> list[str]:
        return self._cautions

    def take(self, drawn: np.ndarray) -> Supplier:
        return self._linear.take(drawn)

    def update(self, fit: Model, features: pd.DataFrame | None) -> Model:
        """Return the fit after these rows, as `with_rows` does."""
        updated = partial(with_rows, fit, features=features)
        return updated(self._turns(updated)[0])
