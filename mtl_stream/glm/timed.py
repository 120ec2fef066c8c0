"""Drift for a binary or count response: a linear model of the working response, fitted in turn.

Each row's eta is taken as normal, so this is the Gaussian variational approximation. Rows that vary
more than their family allows show as drift of a short reach.
"""

from dataclasses import replace
from functools import partial

import numpy as np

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


def _link(predictor: Predictor, rows: Rows, _: UnitFinder) -> tuple[np.ndarray, np.ndarray]:
    return predictor.linear(rows.block)


def _link_of(fit: Model) -> Link:
    return partial(_link, Predictor(fit, "unit", None, "response"))


def _moved(old: Summaries, new: Summaries) -> bool:
    """Tell whether the working rows have changed: their mean, or their weight."""
    steps = np.append(new.mean[:, -1] - old.mean[:, -1], np.log(new.weight / old.weight))
    return bool(np.mean(steps**2) > _SETTLED**2 / 2)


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

    def _turns(self, labels: np.ndarray) -> tuple[Evidence, Known]:
        """Fit, and read the rows again at that fit, until they stay as they are."""
        for _ in range(_MOST_TURNS):
            solution = self._linear.settle(labels, Purpose())[0]
            none = np.empty(0)
            fit = Model(
                **vars(self.sample),
                solution=solution,
                method="labels",
                penalty="",
                chosen_by="user",
                group_on=(),
                fusion_path=FusionPath.of([], [], 0, solution.basis.q),
                candidates=none,
                criterion=none,
                cautions=(),
                stages={},
            )
            last, prepared = self._summaries, self._fit(self._working(_link_of(fit)))
            if not _moved(last, self._summaries):
                return prepared
        self._unsettled = "The search for the drift"
        return prepared

    def prepare(self, options: FitOptions) -> tuple[Evidence, Known]:
        self.inspect(options)
        self._options = replace(options, noise="common", sigma2=1.0)
        self._unsettled = ""
        self._fit(self._working(None))
        return self._turns(np.zeros(self.sample.n_units, int))

    def rescore(self, found: Candidates[Grouping]) -> Candidates[Grouping]:
        return found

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

    def update(self, fit: Model) -> Model:
        """Return the fit after these rows, as `with_rows` does."""
        working = self._working(None)
        for _ in range(_MOST_TURNS):
            last, working = working, self._working(_link_of(with_rows(fit, working)))
            if not _moved(last, working):
                break
        return with_rows(fit, working)
