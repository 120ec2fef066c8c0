"""Add rows to per-unit sums of products.

A row is v = sqrt(w) (1, columns - shift), of length d, where the shift is the unit's first row.
A unit's record holds its shift, padded to a multiple of four, and then the lower triangle of the
sum of v v' in strips four columns wide: strip s holds rows 4s ... d - 1 of columns 4s ... 4s + 3.

Rows are copied to a tile in cache, a column to a line. A run of rows of one unit is then summed
in registers; other rows are scattered to their records one by one. A tile of complete doubles
from one unit skips the copy.
"""

from typing import Any

import numpy as np
from numba import carray

from mtl_stream.accelerate import kernel
from mtl_stream.streaming.simd import (
    LANES,
    add_totals,
    gather,
    load,
    multiply_add,
    pointer,
    prefetch,
    read,
    scaled_gap,
    splat,
    store,
)

# The types that are read in place, in the order of the branches of `_fetch`.
DTYPES = tuple(map(np.dtype, ("f8", "f4", "i8", "i4", "?")))
SIZES = tuple(dtype.itemsize for dtype in DTYPES)

TILE = 256  # rows
LINE = TILE + 8  # room for the last vector of a run; also keeps lines in different cache sets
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


@kernel
def _address(line: np.ndarray) -> Any:
    return np.intp(line.ctypes.data)


@kernel
def _copy(values: np.ndarray, line: np.ndarray) -> bool:
    """Copy `values` to `line`, and tell whether all are finite."""
    finite = True
    for row in range(len(values)):
        line[row] = value = np.float64(values[row])
        finite &= bool(abs(value) < np.inf)
    return finite


@kernel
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


@kernel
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


@kernel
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


@kernel
def _shift_run(tile: int, work: int, d: int, start: int, n: int, root: int, record: int) -> None:
    """Put v for `n` rows of one unit in `work`. `root` holds their root weights, then zeros."""
    for j in range(d):
        shift = splat(read(record, j), LANES)
        for row in range(0, n, LANES):
            values = load(tile, j * LINE + start + row, LANES)
            store(work, j * LINE + row, scaled_gap(values, shift, load(root, row, LANES)))


@kernel
def _shift_in_place(addresses: np.ndarray, start: int, work: int, record: int) -> bool:
    """Put v for a whole tile of unweighted doubles in `work`; tell whether all are finite.

    The next tile is fetched meanwhile, since the processor does not follow so many streams.
    """
    zero, one = splat(0.0, LANES), splat(1.0, LANES)
    even = odd = zero  # sums of squares, which a value that is not finite spoils
    for row in range(0, TILE, LANES):
        store(work, row, one)
    for j in range(1, len(addresses)):
        source, shift = addresses[j] + 8 * start, splat(read(record, j), LANES)
        for row in range(0, TILE, LANES):
            prefetch(source + 8 * (row + _LEAD))
            values = scaled_gap(load(source, row, LANES), shift, one)
            store(work, j * LINE + row, values)
            even, odd = odd, multiply_add(values, values, even)
    spare = work + 8 * TILE
    store(spare, 0, multiply_add(even, one, odd))
    finite = True
    for lane in range(LANES):
        finite &= read(spare, lane) < np.inf
    return finite


@kernel
def _add_run(work: int, d: int, n: int, record: int) -> None:
    """Add the products of the `n` rows in `work`."""
    place = (d + 3) // 4 * 4
    for first in range(0, d, 4):
        for j in range(first, d, 2):
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = splat(0.0, LANES)
            left, right = work + 8 * j * LINE, work + 8 * first * LINE
            for row in range(0, n, LANES):
                a, b = load(left, row, LANES), load(left, LINE + row, LANES)
                v = load(right, row, LANES)
                a0, b0 = multiply_add(a, v, a0), multiply_add(b, v, b0)
                v = load(right, LINE + row, LANES)
                a1, b1 = multiply_add(a, v, a1), multiply_add(b, v, b1)
                v = load(right, 2 * LINE + row, LANES)
                a2, b2 = multiply_add(a, v, a2), multiply_add(b, v, b2)
                v = load(right, 3 * LINE + row, LANES)
                a3, b3 = multiply_add(a, v, a3), multiply_add(b, v, b3)
            add_totals(record, place, a0, a1, a2, a3)
            place += 4
            if j + 1 < d:
                add_totals(record, place, b0, b1, b2, b3)
                place += 4


@kernel
def _add_row(tile: int, work: int, d: int, row: int, root: float, record: int) -> None:
    scale = splat(root, 4)
    for first in range(0, d, 4):
        values = gather(tile, first * LINE + row, LINE)
        store(work, first, scaled_gap(values, load(record, first, 4), scale))
    place = (d + 3) // 4 * 4
    for first in range(0, d, 4):
        strip = load(work, first, 4)
        for j in range(first, d):
            store(
                record, place, multiply_add(splat(read(work, j), 4), strip, load(record, place, 4))
            )
            place += 4


@kernel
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
    scratch: (2 padded(d) + 3, LINE), zero at first
    """
    d, weighted = len(addresses), addresses[0] != 0
    lines = (len(scratch) - 3) // 2
    root, probe, run_root = scratch[-1], scratch[-2], scratch[-3]
    tile, work = _address(scratch[0]), _address(scratch[lines])
    base, stride = np.intp(records.ctypes.data), records.strides[0]
    distant = len(records) * stride > _CACHED_BYTES
    scratch[0, :] = 1.0
    plain = not weighted
    for j in range(1, d):
        plain &= kinds[j] == 0
    added = 0
    for start in range(0, len(units), TILE):
        ids = units[start : start + TILE]
        n, unit = len(ids), ids[0]
        if plain and n == TILE and unit >= 0 and unit == ids[-1] and count[unit] > 0:
            whole = True
            for row in range(TILE):
                whole &= ids[row] == unit
            if whole and _shift_in_place(addresses, start, work, base + unit * stride):
                _add_run(work, d, n, base + unit * stride)
                count[unit] += n
                added += n
                continue
        for row in range(n):
            probe[row], root[row] = 0.0, 1.0
        for j in range(0 if weighted else 1, d):
            line = scratch[j] if j else root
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
            record = base + unit * stride
            if count[unit] == 0:
                for j in range(1, d):
                    records[unit, j] = scratch[j, row]
            if run_end <= row:
                run_end = _run_end(ids, row)
            if run_end - row < _MIN_RUN:
                _add_row(tile, work, d, row, root[row], record)
                stop, kept = row + 1, 1
            else:
                stop, kept = run_end, 0
                for k in range(np.uint64(stop - row)):
                    run_root[k] = root[np.uint64(row) + k]
                    kept += run_root[k] > 0
                store(_address(run_root), stop - row, splat(0.0, LANES))
                _shift_run(tile, work, d, row, stop - row, _address(run_root), record)
                _add_run(work, d, stop - row, record)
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
