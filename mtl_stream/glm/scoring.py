"""The number of components, chosen on the marginal likelihood.

The search on the units' quadratic forms only proposes mixtures. A form ignores the skew of a unit's
likelihood, which over many small units can pass for a subgroup. A proposal in a view is scored as
the mixture whose components differ in the view's terms, and in the others only as those predict.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mtl_stream.fusion.candidates import Limits
from mtl_stream.glm.climber import tolerance
from mtl_stream.glm.estimates import Estimates
from mtl_stream.glm.integral import Pairs
from mtl_stream.glm.objective import Objective, Point
from mtl_stream.glm.sampled import are_many, climb
from mtl_stream.glm.starts import start_given
from mtl_stream.mixed.evidence import Evidence
from mtl_stream.mixed.reml import Known
from mtl_stream.mixture import moves
from mtl_stream.mixture.likelihood import Likelihood, Mixture, maximise, posterior
from mtl_stream.mixture.search import CLOSE, STEPS, price

# A candidate is left once its next step promises this share of what it trails the best by.
_HOPELESS = 0.05


def _residuals(root: np.ndarray, tied: list[int]) -> np.ndarray:
    """Return (n, q) what makes of theta each `tied` term, less its regression on the others."""
    found, others = np.eye(len(root))[tied], np.delete(np.arange(len(root)), tied)
    found[:, others] = -root[tied] @ np.linalg.pinv(root[others])
    return found


class Scorer:
    """The exact optimum near each proposal. `pooled` is the objective of one subgroup.

    `tied` are the heterogeneous terms that the proposals' view leaves out.
    """

    def __init__(
        self,
        evidence: Evidence,
        known: Known,
        limits: Limits,
        pooled: Objective,
        tied: list[int],
    ) -> None:
        self._evidence, self._known, self._limits, self._pooled = evidence, known, limits, pooled
        self._tied, self._frame = tied, pooled.frame
        if tied:
            self._frame = replace(pooled.frame, tied=_residuals(pooled.best.estimates.root, tied))
        self.objectives: dict[int, Objective] = {}  # each at its best
        self.criterion: dict[int, float] = {}

    def run(self, proposals: Mapping[int, Mixture], by_forms: Mapping[int, float]) -> None:
        """Score the best `by_forms` and the smallest, and then the neighbours of the best."""
        waiting, tried = [min(proposals, key=by_forms.__getitem__), min(proposals)], set[int]()
        while waiting := [size for size in waiting if size not in tried]:
            tried.add(size := waiting.pop(0))
            if size == 1:
                self._climb(self._pooled)
            elif start := self._start(size, proposals.get(size)):
                pairs = Pairs.every(self._evidence.forms.n_units, size)
                problem = replace(self._pooled.problem, pairs=pairs)
                self._climb(Objective(problem, self._frame, start))
            if min(proposals) in tried and self.criterion:
                best = min(self.criterion, key=self.criterion.__getitem__)
                waiting = [best - 1] * (best > min(proposals))
                waiting += [best + 1] * self._may_grow(best, proposals, by_forms)

    def _may_grow(
        self, size: int, proposals: Mapping[int, Mixture], by_forms: Mapping[int, float]
    ) -> bool:
        """Among many units a climb is slow, so the forms must gain half of a component's price."""
        forms, pair = self._evidence.forms, [proposals.get(each) for each in (size, size + 1)]
        if size >= min(self._limits.most, forms.n_units):
            return False
        if not (are_many(forms.n_units) and pair[0] and pair[1]) or pair[0].tail:
            return True
        dearer = price(pair[1], forms, self._known) - price(pair[0], forms, self._known)
        return bool(by_forms[size + 1] - by_forms[size] < dearer / 2)

    def _start(self, size: int, proposal: Mixture | None) -> Estimates | None:
        """Return the proposal, or one more component than the last, whichever the forms prefer.

        A proposal with Student's tails may hold outlying units in them. Here tails are normal, and
        those units need a component.
        """
        forms, known, basis = self._evidence.forms, self._known, self._evidence.basis
        if self._tied:
            return self._lifted(proposal) if proposal else None
        starts = [replace(proposal, tail=0.0)] if proposal else []
        if size - 1 in self.objectives and (not proposal or proposal.tail):
            smaller = self.objectives[size - 1].best.estimates.working(basis)
            starts.append(moves.birth(Likelihood(forms, known, smaller)))
        if not starts:
            return None
        fits = [Likelihood(forms, known, start) for start in starts]
        if not proposal or proposal.tail:
            fits = [
                maximise(forms, known, each.mixture, tolerance=CLOSE, max_iterations=STEPS).point
                for each in fits
            ]
        best = min(fits, key=lambda fit: fit.deviance)
        return Estimates.of(
            moves.inside(best.mixture, best), basis, self._pooled.best.estimates.phi
        )

    def _lifted(self, proposal: Mixture) -> Estimates:
        """Return the whole mixture that has the members of one in a view."""
        one, members = (
            self._pooled.best.estimates,
            posterior(self._evidence.forms, proposal).membership,
        )
        start = start_given(self._evidence, self._known, members, self._frame, one.phi)
        assert self._frame.tied is not None
        start.alpha[:, self._tied] -= (start.alpha - one.alpha) @ self._frame.tied.T
        return start

    def _score(self, point: Point) -> float:
        mixture = point.estimates.working(self._evidence.basis)
        forms = self._evidence.forms
        saved = (mixture.n_subgroups - 1) * len(self._tied) * np.log(forms.n_units)
        return float(-2 * point.integral.loglik + price(mixture, forms, self._known) - saved)

    def _climb(self, objective: Objective) -> None:
        behind = self._score(objective.best) - min(self.criterion.values(), default=np.inf)
        n_units, size = self._evidence.forms.n_units, objective.shape[0]
        close = tolerance(n_units) if are_many(n_units) and not self.criterion else CLOSE
        climb(objective, max(close, _HOPELESS * behind), STEPS)
        labels = objective.best.integral.membership().argmax(axis=0)
        least = np.bincount(labels, minlength=size).min()
        if (
            self._limits.min_size == 1
            or least >= self._limits.min_size
            or size == self._limits.most == self._limits.fewest
        ):
            self.objectives[size], self.criterion[size] = objective, self._score(objective.best)
