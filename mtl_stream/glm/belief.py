"""A normal distribution for the linear predictor of every row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mtl_stream.mixed.basis import Basis


@dataclass(frozen=True)
class Belief:
    """For the columns w = [z x] - centre, eta has mean w'(theta_i, beta) + level + offset.

    Its variance is z'C_i z, with z centred likewise.
    """

    centre: np.ndarray  # (q + p,)
    level: float
    theta: np.ndarray  # (M, q)
    beta: np.ndarray  # (p,)
    covariance: np.ndarray  # (M, q, q)

    @classmethod
    def of(
        cls, basis: Basis, theta: np.ndarray, beta: np.ndarray, covariance: np.ndarray
    ) -> "Belief":
        """Return the belief with these values in working coordinates."""
        q, matrix = basis.q, basis.matrix / basis.y_scale
        shared = matrix[:-1, q:] @ np.append(beta, -1.0)
        return cls(
            centre=basis.centre[:-1],
            level=float(basis.centre[-1]),
            theta=np.ascontiguousarray(theta @ matrix[:q, :q].T + shared[:q]),
            beta=shared[q:],
            covariance=np.ascontiguousarray(matrix[:q, :q] @ covariance @ matrix[:q, :q].T),
        )

    @classmethod
    def blend(cls, beliefs: Sequence["Belief"], weights: np.ndarray) -> "Belief":
        """Return a weighted sum of beliefs that share one centre."""
        names = ("level", "theta", "beta", "covariance")
        sums = (
            sum(w * getattr(b, name) for w, b in zip(weights, beliefs, strict=True))
            for name in names
        )
        return replace(beliefs[0], **dict(zip(names, sums, strict=True)))  # type: ignore[arg-type]

    def at(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return eta's mean (M,) and variance (M,) at one row of [z x] a unit, without offsets."""
        z, x = np.hsplit(columns - self.centre, [self.theta.shape[1]])
        mean = np.einsum("ma,ma->m", z, self.theta) + x @ self.beta + self.level
        return mean, np.einsum("ma,mab,mb->m", z, self.covariance, z)


@dataclass(frozen=True)
class Alternatives:
    """A belief, and for each unit the thetas at which to evaluate its likelihood."""

    belief: Belief
    first: np.ndarray  # (M + 1,) where each unit's steps begin
    steps: np.ndarray  # (n, q) from the unit's theta
