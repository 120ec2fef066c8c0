"""Add rows to per-unit sums of products.

A row is v = sqrt(w) (1, columns - shift), of length d, where the shift is the unit's first row.
A unit's record holds its shift, padded to a multiple of four, and then the lower triangle of the
sum of v v' in strips four columns wide: strip s holds rows 4s ... d - 1 of columns 4s ... 4s + 3.

Rows are copied to a tile in cache, a column to a line. A run of rows of one unit is then summed
in registers; other rows are scattered to their records one by one.
"""

import numpy as np
from numba import carray

from mtl_stream.accelerate import inner, kernel
from mtl_stream.streaming.intrinsics import add_four, pointer, prefetch

# The types that are read in place, in the order of the branches of `_fetch`.
DTYPES = tuple(map(np.dtype, ("f8", "f4", "i8", "i4", "?")))
SIZES = tuple(dtype.itemsize for dtype in DTYPES)

TILE = 256  # rows
LINE = TILE + 8  # keeps lines in different cache sets
_MIN_RUN = 5  # shorter runs are faster scattered
_GLANCE = 32  # rows that are checked together, in vector instructions
_AHEAD = 8  # rows between a record's prefetch and its use
_LEAD = 2 * TILE  # likewise for a column's values
_CACHED_BYTES = 1 << 20  # records that fit in this need no prefetch
_TINY = np.finfo(np.float64).tiny


def padded(d: int) -> int:
    return -(-d // 4) * 4


def record_length(d: int) -> int:
    return padded(d) + sum(4 * (d - first) for first in range(0, d, 4))


@inner
def _copy(values: np.ndarray, line: np.ndarray) -> bool:
    """Copy `values` to `line`, and tell whether all are finite."""
    finite = True
    for row in range(len(values)):
        line[row] = value = np.float64(values[row])
        finite &= bool(abs(value) < np.inf)
    return finite


@inner
def _fetch(address: int, kind: int, start: int, n: int, line: np.ndarray) -> bool:
    if kind == 0:
        return _copy(carray(pointer(address + 8 * start), n, np.float64), line)
    if kind == 1:
        return _copy(carray(pointer(address + 4 * start), n, np.float32), line)
    if kind == 2:
        return _copy(carray(pointer(address + 8 * start), n, np.int64), line)
    if kind == 3:
        return _copy(carray(pointer(address + 4 * start), n, np.int32), line)
    return _copy(carray(pointer(address + start), n, np.uint8), line)


@inner
def _screen(
    tile: np.ndarray, d: int, units: np.ndarray, root: np.ndarray, probe: np.ndarray
) -> int:
    """Blank the rows to drop, and their unit. Return the line of an unusable value, or -1.

    `root` holds the weights, and counts as line 0. `probe` is NaN where a value is not finite.
    """
    for start in range(0, len(units), _GLANCE):
        stop, suspect = min(start + _GLANCE, len(units)), False
        for row in range(np.uint64(start), np.uint64(stop)):
            suspect |= (probe[row] != 0) | (units[row] < 0) | (root[row] < _TINY)
        for row in range(start, stop if suspect else start):
            if (probe[row] != 0) | (units[row] < 0) | (root[row] < _TINY):
                dropped = units[row] < 0 or np.isnan(root[row]) or 0 <= root[row] < _TINY
                culprit = 0
                for j in range(1, d):
                    dropped |= np.isnan(tile[j, row])
                    if np.isinf(tile[j, row]):
                        culprit = j
                    tile[j, row] = 0.0
                if not dropped:
                    return culprit
                root[row], units[row] = 0.0, -1
    return -1


@inner
def _run_end(units: np.ndarray, row: int) -> int:
    """Return where the run that starts at `row` ends. Rows without a unit do not end it."""
    unit, end = units[row], row + 1
    while end < len(units) and (units[end] == unit or units[end] < 0):
        end += 1
        while (
            end - row >= _MIN_RUN
            and end + _GLANCE <= len(units)
            and units[end + _GLANCE - 1] == unit
        ):
            same = True
            for k in range(_GLANCE):
                same &= units[np.uint64(end + k)] == unit
            if not same:
                break
            end += _GLANCE
    return end


@inner
def _add_run(
    tile: np.ndarray, d: int, start: int, stop: int, shift: np.ndarray, place: int
) -> None:
    """Turn some rows of one unit into v, and add their products to the strips at `place`."""
    rows = range(np.uint64(start), np.uint64(stop))
    for j in range(1, d):
        value = shift[j]
        for row in rows:
            tile[j, row] = (tile[j, row] - value) * tile[0, row]
    for first in range(0, d, 4):
        for j in range(first, d, 2):
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = 0.0
            for row in rows:
                a, b = tile[j, row], tile[j + 1, row]
                v0, v1 = tile[first, row], tile[first + 1, row]
                v2, v3 = tile[first + 2, row], tile[first + 3, row]
                a0, a1, a2, a3 = a0 + a * v0, a1 + a * v1, a2 + a * v2, a3 + a * v3
                b0, b1, b2, b3 = b0 + b * v0, b1 + b * v1, b2 + b * v2, b3 + b * v3
            add_four(place, 1.0, (a0, a1, a2, a3))
            place += 32
            if j + 1 < d:
                add_four(place, 1.0, (b0, b1, b2, b3))
                place += 32


@inner
def _add_row(
    tile: np.ndarray, d: int, row: int, records: np.ndarray, unit: int, place: int, v: np.ndarray
) -> None:
    """As `_add_run`, for one row. `v` is room for it, padded with zeros."""
    v[0] = root = tile[0, row]
    for j in range(np.uint64(1), np.uint64(d)):
        v[j] = (tile[j, row] - records[unit, j]) * root
    for first in range(0, d, 4):
        strip = v[first], v[first + 1], v[first + 2], v[first + 3]
        for j in range(np.uint64(first), np.uint64(d)):
            add_four(place, v[j], strip)
            place += 32


@inner
def _log_sum(roots: np.ndarray, start: int, stop: int) -> float:
    """Return the sum of log(root^2) over positive roots, with one logarithm for them all."""
    exponent, mantissa = 0, 1.0
    for row in range(np.uint64(start), np.uint64(stop)):
        bits = np.float64(roots[row] if roots[row] > 0 else 1.0).view(np.int64)
        exponent += int(bits >> 52) - 1023
        mantissa *= np.int64(bits & 0xFFFFFFFFFFFFF | 0x3FF0000000000000).view(np.float64)
    return 2 * (exponent * np.log(2.0) + np.log(mantissa))


@kernel
def add_rows(
    addresses: np.ndarray,
    kinds: np.ndarray,
    units: np.ndarray,
    records: np.ndarray,
    count: np.ndarray,
    log_weight: np.ndarray,
    scratch: np.ndarray,
) -> tuple[int, int]:
    """Add a block. Return the rows added, and the place of a column with an unusable value or -1.

    addresses, kinds: (d,) of the weights (address 0 for none) and then the columns
    units: (rows,) the record of each row, or -1 to drop it; a row that is dropped here gets -1
    records: (M, record_length(d)); count, log_weight: (M,)
    scratch: (padded(d) + 1, LINE), zero at first: the tile, and a line for `_screen`
    """
    d, weighted = len(addresses), addresses[0] != 0
    root, probe, v = scratch[0], scratch[-1], np.empty(len(scratch) - 1)
    for j in range(d, len(v)):
        v[j] = 0.0
    base, stride = np.intp(records.ctypes.data), records.strides[0]
    distant = len(records) * stride > _CACHED_BYTES
    added = 0
    for start in range(0, len(units), TILE):
        ids = units[start : start + TILE]
        n = len(ids)
        for row in range(n):
            probe[row], root[row] = 0.0, 1.0
        for j in range(0 if weighted else 1, d):
            line = scratch[j]
            if not _fetch(addresses[j], kinds[j], start, n, line):
                for row in range(n):
                    probe[row] += line[row] * 0.0
            size = SIZES[kinds[j]]
            upcoming = addresses[j] + size * (start + _LEAD)
            for address in range(upcoming, upcoming + size * TILE, 64):
                prefetch(address)
        culprit = _screen(scratch, d, ids, root, probe)
        if culprit >= 0:
            return added, culprit
        for row in range(n if weighted else 0):
            root[row] = np.sqrt(root[row])

        row = run_end = n - n  # a literal 0 would compile each helper twice
        while row < n:
            if distant and start + row + _AHEAD < len(units):
                upcoming = base + units[start + row + _AHEAD] * stride
                for address in range(upcoming, upcoming + stride + 32, 64):
                    prefetch(address)
            if root[row] == 0:
                row += 1
                continue
            unit = ids[row]
            strips = base + unit * stride + 8 * len(v)
            if count[unit] == 0:
                for j in range(1, d):
                    records[unit, j] = scratch[j, row]
            if run_end <= row:
                run_end = _run_end(ids, row)
            if run_end - row < _MIN_RUN:
                _add_row(scratch, d, row, records, unit, strips, v)
                stop, kept = row + 1, 1
            else:
                stop, kept = run_end, 0
                for k in range(np.uint64(row), np.uint64(stop)):
                    kept += root[k] > 0
                _add_run(scratch, d, row, stop, records[unit], strips)
            if weighted:
                log_weight[unit] += _log_sum(root, row, stop)
            count[unit] += kept
            added += kept
            row = stop
    return added, -1


@kernel
def centre(
    records: np.ndarray, kept: np.ndarray, weight: np.ndarray, mean: np.ndarray, cross: np.ndarray
) -> None:
    """Turn the `kept` records into moments. `cross` may start at or before `records` in memory."""
    c = mean.shape[1]
    d = c + 1
    record = np.empty(records.shape[1])
    strips = np.empty(d, np.int64)  # element (i, j) is at strips[j] + 4 i, for i >= j
    place = (d + 3) // 4 * 4
    for j in range(d):
        strips[j] = place - 4 * (j - j % 4) + j % 4
        if j % 4 == 3:
            place += 4 * (d - j + 3)
    for out in range(len(kept)):
        for j in range(len(record)):
            record[j] = records[kept[out], j]
        weight[out] = record[strips[0]]
        pair = 0
        for j in range(1, d):
            gap = record[strips[0] + 4 * j] / weight[out]
            mean[out, j - 1] = record[j] + gap
            for i in range(j, d):
                value = record[strips[j] + 4 * i] - gap * record[strips[0] + 4 * i]
                cross[out, pair] = 0.0 if i == j and value < 0 else value
                pair += 1
