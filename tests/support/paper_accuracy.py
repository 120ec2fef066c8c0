"""How a fit of the paper's model compares with the truth, the oracle and single units."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

import mtl_stream as mtl
from mtl_stream.datasets import Simulation

FORMULA = "y ~ 0 + x1 + x2 + x3 + x4 + x5 + (0 + z1 + z2 + z3 | unit)"
KNOWN = {"psi": 0.3, "sigma2": 1.0}


@dataclass(frozen=True)
class SingleUnits:
    """Equation (7): each unit's estimate of (beta, theta_i) from its own rows."""

    estimates: np.ndarray  # (M, p + q)
    covariances: np.ndarray  # (M, p + q, p + q)
    p: int

    @classmethod
    def of(cls, truth: Simulation) -> "SingleUnits":
        # With z among the regressors, GLS equals least squares, and Psi adds to its covariance.
        columns, p = [*truth.beta.index, *truth.alpha.columns, "y"], len(truth.beta)
        rows = truth.data[columns].to_numpy().reshape(len(truth.labels), -1, len(columns))
        gram = rows.mT @ rows
        inverse = np.linalg.inv(gram[:, :-1, :-1])
        covariances = truth.sigma2 * inverse
        covariances[:, p:, p:] += truth.psi.to_numpy()
        return cls((inverse @ gram[:, :-1, -1:])[:, :, 0], covariances, p)

    def nearest_errors(self, truth: Simulation) -> dict[str, float]:
        """Return the errors of the units that, in hindsight, came nearest to the truth."""
        beta = ((self.estimates[:, : self.p] - truth.beta.to_numpy()) ** 2).mean(axis=1)
        theta = (self.estimates[:, self.p :] - truth.alpha.to_numpy()[truth.labels]) ** 2
        alpha = pd.Series(theta.mean(axis=1)).groupby(truth.labels.to_numpy()).min()
        return {"beta_rmse": beta.min() ** 0.5, "alpha_rmse": alpha.mean() ** 0.5}

    def least_variances(self, labels: np.ndarray) -> np.ndarray:
        """Return the least variance that any one unit has for each of beta and alpha."""
        variances = pd.DataFrame(np.einsum("maa->ma", self.covariances))
        return np.append(
            variances.iloc[:, : self.p].min(), variances.iloc[:, self.p :].groupby(labels).min()
        )


def _matched(fit: mtl.Fit, truth: Simulation) -> pd.DataFrame:
    """Return the coefficient table in the truth's order.

    A true subgroup is matched with the fitted one that holds most of its units.
    """
    counts = np.zeros((len(truth.alpha), fit.n_subgroups))
    np.add.at(counts, (truth.labels, fit.labels), 1)
    p, q = len(truth.beta), truth.alpha.shape[1]
    rows = p + q * counts.argmax(axis=1)[:, None] + np.arange(q)
    return fit.coef_table(clustered=None if fit.method == "refined" else False).iloc[
        np.append(np.arange(p), rows)
    ]


def accuracy(fit: mtl.Fit, oracle: mtl.Fit, units: SingleUnits, truth: Simulation) -> dict:
    table, true = _matched(fit, truth), np.append(truth.beta, truth.alpha)
    estimate, least = table["estimate"].to_numpy(), units.least_variances(truth.labels.to_numpy())
    gap = estimate - _matched(oracle, truth)["estimate"].to_numpy()
    covered = ((table["ci_low"] <= true) & (true <= table["ci_high"])).to_numpy()
    result = {"converged": float(fit.converged)}
    for name, part in {"beta": slice(units.p), "alpha": slice(units.p, None)}.items():
        squares = (estimate - true)[part] ** 2
        result |= {
            f"{name}_rmse": squares.mean() ** 0.5,
            f"{name}_oracle_rmse": np.mean(gap[part] ** 2) ** 0.5,
            f"{name}_covered": covered[part].mean(),
            f"{name}_mse_ratio": np.mean(squares / least[part]),
            f"{name}_variance_ratio": np.max(
                table["std_error"].to_numpy()[part] ** 2 / least[part]
            ),
        }
    return result
