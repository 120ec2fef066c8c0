"""Join summaries from different days or sites, and notice the same data given twice."""

import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from mtl_stream.errors import DataError, ModelError
from mtl_stream.formula.terms import parse_formula
from mtl_stream.io.location import PathLike, StorageOptions, locate
from mtl_stream.options import checked
from mtl_stream.summaries.combine import combine
from mtl_stream.summaries.summaries import Summaries


def digest(summaries: Summaries) -> str:
    """Return a hash of the rows that does not depend on their order, chunking or format.

    It covers the ids, the counts, and mixtures over units of all the moments. Those are rounded to
    about seven digits, far above the error of summing in another order.
    """
    hashed = hashlib.sha256(summaries.count.astype("<i8").data)
    for level in range(summaries.units.nlevels):
        ids = np.asarray(summaries.units.get_level_values(level))
        if ids.dtype.kind == "O":
            hashed.update("\0".join(map(str, ids)).encode())
        else:
            hashed.update(ids.astype("<M8[us]" if ids.dtype.kind == "M" else "<f8").tobytes())

    mix = 1 + np.arange(summaries.n_units) * 0.6180339887498949 % 1
    mix /= mix.sum()
    first, second = np.triu_indices(summaries.mean.shape[1])
    cross = np.einsum("u,up->p", mix, summaries.cross)
    mean = np.einsum("u,uc->c", mix, summaries.mean)
    spread = cross[first == second]
    size = spread + np.einsum("u,uc,uc->c", mix, summaries.mean, summaries.mean)
    with np.errstate(all="ignore"):
        scaled = [cross / np.sqrt(spread[first] * spread[second]), mean / np.sqrt(size)]
        values = np.concatenate([np.log(spread), np.log(size), *scaled])
    # An irrational step keeps round numbers away from the edges of the rounding.
    steps = np.rint(values[np.isfinite(values)] * (np.pi * 1e6))
    hashed.update(np.sort(steps).astype("<i8").data)
    return hashed.hexdigest()[:32]


def unite_grids(
    parts: Sequence[Mapping[str, np.ndarray] | None],
) -> Mapping[str, np.ndarray] | None:
    """Return the grid that holds all of `parts`, if they are grids of the same dimensions."""
    grids = [part for part in parts if part is not None]
    if len(grids) < len(parts) or len({frozenset(grid) for grid in grids}) > 1:
        return None
    return {
        dim: axis
        if all(np.array_equal(axis, grid[dim]) for grid in grids)
        else np.unique(np.concatenate([grid[dim] for grid in grids]))
        for dim, axis in grids[0].items()
    }


def _refuse_mismatch(parts: Sequence[Summaries]) -> None:
    first = parts[0]
    holder: dict[str, int] = {}
    for number, part in enumerate(parts, 1):
        if not parse_formula(part.formula).same_model(parse_formula(first.formula)):
            raise ModelError(
                f"Summaries 1 and {number} are of different models: {first.formula!r} and "
                f"{part.formula!r}. Summarize all the data with one formula."
            )
        first.check_alike(part.weights, part.estimates, f"number {number}")
        for token in part.digests:
            if token in holder:
                raise DataError(
                    f"Summaries {holder[token]} and {number} hold the same data, which would be "
                    "counted twice. Leave one of them out."
                )
            holder[token] = number


@checked
def merge(
    summaries: Iterable[Summaries | PathLike], *, storage_options: StorageOptions = None
) -> Summaries:
    """Return the summaries that one pass over all the rows would give.

    `summaries` holds `Summaries` of one model, or the paths of saved ones. Their units may overlap
    and their category levels may differ. Data that are already merged in are refused.

    >>> days = [mtl.summarize(rows, formula, where=half) for half in ("x1 < 0", "x1 >= 0")]
    >>> merge(days).n_rows
    1200
    """
    if isinstance(summaries, Summaries | str | os.PathLike):
        raise DataError("merge takes a list, as in merge([monday, tuesday]).")
    parts = []
    for part in summaries:
        if isinstance(part, str | os.PathLike):
            part = Summaries.load(locate(part, storage_options))
        if not isinstance(part, Summaries):
            raise DataError(f"merge takes Summaries or their paths, not {type(part).__name__}.")
        parts.append(part)
    if not parts:
        raise DataError("There is nothing to merge: the list of summaries is empty.")
    _refuse_mismatch(parts)
    digests = tuple(token for part in parts for token in part.digests)
    merged = combine(parts)
    if merged.estimates and merged.n_units < sum(part.n_units for part in parts):
        raise DataError(
            "A site has estimates in two of the summaries, and would count twice. Keep one."
        )
    return replace(
        merged,
        grid=unite_grids([part.grid for part in parts]),
        digests=digests,
        loaded_from=frozenset().union(*(part.loaded_from for part in parts)),
    )
