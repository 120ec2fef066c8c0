"""Numba kernels over the cells of some units.

`cells` is (keys, values, starts): a `Piece`, and (m + 1,) where each unit's rows begin.
`units` is (place, weight, gain, z): each unit's place among those fitted, or -1; its weight w (M,);
K (q, q, M), with which V^-1 = w - w^2 Z K Z'; and the loadings of z.
`columns` is (loadings, key, first): for each column of W, its loading, its row of `keys`, and the
place of its first level among all L effects. A loading (1 + c,) mixes the rows of `values`.
"""

from typing import Any

import numpy as np

from mtl_stream.accelerate import kernel

_TILE = 1024  # rows, so that the mixed columns stay in the nearest cache
_at = np.uint64  # an index that needs no test for being negative


@kernel
def _mix(values: np.ndarray, start: int, n: int, loading: np.ndarray, out: np.ndarray) -> None:
    for row in range(n):
        out[row] = 0.0
    for column in range(len(loading)):
        times = loading[column]
        if times != 0.0:
            source = values[column, start : start + n]
            for row in range(n):
                out[row] += times * source[row]


@kernel
def _mix_all(values: np.ndarray, start: int, n: int, loadings: np.ndarray, out: np.ndarray) -> None:
    for j in range(len(loadings)):
        _mix(values, start, n, loadings[j], out[j])


@kernel
def _tiles(starts: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the first unit of each run of about `_TILE` rows, and the most rows in one."""
    firsts, n, most = np.zeros(len(starts), np.int64), 1, 0
    for unit in range(1, len(starts)):
        size = starts[unit] - starts[firsts[n - 1]]
        if size >= _TILE or unit == len(starts) - 1:
            firsts[n], most = unit, max(most, size)
            n += 1
    return firsts[:n], most


@kernel
def _add_effects(
    keys: np.ndarray,
    start: int,
    n: int,
    columns: Any,
    w: np.ndarray,
    effects: np.ndarray,
    out: np.ndarray,
) -> None:
    _, key, first = columns
    for j in range(len(key)):
        codes, own, column = keys[key[j], start : start + n], effects[first[j] :], w[j]
        for row in range(n):
            out[row] += column[row] * own[np.uint32(codes[row])]


@kernel
def extract(cells: Any, columns: Any, loadings: np.ndarray, effects: np.ndarray) -> np.ndarray:
    """Return (r, n) the columns that are `loadings` (r, 1 + c) plus W times `effects` (r, L)."""
    keys, values, starts = cells
    out, w = np.empty((len(loadings), starts[-1] - starts[0])), np.empty((len(columns[0]), _TILE))
    for start in range(starts[0], starts[-1], _TILE):
        n = min(_TILE, starts[-1] - start)
        _mix_all(values, start, n, columns[0], w)
        for j in range(len(loadings)):
            own = out[j, start - starts[0] :]
            _mix(values, start, n, loadings[j], own)
            _add_effects(keys, start, n, columns, w, effects[j], own)
    return out


@kernel
def sweep(
    cells: Any,
    units: Any,
    columns: Any,
    loadings: np.ndarray,
    shares: np.ndarray,
    effects: np.ndarray,
    out: np.ndarray,
    sums: np.ndarray,
    rows: np.ndarray,
) -> None:
    """For each of r columns f, add W'V^-1 f to `out` (r, L). Arrays not needed are empty.

    A column is its `loadings` (r, 1 + c) plus W times its `effects` (r, L). The first S q loadings
    are times the unit's `shares` (S, M). `rows` (r, n) gets V^-1 f. `sums` (r, q, M) gets w Z'f,
    but without `effects` it gives that, which folded rows do not hold.
    """
    keys, values, starts = cells
    place, weight, gain, z_loadings = units
    w_loadings, key, first = columns
    q, (firsts, most) = len(z_loadings), _tiles(starts)
    z, w = np.empty((q, most)), np.empty((len(key), most))
    f, s = np.empty(most), np.empty(q)
    for tile in range(len(firsts) - 1):
        start = starts[firsts[tile]]
        n = starts[firsts[tile + 1]] - start
        _mix_all(values, start, n, z_loadings, z)
        _mix_all(values, start, n, w_loadings, w)
        for j in range(len(out)):
            if len(loadings):
                _mix(values, start, n, loadings[j], f)
            else:
                f[:n] = 0.0
            if j < len(shares) * q:
                for unit in range(firsts[tile], firsts[tile + 1]):
                    share = shares[j // q, place[keys[0, starts[unit]]]]
                    for row in range(_at(starts[unit] - start), _at(starts[unit + 1] - start)):
                        f[row] *= share
            if len(effects):
                _add_effects(keys, start, n, columns, w, effects[j], f)
            for unit in range(firsts[tile], firsts[tile + 1]):
                low, high = _at(starts[unit] - start), _at(starts[unit + 1] - start)
                i = place[keys[0, starts[unit]]]
                own = weight[i] if i >= 0 else 0.0
                for a in range(q):
                    if len(effects) and i >= 0:
                        total = 0.0
                        for row in range(low, high):
                            total += z[a, row] * f[row]
                        sums[j, a, i] = own * total
                    s[a] = sums[j, a, i]
                for a in range(q):
                    fitted, times = 0.0, own if a == q - 1 else 1.0
                    for b in range(q):
                        fitted += gain[a, b, i] * s[b]
                    for row in range(low, high):
                        f[row] = times * (f[row] - fitted * z[a, row])
            if len(rows):
                rows[j, start - starts[0] :][:n] = f[:n]
            for m in range(len(key)):
                codes, target, column = keys[key[m], start : start + n], out[j, first[m] :], w[m]
                for row in range(n):
                    target[np.uint32(codes[row])] += column[row] * f[row]


@kernel
def visit_blocks(
    cells: Any, units: Any, columns: Any, layout: Any, blocks: np.ndarray, spread: np.ndarray
) -> None:
    """Add half of W'V^-1 W to `blocks`: with its transpose, that is the whole within each group.

    Given `spread` (q, q, M), set that to B `blocks` B' instead, for each unit's B = w Z'W.
    `layout` is (group, row, column), each (L,): entry (a, b) is at `row[a] + column[b]`.
    A unit's effects must be all in one group, or else each level's in a group of its own.
    """
    keys, values, starts = cells
    place, weight, gain, z_loadings = units
    w_loadings, key, first = columns
    group, line, across = layout
    q, r, (firsts, most) = len(z_loadings), len(key), _tiles(starts)
    z, w = np.empty((q, most)), np.empty((r, most))
    room, reads = min(most * r, len(group)), len(spread) > 0
    slot, met = np.full(len(group), -1, np.int32), np.empty(room + 1, np.uint32)
    effects, slots = np.empty(most * r, np.uint32), np.empty(most * r, np.uint32)
    b, pulled = np.empty((q, room)), np.empty(room)
    for tile in range(len(firsts) - 1):
        start = starts[firsts[tile]]
        size = starts[firsts[tile + 1]] - start
        _mix_all(values, start, size, z_loadings, z)
        _mix_all(values, start, size, w_loadings, w)
        for j in range(r):
            codes = keys[key[j], start : start + size]
            for row in range(size):
                effects[row * r + j] = first[j] + codes[row]
        for unit in range(firsts[tile], firsts[tile + 1]):
            i = place[keys[0, starts[unit]]]
            if i < 0:
                continue
            low, high, own = starts[unit] - start, starts[unit + 1] - start, weight[i]
            n = 0
            for entry in range(_at(low * r), _at(high * r)):  # without a branch to mispredict
                effect = effects[entry]
                new = slot[effect] < 0
                slots[entry] = slot[effect] = n if new else slot[effect]
                met[_at(n)] = effect
                n += new
            for a in range(q):
                for e in range(n):
                    b[a, e] = 0.0
                for j in range(_at(r)):
                    for row in range(_at(low), _at(high)):
                        b[a, slots[row * _at(r) + j]] += own * w[j, row] * z[a, row]
            for j in range(_at(0 if reads else r)):
                for k in range(j + _at(1)):
                    times = own / 2 if k == j else own
                    for row in range(_at(low), _at(high)):
                        effect, other = effects[row * _at(r) + j], effects[row * _at(r) + k]
                        if k == j or group[other] == group[effect]:
                            blocks[_at(line[effect] + across[other])] += (
                                times * w[j, row] * w[k, row]
                            )
            for a in range(q):
                for e in range(n):
                    pulled[e] = 0.0
                for c in range(0 if reads else q):
                    for e in range(n):
                        pulled[e] += gain[a, c, i] * b[c, e]
                for e in range(n):
                    diagonal = _at(line[met[e]] + across[met[e]])
                    if reads:
                        pulled[e] = 0.5 * blocks[diagonal] * b[a, e]
                    else:
                        blocks[diagonal] -= 0.5 * pulled[e] * b[a, e]
                begin = 0
                for e in range(1, n if len(blocks) > len(group) else 0):
                    if group[met[e]] != group[met[e - 1]]:
                        begin = e
                    here, total = line[met[e]], pulled[e]
                    if reads:
                        for d in range(_at(begin), _at(e)):
                            total += blocks[_at(here + across[met[d]])] * b[a, d]
                        pulled[e] = total
                    else:
                        for d in range(_at(begin), _at(e)):
                            blocks[_at(here + across[met[d]])] -= total * b[a, d]
                for c in range(q if reads else 0):
                    total = 0.0
                    for e in range(n):
                        total += pulled[e] * b[c, e]
                    spread[a, c, i] += total
                    spread[c, a, i] += total
            for e in range(n):
                slot[met[e]] = -1


@kernel
def subtract(
    cells: Any,
    place: np.ndarray,
    columns: Any,
    effects: np.ndarray,
    loadings: np.ndarray,
    moments: Any,
) -> None:
    """Take W times `effects` (r, L) from the last r of the k columns with these `loadings`.

    `moments` is (weight, mean, cross, pairs), of which `mean` (M, k) and `cross` are changed.
    """
    keys, values, starts = cells
    weight, mean, cross, pairs = moments
    k, r, (firsts, most) = len(loadings), len(effects), _tiles(starts)
    f, w, g = np.empty((k, most)), np.empty((len(columns[0]), most)), np.empty((r, most))
    for tile in range(len(firsts) - 1):
        start = starts[firsts[tile]]
        n = starts[firsts[tile + 1]] - start
        one = values[0, start : start + n]
        _mix_all(values, start, n, loadings, f)
        _mix_all(values, start, n, columns[0], w)
        for j in range(r):
            g[j, :n] = 0.0
            _add_effects(keys, start, n, columns, w, effects[j], g[j])
        for unit in range(firsts[tile], firsts[tile + 1]):
            i = place[keys[0, starts[unit]]]
            if i < 0:
                continue
            low, high = _at(starts[unit] - start), _at(starts[unit + 1] - start)
            # One column at a time, so that the later ones meet the earlier as they have become.
            for j in range(r):
                target, level = k - r + j, 0.0
                for row in range(low, high):
                    level += one[row] * g[j, row]
                level /= weight[i]
                squares = 0.0
                for row in range(low, high):
                    g[j, row] -= level * one[row]
                    squares += g[j, row] * g[j, row]
                for other in range(k):
                    product, centre = 0.0, mean[i, other]
                    for row in range(low, high):
                        product += g[j, row] * (f[other, row] - centre * one[row])
                    change = 2 * product - squares if other == target else product
                    # A column that is constant in the unit keeps exact zeros.
                    varies = other == target or cross[i, pairs[other, other]] > 0
                    cross[i, pairs[target, other]] -= change * varies
                own = pairs[target, target]
                cross[i, own] = max(cross[i, own], 0.0)
                mean[i, target] -= level
                for row in range(low, high):
                    f[target, row] -= g[j, row] + level * one[row]
