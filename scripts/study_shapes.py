"""How often the default fit finds the right number of subgroups, whatever their shape.

    python scripts/study_shapes.py [--draws 100] [--docs] [shapes untuned ...]

The peers get each unit's own estimates. ISO-SPLIT comes from the package isosplit6.
"""

import argparse
import warnings
from functools import partial
from pathlib import Path

import checkout  # noqa: F401
import numpy as np
from isosplit6 import isosplit6
from pages import Page, markdown
from sklearn.mixture import GaussianMixture

import mtl_stream as mtl
from tests.support import panels, shapes

FIRST_SEED = 10_000  # the method was tuned on seeds below this
LARGE = 20_000
COLUMNS = {"S = 1": 1, "S = 3": 3}


def counts(sample):
    """Return the numbers of subgroups that we, ISO-SPLIT and scikit-learn's mixture find."""
    fit = mtl.fit(sample.data, panels.FORMULA)
    points = np.ascontiguousarray(fit.unit_estimates.dropna())
    with warnings.catch_warnings(action="ignore"):
        mixtures = [GaussianMixture(size, random_state=0).fit(points) for size in range(1, 7)]
    best = min(mixtures, key=lambda mixture: mixture.bic(points))
    return fit.n_subgroups, len(set(isosplit6(points))), best.n_components


def cell(make, n_subgroups, draws):
    found = np.array([counts(make(FIRST_SEED + draw)) for draw in range(draws)])
    return " / ".join(f"{100 * share:.0f}" for share in (found == n_subgroups).mean(axis=0))


def by_shape(names, sizes, draws):
    for name in names:
        row = {"shape": name}
        for size in sizes:
            for title, number in COLUMNS.items():
                make = partial(shapes.scatter, name, n_units=size, n_subgroups=number)
                alone = name == "spreads" and number == 1
                row[f"M = {size:,}, {title}"] = "" if alone else cell(make, number, draws)
        yield row


def satellites(draws):
    for name in shapes.UNTUNED:
        yield {"shape": name} | {
            f"{size} of {n_units:,}": cell(
                partial(shapes.satellite, name, n_units=n_units, size=size), 2, draws
            )
            for n_units, size in ((600, 25), (4000, 40))
        }


def by_panel(draws):
    for name in panels.PANELS:
        row = {"panel": name}
        for shape in (None, "lognormal"):
            for title, number in COLUMNS.items():
                make = partial(shapes.plant, name, shape=shape, n_subgroups=number)
                row[f"{shape or 'normal'}, {title}"] = cell(make, number, draws)
        yield row


def main():
    studies = {
        "shapes": partial(by_shape, shapes.TUNED, (100, 600)),
        "untuned": partial(by_shape, shapes.UNTUNED, (100, 600)),
        "satellites": satellites,
        "residuals": by_panel,
        "large": partial(by_shape, shapes.SHAPES, (LARGE,)),
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("studies", nargs="*", default=list(studies))
    parser.add_argument("--draws", type=int, default=100)
    parser.add_argument("--docs", action="store_true", help="write to docs/accuracy.md")
    arguments = parser.parse_args()
    for name in arguments.studies:
        table = markdown(list(studies[name](arguments.draws)))
        Page(Path(), arguments.docs, "accuracy.md").table(name, table)


if __name__ == "__main__":
    main()
