"""Measure the bias and cover of `Fit.profile` where two subgroups overlap."""

import argparse

import checkout  # noqa: F401
import pandas as pd

import mtl_stream as mtl
from tests.support.fitted import overlapping

TRUTH = {"feature == 'size'": [10, 14], "level == 'urban'": [0.2, 0.7]}


def measure(n_units: int, seed: int) -> pd.DataFrame:
    rows, facts = overlapping(n_units, seed)
    fit = mtl.fit(rows, "y ~ x + (1 | unit)", n_subgroups=2)
    table, order = fit.profile(facts).features, fit.alpha["Intercept"].argsort()
    found = pd.concat(table.query(q).iloc[order].assign(truth=t) for q, t in TRUTH.items())
    return found.assign(cover=found["truth"].between(found["ci_low"], found["ci_high"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=100)
    parser.add_argument("--units", type=int, default=1000)
    args = parser.parse_args()
    found = pd.concat(measure(args.units, 1000 + seed) for seed in range(args.draws))
    print(found.groupby(["feature", "truth"])[["estimate", "by_label", "cover"]].mean().round(3))


if __name__ == "__main__":
    main()
