"""Run wide jobs and jobs of many units under a cap on memory: each must finish or be refused.

    python scripts/bench_memory.py --docs [--cap GB]

The cap is given as `ulimit -m`, and a watcher kills a job that passes it, as a container would.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from pages import Page, markdown

# Units, rows a unit, numeric columns, those of them in the bar, and the levels of a category.
JOBS = {
    "usual: 100,000 units, 9 columns": (100_000, 20, 8, 2, 0),
    "1,000,000 units": (1_000_000, 5, 8, 2, 0),
    "10,000,000 units": (10_000_000, 2, 3, 1, 0),
    "90 columns, 10,000 units": (10_000, 100, 89, 2, 0),
    "90 columns, 100,000 units": (100_000, 10, 89, 2, 0),
    "450 columns, 300 units": (300, 1000, 449, 2, 0),
    "20 heterogeneous columns, 100,000 units": (100_000, 30, 20, 19, 0),
    "a category of 199 levels, 2,000 units": (2000, 1000, 3, 1, 199),
    "a category of 199 levels, 100,000 units": (100_000, 50, 3, 1, 199),
}


def write(path, n_units, rows, width, inside, n_levels):
    """Write the rows in random order, and return their formula."""
    rng = np.random.default_rng(0)
    unit = rng.permutation(np.repeat(np.arange(n_units), rows))
    table = {f"x{j}": rng.standard_normal(len(unit), "f4") for j in range(width)}
    terms = [*table][inside:] + ["factor(week)"] * bool(n_levels)
    bar = " + ".join(["1", *[*table][:inside]])
    table["y"] = (unit % 2) * 4 * table["x0"] + rng.normal(size=n_units)[unit]
    table["y"] += rng.standard_normal(len(unit))
    table |= {"unit": unit, "week": rng.integers(n_levels or 1, size=len(unit))}
    pd.DataFrame(table).to_parquet(path, use_dictionary=False)
    return f"y ~ {' + '.join(terms)} + ({bar} | unit)"


def run(path, formula, cap):
    command = [sys.executable, "-m", "mtl_stream", "fit", path, formula]
    start, peak = time.perf_counter(), 0
    job = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    job.rlimit(resource.RLIMIT_RSS, (cap, cap))
    while job.poll() is None and (peak := max(peak, job.memory_info().rss)) <= cap:
        time.sleep(0.005)
    if peak > cap:
        job.kill()
    message = job.communicate()[1].strip()
    refused = "refused" if "more memory" in message else message
    return {
        "outcome": "KILLED" if peak > cap else refused if job.returncode else "fitted",
        "time": f"{time.perf_counter() - start:.1f} s",
        "peak": f"{peak / 1e6:,.0f} MB",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cap", type=float, default=2, metavar="GB")
    parser.add_argument("--docs", action="store_true", help="write to docs/benchmarks.md")
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        for name, job in JOBS.items():
            formula = write(path := f"{folder}/rows.parquet", *job)
            rows.append({"job": name} | run(path, formula, int(options.cap * 1e9)))
            print(*rows[-1].values(), file=sys.stderr)
    Page(Path(), options.docs, "benchmarks.md").table("memory", markdown(rows))


if __name__ == "__main__":
    main()
