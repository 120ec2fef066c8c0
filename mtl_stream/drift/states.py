"""What a fit keeps of each unit's course: enough to predict at any time, and to take new rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mtl_stream.drift import kernels
from mtl_stream.drift.shared import Shared
from mtl_stream.drift.timeline import Chunk, Ends, Law, Timeline, whiten

MOST_KNOTS = 20_000_000  # 16 bytes each. Beyond them, only every few of a unit's times are kept


class Knots(NamedTuple):
    """Each unit's smoothed drift at the times of its rows."""

    bounds: np.ndarray  # (M + 1,) where each unit's begin
    time: np.ndarray
    level: np.ndarray  # float32
    variance: np.ndarray  # float32, of the unit's line and its drift together

    @classmethod
    def room(cls, counts: np.ndarray) -> "Knots":
        n = int(counts.sum())
        return cls(np.append(0, counts.cumsum()), np.empty(n), *np.empty((2, n), np.float32))

    def then(self, later: "Knots") -> "Knots":
        """Return each unit's knots followed by its `later` ones. Those may be of more units."""
        ours, theirs = np.zeros(len(later.bounds) - 1, int), np.diff(later.bounds)
        ours[: len(self.bounds) - 1] = np.diff(self.bounds)
        whole = Knots.room(ours + theirs)
        is_old = np.tile([True, False], len(ours)).repeat(np.column_stack([ours, theirs]).ravel())
        for target, old, new in zip(whole[1:], self[1:], later[1:], strict=True):
            target[is_old], target[~is_old] = old, new
        return whole


class Belief(NamedTuple):
    """Of M units, in working coordinates."""

    theta: np.ndarray  # (M, q)
    covariance: np.ndarray  # (M, q, q)
    noise: np.ndarray  # (M,) variances


@dataclass(frozen=True, eq=False)
class Drift:
    """The units' parts are of working z and the working residual, which come in that order."""

    law: Law
    shared: Shared
    dated: bool  # times are dates, as days since 1970
    ends: Ends
    gram: np.ndarray  # (M, pairs) the products of the innovations so far
    knots: Knots

    def level_at(
        self, places: np.ndarray, times: np.ndarray, z: np.ndarray, belief: Belief | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's drift and, given a `belief`, the variance of z theta plus that."""
        level, spread = np.empty(len(times)), np.empty(len(times) * (belief is not None))
        units = belief[1:] if belief else (np.empty((0, 0, 0)), spread)
        rows = places.astype(np.int64), times, z
        kernels.level_at(
            rows, tuple(self.law), tuple(self.ends), tuple(self.knots), units, level, spread
        )
        return level, spread


def follow(
    timeline: Timeline,
    columns: tuple[np.ndarray, np.ndarray],
    places: np.ndarray,
    law: Law,
    ends: Ends,
    gram: np.ndarray,
    belief: Belief | None,
    weigh: Callable[[Chunk], Chunk] = lambda chunk: chunk,
) -> Knots:
    """Move `ends` and `gram` on over the rows. Given a `belief`, return knots for those.

    `columns` and `places` are as for `Timeline.visit`.
    """
    rows = np.zeros(len(gram), int)
    rows[places] = timeline.unit_rows() * bool(belief and law.ratio)
    stride = max(-(-int(rows.sum()) // MOST_KNOTS), 1)
    knots = Knots.room(-(-rows // stride))

    def work(chunk: Chunk) -> None:
        filtered = np.empty_like(chunk.columns) if len(knots.time) else None
        steps = whiten(chunk, law, ends, gram, filtered)
        if belief and filtered is not None:
            kernels.smooth(
                tuple(chunk), law.ratio, steps, filtered, tuple(belief), stride, tuple(knots)
            )

    timeline.visit(lambda chunk: work(weigh(chunk)), *columns, places)
    return knots
