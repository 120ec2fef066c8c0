"""The working coordinates of the estimators, and the way back to the user's."""

from dataclasses import dataclass

import numpy as np

from mtl_stream.errors import ModelError

# A column is collinear when the columns before it leave this share of its sum of squares.
_COLLINEAR = 1e-11
_EXACT_FIT = 1e-14  # likewise for the response, which may well have little noise
NEGLIGIBLE = 1e-6  # a part of a collinear column, relative to it, that rounding can explain


class CollinearError(ModelError):
    """Some features add nothing to those before them."""

    aliases: dict[str, dict[str, float]]  # for each, the multiples of the features that make it


@dataclass(frozen=True)
class Basis:
    """Working columns are `([z x y] - centre) @ matrix`: uncorrelated, with unit mean square.

    The matrix is upper triangular, so working z spans the user's z, and the model is the same
    model. Results therefore do not depend on the units or the origin of any column.
    """

    centre: np.ndarray  # (k,) zero for the intercept and for the columns before it
    matrix: np.ndarray  # (k, k)
    q: int
    intercept: int  # its place among the k columns, or -1

    @property
    def y_scale(self) -> float:
        """Working residuals are the user's times this."""
        return float(self.matrix[-1, -1])

    @property
    def jacobian(self) -> np.ndarray:
        """(k, k) map from working (theta, beta, -1) to the user's."""
        matrix = self.matrix.copy()
        if self.intercept >= 0:
            matrix[self.intercept] -= self.centre @ self.matrix
        return matrix / self.y_scale

    def theta(self, theta: np.ndarray, beta: np.ndarray) -> np.ndarray:
        """Return working heterogeneous coefficients (..., q) in the user's terms."""
        rows = self.jacobian[: self.q]
        return theta @ rows[:, : self.q].T + rows[:, self.q :] @ np.append(beta, -1.0)

    def beta(self, beta: np.ndarray) -> np.ndarray:
        """Return working global coefficients (p,) in the user's terms."""
        return self.jacobian[self.q : -1, self.q :] @ np.append(beta, -1.0)

    def psi(self, psi: np.ndarray) -> np.ndarray:
        """Return a working covariance of theta (..., q, q) in the user's terms."""
        block = self.jacobian[: self.q, : self.q]
        return block @ psi @ block.T

    def errors(self, errors: np.ndarray) -> np.ndarray:
        """Return working errors (D, n) of (alpha_0, ..., alpha_S-1, beta) in the user's terms."""
        q, jacobian = self.q, self.jacobian[:-1, :-1]
        split = len(errors) - len(jacobian) + q
        alpha, beta = errors[:split].reshape(split // q, q, -1), errors[split:]
        alpha = jacobian[:q, :q] @ alpha + jacobian[:q, q:] @ beta
        return np.vstack([alpha.reshape(split, -1), jacobian[q:, q:] @ beta])

    def covariance(self, covariance: np.ndarray) -> np.ndarray:
        """Return the working covariance (D, D) of the same in the user's terms."""
        return self.errors(self.errors(covariance).T)

    def one_higher(self, n_subgroups: int = 1) -> np.ndarray:
        """Return (D,) the step in alpha and beta that adds 1 to the intercept, if there is one."""
        step = np.linalg.inv(self.jacobian[:-1, :-1])[:, self.intercept] * (self.intercept >= 0)
        return np.append(np.tile(step[: self.q], n_subgroups), step[self.q :])

    def working_root(self, psi: np.ndarray) -> np.ndarray:
        """Return L (q, q) such that L L' is the user's `psi` in working coordinates."""
        scale = np.sqrt(np.where(np.diag(psi) > 0, np.diag(psi), 1.0))
        root = scale[:, None] * square_root(psi / np.outer(scale, scale))
        return np.linalg.solve(self.jacobian[: self.q, : self.q], root)


def change_of(source: Basis, target: Basis) -> Basis:
    """Return the basis whose "user's terms" for `source`'s working ones are `target`'s."""
    return Basis(0 * target.centre, np.linalg.solve(target.jacobian, source.jacobian), target.q, -1)


def square_root(matrix: np.ndarray) -> np.ndarray:
    """Return the symmetric root of `matrix`, with negative eigenvalues taken as zero."""
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * np.sqrt(np.maximum(values, 0.0))) @ vectors.T


def whitening(
    gram: np.ndarray,
    size: np.ndarray,
    n_rows: float,
    names: list[str],
    centre: np.ndarray | None = None,
    intercept: int = -1,
) -> np.ndarray:
    """Return the upper triangular T (k, k) with T' gram T = n_rows I, or name collinear columns.

    `size` (k,) is each column's sum of squares before centring, the scale of its rounding error.
    `centre` and `intercept` are as in `Basis`.
    """
    k, gram, size = len(gram), gram / n_rows, size / n_rows
    if n_rows < k:
        raise ModelError(
            f"{n_rows:.0f} rows cannot fit {k - 1} coefficients and a variance. "
            "Use more rows or fewer terms."
        )
    matrix, aliases = np.zeros((k, k)), dict[str, dict[str, float]]()
    spread = np.sqrt(np.maximum(np.diag(gram), 0))
    for j in range(k):
        projection = gram[j, :j] @ matrix[:j, :j]
        left, parts = gram[j, j] - projection @ projection, matrix[:j, :j] @ projection
        constant = gram[j, j] <= 1e-28 * size[j]
        if not constant and left > (_EXACT_FIT if j == k - 1 else _COLLINEAR) * gram[j, j]:
            matrix[: j + 1, j] = np.append(-parts, 1.0) / np.sqrt(left)
            continue
        parts[constant | (np.abs(parts) * spread[:j] <= NEGLIGIBLE * spread[j])] = 0.0
        if centre is not None and 0 <= intercept < j:
            level = parts[intercept] + centre[j] - parts @ centre[:j]
            parts[intercept] = level * (abs(level) > NEGLIGIBLE * spread[j])
        aliases[names[j]] = {names[i]: float(parts[i]) for i in np.flatnonzero(parts)}
    if aliases:
        raise _refusal(aliases, names[-1], names[intercept])
    return matrix


def _refusal(aliases: dict[str, dict[str, float]], response: str, intercept: str) -> ModelError:
    name = response if response in aliases else next(iter(aliases))
    others = ", ".join(repr(other) for other in aliases[name] if other != intercept)
    if name == response:
        return ModelError(
            f"The response {name!r} is an exact function of {others}, so there is no noise to "
            "estimate. Drop the feature that repeats the response."
            if others
            else f"{name!r} has the same value in every row used. There is nothing to explain."
        )
    error = CollinearError(
        f"The features are collinear: {name!r} is a linear combination of {others}. Drop one of "
        "them from the formula."
        if others
        else f"{name!r} has the same value in every row used. Drop it from the formula."
    )
    error.aliases = aliases
    return error
