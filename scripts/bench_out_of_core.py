"""Fit a store larger than memory, and a tenth of it: time, peak memory and the subgroups found.

    python scripts/bench_out_of_core.py 30 --folder /big/disk

Each fit runs in a fresh process, with the store dropped from the page cache where the system
allows, so that both sizes are read from disk. The stores are deleted afterwards.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pages import peak_megabytes

N_UNITS, N_SUBGROUPS, ROW_BYTES = 150, 5, 72
MEMORY_LIMIT_MB = 1000


def fit_here(store, formula):
    from mtl_stream import fuse, summarize

    start = time.perf_counter()
    summaries = summarize(store, formula)
    middle = time.perf_counter()
    labels = fuse(summaries).labels.sort_index().tolist()
    times = {"pass": middle - start, "fuse": time.perf_counter() - middle}
    print(json.dumps(times | {"rows": summaries.n_rows, "mb": peak_megabytes(), "labels": labels}))


def evict(store):
    """Drop a store from the page cache, and return its size in bytes."""
    files = [path for path in Path(store).rglob("*") if path.is_file()]
    if hasattr(os, "posix_fadvise"):
        for path in files:
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return sum(path.stat().st_size for path in files)


def measure(gigabytes, folder):
    from mtl_stream.datasets import simulate

    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        start = time.perf_counter()
        truth = simulate(
            Path(scratch) / "rows.zarr",
            n_units=N_UNITS,
            n_subgroups=N_SUBGROUPS,
            rows_per_unit=int(gigabytes * 1e9 / ROW_BYTES / N_UNITS) + 1,
        )
        figures = {"write": time.perf_counter() - start, "gb": evict(truth.data) / 1e9}
        command = [sys.executable, __file__, "--fit", truth.data, truth.formula]
        figures |= json.loads(subprocess.check_output(command))
    pairs = set(zip(figures["labels"], truth.labels, strict=True))
    return figures | {"true": len(pairs) == len(set(figures["labels"])) == N_SUBGROUPS}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("gigabytes", type=float, help="the size of the larger store")
    parser.add_argument("--folder", default=tempfile.gettempdir(), help="where the stores go")
    arguments = parser.parse_args()
    if shutil.disk_usage(arguments.folder).free < 1.05e9 * arguments.gigabytes:
        parser.error(f"{arguments.folder} has too little free space")

    measure(0.01, arguments.folder)  # compiles the kernels
    print("store GB           rows  write s  pass s  fuse s  peak MB  true subgroups")
    runs = []
    for share in (0.1, 1):
        runs.append(run := measure(share * arguments.gigabytes, arguments.folder))
        print(
            f"{run['gb']:8.2f} {run['rows']:14,} {run['write']:8.1f} {run['pass']:7.2f} "
            f"{run['fuse']:7.2f} {run['mb']:8.0f}  {'yes' if run['true'] else 'NO'}",
            flush=True,
        )
    tenth, whole = runs
    print(
        f"Ten times the rows: {whole['pass'] / tenth['pass']:.1f} times the time of the pass, "
        f"{whole['mb'] / tenth['mb']:.2f} times the memory"
    )
    return int(not all(run["true"] and run["mb"] < MEMORY_LIMIT_MB for run in runs))


if __name__ == "__main__":
    sys.exit(fit_here(*sys.argv[2:]) if sys.argv[1:2] == ["--fit"] else main())
