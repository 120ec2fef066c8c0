"""The one seam between the rows, however they were read, and the estimators."""

from dataclasses import dataclass, replace

import numpy as np

from mtl_stream.mixed.basis import Basis, whitening
from mtl_stream.mixed.forms import Forms
from mtl_stream.mixed.gls import Gls
from mtl_stream.mixed.kernels import factor_units, multiply_packed
from mtl_stream.summaries.moments import Moments, packed, pair_places, unpacked


@dataclass(frozen=True)
class Evidence:
    """All that the estimators know of the rows."""

    forms: Forms
    basis: Basis
    terms: tuple[str, ...]  # the names of z and x
    log_weight: float
    count: np.ndarray  # (M,) rows
    # (M, pairs) each unit's part of `forms.within`: the upper triangle, in the user's columns
    rests: np.ndarray
    weight: np.ndarray  # (M,) what each unit's sums of squares have been multiplied by
    prior: np.ndarray | float = 0.0  # the part of `forms.within` that is no unit's, as `rests` are

    @classmethod
    def of(
        cls,
        rows: np.ndarray,
        rests: np.ndarray,
        count: np.ndarray,
        basis: Basis,
        terms: tuple[str, ...],
        log_weight: float,
        prior: np.ndarray | float = 0.0,
    ) -> "Evidence":
        """Return the evidence in `rows` (q, k, M) of the user's columns, which it overwrites."""
        for row in rows:
            row[...] = basis.matrix.T @ row
        tail, weight = basis.matrix[basis.q :, basis.q :], np.ones(len(count))
        forms = Forms(rows, tail.T @ (unpacked(weight @ rests) + prior) @ tail, float(count.sum()))
        return cls(forms, basis, terms, log_weight, count, rests, weight, prior)

    @property
    def _tail(self) -> np.ndarray:
        return self.basis.matrix[self.basis.q :, self.basis.q :]

    @property
    def within_dof(self) -> np.ndarray:
        """(M,) the rows that each unit has to spare after its own theta."""
        return np.maximum(self.count - self.forms.rank, 0)

    def within(self, units: np.ndarray) -> np.ndarray:
        """Return (m, p + 1, p + 1) the parts of `forms.within` that these units give."""
        blocks = unpacked(self.rests[units] * self.weight[units, None])
        return self._tail.T @ blocks @ self._tail

    def pooled_within(self, weight: np.ndarray) -> np.ndarray:
        """Return `forms.within`, were each unit's part multiplied by `weight` (M,)."""
        return (
            self._tail.T @ (unpacked((self.weight * weight) @ self.rests) + self.prior) @ self._tail
        )

    def within_trace(self, matrix: np.ndarray) -> np.ndarray:
        """Return (M,) the trace of `matrix` (p + 1, p + 1) times each unit's part."""
        return self.weight * (self.rests @ packed(self._tail @ matrix @ self._tail.T))

    def within_squares(self, beta: np.ndarray) -> np.ndarray:
        """Return (M,) each unit's squared residuals about `beta` and its own best theta."""
        tail = np.append(-beta, 1.0)
        return np.maximum(self.within_trace(np.outer(tail, tail)), 0.0)

    def within_scores(self, beta: np.ndarray) -> np.ndarray:
        """Return (M, p) the product of x with those residuals."""
        vector = self._tail @ np.append(-beta, 1.0)
        products = np.zeros((len(self.rests), len(vector)))
        multiply_packed(self.rests, vector, products)
        return products @ self._tail[:, :-1] * self.weight[:, None]

    def from_prior(self, gls: Gls) -> np.ndarray | float:
        """Return (D, D) the part of `gls.covariance()` that the prior accounts for."""
        if not isinstance(self.prior, np.ndarray):
            return 0.0
        through = gls.covariance()[:, gls.alpha.size :] @ self._tail[:-1, :-1].T
        return through @ self.prior[:-1, :-1] @ through.T

    def without(self, units: np.ndarray) -> "Evidence":
        """Give the marked `units` (M,) a theta of their own, with no say in alpha or Psi."""
        if not units.any():
            return self
        forms = self.forms
        n_rows = forms.n_rows - float(forms.rank @ units)
        return replace(self, forms=replace(forms, rows=forms.rows * ~units, n_rows=n_rows))

    def reweigh(self, weight: np.ndarray, *, whiten: bool = False) -> "Evidence":
        """Multiply each unit's sums by `weight` (M,), and with `whiten` choose the basis anew."""
        rows, within = self.forms.rows * np.sqrt(weight), self.pooled_within(weight)
        basis = self.basis
        if whiten:
            matrix = whitening(
                gram_of(rows, within),
                np.zeros(len(basis.centre)),
                self.forms.n_rows,
                [*self.terms, "the response"],
            )
            rows, tail = matrix.T @ rows, matrix[basis.q :, basis.q :]
            within, basis = tail.T @ within @ tail, replace(basis, matrix=basis.matrix @ matrix)
        return replace(
            self,
            forms=replace(self.forms, rows=rows, within=within),
            basis=basis,
            log_weight=self.log_weight + self.count @ np.log(weight),
            weight=self.weight * weight,
        )


def gram_of(rows: np.ndarray, within: np.ndarray) -> np.ndarray:
    """Return (k, k) the cross-products of all rows."""
    gram = np.sum([row @ row.T for row in rows], axis=0)
    gram[len(rows) :, len(rows) :] += within
    return gram


def gather_evidence(moments: Moments, basis: Basis | None = None) -> Evidence:
    """Factor each unit's moments, in a given basis or in the one that whitens them."""
    columns, q = moments.columns, len(moments.heterogeneous)
    k, n_units, terms = len(columns), len(moments.count), moments.heterogeneous + moments.common
    intercept = int(np.argmin(columns)) if columns.min() < 0 else -1

    mean = np.ones((k, n_units))
    mean[columns >= 0] = moments.mean.T[columns[columns >= 0]]
    grand = mean @ moments.weight / moments.weight.sum()
    centre = np.where(np.arange(k) > intercept, grand, 0.0) if intercept >= 0 else np.zeros(k)
    if moments.origin is None:
        mean -= (centre if basis is None else basis.centre)[:, None]
    else:
        centre, intercept = moments.origin
    prior = 0.0 if moments.prior is None else moments.prior

    rows, rests = np.zeros((q, k, n_units)), np.empty((n_units, (k - q) * (k - q + 1) // 2))
    cross = np.require(moments.cross, np.float64, ["C", "W"])
    weight = np.require(moments.weight, np.float64, ["C", "W"])
    factor_units(cross, pair_places(columns, moments.mean.shape[1]), mean, weight, rows, rests)
    if basis is None:
        gram = gram_of(rows, unpacked(np.ones(n_units) @ rests) + prior)
        size = grand**2 * weight.sum()
        names = [*terms, moments.response]
        matrix = whitening(gram, size, float(moments.count.sum()), names, centre, intercept)
        basis = Basis(centre, matrix, q, intercept)
    return Evidence.of(rows, rests, moments.count, basis, terms, moments.log_weight, prior)
