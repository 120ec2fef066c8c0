"""The columns that are filtered for drift, and the evidence in their innovations."""

from dataclasses import replace

import numpy as np

from mtl_stream.drift.timeline import Timeline
from mtl_stream.mixed.basis import Basis
from mtl_stream.mixed.evidence import Evidence, gather_evidence
from mtl_stream.mixed.reml import Known, MixedFit, fit_mixed
from mtl_stream.summaries.moments import Moments

# Of a column's squares. It holds those that only periods tell apart, until their series does.
_RIDGE = 1e-9
_ROUNDING = 1e-10  # of the squares of the effects in z
_CLOSE = 1e-3  # in the deviance


def in_columns(evidence: Evidence, fitted: MixedFit) -> tuple[np.ndarray, np.ndarray]:
    """Return a root of Psi / sigma2, and (r,) what makes the first subgroup's residual."""
    basis, gls = evidence.basis, fitted.gls
    residual = basis.matrix @ np.r_[-gls.alpha[0], -gls.beta, 1.0] / basis.y_scale
    return basis.matrix[: basis.q, : basis.q] @ fitted.factor, residual


class Columns:
    """They are z as it is, x less its effects, the effects e in z, and y less its effects.

    `solved` (k, L) has the effects in each centred column of z, x and y. Only the combinations of
    z that have some get a column e. A unit counts by its `weight`, and `sigma2` may be known.
    """

    def __init__(
        self,
        timeline: Timeline,
        moments: Moments,
        basis: Basis,
        solved: np.ndarray,
        weight: np.ndarray,
        sigma2: float | None,
    ) -> None:
        self.timeline, self.moments, self.basis = timeline, moments, basis
        self.weight, self.sigma2 = weight, sigma2
        q, k = basis.q, len(solved)
        scaled = basis.matrix[:q, :q].T @ solved[:q]
        values, vectors = np.linalg.eigh(scaled @ scaled.T)
        kept = values > _ROUNDING * max(values[-1], 1.0)
        free = (basis.matrix[:q, :q] @ vectors[:, kept] / np.sqrt(values[kept])).T
        # From [z x y] to [x e y].
        self.order = np.insert(
            np.eye(k)[q:], [k - q - 1] * len(free), np.pad(free, ((0, 0), (0, k - q))), 0
        )
        self.is_e = np.count_nonzero(self.order[:, :q], axis=1) > 0
        mix = np.vstack([np.eye(q, k), ~self.is_e[:, None] * self.order])
        self.loadings = mix @ timeline.table.centred(basis)
        self.folded = timeline.lost_in_folding(moments, basis, mix.T)
        self._ridge = _RIDGE * self.series(solved)[:-1] ** 2 @ timeline.sizes[1]

    def effects(self, solved: np.ndarray) -> np.ndarray:
        """Return what `Timeline.visit` needs beside the `loadings`."""
        return np.pad(-self.order @ solved, ((self.basis.q, 0), (0, 0)))

    def series(self, solved: np.ndarray) -> np.ndarray:
        """Return (r, T) the periods' effects in x, e and y."""
        return self.order @ solved[:, self.timeline.periods]

    def evidence(
        self, gram: np.ndarray, units: np.ndarray, weight: np.ndarray, prior: np.ndarray | float
    ) -> Evidence:
        """`gram` and `weight` are of these `units`, who get their share of all units' `prior`."""
        r, own = len(self.loadings), self.moments.take(units)
        share = own.weight.sum() / self.moments.weight.sum()
        moments = replace(
            own,
            common=own.common + ("the periods",) * int(self.is_e.sum()),
            columns=np.arange(r),
            mean=np.zeros((len(units), r)),
            cross=gram * weight[:, None],
            prior=share * (prior + np.diag(np.append(self._ridge, 0.0))),
        )
        return gather_evidence(moments)

    def fit(self, evidence: Evidence, membership: np.ndarray, scale: float = 1.0) -> MixedFit:
        """Return the fit by maximum likelihood. A known sigma2 is multiplied by `scale`."""
        sigma2 = self.sigma2 and scale * self.sigma2 * evidence.basis.y_scale**2
        return fit_mixed(evidence.forms, membership, Known(None, sigma2, False), tolerance=_CLOSE)
