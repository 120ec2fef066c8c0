"""How much and how fast the units drift."""

from collections.abc import Callable

import numpy as np

from mtl_stream.drift.timeline import Chunk, Ends, Law, whiten

_SIGNIFICANT = (
    8.0  # the gain in deviance over no drift, which chance gives in under 1% of data sets
)
# The reach is at least this share of a step, below which drift is noise, and at most this many
# spans of the data, beyond which it could stand in for the differences between units.
_SHORTEST, _LONGEST = 1 / 3, 5.0
_LEAST, _MOST = 1e-3, 1e4  # of the drift's variance, over that of a period's mean noise


def fit_law(
    sample: Chunk, deviance: Callable[[np.ndarray], float], start: Law | None = None
) -> Law:
    """Return the likeliest law. `deviance` is that of independent rows with a `gram` (m, pairs)."""
    from scipy.optimize import minimize

    (r, _), gaps = sample.columns.shape, np.diff(sample.times)
    gaps[sample.starts[1:-1] - 1] = 0.0
    if not (gaps > 0).any():
        return Law()
    step, span = float(np.median(gaps[gaps > 0])), float(np.ptp(sample.times))
    weight = float(sample.one @ sample.one) / (np.count_nonzero(gaps) + len(sample.places))

    def of(law: Law) -> float:
        gram = np.zeros((len(sample.places), r * (r + 1) // 2))
        steps = whiten(sample, law, Ends.fresh(len(gram), r), gram)
        return deviance(gram) - 2 * np.log(steps[2]).sum()

    def at(x: np.ndarray) -> float:
        return of(Law(*np.exp(x).tolist()))

    bounds = np.log([(_LEAST / weight, _MOST / weight), (_SHORTEST * step, _LONGEST * span)])
    tries: np.ndarray = np.log(
        np.array([[0.3, 1, 30, 30], [2 * step, span / 3, span, 2 * step]]).T / [weight, 1]
    )
    first = np.log(start) if start and start.ratio else min(tries.clip(*bounds.T), key=at)
    # The other corners lie towards the middle, so that the bounds do not flatten the simplex.
    simplex = first + np.vstack([[0, 0], np.diag(np.where(first < bounds.mean(axis=1), 0.7, -0.7))])
    options = {"initial_simplex": simplex, "fatol": 0.1, "xatol": np.inf}
    found = minimize(at, first, method="Nelder-Mead", bounds=bounds, options=options)
    return Law(*np.exp(found.x).tolist()) if found.fun < of(Law()) - _SIGNIFICANT else Law()
