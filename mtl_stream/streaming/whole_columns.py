"""The passes that settle `scale`, `poly`, `ns` and `bs` before the rows are summarised."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from mtl_stream.columns.blocks import Block
from mtl_stream.errors import DataError
from mtl_stream.formula.bases import Constants, Spline, read_basis, row_wise, unsettled
from mtl_stream.formula.expressions import evaluate_numbers
from mtl_stream.formula.syntax import Node, parse
from mtl_stream.formula.terms import parse_formula
from mtl_stream.streaming.codes import Tails, find_codes
from mtl_stream.streaming.rows import Request, RowReader, unusable_value
from mtl_stream.streaming.sketches import Bins, Points

# Each sketch, by its expression and then its degree, its ends, or None for its tails.
Sketches: TypeAlias = dict[tuple[Node, Any], Any]


def _sketch(request: Request, empty: Sketches, blocks: Iterator[Block]) -> Sketches:
    sketches = dict(empty)
    for block in RowReader(request).filtered(blocks):
        columns = {}
        for node in dict.fromkeys(node for node, _ in empty):
            x = np.ascontiguousarray(evaluate_numbers(node, block), np.float64)
            if not np.isfinite(x).all() and np.isinf(x := x[~np.isnan(x)]).any():
                raise unusable_value(node.name)
            columns[node] = x
        sketches = {key: sketch.plus(columns[key[0]]) for key, sketch in sketches.items()}
    return sketches


def _add(parts: list[Sketches]) -> Sketches:
    return {key: first.joined([part[key] for part in parts[1:]]) for key, first in parts[0].items()}


def _empty(basis: Any) -> Bins | Points:
    if isinstance(basis, Spline):
        return Bins((-np.inf, np.inf) if basis.ends is None else tuple(basis.ends))
    return Points(basis.degree, np.empty(0), np.empty(0))


def _quantiles(
    read: Callable[[Sketches], Sketches], wanted: Sequence[tuple[Node, Bins, np.ndarray]]
) -> list[np.ndarray]:
    """Return R's quantiles of each expression at some shares. A pass narrows every bin in doubt."""
    places = [shares * (bins.size.sum() - 1) for _, bins, shares in wanted]
    found = {
        (number, int(rank)): (node, *bins.find(rank))
        for number, (node, bins, _) in enumerate(wanted)
        for rank in (*np.floor(places[number]), *np.ceil(places[number]))
    }
    while doubts := {(x, ends): Bins(ends) for x, ends, _ in found.values() if ends[0] < ends[1]}:
        finer = read(doubts)
        for key, (x, ends, rank) in found.items():
            if (x, ends) in finer:
                narrower, rank_there = finer[x, ends].find(rank)
                found[key] = x, narrower, rank_there
    quantiles = []
    for number, own in enumerate(places):
        low, high = (
            np.array([found[number, int(rank)][1][0] for rank in ranks])
            for ranks in (np.floor(own), np.ceil(own))
        )
        quantiles.append(low + own % 1 * (high - low))
    return quantiles


def settled(run: Callable[..., Any], request: Request, *, trusting: bool) -> Request:
    """Return `request` with its constants, from the rows that pass the filter.

    Unless it is `trusting`, rows with a code are left out, here and in every later pass. `run` is
    that of a `Pass`.
    """
    formula = parse_formula(request.formula)
    arguments = [read_basis(call.text).x for call in formula.unsettled]
    # An argument that holds a call is judged by that call's own.
    tails = {row_wise(x, {}): Tails() for x in arguments if not (trusting or unsettled([x]))}
    constants: dict[Node, Node] = {}
    while waiting := [call for call in formula.unsettled if call not in constants]:
        # One such as poly(scale(x), 2) waits for the call inside it.
        ready = [c for c in waiting if constants.keys() >= {*unsettled([read_basis(c.text).x])}]
        found, own = _settle(run, request, ready, constants, {} if constants else tails)
        constants, tails = constants | found, tails | own
    request = replace(request, constants={call: constants[call] for call in formula.unsettled})
    if codes := find_codes(run, request, tails):
        return settled(run, replace(request, codes=codes), trusting=True)
    return request


def _settle(
    run: Callable[..., Any],
    request: Request,
    calls: Sequence[Node],
    known: Constants,
    tails: dict[Node, Tails],
) -> tuple[dict[Node, Node], dict[Node, Tails]]:
    """Return `calls` settled, and the `tails` filled in the same pass."""

    def read(empty: Sketches) -> Sketches:
        return run(partial(_sketch, request, empty), _add)

    bases: dict[Node, Any] = {call: read_basis(call.text) for call in calls}
    keys = {call: (row_wise(basis.x, known), _empty(basis)[0]) for call, basis in bases.items()}
    empty: Sketches = {keys[call]: _empty(basis) for call, basis in bases.items()}
    sketches = read(empty | {(x, None): own for x, own in tails.items()})
    texts, splines = {}, {}
    for call, basis in bases.items():
        if not len((sketch := sketches[keys[call]])[-1]):
            raise DataError(
                f"There are no rows to use for {call.text}. Check any filter or Boundary.knots, "
                f"and that {basis.x.name} has values."
            )
        if isinstance(basis, Spline):
            splines[call] = keys[call][0], sketch, basis.shares
        else:
            texts[call] = basis.settle(*sketch.recurrence())
    for call, knots in zip(splines, _quantiles(read, list(splines.values())), strict=True):
        bins = splines[call][1]
        texts[call] = bases[call].settle(knots, np.array([bins.low[0], bins.high[-1]]))
    found = {call: parse(text) for call, text in texts.items()}
    return found, {x: sketches[x, None] for x in tails}
