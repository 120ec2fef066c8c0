"""The covariance of alpha and beta from the spread of the units' own scores.

It holds whatever the noise does within a unit. A unit's residuals are too small by its leverage H,
so its score is multiplied by (I - H)^(-1/2), as in the CR2 estimator. The degrees of freedom are
Satterthwaite's, from each unit's share in a coefficient's variance.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mtl_stream.mixed.basis import square_root
from mtl_stream.mixed.evidence import Evidence
from mtl_stream.mixed.forms import BLOCK_VALUES
from mtl_stream.mixed.gls import Gls, Membership, dense

# The units of most leverage are corrected one by one, at a cost that grows as the columns cubed.
# The others have so little that their mean leverage will do.
_MOST_EXACT, _FEWEST_EXACT, _EXACT_BUDGET = 400, 30, 1e8
_ALONE = 1 - 1e-6  # the leverage of a unit that alone determines some coefficient
_UNLIKELY = 1e-6  # a unit with less chance of being in a subgroup is left out of its sums
# The pooled Psi counts as this many units of each subgroup, so that a small one has an interval.
_POOLED_UNITS = 3.0


@dataclass(frozen=True)
class Errors:
    """D = S q + p, with alpha before beta."""

    covariance: np.ndarray  # (D, D) in working coordinates
    df: np.ndarray  # (D,) of the user's coefficients; NaN where no error can be given


class Beyond(NamedTuple):
    """What further effects change, once they are taken out of x and y."""

    between: np.ndarray | float = 0.0  # (M,) their leverage on each unit's own theta
    within: float = 0.0  # and on the rest of its rows
    covariance: np.ndarray | float = 0.0  # (D, D) the part of `Gls.covariance` that is theirs


class Sandwich:
    """The sums over units. A unit counts in each subgroup by its probability.

    `evidence` has the weights that gave `gls`. `noise` (2, M) is how much more each unit's
    scores vary than those weights suppose: in the part that Psi shares, and within the unit.
    """

    def __init__(
        self,
        evidence: Evidence,
        factor: np.ndarray,
        gls: Gls,
        membership: Membership,
        noise: np.ndarray,
        beyond: Beyond = Beyond(),  # noqa: B008
    ) -> None:
        self._evidence, self._gls, self._noise = evidence, gls, noise
        self._white, self._inverse = evidence.forms.whiten(factor), gls.covariance()
        self._sizes, p, size = membership.sum(axis=1), len(gls.beta), len(self._inverse)
        self._scores = evidence.within_scores(gls.beta) / np.sqrt(1 - beyond.within)
        self._growth = np.broadcast_to((1 - beyond.between) ** -0.5, len(evidence.count))
        self._own = self._inverse - beyond.covariance
        self._leverage = evidence.within_trace(np.pad(gls.beta_root @ gls.beta_root.T, (0, 1)))
        self._total = np.maximum(np.diag(evidence.basis.covariance(self._own)), 1e-300)
        self._sums = np.zeros((7, size))  # see `_add_shares`
        self._n_others = 0.0
        by_subgroup = membership if isinstance(membership, np.ndarray) else membership.tocsr()
        beta, alphas = np.arange(size - p, size), np.arange(size - p).reshape(gls.alpha.shape)
        roots = [
            self._add(subgroup, np.append(own, beta), dense(by_subgroup[[subgroup]])[0])
            for subgroup, own in enumerate(alphas)
        ]
        spread, alone = map(np.hstack, zip(*roots, strict=True))
        self._spread, self._alone = spread @ spread.T, alone @ alone.T

    def _add(
        self, subgroup: int, local: np.ndarray, share: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return roots (D, m) of a subgroup's part of the covariance, and of what one unit decides.

        `local` are the places of its alpha and of beta. Their errors are whitened here.
        """
        q, m, units = len(self._white), len(local), np.flatnonzero(share > _UNLIKELY)
        values, vectors = np.linalg.eigh(self._inverse[np.ix_(local, local)])
        seen = values > 1e-14 * values[-1]
        root = vectors[:, seen] * np.sqrt(values[seen])
        back = self._inverse[:, local] @ (root / values[seen])
        tail = np.concatenate([-self._gls.alpha[subgroup], -self._gls.beta, [1.0]])

        scores, leverage = root[q:].T @ self._scores[units].T, self._leverage[units]
        for start in range(0, len(units), step := max(256, BLOCK_VALUES // (q * m))):
            block = slice(start, start + step)
            white = self._white.take(units[block], axis=2)
            rows = root.T @ white[:, :m]
            scores[:, block] += np.einsum(
                "ajm,am->jm", rows, tail @ white * self._growth[units[block]]
            )
            leverage[block] += np.einsum("ajm,ajm->m", rows, rows)
        scores *= np.sqrt(share[units])
        leverage *= share[units]

        count = min(len(units), int(np.clip(_EXACT_BUDGET / m**3, _FEWEST_EXACT, _MOST_EXACT)))
        rank = -leverage * np.maximum(self._noise[1, units], 1.0)
        top = np.argpartition(rank, count - 1)[:count] if count else units
        rows, weight = root.T @ self._white[:, :m, units[top]], share[units[top], None, None]
        between = weight * np.einsum("ajm,alm->mjl", rows, rows)
        within = weight * (root[q:].T @ self._evidence.within(units[top])[:, :-1, :-1] @ root[q:])
        values, vectors = np.linalg.eigh(between + within)
        alone = values > _ALONE
        gains = ~alone / np.sqrt(1 - np.minimum(values, _ALONE))
        exact = np.einsum(
            "mjl,ml->jm", vectors, gains * np.einsum("mjl,jm->ml", vectors, scores[:, top])
        )
        scores /= np.sqrt(1 - np.minimum(leverage / m, 0.5))
        scores[:, top] = exact
        self._n_others += share[units].sum() - weight.sum()

        lone = vectors * alone[:, None]
        self._add_shares(back, between, within, lone @ lone.mT, units[top])
        decided = np.einsum("m,mjl,mkl->jk", self._noise[1, units[top]], lone, lone)
        return back @ square_root(scores @ scores.T), back @ square_root(decided)

    def _add_shares(
        self,
        back: np.ndarray,
        between: np.ndarray,
        within: np.ndarray,
        lone: np.ndarray,
        units: np.ndarray,
    ) -> None:
        """Add up each unit's share h in each coefficient's information, and v in its variance."""
        directions = self._evidence.basis.errors(back) / np.sqrt(self._total)[:, None]
        parts = [((directions @ each) * directions).sum(axis=2) for each in (between, within, lone)]
        parts = [np.clip(part, 0.0, 1.0) for part in parts]  # of a coefficient that no row informs
        h = np.maximum(parts[0] + parts[1] - parts[2], 0.0)
        noise = self._noise[:, units, None]
        whole = np.maximum(parts[0] + parts[1], 1e-300)
        v = h * (parts[0] * noise[0] + parts[1] * noise[1]) / whole
        # What two units' corrected residuals have in common is the product of their u.
        u = h * v / (1 - np.minimum(h, _ALONE))
        self._sums += np.sum([h, v, v * v, u, u * u, parts[2], parts[2] * noise[1]], axis=1)

    def errors(self, sigma2: float, model: Errors) -> tuple[Errors, Errors]:
        """Return the clustered errors, and the default ones, which lean on `model` where they must.

        Both keep what `model` adds to least squares, as it does for uncertain labels.
        """
        h, v, squares, u, u_squares, alone, v_alone = self._sums
        others = np.maximum(1 - h - alone, 0.0)
        squares = squares + u * u - u_squares + others**2 / max(self._n_others, 1)
        df = (v + others + v_alone) ** 2 / np.maximum(squares + v_alone**2 / model.df, 1e-300)
        df, added = np.maximum(df, 1.0), model.covariance - sigma2 * self._own
        covariance = self._spread + sigma2 * self._alone
        clustered = Errors(covariance + added, np.where(alone > 0.5, np.nan, df))
        if len(self._sizes) > 1:
            covariance = self._pooled(covariance, sigma2)
            df[: self._gls.alpha.size] += _POOLED_UNITS
        return clustered, Errors(covariance + added, df)

    def _pooled(self, covariance: np.ndarray, sigma2: float) -> np.ndarray:
        """Blend in the model's variance of each alpha, and leave what it has from beta."""
        gls, spare = self._gls, np.maximum(self._sizes - 1, 0)
        (n_subgroups, q), split = gls.alpha.shape, gls.alpha.size
        own = spare / (spare + _POOLED_UNITS)

        def shrink(matrix: np.ndarray) -> np.ndarray:
            through = -gls.slopes[:, :, :-1].reshape(split, -1) @ matrix[split:]
            alpha = through + np.sqrt(own).repeat(q)[:, None] * (matrix[:split] - through)
            return np.vstack([alpha, matrix[split:]])

        covariance, places = shrink(shrink(covariance).T), np.arange(split).reshape(n_subgroups, q)
        model = sigma2 * (1 - own)[:, None, None] * gls.inverse
        covariance[places[:, :, None], places[:, None, :]] += model
        return covariance
