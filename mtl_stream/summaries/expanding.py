"""Give an absorbed category its columns back, to meet summaries or a fit that has those.

A new column is a pivot in some cells and zero in the others, so the cells hold all of its products.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pandas as pd

from mtl_stream.formula.categories import content
from mtl_stream.formula.features import Feature, sort_levels
from mtl_stream.formula.ranking import Found
from mtl_stream.formula.syntax import Node
from mtl_stream.formula.terms import Key
from mtl_stream.memory import require_memory
from mtl_stream.summaries.cells import Cells, Piece, joined, labels_of


class Expansion:
    """The cells, which have these `keys`, with columns for the `categories` among those."""

    def __init__(self, cells: Cells, keys: Sequence[Key], categories: Iterable[Node]) -> None:
        assert cells.pieces is not None
        self._piece = joined([(piece, slice(None)) for piece in cells.pieces])
        self.levels: dict[Node, Found] = {}
        self._codes: dict[Node, np.ndarray] = {}  # of each row, among `levels`
        for node in categories:
            for number, key in enumerate(keys):
                if content(node) in key:
                    labels = labels_of(cells.levels[number], key.index(content(node)))
                    self.levels[node] = Found.of(
                        sort_levels(node, labels), cells.orders[number], ()
                    )
                    places = pd.Index(self.levels[node], object).get_indexer(pd.Index(labels))
                    self._codes[node] = places[self._piece.keys[1 + number]]

    def piece(
        self, features: Sequence[Feature], find: Callable[[list[Feature]], np.ndarray], n_units: int
    ) -> Piece:
        """Return the rows of `features`. `find` gives the old columns, and -1 for an intercept."""
        (keys, values), codes, c = self._piece, self._codes, len(features)
        require_memory(
            8 * (c + 1) * (self._piece.n_rows + n_units * c),
            "Giving each level of an absorbed term a column",
            "Write absorb() for that term in every formula.",
        )
        slopes = [Feature(tuple(p for p in each.parts if p[0] not in codes)) for each in features]
        columns = values[np.append(0, 1 + find(slopes))]
        for column, feature in zip(columns[1:], features, strict=True):
            for node, level in feature.parts:
                if node in codes:
                    column *= codes[node] == self.levels[node].index(level)
        return Piece(keys, columns)


def unit_moments(piece: Piece, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each unit's means and centred products. Only those with a pivot are the rows'."""
    units, c = piece.keys[0], len(piece.values) - 1
    mean, cross = np.empty((len(weight), c)), np.empty((len(weight), c * (c + 1) // 2))
    order, upper = np.argsort(units, kind="stable"), np.triu_indices(c)
    for unit, rows in enumerate(np.split(order, np.bincount(units).cumsum()[:-1])):
        root, own = piece.values[0, rows], piece.values[1:, rows]
        mean[unit] = own @ root / weight[unit]
        own -= mean[unit, :, None] * root
        cross[unit] = (own @ own.T)[upper]
    return mean, cross
