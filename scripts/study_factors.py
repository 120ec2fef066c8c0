"""The number of subgroups and the cover of intervals, with shocks, nesting and drift.

    python scripts/study_factors.py [--draws 200] [--first 1000] [--docs] [factors ...]

`tests/support/factors.py` and `forecasts.py` make the data.
"""

import argparse
from functools import partial
from pathlib import Path

import checkout  # noqa: F401
import pandas as pd
from pages import Page, markdown

import mtl_stream as mtl
from tests.support.factors import as_family, covered, families, schools, shocks
from tests.support.forecasts import drifting, in_regions

ABSORBED = "factor(period)"
CASES = {
    "shocks, `factor(period)`": partial(shocks, term=ABSORBED),
    "shocks, `(1 \\| period)`": shocks,
    "absorbed; one population": partial(shocks, term=ABSORBED, n_subgroups=1),
    "absorbed; AR(1) 0.8, unequal noise": partial(shocks, term=ABSORBED, ar=0.8, unequal=0.5),
    "absorbed; 15 units": partial(shocks, term=ABSORBED, n_units=15, n_subgroups=1),
    "random; 10 periods": partial(shocks, n_periods=10, kept=1.0, n_subgroups=1),
    "40 schools of 10": schools,
    "one population": partial(schools, n_subgroups=1),
    "one skewed population, unequal noise": partial(
        schools, n_subgroups=1, skewed=True, unequal=0.5
    ),
    "8 schools of 40": partial(schools, n_schools=8, n_children=40),
    "150 schools of 4": partial(schools, n_schools=150, n_children=4),
    "150 schools of 4; one population": partial(
        schools, n_schools=150, n_children=4, n_subgroups=1
    ),
    "150 families of 4": partial(families, n_subgroups=3),
    "150 families of 4; one skewed population": families,
    "300 families of 2; one skewed population": partial(families, n_families=300, size=2),
}
DRIFT = {
    "drift as large as the noise": drifting,
    "one population": partial(drifting, n_subgroups=1),
    "slow drift": partial(drifting, carried=0.98),
    "slow drift of 4 times the noise; one population": partial(
        drifting, carried=0.98, drift=4.0, n_subgroups=1
    ),
    "10 periods; one population": partial(drifting, n_periods=10, n_units=300, n_subgroups=1),
    "30 units, 15% of the rows; one population": partial(
        drifting, n_units=30, n_periods=150, kept=0.15, n_subgroups=1
    ),
    "no drift": partial(drifting, drift=0.0, shared=0.0),
    "30 regions of 6 units": in_regions,
    "the same; one population": partial(in_regions, n_subgroups=1),
}
FAMILIES = {
    "shocks, absorbed": partial(shocks, term="absorb(period)", n_subgroups=1),
    "shocks, random": partial(shocks, n_subgroups=1),
    "schools, 4 rows a child": partial(schools, n_subgroups=1, n_rows=4),
    "drift": partial(drifting, n_subgroups=1, n_periods=60, carried=0.9),
}


def measure(draw, family, seed):
    drawn = draw(seed) if family == "gaussian" else as_family(draw(seed), family, seed)
    time = "time" if "time" in drawn.data else None
    fit = mtl.fit(drawn.data, drawn.formula, family=family, time=time)
    return {"right S": fit.n_subgroups == len(drawn.alpha), **covered(fit, drawn)}


def main():
    studies = {
        "factors": {name: (draw, "gaussian") for name, draw in CASES.items()},
        "drift": {name: (draw, "gaussian") for name, draw in DRIFT.items()},
        "family_factors": {
            f"{family}: {name}": (draw, family)
            for family in ("binomial", "poisson")
            for name, draw in FAMILIES.items()
        },
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("studies", nargs="*", default=list(studies))
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--first", type=int, default=2000, help="the first seed")
    parser.add_argument("--docs", action="store_true", help="write to docs/accuracy.md")
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.draws)
    for study in options.studies:
        shares = {
            name: pd.DataFrame([measure(*case, seed) for seed in seeds], dtype=float).mean()
            for name, case in studies[study].items()
        }
        table = pd.DataFrame(shares).T.filter(["right S", "x", "w", "alpha"])
        table = table.map(lambda share: "" if pd.isna(share) else f"{share:.1%}")
        rows = table.rename_axis("case").reset_index().to_dict("records")
        Page(Path(), options.docs, "accuracy.md").table(study, markdown(rows))


if __name__ == "__main__":
    main()
