"""Keep each file's summaries, so that the next pass reads only new and changed files.

Files are the leaves of a tree in which a hash of its name gives each its place, whatever other
files there are. Every sum in the tree is kept under a hash of the keys below it. A file that
changes, comes or goes therefore costs only the few sums above it.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from mtl_stream.columns.blocks import Roles
from mtl_stream.io.location import Location
from mtl_stream.io.versions import Snapshot, hashed
from mtl_stream.sources.base import Source, blocks_of
from mtl_stream.streaming.plan import Plan
from mtl_stream.streaming.shelf import Shelf
from mtl_stream.streaming.steps import FAN_IN, Keeper, Step, Work, grouped

_NOTES = "notes"  # the key of what the source has learnt of its files, other than their rows


class Cache(Keeper):
    """Holds what the last pass that succeeded used, and nothing else."""

    def __init__(
        self, folder: Location, source: Source, roles: Roles, model: str, snapshot: Snapshot
    ) -> None:
        self.shelf, self._source, self._roles = Shelf(folder, "cache"), source, roles
        self._model, self._files = model, snapshot.split()
        self._tokens = {file.tables[0]: file.token() for file in self._files}
        self.kept, self._used = self.shelf.open(), {_NOTES}
        notes = self.shelf.load(_NOTES) if _NOTES in self.kept else None
        self._old_notes, self._notes = notes.attrs if notes else {}, dict[str, Any]()
        source.recall = self._recall

    def _recall(self, table: Location | None, question: Any, answer: Callable[[], Any]) -> Any:
        if table not in self._tokens:
            return answer()
        key = hashed(self._model, self._tokens[table], question)
        self._notes[key] = self._old_notes[key] if key in self._old_notes else answer()
        return self._notes[key]

    def steps(self, plan: Plan) -> Sequence[Work]:
        if len(self._used) > 1:  # the pass is being tried again
            self.kept = self.shelf.open()
        pieces = self._source.pieces(self._roles)
        keys = [
            hashed(self._model, self._tokens[file.tables[0]], piece.context)
            for file, piece in zip(self._files, pieces, strict=True)
        ]
        # A few files are cut up to keep the workers busy. Many are opened by the workers.
        n_missing = len(set(keys) - self.kept)
        each = -(-plan.n_parts(self._source.n_rows) // max(n_missing, 1))
        leaves = []
        for key, file, piece in zip(keys, self._files, pieces, strict=True):
            whole = each == 1 or key in self.kept
            below = [partial(blocks_of, piece.parts)] if whole else grouped(piece.parts(each))
            leaves.append((int(hashed(file.tables[0].path), 16), Step(below, key, file)))
        self._used.update(keys)
        return [self._branch(leaves)]

    def _branch(self, leaves: list[tuple[int, Step]]) -> Step:
        """Return the sum of `leaves`, each with the digits of its place that are still unused."""
        if len(leaves) == 1:
            return leaves[0][1]
        if len(leaves) <= FAN_IN or not any(place for place, _ in leaves):
            below = [step for _, step in leaves]
        else:
            buckets = defaultdict(list)
            for place, step in leaves:
                buckets[place % FAN_IN].append((place // FAN_IN, step))
            below = [self._branch(buckets[digit]) for digit in sorted(buckets)]
        self._used.add(key := hashed([step.key for step in below]))
        return Step(below, key)

    def succeeded(self) -> None:
        if self._notes != self._old_notes:
            self.shelf.save(_NOTES, {}, {}, self._notes)
        self.shelf.discard(self.kept - self._used)
