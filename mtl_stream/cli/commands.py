"""What each command does. Each returns its result as text and as a payload for `--json`."""

import shlex
import sys
from argparse import Namespace
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, TypeAlias

import mtl_stream as mtl
from mtl_stream import datasets
from mtl_stream.cli import payloads
from mtl_stream.cli.arguments import (
    FUSING,
    OPENING,
    READING,
    SIZE,
    check_fit_outputs,
    check_paths,
    given,
    given_family,
    given_features,
    given_locations,
    located,
    model_options,
    read_summaries,
    saved_fit,
    saved_summaries,
    writing_options,
)
from mtl_stream.cli.console import PROGRAM, announce_compiling, note, progress
from mtl_stream.cli.demo import run_demo
from mtl_stream.errors import MtlError
from mtl_stream.fitting.driver import fit_model
from mtl_stream.fitting.options import FitOptions
from mtl_stream.fitting.progress import counting
from mtl_stream.fitting.stability import REFITS, refit
from mtl_stream.fitting.supplier import Supplier
from mtl_stream.formula.terms import parse_formula
from mtl_stream.io.atomic import atomic_file, check_destination
from mtl_stream.io.location import display
from mtl_stream.io.stores import ConflictError
from mtl_stream.io.tables import table_format
from mtl_stream.options import pick
from mtl_stream.report.drawing import require_matplotlib
from mtl_stream.sources.opening import open_source
from mtl_stream.streaming.checkpoint import finishing
from mtl_stream.streaming.passes import Reading
from mtl_stream.suppliers import judge_rows, open_supplier, summary_supplier

Result: TypeAlias = tuple[str | None, dict[str, Any]]


def _check_stability(args: Namespace) -> None:
    for name in given(args, "labels holdout lam"):
        raise MtlError(
            f"--stability repeats the search on some of the units, and --{name} is for all of "
            "them. Give one of the two."
        )


def fit(args: Namespace) -> Result:
    if args.stability:
        _check_stability(args)
    check_fit_outputs(args)
    summaries = saved_summaries(args)
    units = parse_formula(args.formula or summaries.formula).units
    locations, options = given_locations(args, units), model_options(args, summaries, units)
    with progress("Reading") as advance, progress("Searching", "steps") as searching:
        fusing = pick(FitOptions, options | {"search_progress": searching})
        opened: AbstractContextManager[Supplier]
        if summaries is None:
            family = options["family"]
            reading = Reading(progress=advance, **given(args, READING))
            opened = open_supplier(args.data, args.formula, family, reading, fusing)
        else:
            opened = nullcontext(summary_supplier(summaries, args.formula, fusing))
        with opened as supplier:
            fitted = mtl.Fit.of(fit_model(supplier, fusing))

    writing, errors = writing_options(args), {"clustered": args.clustered}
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
    summaries.save(args.out, min_unit_size=args.min_unit_size, **writing_options(args))
    withheld = int((summaries.count < args.min_unit_size).sum())
    if withheld:
        summaries = mtl.Summaries.load(located(args.out, args))
    left_out = f", without {withheld:,} units of under {args.min_unit_size} rows" * bool(withheld)
    payload = {"out": display(args.out), "n_units_withheld": withheld}
    text = f"{summaries!r}\nSaved to {display(args.out)}{left_out}"
    return text, payloads.of_summaries(summaries) | payload


def summarize(args: Namespace) -> Result:
    check_destination(located(args.out, args), "summaries", overwrite=args.overwrite)
    return _save_summaries(read_summaries(args.data, args.formula, args), args)


def merge(args: Namespace) -> Result:
    check_destination(located(args.out, args), "summaries", overwrite=args.overwrite)
    options = given(args, "reused_names storage_options")
    while True:
        with suppress(ConflictError):  # another merge came first, so add to its total
            return _save_summaries(mtl.merge(args.summaries, **options), args)


def update(args: Namespace) -> Result:
    check_destination(located(args.out, args), "fit", overwrite=args.overwrite)
    before, options = saved_fit(args.saved, args), given(args, READING)
    args.formula = before.formula
    data = saved_summaries(args) or args.data
    options |= given_features(args, before.design.units)
    if args.families:
        options["family"] = given_family(args, before.design.units)
    with progress("Reading") as advance:
        fitted = before.with_units(data, progress=advance, **options)
    fitted.save(args.out, **writing_options(args))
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
        ending = table_format(picture := located(args.plot, args), (".png", ".svg", ".pdf"))[1:]
        check_destination(picture, overwrite=args.overwrite)
    if summaries := saved_summaries(args):
        result = mtl.heterogeneity(summaries, formula=args.formula)
    else:
        family = given_family(args, parse_formula(args.formula).units)
        with progress("Reading") as advance:
            reading = Reading(progress=advance, **given(args, READING))
            result = judge_rows(args.data, args.formula, family, reading)
    if args.plot:
        with atomic_file(picture, overwrite=args.overwrite) as file:
            result.plot().savefig(file, format=ending)
    terms = result.table.rename_axis("term").reset_index()
    return repr(result), {"formula": result.formula, "terms": terms}


def predict(args: Namespace) -> Result:
    if args.json and not args.out:
        raise MtlError("The predictions go to stdout, so --json has no room. Add -o FILE.")
    fitted = saved_fit(args.fit, args)
    options = given(args, f"level interval scale where keep threads {OPENING}")
    options |= writing_options(args) | given_features(args, fitted.design.units)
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
    fitted = saved_fit(args.fit, args)
    fitted.report(
        args.out,
        locations=given_locations(args, fitted.design.units),
        plots=not args.no_plots,
        **given(args, "title clustered"),
        **writing_options(args),
    )
    return f"Wrote {display(args.out)}", {"out": display(args.out)}


def profile(args: Namespace) -> Result:
    fitted = saved_fit(args.fit, args)
    found = fitted.profile(given_features(args, fitted.design.units).get("unit_features"))
    return repr(found), vars(found)


def convert(args: Namespace) -> Result:
    with progress("Converting") as advance:
        options = given(args, f"columns ids {OPENING}") | writing_options(args)
        mtl.convert(args.data, args.out, progress=advance, **options)
    store, out = open_source(located(args.out, args)), display(args.out)
    text = f"Wrote {store.n_rows:,} rows of {len(store.names)} columns to {out}"
    return text, {"out": out, "n_rows": store.n_rows, "columns": list(store.names)}


def simulate(args: Namespace) -> Result:
    with progress("Simulating") as advance:
        options = given(args, f"{SIZE} p q psi sigma2 interleaved") | writing_options(args)
        truth = datasets.simulate(args.out, progress=advance, **options)
    n_rows, out = args.n_units * args.rows_per_unit, display(args.out)
    text = (
        f"Wrote {n_rows:,} rows of {args.n_units:,} units to {out}. To fit them:\n"
        f"  {shlex.join([PROGRAM, 'fit', out, truth.formula])}"
    )
    return text, {"out": out, "n_rows": n_rows} | payloads.of_truth(truth)


def compare(args: Namespace) -> Result:
    options = given(args, f"{READING} {FUSING}")
    with progress("Comparing") as advance:
        comparison = mtl.compare(args.data, args.formula, progress=advance, **options)
    return str(comparison), comparison.to_dict()


def demo(args: Namespace) -> Result:
    return run_demo(**given(args, SIZE))


def run(args: Namespace) -> None:
    """Run the command and print its result."""
    args.read_options = given(args, "encoding sep") or None
    check_paths(args)
    with finishing(*(getattr(args, name, None) for name in ("checkpoint", "storage_options"))):
        with announce_compiling():
            text, payload = globals()[args.command](args)
        if args.json:
            print(payloads.to_json(payload))
        elif text is not None:
            encoding = sys.stdout.encoding or "utf-8"
            print(text.encode(encoding, "backslashreplace").decode(encoding))
