"""What each command does. Each returns its result as text and as a payload for `--json`."""

import os
import shlex
import sys
from argparse import Namespace
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeAlias

import mtl_stream as mtl
from mtl_stream import datasets
from mtl_stream.cli import payloads
from mtl_stream.cli.console import PROGRAM, announce_compiling, note, progress
from mtl_stream.cli.demo import run_demo
from mtl_stream.cli.unit_files import read_features, read_labels, read_locations, read_mapping
from mtl_stream.errors import MtlError, StoreError
from mtl_stream.families import is_gaussian
from mtl_stream.fitting.driver import fit_model
from mtl_stream.fitting.options import FitOptions
from mtl_stream.fitting.progress import counting
from mtl_stream.fitting.stability import REFITS, refit
from mtl_stream.fitting.supplier import Supplier
from mtl_stream.formula.terms import parse_formula
from mtl_stream.io.atomic import atomic_file, check_destination
from mtl_stream.io.location import Location, display, locate, refuse_overlap
from mtl_stream.io.stores import ConflictError, stored_kind
from mtl_stream.io.tables import table_format
from mtl_stream.model import schema
from mtl_stream.options import pick
from mtl_stream.report.drawing import require_matplotlib
from mtl_stream.sources.base import Opening, Source
from mtl_stream.sources.opening import open_source
from mtl_stream.sources.paths import names_a_table
from mtl_stream.streaming.checkpoint import finishing
from mtl_stream.streaming.passes import Reading
from mtl_stream.streaming.summarize import summarize_rows
from mtl_stream.suppliers import judge_rows, open_supplier, summary_supplier

Result: TypeAlias = tuple[str | None, dict[str, Any]]

_OPENING, _READING, _FUSING = (
    " ".join(field.name for field in fields(kind)) for kind in (Opening, Reading, FitOptions)
)
_SIZE = "n_units rows_per_unit n_subgroups seed"
_INPUTS = "data fit holdout labels unit_features families locations checkpoint cache"
_TABLES = "export export_coefficients export_unit_table export_effects"
_OUTPUTS = f"out {_TABLES} report plot"


def _given(args: Namespace, names: str) -> dict[str, Any]:
    values = {name: getattr(args, name, None) for name in names.split()}
    if _READING in names:  # `--clustered` chooses among a finished fit's errors
        values["clustered"] = getattr(args, "clustered_by", None)
    return {name: value for name, value in values.items() if value is not None}


def _at(path: str, args: Namespace) -> Location:
    return locate(path, args.storage_options)


def _open(path: str, args: Namespace) -> Source:
    return open_source(path, Opening(**_given(args, _OPENING)))


def _writing(args: Namespace) -> dict[str, Any]:
    return _given(args, "overwrite storage_options")


def _check_paths(args: Namespace) -> None:
    """Refuse an output that is also an input, or another output, or that cannot be written."""

    def address(path: str) -> str:
        return path.rstrip("/") if "://" in path else os.path.realpath(os.path.expanduser(path))

    taken = {address(path) for path in _given(args, _INPUTS).values()}
    for path in _given(args, _OUTPUTS).values():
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
        for path in _given(args, "data holdout labels unit_features families locations").values()
        if _kind(path, args) in (None, "rows")
        for location in _open(path, args).locations()
    ]
    for path in _given(args, _OUTPUTS).values():
        refuse_overlap(_at(path, args), tables)


def _saved_summaries(args: Namespace) -> Any:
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
    for name, value in _given(args, f"{_READING} family families").items():
        if name not in _OPENING.split() and (name, value) != ("family", "gaussian"):
            flag = "clustered-by" if name == "clustered" else name
            raise MtlError(f"--{flag} needs the rows, and {display(args.data)} holds summaries.")
    return mtl.Summaries.load(_at(args.data, args))


def _kind(path: str, args: Namespace) -> str | None:
    # A signed URL, or leave to read one object, allows no look for a store below it.
    return None if names_a_table(location := _at(path, args)) else stored_kind(location)


def _read(data: str, formula: str, args: Namespace, **changes: Any) -> Any:
    with progress("Reading") as advance:
        reading = Reading(progress=advance, **_given(args, _READING) | changes)
        return summarize_rows(data, formula, reading)


def _locations(args: Namespace, units: Any) -> Any:
    return None if args.locations is None else read_locations(_open(args.locations, args), units)


def _check_fit_outputs(args: Namespace) -> None:
    """Refuse now what would otherwise fail after the pass."""
    if args.out:
        check_destination(_at(args.out, args), "fit", overwrite=args.overwrite)
    for path in _given(args, _TABLES).values():
        table_format(_at(path, args))
    for path in _given(args, f"{_TABLES} report").values():
        check_destination(_at(path, args), overwrite=args.overwrite)
    if args.report:
        require_matplotlib()
    elif args.locations:
        raise MtlError("--locations places the units on the report's map. Add --report FILE.")


def _family(args: Namespace, units: tuple[str, ...]) -> Any:
    if args.family and args.families:
        raise MtlError("--family and --families each set the family. Give one.")
    if args.families:
        return read_mapping(_open(args.families, args), "family", units)
    return args.family or "gaussian"


def _features(args: Namespace, units: tuple[str, ...]) -> dict[str, Any]:
    given = _given(args, "unit_features")
    return {name: read_features(_open(path, args), units) for name, path in given.items()}


def _model(args: Namespace, summaries: Any, units: tuple[str, ...]) -> dict[str, Any]:
    """Return the options of the model, with the files that they name read."""
    options = _given(args, _FUSING)
    options["family"] = _family(args, units)
    if args.labels:
        options["labels"] = read_labels(_open(args.labels, args), units)
    options |= _features(args, units)
    pick(FitOptions, options | {"holdout": None})  # a mistake should not wait for the held-out rows
    if args.holdout and _kind(args.holdout, args) == "summaries":
        options["holdout"] = mtl.Summaries.load(_at(args.holdout, args))
    elif args.holdout and is_gaussian(options["family"]):
        formula, weights = args.formula or summaries.formula, (summaries or args).weights
        options["holdout"] = _read(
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


def _check_stability(args: Namespace) -> None:
    for name in _given(args, "labels holdout lam"):
        raise MtlError(
            f"--stability repeats the search on some of the units, and --{name} is for all of "
            "them. Give one of the two."
        )


def fit(args: Namespace) -> Result:
    if args.stability:
        _check_stability(args)
    _check_fit_outputs(args)
    summaries = _saved_summaries(args)
    units = parse_formula(args.formula or summaries.formula).units
    locations, options = _locations(args, units), _model(args, summaries, units)
    with progress("Reading") as advance, progress("Searching", "steps") as searching:
        fusing = pick(FitOptions, options | {"search_progress": searching})
        opened: AbstractContextManager[Supplier]
        if summaries is None:
            family = options["family"]
            reading = Reading(progress=advance, **_given(args, _READING))
            opened = open_supplier(args.data, args.formula, family, reading, fusing)
        else:
            opened = nullcontext(summary_supplier(summaries, args.formula, fusing))
        with opened as supplier:
            fitted = mtl.Fit.of(fit_model(supplier, fusing))

    writing, errors = _writing(args), {"clustered": args.clustered}
    if args.out:
        fitted.save(args.out, **writing)
    if args.export:
        fitted.export(args.export, **writing)
    if args.export_coefficients:
        fitted.export(args.export_coefficients, table="coefficients", **errors, **writing)
    if args.export_unit_table:
        fitted.export(args.export_unit_table, table="unit_table", **writing)
    if args.export_effects:
        fitted.export(args.export_effects, table="effects", **writing)
    if args.report:
        fitted.report(args.report, locations=locations, **errors, **writing)
    stability = None
    if args.stability:  # last, so that Ctrl-C here costs none of the outputs
        with progress("Refitting") as advance, counting(advance, REFITS) as step:
            stability = refit(fitted, supplier, fusing, step, REFITS)
    if args.json:
        return None, payloads.of_fit(fitted, stability=stability, **errors)
    return fitted.summary(**errors) + f"\n\n{stability}" * args.stability, {}


def _save_summaries(summaries: Any, args: Namespace) -> Result:
    summaries.save(args.out, min_unit_size=args.min_unit_size, **_writing(args))
    withheld = int((summaries.count < args.min_unit_size).sum())
    if withheld:
        summaries = mtl.Summaries.load(_at(args.out, args))
    left_out = f", without {withheld:,} units of under {args.min_unit_size} rows" * bool(withheld)
    payload = {"out": display(args.out), "n_units_withheld": withheld}
    text = f"{summaries!r}\nSaved to {display(args.out)}{left_out}"
    return text, payloads.of_summaries(summaries) | payload


def summarize(args: Namespace) -> Result:
    check_destination(_at(args.out, args), "summaries", overwrite=args.overwrite)
    return _save_summaries(_read(args.data, args.formula, args), args)


def merge(args: Namespace) -> Result:
    check_destination(_at(args.out, args), "summaries", overwrite=args.overwrite)
    options = _given(args, "reused_names storage_options")
    while True:
        with suppress(ConflictError):  # another merge came first, so add to its total
            return _save_summaries(mtl.merge(args.summaries, **options), args)


def update(args: Namespace) -> Result:
    check_destination(_at(args.out, args), "fit", overwrite=args.overwrite)
    before, options = mtl.Fit.of(schema.load(_at(args.saved, args))), _given(args, _READING)
    args.formula = before.formula
    data = _saved_summaries(args) or args.data
    options |= _features(args, before.design.units)
    if args.families:
        options["family"] = read_mapping(_open(args.families, args), "family", before.design.units)
    with progress("Reading") as advance:
        fitted = before.with_units(data, progress=advance, **options)
    fitted.save(args.out, **_writing(args))
    cautions = [each for each in fitted.cautions if each not in before.cautions]
    for caution in cautions:
        note(caution)
    added = {n: getattr(fitted, n) - getattr(before, n) for n in ("n_rows", "n_units", "n_dropped")}
    text = "Added {n_rows:,} rows and {n_units:,} units; {n_dropped:,} rows dropped".format(**added)
    out = display(args.out)
    return f"{text}\nSaved to {out}", added | {"findings": cautions, "out": out}


def heterogeneity(args: Namespace) -> Result:
    if args.time:
        raise MtlError("heterogeneity cannot allow for drift. Leave --time out.")
    if args.plot:
        require_matplotlib()
        ending = table_format(picture := _at(args.plot, args), (".png", ".svg", ".pdf"))[1:]
        check_destination(picture, overwrite=args.overwrite)
    if summaries := _saved_summaries(args):
        result = mtl.heterogeneity(summaries, formula=args.formula)
    else:
        family = _family(args, parse_formula(args.formula).units)
        with progress("Reading") as advance:
            reading = Reading(progress=advance, **_given(args, _READING))
            result = judge_rows(args.data, args.formula, family, reading)
    if args.plot:
        with atomic_file(picture, overwrite=args.overwrite) as file:
            result.plot().savefig(file, format=ending)
    terms = result.table.rename_axis("term").reset_index()
    return repr(result), {"formula": result.formula, "terms": terms}


def predict(args: Namespace) -> Result:
    if args.json and not args.out:
        raise MtlError("The predictions go to stdout, so --json has no room. Add -o FILE.")
    fitted = mtl.Fit.of(schema.load(_at(args.fit, args)))
    options = _given(args, f"level interval scale where keep threads {_OPENING}") | _writing(args)
    options |= _features(args, fitted.design.units)
    # A bar would run through rows that go to the same terminal.
    quiet = not args.out and sys.stdout.isatty()
    with nullcontext() if quiet else progress("Predicting") as advance:
        counts = fitted.predict(
            args.data, out=args.out or sys.stdout.buffer, progress=advance, **options
        )
    if counts["n_unseen"]:
        basis = (
            "what their features predict" if args.unit_features else "the population's prediction"
        )
        note(f"{counts['n_unseen']:,} rows are of unseen units, and get {basis}")
    if counts["n_missing"]:
        note(f"{counts['n_missing']:,} rows lack a value, and get no prediction")
    if not args.out:
        return None, {}
    out = display(args.out)
    return f"Wrote {counts['n_rows']:,} rows to {out}", counts | {"out": out}


def report(args: Namespace) -> Result:
    fitted = mtl.Fit.of(schema.load(_at(args.fit, args)))
    fitted.report(
        args.out,
        locations=_locations(args, fitted.design.units),
        plots=not args.no_plots,
        **_given(args, "title clustered"),
        **_writing(args),
    )
    return f"Wrote {display(args.out)}", {"out": display(args.out)}


def convert(args: Namespace) -> Result:
    with progress("Converting") as advance:
        options = _given(args, f"columns ids {_OPENING}") | _writing(args)
        mtl.convert(args.data, args.out, progress=advance, **options)
    store, out = open_source(_at(args.out, args)), display(args.out)
    text = f"Wrote {store.n_rows:,} rows of {len(store.names)} columns to {out}"
    return text, {"out": out, "n_rows": store.n_rows, "columns": list(store.names)}


def simulate(args: Namespace) -> Result:
    with progress("Simulating") as advance:
        options = _given(args, f"{_SIZE} p q psi sigma2 interleaved") | _writing(args)
        truth = datasets.simulate(args.out, progress=advance, **options)
    n_rows, out = args.n_units * args.rows_per_unit, display(args.out)
    text = (
        f"Wrote {n_rows:,} rows of {args.n_units:,} units to {out}. To fit them:\n"
        f"  {shlex.join([PROGRAM, 'fit', out, truth.formula])}"
    )
    return text, {"out": out, "n_rows": n_rows} | payloads.of_truth(truth)


def compare(args: Namespace) -> Result:
    options = _given(args, f"{_READING} {_FUSING}")
    with progress("Comparing") as advance:
        comparison = mtl.compare(args.data, args.formula, progress=advance, **options)
    return str(comparison), comparison.to_dict()


def demo(args: Namespace) -> Result:
    return run_demo(**_given(args, _SIZE))


def run(args: Namespace) -> None:
    """Run the command and print its result."""
    args.read_options = _given(args, "encoding sep") or None
    _check_paths(args)
    with finishing(*(getattr(args, name, None) for name in ("checkpoint", "storage_options"))):
        with announce_compiling():
            text, payload = globals()[args.command](args)
        if args.json:
            print(payloads.to_json(payload))
        elif text is not None:
            encoding = sys.stdout.encoding or "utf-8"
            print(text.encode(encoding, "backslashreplace").decode(encoding))
