"""Keep each finished task's summaries, so that a pass that is killed can resume."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mtl_stream.columns.blocks import Roles
from mtl_stream.errors import StoreError
from mtl_stream.io.location import Location, PathLike, StorageOptions, locate
from mtl_stream.sources.base import Source
from mtl_stream.streaming.plan import Plan
from mtl_stream.streaming.shelf import Shelf
from mtl_stream.streaming.steps import Keeper, Step, Work

_MIN_PARTS, _MAX_PARTS = 16, 1024
_PART_ROWS = 50_000_000


class Checkpoint(Keeper):
    """Its keys are `model-data-parts-number`, of which the first two are hashes."""

    def __init__(
        self, folder: Location, source: Source, roles: Roles, model: str, data: str
    ) -> None:
        self.shelf = Shelf(folder, "checkpoint")
        self._source, self._roles, self._model, self._data = source, roles, model, data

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
        return [Step([part], f"{run}-{number}") for number, part in enumerate(parts)]

    def data_changed(self) -> None:
        self.shelf.remove()


@contextmanager
def finishing(checkpoint: PathLike | None, storage_options: StorageOptions) -> Iterator[None]:
    """Delete the checkpoint, if there is one, once all that rests on its pass has succeeded."""
    yield
    if checkpoint is not None:
        Shelf(locate(checkpoint, storage_options), "checkpoint").remove()
