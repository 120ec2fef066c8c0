"""Restricted maximum likelihood for the units' variances and the further factors' together."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import block_diag

from mtl_stream.further.system import Setting, System, between, inverted, outer
from mtl_stream.mixed.basis import square_root
from mtl_stream.mixed.forms import Forms, Weighted
from mtl_stream.mixed.gls import Membership, dense
from mtl_stream.mixed.minimise import factor_metric
from mtl_stream.mixed.reml import Known, MixedFit, Point, descend

ALIASED = 1e-8  # the share of a column that absorbed effects leave, if they span it
_MOST_LEVERAGE = 0.9  # errors are divided by 1 less the leverage, which must stay positive
# The least deviation of a random factor, over sigma. At zero, v would not show the gradient.
_FLOOR = 1e-5
_OFF_THE_SADDLE = 0.1  # standard errors of a variance of zero


class SpannedError(ArithmeticError):
    """Absorbed effects span some fixed columns.

    Its arguments are the places of those among alpha and beta, and (n, L) the effects that do.
    """


def _with_floor(root: np.ndarray) -> np.ndarray:
    vectors, values, _ = np.linalg.svd(root)
    return vectors * np.hypot(values, _FLOOR) @ vectors.T


class Start(NamedTuple):
    """What one fit hands to the next."""

    roots: Sequence[np.ndarray | None]  # F of each random factor
    effects: np.ndarray | None = None  # the solutions, as a guess at the next

    @property
    def values(self) -> list[np.ndarray]:
        return [root.ravel() for root in self.roots if root is not None]


class Joint(Point):
    """x holds the units' parameters, and then each random factor's F.

    The effects and alpha are eliminated from x and y, and what is left is a plain mixed model.
    """

    def __init__(
        self,
        x: np.ndarray,
        forms: Forms,
        membership: Membership,
        known: Known,
        setting: Setting,
        start: Start,
    ) -> None:
        self.table, self._setting, self._guess = setting.table, setting, start.effects
        sizes = [0 if root is None else root.size for root in start.roots]
        own, *parts = np.split(x, len(x) - np.cumsum(sizes[::-1], dtype=int)[::-1])
        self.roots = [
            None if root is None else part.reshape(root.shape)
            for root, part in zip(start.roots, parts, strict=True)
        ]
        self._floored: list[Any] = [
            None if root is None else _with_floor(root) for root in self.roots
        ]
        self.shares = np.ascontiguousarray(dense(membership), np.float64)
        self.n_fixed = self.table.n_absorbed
        forms = replace(forms, n_rows=forms.n_rows - self.n_fixed)
        super().__init__(own, forms, membership, known, np.empty_like(forms.rows))
        self.cancelled += 1e13 * setting.tolerance * (not setting.blocks.exact)
        self.gradient = np.concatenate([self.gradient, *map(np.ravel, self._root_gradients())])

    @property
    def start(self) -> Start:
        return Start(self.roots, self.solved.effects)

    def restart(self) -> Start:
        """Return the start of another fit: one EM step on, and off any saddle at zero."""
        roots, estimates = list(self.roots), self.table.split(self.estimates)
        for number, root in self._random():
            v, spread = estimates[number], self.level_spread[number]
            second = root @ (v @ v.T / self.sigma2 + spread.sum(axis=2)) @ root.T / v.shape[1]
            chance = np.linalg.inv(self._level_precision(number)) / np.sqrt(v.shape[1])
            roots[number] = square_root(second + _OFF_THE_SADDLE * chance)
        return Start(roots)

    def _given_the_rest(self, weighted: Weighted) -> Weighted:
        shares, (q, k, n_units), working = self.shares, weighted.units.shape, self._setting.loadings
        self.system = system = System(self._setting, self.factor, self._floored)
        sums = (shares @ weighted.units.reshape(q * k, n_units).T).reshape(-1, q, k)
        own, across, n = (
            block_diag(*sums[:, :, :q]),
            sums[:, :, q:].reshape(-1, k - q),
            sums[..., 0].size,
        )
        plain = np.block([[own, across], [across.T, weighted.pooled]])
        self.loadings = np.vstack([np.tile(working[:q], (len(shares), 1)), working[q:]])
        guess = self._guess if self._guess is not None and len(self._guess) == len(plain) else None
        self.solved = solved = system.solve(
            self.loadings, shares, np.diag(plain), self.forms.n_rows, guess
        )
        gram = plain - solved.explained
        if self.n_fixed:
            _refuse_spanned(plain, gram, solved.effects)

        # In the directions of alpha that rows inform, whitened by the model without the effects.
        values, vectors = np.linalg.eigh(own)
        seen = values > 1e-13 * values[-1]
        root = vectors[:, seen] / np.sqrt(values[seen])
        kept, directions = np.linalg.eigh(root.T @ gram[:n, :n] @ root)
        root, kept = root @ directions, np.maximum(kept, 1e-14)
        self._alpha = root / kept @ root.T  # its covariance, were beta known
        self.extra = root * (1 / kept - 1) @ root.T  # what the effects add to that
        slopes = self._alpha @ gram[:n, n:]
        # (p + 1, L) the effects in x and y, given alpha.
        self.effects = solved.effects[n:] - slopes.T @ solved.effects[:n]
        taken = solved.sums[n:] - np.tensordot(slopes.T, solved.sums[:n], 1)
        weighted.units[:, q:] -= np.einsum("abm,jbm->ajm", system.passed, taken)
        pooled = gram[n:, n:] - gram[n:, :n] @ slopes + slopes.T @ own @ slopes
        log_det = weighted.log_det + system.log_det + self.known.restricted * np.log(kept).sum()
        self.weighted = Weighted(weighted.units, pooled, log_det)
        return self.weighted

    @cached_property
    def _effect_spread(self) -> np.ndarray:
        return self.system.unit_spread()

    @cached_property
    def _unit_spread(self) -> np.ndarray:
        """(q, q, M) the covariance of w Z'W times the error of the effects, were beta known."""
        return self._effect_spread + outer(self.solved.sums[: len(self._alpha)], self._alpha)

    def _added(self, of_alpha: np.ndarray, of_sums: np.ndarray) -> np.ndarray:
        """Return (q, q, M) what effects add to the variance of `of_alpha` alpha + `of_sums` B v."""
        shares, q, n = self.shares, self.forms.q, len(self._alpha)
        moved = np.tensordot(self._alpha, self.solved.sums[:n], 1).reshape(len(shares), q, q, -1)
        both = np.einsum("abm,bcm->acm", of_alpha, np.einsum("sm,sabm->abm", shares, moved))
        both = np.einsum("acm,dcm->adm", both, of_sums)
        spread = between(of_sums, self._unit_spread) + between(
            of_alpha, self.extra_by_subgroup.T @ shares
        )
        return spread - both - both.transpose(1, 0, 2)

    @property
    def extra_by_subgroup(self) -> np.ndarray:
        """(S, q, q) the diagonal blocks of `extra`."""
        return np.einsum("sasb->sab", self.extra.reshape((len(self.shares), self.forms.q) * 2))

    @cached_property
    def _score_spread(self) -> np.ndarray:
        """(q, q, M) what the effects' error adds to the covariance of each unit's score."""
        if not self.known.restricted:
            return between(self.system.passed, self._effect_spread)
        return self._added(self.weighted.precision, self.system.passed)

    def theta_spread(self) -> np.ndarray:
        """Return (M, q, q) what it adds to the covariance of each unit's theta, over sigma2."""
        return self._added(self.system.passed.transpose(1, 0, 2), -self.system.gain).T

    def _spread(self, weighted: Weighted, membership: Membership) -> np.ndarray:
        return super()._spread(weighted, membership) + self._score_spread.sum(axis=2)

    @cached_property
    def estimates(self) -> np.ndarray:
        """(L,) v, on the working response."""
        return np.append(-self.gls.beta, 1.0) @ self.effects

    @cached_property
    def level_spread(self) -> list[np.ndarray]:
        """Each factor's (r, r, levels): the covariance of v, were alpha and beta known."""
        return self.system.level_spread()

    @cached_property
    def level_errors(self) -> list[np.ndarray]:
        """As `level_spread`, with the errors of alpha and beta."""
        split = self.table.split
        by_alpha = split(self.solved.effects[: len(self._alpha)])
        by_beta = split(self.gls.beta_root.T @ self.effects[:-1])
        return [
            own + outer(alpha, self._alpha) + outer(beta, np.eye(len(beta)))
            for own, alpha, beta in zip(self.level_spread, by_alpha, by_beta, strict=True)
        ]

    def _random(self) -> list[tuple[int, np.ndarray]]:
        return [(number, root) for number, root in enumerate(self._floored) if root is not None]

    def _root_gradients(self) -> list[np.ndarray]:
        errors = self.level_errors if self.known.restricted else self.level_spread
        estimates, found = self.table.split(self.estimates), []
        for number, root in self._random():
            v = estimates[number]
            short = (np.eye(len(v))[:, :, None] - errors[number]).sum(
                axis=2
            ) - v @ v.T / self.sigma2
            inverse = np.linalg.inv(root)
            found.append(2 * inverse @ short @ inverse @ self.roots[number])
        return found

    def _level_precision(self, number: int) -> np.ndarray:
        """Return (r, r) the precision of the mean level's own estimate, about zero."""
        spread, inverse = self.level_spread[number], np.linalg.inv(self._floored[number])
        # Rounding can leave nothing of a reliability that is next to zero.
        values, vectors = np.linalg.eigh(np.eye(len(spread)) - spread.mean(axis=2))
        return inverse @ (vectors * np.maximum(values, 1e-15)) @ vectors.T @ inverse

    def metric(self) -> np.ndarray:
        metrics = [super().metric()]
        for number, root in enumerate(self.roots):
            if root is not None:
                n_levels = self.level_spread[number].shape[2]
                metrics.append(factor_metric(root, self._level_precision(number), n_levels))
        return block_diag(np.empty((0, 0)), *(each for each in metrics if each.size))

    def way_out(self) -> np.ndarray | None:
        if (own := super().way_out()) is None:
            return None
        return np.concatenate([own, *self.start.values])

    @cached_property
    def leverage(self) -> tuple[np.ndarray, float]:
        """The effects' leverage: (M,) on each unit's own theta, and on the rest of the rows."""
        precision, forms = self.weighted.precision, self.forms
        size = np.einsum("aam->m", precision)
        inverse = inverted(precision + np.eye(forms.q)[:, :, None] * (1e-9 * size + 1e-100))
        taken = np.einsum("abm,abm->m", inverse, self._score_spread) * (forms.rank > 0)
        total = self.n_fixed + sum(
            self.degrees_of_freedom(number)[0] for number, _ in self._random()
        )
        within = (total - taken.sum()) / max(forms.within_rows + self.n_fixed, 1.0)
        shares = np.clip(np.append(taken / np.maximum(forms.rank, 1), within), 0, _MOST_LEVERAGE)
        return shares[:-1], float(shares[-1])

    def own_pull(self) -> np.ndarray:
        """Return (q, M) how far each unit's own estimate would move, had it no say in the effects.

        With P its precision, g its score and C the part of P that the effects take, its residual
        grows from P^-1 g to (P - C)^-1 g.
        """
        precision, gls = self.weighted.precision, self.gls
        scores = self.weighted.scores(gls.alpha.T @ self.shares, gls.beta)
        ridge = np.eye(self.forms.q)[:, :, None] * (1e-6 * np.einsum("aam->m", precision) + 1e-100)
        change = inverted(precision - self._score_spread + ridge) - inverted(precision + ridge)
        return np.einsum("abm,bm->am", change, scores)

    def degrees_of_freedom(self, number: int) -> tuple[float, float]:
        """Return how many a random factor's effects use, and how many its variance has."""
        errors, (r, _, n_levels) = self.level_errors[number], self.level_spread[number].shape
        used = r * n_levels - float(np.einsum("aal->", errors))
        reliability = 1 - float(np.einsum("aal->", self.level_spread[number])) / (r * n_levels)
        return used, max(used / r * reliability, 1e-6)

    def price(self, y_scale: float) -> float:
        """Return what integrating the effects out adds to the deviance at their estimates."""
        v = self.estimates[self.system.random]
        flat = self.n_fixed * np.log(2 * np.pi * self.sigma2 / y_scale**2)
        return float(self.system.log_det + v @ v / self.sigma2 - flat)

    def user_effects(self, v: np.ndarray) -> np.ndarray:
        """Return (..., L) the effects of the user's columns, for `v` (..., L)."""
        out = np.empty_like(v)
        for target, own, scale in zip(
            self.table.split(out), self.table.split(v), self.system.scales, strict=True
        ):
            target[...] = scale @ own
        return out


def _refuse_spanned(plain: np.ndarray, gram: np.ndarray, effects: np.ndarray) -> None:
    """Eliminate the columns in order, with the effects and without, and compare what is left."""
    plain, gram, mix, spanned = plain.copy(), gram.copy(), np.eye(len(gram)), []
    size = np.diag(plain).copy()
    for j in range(len(gram)):
        if plain[j, j] <= 1e-12 * size[j]:  # no row informs it, with or without them
            continue
        if gram[j, j] <= ALIASED * plain[j, j]:
            spanned.append(j)
            continue
        mix[j + 1 :] -= np.outer(gram[j + 1 :, j] / gram[j, j], mix[j])
        for matrix in (plain, gram):
            matrix[j + 1 :, j + 1 :] -= np.outer(
                matrix[j + 1 :, j] / matrix[j, j], matrix[j, j + 1 :]
            )
    if spanned:
        raise SpannedError(spanned, mix[spanned] @ effects)


def fit_joint(
    forms: Forms,
    membership: Membership,
    known: Known,
    setting: Setting,
    factor: np.ndarray | None,
    start: Start,
    tolerance: float | None = None,
) -> tuple[MixedFit, Joint]:
    """As `fit_mixed`, from the units' `factor` and the further factors' `start`."""
    latest = [start]

    def evaluate(x: np.ndarray, known: Known) -> Joint:
        point = Joint(x, forms, membership, known, setting, latest[0])
        latest[0] = point.start
        return point

    fitted, point = descend(
        evaluate,
        forms,
        len(dense(membership)),
        known,
        factor,
        tolerance,
        setting.tolerance,
        start.values,
    )
    return replace(fitted, converged=fitted.converged and point.solved.converged), point
