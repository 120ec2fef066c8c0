"""The parameters of a model, in the user's coordinates."""

from dataclasses import dataclass, replace

import numpy as np

from mtl_stream.mixed.basis import Basis
from mtl_stream.mixture.likelihood import Mixture


@dataclass(frozen=True)
class Estimates:
    alpha: np.ndarray  # (S, q)
    beta: np.ndarray  # (p,)
    share: np.ndarray  # (S,)
    root: np.ndarray  # (q, q) root root' = Psi
    phi: np.ndarray  # by family code: the dispersion, or 1 where the family has none

    @classmethod
    def of(cls, mixture: Mixture, basis: Basis, phi: np.ndarray) -> "Estimates":
        root = basis.jacobian[: basis.q, : basis.q] @ mixture.factor * np.sqrt(mixture.sigma2)
        alpha, beta = basis.theta(mixture.alpha, mixture.beta), basis.beta(mixture.beta)
        return cls(alpha, beta, mixture.share, root, phi)

    def working(self, basis: Basis) -> Mixture:
        """Return the mixture in the working coordinates of `basis`."""
        q, inverse = basis.q, np.linalg.inv(basis.jacobian)
        tail = inverse[:-1, q:] @ np.append(self.beta, -1.0)
        alpha, factor = self.alpha @ inverse[:q, :q].T + tail[:q], inverse[:q, :q] @ self.root
        return Mixture(alpha, tail[q:], self.share, factor / basis.y_scale, basis.y_scale**2)

    def working_theta(self, theta: np.ndarray, basis: Basis) -> np.ndarray:
        """Return units' coefficients (M, q) in the working coordinates of `basis`."""
        return replace(self, alpha=theta).working(basis).alpha


@dataclass(frozen=True)
class Centre:
    """Where a pass condenses the rows: at each unit's posterior."""

    theta: np.ndarray  # (M, q)
    covariance: np.ndarray  # (M, q, q)
    curve: np.ndarray  # (M,) the posterior mean of the sum of its rows' curvatures
    beta: np.ndarray  # (p,)
    phi: np.ndarray

    def take(self, units: np.ndarray) -> "Centre":
        own = self.theta[units], self.covariance[units], self.curve[units]
        return Centre(*own, self.beta, self.phi)

    def halfway(self, other: "Centre") -> "Centre":
        return Centre(*((own + getattr(other, name)) / 2 for name, own in vars(self).items()))
