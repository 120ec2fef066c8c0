"""What `unit_features=` gains for unseen units, and whether its intervals hold.

    python scripts/study_unit_features.py [--draws 100] [--docs] [described described_real]

`tests/support/described.py` makes the data. The real sets need the package lightgbm.
"""

import argparse
from pathlib import Path

import checkout  # noqa: F401
import numpy as np
import pandas as pd
from pages import Page, markdown

import mtl_stream as mtl
from tests.support import public
from tests.support.described import FORMULA, described, holds_truth, unseen

CASES = {
    "three subgroups": {},
    "overlapping subgroups": {"subgroups": 2, "gap": 1.8, "n_units": 600},
    "60 units": {"subgroups": 2, "n_units": 60},
    "ten useless features besides": {"useless": 10},
    "13 useless features alone": {"useless": 10, "strength": 0.0},
    "one population": {"subgroups": 1},
    "one population; 13 useless features": {"subgroups": 1, "useless": 10, "strength": 0.0},
    "binary, two subgroups": {"subgroups": 2, "binary": True, "n_rows": 60, "n_units": 200},
    "binary, one population": {"subgroups": 1, "binary": True, "n_rows": 30},
}
# The unit, the response, the rest of the formula, and the features of units.
REAL = {
    "Hsb82": ("school", "mAch", "sx + minrty + (1 + cses | school)", "sector meanses"),
    "Exam": ("school", "normexam", "sex + (1 + standLRT | school)", "schgend schavg vr"),
    "egsingle": ("childid", "math", "(1 + year | childid)", "female lowinc size"),
    "wagepan": ("nr", "lwage", "union + married + (1 + exper | nr)", "educ"),
    "airfare": ("id", "fare", "concen + (1 + year | id)", "dist"),
    "pbcseq": ("id", "bili", "(1 + day | id)", "age sex"),
}
LOGGED = ("fare", "dist", "bili")
FOLDS = 5


def rmse(predictions, rows, response="y"):
    return float(np.sqrt(np.mean((np.asarray(predictions) - rows[response]) ** 2)))


def measure(case, seed):
    drawn, new = described(seed, **case), unseen(seed, **case)
    family = "binomial" if case.get("binary") else "gaussian"
    fit = mtl.fit(drawn.rows, FORMULA, family=family, unit_features=drawn.features)
    ours = rmse(fit.predict(new.rows, unit_features=new.features), new.rows)
    plain = rmse(mtl.fit(drawn.rows, FORMULA, family=family).predict(new.rows), new.rows)
    return {
        "right S": fit.n_subgroups == case.get("subgroups", 3),
        "cover": holds_truth(fit, drawn),
        "over the truth's": ours / rmse(new.expected, new.rows),
        "over no features'": ours / plain,
    }


def simulated(seeds):
    rows = []
    for name, case in CASES.items():
        means = pd.DataFrame([measure(case, seed) for seed in seeds], dtype=float).mean()
        shown = {k: f"{v:.3f}" if k.startswith("over") else f"{v:.1%}" for k, v in means.items()}
        rows.append({"case": name, **shown})
    return rows


def boosted(train, test, unit, response, columns):
    """Return LightGBM's predictions, with the tree size and rounds that held-out units choose."""
    import lightgbm

    data = lightgbm.Dataset(train[columns], train[response], free_raw_data=False)
    fold = train[unit].factorize()[0] % FOLDS
    folds = [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(FOLDS)]
    tried = []
    for leaves in (2, 4, 8, 31):
        settings = {"objective": "l2", "num_leaves": leaves, "verbose": -1, "num_threads": 1}
        stop = [lightgbm.early_stopping(20, verbose=False)]
        losses = lightgbm.cv(settings, data, 1000, folds=folds, callbacks=stop)["valid l2-mean"]
        tried.append((losses[-1], len(losses), leaves, settings))
    _, rounds, _, settings = min(tried)
    return lightgbm.train(settings, data, rounds).predict(test[columns])


def real(name):
    unit, response, terms, features = REAL[name]
    rows, formula, features = public.load(name), f"{response} ~ {terms}", features.split()
    rows = rows.assign(**{each: np.log(rows[each]) for each in LOGGED if each in rows})
    columns = [c for c in rows if c != unit and c in [*terms.split(), *features]]
    rows = rows.astype({c: "category" for c in columns if rows[c].dtype.kind not in "if"})
    table = rows.groupby(unit)[features].first()
    fold = np.random.default_rng(0).permutation(len(table))[rows[unit].factorize()[0]] % FOLDS
    found = pd.DataFrame(np.nan, rows.index, ["without", "with", "LightGBM"])
    for k in range(FOLDS):
        train, test = rows[fold != k], rows[fold == k]
        fit = mtl.fit(train, formula, unit_features=table)
        found[fold == k] = np.column_stack(
            [
                fit.predict(test),
                fit.predict(test, unit_features=table),
                boosted(train, test, unit, response, columns),
            ]
        )
    errors = {each: f"{rmse(found[each], rows, response):.4g}" for each in found}
    return {"data": name, "features": ", ".join(features), **errors}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("studies", nargs="*", default=["described", "described_real"])
    parser.add_argument("--draws", type=int, default=100)
    parser.add_argument("--first", type=int, default=3000, help="the first seed")
    parser.add_argument("--docs", action="store_true", help="write to docs/accuracy.md")
    options = parser.parse_args()
    for study in options.studies:
        if study == "described":
            rows = simulated(range(options.first, options.first + options.draws))
        else:
            rows = [real(name) for name in REAL]
        Page(Path(), options.docs, "accuracy.md").table(study, markdown(rows))


if __name__ == "__main__":
    main()
