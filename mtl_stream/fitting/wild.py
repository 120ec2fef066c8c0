"""Wild values, such as -9999 for a missing one, found from the units' moments.

A unit whose mean square in some feature is past the others' fence is a suspect. If the values are
real, the response follows them as it does elsewhere. If they are wild, the unit pins the
coefficient at zero, or at a value that the others reject.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from mtl_stream.mixed.noise import fence
from mtl_stream.summaries.moments import Moments, packed, pair_places

LEAST_SUSPECT = 2.0  # a suspect is only tested, so it takes little to be one
_LEAST_FAR = 1000.0  # a response that no residual can test takes much more
_WILDEST = 1e10  # a value further out, in mean square, would drown the others in rounding
_REJECTED = 5.0  # standard deviations from the others' coefficient
_ODDS = 20.0  # by which a coefficient of zero must beat the others'
_TAIL_DF = 4.0  # Student's, for a wild row's response, which can be large by chance, as counts are
_TOGETHER = 1.5  # far rows for each usual one. Just over 1, so that one of two is no toss-up
_WITNESSES = 2000  # ordinary units that show how a coefficient is spread


class Extremes:
    """Which units have an extreme value in which of the model's columns, the response last.

    A suspect has at least `least` times the median unit's mean square.
    """

    def __init__(self, moments: Moments, least: float = LEAST_SUSPECT) -> None:
        self.moments, self.columns = moments, moments.columns[moments.columns >= 0]
        names = np.array([*moments.heterogeneous, *moments.common, moments.response])
        self.names = names[moments.columns >= 0]
        self._pairs = pair_places(self.columns, moments.mean.shape[1])
        sample = moments.mean[:: 1 + len(moments.count) // _WITNESSES]
        self._centre = np.median(sample[:, self.columns], axis=0)
        within = moments.cross.take(np.diag(self._pairs), axis=1) / moments.weight[:, None]
        squares = within + (moments.mean.take(self.columns, axis=1) - self._centre) ** 2
        limits = np.array([fence(column, least) for column in squares.T])
        self.suspect = squares > limits  # (M, c)
        self._squares, self.constant = squares, within[:, -1] <= 1e-24 * squares[:, -1]
        # A curve's column is large where the curve needs it, so it is tested only past its bound.
        tested = self.suspect & (squares > [moments.curves.get(name, 0.0) for name in self.names])
        self.ordinary = ~tested.any(axis=1)
        # No other unit may show where the curve goes there, so these must have a say in it.
        self.at_ends = (self.suspect & ~tested).any(axis=1) & ~tested[:, :-1].any(axis=1)
        self.wild = np.zeros_like(self.suspect)  # (M, c) of the features alone
        if tested[:, :-1].any() and self.ordinary.sum() > 2:
            self._coefficients = self._regress()
            for j in np.flatnonzero(tested[:, :-1].any(axis=0)).tolist():
                units = np.flatnonzero(tested[:, j])
                usual = np.median(squares[:, j]) / squares[units, j]
                self.wild[units, j] = self._contradict(units, j, usual)
            # A record that is missing as a whole has the same wild value in several columns.
            self.wild[:, :-1] = self.suspect[:, :-1] & self.wild.any(axis=1, keepdims=True)

    @cached_property
    def _usual(self) -> np.ndarray:
        """(c,) the median unit's mean squares."""
        sample = self._squares[:: 1 + len(self._squares) // _WITNESSES]
        return np.array([np.median(each[each > 0]) if each.any() else 1.0 for each in sample.T])

    def _regress(self) -> np.ndarray:
        """Return (c,) what makes a residual of the columns, from within the ordinary units."""
        gram = (self.ordinary @ self.moments.cross)[self._pairs]
        scale = np.sqrt(np.diag(gram)[:-1]) + 1e-150
        inverse = np.linalg.pinv(gram[:-1, :-1] / np.outer(scale, scale), 1e-10, hermitian=True)
        return np.append(-(inverse @ (gram[:-1, -1] / scale)) / scale, 1.0)

    def _slopes(self, units: np.ndarray, j: int, n_ordinary: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the units' own coefficients of column j with their precisions, given the rest.

        The first `n_ordinary` units show the noise, and how much levels differ.
        """
        own = self.moments.take(units)
        rest = self._coefficients * (np.arange(len(self.columns)) != j)
        squares, product = own.cross[:, self._pairs[j, j]], own.cross[:, self._pairs[j]] @ rest
        left = own.cross[:, self._pairs[np.triu_indices(len(rest))]] @ packed(np.outer(rest, rest))
        left = np.maximum(left - product**2 / np.maximum(squares, 1e-300), 0)
        noise = left / np.maximum(own.count - 2, 1)
        noise = np.maximum(noise, noise[:n_ordinary].mean() + 1e-300)
        # Two rows fit their own coefficient exactly, and show noise only about the shared one.
        # That may be spread instead, so it is counted as noise for the suspects alone.
        shared = (product + self._coefficients[j] * squares) ** 2 / np.maximum(squares, 1e-300)
        usual = np.mean((shared * (own.count == 2))[:n_ordinary])
        noise[n_ordinary:] = np.maximum(noise[n_ordinary:], usual)
        gaps = own.mean[:, self.columns] - self._centre
        level = gaps @ rest - np.median(gaps[:n_ordinary] @ rest)
        levels = np.mean(level[:n_ordinary] ** 2) + noise / own.weight
        precision = squares / noise + gaps[:, j] ** 2 / levels + 1e-300
        return (product / noise + gaps[:, j] * level / levels) / precision, precision

    def _contradict(self, suspects: np.ndarray, j: int, usual: np.ndarray) -> np.ndarray:
        """Tell which `suspects` go against the others, who have `usual` of their squares."""
        others = np.flatnonzero(self.ordinary)
        others = others[:: 1 + len(others) // _WITNESSES]
        slopes, precisions = self._slopes(np.append(others, suspects), j, len(others))
        theirs, own = np.split(slopes, [len(others)])
        weights, precision = np.split(precisions, [len(others)])
        informed = weights[weights > 1e-200]
        weights = np.minimum(weights, np.median(informed) if len(informed) else 1e-300)
        mean = np.average(theirs, weights=weights)
        # The spread of the coefficient between units is what is clearly more than their errors.
        excess = weights * ((theirs - mean) ** 2 - 1 / precisions[: len(others)])
        spread = max(excess.sum() - 2 * excess.std() * np.sqrt(len(excess)), 0.0) / weights.sum()
        doubt = np.sum((weights / weights.sum() * (theirs - mean)) ** 2)
        real = 1 / precision + spread + doubt
        ignored = 1 / precision + (mean**2 + spread) * usual**2
        surprise = (own - mean) ** 2 / real
        misfit = (_TAIL_DF + 1) * np.log1p(own**2 / ignored / _TAIL_DF)
        odds = surprise - misfit + np.log(real / ignored)
        return (surprise > _REJECTED**2) | (odds > 2 * np.log(_ODDS))

    def far_responses(self) -> np.ndarray:
        """Return (M,) how far out each response is, in median mean squares, or 0 if it is not."""
        squares = self._squares[:, -1]
        units = np.flatnonzero(squares > fence(squares, _LEAST_FAR))
        found = np.zeros(len(squares))
        if len(units):
            # A feature that is far out too may explain it.
            sizes = self._squares[units] / self._usual
            explained = _LEAST_FAR * sizes[:, :-1].max(axis=1, initial=1.0)
            found[units] = np.minimum(sizes[:, -1], _WILDEST) * (sizes[:, -1] > explained)
        return found

    def _tamed(self) -> Moments:
        """Return the moments with responses such as 1e20 scaled down to ones that are just wild."""
        moments, pairs, squares = self.moments, self._pairs[-1], self._squares[:, -1]
        if not self.suspect[:, -1].any():
            return moments
        most = _WILDEST * self._usual[-1]
        within = moments.cross[:, pairs[-1]] / moments.weight
        units = np.flatnonzero(
            self.suspect[:, -1] & (np.where(self.constant, squares, within) > most)
        )
        if not len(units):
            return moments
        scale, mean, cross = (
            np.sqrt(most / squares[units]),
            moments.mean.copy(),
            moments.cross.copy(),
        )
        gaps = mean[units, self.columns[-1]] - self._centre[-1]
        mean[units, self.columns[-1]] = self._centre[-1] + scale * gaps
        cross[units[:, None], pairs] *= scale[:, None]
        cross[units, pairs[-1]] *= scale
        return replace(moments, mean=mean, cross=cross)

    def repaired(self) -> Moments:
        """Return the moments with each wild column of a unit held at its usual value.

        A unit whose rows lie far out together is left as it is: that is where it belongs.
        """
        moments = self._tamed()
        units, places = np.nonzero(self.wild)
        gaps = moments.mean[units, self.columns[places]] - self._centre[places]
        within = moments.cross[units, self._pairs[places, places]]
        few = gaps**2 * moments.weight[units] <= _TOGETHER * within
        few |= gaps**2 > _WILDEST * self._usual[places]
        if not few.any():
            return moments
        units, places = units[few], places[few]
        mean, cross = moments.mean.copy(), moments.cross.copy()
        mean[units, self.columns[places]] = self._centre[places]
        cross[units[:, None], self._pairs[places]] = 0.0
        return replace(moments, mean=mean, cross=cross)


def reach(moments: Moments) -> tuple[np.ndarray, np.ndarray]:
    """Return (M, c) the lowest and highest values that a row of each unit can have."""
    columns = moments.columns[moments.columns >= 0]
    squares = moments.cross[:, np.diag(pair_places(columns, moments.mean.shape[1]))]
    furthest = np.sqrt(squares * (moments.count / moments.weight)[:, None])
    return moments.mean[:, columns] - furthest, moments.mean[:, columns] + furthest
