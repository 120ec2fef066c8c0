"""The number of subgroups and the cover of intervals, with shocks by period and with nesting.

    python scripts/study_factors.py [--draws 200] [--first 1000] [--docs]

`tests/support/factors.py` makes the data.
"""

import argparse
from functools import partial
from pathlib import Path

import checkout  # noqa: F401
import pandas as pd
from pages import Page, markdown

import mtl_stream as mtl
from tests.support.factors import covered, schools, shocks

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
}


def measure(drawn):
    fit = mtl.fit(drawn.data, drawn.formula)
    return {"right S": fit.n_subgroups == len(drawn.alpha), **covered(fit, drawn)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--first", type=int, default=1000, help="the first seed")
    parser.add_argument("--docs", action="store_true", help="write to docs/accuracy.md")
    options = parser.parse_args()
    rows = []
    for name, draw in CASES.items():
        records = [measure(draw(options.first + seed)) for seed in range(options.draws)]
        shares = pd.DataFrame(records, columns=["right S", "x", "w", "alpha"], dtype=float).mean()
        rows.append({"case": name, **shares.map(lambda v: "" if pd.isna(v) else f"{v:.1%}")})
    Page(Path(), options.docs, "accuracy.md").table("factors", markdown(rows))


if __name__ == "__main__":
    main()
