"""How often the default fit finds the true subgroups, and how often its intervals cover.

    python scripts/study_default.py [--draws 100] [--docs] [messy fresh paper many]

Prints a Markdown table for each group of scenarios. Psi and sigma2 are estimated throughout.
"""

import argparse
import warnings
from pathlib import Path

import checkout  # noqa: F401
import numpy as np
import pandas as pd
from isosplit6 import isosplit6
from pages import Page, markdown
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

import mtl_stream as mtl
from tests.support.scenarios import FRESH, MANY, MESSY, PAPER, Draw, draw

GROUPS = {"messy": MESSY, "fresh": FRESH, "paper": PAPER, "many": MANY}


def gmm_sweep(points: np.ndarray, most: int = 10) -> GaussianMixture:
    """Return scikit-learn's tied mixture with the lowest BIC."""
    mixtures = (
        GaussianMixture(size, covariance_type="tied", n_init=2, random_state=0).fit(points)
        for size in range(1, most + 1)
    )
    return min(mixtures, key=lambda mixture: mixture.bic(points))


def coverage(fit: mtl.Fit, alpha: np.ndarray, beta: np.ndarray, **options) -> dict[str, float]:
    """Return the shares of 95% intervals that hold the truth; alpha's only if S is right."""
    table = fit.coef_table(**options)
    truth = np.append(beta, np.full(fit.alpha.size, np.nan))
    if fit.n_subgroups == len(alpha):
        truth[len(beta) :] = alpha[linear_sum_assignment(cdist(fit.alpha, alpha))[1]].ravel()
    held = ((table.ci_low <= truth) & (truth <= table.ci_high)).where(np.isfinite(truth))
    return {"beta cover": held[: len(beta)].mean(), "alpha cover": held[len(beta) :].mean()}


def measure(sample: Draw, with_peers: bool) -> dict[str, float]:
    scenario, truth = sample.scenario, sample.labels
    summaries = mtl.summarize(sample.data, scenario.formula)
    fit = mtl.fuse(summaries)
    best = adjusted_rand_score(truth, sample.best_labels())
    index = adjusted_rand_score(truth, fit.labels)
    record = {"right S": fit.n_subgroups == scenario.n_subgroups, "ARI": index, "best ARI": best}
    record |= {"perfect": index == 1, "best perfect": best == 1}
    record |= coverage(fit, sample.alpha, sample.beta)
    if with_peers:
        # The peer gets the unit estimates at the true beta, which flatters it.
        gram, moment = sample.unit_sums()
        points = (np.linalg.pinv(gram, hermitian=True, rtol=1e-10) @ moment[:, :, None])[:, :, 0]
        with warnings.catch_warnings(action="ignore"):
            mixture = gmm_sweep(points, min(max(10, scenario.n_subgroups + 4), len(points) // 2))
            split = isosplit6(np.ascontiguousarray(points))
            found = {"ISO-SPLIT": (len(set(split)), split)}
            found["GMM"] = (mixture.n_components, mixture.predict(points))
            if scenario.n_units <= 400:
                paper = mtl.fuse(summaries, method="paper")
                found["paper"] = (paper.n_subgroups, paper.labels)
        for name, (size, labels) in found.items():
            record[f"{name} S"] = size == scenario.n_subgroups
            record[f"{name} ARI"] = adjusted_rand_score(truth, labels)
    return record


def rows_of(means: dict[str, dict[str, float]]) -> list[dict[str, str]]:
    table = pd.DataFrame(means).T.map(lambda value: "" if pd.isna(value) else f"{value:.3f}")
    return table.rename_axis("scenario").reset_index().to_dict("records")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("groups", nargs="*", default=list(GROUPS))
    parser.add_argument("--draws", type=int, default=100)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--docs", action="store_true", help="write to docs/accuracy.md")
    arguments = parser.parse_args()
    for group in arguments.groups:
        with_peers = group in ("messy", "fresh") and not arguments.no_peers
        means = {
            name: pd.DataFrame(
                [measure(draw(scenario, seed), with_peers) for seed in range(arguments.draws)]
            )
            .mean()
            .to_dict()
            for name, scenario in GROUPS[group].items()
        }
        Page(Path(), arguments.docs, "accuracy.md").table(group, markdown(rows_of(means)))


if __name__ == "__main__":
    main()
