"""What the units' moments show before any search: wild values, and each unit's noise."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

from mtl_stream.columns.matching import find_units
from mtl_stream.errors import ModelError
from mtl_stream.fitting.estimate import Weighing
from mtl_stream.fitting.wild import LEAST_SUSPECT, Extremes, reach
from mtl_stream.mixed.basis import CollinearError
from mtl_stream.mixed.evidence import Evidence, gather_evidence
from mtl_stream.mixed.noise import LEAST_TRUST, fit_noise, log_density
from mtl_stream.model.record import Sample
from mtl_stream.streaming.codes import Tails
from mtl_stream.streaming.rows import Bounds, Fences
from mtl_stream.summaries.census import Census, some
from mtl_stream.summaries.moments import Moments

_WILD_TRUST = 0.01  # a unit whose noise leaves it less than this has a wild response
_WILD_SHARE, _FEWEST_WILD = 0.1, 2  # more rows than both are the unit's nature, and not wild
_FEW_UNITS = 0.02  # a larger share of units that lie far out is a subgroup


def _is_collinear(moments: Moments) -> bool:
    try:
        gather_evidence(moments)
    except ModelError as error:
        return isinstance(error, CollinearError)
    return False


class Inspection:
    """`gather` gives the evidence of the moments as they are. `always` is as in `fit_noise`."""

    def __init__(self, extremes: Extremes, gather: Callable[[], Evidence], *, always: bool) -> None:
        self.extremes, repaired = extremes, extremes.repaired()
        # A repair breaks any exact relation between the columns. Fill values can feign one, but
        # not in the other units too.
        if extremes.wild.any() and _is_collinear(extremes.moments.take(~extremes.wild.any(axis=1))):
            gather()
        self.moments = repaired
        self.evidence = gather() if repaired is extremes.moments else gather_evidence(repaired)
        self._sigma2, self._law, self._squares = fit_noise(
            self.evidence, 1.0 * (extremes.ordinary | extremes.at_ends), always=always
        )
        noise = self._law.of(self._squares, self.evidence.within_dof)
        # A response that is constant, or has no row to spare, is judged by its size alone.
        far = extremes.far_responses() * (noise.trust == 1)
        if np.count_nonzero(far) <= max(_FEW_UNITS * len(far), 1):
            far *= (self.evidence.within_dof == 0) | extremes.constant
            noise = noise._replace(
                ratio=np.where(far > 0, far**2, noise.ratio),
                trust=np.where(far > 0, LEAST_TRUST / np.maximum(far, 1), noise.trust),
            )
        features = extremes.wild.any(axis=1)
        self._noise = noise._replace(trust=np.where(features, LEAST_TRUST, noise.trust))
        self.wild = extremes.wild.copy()  # (M, c)
        self.wild[:, -1] = (noise.trust < _WILD_TRUST) & (~features | extremes.suspect[:, -1])

    @classmethod
    def of(cls, moments: Moments, least: float = LEAST_SUSPECT) -> "Inspection":
        return cls(Extremes(moments, least), partial(gather_evidence, moments), always=False)

    @property
    def trust(self) -> np.ndarray:
        return self._noise.trust

    @property
    def intact(self) -> np.ndarray:
        """(M,) whether a unit's `moments` are as they were given."""
        if (given := self.extremes.moments) is self.moments:
            return np.ones(len(given.count), bool)
        return (given.mean == self.moments.mean).all(1) & (given.cross == self.moments.cross).all(1)

    @property
    def noisy(self) -> np.ndarray:
        """(M,) whether a unit's noise is past the fence."""
        return self._noise.trust < 1

    def weighed(self) -> tuple[Evidence, float | None, Weighing]:
        """Return the evidence weighted by each unit's noise, the user's sigma2, and the weights."""
        noise, law, dof = self._noise, self._law, self.evidence.within_dof
        if law.df == np.inf and (noise.trust == 1).all():
            return self.evidence, None, Weighing(law, noise, self.evidence, 0.0)
        evidence, outside = self.evidence.reweigh(1 / noise.ratio, whiten=True), noise.trust < 1
        known = log_density(self._squares, dof, noise.ratio, np.full(len(dof), np.inf))
        marginal = log_density(
            self._squares, dof, np.full(len(dof), law.scale), np.full(len(dof), law.df)
        )
        trusted = evidence.reweigh(noise.ratio * noise.trust)
        weighing = Weighing(law, noise, trusted, float((marginal - known) @ ~outside))
        sigma2 = self._sigma2 / self.evidence.basis.y_scale**2 if self._squares.any() else None
        return evidence, sigma2, weighing

    def caution(self, units: pd.Index, columns: np.ndarray, outcome: str) -> list[str]:
        """Name the units that `columns` (M, c) marks, with what was done."""
        return [
            f"{name} has wild values in {np.count_nonzero(wild):,} of the units: "
            f"{some(units[wild])}. {outcome}"
            for name, wild in zip(self.extremes.names, columns.T, strict=True)
            if wild.any()
        ]


def _most_lost(extremes: Extremes, *, weighs: bool) -> np.ndarray:
    """Return (M,) how many rows each unit may lose. With more that are wild, it keeps them all.

    A fit that `weighs` its units can take such a unit's say instead. In any other, a wild feature
    would decide its coefficient, so a unit may lose half, or all if its mean stands alone.
    """
    count, means = extremes.moments.count, extremes.moments.mean[:, extremes.columns]
    most = np.minimum(np.maximum(_WILD_SHARE * count, _FEWEST_WILD), count / 2)
    for wild, mean in zip(extremes.wild.T, means.T, strict=True):
        if wild.any() and not weighs:
            share = np.where(np.isin(mean, Tails().plus(mean).isolated()), 1.0, 0.5)
            most = np.maximum(most, wild * share * count)
    return most


def drop_wild_rows(
    found: Inspection,
    sample: Sample,
    reread: Callable[[Fences], Census],
    response: np.ndarray | bool = True,
    measured: Moments | None = None,
    *,
    weighs: bool = True,
) -> list[str] | None:
    """Read the rows again without the wild ones, if that can help, and say what was left out.

    A row is wild if it is of a wild unit, and outside all that ordinary units can hold.
    `response` (M,) says in which units the response can be. `measured` has the moments of the
    rows as they are read, if those that were inspected are net of further effects. `weighs` is
    as in `_most_lost`.
    """
    extremes, wild = found.extremes, found.wild.copy()
    wild[:, -1] &= response
    if not wild.any() or not (ordinary := extremes.ordinary & ~wild.any(axis=1)).any():
        return None
    low, high = reach(measured or extremes.moments)
    lowest, highest = low[ordinary].min(axis=0), high[ordinary].max(axis=0)
    wild &= (low < lowest) | (high > highest)
    if not wild.any():
        return None
    features = [*(feature for feature in sample.design.features if feature.parts), None]
    most = _most_lost(extremes, weighs=weighs)
    while wild.any():
        bounds = [
            Bounds(features[j], sample.units[wild[:, j]], lowest[j], highest[j])
            for j in np.flatnonzero(wild.any(axis=0))
        ]
        cleaned = reread(tuple(bounds))
        lost = sample.count - np.append(cleaned.count, 0)[find_units(cleaned.units, sample.units)]
        if (lost <= most).all():
            outcome = "Those rows were dropped. To keep them, give noise='common'."
            return found.caution(sample.units, wild & (lost > 0)[:, None], outcome)
        wild[lost > most] = False
    reread(())
    return []
