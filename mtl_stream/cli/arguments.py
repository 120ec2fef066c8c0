"""From the arguments to options: the paths checked, and the files that they name read."""

import os
from argparse import Namespace
from dataclasses import fields
from pathlib import Path
from typing import Any

import mtl_stream as mtl
from mtl_stream.cli.console import progress
from mtl_stream.cli.unit_files import read_features, read_labels, read_locations, read_mapping
from mtl_stream.errors import MtlError, StoreError
from mtl_stream.families import is_gaussian
from mtl_stream.fitting.options import FitOptions
from mtl_stream.io.atomic import check_destination
from mtl_stream.io.location import Location, display, locate, refuse_overlap
from mtl_stream.io.stores import stored_kind
from mtl_stream.io.tables import table_format
from mtl_stream.model import schema
from mtl_stream.options import pick
from mtl_stream.report.drawing import require_matplotlib
from mtl_stream.sources.base import Opening, Source
from mtl_stream.sources.opening import open_source
from mtl_stream.sources.paths import names_a_table
from mtl_stream.streaming.passes import Reading
from mtl_stream.streaming.summarize import summarize_rows

OPENING, READING, FUSING = (
    " ".join(field.name for field in fields(kind)) for kind in (Opening, Reading, FitOptions)
)
SIZE = "n_units rows_per_unit n_subgroups seed"
_INPUTS = "data fit holdout labels unit_features families locations checkpoint cache"
_TABLES = "export export_coefficients export_unit_table export_effects"
_OUTPUTS = f"out {_TABLES} report plot"


def given(args: Namespace, names: str) -> dict[str, Any]:
    values = {name: getattr(args, name, None) for name in names.split()}
    if READING in names:  # `--clustered` chooses among a finished fit's errors
        values["clustered"] = getattr(args, "clustered_by", None)
    return {name: value for name, value in values.items() if value is not None}


def located(path: str, args: Namespace) -> Location:
    return locate(path, args.storage_options)


def opened_table(path: str, args: Namespace) -> Source:
    return open_source(path, Opening(**given(args, OPENING)))


def writing_options(args: Namespace) -> dict[str, Any]:
    return given(args, "overwrite storage_options")


def check_paths(args: Namespace) -> None:
    """Refuse an output that is also an input, or another output, or that cannot be written."""

    def address(path: str) -> str:
        return path.rstrip("/") if "://" in path else os.path.realpath(os.path.expanduser(path))

    taken = {address(path) for path in given(args, _INPUTS).values()}
    for path in given(args, _OUTPUTS).values():
        if address(path) in taken:
            raise StoreError(f"{display(path)} is in use twice. Give the output another path.")
        taken.add(address(path))
        if "://" not in path:
            folder = next(filter(Path.exists, Path(address(path)).parents), Path(path))
            if not (folder.is_dir() and os.access(folder, os.W_OK)):
                raise StoreError(f"Cannot write in {folder}. Give the output another path.")
    if getattr(args, "holdout", None) and address(args.holdout) == address(args.data):
        raise MtlError(
            "--holdout is the same as DATA, and --where does not apply to it, so the fit would "
            "be judged on its own rows. Summarize the held-out rows with a --where of their own."
        )
    if getattr(args, "overwrite", False):
        _spare_tables(args)


def _spare_tables(args: Namespace) -> None:
    """Refuse to replace a file that a folder or a glob among the inputs takes in."""
    tables = [
        location
        for path in given(args, "data holdout labels unit_features families locations").values()
        if _kind(path, args) in (None, "rows")
        for location in opened_table(path, args).locations()
    ]
    for path in given(args, _OUTPUTS).values():
        refuse_overlap(located(path, args), tables)


def saved_fit(path: str, args: Namespace) -> Any:
    return mtl.Fit.of(schema.load(located(path, args)))


def saved_summaries(args: Namespace) -> Any:
    """Return DATA loaded if it is saved summaries, and None if it is rows."""
    kind = _kind(args.data, args)
    if kind == "fit":
        raise MtlError(f"{display(args.data)} is a saved fit. Give rows, or saved summaries.")
    if kind != "summaries":
        if args.formula is None:
            raise MtlError(
                f"{display(args.data)} is not saved summaries, so a FORMULA must follow it, such "
                "as 'y ~ x + (1 + z | unit)'."
            )
        return None
    for name, value in given(args, f"{READING} family families").items():
        if name not in OPENING.split() and (name, value) != ("family", "gaussian"):
            flag = "clustered-by" if name == "clustered" else name
            raise MtlError(f"--{flag} needs the rows, and {display(args.data)} holds summaries.")
    return mtl.Summaries.load(located(args.data, args))


def _kind(path: str, args: Namespace) -> str | None:
    # A signed URL, or leave to read one object, allows no look for a store below it.
    return None if names_a_table(location := located(path, args)) else stored_kind(location)


def read_summaries(data: str, formula: str, args: Namespace, **changes: Any) -> Any:
    with progress("Reading") as advance:
        reading = Reading(progress=advance, **given(args, READING) | changes)
        return summarize_rows(data, formula, reading)


def given_locations(args: Namespace, units: Any) -> Any:
    return (
        None
        if args.locations is None
        else read_locations(opened_table(args.locations, args), units)
    )


def check_fit_outputs(args: Namespace) -> None:
    """Refuse now what would otherwise fail after the pass."""
    if args.out:
        check_destination(located(args.out, args), "fit", overwrite=args.overwrite)
    for path in given(args, _TABLES).values():
        table_format(located(path, args))
    for path in given(args, f"{_TABLES} report").values():
        check_destination(located(path, args), overwrite=args.overwrite)
    if args.report:
        require_matplotlib()
    elif args.locations:
        raise MtlError("--locations places the units on the report's map. Add --report FILE.")


def given_family(args: Namespace, units: tuple[str, ...]) -> Any:
    if len(given(args, "family families")) > 1:
        raise MtlError("--family and --families each set the family. Give one.")
    if args.families:
        return read_mapping(opened_table(args.families, args), "family", units)
    return args.family or "gaussian"


def given_features(args: Namespace, units: tuple[str, ...]) -> dict[str, Any]:
    paths = given(args, "unit_features")
    return {name: read_features(opened_table(path, args), units) for name, path in paths.items()}


def model_options(args: Namespace, summaries: Any, units: tuple[str, ...]) -> dict[str, Any]:
    """Return the options of the model, with the files that they name read."""
    options = given(args, FUSING)
    options["family"] = given_family(args, units)
    if args.labels:
        options["labels"] = read_labels(opened_table(args.labels, args), units)
    options |= given_features(args, units)
    pick(FitOptions, options | {"holdout": None})  # a mistake should not wait for the held-out rows
    if args.holdout and _kind(args.holdout, args) == "summaries":
        options["holdout"] = mtl.Summaries.load(located(args.holdout, args))
    elif args.holdout and is_gaussian(options["family"]):
        formula, weights = args.formula or summaries.formula, (summaries or args).weights
        options["holdout"] = read_summaries(
            args.holdout,
            formula,
            args,
            weights=weights,
            where=None,
            checkpoint=None,
            cache=None,
            clustered=None,
        )
    return options
