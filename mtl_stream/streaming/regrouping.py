"""Sort interleaved rows by unit, a batch at a time, so that they are summed as runs."""

import numpy as np
from numba import carray

from mtl_stream.accelerate import inner, kernel
from mtl_stream.streaming.intrinsics import pointer
from mtl_stream.streaming.kernels import SIZES, add_rows

_SAMPLE = 2048  # rows that show whether a block is interleaved
_GOOD_RUN, _LEAST_RUN = 48, 12  # rows of a unit in a batch
_MAX_BYTES = 32 << 20  # of a batch, which must stay in the cache to gain anything


def batch_rows(units: np.ndarray, n_units: int, d: int) -> int:
    """Return how many rows to sort at a time, or 0 if sorting would not pay."""
    batch = min(max(_GOOD_RUN * n_units, _SAMPLE), len(units), _MAX_BYTES // (8 * d))
    if batch < _LEAST_RUN * n_units:
        return 0
    sample = units[len(units) // 2 :][:_SAMPLE]
    changes = np.count_nonzero(sample[1:] != sample[:-1])
    return batch if changes * _LEAST_RUN > len(sample) else 0


@inner
def _permute(values: np.ndarray, order: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(order)):
        out[row] = values[order[row]]


@kernel
def add_regrouped(
    addresses: np.ndarray,
    kinds: np.ndarray,
    units: np.ndarray,
    batch: int,
    buffer: np.ndarray,
    records: np.ndarray,
    count: np.ndarray,
    log_weight: np.ndarray,
    scratch: np.ndarray,
) -> tuple[int, int]:
    """As `add_rows`, after a counting sort of each batch into `buffer`, which is (d, >= batch)."""
    places = np.empty(len(records) + 2, np.uint32)
    all_order, all_sorted = np.empty(batch, np.uint32), np.empty(batch, np.int32)
    moved = addresses.copy()
    added = 0
    for start in range(0, len(units), batch):
        ids = units[start : start + batch]
        n = len(ids)
        order, grouped = all_order[:n], all_sorted[:n]
        places[:] = 0
        for unit in ids:
            places[np.uint64(unit + 2)] += 1
        for unit in range(-1, len(records)):
            places[unit + 2] += places[unit + 1]
            for row in range(places[unit + 1], places[unit + 2]):
                grouped[row] = unit
        for row in range(n):
            order[places[np.uint64(ids[row] + 1)]] = row
            places[np.uint64(ids[row] + 1)] += 1

        for j in range(0 if addresses[0] else 1, len(addresses)):
            size = SIZES[kinds[j]]
            moved[j] = buffer[j].ctypes.data
            old, new = pointer(addresses[j] + size * start), pointer(moved[j])
            if size == 8:
                _permute(carray(old, n, np.int64), order, carray(new, n, np.int64))
            elif size == 4:
                _permute(carray(old, n, np.int32), order, carray(new, n, np.int32))
            else:
                _permute(carray(old, n, np.uint8), order, carray(new, n, np.uint8))
        rows, culprit = add_rows(moved, kinds, grouped, records, count, log_weight, scratch)
        added += rows
        for row in range(n if rows < n else 0):
            if grouped[row] < 0:
                ids[order[row]] = -1
        if culprit >= 0:
            return added, culprit
    return added, -1
