"""The evidence for a valley in the distribution of values that are seen with noise.

The true values lie on a grid of cells. The best distribution with one mode and the best with two
are each found by EM, whose M-step is isotonic regression of the cells' expected counts.
"""

import numpy as np
from scipy.special import ndtr

from mtl_stream.accelerate import kernel

CELLS = 48  # about four to a standard deviation, for two sides that nearly touch
_STEPS = 60  # of EM. More would only sharpen spikes
_ROUNDING = 1 / 6  # the variance, in cells, that keeps the grid from showing
_WIDTHS = 12  # classes of the noise's variance, each twice the one before


@kernel
def _rising(counts: np.ndarray, fitted: np.ndarray, scores: np.ndarray) -> None:
    """Fit rising rates to `counts`. `scores[j]` gets the log-likelihood of a fit to the first j."""
    totals, starts, top = np.empty(len(counts)), np.empty(len(counts), np.int64), 0
    scores[0] = 0.0
    for end in range(1, len(counts) + 1):
        total, start = counts[end - 1], end - 1
        while top and totals[top - 1] * (end - start) >= total * (start - starts[top - 1]):
            top -= 1
            total, start = total + totals[top], starts[top]
        totals[top], starts[top], top = total, start, top + 1
        scores[end] = scores[start] + total * np.log(total / (end - start) + 1e-300)
    end = len(counts)
    for block in range(top - 1, -1, -1):
        for cell in range(starts[block], end):
            fitted[cell] = totals[block] / (end - starts[block])
        end = starts[block]


@kernel
def _one_mode(counts: np.ndarray, fitted: np.ndarray) -> None:
    n = len(counts)
    up, down, back, falling = np.empty(n + 1), np.empty(n + 1), counts[::-1].copy(), np.empty(n)
    _rising(counts, fitted, up)
    _rising(back, falling, down)
    mode = 0
    for cell in range(n + 1):
        if up[cell] + down[n - cell] > up[mode] + down[n - mode]:
            mode = cell
    _rising(counts[:mode], fitted[:mode], up)
    _rising(back[: n - mode], falling[: n - mode], down)
    for cell in range(mode, n):
        fitted[cell] = falling[n - 1 - cell]


@kernel
def _climb(
    chances: np.ndarray, missed: np.ndarray, weight: np.ndarray, rates: np.ndarray, cut: int
) -> float:
    """Fit `rates` (G,) with one mode on each side of `cut`, and return the log-likelihood.

    For each value and cell (n, G), `chances` is the value's likelihood, and `missed` the chance
    that one as noisy would have fallen outside the window. `weight` (n,) adds up to 1.
    """
    counts, likelihoods = np.empty(len(rates)), np.empty(len(weight))
    for step in range(_STEPS + 1):
        counts[:] = 0.0
        for row in range(len(weight)):
            density, seen = 1e-300, 1e-300
            for cell in range(len(rates)):
                density += chances[row, cell] * rates[cell]
                seen += (1 - missed[row, cell]) * rates[cell]
            own, unseen = weight[row] / density, weight[row] / seen
            for cell in range(len(rates)):
                counts[cell] += chances[row, cell] * own + missed[row, cell] * unseen
            likelihoods[row] = density / seen
        if step < _STEPS:
            for cell in range(len(rates)):
                counts[cell] *= rates[cell]
            _one_mode(counts[:cut], rates[:cut])
            _one_mode(counts[cut:], rates[cut:])
    loglik = 0.0
    for row in range(len(weight)):
        loglik += weight[row] * np.log(likelihoods[row])
    return loglik


def find_valley(
    places: np.ndarray, noise: np.ndarray, window: np.ndarray, cut: int, blur: float
) -> tuple[float, float]:
    """Return twice the log-likelihood that a valley at `cut` gains, and its height.

    All lengths are in cells. `noise` is the variance of each of the `places` about its true
    value, and only those within `window` (2,) count. The height is a share of the lower peak, in
    the density after a further variance `blur`.
    """
    noise, cells = noise + _ROUNDING, np.arange(0.5, CELLS)
    inside = (window[0] < places) & (places < window[1])
    inside &= np.abs(places - CELLS / 2) < CELLS / 2 + 3 * np.sqrt(noise)
    if not inside.any():
        return 0.0, 1.0
    places, noise = places[inside], noise[inside]
    # Values that their noise cannot tell apart count as one.
    kind = np.minimum(np.log2(noise / _ROUNDING), _WIDTHS).astype(int)
    step = np.rint(places / _ROUNDING / 2 ** (kind / 2)).astype(int)
    bins = np.unique(step * (_WIDTHS + 1) + kind, return_inverse=True)[1]
    count = np.bincount(bins)
    places, noise = ((np.bincount(bins, each) / count)[:, None] for each in (places, noise))
    error = np.sqrt(noise)
    chances = np.exp(-(((places - cells) / error) ** 2) / 2)
    missed = ndtr((window[0] - cells) / error) + ndtr((cells - window[1]) / error)

    one, two = np.full((2, CELLS), 1 / CELLS)
    gain = _climb(chances, missed, count / len(bins), two, cut)
    gain -= _climb(chances, missed, count / len(bins), one, 0)
    density = np.exp(-((cells[:, None] - cells) ** 2) / (2 * blur + 0.1)) @ two + 1e-100
    filled = np.minimum(np.maximum.accumulate(density), np.maximum.accumulate(density[::-1])[::-1])
    lowest = np.argmax(np.sqrt(filled) - np.sqrt(density))
    return max(2 * len(bins) * gain, 0.0), float(density[lowest] / filled[lowest])
