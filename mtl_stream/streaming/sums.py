"""Running per-unit sums of a fixed list of columns: the memory that the kernels work on."""

from collections.abc import Sequence

import numpy as np

from mtl_stream.errors import DataError
from mtl_stream.streaming import kernels, regrouping
from mtl_stream.streaming.rows import unusable_value, unusable_weights

_PIECE = 1 << 22  # doubles


def _aligned(n_rows: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a buffer of zeros, and a matrix in it that starts on a cache line."""
    buffer = np.zeros(n_rows * width + 8)
    start = -buffer.ctypes.data % 64 // 8
    return buffer, buffer[start : start + n_rows * width].reshape(n_rows, width)


def _readable(column: np.ndarray) -> np.ndarray:
    dtype = column.dtype if column.dtype in kernels.DTYPES else np.float64
    return (
        column
        if column.dtype == dtype and column.flags.c_contiguous and column.flags.aligned
        else np.array(column, dtype)
    )


class Sums:
    """Moments of the columns called `names`, for units numbered from 0."""

    def __init__(self, names: Sequence[str], weights: str | None = None) -> None:
        self._names = [weights, *names]
        d = len(self._names)
        self._width = kernels.record_length(d)
        self.unit_bytes = 8 * (self._width + d + 2)
        self._buffer, self._records = _aligned(0, self._width)
        self._count, self._log_weight = np.zeros(0, np.int64), np.zeros(0)
        self._scratch = _aligned(kernels.padded(d) + 1, kernels.LINE)[1]
        self._regrouped = np.empty((0, 0))
        self.n_units = 0

    def _reserve(self, n_units: int) -> None:
        if n_units > len(self._count):
            # Zeros take no memory until they are written, so growth can be generous.
            room = 4 * n_units if n_units * self._width < 1 << 27 else 3 * n_units // 2
            old, offset = self._buffer, self._records.ctypes.data - self._buffer.ctypes.data
            self._buffer, self._records = _aligned(room, self._width)
            # The old records are given back piece by piece, so that two copies never coexist.
            flat, used = self._records.reshape(-1), self.n_units * self._width
            for start in reversed(range(0, used, _PIECE)):
                stop = min(start + _PIECE, used)
                flat[start:stop] = old[offset // 8 :][start:stop]
                old.resize(offset // 8 + start, refcheck=False)
            counts = self._count, self._log_weight
            self._count, self._log_weight = np.zeros(room, np.int64), np.zeros(room)
            self._count[: len(counts[0])], self._log_weight[: len(counts[1])] = counts
        self.n_units = n_units

    def add(
        self,
        units: np.ndarray,
        n_units: int,
        columns: Sequence[np.ndarray],
        weights: np.ndarray | None = None,
    ) -> int:
        """Add rows, and return how many were complete.

        `units` is (rows,) int32, below `n_units`. A row with unit -1, a NaN or weight 0 is dropped,
        and then has unit -1.
        """
        self._reserve(n_units)
        arrays = [None if array is None else _readable(array) for array in (weights, *columns)]
        if any(array is not None and array.shape != units.shape for array in arrays):
            raise DataError("The columns of a block differ in length, so the data are damaged.")
        addresses = np.array([0 if array is None else array.ctypes.data for array in arrays])
        kinds = np.array(
            [0 if array is None else kernels.DTYPES.index(array.dtype) for array in arrays]
        )
        state = self._records[:n_units], self._count, self._log_weight, self._scratch
        if batch := regrouping.batch_rows(units, n_units, len(arrays)):
            if self._regrouped.shape[1] < batch:
                self._regrouped = np.empty((len(arrays), batch))
            added, culprit = regrouping.add_regrouped(
                addresses, kinds, units, batch, self._regrouped, *state
            )
        else:
            added, culprit = kernels.add_rows(addresses, kinds, units, *state)
        if culprit >= 0:
            raise (unusable_value if culprit else unusable_weights)(self._names[culprit])
        return added

    def finish(self) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return the units that have rows, and their arrays for `Summaries`. This ends the sums."""
        kept = np.flatnonzero(self._count)
        m, c = len(kept), len(self._names) - 1
        weight, mean, pairs = np.empty(m), np.empty((m, c)), c * (c + 1) // 2
        # The cross-products overwrite the records, so that both are never held at once.
        cross = self._buffer
        kernels.centre(self._records, kept, weight, mean, cross[: m * pairs].reshape(m, pairs))
        del self._buffer, self._records
        cross.resize((m, pairs), refcheck=False)
        if not np.isfinite(cross.max(initial=0)):
            first, second = np.triu_indices(c)
            name = self._names[1 + np.argmin(np.isfinite(cross[:, first == second]).all(0))]
            raise DataError(f"{name!r} has values too large to square. Rescale or mend them.")
        arrays = {"count": self._count[kept], "weight": weight, "mean": mean, "cross": cross}
        if self._names[0] is not None:
            arrays["log_weight"] = self._log_weight[kept]
        return kept, arrays
