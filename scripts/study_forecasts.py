"""Forecasts of eight public panels beside other methods, and what subgroups add to them.

The boosted peers need the packages lightgbm and gpboost.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import checkout  # noqa: F401
import numpy as np
import pandas as pd
from pages import Page, markdown
from scipy.linalg import orth

import mtl_stream as mtl
from tests.support.forecasts import NAMES, Task, drifting, rmse, rolling, task

_MODES = {"ahead": True, "once": False}  # whether each period is forecast from all before it
_EVERY_ORIGIN, _REFITS = 15, 3  # with more origins than that, the peers are refitted this often
_YEARS = {"cheese": 52, "orangeJuice": 52, "nClimDiv": 12}  # periods in one
_MOST_ROUNDS, _PATIENCE = 400, 20
_DRAWS = 10  # of each simulation
_DENSE = 70  # periods, up to which GPBoost's exact process in time is affordable
_TREES = {"learning_rate": 0.1, "num_leaves": 31, "num_threads": 1, "verbose": -1, "metric": "l2"}

Forecaster = Callable[[pd.DataFrame, pd.DataFrame], np.ndarray]  # from past rows and later ones


def at_origins(forecast: Forecaster, case: Task, ahead: bool) -> np.ndarray:
    """Return the forecasts of the late rows, from one fit or from a fit at each origin."""
    rows, late = case.rows, case.rows.loc[case.split()[1].index]
    times, found = np.unique(late.time), pd.Series(np.nan, late.index)
    n_fits = (len(times) if len(times) <= _EVERY_ORIGIN else _REFITS) if ahead else 1
    for run in np.array_split(times, n_fits):
        later = late[late.time.isin(run)]
        found[later.index] = np.asarray(forecast(rows[rows.time < run[0]], later))
    return found.to_numpy()


def with_last_value(case: Task, ahead: bool, year: int | None) -> Task:
    """Add the last value that is known at each row's origin, its age, and the time of year.

    All at once, the early rows get origins as far back as the late rows have.
    """
    rows, first = case.rows, case.split()[1].time.min()
    times, step = np.unique(rows.time, return_inverse=True)
    start, origin = times.searchsorted(first), step - 1
    if not ahead:
        back = np.random.default_rng(0).integers(len(times) - start, size=len(rows))
        origin = np.where(step < start, origin - back, start - 1)
    known = rows.assign(step=step).pivot(index="step", columns="unit", values="y").ffill()
    last = known.to_numpy()[origin, known.columns.get_indexer(rows.unit)]
    rows = rows.assign(last=np.where(origin < 0, np.nan, last), age=step - origin)
    return case._replace(rows=rows.assign(season=rows.time % year if year else 0))


def plain(case: Task, past: pd.DataFrame, later: pd.DataFrame) -> np.ndarray:
    return mtl.fit(past, case.formula, n_subgroups=1).predict(later)


def last_value(past: pd.DataFrame, later: pd.DataFrame) -> np.ndarray:
    return later["last"].fillna(past.y.mean())


def regressions(case: Task, past: pd.DataFrame, later: pd.DataFrame) -> np.ndarray:
    """Least squares for each unit, and the pooled one for a unit with too few rows."""
    names, found = case.common + case.heterogeneous, pd.Series(np.nan, later.index)
    groups = past.groupby("unit").indices
    x, y = past[names].to_numpy(float), past.y.to_numpy()
    for unit, wanted in later.groupby("unit")[names]:
        own = groups.get(unit, [])
        own = own if len(own) > len(names) + 1 else slice(None)
        centre = x[own].mean(axis=0)
        slopes = np.linalg.lstsq(x[own] - centre, y[own] - y[own].mean())[0]
        found[wanted.index] = y[own].mean() + (wanted.to_numpy() - centre) @ slopes
    return found


class Boosted:
    """Trees whose rounds are chosen once, by early stopping on the last fifth of the early periods.

    With `change` they model the change since the last known value.
    """

    def __init__(self, case: Task, change: bool) -> None:
        self.case, self.change, self.rounds = case, change, 0
        self.names = [*case.common, *case.heterogeneous, "time", "season", "last", "age"]

    def base(self, rows: pd.DataFrame) -> np.ndarray:
        return rows["last"].fillna(self.mean).to_numpy() * self.change

    def __call__(self, past: pd.DataFrame, later: pd.DataFrame) -> np.ndarray:
        self.mean = past.y.mean()
        if not self.rounds:
            rows, held = self.usable(*self.case._replace(rows=past).split())
            self.rounds, predict = self.train(rows, held)
            self.validation = rmse(predict(held), held)
        return self.base(later) + self.train(*self.usable(past))[1](later)

    def usable(self, *parts: pd.DataFrame) -> list[pd.DataFrame]:
        parts = [part.dropna(subset="last") if self.change else part for part in parts]
        return [part.assign(y=part.y - self.base(part)) for part in parts]

    def boost(self, library, data, valid, **options):
        stop = [library.early_stopping(_PATIENCE, verbose=False)] if valid else []
        rounds = self.rounds or _MOST_ROUNDS
        return library.train(
            self.settings, data, rounds, valid_sets=valid, callbacks=stop, **options
        )


class LightGbm(Boosted):
    settings = _TREES

    def train(self, rows, held=None):
        import lightgbm

        def x(part):
            return part[self.names].assign(unit=pd.Categorical(part.unit, units))

        units = self.case.rows.unit.unique()
        data = lightgbm.Dataset(x(rows), rows.y)
        valid = None if held is None else [data.create_valid(x(held), held.y)]
        trees = self.boost(lightgbm, data, valid)
        return trees.best_iteration, lambda part: trees.predict(x(part))


class GpBoost(Boosted):
    """With the formula's random effects. `process` gives an AR(1) in place of the last value."""

    # Its gradients depend on the response's scale, so fixed steps diverge on logarithms.
    settings = _TREES | {"line_search_step_length": True}

    def __init__(self, case: Task, change: bool, process: bool = False) -> None:
        super().__init__(case, change)
        self.process, self.names = process, self.names[: -2 if process else None]

    def effects(self, rows: pd.DataFrame, suffix: str = "") -> dict:
        given = {"group_data": pd.Index(self.case.rows.unit.unique()).get_indexer(rows.unit)}
        if not self.change:
            slopes = self.case.rows[self.case.heterogeneous]
            given["group_rand_coef_data"] = (
                (rows[list(slopes)] - slopes.mean()) / slopes.std()
            ).to_numpy()
        if self.process:
            given |= {
                "gp_coords": rows[["time"]].to_numpy(float),
                "cluster_ids": given["group_data"],
            }
        return {name + suffix: values for name, values in given.items()}

    def train(self, rows, held=None):
        import gpboost

        slopes = None if self.change else [1] * len(self.case.heterogeneous)
        make = partial(
            gpboost.GPModel,
            **self.effects(rows),
            ind_effect_group_rand_coef=slopes,
            cov_function="exponential",
        )
        # Estimating the variances again at every round takes minutes, so a linear model gives them.
        x = rows[self.names].fillna(self.mean).to_numpy(float)
        x = orth(np.column_stack([np.ones(len(x)), x - x.mean(axis=0)]), 1e-8) * len(x) ** 0.5
        (linear := make()).fit(rows.y.to_numpy(), x)
        variances = np.ravel(linear.get_cov_pars(format_pandas=False))
        (model := make()).set_optim_params({"init_cov_pars": variances})
        data, valid = gpboost.Dataset(rows[self.names], rows.y), None
        if held is not None:
            model.set_prediction_data(**self.effects(held, "_pred"))
            valid = [data.create_valid(held[self.names], held.y)]
        trees = self.boost(
            gpboost, data, valid, gp_model=model, verbose_eval=False, train_gp_model_cov_pars=False
        )

        def predict(part):
            return trees.predict(part[self.names], **self.effects(part, "_pred"))["response_mean"]

        return trees.best_iteration, predict


def peers(name: str, case: Task, ahead: bool, cache: Path | None) -> dict[str, float]:
    """Return each peer's RMSE. Its setting is chosen by validation, and again with hindsight."""
    case = with_last_value(case, ahead, _YEARS.get(name))
    settings = {
        "plain": [partial(plain, case)],
        "regressions": [partial(regressions, case)],
        "last value": [last_value],
        "GPBoost": [GpBoost(case, False), GpBoost(case, True)]
        + [GpBoost(case, False, True)] * (case.rows.time.nunique() <= _DENSE),
        "LightGBM": [LightGbm(case, False), LightGbm(case, True)],
    }
    found, late = {}, case.split()[1]
    for peer, forecasters in settings.items():
        path = cache and cache / f"{name}-{ahead}-{peer}.txt"
        if path and path.exists():
            errors = np.loadtxt(path, ndmin=2)
        else:
            errors = np.array(
                [
                    (rmse(at_origins(each, case, ahead), late), getattr(each, "validation", 0.0))
                    for each in forecasters
                ]
            )
        if path:
            np.savetxt(path, errors)
        found[peer] = float(errors[errors[:, 1].argmin(), 0])
        if len(errors) > 1:
            found[f"{peer}, hindsight"] = float(errors[:, 0].min())
    return found


def ours(case: Task) -> dict[bool, dict[str, float]]:
    """Return the RMSE and the cover of one fit, which takes new periods through `with_units`."""
    (early, late), found = case.split(), {True: {}, False: {}}
    for name, count in {"ours": None, "one subgroup": 1}.items():
        fit = mtl.fit(early, case.formula, time="time", n_subgroups=count)
        for ahead, row in found.items():
            table = (partial(rolling, fit) if ahead else fit.predict)(late, interval=0.95)
            row[name] = rmse(table.prediction, late)
            row.setdefault("cover", late.y.between(table.lower, table.upper).mean())
    return found


def as_table(results: dict[str, dict[str, float]]) -> str:
    errors = pd.DataFrame(results).T
    cover, base = errors.pop("cover"), errors.pop("plain")
    ratios = errors.div(base, axis=0)
    ratios.loc["mean"], cover["mean"] = np.exp(np.log(ratios).mean()), cover.mean()
    table = ratios.map("{:.3f}".format).assign(**{"ours cover": cover.map("{:.1%}".format)})
    table.insert(0, "plain RMSE", base.map("{:.3g}".format))
    return markdown(table.fillna("").reset_index(names="data").to_dict("records"))


def gain_of_subgroups(n_subgroups: int, n_periods: int) -> dict[str, str]:
    """Return the next period's RMSE over that with one subgroup, for old units and for new ones."""
    squares = np.zeros((2, 2))
    for seed in range(_DRAWS):
        drawn = drifting(1000 + seed, 600, n_periods + 1, n_subgroups)
        past, next_ = drawn.data.query("time < @n_periods"), drawn.data.query("time == @n_periods")
        new = past.query("unit >= 300 and time >= @n_periods - 2")
        for row, count in zip(squares, (None, 1), strict=True):
            fit = mtl.fit(past.query("unit < 300"), drawn.formula, time="time", n_subgroups=count)
            errors = (fit.with_units(new).predict(next_) - next_.y) ** 2
            row += errors.groupby(next_.unit >= 300).mean()
    old, young = np.sqrt(squares[0] / squares[1])
    return {
        "true subgroups": str(n_subgroups),
        "periods": str(n_periods),
        "fitted units": f"{old:.3f}",
        "new units, after two periods": f"{young:.3f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=NAMES, help="of data sets; by default all")
    parser.add_argument("--docs", action="store_true", help="write to docs/accuracy.md")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the peers' errors")
    options = parser.parse_args()
    page, results = Page(Path(), options.docs, "accuracy.md"), {mode: {} for mode in _MODES}
    if options.cache:
        options.cache.mkdir(exist_ok=True)
    for name in options.names:
        own = ours(case := task(name))
        for mode, ahead in _MODES.items():
            results[mode][name] = own[ahead] | peers(name, case, ahead, options.cache)
        results["ahead"][name]["plain, never refitted"] = results["once"][name]["plain"]
        print(f"{name} is done, after {time.process_time():.0f} s of CPU", flush=True)
    for mode, result in results.items():
        page.table(f"forecasts-{mode}", as_table(result))
    cases = [(3, 4), (3, 10), (3, 40), (1, 10)]
    page.table("forecasts-subgroups", markdown([gain_of_subgroups(*each) for each in cases]))


if __name__ == "__main__":
    main()
