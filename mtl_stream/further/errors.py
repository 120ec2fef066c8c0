"""The errors of alpha and beta beside further effects, and clustered by other columns."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from mtl_stream.further import kernels
from mtl_stream.further.joint import Joint
from mtl_stream.further.table import runs
from mtl_stream.mixed.basis import Basis, square_root
from mtl_stream.mixed.gls import solve_gls
from mtl_stream.mixed.sandwich import Beyond, Errors

_SCORE_VALUES = 1 << 21  # of the rows' scores at once
UNIT = 0  # the row of a piece's keys that holds the unit


def covariance(point: Joint) -> np.ndarray:
    """Return (D, D) that of alpha and beta, over sigma2."""
    return point.gls.covariance() + np.pad(point.extra, (0, point.forms.p))


def beyond(point: Joint) -> Beyond:
    through = point.gls.covariance()[:, len(point.extra) :]
    root = through @ point.effects[:-1, point.system.random]
    return Beyond(*point.leverage, root @ root.T)


class Portion(NamedTuple):
    """The part of the covariance of alpha and beta that rests on one factor's variance."""

    covariance: np.ndarray  # (D, D)
    df: float
    growth: float = 0.0  # the share by which plugging that variance in understates it


def random_portions(point: Joint) -> dict[int, Portion]:
    """Return each random factor's, by its number.

    Its r columns' correlations are estimated from n levels. As in a growth curve model, that adds
    (r - 1) / (n - r - 1) to an estimate's variance, and takes as much from what is shown of it.
    """
    found = {}
    for number, root in enumerate(point.table.split(covariance(point) @ point.solved.effects[:-1])):
        if point.roots[number] is not None:
            (r, n), part = root.shape[1:], point.sigma2 * np.einsum("ial,jal->ij", root, root)
            growth = (1 + (r - 1) / max(n - r - 1, 1)) ** 2 - 1
            found[number] = Portion(part, point.degrees_of_freedom(number)[1], growth)
    return found


def added_along(point: Joint, step: np.ndarray) -> tuple[float, list[tuple[float, float]]]:
    """Return what the effects add to the variance of a `step` (D,), were all else known.

    With it come each random factor's part of that variance, and its degrees of freedom.
    """
    plain = solve_gls(point.forms.weigh(point.factor), point.shares).covariance()
    pull, own = (np.linalg.pinv(each, hermitian=True) @ step for each in (covariance(point), plain))
    whole = 1 / (step @ pull)
    parts = [(whole**2 * pull @ part @ pull, df) for part, df, _ in random_portions(point).values()]
    return point.sigma2 * max(whole - 1 / (step @ own), 0.0), parts


def with_few_levels(
    errors: Errors, portions: Sequence[Portion], basis: Basis, *, grow: bool
) -> Errors:
    """Lower the degrees of freedom, as Satterthwaite does, where `portions` have a share."""
    whole = errors.covariance + sum(grow * each.growth * each.covariance for each in portions)
    total = np.maximum(np.diag(basis.covariance(whole)), 1e-300)
    rest, doubt = np.ones(len(total)), np.full(len(total), 1e-300)
    for part, df, growth in portions:
        share = np.minimum((1 + grow * growth) * np.diag(basis.covariance(part)) / total, 1.0)
        rest, doubt = rest - share, doubt + share**2 / df
    return Errors(whole, np.maximum(1 / (doubt + np.maximum(rest, 0.0) ** 2 / errors.df), 1.0))


def _sums(codes: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct `codes` (n,), and the sums of `values` (D, n) for each."""
    places, distinct = pd.factorize(codes)
    return distinct, np.array([np.bincount(places, each, len(distinct)) for each in values])


class _Clustering:
    """The sums of scores by one key or a pair.

    A unit's random effect goes with its cluster if it has only one, and otherwise stands alone.
    """

    def __init__(self, keys: Sequence[int], size: int) -> None:
        self._keys, self.n_clusters, self.crossed = keys, 0, 0.0
        self._open = [(np.empty(0, np.int64), np.empty((size, 0)))]
        self._closed, self.alone = np.zeros((size, size)), np.zeros((size, size))

    def add(
        self,
        keys: np.ndarray,
        starts: np.ndarray,
        scores: np.ndarray,
        units: np.ndarray,
        used: np.ndarray,
    ) -> None:
        """`scores` (D, n) are of the rows' noise, and `units` (D, m) of the units' effects.

        `used` (m,) is how many degrees of freedom each of those takes.
        """
        codes = keys[self._keys[0]].astype(np.int64) << 32 | keys[self._keys[-1]]
        firsts = starts[:-1]
        inside = np.minimum.reduceat(codes, firsts) == np.maximum.reduceat(codes, firsts)
        noise = np.add.reduceat(scores, firsts, axis=1)[:, ~inside]
        whole = noise + units[:, ~inside]
        self.alone += whole @ whole.T - noise @ noise.T
        self.crossed += used @ ~inside
        self._open += [_sums(codes, scores), _sums(codes[firsts[inside]], units[:, inside])]
        if UNIT in self._keys:
            self.close()
        elif sum(len(codes) for codes, _ in self._open) > 3 * len(self._open[0][0]):
            self._open = [_sums(*map(np.hstack, zip(*self._open, strict=True)))]

    def close(self) -> np.ndarray:
        """Return the sum of the outer products of the clusters' scores. None of them may go on."""
        codes, sums = _sums(*map(np.hstack, zip(*self._open, strict=True)))
        self._open, self.n_clusters = [(codes[:0], sums[:, :0])], self.n_clusters + len(codes)
        self._closed += sums @ sums.T
        return self._closed


def clustered_by(point: Joint, keys: Sequence[int], added: np.ndarray) -> Errors:
    """Return the errors clustered by one or two keys, with fixest's factors for small samples.

    `added` (D, D) is what the model has beyond least squares, as for uncertain labels.
    """
    table, system, inverse = point.table, point.system, covariance(point)
    size, q, n_units = len(inverse), point.forms.q, point.forms.n_units
    tail = np.concatenate([-point.gls.alpha.ravel(), -point.gls.beta, [1.0]])
    ways = [
        _Clustering(each, size) for each in [*([key] for key in keys), keys][: 2 * len(keys) - 1]
    ]
    sums, out = np.zeros((size + 1, q, n_units)), np.zeros_like(point.solved.effects)
    given = *system.given, point.loadings, point.shares, -point.solved.effects, out, sums
    weight, used = system.given[0][1], q - np.einsum("aam->m", system.passed)
    for piece, starts in zip(table.pieces, table.starts, strict=True):
        for own in runs(starts, _SCORE_VALUES // (size + 1)):
            rows = np.empty((size + 1, own[-1] - own[0]))
            places = table.place[piece.keys[0, own[:-1]]]
            kernels.sweep((*piece, own), *given, rows)
            residual = np.tensordot(tail, sums[:, :, places], 1) * (places >= 0)
            effect = np.einsum("abm,bm->am", system.gain[:, :, places], residual)
            passed = np.einsum("abm,am->bm", system.passed[:, :, places], effect)
            units = np.einsum("jbm,bm->jm", sums[:-1, :, places], passed)
            scores = rows[:-1] * (tail @ rows / weight[places].repeat(np.diff(own)))
            for way in ways:
                way.add(piece.keys[:, own[0] : own[-1]], own - own[0], scores, units, used[places])

    products = [way.close() for way in ways]
    fewest, n_rows = min(way.n_clusters for way in ways), point.forms.n_rows + point.n_fixed
    # Effects that lie within clusters use up nothing that the count of clusters does not.
    outside = [number for number, each in enumerate(table.factors) if each.key not in keys]
    lost = size + min(way.crossed for way in ways[: len(keys)])
    lost += sum(
        table.split(table.free)[n].sum()
        if point.roots[n] is None
        else point.degrees_of_freedom(n)[0]
        for n in outside
    )
    growth = fewest / max(fewest - 1, 1) * (n_rows - 1) / max(n_rows - lost, 1)
    meat = sum(
        sign * (growth * product + way.alone)
        for sign, product, way in zip((1, 1, -1), products, ways, strict=False)
    )
    # A difference of sums of squares can come out negative in some direction.
    root = square_root(inverse)
    half = root @ square_root(root @ meat @ root)
    total = half @ half.T + added + sum(each.covariance for each in random_portions(point).values())
    return Errors(total, np.full(size, fewest - 1.0 if fewest > 1 else np.nan))
