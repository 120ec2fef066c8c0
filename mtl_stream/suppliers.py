"""Open the supplier of evidence that suits the data, the formula and the family."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from mtl_stream.cores import local_threads
from mtl_stream.errors import FormulaError, ModelError, MtlError
from mtl_stream.families import is_gaussian
from mtl_stream.fitting.driver import fit_model
from mtl_stream.fitting.heterogeneity import judge_terms, plainest
from mtl_stream.fitting.options import FitOptions
from mtl_stream.fitting.supplier import Supplier
from mtl_stream.fitting.time import supplier_of
from mtl_stream.formula.features import MAX_LEVELS
from mtl_stream.formula.terms import parse_formula, without_dot
from mtl_stream.glm.further import FurtherGlmSupplier
from mtl_stream.glm.supplier import GlmSupplier
from mtl_stream.glm.timed import TimedGlmSupplier
from mtl_stream.model.record import Sample
from mtl_stream.report.heterogeneity import Heterogeneity
from mtl_stream.stages import Stages
from mtl_stream.streaming.collecting import cell_room
from mtl_stream.streaming.passes import Pass, Reading
from mtl_stream.streaming.rows import Request
from mtl_stream.streaming.summarize import open_absorbing, open_rows, summarize_rows
from mtl_stream.summaries.summaries import Summaries


@contextmanager
def open_supplier(
    data: Any, formula: str, family: Any, reading: Reading, options: FitOptions
) -> Iterator[Supplier]:
    """Make the first pass over the rows, and keep them open for any further one."""
    reading = replace(reading, trusting=not options.inspects)
    if not is_gaussian(family):
        if options.sigma2 is not None:
            raise ModelError("sigma2 is for the gaussian family only. Leave it out.")
        with open_glm(data, formula, family, reading) as glm, ExitStack() as stack:
            if options.holdout is not None:
                _require_rows(options.holdout)
                plain = replace(reading, where=None, checkpoint=None, clustered=None)
                source = plain.open(options.holdout)
                source.require(plain.request(glm.sample.design.formula).roles(), FormulaError)
                glm.holdout = lambda like: stack.enter_context(
                    open_glm(source, like.design.formula, family, plain, like)
                )
            yield glm
        return
    if options.holdout is not None:
        require_summaries(options.holdout, "holdout, for a Gaussian response,")
        columns = parse_formula(options.holdout.formula).columns()
        options.holdout.design(without_dot(formula, columns, reading.weights, reading.time))
        options.holdout.check_alike(reading.weights, False, "the rows")
    cell_bytes = np.inf if reading.given("cache") else cell_room()
    with open_rows(data, formula, reading, None, cell_bytes) as read:
        with (stages := Stages()).measure("stream"):
            summaries = read(())
        # A cache is there so that the rows are not read again.
        again = None if reading.cache else read
        yield supplier_of(
            summaries, summaries.design(), stages, local_threads(reading.threads), again
        )


def summary_supplier(summaries: Summaries, formula: str | None, options: FitOptions) -> Supplier:
    design, holdout = summaries.design(formula), options.holdout
    if holdout is not None:
        require_summaries(holdout, "holdout, for a Gaussian response,")
        summaries.check_alike(holdout.weights, holdout.estimates, "the held-out ones")
    return supplier_of(summaries, design, Stages(), local_threads(None))


@contextmanager
def open_glm(
    data: Any,
    formula: str,
    family: Any,
    reading: Reading,
    like: Sample | None = None,
) -> Iterator[GlmSupplier]:
    for name in reading.given("cache"):
        raise ModelError(f"{name} is for the gaussian family only. Leave it out.")
    _require_rows(data)
    if len(parse_formula(formula).blocks) > 1:
        raise FormulaError(
            "The unit's terms are always correlated in this family. Write one | bar."
        )
    if reading.time and not (isinstance(family, str) and family in ("binomial", "poisson")):
        raise ModelError(
            "time is for the gaussian, binomial and poisson families. With a time, poisson "
            "serves for counts that vary more, since their excess counts as drift."
        )

    def supplier(rows: Pass, request: Request) -> GlmSupplier:
        kind = FurtherGlmSupplier if request.keys or request.clustered else GlmSupplier
        return (TimedGlmSupplier if request.time else kind)(rows, request, family, like)

    constants = like.design.constants if like else None
    with open_absorbing(data, formula, reading, constants, MAX_LEVELS) as attempt:
        yield attempt(supplier)


def _require_rows(data: Any) -> None:
    if isinstance(data, Summaries):
        raise ModelError("A binary or count response has no summaries. Give the rows themselves.")


def are_rows(data: Any, formula: str | None, family: Any, reading: Reading, caller: str) -> bool:
    """Tell rows, which need a formula, from summaries, which take no option of reading."""
    if not isinstance(data, Summaries):
        if formula is None:
            raise MtlError(f"{caller} takes Summaries, or else rows with a formula.")
        return True
    given = reading.given("weights", "where", "checkpoint")
    for name in given if is_gaussian(family) else ["family"]:
        raise MtlError(f"{name} needs the rows, and {caller} was given summaries.")
    return False


def require_summaries(summaries: Any, caller: str) -> None:
    if not isinstance(summaries, Summaries):
        raise MtlError(
            f"{caller} takes Summaries, not a {type(summaries).__name__}. For rows call "
            "fit(data, formula) or summarize, and for saved summaries load(path)."
        )


def judge_rows(data: Any, formula: str, family: Any, reading: Reading) -> Heterogeneity:
    if is_gaussian(family):
        return Heterogeneity(*judge_terms(summarize_rows(data, formula, reading), None))
    if reading.time:
        raise ModelError("heterogeneity cannot allow for drift. Leave time out.")
    source = reading.open(data)
    formula = plainest(parse_formula(without_dot(formula, source.names, reading.weights)))
    with open_glm(source, formula, family, reading) as glm:
        fit_model(glm, FitOptions(max_subgroups=1))
        return Heterogeneity(*glm.judge_terms())
