"""Time a cached pass over many Parquet files, of which one has changed, against a fresh pass.

    python scripts/bench_cache.py [--files 1000] [--rows 100000] [--units 1000] [--folder PATH]

Every file has rows of every unit. At the default size the files take about 3.5 GB.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from timing import best_of, seconds

import mtl_stream as mtl

FORMULA = "y ~ x1 + x2 + (1 + z | unit)"
REPEATS = 5


def write(file, seed, n_rows, n_units):
    rng = np.random.default_rng(seed)
    x1, x2, z, noise = rng.normal(size=(4, n_rows))
    columns = {"unit": rng.integers(n_units, size=n_rows), "x1": x1, "x2": x2, "z": z}
    pq.write_table(pa.table(columns | {"y": x1 - z + noise}), file, use_dictionary=["unit"])


def disagreement(found, expected):
    """Return the largest difference in a statistic, relative to that statistic's largest value."""
    assert found.units.equals(expected.units)
    pairs = ((getattr(found, n), getattr(expected, n)) for n in ("count", "mean", "cross"))
    return max((np.abs(a - b).max(0) / np.abs(b).max(0)).max() for a, b in pairs)


def measure(folder, n_files, n_rows, n_units):
    (days := folder / "days").mkdir()
    for day in range(n_files):
        write(days / f"{day}.parquet", day, n_rows, n_units)
    fresh = partial(mtl.summarize, days, FORMULA)
    cached = partial(fresh, cache=folder / "cache")
    fresh()  # compiles the kernels
    first, changed = best_of(cached, 1)[0], []
    for repeat in range(REPEATS):
        write(days / f"{n_files * repeat // REPEATS}.parquet", n_files + repeat, n_rows, n_units)
        elapsed, found = best_of(cached, 1)
        changed.append(elapsed)
    unchanged, (whole, expected) = best_of(cached)[0], best_of(fresh)

    print("| pass | time | times as fast as fresh |\n|---|---|---|")
    for name, elapsed in [
        ("fresh", whole),
        ("filling the cache", first),
        (f"one file changed (median of {REPEATS})", np.median(changed)),
        ("nothing changed", unchanged),
    ]:
        print(f"| {name} | {seconds(elapsed)} | {whole / elapsed:.1f} |")
    size = sum(entry.stat().st_size for entry in (folder / "cache").iterdir())
    print(f"\nThe cache takes {size / 1e6:,.0f} MB.")
    print(f"Cached and fresh summaries agree to {disagreement(found, expected):.0e}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--files", type=int, default=1000)
    parser.add_argument("--rows", type=int, default=100_000, help="in each file")
    parser.add_argument("--units", type=int, default=1000)
    parser.add_argument("--folder", help="where the temporary files go")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        measure(Path(folder), args.files, args.rows, args.units)


if __name__ == "__main__":
    main()
