"""Tell whether the weights of a 0/1 response count trials, and scale them if they do not.

A table of counts has a row of successes and a row of failures for the same features. Under survey
weights each row is one observation, and such pairs come only by chance.
"""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import gammaln

from mtl_stream.columns.blocks import Block, decoded
from mtl_stream.columns.matching import UnitFinder
from mtl_stream.families import BINOMIAL
from mtl_stream.glm.passes import Passes, RowModel
from mtl_stream.mixed.basis import Basis
from mtl_stream.mixed.sandwich import Errors
from mtl_stream.model.solution import Solution
from mtl_stream.streaming.records import storable

_MOST_PATTERNS = 10_000  # those with the least hashes, which are the same ones in every part
_CLEARLY = 3.0  # standard errors


@storable
class _Weights(NamedTuple):
    powers: np.ndarray  # (3, 2, M) the sums of 1, w and w^2, by outcome and unit
    whole: bool  # every weight is a whole number
    patterns: np.ndarray  # (n,) hashes of a unit with its features
    rows: np.ndarray  # (2, n) of each pattern, by outcome

    @classmethod
    def pooled(cls, parts: list["_Weights"]) -> "_Weights":
        powers, whole, patterns, rows = zip(*parts, strict=True)
        hashes, places = np.unique(np.concatenate(patterns), return_inverse=True)
        counts = np.array([np.bincount(places, each) for each in np.hstack(rows)])
        kept = slice(_MOST_PATTERNS)
        return cls(np.sum(powers, axis=0), all(whole), hashes[kept], counts[:, kept])

    def are_a_table(self) -> bool:
        """Tell whether the outcomes have equally many rows in all patterns, or beyond chance."""
        half = self.rows.sum(axis=0) / 2
        chance = np.exp(gammaln(2 * half + 1) - 2 * gammaln(half + 1) - half * np.log(4))
        chance *= half % 1 == 0  # at its largest, which is where the outcomes are equally likely
        even = self.rows[0] == half
        by_chance = chance.sum() + _CLEARLY * np.sqrt(chance @ (1 - chance))
        return bool(self.whole and (even.all() or even.sum() > by_chance))

    def scale(self) -> np.ndarray:
        """Return (M,) the factors under which a unit's score varies as much as its curvature says.

        That is sum(w) / sum(w^2), unless one outcome was sampled more thinly. The other then gives
        most of the variance, and its weights count for more.
        """
        rows, weight = self.powers[:2].sum(axis=1)
        mean = np.divide(weight, rows, out=np.ones(len(rows)), where=rows > 0)
        powers = self.powers / mean ** np.arange(3)[:, None, None]
        count, total = powers[:2].sum(axis=2)
        usual = total / count if count.all() else np.ones(2)
        sums, squares = usual**-1 @ powers[1], usual**-2 @ powers[2]
        squares *= mean * (usual @ total[::-1]) / total.sum()
        return np.divide(sums, squares, out=np.ones(len(sums)), where=rows > 0)


def _read(model: RowModel, blocks: Iterator[Block]) -> _Weights:
    assert model.units is not None
    finder, powers = UnitFinder(model.units), np.zeros((3, 2, len(model.units)))
    found = _Weights(np.zeros(1), True, np.empty(0, np.uint64), np.empty((2, 0)))
    for rows in model.reader().usable(blocks):
        block = model.block(rows, finder)
        columns = [block.unit, *block.columns, *map(decoded, chain(*rows.keys))]
        hashes = pd.util.hash_pandas_object(pd.DataFrame(dict(enumerate(columns))), index=False)
        own = model.family[block.unit] == BINOMIAL
        (y, weight, _), unit = block.values[:, own], block.unit[own]
        for power, sums in enumerate(powers):
            np.add.at(sums, (y.astype(int), unit), weight**power)
        new = _Weights(
            np.zeros(1), not (weight % 1).any(), hashes.to_numpy()[own], np.array([1 - y, y])
        )
        found = _Weights.pooled([found, new])
    return found._replace(powers=powers)


def survey_scale(passes: Passes, *, surely: bool) -> np.ndarray | None:
    """Return (M,) what each unit's weights are to be multiplied by, or None if they are trials."""
    found = passes.run(_read, _Weights.pooled)
    if (not surely and found.are_a_table()) or np.allclose(scale := found.scale(), 1):
        return None
    return scale


def covering(solution: Solution, scaled: Solution) -> Solution:
    """Give a fit that took survey weights for trials the errors of the `scaled` fit.

    Its distance from that fit is a bias, which more units do not shrink, so it counts as an error.
    """

    def coefficients(fit: Solution) -> np.ndarray:
        alpha, beta = fit.population.alpha, fit.population.beta
        return np.append(fit.basis.theta(alpha, beta), fit.basis.beta(beta))

    bias, basis = coefficients(solution) - coefficients(scaled), solution.basis
    back, kinds = Basis(0 * basis.centre, np.linalg.inv(basis.jacobian), basis.q, -1), {}
    for name in ("errors", "model", "clustered"):
        errors = getattr(scaled.population, name)
        covariance = scaled.basis.covariance(errors.covariance) + np.outer(bias, bias)
        kinds[name] = Errors(back.covariance(covariance), errors.df)
    return solution.with_errors(**kinds)
