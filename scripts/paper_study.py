"""The simulation study of section 5 of the paper: one row for each draw and method."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scenarios import PAPER
from sklearn.cluster import KMeans
from sklearn.metrics import normalized_mutual_info_score

import mtl_stream as mtl
from mtl_stream.datasets import Simulation, simulate
from mtl_stream.fusion.estimate import gather_evidence
from mtl_stream.fusion.paper import modified_bic
from mtl_stream.given import known_components
from mtl_stream.mixed.gls import indicator
from mtl_stream.mixed.reml import fit_mixed

CASES = dict(enumerate(PAPER.values(), 1))
FORMULA = "y ~ 0 + x1 + x2 + x3 + x4 + x5 + (0 + z1 + z2 + z3 | unit)"
KNOWN = {"psi": 0.3, "sigma2": 1.0}
PENALTIES = ("MCP", "SCAD", "TLP", "L1")
METHODS = {name: {"method": "paper", "penalty": name, **KNOWN} for name in PENALTIES}
METHODS |= {"MCP, Psi estimated": {"method": "paper"}, "default": {}}


def draw(case: int, number: int) -> Simulation:
    sizes = CASES[case]
    return simulate(
        n_units=sizes.n_units,
        rows_per_unit=sizes.rows,
        n_subgroups=sizes.n_subgroups,
        seed=1000 * case + number,
    )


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


def k_means(summaries: mtl.Summaries, units: SingleUnits, seed: int, **start) -> np.ndarray:
    """Return the labels of k-means on the units' estimates, with K from the modified BIC."""
    evidence = gather_evidence(summaries.moments())
    known, forms = known_components(evidence, **KNOWN), evidence.forms
    theta = units.estimates[:, units.p :]
    return min(
        (KMeans(k, random_state=seed, **start).fit_predict(theta) for k in range(1, 11)),
        key=lambda labels: modified_bic(
            forms, fit_mixed(forms, indicator(labels, labels.max() + 1), known)
        ),
    )


def without_refit(fit: mtl.Fit, units: SingleUnits) -> np.ndarray:
    """Return the labels that the modified BIC picks if it scores the penalised estimates."""
    path, beta = fit.path, np.tile(fit.beta, (fit.n_units, 1))
    gaps = np.array([np.hstack([beta, theta]) - units.estimates for theta in path.theta.values])
    loss = np.einsum("lma,mab,lmb->l", gaps, np.linalg.inv(units.covariances), gaps)
    size = units.p + path.n_subgroups.values * path.sizes["term"]
    return path.labels.values[np.argmin(loss + np.log(np.log(size)) * np.log(fit.n_rows) * size)]


def recovery(labels: np.ndarray, truth: Simulation) -> dict[str, float]:
    found, pairs = len(set(labels)), len(set(zip(labels, truth.labels, strict=True)))
    return {
        "n_subgroups": found,
        "nmi": normalized_mutual_info_score(truth.labels, labels),
        "perfect": float(found == pairs == len(truth.alpha)),
    }


def _matched(fit: mtl.Fit, truth: Simulation) -> pd.DataFrame:
    """Return the coefficient table in the truth's order.

    A true subgroup is matched with the fitted one that holds most of its units.
    """
    counts = np.zeros((len(truth.alpha), fit.n_subgroups))
    np.add.at(counts, (truth.labels, fit.labels), 1)
    p, q = len(truth.beta), truth.alpha.shape[1]
    rows = p + q * counts.argmax(axis=1)[:, None] + np.arange(q)
    return fit.coef_table().iloc[np.append(np.arange(p), rows)]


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


def study_draw(case: int, number: int) -> pd.DataFrame:
    truth = draw(case, number)
    summaries, units = mtl.summarize(truth.data, FORMULA, threads=1), SingleUnits.of(truth)
    with warnings.catch_warnings():
        # The column `converged` counts these.
        warnings.simplefilter("ignore", mtl.ConvergenceWarning)
        fits = {name: mtl.fuse(summaries, **options) for name, options in METHODS.items()}
    fits["oracle"] = mtl.fuse(summaries, labels=truth.labels, **KNOWN)
    rows = {
        name: recovery(fit.labels.to_numpy(), truth) | accuracy(fit, fits["oracle"], units, truth)
        for name, fit in fits.items()
    }
    groupings = {
        "L1, no refit": without_refit(fits["L1"], units),
        "k-means": k_means(summaries, units, number, n_init=1, init="random"),
        "k-means, 10 starts": k_means(summaries, units, number, n_init=10),
    }
    rows |= {name: recovery(labels, truth) for name, labels in groupings.items()}
    rows["best unit"] = units.nearest_errors(truth)
    table = pd.DataFrame.from_dict(rows, "index").rename_axis("method").reset_index()
    return table.assign(case=case, draw=number)


def study_case(case: int, n_draws: int, cache: Path) -> pd.DataFrame:
    """Return the results of one case, from `cache` if it has them."""
    file = cache / f"case{case}_{n_draws}_draws.csv"
    if not file.exists():
        table = pd.concat(study_draw(case, number) for number in range(n_draws))
        table.to_csv(unfinished := file.with_suffix(".part"), index=False)
        unfinished.replace(file)
    return pd.read_csv(file)
