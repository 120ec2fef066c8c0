"""Generalised least squares for the subgroup means and the global coefficients."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from mtl_stream.mixed.forms import Weighted

# (S, M) the probability of each subgroup for each unit: an array, or sparse for many subgroups.
Membership: TypeAlias = Any

_UNIDENTIFIED = 1e-13  # an eigenvalue this far below the largest is rounding error


class ConfoundedError(ArithmeticError):
    """The subgroup means explain a global feature completely. Its argument is the column."""


def indicator(labels: np.ndarray, n_subgroups: int) -> Membership:
    """Return the membership of units whose `labels` (M,), from 0 to S - 1, are certain."""
    if n_subgroups <= 32:
        return (np.arange(n_subgroups)[:, None] == labels).astype(float)
    from scipy.sparse import csc_array

    entries = (np.ones(len(labels)), labels, np.arange(len(labels) + 1))
    return csc_array(entries, shape=(n_subgroups, len(labels)))


def dense(membership: Membership) -> np.ndarray:
    return membership if isinstance(membership, np.ndarray) else membership.toarray()


@dataclass(frozen=True)
class Gls:
    """The solution, with the pieces of its covariance, all relative to sigma2."""

    alpha: np.ndarray  # (S, q)
    beta: np.ndarray  # (p,)
    rss: float  # sigma2 times the weighted residual sum of squares
    log_det: float  # of the normal equations
    inverse: np.ndarray  # (S, q, q) covariance of alpha_s, were beta known
    slopes: np.ndarray  # (S, q, p + 1) regression of x and y on z in each subgroup
    beta_root: np.ndarray  # (p, p) its product with its transpose is the covariance of beta
    blind: np.ndarray  # (S, q, q) projection on the directions that no row of a subgroup informs

    @property
    def n_coefficients(self) -> int:
        """The number of coefficients that the rows determine."""
        unseen = round(float(np.einsum("saa->", self.blind)))
        return self.alpha.size + self.beta.size - unseen

    def covariance(self) -> np.ndarray:
        """Return the covariance of (alpha_0, ..., alpha_S-1, beta), over sigma2."""
        n_subgroups, q = self.alpha.shape
        through_beta = -self.slopes[:, :, :-1].reshape(n_subgroups * q, -1) @ self.beta_root
        root = np.vstack([through_beta, self.beta_root])
        covariance = root @ root.T
        places = np.arange(n_subgroups * q).reshape(n_subgroups, q)
        covariance[places[:, :, None], places[:, None, :]] += self.inverse
        return covariance


def solve_gls(weighted: Weighted, membership: Membership) -> Gls:
    """Solve the normal equations one subgroup at a time, in O(S) and not O(S^3)."""
    q, k, n_units = weighted.units.shape
    sums = (membership @ weighted.units.reshape(q * k, n_units).T).reshape(-1, q, k)

    values, vectors = np.linalg.eigh(sums[:, :, :q])
    seen = values > _UNIDENTIFIED * np.maximum(values[:, -1:], 1e-12 * values.max())
    values = np.where(seen, values, 1.0)
    root = vectors * np.sqrt(seen / values)[:, None]
    # Going through the root, and not the inverse, keeps a weak direction from spoiling the others.
    halves = root.mT @ sums[:, :, q:]
    slopes = root @ halves
    rest = weighted.pooled - halves.reshape(-1, k - q).T @ halves.reshape(-1, k - q)

    scale = np.sqrt(np.diag(weighted.pooled)[:-1])
    shares, directions = np.linalg.eigh(rest[:-1, :-1] / np.outer(scale, scale))
    if len(shares) and shares[0] < 1e-11:
        raise ConfoundedError(int(np.argmax(np.abs(directions[:, 0]))))
    beta_root = directions / np.sqrt(shares) / scale[:, None]
    explained = rest[-1, :-1] @ beta_root
    beta = beta_root @ explained
    return Gls(
        alpha=slopes @ np.append(-beta, 1.0),
        beta=beta,
        rss=float(rest[-1, -1] - explained @ explained),
        log_det=float(np.log(values).sum() + np.log(shares * scale**2).sum()),
        inverse=root @ root.mT,
        slopes=slopes,
        beta_root=beta_root,
        blind=(vectors * ~seen[:, None]) @ vectors.mT,
    )
