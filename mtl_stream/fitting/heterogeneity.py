"""Which features are heterogeneous, and the formula that follows."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from mtl_stream.blas import one_blas_thread
from mtl_stream.cores import local_threads
from mtl_stream.errors import LimitError, ModelError
from mtl_stream.fitting.driver import fit_model
from mtl_stream.fitting.inspection import Inspection
from mtl_stream.fitting.options import FitOptions, check_size
from mtl_stream.fitting.time import supplier_of
from mtl_stream.formula.algebra import Term
from mtl_stream.formula.design import Design
from mtl_stream.formula.features import INTERCEPT
from mtl_stream.formula.spelling import spell
from mtl_stream.formula.terms import Formula
from mtl_stream.mixed.basis import CollinearError
from mtl_stream.mixed.evidence import gather_evidence
from mtl_stream.mixed.varying import eliminate
from mtl_stream.model.further import LevelEffects, net_moments
from mtl_stream.stages import Stages
from mtl_stream.summaries.moments import Moments, pair_places
from mtl_stream.summaries.summaries import Summaries

MAX_TESTED_COLUMNS = 20  # the fits grow as their square, and each as their cube
_WIDEST_TERM = 12  # columns; the months of a year are still tested
MOST_UNITS = 5000  # enough to show any spread that matters for prediction


# The table by term, the formula that follows from it, and the units' coefficients.
Judged: TypeAlias = tuple[pd.DataFrame, str, pd.DataFrame]


def _terms(parsed: Formula) -> list[Term]:
    return sorted(parsed.heterogeneous + parsed.common, key=len)


def _respelt(parsed: Formula, inside: list[Term]) -> str:
    outside, response = (
        [term for term in _terms(parsed) if term not in inside],
        parsed.response.text,
    )
    if parsed.failures is not None:
        response = f"cbind({response}, {parsed.failures.text})"
    return spell(response, outside, inside, parsed.units, parsed.offsets, parsed.further)


def plainest(parsed: Formula) -> str:
    """Return the formula with its first term alone in the bar: the intercept, if it has one."""
    return _respelt(parsed, _terms(parsed)[:1])


@one_blas_thread()
def judge_terms(summaries: Summaries, formula: str | None) -> Judged:
    if summaries.estimates:
        raise ModelError("heterogeneity needs summaries of rows, and these hold estimates.")
    if summaries.time:
        raise ModelError("heterogeneity cannot allow for drift. Give it summaries without time.")
    given = summaries.design(formula)
    check_size(summaries.n_units, 1, ":".join(given.units))
    design = summaries.design(_respelt(given.parsed, _terms(given.parsed)))
    further: Sequence[LevelEffects] = ()
    if given.further:  # their effects are taken as known
        supplier = supplier_of(summaries, given, Stages(), local_threads(None))
        further = fit_model(supplier, FitOptions(n_subgroups=1)).solution.further
    taken = np.arange(summaries.n_units)
    if len(taken) > MOST_UNITS:
        taken = np.sort(np.random.default_rng(0).choice(len(taken), MOST_UNITS, replace=False))
    with suppress(ModelError):  # the tests name what is wrong with the columns
        found, _ = _estimable(Inspection.of, net_moments(summaries, given, further)[0].take(taken))
        taken = taken[~found.wild.any(axis=1)]
    moments = net_moments(summaries, design, further)[0].take(taken)
    return tabulate(design, moments, summaries.units[taken], eliminate)


@one_blas_thread()
def tabulate(
    design: Design, moments: Moments, units: pd.Index, select: Callable[..., Any]
) -> Judged:
    """In `moments`, every column is heterogeneous. `select` works as `eliminate` does."""
    (_, moments), terms = _estimable(gather_evidence, moments), _terms(design.parsed)
    term_of = {feature.name: frozenset(feature.term) for feature in design.features}
    owners = [term_of[name] for name in moments.heterogeneous]
    names = {term: ":".join(node.name for node in term) or INTERCEPT for term in terms}
    tested = {}
    for term, name in names.items():
        columns = [j for j, owner in enumerate(owners) if owner == frozenset(term)]
        # A term that lost a column would be collinear inside the bar.
        whole = 0 < len(columns) == [*term_of.values()].count(frozenset(term)) <= _WIDEST_TERM
        if whole and (not term or _varies_within(moments, columns)):
            tested[name] = columns
    if not 0 < (n_columns := sum(map(len, tested.values()))) <= MAX_TESTED_COLUMNS:
        raise LimitError(
            f"heterogeneity tests from 1 to {MAX_TESTED_COLUMNS} columns at a time, and this "
            f"formula has {n_columns} that vary within units. Give a formula with fewer terms."
        )

    # Without a varying intercept, the model would depend on where each feature has its zero.
    verdicts, remaining, coefficients = select(moments, tested, kept={INTERCEPT})
    remaining = remaining or [max(verdicts, key=lambda name: verdicts[name].statistic)]
    index = pd.Index(names.values(), name="term")
    table = pd.DataFrame.from_dict({name: asdict(v) for name, v in verdicts.items()}, "index")
    inside = [term for term in terms if names[term] in remaining]
    return (
        table.reindex(index).assign(heterogeneous=index.isin(remaining)),
        _respelt(design.parsed, inside),
        pd.DataFrame(
            coefficients,
            units,
            [moments.heterogeneous[j] for js in tested.values() for j in js],
        ),
    )


def _estimable(use: Callable[[Moments], Any], moments: Moments) -> tuple[Any, Moments]:
    """Apply `use` to the moments less the columns that earlier ones make. Return those too."""
    try:
        return use(moments), moments
    except CollinearError as error:
        return _estimable(use, moments.without(error.aliases))


def _varies_within(moments: Moments, columns: list[int]) -> bool:
    stored = moments.columns[columns]
    inside = moments.cross[:, np.diag(pair_places(stored, moments.mean.shape[1]))].sum(axis=0)
    return bool((inside > 1e-12 * moments.weight.sum() * moments.mean[:, stored].var(axis=0)).all())
