"""The commands and their options. An option that is not given takes the library's default."""

import argparse
import json
from pathlib import Path
from typing import Any, NoReturn

from mtl_stream import __version__
from mtl_stream.cli.console import PROGRAM

_DATA = "a file such as Parquet or CSV, a Zarr store, a folder, a quoted glob or a URL"
_FORMULA = "as in lme4, in quotes: 'y ~ x + (1 + z | unit)'"
_EXAMPLES = f"""examples:
  {PROGRAM} demo
  {PROGRAM} fit sales.csv 'sold ~ deal + (1 + price | store)' -o fit.zarr
  {PROGRAM} predict fit.zarr next_week.csv -o forecast.csv
  {PROGRAM} report fit.zarr -o report.html"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{PROGRAM}: error: {message}\nSee '{self.prog} --help'.\n")


def _storage_options(text: str) -> dict[str, Any]:
    """The message leaves the text out, since it can hold credentials."""
    try:
        options = json.loads(Path(text[1:]).read_bytes() if text.startswith("@") else text)
    except (OSError, ValueError):
        options = None
    if not isinstance(options, dict):
        raise argparse.ArgumentTypeError(
            """give a JSON object such as '{"anon": true}', or @FILE for a file that holds one"""
        )
    return options


def _covariance(text: str) -> float | list[list[float]]:
    try:
        if not text.lstrip().startswith("["):
            return float(text)
        rows = [[float(value) for value in row] for row in json.loads(text)]
        if all(len(row) == len(rows) for row in rows):
            return rows
    except (ValueError, TypeError):
        pass
    raise argparse.ArgumentTypeError("give a variance, or a matrix such as '[[1, 0], [0, 2]]'")


def _add_opening(add: Any) -> None:
    add("--encoding", help="of text files, such as cp1252 or utf-16 (default: utf-8)")
    add("--sep", help="the separator in text files (default: found from the first lines)")
    add("--absent-chunks", choices=["error", "fill"], help="fill: read them as the fill value")


def _add_reading(
    parser: argparse.ArgumentParser, *, cluster: bool = True, keys: bool = True
) -> None:
    add = parser.add_argument_group("reading the rows").add_argument
    add("--weights", metavar="COLUMN", help="precision weights of the rows")
    add("--where", metavar="FILTER", help="use only these rows, as in 'year <= 2016'")
    add("--threads", type=int, metavar="N", help="tasks at once (default: one for each core)")
    _add_opening(add)
    if cluster and keys:
        add("--time", metavar="COLUMN", help="numbers or dates: let the units drift, and forecast")
        add(
            "--clustered-by",
            action="append",
            metavar="COLUMN",
            help="cluster the standard errors by this column; repeat for two",
        )
    if cluster:
        add("--scheduler", metavar="ADDRESS", help="a Dask scheduler, such as tcp://host:8786")
        add("--checkpoint", metavar="PATH", help="keep finished work here, and resume from it")
        add("--cache", metavar="PATH", help="keep each file's summaries; read only what changed")


def _add_fusing(parser: argparse.ArgumentParser) -> Any:
    add = parser.add_argument_group("the model").add_argument
    add("--method", choices=["refined", "paper"], help="default: refined")
    add("--penalty", choices=["mcp", "scad", "tlp", "l1"], type=str.lower, help="default: mcp")
    add("--n-subgroups", type=int, metavar="S", help="fix the number of subgroups")
    add("--max-subgroups", type=int, metavar="S", help="look for at most this many")
    add("--min-subgroup-size", type=int, metavar="UNITS", help="allow no smaller subgroup")
    add("--lam", type=float, metavar="LAMBDA", help="fuse at this lambda")
    add("--psi", type=_covariance, help="a known variance, or a JSON matrix, of the random effects")
    add("--sigma2", type=float, help="a known variance of the noise")
    add("--noise", choices=["auto", "unit", "common"], help="whose variance; default: auto")
    add(
        "--group-on", action="append", metavar="TERM", help="defines the subgroups; repeat for more"
    )
    return add


def _add_output(
    parser: argparse.ArgumentParser, what: str | None, *, required: bool = False
) -> Any:
    add = parser.add_argument_group("output").add_argument
    if what:
        add("-o", "--out", required=required, help=what)
    add("--overwrite", action="store_true", help="replace an output that exists")
    return add


def _add_source(parser: argparse.ArgumentParser, *, summaries: bool = False) -> None:
    parser.add_argument("data", metavar="DATA", help=_DATA + "; or saved summaries" * summaries)
    parser.add_argument(
        "formula",
        metavar="FORMULA",
        nargs="?" if summaries else None,
        help=_FORMULA + "; for saved summaries, none or any subset of their terms" * summaries,
    )


def _add_sharing(parser: argparse.ArgumentParser) -> None:
    _add_output(parser, "the Zarr store to save the summaries in", required=True)(
        "--min-unit-size",
        type=int,
        default=1,
        metavar="ROWS",
        help="leave out smaller units, whose summaries can reveal their rows",
    )


def _add_errors(add: Any) -> None:
    add(
        "--clustered",
        action=argparse.BooleanOptionalAction,
        help="standard errors by unit alone; or, with --no-clustered, the model's own as in lme4",
    )


def _add_unit_features(add: Any) -> None:
    add("--unit-features", metavar="FILE", help="the unit's columns, and what is known of each")


def _add_locations(add: Any) -> None:
    add("--locations", metavar="FILE", help="for the map: the unit's columns, and lon, lat or x, y")


def _add_size(parser: argparse.ArgumentParser, n_units: int, rows_per_unit: int) -> Any:
    add = parser.add_argument_group("the simulation").add_argument
    for flag, default in [
        ("--n-units", n_units),
        ("--rows-per-unit", rows_per_unit),
        ("--n-subgroups", 3),
        ("--seed", 0),
    ]:
        add(flag, type=int, default=default, metavar="N", help=f"default: {default}")
    return add


def _add_family(add: Any) -> None:
    add(
        "--family",
        choices=["gaussian", "binomial", "poisson", "negative_binomial"],
        help="default: gaussian",
    )
    add("--families", metavar="FILE", help="each unit's family: the unit's columns, and family")


def _fit(parser: argparse.ArgumentParser) -> None:
    _add_source(parser, summaries=True)
    _add_reading(parser)
    add = _add_fusing(parser)
    _add_family(add)
    add("--labels", metavar="FILE", help="known subgroups: the unit's columns, and subgroup")
    _add_unit_features(add)
    add("--holdout", metavar="DATA", help="choose the number of subgroups on these other rows")
    add("--stability", action="store_true", help="tell how often refits find the same subgroups")
    add = _add_output(parser, "the Zarr store to save the fit in, for predict and report")
    add("--export", metavar="FILE", help="each unit's subgroup and coefficients: .csv or .parquet")
    add("--export-coefficients", metavar="FILE", help="the coefficient table: .csv or .parquet")
    add("--export-unit-table", metavar="FILE", help="each unit's coefficients with intervals")
    add("--export-effects", metavar="FILE", help="the effects of further bars and absorbed terms")
    add("--report", metavar="FILE", help="an HTML report")
    _add_locations(add)
    _add_errors(add)


def _summarize(parser: argparse.ArgumentParser) -> None:
    _add_source(parser)
    _add_reading(parser)
    _add_sharing(parser)


def _merge(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("summaries", metavar="SUMMARIES", nargs="+", help="saved summaries")
    parser.add_argument(
        "--reused-names",
        action="store_true",
        help="a file that is already merged in now holds other rows, as a today.csv does",
    )
    _add_sharing(parser)


def _heterogeneity(parser: argparse.ArgumentParser) -> None:
    _add_source(parser, summaries=True)
    _add_reading(parser)
    _add_family(parser.add_argument_group("the model").add_argument)
    _add_output(parser, None)("--plot", metavar="FILE", help="a picture: .png, .svg or .pdf")


def _predict(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("fit", metavar="FIT", help="a fit that 'fit -o' saved")
    add("data", metavar="DATA", help=_DATA)
    add("--level", choices=["unit", "subgroup", "population"], help="default: unit")
    add("--interval", type=float, metavar="P", help="add lower and upper limits, as in 0.95")
    _add_unit_features(add)
    add("--scale", choices=["response", "link"], help="default: response")
    add("--where", metavar="FILTER", help="predict only these rows, as in 'year > 2016'")
    add("--threads", type=int, metavar="N", help="default: one for each core")
    _add_opening(add)
    add = _add_output(parser, ".csv, .csv.gz, .parquet or .zarr (default: CSV on stdout)")
    add("--keep", nargs="+", action="extend", metavar="COLUMN", help="copy these columns too")


def _update(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("saved", metavar="FIT", help="a fit that 'fit -o' or 'update -o' saved")
    add("data", metavar="DATA", help=_DATA + "; or saved summaries")
    add("--families", metavar="FILE", help="where each unit has its own: the new units' families")
    _add_unit_features(add)
    _add_reading(parser, keys=False)
    _add_output(parser, "the Zarr store to save the fit in, which may be FIT", required=True)


def _report(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("fit", metavar="FIT", help="a fit that 'fit -o' saved")
    add = _add_output(parser, "the HTML file", required=True)
    add("--title", help="the page's title")
    _add_locations(add)
    _add_opening(add)
    _add_errors(add)
    add("--no-plots", action="store_true", help="leave out the plots, which need matplotlib")


def _profile(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("fit", metavar="FIT", help="a fit that 'fit -o' saved")
    _add_unit_features(parser.add_argument)
    _add_opening(parser.add_argument)


def _convert(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help=_DATA)
    add("out", metavar="OUT", help="the Zarr store to write")
    add("--columns", nargs="+", action="extend", metavar="COLUMN", help="copy only these")
    add("--ids", nargs="+", action="extend", metavar="COLUMN", help="keep as spelt, as for 1.10")
    _add_opening(add)
    _add_output(parser, None)


def _simulate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", metavar="OUT", help="the Zarr store to write")
    add = _add_size(parser, 50, 1024)
    add("--p", type=int, metavar="N", help="global features (default: 5)")
    add("--q", type=int, metavar="N", help="heterogeneous features (default: 3)")
    add("--psi", type=_covariance, help="variance of the random effects (default: 0.3)")
    add("--sigma2", type=float, help="variance of the noise (default: 1)")
    add("--interleaved", action="store_true", help="let the units take turns, row by row")
    _add_output(parser, None)


def _compare(parser: argparse.ArgumentParser) -> None:
    _add_source(parser)
    _add_reading(parser, cluster=False)
    _add_fusing(parser)


def _demo(parser: argparse.ArgumentParser) -> None:
    _add_size(parser, 100, 10_000)


_COMMANDS = {
    "demo": (_demo, "simulate a store, stream it, fit it, and show the truth beside it"),
    "fit": (_fit, "find the subgroups and estimate the model"),
    "predict": (_predict, "predict each row from a saved fit"),
    "update": (_update, "give a saved fit new units or, with a time, later rows, without a refit"),
    "profile": (_profile, "tell what sets each subgroup of a saved fit apart"),
    "report": (_report, "write a saved fit as one HTML page"),
    "heterogeneity": (_heterogeneity, "tell which terms differ between units"),
    "summarize": (_summarize, "read the rows once and save each unit's summary"),
    "merge": (_merge, "join summaries from different days or sites"),
    "convert": (_convert, "copy any data into a Zarr store laid out for speed"),
    "simulate": (_simulate, "write a Zarr store of simulated rows, of any size"),
    "compare": (_compare, "measure time, memory and agreement against the full-data method"),
}


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog=PROGRAM,
        description="Find the units that behave alike, pool them and predict, on data of any size.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (declare, purpose) in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=purpose,
            description=f"{purpose[0].upper()}{purpose[1:]}.",
            allow_abbrev=False,
        )
        declare(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        if name != "demo":
            command.add_argument(
                "--storage-options",
                type=_storage_options,
                metavar="JSON",
                help="fsspec options for URLs; @FILE reads them from a file",
            )
    return parser
