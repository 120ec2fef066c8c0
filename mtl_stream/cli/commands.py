"""What each command does. Each returns its result as text and as a payload for `--json`."""

import os
import shlex
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeAlias

import mtl_stream as mtl
from mtl_stream import storage
from mtl_stream.cli import payloads
from mtl_stream.cli.console import PROGRAM, announce_compiling, note, progress
from mtl_stream.errors import MtlError, StoreError
from mtl_stream.sources import open_source
from mtl_stream.sources.location import locate, refuse_overlap
from mtl_stream.sources.paths import names_a_table
from mtl_stream.storage import display

Result: TypeAlias = tuple[str | None, dict[str, Any]]

_READING = "weights where threads scheduler checkpoint"
_FUSING = "method penalty n_subgroups max_subgroups min_subgroup_size lam psi sigma2"
_SIZE = "n_units rows_per_unit n_subgroups seed"
_INPUTS = "data fit holdout labels families locations checkpoint"
_OUTPUTS = "out export export_coefficients report plot"


def _given(args: Namespace, names: str) -> dict[str, Any]:
    values = {name: getattr(args, name, None) for name in names.split()}
    return {name: value for name, value in values.items() if value is not None}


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
    remote = args.storage_options
    tables = [
        place
        for path in _given(args, "data holdout labels families locations").values()
        if _kind(path, args) in (None, "rows")
        for place in open_source(path, storage_options=remote).locations()
    ]
    for path in _given(args, _OUTPUTS).values():
        refuse_overlap(locate(path, remote), tables)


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
        if (name, value) != ("family", "gaussian"):
            raise MtlError(f"--{name} needs the rows, and {display(args.data)} holds summaries.")
    return _load(mtl.Summaries, args.data, args)


def _kind(path: str, args: Namespace) -> str | None:
    # A signed URL, or leave to read one object, allows no look for a store below it.
    if names_a_table(locate(path, args.storage_options)):
        return None
    return storage.stored_kind(path, storage_options=args.storage_options)


def _load(kind: Any, path: str, args: Namespace) -> Any:
    return kind.load(path, storage_options=args.storage_options)


def _check_out(kind: str, args: Namespace) -> None:
    storage.check_destination(args.out, kind=kind, **_writing(args))


def _read(data: str, formula: str, args: Namespace, options: str = _READING) -> Any:
    with progress("Reading") as advance:
        given = _given(args, f"{options} storage_options")
        return mtl.summarize(data, formula, progress=advance, **given)


def _locations(args: Namespace, units: Any) -> Any:
    if args.locations is None:
        return None
    from mtl_stream.cli.unit_files import read_locations

    return read_locations(args.locations, units, args.storage_options)


def _check_fit_outputs(args: Namespace) -> None:
    """Refuse now what would otherwise fail after the pass."""
    from mtl_stream.results import tables

    if args.out:
        _check_out("fit", args)
    for path in _given(args, "export export_coefficients").values():
        tables.table_format(path)
    for path in _given(args, "export export_coefficients report").values():
        tables.check_file(path, **_writing(args))
    if args.report:
        from mtl_stream.results.drawing import require_matplotlib

        require_matplotlib()
    elif args.locations:
        raise MtlError("--locations places the units on the report's map. Add --report FILE.")


def _model(args: Namespace, summaries: Any, units: tuple[str, ...]) -> dict[str, Any]:
    """Return the options of the model, with the files that they name read."""
    options, remote = _given(args, _FUSING), args.storage_options
    if summaries is None:
        options |= _given(args, "family")
    if args.family and args.families:
        raise MtlError("--family and --families each set the family. Give one.")
    if args.labels or args.families:
        from mtl_stream.cli.unit_files import read_mapping

        if args.labels:
            options["labels"] = read_mapping(args.labels, "subgroup", units, remote)
        if args.families:
            options["family"] = read_mapping(args.families, "family", units, remote)
    if args.holdout and _kind(args.holdout, args) == "summaries":
        options["holdout"] = _load(mtl.Summaries, args.holdout, args)
    elif args.holdout:
        alike = Namespace(**vars(args) | {"weights": (summaries or args).weights})
        formula = args.formula or summaries.formula
        options["holdout"] = _read(args.holdout, formula, alike, "weights threads scheduler")
    return options


def fit(args: Namespace) -> Result:
    from mtl_stream.formula.terms import parse_formula

    _check_fit_outputs(args)
    summaries = _saved_summaries(args)
    units = parse_formula(args.formula or summaries.formula).units
    locations, options = _locations(args, units), _model(args, summaries, units)
    if summaries is None:
        options |= _given(args, f"{_READING} storage_options")
        with progress("Reading") as advance:
            fitted = mtl.fit(args.data, args.formula, progress=advance, **options)
    else:
        fitted = mtl.fuse(summaries, formula=args.formula, **options)

    writing, errors = _writing(args), {"clustered": args.clustered}
    if args.out:
        fitted.save(args.out, **writing)
    if args.export:
        fitted.export(args.export, **writing)
    if args.export_coefficients:
        fitted.export(args.export_coefficients, table="coefficients", **errors, **writing)
    if args.report:
        fitted.report(args.report, locations=locations, **errors, **writing)
    if args.json:
        return None, payloads.of_fit(fitted, **errors)
    return fitted.summary(**errors), {}


def _save_summaries(summaries: Any, args: Namespace) -> Result:
    summaries.save(args.out, min_unit_size=args.min_unit_size, **_writing(args))
    withheld = int((summaries.count < args.min_unit_size).sum())
    if withheld:
        summaries = _load(mtl.Summaries, args.out, args)
    left_out = f", without {withheld:,} units of under {args.min_unit_size} rows" * bool(withheld)
    payload = {"out": display(args.out), "n_units_withheld": withheld}
    text = f"{summaries!r}\nSaved to {display(args.out)}{left_out}"
    return text, payloads.of_summaries(summaries) | payload


def summarize(args: Namespace) -> Result:
    _check_out("summaries", args)
    return _save_summaries(_read(args.data, args.formula, args), args)


def merge(args: Namespace) -> Result:
    _check_out("summaries", args)
    return _save_summaries(mtl.merge([_load(mtl.Summaries, p, args) for p in args.summaries]), args)


def heterogeneity(args: Namespace) -> Result:
    if args.plot:
        from mtl_stream.results import drawing, tables

        drawing.picture_format(args.plot)
        tables.check_file(args.plot, **_writing(args))
    summaries = _saved_summaries(args) or _read(args.data, args.formula, args)
    result = mtl.heterogeneity(summaries, formula=args.formula)
    if args.plot:
        figure = result.plot()
        with tables.atomic_file(args.plot, **_writing(args)) as file:
            figure.savefig(file, format=drawing.picture_format(args.plot))
    terms = result.table.rename_axis("term").reset_index()
    return repr(result), {"formula": result.formula, "terms": terms}


def predict(args: Namespace) -> Result:
    if args.json and not args.out:
        raise MtlError("The predictions go to stdout, so --json has no room. Add -o FILE.")
    fitted = _load(mtl.Fit, args.fit, args)
    options = _given(args, "level interval scale where keep threads") | _writing(args)
    # A bar would run through rows that go to the same terminal.
    quiet = not args.out and sys.stdout.isatty()
    with nullcontext() if quiet else progress("Predicting") as advance:
        counts = fitted.predict(
            args.data, out=args.out or sys.stdout.buffer, progress=advance, **options
        )
    if counts["n_unseen"]:
        note(
            f"{counts['n_unseen']:,} rows are of unseen units, and get the population's prediction"
        )
    if counts["n_missing"]:
        note(f"{counts['n_missing']:,} rows lack a value, and get no prediction")
    if not args.out:
        return None, {}
    out = display(args.out)
    return f"Wrote {counts['n_rows']:,} rows to {out}", counts | {"out": out}


def report(args: Namespace) -> Result:
    fitted = _load(mtl.Fit, args.fit, args)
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
        options = _given(args, "columns ids") | _writing(args)
        mtl.convert(args.data, args.out, progress=advance, **options)
    store, out = open_source(args.out, storage_options=args.storage_options), display(args.out)
    text = f"Wrote {store.n_rows:,} rows of {len(store.names)} columns to {out}"
    return text, {"out": out, "n_rows": store.n_rows, "columns": list(store.names)}


def simulate(args: Namespace) -> Result:
    from mtl_stream import datasets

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
    options = _given(args, f"{_READING} {_FUSING} storage_options")
    with progress("Comparing") as advance:
        comparison = mtl.compare(args.data, args.formula, progress=advance, **options)
    return str(comparison), comparison.to_dict()


def demo(args: Namespace) -> Result:
    from mtl_stream.cli.demo import run_demo

    return run_demo(**_given(args, _SIZE))


_WITH_KERNELS = (fit, summarize, merge, heterogeneity, predict, demo)
_COMMANDS: dict[str, Callable[[Namespace], Result]] = {
    command.__name__: command for command in (*_WITH_KERNELS, report, convert, simulate, compare)
}


def run(args: Namespace) -> None:
    """Run the command and print its result."""
    _check_paths(args)
    command = _COMMANDS[args.command]
    with announce_compiling() if command in _WITH_KERNELS else nullcontext():
        text, payload = command(args)
    if args.json:
        print(payloads.to_json(payload))
    elif text is not None:
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding))
