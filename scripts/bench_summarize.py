"""Time `summarize` beside DuckDB and Polars, which compute the same per-unit sums from Parquet.

    python scripts/bench_summarize.py --list
    python scripts/bench_summarize.py sorted-344 text-ids --rows 20000000 --json results.json

Each contender runs in a process of its own, once to warm up and then `--repeats` times. Its best
time and its peak resident memory are reported, and all the answers must agree.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from itertools import combinations_with_replacement
from pathlib import Path

import numpy as np
from pages import peak_megabytes

KINDS = ["a", "b", "c"]
GROUP_ROWS = 1 << 18


@dataclass(frozen=True)
class Case:
    units: int = 344
    interleaved: bool = False
    columns: int = 9  # the features and the response
    twist: str = ""  # how the data differ from the plain case
    contenders: tuple[str, ...] = ("store", "parquet", "duckdb", "polars")

    @property
    def names(self):
        """The columns of the design. A category of three levels stands in for one feature."""
        plain = [f"x{j}" for j in range(self.twist == "category", self.columns - 1)]
        return [*plain, *(KINDS if self.twist == "category" else []), "y"]

    @property
    def formula(self):
        terms = [name for name in self.names[:-1] if name not in KINDS]
        return f"y ~ {' + '.join(terms + ['kind'] * (self.twist == 'category'))} + (1 | unit)"


CASES = {
    f"{order}-{label}{'-wide' * (columns > 9)}": Case(units, order == "interleaved", columns)
    for columns in (9, 33)
    for label, units in (("344", 344), ("100k", 100_000))
    for order in ("sorted", "interleaved")
} | {
    **{
        f"{twist}{'-interleaved' * mixed}": Case(
            interleaved=mixed, twist=twist, contenders=("store", "store-plain")
        )
        for twist in ("text-ids", "category", "weights", "missing", "float32")
        for mixed in (False, True)
    },
    "zstd": Case(contenders=("zstd", "zstd-decode")),
    "threads": Case(contenders=("store", "store-one-thread")),
    "cluster": Case(contenders=("store", "store-processes")),
    "million-units": Case(1_000_000, True, contenders=("store",)),
}


def batches(case, rows):
    """Yield the rows as Arrow tables. Interleaved units come in random order."""
    import pyarrow as pa

    rng = np.random.default_rng(0)
    labels = pa.array([f"u{unit:07}" for unit in range(case.units)])
    for start in range(0, rows, GROUP_ROWS):
        n = min(GROUP_ROWS, rows - start)
        unit = np.arange(start, start + n) * case.units // rows
        unit = rng.integers(case.units, size=n) if case.interleaved else unit
        table = {"unit": labels.take(unit) if case.twist == "text-ids" else unit}
        for name in (name for name in case.names if name not in KINDS):
            table[name] = rng.standard_normal(n, "f4" if case.twist == "float32" else "f8")
            if case.twist == "missing":  # 1% of the rows
                table[name][rng.random(n) < 0.01 / case.columns] = np.nan
        if case.twist == "category":
            table["kind"] = pa.array(KINDS).take(rng.integers(len(KINDS), size=n))
        if case.twist == "weights":
            table["w"] = rng.uniform(0.5, 2, n)
        yield pa.table(table)


def prepare(case, rows, folder):
    """Write the case's files, and return the totals over all rows that every answer must give."""
    import pyarrow.parquet as pq

    import mtl_stream as mtl

    folder.mkdir(parents=True, exist_ok=True)
    if (folder / "totals.npy").exists():
        return np.load(folder / "totals.npy")
    gram, writer = 0, None
    for table in batches(case, rows):
        # Random floats gain nothing from a dictionary, and every reader is faster without one.
        coded = [name for name in ("unit", "kind") if name in table.column_names]
        writer = writer or pq.ParquetWriter(
            folder / "rows.parquet", table.schema, use_dictionary=coded
        )
        writer.write_table(table)
        frame = table.to_pandas().dropna()
        design = [frame.kind == name if name in KINDS else frame[name] for name in case.names]
        design = np.array([np.ones(len(frame)), *design], float)
        gram = gram + (design * np.asarray(frame.get("w", 1))) @ design.T
    writer.close()
    mtl.convert(folder / "rows.parquet", folder / "rows.zarr", overwrite=True)
    np.save(folder / "totals.npy", gram[np.triu_indices(len(gram))])
    return np.load(folder / "totals.npy")


def prepare_zstd(folder):
    import pandas as pd
    import xarray as xr

    if not (folder / "zstd.zarr").exists():
        frame = pd.read_parquet(folder / "rows.parquet")
        dataset = xr.Dataset({name: ("row", frame[name].to_numpy()) for name in frame})
        dataset.to_zarr(folder / "zstd.zarr", consolidated=False)


def ours(case, path, **options):
    import mtl_stream as mtl

    def totals(summaries):
        weight, mean = summaries.weight, summaries.mean
        outer = np.einsum("u,uj,uk->jk", weight, mean, mean)[np.triu_indices(mean.shape[1])]
        return np.r_[weight.sum(), weight @ mean, summaries.cross.sum(0) + outer], summaries.n_units

    weights = "w" if case.twist == "weights" else None
    return [lambda: mtl.summarize(path, case.formula, weights=weights, **options)], totals


def peer_totals(table):
    return np.array([np.sum(column.to_numpy()) for column in table.columns[1:]]), len(table)


def duckdb_runs(case, data):
    import duckdb

    pairs = combinations_with_replacement(case.names, 2)
    sums = [f"sum({name})" for name in case.names] + [f"sum({a} * {b})" for a, b in pairs]
    query = f"SELECT unit, count(*), {', '.join(sums)} FROM rows GROUP BY unit"
    connection = duckdb.connect(config={"preserve_insertion_order": False})
    connection.execute("SET enable_progress_bar = false")
    if isinstance(data, Path):
        connection.execute(f"CREATE VIEW rows AS FROM '{data}'")
    else:
        connection.register("rows", data)
    return [lambda: connection.sql(query).to_arrow_table()], peer_totals


def polars_runs(case, data):
    import polars as pl

    pairs = combinations_with_replacement(case.names, 2)
    sums = [pl.col(name).sum() for name in case.names]
    sums += [(pl.col(a) * pl.col(b)).sum().alias(f"{a}*{b}") for a, b in pairs]
    if isinstance(data, Path):
        scans = [pl.scan_csv(data) if data.suffix == ".csv" else pl.scan_parquet(data)]
    else:
        scans = [pl.LazyFrame(data)]
    if not case.interleaved:
        scans.append(scans[0].set_sorted("unit"))
    queries = [scan.group_by("unit").agg(pl.len(), *sums) for scan in scans]
    runs = [lambda query=query: query.collect(engine="streaming") for query in queries]
    return runs, lambda frame: peer_totals(frame.to_arrow())


def decode_runs(path):
    """Read and decode every chunk into a reused buffer, on all cores, and do nothing else."""
    from dask.system import CPU_COUNT
    from numcodecs import Zstd

    chunks = sorted(path.glob("*/c/*"))
    size = max(len(Zstd().decode(chunk.read_bytes())) for chunk in path.glob("*/c/0"))

    def decode(first):
        buffer = np.empty(size, np.uint8)
        for chunk in chunks[first::CPU_COUNT]:
            Zstd().decode(chunk.read_bytes(), buffer)

    def run():
        with ThreadPoolExecutor(CPU_COUNT) as pool:
            list(pool.map(decode, range(CPU_COUNT)))

    return [run], None


def contender_runs(name, case, folder):
    """Return a contender's settings as calls, and what turns an answer into (totals, units)."""
    store, parquet = folder / "rows.zarr", folder / "rows.parquet"
    if name == "store-processes":
        from distributed import Client

        client = Client(threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
        return ours(case, store, scheduler=client)
    return {
        "store": lambda: ours(case, store),
        "store-one-thread": lambda: ours(case, store, threads=1),
        "parquet": lambda: ours(case, parquet),
        "zstd": lambda: ours(case, folder / "zstd.zarr"),
        "zstd-decode": lambda: decode_runs(folder / "zstd.zarr"),
        "duckdb": lambda: duckdb_runs(case, parquet),
        "polars": lambda: polars_runs(case, parquet),
    }[name]()


def measure(name, case, folder, repeats):
    runs, totals = contender_runs(name, case, folder)
    timings = []
    for run in runs:
        for _ in range(repeats + 1):
            answer, start, cpu = None, time.perf_counter(), time.process_time()
            answer = run()
            timings.append((time.perf_counter() - start, time.process_time() - cpu))
    seconds, cpu_seconds = min(timings)
    record = {"seconds": seconds, "cpu_seconds": cpu_seconds, "peak_mb": peak_megabytes()}
    if totals:
        found, record["units_found"] = totals(answer)
        expected = np.load(folder / "totals.npy")
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-11 * expected[0])
    return record


def run_case(label, rows=20_000_000, repeats=3, data=None, only=None):
    """Return one record for each contender. `data` is a folder in which to keep the files."""
    records = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in CASES[label].contenders:
            if only and name not in only:
                continue
            case, runner = CASES[label], name
            if name == "store-plain":
                case, runner = Case(case.units, case.interleaved, case.columns), "store"
            key = f"{rows}-{case.units}-{case.interleaved}-{case.columns}-{case.twist}"
            folder = Path(data or scratch) / key
            prepare(case, rows, folder)
            if name.startswith("zstd"):
                prepare_zstd(folder)
            job = json.dumps([runner, asdict(case), str(folder), repeats])
            output = subprocess.check_output([sys.executable, __file__, "--measure", job])
            record = json.loads(output.splitlines()[-1])
            rate = rows / record["seconds"] / 1e6
            records.append(
                {"case": label, "contender": name, "rows": rows, "million_rows_per_second": rate}
                | record
            )
    if len({record["units_found"] for record in records if "units_found" in record}) > 1:
        raise AssertionError(f"The contenders of {label} found different numbers of units.")
    peers = [each for each in records if each["contender"] in ("duckdb", "polars")] or records[1:]
    for record in records:
        if peers and record not in peers:
            best = min(peers, key=lambda each: each["seconds"])
            record |= {
                "baseline": best["contender"],
                "speedup": best["seconds"] / record["seconds"],
            }
    return records


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", help="default: all")
    parser.add_argument("--list", action="store_true", help="print the cases")
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", metavar="CONTENDER")
    parser.add_argument("--data", help="a folder in which to keep the files between runs")
    parser.add_argument("--json", type=Path, help="write the records here")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        name, case, folder, repeats = json.loads(args.measure)
        return print(json.dumps(measure(name, Case(**case), Path(folder), repeats)))
    if args.list:
        return print(*CASES, sep="\n")
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"unknown cases {sorted(unknown)}; see --list")
    records = []
    for label in args.cases or CASES:
        for record in run_case(label, args.rows, args.repeats, args.data, args.only):
            line = (
                "{case:24} {contender:17} {million_rows_per_second:7.1f} M rows/s "
                "{cpu_seconds:6.2f} s CPU {peak_mb:6.0f} MB"
            )
            line += "  {speedup:.2f}x {baseline}" if "speedup" in record else ""
            print(line.format(**record), flush=True)
            records.append(record)
    if args.json:
        args.json.write_text(json.dumps(records, indent=1))
    return None


if __name__ == "__main__":
    main()
