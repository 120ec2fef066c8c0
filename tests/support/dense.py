"""Small mixed-model data sets, and their answers by dense n x n algebra."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

FORMULA = "y ~ x1 + x2 + (1 + z | unit)"
PSI = np.array([[0.5, 0.1], [0.1, 0.2]])


@dataclass
class Case:
    data: pd.DataFrame
    labels: pd.Series
    alpha: np.ndarray
    beta: np.ndarray

    @property
    def z(self):
        return np.column_stack([np.ones(len(self.data)), self.data.z])

    def design(self, labels):
        """Return (Z A, X): each subgroup's z columns, and then x."""
        inside = labels[self.data.unit].to_numpy()[:, None] == np.arange(labels.max() + 1)
        by_subgroup = (inside[:, :, None] * self.z[:, None]).reshape(len(self.data), -1)
        return np.column_stack([by_subgroup, self.data[["x1", "x2"]]])

    def covariance(self, psi, sigma2, weighted=False):
        blocks = [self.z[rows] @ psi @ self.z[rows].T for rows in self.rows()]
        return block_diag(*blocks) + np.diag(sigma2 / (self.data.w if weighted else self.z[:, 0]))

    def rows(self):
        return list(self.data.groupby("unit").indices.values())

    def gls(self, labels, psi, sigma2, weighted=False):
        """Return the coefficients, their covariance and the REML log-likelihood."""
        design, y = self.design(labels), self.data.y.to_numpy()
        weight = np.linalg.inv(self.covariance(psi, sigma2, weighted))
        information = design.T @ weight @ design
        coefficients = np.linalg.solve(information, design.T @ weight @ y)
        rest = y - design @ coefficients
        deviance = np.linalg.slogdet(information)[1] - np.linalg.slogdet(weight)[1]
        deviance += rest @ weight @ rest + (len(y) - len(coefficients)) * np.log(2 * np.pi)
        return coefficients, np.linalg.inv(information), -deviance / 2


def make_case(seed, sizes, n_subgroups=2, gap=6.0, psi=PSI):
    """Units have `sizes` rows. In unit 3, z never varies."""
    rng = np.random.default_rng(seed)
    unit = np.repeat(np.arange(len(sizes)), sizes)
    labels = np.arange(len(sizes)) % n_subgroups
    alpha = gap * np.arange(n_subgroups)[:, None] * [1.0, -0.5] + [1.0, 2.0]
    theta = alpha[labels] + rng.multivariate_normal([0, 0], psi, len(sizes))
    x1, x2, z, noise = rng.standard_normal((4, len(unit)))
    z = np.where(unit == 3, 0.7, z + 0.5 * x1)
    y = 1.5 * x1 - x2 + theta[unit, 0] + theta[unit, 1] * z + noise
    w = rng.uniform(0.5, 2, len(unit))
    data = pd.DataFrame({"unit": unit, "y": y, "x1": x1, "x2": x2, "z": z, "w": w})
    return Case(data, pd.Series(labels), alpha, np.array([1.5, -1.0]))


RAGGED = [1, 2, 9, 5, 14, 3, 20, 7, 11, 6, 8, 12]
