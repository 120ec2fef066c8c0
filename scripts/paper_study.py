"""The simulation study of section 5 of the paper: one row for each draw and method."""

import warnings
from pathlib import Path

import checkout  # noqa: F401
import numpy as np
import pandas as pd
from sklearn.cluster import KMeans
from sklearn.metrics import normalized_mutual_info_score

import mtl_stream as mtl
from mtl_stream.datasets import Simulation, simulate
from mtl_stream.fitting.given import known_components
from mtl_stream.fusion.paper import modified_bic
from mtl_stream.mixed.evidence import gather_evidence
from mtl_stream.mixed.gls import indicator
from mtl_stream.mixed.reml import fit_mixed
from tests.support.paper_accuracy import FORMULA, KNOWN, SingleUnits, accuracy
from tests.support.scenarios import PAPER

CASES = dict(enumerate(PAPER.values(), 1))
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
