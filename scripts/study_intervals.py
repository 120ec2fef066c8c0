"""How often default intervals cover on real panels and where the model is wrong; and wild values.

    python scripts/study_intervals.py [--draws 400] [--docs] [coefficients ...]

Prints a Markdown table for each study. `tests/support/panels.py` makes the data.
"""

import argparse
from functools import partial
from pathlib import Path

import checkout  # noqa: F401
import numpy as np
import pandas as pd
from pages import Page, markdown
from sklearn.metrics import adjusted_rand_score
from study_default import coverage, rows_of

import mtl_stream as mtl
from tests.support.panels import BETA, FORMULA, PANELS, panel, plant, simulate

THREE = [(0, 3), (4, 0), (0, -3)]
BROKEN = {
    "the model holds": {},
    "AR(1) 0.9": {"ar": 0.9},
    "15 units": {"n_units": 15},
    "15 units, AR(1) 0.9, unequal noise": {"n_units": 15, "ar": 0.9, "unequal": 0.5},
    "noise grows with level": {"growth": 0.6, "n_units": 300, "n_rows": 10},
    "a few units hold most of x": {"leverage": 1.2, "ar": 0.7, "n_units": 50},
    "3 subgroups of 5, AR(1) 0.7": {"n_units": 15, "ar": 0.7, "alpha": THREE},
}


def _given(sample, **options):
    return mtl.fit(sample.data, FORMULA, labels=pd.Series(sample.labels), **options)


def _mean(records):
    return pd.DataFrame(records).mean().to_dict()


def coefficients(seeds):
    """Cover of beta and alpha given the labels, by default and as lme4 would have it."""
    draws = {name: partial(plant, name) for name in PANELS}
    draws |= {name: partial(simulate, **options) for name, options in BROKEN.items()}

    def measure(sample):
        plain = coverage(_given(sample, noise="common"), sample.alpha, BETA, clustered=False)
        return coverage(_given(sample), sample.alpha, BETA) | {
            "beta, model's own": plain["beta cover"]
        }

    return {name: _mean([measure(draw(seed)) for seed in seeds]) for name, draw in draws.items()}


def units(seeds):
    """Cover of `unit_table`."""
    cases = {
        "the model holds": {},
        "15 units": {"n_units": 15},
        "4 rows a unit": {"n_rows": 4},
        "unequal noise": {"unequal": 0.7},
        "noise grows with level": BROKEN["noise grows with level"],
        "3 subgroups, unequal noise": {"alpha": THREE, "unequal": 0.5},
    }

    def measure(sample):
        table, truth = mtl.fit(sample.data, FORMULA).unit_table(), sample.theta.ravel()
        return {"cover": ((table.ci_low < truth) & (truth < table.ci_high)).mean()}

    return {
        n: _mean([measure(simulate(seed, **o)) for seed in seeds[::4]]) for n, o in cases.items()
    }


def prediction(seeds):
    """Cover of a random fifth of each real panel's rows, by fifths of the units' noise."""

    def measure(rows, seed, **options):
        held = np.random.default_rng(seed).random(len(rows)) < 0.2
        fit, test = mtl.fit(rows[~held], FORMULA, **options), rows[held]
        table, noise = fit.predict(test, interval=0.95), mtl.fit(rows[~held], FORMULA).unit_sigma2
        fifth = test.unit.map(pd.qcut(noise.rank(method="first"), 5, labels=False))
        return test.y.between(table.lower, table.upper).groupby(fifth).mean().to_numpy()

    found = {}
    for name in PANELS:
        ours = np.mean([measure(panel(name), seed) for seed in seeds[::40]], axis=0)
        common = np.mean([measure(panel(name), s, noise="common") for s in seeds[::40]], axis=0)
        names = ["quietest", "2", "3", "4", "noisiest", "noisiest, one variance"]
        found[name] = dict(zip(names, [*ours, common[-1]], strict=True))
    return found


def wild(seeds):
    """Three subgroups with 0.1% of one column wild, against the fit of the clean rows."""

    def measure(seed, columns, spoil, **size):
        sample = simulate(seed, alpha=THREE, **size)
        rows = sample.data.assign(y=sample.data.y + 20, x1=sample.data.x1 + 5)
        clean, dirty = mtl.fit(rows, FORMULA), rows.copy()
        chosen = np.random.default_rng(seed).choice(len(rows), len(rows) // 1000, replace=False)
        dirty.loc[chosen, columns] = spoil(dirty.loc[chosen, columns])
        record, errors = {}, clean.coef_table().std_error[:2].to_numpy()
        for name, fit in {
            "": mtl.fit(dirty, FORMULA),
            "from summaries: ": mtl.fuse(mtl.summarize(dirty, FORMULA)),
        }.items():
            record[f"{name}same S"] = fit.n_subgroups == clean.n_subgroups
            record[f"{name}ARI"] = adjusted_rand_score(clean.labels, fit.labels)
            record[f"{name}beta within 2 SE"] = (np.abs(fit.beta - clean.beta) < 2 * errors).all()
        return record

    spoils = {
        **{f"{name} -9999": ([name], lambda v: 0 * v - 9999) for name in ("y", "x1", "z")},
        "all -9999": (["y", "x1", "x2", "z"], lambda v: 0 * v - 9999),
        **{f"{name} tenfold": ([name], lambda v: 10 * v) for name in ("y", "x1")},
    }
    return {
        f"{name}, {n_rows} rows a unit": _mean(
            [measure(seed, *how, n_units=n_units, n_rows=n_rows) for seed in seeds[::20]]
        )
        for n_units, n_rows in ((1000, 10), (200, 200))
        for name, how in spoils.items()
    }


def main():
    studies = {study.__name__: study for study in (coefficients, units, prediction, wild)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("studies", nargs="*", default=list(studies))
    parser.add_argument("--draws", type=int, default=400)
    parser.add_argument(
        "--seed", type=int, default=10_000, help="the first; tuning used those below"
    )
    parser.add_argument("--docs", action="store_true", help="write to docs/accuracy.md")
    options = parser.parse_args()
    seeds = range(options.seed, options.seed + options.draws)
    for name in options.studies:
        Page(Path(), options.docs, "accuracy.md").table(
            name, markdown(rows_of(studies[name](seeds)))
        )


if __name__ == "__main__":
    main()
