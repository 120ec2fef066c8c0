"""The tree in which a pass adds up its parts, and keeps some of the sums."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from dask.delayed import Delayed

from mtl_stream.io.versions import Snapshot
from mtl_stream.sources.base import Part
from mtl_stream.streaming.plan import Plan
from mtl_stream.streaming.shelf import Shelf

FAN_IN = 4  # results that one task holds at once

Work: TypeAlias = "Step | Part | Delayed"


@dataclass(frozen=True, repr=False)
class Step:
    """The reduction of the results `below`."""

    below: Sequence[Work]
    key: str | None = None  # under which it is kept
    read: Snapshot | None = None  # must still hold when it is kept


def grouped(work: Sequence[Work]) -> Sequence[Work]:
    """Return at most `FAN_IN` steps that reduce all of `work` in order, or else an empty part."""
    while len(work) > FAN_IN:
        work = [Step(work[start : start + FAN_IN]) for start in range(0, len(work), FAN_IN)]
    return work or [().__iter__]


class Keeper(ABC):
    """Decides which sums of a pass are kept on a shelf, and for how long."""

    shelf: Shelf
    kept: set[str]  # the keys that were there when `steps` was called
    formula: str  # a sum that was kept before all of its terms were absorbed is made again

    @abstractmethod
    def steps(self, plan: Plan) -> Sequence[Work]:
        """Return the work whose results add up to that of the pass."""

    def succeeded(self) -> None:  # noqa: B027
        """Tidy up after a pass."""

    def data_changed(self) -> None:  # noqa: B027
        """Drop what a pass may have kept of data that changed under it."""
