"""Numba kernels for a level d that drifts as a stationary AR(1) in continuous time.

`law` is (ratio, reach): the variance of d over sigma2, and the time in which its correlation falls
to 1 / e. A row is `one` times d plus unit noise, so rows of one time simply follow each other.
`ends` is (state, variance, last): for each unit, every column's filtered d (M, r), its variance
over sigma2, and the time of the unit's latest row.
"""

from typing import Any

import numpy as np

from mtl_stream.accelerate import kernel

_at = np.uint64  # an index that needs no test for being negative
_STEADY = 1e-13  # a filter whose variance changes less than this keeps its gains


@kernel
def tally(codes: np.ndarray, one: np.ndarray, out: np.ndarray) -> None:
    """Add to `out` (2, T) each time's number of rows and its weight."""
    for row in range(len(codes)):
        out[0, np.uint32(codes[row])] += 1.0
        out[1, np.uint32(codes[row])] += one[row] * one[row]


@kernel
def whiten(
    chunk: Any, law: Any, ends: Any, gram: np.ndarray, steps: np.ndarray, filtered: np.ndarray
) -> None:
    """Filter each column, and add the products of its innovations to `gram` (M, pairs).

    `steps` (4, n) gets each row's decay, gain, 1 / deviation of the innovation, and variance of d.
    `filtered` (r, n) gets d, unless it is empty.
    """
    places, starts, one, times, columns = chunk
    (ratio, reach), (state, variance, last) = law, ends
    r, longest = len(columns), np.diff(starts).max()
    white, gap, decay = np.empty((r, longest)), -1.0, 0.0
    for unit in range(len(places)):
        i, low, high = places[unit], _at(starts[unit]), _at(starts[unit + 1])
        if i < 0:
            continue
        doubt, then, steady, scale = variance[i], last[i], False, 1.0
        for row in range(low, high):
            if times[row] - then != gap:
                gap, steady = times[row] - then, False
                decay = np.exp(-gap / reach)
            then = times[row]
            if not (steady and one[row] == one[row - _at(1)]):
                before = ratio + decay * decay * (doubt - ratio)
                share = 1.0 / (1.0 + one[row] * one[row] * before)
                steady = abs(before * share - doubt) <= _STEADY * doubt
                doubt, scale = before * share, np.sqrt(share)
            steps[0, row], steps[1, row] = decay, doubt * one[row]
            steps[2, row], steps[3, row] = scale, doubt
        variance[i], last[i] = doubt, then
        for j in range(r):
            level = state[i, j]
            for row in range(low, high):
                value, carried = columns[j, row], steps[0, row] * one[row]
                white[j, row - low] = (value - carried * level) * steps[2, row]
                level = (steps[0, row] - steps[1, row] * carried) * level + steps[1, row] * value
                if len(filtered):
                    filtered[j, row] = level
            state[i, j] = level
        pair = 0
        for j in range(r):
            for k in range(j, r):
                total = 0.0
                for row in range(high - low):
                    total += white[j, row] * white[k, row]
                gram[i, pair] += total
                pair += 1


@kernel
def unwhiten(one: np.ndarray, steps: np.ndarray, white: np.ndarray) -> np.ndarray:
    """Turn innovations `white` (r, n) into V^-1 times their columns. Return V^-1's diagonal.

    This is the filter transposed. A unit's first row has no decay, so nothing passes to another.
    """
    diagonal, later, told = np.empty(len(one)), np.zeros(len(white)), 0.0
    for row in range(len(one) - 1, -1, -1):
        decay, gain, scale = steps[0, row], steps[1, row], steps[2, row]
        kept, seen = decay * (1.0 - gain * one[row]), decay * one[row] * scale
        diagonal[row] = scale * scale + gain * gain * told
        told = seen * seen + kept * kept * told
        for j in range(len(white)):
            value = white[j, row]
            white[j, row] = scale * value + gain * later[j]
            later[j] = kept * later[j] - seen * value
    return diagonal


@kernel
def smooth(
    chunk: Any,
    ratio: float,
    steps: np.ndarray,
    filtered: np.ndarray,
    units: Any,
    stride: int,
    knots: Any,
) -> None:
    """Smooth what `whiten` filtered of z and the residual; keep every `stride`-th row as a knot.

    `units` is (theta, its covariance, the noise variance). `knots` is (bounds, time, d, variance),
    where the variance is that of z theta + d at the row's own z.
    """
    places, starts, one, times, columns = chunk
    (theta, covariance, noise), (bounds, knot_time, knot_level, knot_variance) = units, knots
    q = len(columns) - 1
    longest = np.diff(starts).max()
    pull, doubt, z = np.empty(longest), np.empty(longest), np.empty((q, longest))
    for unit in range(len(places)):
        i, low, n = places[unit], starts[unit], starts[unit + 1] - starts[unit]
        decay, own = steps[0, low : low + n], steps[3, low : low + n]
        for row in range(n - 1):
            before = ratio + decay[row + 1] ** 2 * (own[row] - ratio)
            pull[row] = own[row] * decay[row + 1] / before
            doubt[row] = own[row] - pull[row] ** 2 * before
        doubt[n - 1] = later = own[n - 1]
        for back in range(2, n + 1):
            doubt[_at(n - back)] = later = doubt[_at(n - back)] + pull[_at(n - back)] ** 2 * later
        for j in range(q + 1):
            level = filtered[j, low : low + n]
            later = level[n - 1]
            for back in range(2, n + 1):
                t = _at(n - back)
                level[t] = later = level[t] * (1 - pull[t] * decay[t + _at(1)]) + pull[t] * later
        level, weights, own_times = (
            filtered[q, low : low + n],
            one[low : low + n],
            times[low : low + n],
        )
        for row in range(n):
            doubt[row] *= noise[i]
        for a in range(q):
            column, drifted = columns[a, low : low + n], filtered[a, low : low + n]
            for row in range(n):
                level[row] -= drifted[row] * theta[i, a]
                z[a, row] = column[row] / weights[row] - drifted[row]
            for b in range(a + 1):
                entry = covariance[i, a, b] * (1 + (a != b))
                for row in range(n):
                    doubt[row] += entry * z[a, row] * z[b, row]
        for row in range(1, n):  # a cell's later rows may have been folded to no weight
            if own_times[row] == own_times[row - 1]:
                doubt[row] = doubt[row - 1]
        kept = _at((n - 1) % stride)
        for knot in range(_at(bounds[i]), _at(bounds[i + 1])):
            knot_time[knot], knot_level[knot], knot_variance[knot] = (
                own_times[kept],
                level[kept],
                doubt[kept],
            )
            kept += _at(stride)


@kernel
def level_at(
    rows: Any, law: Any, ends: Any, knots: Any, units: Any, level: np.ndarray, spread: np.ndarray
) -> None:
    """Set `level` to d at each row, and any `spread` to the variance of z theta + d.

    `rows` is (places, times, z). A place past the last of the knots' units has no rows.
    """
    (places, times, z), (ratio, reach), (state, variance, _) = rows, law, ends
    (bounds, knot_time, knot_level, knot_variance), (covariance, noise) = knots, units
    own = np.empty(len(z))
    for row in range(len(places)):
        i, time = places[row], times[row]
        first, stop = (bounds[i], bounds[i + 1]) if i < len(bounds) - 1 else (0, 0)
        after = first + np.searchsorted(knot_time[first:stop], time)
        back = np.exp((knot_time[after - 1] - time) / reach) if after > first else 0.0
        ahead = np.exp((time - knot_time[after]) / reach) if after < stop else 0.0
        # Between two knots, d is a bridge.
        scale = 1.0 / max(1.0 - (back * ahead) ** 2, 1e-300)
        left, right = back * (1.0 - ahead * ahead) * scale, ahead * (1.0 - back * back) * scale
        level[row] = deviation = 0.0
        for knot, weight in ((after - 1, left), (after, right)):
            if weight > 0:
                level[row] += weight * knot_level[knot]
                deviation += weight * np.sqrt(knot_variance[knot])
        if not len(spread):
            continue
        fresh = ratio * (1.0 - back * back) * (1.0 - ahead * ahead) * scale
        is_future = first < after == stop
        for a in range(len(z)):
            own[a] = z[a, row] - back * state[i, a] if is_future else z[a, row] * (1 - left - right)
        carried = noise[i] * back * back * variance[i] if is_future else deviation * deviation
        spread[row] = noise[i] * fresh + carried
        for a in range(len(z)):
            for b in range(len(z)):
                spread[row] += own[a] * covariance[i, a, b] * own[b]
