"""How often a binomial or Poisson fit finds the true subgroups, and how often its intervals cover.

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
from tests.support.glm_scenarios import FORMULA, SCENARIOS, Draw, draw


def measure(sample: Draw) -> dict[str, float]:
    fit = mtl.fit(sample.data, FORMULA, family=sample.family)
    return {
        "right S": fit.n_subgroups == len(sample.alpha),
        "ARI": adjusted_rand_score(sample.labels, fit.labels),
        **coverage(fit, sample.alpha, sample.beta),
        "passes": fit.n_passes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenarios", nargs="*", default=list(SCENARIOS))
    parser.add_argument("--draws", type=int, default=100)
    parser.add_argument("--docs", action="store_true", help="write to docs/accuracy.md")
    arguments, means = parser.parse_args(), {}
    for name in arguments.scenarios:
        seeds = ((list(SCENARIOS).index(name), seed) for seed in range(arguments.draws))
        table = pd.DataFrame([measure(draw(SCENARIOS[name], seed)) for seed in seeds])
        means[name] = {**table.mean()}
    Page(Path(), arguments.docs, "accuracy.md").table("glm", markdown(rows_of(means)))


if __name__ == "__main__":
    main()
