"""Keep each finished task's result, so that a call that is killed can resume."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any

from mtl_stream.columns.blocks import Roles
from mtl_stream.errors import StoreError
from mtl_stream.io.location import Location, PathLike, StorageOptions, locate
from mtl_stream.io.versions import hashed
from mtl_stream.sources.base import Source
from mtl_stream.streaming.plan import Plan
from mtl_stream.streaming.records import facts
from mtl_stream.streaming.shelf import Shelf
from mtl_stream.streaming.steps import Keeper, Step, Work, grouped

_MIN_PARTS, _MAX_PARTS = 16, 1024  # little is lost in a crash, and the files stay few
_PART_ROWS = 50_000_000  # at most about a minute's work, from the slowest source


class Checkpoint(Keeper):
    """Its keys are `model-data-parts-number`, of which the first two are hashes.

    Where a fit makes several passes, a hash of the pass's own arguments follows `parts`.
    """

    _pass = ""

    def __init__(
        self, folder: Location, source: Source, roles: Roles, model: str, data: str
    ) -> None:
        self.shelf = Shelf(folder, "checkpoint")
        self._source, self._roles, self._model, self._data = source, roles, model, data

    def of_pass(self, arguments: Any) -> "Checkpoint":
        """Return the keeper of the one of several passes whose tasks take these arguments."""
        own = copy(self)
        own._pass = hashed(facts(arguments))
        return own

    def steps(self, plan: Plan) -> Sequence[Work]:
        self.kept, n_rows = self.shelf.open(), self._source.n_rows
        n_parts = max(
            plan.n_parts(n_rows), _MIN_PARTS, min((n_rows or 0) // _PART_ROWS, _MAX_PARTS)
        )
        if self.kept:
            model, data, count = min(self.kept).split("-")[:3]
            if (model, data) != (self._model, self._data):
                subject = "data" if model == self._model else "model"
                raise StoreError(
                    f"The {subject} changed since the checkpoint {self.shelf.folder} was written. "
                    "Delete it to start again, or choose another path."
                )
            n_parts = int(count)  # the first run's, whatever the workers are now
        run = f"{self._model}-{self._data}-{n_parts}"
        self.shelf.save(f"{run}-start", {}, {}, {})
        parts = self._source.parts(self._roles, n_parts)
        self._run = run = f"{run}-{self._pass}" if self._pass else run
        steps = [Step([part], f"{run}-{number}") for number, part in enumerate(parts)]
        return [Step(grouped(steps), run)] if self._pass else steps

    def succeeded(self) -> None:
        if self._pass:  # its sum is kept, and the parts of many passes would fill the disk
            self.shelf.discard(key for key in self.shelf.open() if key.startswith(f"{self._run}-"))

    def data_changed(self) -> None:
        self.shelf.remove()


@contextmanager
def finishing(checkpoint: PathLike | None, storage_options: StorageOptions) -> Iterator[None]:
    """Delete the checkpoint, if there is one, once all that rests on its pass has succeeded."""
    yield
    if checkpoint is not None:
        Shelf(locate(checkpoint, storage_options), "checkpoint").remove()
