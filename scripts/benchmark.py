"""Run the benchmarks, check that the answers agree, and write docs/benchmarks.md.

    python scripts/benchmark.py --docs --climate FOLDER --rscript PATH [SECTION ...]

Needs the extra `bench`, 20 GB of disk, and for lme4 an Rscript that has it. Run it on a quiet
machine.
"""

import argparse
import tempfile
from pathlib import Path

import bench_factors
import bench_models
import bench_scale
import bench_steps
from bench_summarize import CASES, run_case
from pages import Page, hardware, markdown

_AGAINST_PEERS = [label for label, case in CASES.items() if "duckdb" in case.contenders]
_BASELINES = {
    "store-plain": "the plain case",
    "zstd-decode": "reading and decoding alone",
    "store-one-thread": "one thread",
    "store-processes": "two worker processes",
}


def summarize(options):
    """`summarize` beside DuckDB and Polars. The wide cases have a quarter of the rows."""
    rows = []
    for label in _AGAINST_PEERS:
        records = run_case(label, 5_000_000 if "wide" in label else 20_000_000, repeats=4)
        row = {"case": label}
        for record in records:
            ratio = f" ({record['speedup']:.1f}x)" if "speedup" in record else ""
            rate = f"{record['million_rows_per_second']:.0f}"
            row[record["contender"]] = ("under 1" if rate == "0" else rate) + ratio
        rows.append(row | {"peak from the store": f"{records[0]['peak_mb']:.0f} MB"})
    return rows


def variations(options):
    """`summarize` from our store, against itself on plainer data or with other settings."""
    rows = []
    for label, case in CASES.items():
        if case.contenders[-1] in _BASELINES:
            ours, other = run_case(label, 10_000_000, repeats=6, data=options.folder / "cases")
            rows.append(
                {
                    "case": label,
                    "million rows a second": f"{ours['million_rows_per_second']:.0f}",
                    "against": _BASELINES[other["contender"]],
                    "time, as a multiple of that": f"{ours['seconds'] / other['seconds']:.2f}",
                }
            )
    return rows


SECTIONS = {
    section.__name__: section
    for section in (
        summarize,
        variations,
        bench_steps.sizes,
        bench_steps.sources,
        bench_steps.whole_fit,
        bench_models.fuse,
        bench_models.many_units,
        bench_scale.skewed,
        bench_scale.large_skewed,
        bench_scale.wide_fuse,
        bench_scale.serving,
        bench_scale.busy,
        bench_models.reml,
        bench_factors.factors,
        bench_factors.large_factors,
        bench_factors.drift,
        bench_models.glm,
        bench_models.large_glm,
        bench_models.many_glm,
        bench_steps.steps,
        bench_steps.command,
    )
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", help=f"default: {' '.join(SECTIONS)}")
    parser.add_argument("--docs", action="store_true", help="write to docs/benchmarks.md")
    parser.add_argument("--climate", help="the nClimDiv table, or a folder of NOAA's files")
    parser.add_argument("--rscript", help="an Rscript that has lme4")
    parser.add_argument("--slow-peers", action="store_true", help="also run statsmodels")
    options = parser.parse_args()
    page = Page(Path(), options.docs, "benchmarks.md")
    page.table("hardware", f"{hardware()}.")
    for name in options.sections or SECTIONS:
        with tempfile.TemporaryDirectory() as folder:
            options.folder = Path(folder)
            page.table(name, markdown(SECTIONS[name](options)))


if __name__ == "__main__":
    main()
