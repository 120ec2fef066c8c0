"""The working response of a binary or count model, as summaries that have cells.

Each row has its score and curvature averaged over a normal eta. A linear model of that response
takes a Newton step in whatever the likelihood's own climb does not hold: further effects and drift.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np

from mtl_stream.columns.blocks import Block
from mtl_stream.columns.matching import UnitFinder
from mtl_stream.glm import kernels
from mtl_stream.glm.passes import RowModel
from mtl_stream.glm.response import ResponseReader, by_family, first_step
from mtl_stream.streaming.accumulate import Accumulator
from mtl_stream.streaming.collecting import cell_room, with_cells
from mtl_stream.streaming.passes import Pass
from mtl_stream.streaming.rows import Rows
from mtl_stream.summaries.combine import combine
from mtl_stream.summaries.summaries import Summaries

# The mean and the variance of the eta of some rows, given a finder of their units.
Link: TypeAlias = Callable[[Rows, UnitFinder], tuple[np.ndarray, np.ndarray]]

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(7)
_LONGEST = 1e3  # a working residual. Where a mean is next to zero, a longer one only adds rounding


def _working(
    model: RowModel,
    link: Link | None,
    phi: np.ndarray,
    reader: ResponseReader,
    blocks: Iterable[Block],
) -> Iterator[Rows]:
    assert model.units is not None
    finder = UnitFinder(model.units)
    for rows in reader.usable(blocks):
        places, weight = model.places(finder, rows), rows.weights
        assert weight is not None
        if link is None:
            response, curve = first_step(model.family[places], rows.y, weight)
        else:
            (eta, variance), (curve, score) = link(rows, finder), np.zeros((2, len(places)))
            for code, at in by_family(model.family, places):
                out, deviation = np.empty((4, len(eta[at]))), np.sqrt(variance[at])
                for node, share in zip(_NODES, _WEIGHTS / _WEIGHTS.sum(), strict=True):
                    kernels.linearise(
                        code, phi[code], eta[at] + node * deviation, rows.y[at], weight[at], out
                    )
                    curve[at] += share * out[0]
                    score[at] += share * out[0] * out[1]
            curve = np.maximum(curve, np.abs(score) / _LONGEST)
            response = eta + score / curve
        yield replace(rows, y=response, weights=curve)


def _summarize(
    model: RowModel, link: Link | None, phi: np.ndarray, room: float, blocks: Iterator[Block]
) -> Summaries:
    reader = model.reader()
    accumulator = Accumulator(replace(model.request, weights="working weight"), 1, room)
    for rows in _working(model, link, phi, reader, blocks):
        accumulator.add(rows)
    return accumulator.finish(reader)


def working_summaries(rows: Pass, model: RowModel, link: Link | None, phi: np.ndarray) -> Summaries:
    """Read the rows. Without a `link`, each is taken about its own response."""
    room = cell_room()
    task = partial(_summarize, model, link, phi, room / rows.plan.concurrent)
    found = rows.run(task, partial(combine, cell_bytes=room), (model, link, phi))
    rows.count += bool(found.cells and found.cells.pieces is None)
    return with_cells(
        rows, lambda: partial(_working, model, link, phi, model.reader()), found, room
    )
