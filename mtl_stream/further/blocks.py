"""The part of the effects' information S that is held as numbers: dense blocks on its diagonal.

Where that is affordable, a block is a whole set of effects that units connect, and nothing of S is
left out. Otherwise each level is a block.
"""

import numpy as np
from scipy.linalg import lapack

from mtl_stream.further.table import Table

# About a third of a second for each value of the variances: pairs of one unit's effects, and the
# cubes of the blocks' sizes.
_MOST_PAIRS, _MOST_CUBES = 3e7, 1e10
_BATCHED = 32  # blocks up to this size are inverted together, and larger ones by LAPACK in turn
_RIDGE = 1e-11  # keeps S invertible where absorbed factors overlap
_REDUNDANT = 1e-8  # of an absorbed effect's information, left by the effects before it
_EMPTY = 1e-200  # stands for the information of a slope whose column is zero in its level


def _groups(table: Table, budget: float) -> tuple[np.ndarray, bool]:
    """Return (L,) the block of each effect, and whether those are all of S."""
    sizes = {each.key: len(each.free) for each in table.factors}
    first = dict(zip(sizes, np.cumsum([0, *sizes.values()]).tolist(), strict=False))
    levels = table.join(
        [np.tile(first[f.key] + np.arange(len(f.free)), len(f.loadings)) for f in table.factors]
    ).astype(int)
    width, pairs = sum(len(each.loadings) for each in table.factors), 0.0
    for starts in table.starts:
        pairs += np.sum(np.minimum(np.diff(starts) * float(width), len(levels)) ** 2)
    n_rows = sum(starts[-1] for starts in table.starts)
    if not sizes or max(pairs, n_rows) > budget * _MOST_PAIRS:
        return levels, not sizes
    from scipy.sparse import coo_array, csgraph

    edges, lead = [], next(iter(sizes))
    for piece, starts in zip(table.pieces, table.starts, strict=True):
        anchor = piece.keys[lead, starts[:-1]].repeat(np.diff(starts))
        edges += [np.array([anchor, first[key] + piece.keys[key]]) for key in sizes]
    ends, n = np.hstack(edges), sum(sizes.values())
    graph = coo_array((np.ones(ends.shape[1], bool), tuple(ends)), shape=(n, n))
    connected = csgraph.connected_components(graph, directed=False)[1][levels].astype(int)
    exact = np.sum(np.bincount(connected) ** 3.0) <= budget * _MOST_CUBES
    return (connected if exact else levels), bool(exact)


class Blocks:
    """Where each entry stands in one flat array of all blocks, smallest first.

    They are all of S if that takes no more than the share `budget` of the most time allowed.
    """

    def __init__(self, table: Table, budget: float = 1.0) -> None:
        group, self.exact = _groups(table, budget)
        size = np.bincount(group)[group]
        order = np.lexsort((group, size))
        self.row, self.column = np.empty_like(order), np.empty_like(order)
        self.row[order], self.size = size[order].cumsum() - size[order], int(size.sum())
        self._members = [order[size[order] == each].reshape(-1, each) for each in np.unique(size)]
        for members in self._members:
            self.column[members] = np.arange(members.shape[1])
        self.layout = group, self.row, self.column

    def _views(self, flat: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the members (n, s) and the blocks (n, s, s) of each size."""
        return [
            (
                each,
                flat[self.row[each[0, 0]] :][: each.size * each.shape[1]].reshape(*each.shape, -1),
            )
            for each in self._members
        ]

    def complete(self, flat: np.ndarray, random: np.ndarray, free: np.ndarray) -> np.ndarray:
        """Make whole blocks of the kernel's halves; return (L,) what is added to the diagonal."""
        for members, blocks in self._views(flat):
            blocks += blocks.mT.copy()
            if not (kept := free[members]).all():
                blocks *= kept[:, :, None] & kept[:, None]
        diagonal = self.row + self.column
        added = np.where(random | ~free, 1.0, _RIDGE * np.abs(flat[diagonal]) + _EMPTY)
        flat[diagonal] = np.abs(flat[diagonal]) + added
        return added

    def invert(self, flat: np.ndarray) -> tuple[np.ndarray, float, np.ndarray]:
        """Return the inverse, the log determinant, and (L,) the effects that earlier ones span."""
        inverse, pivots = flat.copy(), np.empty(len(self.row))
        for members, blocks in self._views(inverse):
            if members.shape[1] == 1:
                pivots[members], blocks[:] = blocks[:, 0], 1 / blocks
            elif members.shape[1] <= _BATCHED:
                pivots[members] = np.einsum("naa->na", np.linalg.cholesky(blocks)) ** 2
                blocks[:] = np.linalg.inv(blocks)
            else:
                for own, block in zip(members, blocks, strict=True):
                    root = lapack.dpotrf(block.T, lower=True, overwrite_a=True)[0]
                    pivots[own] = np.diag(root) ** 2
                    half = lapack.dpotri(root, lower=True, overwrite_c=True)[0]
                    block[:] = half + half.T - np.diag(np.diag(half))
        redundant = pivots < _REDUNDANT * flat[self.row + self.column] + 2 * _EMPTY
        return inverse, float(np.log(pivots).sum()), redundant

    def times(self, flat: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """Return (r, L) the product of the blocks with each of `vectors` (r, L)."""
        out = np.empty_like(vectors)
        for members, blocks in self._views(flat):
            own = vectors.T[members]
            out.T[members] = blocks * own if members.shape[1] == 1 else blocks @ own
        return out

    def add_outer(self, flat: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
        """Add to the blocks their part of `left.T @ right`, for two arrays (r, L)."""
        for members, blocks in self._views(flat):
            blocks += np.einsum("rna,rnb->nab", left[:, members], right[:, members])
