"""How often a fit of binary or count data finds the true subgroups, and its intervals cover.

python scripts/study_glm.py [--draws 100] [--docs] [SCENARIO ...]
"""

import argparse
from pathlib import Path

import checkout  # noqa: F401
import pandas as pd
from pages import Page, markdown
from sklearn.metrics import adjusted_rand_score
from study_default import coverage, rows_of

import mtl_stream as mtl
from tests.support.glm_scenarios import SCENARIOS, SMALL_UNITS, Draw, draw

ALL = SCENARIOS | SMALL_UNITS


def measure(sample: Draw) -> dict[str, float]:
    fit = mtl.fit(sample.data, sample.formula, family=sample.family, weights=sample.weights)
    return {
        "converged": fit.converged,
        "right S": fit.n_subgroups == len(sample.alpha),
        "ARI": adjusted_rand_score(sample.labels, fit.labels),
        **coverage(fit, sample.alpha, sample.beta),
        "passes": fit.n_passes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenarios", nargs="*", default=list(ALL))
    parser.add_argument("--draws", type=int, default=100)
    parser.add_argument("--docs", action="store_true", help="write to docs/accuracy.md")
    arguments, means = parser.parse_args(), {}
    for name in arguments.scenarios:
        seeds = ((list(ALL).index(name), seed) for seed in range(arguments.draws))
        table = pd.DataFrame([measure(draw(ALL[name], seed)) for seed in seeds])
        means[name] = {**table.mean()}
    Page(Path(), arguments.docs, "accuracy.md").table("glm", markdown(rows_of(means)))


if __name__ == "__main__":
    main()
