"""Benchmarks of absorbed periods, crossed random effects and drift, for `benchmark.py`."""

import time

import checkout  # noqa: F401
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from timing import best_of, fresh, seconds

import mtl_stream as mtl
from tests.support.forecasts import drifting

ABSORBED, CROSSED = "y ~ x + factor(period) + (1 | unit)", "y ~ x + (1 | unit) + (1 | period)"


def draw(n_rows, n_units, *, shuffled, seed=0):
    """Three subgroups, and 1,000 periods whose shocks x follows. Only the rows vary by seed."""
    truth, rng = np.random.default_rng(0), np.random.default_rng(seed + 1)
    level = truth.normal(size=n_units) + 6 * truth.integers(3, size=n_units)
    shock, period = truth.normal(size=1000), rng.integers(1000, size=n_rows)
    unit = rng.integers(n_units, size=n_rows)
    unit = unit if shuffled else np.sort(unit)
    x = rng.normal(size=n_rows) + shock[period] / 2
    y = x + level[unit] + shock[period] + rng.normal(size=n_rows)
    return pd.DataFrame({"unit": unit, "period": period, "x": x, "y": y})


def _pyfixest(data):
    import pyfixest

    found = pyfixest.feols(
        "y ~ x | unit + period", data, vcov={"CRV1": "unit"}, lean=True, copy_data=False
    )
    return found.coef()["x"]


def _gpboost(data, method):
    import gpboost

    groups = data[["unit", "period"]].to_numpy()
    model = gpboost.GPModel(group_data=groups, matrix_inversion_method=method)
    model.fit(y=data["y"], X=data[["x"]].assign(one=1.0))
    return float(np.ravel(model.get_coef())[0])


def factors(options):
    """The default fit, with its search for subgroups, beside peers that fit one population."""
    rows = []
    for formula, n_rows, peer in ((ABSORBED, 10**7, "pyfixest"), (CROSSED, 10**6, "GPBoost")):
        for shuffled in (False, True):
            data = draw(n_rows, n_rows // 100, shuffled=shuffled)
            ours, fit = best_of(lambda: mtl.fit(data, formula))  # noqa: B023
            if peer == "pyfixest":
                theirs, beta = best_of(lambda: _pyfixest(data))  # noqa: B023
            else:
                theirs, beta = min(
                    best_of(lambda: _gpboost(data, method), 1)  # noqa: B023
                    for method in ("iterative", "cholesky")
                )
            assert abs(beta - fit.beta["x"]) < 0.5 * fit.coef_table().std_error[0], peer
            assert fit.n_subgroups == 3
            rows.append(
                {
                    "model": f"`{formula}`".replace("|", "\\|"),
                    "rows": f"{n_rows:,}, {'shuffled' if shuffled else 'by unit'}",
                    "ours": seconds(ours),
                    "peer": f"{peer} {seconds(theirs)}",
                    "ratio": f"{theirs / ours:.1f}x",
                }
            )
    return rows


def _fit_file(path):
    start = time.perf_counter()
    fit = mtl.fit(path, ABSORBED)
    return time.perf_counter() - start, fit.n_subgroups, fit.n_passes, fit.beta["x"]


def large_factors(options):
    """200 million shuffled rows of 100,000 units and 1,000 absorbed periods, from Parquet."""
    path = options.folder / "periods.parquet"
    parts = (pa.table(draw(10**6, 10**5, shuffled=True, seed=seed)) for seed in range(200))
    with pq.ParquetWriter(path, (first := next(parts)).schema, use_dictionary=False) as writer:
        writer.write_table(first)
        for part in parts:
            writer.write_table(part)
    (elapsed, n_subgroups, n_passes, beta), peak = fresh(_fit_file, path)
    assert abs(beta - 1) < 1e-3
    row = {"time": seconds(elapsed), "passes": n_passes, "peak": f"{peak:.0f} MB"}
    return [row | {"subgroups": n_subgroups}]


def _fit_drift(path, formula, column, repeats=3):
    return best_of(lambda: mtl.fit(path, formula, time=column).n_subgroups, repeats)


def drift(options):
    """20 million rows of 100,000 units from Parquet, with and without a time, and LightGBM."""
    import lightgbm

    drawn, rows = drifting(0, n_units=100_000, n_periods=200, kept=1.0), []
    data = drawn.data.assign(last=drawn.data.groupby("unit").y.shift())
    features = data[["unit", "time", "x", "z", "last"]]
    boosted, _ = best_of(
        lambda: lightgbm.train(
            {"verbosity": -1}, lightgbm.Dataset(features, data.y, categorical_feature=["unit"])
        ),
        1,
    )
    for order in ("unit", "time"):
        drawn.data.sort_values(order, kind="stable").to_parquet(
            path := options.folder / "drift.parquet", index=False
        )
        (plain, _), _ = fresh(_fit_drift, path, drawn.formula, None)
        (timed, n_subgroups), _ = fresh(_fit_drift, path, drawn.formula, "time")
        _, peak = fresh(_fit_drift, path, drawn.formula, "time", 1)
        assert n_subgroups == 3
        rows.append(
            {
                "rows in order of": order,
                "without time": seconds(plain),
                "with time": f"{seconds(timed)} ({timed / plain:.1f} times that)",
                "peak": f"{peak:.0f} MB",
                "LightGBM": f"{seconds(boosted)} ({boosted / timed:.0f}x)",
            }
        )
    return rows
