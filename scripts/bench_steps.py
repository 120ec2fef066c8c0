"""Time the other steps: every source, convert, predict, merge, save, load and the command."""

import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from bench_summarize import Case, batches, duckdb_runs, polars_runs, prepare, run_case
from timing import best_of, seconds

import mtl_stream as mtl

_ROWS = 5_000_000
_COMMAND = [sys.executable, "-m", "mtl_stream"]


def _files(options, case):
    folder = options.folder / f"steps-{case.units}"
    prepare(case, _ROWS, folder)
    return folder


def sizes(options):
    """`summarize` against the number of rows: 9 columns, 344 units, sorted."""
    rows = []
    for n_rows in (10_000, 1_000_000, 100_000_000):
        times = {each["contender"]: each["seconds"] for each in run_case("sorted-344", n_rows)}
        peer = min(times["duckdb"], times["polars"])
        ours = {
            name: f"{seconds(times[name])} ({peer / times[name]:.1f}x)"
            for name in ("store", "parquet")
        }
        rows.append({"rows": f"{n_rows:,}", **ours, "better peer": seconds(peer)})
    return rows


def _peers(case, data, summaries):
    """Return each peer's time for the sums that `summaries` hold."""
    times = {}
    for name, make in (("DuckDB", duckdb_runs), ("Polars", polars_runs)):
        runs, totals = make(case, data)
        times[name], answer = min(map(best_of, runs), key=lambda result: result[0])
        found, n_units = totals(answer)
        expected = np.r_[summaries.weight.sum(), summaries.weight @ summaries.mean]
        np.testing.assert_allclose(found[: len(expected)], expected, atol=1e-11 * expected[0])
        assert n_units == summaries.n_units
    return times


def _against(ours, peers):
    return {name: f"{seconds(time)} ({time / ours:.1f}x)" for name, time in peers.items()}


def whole_fit(options, n_rows=20_000_000):
    """A default fit from our store, against the peers' sums alone from Parquet."""
    rows = []
    for n_units in (344, 10_000):
        case, rng = Case(n_units), np.random.default_rng(1)
        parquet, store = options.folder / "rows.parquet", options.folder / "rows.zarr"
        # Three subgroups of intercepts, ten of their standard deviations apart.
        levels = 3.0 * (np.arange(n_units) % 3) + rng.normal(0, 0.3, n_units)
        schema = next(batches(case, 1)).schema
        with pyarrow.parquet.ParquetWriter(parquet, schema, use_dictionary=["unit"]) as writer:
            for table in batches(case, n_rows):
                y = table["y"].to_numpy() + levels[table["unit"].to_numpy()]
                writer.write_table(table.drop_columns("y").append_column("y", [y]))
        mtl.convert(parquet, store, overwrite=True)
        ours, fit = best_of(partial(mtl.fit, store, case.formula))
        peers = _peers(case, parquet, mtl.summarize(store, case.formula))
        row = {"units": f"{n_units:,}", "subgroups": len(fit.sizes), "fit": seconds(ours)}
        rows.append(row | _against(ours, peers))
    return rows


def sources(options):
    """`summarize` from each source, and the peers from the same one where they can read it."""
    import dask.dataframe as dd

    case = Case()
    folder, table = _files(options, case), pa.concat_tables(batches(case, _ROWS))
    pyarrow.csv.write_csv(table, folder / "rows.csv")
    frame = table.to_pandas()
    frame.to_xarray().to_netcdf(folder / "rows.nc")
    inputs = {
        "Zarr from `convert`": folder / "rows.zarr",
        "Parquet": folder / "rows.parquet",
        "CSV": folder / "rows.csv",
        "CSV, as `polars.scan_csv(path)`": pl.scan_csv(folder / "rows.csv"),
        "NetCDF": folder / "rows.nc",
        "pandas": frame,
        "Polars": pl.from_arrow(table),
        "Arrow": table,
        "xarray": frame.to_xarray(),
        "Dask DataFrame": dd.from_pandas(frame, npartitions=8),
    }
    rows, expected = [], mtl.summarize(frame, case.formula)
    for name, data in inputs.items():
        ours, summaries = best_of(lambda data=data: mtl.summarize(data, case.formula))
        np.testing.assert_allclose(summaries.cross, expected.cross, atol=1e-7)
        peers = {"DuckDB": "", "Polars": ""}
        if name.startswith(("Parquet", "CSV", "pandas", "Polars", "Arrow")):
            theirs = inputs["CSV"] if name.startswith("CSV") else data
            peers = _against(ours, _peers(case, theirs, summaries))
        rows.append({"source": name, "summarize": seconds(ours), **peers})
    return rows


def steps(options):
    """The other steps, each beside a yardstick."""
    rows = []

    def add(step, call, yardstick="", measure=None):
        ours, answer = best_of(call)
        theirs = measure and best_of(measure)[0]
        against = f"{yardstick}: {seconds(theirs)} ({theirs / ours:.1f}x)" if theirs else ""
        rows.append({"step": step, "time": seconds(ours), "yardstick": against})
        return answer

    case = Case(100_000)
    folder = _files(options, case)
    store, parquet, out = folder / "rows.zarr", folder / "rows.parquet", folder / "out"
    copy = f"COPY (FROM '{parquet}') TO '{folder / 'copy.parquet'}' (COMPRESSION uncompressed)"
    add(
        "`convert` Parquet",
        lambda: mtl.convert(parquet, out.with_suffix(".zarr"), overwrite=True),
        "DuckDB copies it",
        lambda: duckdb.sql(copy),
    )

    def summarize(where=None):
        return mtl.summarize(store, case.formula, where=where)

    fit = mtl.fuse(summarize(), n_subgroups=1)
    add("`predict` from Zarr", lambda: fit.predict(store), "`summarize`", summarize)
    add(
        "the same, with intervals",
        lambda: fit.predict(store, interval=0.95),
        "`summarize`",
        summarize,
    )
    add(
        "the same, written to Zarr",
        lambda: fit.predict(store, out=out.with_suffix(".p.zarr"), overwrite=True),
        "`summarize`",
        summarize,
    )
    halves = [summarize(where) for where in ("x0 < 0", "x0 >= 0")]
    merged = add("`merge` two", lambda: mtl.merge(halves))
    for name, result in (("summaries", merged), ("a fit", fit)):
        add(f"`save` {name}", lambda result=result: result.save(out, overwrite=True))
        add(f"`load` {name}", lambda: mtl.load(out))
    return rows


def command(options):
    """The `mtl-stream` command, from start to exit."""
    small, case = options.folder / "small.csv", Case()
    pyarrow.csv.write_csv(next(batches(Case(50), 5000)), small)
    store = _files(options, case) / "rows.zarr"

    def run(*arguments, **variables):
        return subprocess.run(
            arguments, check=True, capture_output=True, env=os.environ | variables
        )

    imports, _ = best_of(lambda: run(sys.executable, "-c", "import numba, dask, zarr, pandas"), 5)
    rows = [{"command": "importing numba, dask, zarr and pandas", "time": seconds(imports)}]
    for name, arguments in {
        "`--help`": ["--help"],
        "`fit`, 5,000 rows of CSV": ["fit", small, case.formula],
        f"`fit`, {_ROWS:,} rows of Zarr": ["fit", store, case.formula],
    }.items():
        elapsed, _ = best_of(lambda arguments=arguments: run(*_COMMAND, *arguments), 5)
        rows.append({"command": name, "time": f"{seconds(elapsed)} ({elapsed / imports:.1f}x)"})
    cache = tempfile.mkdtemp(dir=options.folder)
    cold, _ = best_of(lambda: run(*_COMMAND, "fit", small, case.formula, NUMBA_CACHE_DIR=cache), 1)
    shutil.rmtree(cache)
    return [*rows, {"command": "the very first `fit`, which compiles", "time": seconds(cold)}]
