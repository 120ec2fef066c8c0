"""Keep a fit current as daily files arrive, reading each file once.

    python examples/pipeline.py

Each day's step summarises the new file, merges it into the running total and saves that
atomically. A step that is run twice is refused, so no day counts twice.
"""

import tempfile
from pathlib import Path

import pandas as pd

import mtl_stream as mtl
from mtl_stream.datasets import simulate

N_UNITS, N_DAYS = 60, 4


def add_day(file, formula, total):
    """Add the rows of `file` to the summaries saved at `total`."""
    summaries = mtl.summarize(file, formula)
    if total.exists():
        summaries = mtl.merge([total, summaries])
    summaries.save(total, overwrite=True)
    print(f"{file.name}: now {summaries.n_rows:,} rows in {summaries.n_units} units")


def main():
    truth = simulate(n_units=N_UNITS, rows_per_unit=1000, interleaved=True)
    with tempfile.TemporaryDirectory() as folder:
        total = Path(folder, "total.zarr")
        for day, rows in truth.data.groupby(truth.data.index * N_DAYS // len(truth.data)):
            file = Path(folder, f"day-{day + 1}.parquet")
            rows.to_parquet(file, index=False)
            add_day(file, truth.formula, total)
        try:
            add_day(file, truth.formula, total)
        except mtl.DataError as error:
            print(f"{file.name} again: {error}\n")
        fit = mtl.fuse(mtl.load(total))

    print(fit.summary())
    agreeing = pd.crosstab(fit.labels, truth.labels).max().sum()
    print(f"\n{agreeing} of {N_UNITS} units are in their true subgroup")


if __name__ == "__main__":
    main()
