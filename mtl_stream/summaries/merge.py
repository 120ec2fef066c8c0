"""Join summaries from different days or sites, and notice the same data given twice."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from mtl_stream.columns.uniting import unite
from mtl_stream.errors import DataError, ModelError
from mtl_stream.formula.absorbing import unabsorbed
from mtl_stream.formula.bases import check_same
from mtl_stream.formula.expressions import parse_filter
from mtl_stream.formula.terms import parse_formula
from mtl_stream.io.location import PathLike, StorageOptions, addresses, locate
from mtl_stream.io.versions import Snapshot, hashed
from mtl_stream.options import checked
from mtl_stream.summaries.absorbing import absorb_alike
from mtl_stream.summaries.combine import combine
from mtl_stream.summaries.summaries import Summaries


def digest(summaries: Summaries) -> str:
    """Return a hash of the rows that does not depend on their order, chunking or format.

    It covers the ids, the counts, and mixtures over units of all the moments. Those are rounded to
    about seven digits, far above the error of summing in another order.
    """
    running = hashlib.sha256(summaries.count.astype("<i8").data)
    for level in range(summaries.units.nlevels):
        ids = np.asarray(summaries.units.get_level_values(level))
        if ids.dtype.kind == "O":
            running.update("\0".join(map(str, ids)).encode())
        else:
            running.update(ids.astype("<M8[us]" if ids.dtype.kind == "M" else "<f8").tobytes())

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
    running.update(np.sort(steps).astype("<i8").data)
    return running.hexdigest()[:32]


def origins(snapshot: Snapshot, where: str | None) -> tuple[str, ...]:
    """Return hashes that show whether another pass read the same rows, even if they were corrected.

    Each file gives one of its address and the filter. A URL with a query gives none: the query may
    tell it from another, and may hold a secret that a hash would let someone guess. One more stands
    for these very files, and says whether the pass took `all` of their rows or `some`.
    """
    if any("?" in table.path and not table.is_local for table in snapshot.tables):
        return ()
    rule = where and [(node.op, node.value, len(node.args)) for node in parse_filter(where).walk()]
    files = (f"file:{hashed(address, rule)}" for address in addresses(snapshot.tables))
    return (f"{'all' if where is None else 'some'}:{snapshot.token()}", *files)


def _refuse_same_files(parts: Sequence[Summaries], reused_names: bool) -> None:
    holders: dict[str, list[int]] = defaultdict(list)
    for later, part in enumerate(parts):
        by_name, by_rows = set(), set()
        for kind, _, token in (origin.partition(":") for origin in part.origins):
            if kind != "file":
                by_rows.update(holders[f"{'some' if kind == 'all' else 'all'}:{token}"])
            elif not reused_names:
                by_name.update(holders[f"file:{token}"])
        for earlier in sorted(by_rows):
            raise DataError(
                f"Summaries {earlier + 1} and {later + 1} are of the same files, once with a "
                "filter and once without, so some rows would count twice. Leave one of them out."
            )
        for earlier in sorted(by_name):
            # Two sites may keep their own units at the same path.
            both = parts[earlier].units, part.units
            if len(unite(list(both))[0]) < sum(map(len, both)):
                raise DataError(
                    f"Summaries {earlier + 1} and {later + 1} read the same file with the same "
                    "filter, so its rows would count twice. If the file was corrected or has "
                    "grown, summarize all the files again, with cache= to read only what changed. "
                    "If its name now holds other rows, merge with reused_names=True "
                    "(--reused-names)."
                )
        for origin in part.origins:
            holders[origin].append(later)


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
                f"Summaries 1 and {number} are of different models: {unabsorbed(first.formula)!r} "
                f"and {unabsorbed(part.formula)!r}. Summarize all the data with one formula."
            )
        first.check_alike(part.weights, part.estimates, f"number {number}")
        if set(first.clustered) != set(part.clustered):
            raise ModelError(
                f"Summaries 1 and {number} differ in clustered: {list(first.clustered)} and "
                f"{list(part.clustered)}. Summarize all the data in one way."
            )
        if first.time != part.time:
            raise ModelError(
                f"Summaries 1 and {number} differ in time: {first.time!r} and {part.time!r}. "
                "Summarize all the data in one way."
            )
        check_same(first.constants, part.constants, f"Summaries 1 and {number}")
        for token in part.digests:
            if token in holder:
                raise DataError(
                    f"Summaries {holder[token]} and {number} hold the same data, which would be "
                    "counted twice. Leave one of them out."
                )
            holder[token] = number


@checked
def merge(
    summaries: Iterable[Summaries | PathLike],
    *,
    reused_names: bool = False,
    storage_options: StorageOptions = None,
) -> Summaries:
    """Return the summaries that one pass over all the rows would give.

    `summaries` holds `Summaries` of one model, or the paths of saved ones. Their units may overlap
    and their category levels may differ. Data that are already merged in are refused, and so
    is a file that is, even if it has changed. `reused_names` says that such a file now holds other
    rows, as a `today.csv` does.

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
    _refuse_mismatch(parts := absorb_alike(parts))
    _refuse_same_files(parts, reused_names)
    digests = tuple(token for part in parts for token in part.digests)
    merged = combine(parts).grouped()
    if merged.estimates and merged.n_units < sum(part.n_units for part in parts):
        raise DataError(
            "A site has estimates in two of the summaries, and would count twice. Keep one."
        )
    return replace(
        merged,
        grid=unite_grids([part.grid for part in parts]),
        digests=digests,
        origins=tuple(dict.fromkeys(origin for part in parts for origin in part.origins)),
        loaded_from=frozenset().union(*(part.loaded_from for part in parts)),
    )
