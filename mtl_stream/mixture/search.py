"""The search among mixtures for the one with the lowest criterion."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from mtl_stream.fusion.candidates import Limits
from mtl_stream.mixed.forms import Forms
from mtl_stream.mixed.reml import Known
from mtl_stream.mixture import moves
from mtl_stream.mixture.likelihood import Likelihood, Mixture, maximise, posterior

# Each further subgroup is taken to be a tenth as likely beforehand.
_PRIOR_COST = 2 * np.log(10)
FIRST_TAIL = 1 / 5  # Student's 5 degrees of freedom: a start that is clearly not normal
CLOSE, STEPS = 0.02, 25  # the tolerance and the cap of a climb whose criterion is compared


def price(mixture: Mixture, forms: Forms, known: Known) -> float:
    """Return what the BIC over units adds to the deviance, with a correction for few units.

    Estimating Psi uses up S + q + 1 units, and among the few that may be left, chance clumps look
    like subgroups. The factor for that is the one in the corrected AIC.
    """
    n_units, q, size = forms.n_units, forms.q, mixture.n_subgroups
    left = n_units - (size + q + 1 if known.root is None else 0)
    count = (size - 1) * (q + 1) * n_units / max(left, 0.5) + bool(mixture.tail)
    return float(count * np.log(n_units) + _PRIOR_COST * size)


class Search:
    """The best mixture found so far on some units, for each number of components.

    `advance` is called after each climb.
    """

    def __init__(
        self, forms: Forms, known: Known, limits: Limits, advance: Callable[[], None]
    ) -> None:
        self.forms, self.known, self.limits, self._advance = forms, known, limits, advance
        self.found: dict[int, Likelihood] = {}

    def criterion(self, fitted: Likelihood) -> float:
        return fitted.deviance + price(fitted.mixture, self.forms, self.known)

    @property
    def best(self) -> Likelihood:
        """The best mixture within the limits, or else the nearest to them."""
        allowed = [fit for size, fit in self.found.items() if size >= self.limits.fewest]
        return min(allowed or [self.found[max(self.found)]], key=self.criterion)

    def too_small(self, fitted: Likelihood) -> int | None:
        """Return a subgroup that has fewer units than the user allows, if there is one."""
        if self.limits.min_size == 1:
            return None
        labels = posterior(self.forms, fitted.mixture).membership.argmax(axis=0)
        counts = np.bincount(labels, minlength=fitted.mixture.n_subgroups)
        return int(counts.argmin()) if counts.min() < self.limits.min_size else None

    def climb(self, start: Mixture, steps: int = STEPS) -> Likelihood:
        """Fit from `start`, closely enough to compare criteria, and keep it if it is the best."""
        rival = np.inf
        if self.found:
            rival = self.criterion(self.best) - price(start, self.forms, self.known)
        fitted = maximise(
            self.forms, self.known, start, tolerance=CLOSE, max_iterations=steps, rival=rival
        ).point
        size = start.n_subgroups
        if (
            size <= self.limits.most
            and (
                size not in self.found or self.criterion(fitted) < self.criterion(self.found[size])
            )
            and (size == 1 or self.too_small(fitted) is None)
        ):
            self.found[size] = fitted
        self._advance()
        return fitted

    def descend(self, start: Mixture, *, patience: float = np.inf) -> None:
        """Merge subgroups until `patience` levels bring no gain, then fit the best closely."""
        levels = [self.climb(start, 4)]
        while levels[-1].mixture.n_subgroups > max(2, self.limits.fewest):
            if len(levels) - np.argmin([self.criterion(level) for level in levels]) > patience:
                break
            levels.append(self.climb(self._merged(levels[-1]), 4))
        self.climb(self.best.mixture, 60)

    def _merged(self, fitted: Likelihood) -> Mixture:
        """Merge one pair, or several while each costs less than it saves."""
        size, joined = fitted.mixture.n_subgroups, fitted
        for _ in range(min(size // 5, size - self.limits.fewest - 3)):
            trial = Likelihood(self.forms, self.known, moves.merge(joined))
            if self.criterion(trial) > self.criterion(joined):
                break
            joined = trial
        if joined is not fitted:
            return joined.mixture
        if (small := self.too_small(fitted)) is None:
            return moves.merge(fitted, tries=3)
        # Units that may not stand alone are often outliers, which only heavy tails can hold.
        heavy = Likelihood(self.forms, self.known, replace(fitted.mixture, tail=FIRST_TAIL))
        starts = [moves.merge(each, tries=3, must=small) for each in (fitted, heavy)]
        return min(starts, key=lambda start: Likelihood(self.forms, self.known, start).deviance)

    def improve(self, steps: float = np.inf) -> bool:
        """Add or remove components while the criterion falls. Return whether it has stopped."""
        while steps > 0:
            fitted = self.best
            size, larger = fitted.mixture.n_subgroups, []
            each = price(fitted.mixture, self.forms, self.known) / size
            birth = partial(moves.birth, price=each, most=max(self.limits.most - size, 1))
            for move in (birth, moves.split):
                if size < self.forms.n_units and self.best is fitted:
                    larger.append(self.climb(moves.inside(move(fitted), fitted)))
            if self.best is fitted and larger and size > 1:
                # Adding one subgroup and then merging another pair moves a misplaced one.
                self.climb(moves.merge(min(larger, key=self.criterion), tries=3))
            if self.best is fitted and size > self.limits.fewest:
                self.climb(moves.merge(fitted, tries=3, must=self.too_small(fitted)))
            gain = self.criterion(fitted) - self.criterion(self.best)
            if self.best.mixture.n_subgroups == size and gain < 1:
                return True
            steps -= 1
        return False

    def try_other_tails(self, steps: float = np.inf) -> None:
        """Swap normal and Student's tails. Under the first, outlying units pass for subgroups."""
        fitted = self.best
        tail = 0.0 if fitted.mixture.tail else FIRST_TAIL
        if fitted.mixture.n_subgroups > 1:
            self.descend(replace(moves.inside(fitted.mixture, fitted), tail=tail), patience=1)
        else:
            self.climb(replace(self.found[1].mixture, tail=tail))
        if bool(self.best.mixture.tail) == bool(tail):
            self.improve(steps)
