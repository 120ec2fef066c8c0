"""The one objective: minus twice the marginal log-likelihood, and the climb to its optimum."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import expit

from mtl_stream.families import DISPERSED, GAUSSIAN
from mtl_stream.glm.estimates import Estimates
from mtl_stream.glm.integral import Integral, Problem
from mtl_stream.mixed.basis import Basis
from mtl_stream.mixed.evidence import gather_evidence
from mtl_stream.mixed.forms import Forms
from mtl_stream.mixed.minimise import minimise
from mtl_stream.mixture.likelihood import Mixture
from mtl_stream.summaries.moments import Moments

# Where the features predict some outcomes perfectly, the likelihood has no maximum. So every
# parameter has a normal prior, with a deviation of 100 in eta. It moves no other estimate by as
# much as a hundredth of its standard error.
_PRIOR = 1e-4
# Nor has it one where each unit has a single outcome, since Psi then grows without end. Past this
# deviation in eta, which the quadrature still resolves, every unit pulls it back.
_WIDEST = 10.0
_STEP = 1e-4  # in log phi, for the derivative of the terms that have no theta
_LEAST_LOG_PHI = -20.0  # below this a negative binomial is a Poisson, but for rounding
_LEAST_KNOWN = 0.02  # the share of a parameter's information that unknown labels may leave
MOST_STEPS = 300  # past which the fit says that it did not converge
_NODE_ERROR = 0.01  # a bound on the quadrature's error in one unit's deviance
_FAR = 0.05  # a gain in each unit's deviance, after which the curvature is another
# A term is separated if its effect across its range has this standard error on the link's scale,
# apart from collinearity. Half an expected event would hold it under 2.
_RUNAWAY = 10.0


@dataclass(frozen=True)
class Frame:
    """The coordinates of the climb. A step of 1 moves the rows' eta by about 1."""

    basis: Basis  # with a `y_scale` of 1
    like: Moments  # the first pass's, which name the terms
    root: np.ndarray | None  # of Psi in the user's terms, if it is known
    phi: np.ndarray  # the first guess
    # (n, q) errors of the effects that units are nested in, as shifts of theta in the user's terms.
    # The objective is its mean over them: taken as known, they would shrink Psi.
    shifts: Sequence[np.ndarray] = ()
    tied: np.ndarray | None = None  # (n, q) combinations of alpha that all components share

    @classmethod
    def of(
        cls, basis: Basis, first: Moments, root: np.ndarray | None, phi: np.ndarray, *, linear: bool
    ) -> "Frame":
        """Where some units are `linear`, eta has the scale of their response if that is larger."""
        weight = np.sqrt(first.weight.sum() / first.count.sum())
        matrix = basis.matrix * max(weight, linear / basis.y_scale)
        matrix[:, -1] = basis.matrix[:, -1] / basis.y_scale
        return cls(replace(basis, matrix=matrix), first, root, phi)


class Objective:
    """Its vector holds alpha, beta, the lower triangle of Psi's root, log phi and log shares."""

    def __init__(self, problem: Problem, frame: Frame, start: Estimates) -> None:
        self.problem, self.frame = problem, frame
        self.shape, mixture = start.alpha.shape, start.working(frame.basis)
        self.lower = np.tril_indices(self.shape[1] * (frame.root is None))
        self.dispersed = [code for code in problem.panel.codes if code in DISPERSED]
        self._shares = start.share
        parts: list[Any] = [
            mixture.alpha.ravel(),
            mixture.beta,
            np.linalg.qr(mixture.factor.T).R.T[self.lower],
            np.log(start.phi / frame.phi)[self.dispersed],
            np.log(np.maximum(start.share, 1e-12)) if problem.pairs.chance is None else [],
        ]
        self.ends = np.cumsum([len(part) for part in parts])
        self.bounded = np.arange(self.ends[-1]) < self.ends[3]
        # As in `minimise`. The nodes move with the estimates, and the gradient leaves out how their
        # error changes.
        n_units = len(problem.panel.count)
        self.slack, self.far = _NODE_ERROR * np.sqrt(n_units), _FAR * n_units
        self.best = self._at(np.concatenate(parts), None)  # so far

    def __call__(self, x: np.ndarray) -> "Point":
        return self.best if x is self.best.x else self._at(x, self.best.integral.modes)

    def _at(self, x: np.ndarray, modes: np.ndarray | None) -> "Point":
        point, q = self._exactly_at(x, modes), self.shape[1]
        if len(self.frame.shifts):
            steps = np.linalg.solve(
                self.frame.basis.jacobian[:q, :q], np.transpose(self.frame.shifts)
            )
            steps = np.pad(np.tile(steps.T, self.shape[0]), ((0, 0), (0, len(x) - self.ends[0])))
            near = [self._exactly_at(x + step, point.integral.modes) for step in steps]
            point.deviance = float(np.mean([each.deviance for each in near]))
            with np.errstate(all="ignore"):
                point.gradient = np.mean([each.gradient for each in near], axis=0)
        return point

    def _exactly_at(self, x: np.ndarray, modes: np.ndarray | None) -> "Point":
        alpha, beta, lower, log_phi, odds = np.split(x, self.ends[:-1])
        factor, phi = np.zeros((self.shape[1],) * 2), self.frame.phi.copy()
        factor[self.lower] = lower
        phi[self.dispersed] *= np.exp(np.clip(log_phi, _LEAST_LOG_PHI, 100))
        share = np.exp(odds - np.logaddexp.reduce(odds)) if len(odds) else self._shares
        mixture = Mixture(alpha.reshape(self.shape), beta, share, factor, 1.0)
        estimates = Estimates.of(mixture, self.frame.basis, phi)
        if self.frame.root is not None:
            estimates = replace(estimates, root=self.frame.root)
        with np.errstate(all="ignore"):  # a step too far gives NaN, and the search shortens it
            return Point(self, x, Integral(self.problem, estimates, modes))

    def climb(self, tolerance: float, steps: int = MOST_STEPS) -> bool:
        """Descend until a step promises less than `tolerance`, and tell whether that came to be."""

        def evaluate(x: np.ndarray) -> Point:
            if (point := self(x)).deviance < self.best.deviance:
                self.best = point
            return point

        found = minimise(
            evaluate,
            self.best.x,
            tolerance=tolerance,
            far=self.far,
            max_iterations=steps,
            slack=self.slack,
        )
        self.best = found.point
        return found.converged


class Point:
    """The objective at `x`."""

    def __init__(self, objective: Objective, x: np.ndarray, integral: Integral) -> None:
        self.objective, self.x, self.integral = objective, x, integral
        self.estimates, self._panel = integral.estimates, objective.problem.panel
        own = x * objective.bounded
        root, n_units = slice(*objective.ends[1:3]), len(self._panel.count)
        past = x[root] - np.clip(x[root], -_WIDEST, _WIDEST)
        self.deviance = float(-2 * integral.loglik + _PRIOR * own @ own + n_units * past @ past)
        self._pull = 2 * _PRIOR * own
        self._pull[root] += 2 * n_units * past
        self.cancelled = abs(self.deviance)

    @cached_property
    def _pair_scores(self) -> tuple[np.ndarray, np.ndarray]:
        """Each pair's score for its alpha (P, q), and for the free entries of the root."""
        q, scores = self.objective.shape[1], self.integral.scores
        block = self.objective.frame.basis.jacobian[:q, :q]
        a, b = self.objective.lower
        return scores[:, 1 : 1 + q] @ block, scores[:, 1 + q :] @ np.kron(block, np.eye(q))[
            :, a * q + b
        ]

    @cached_property
    def sizes(self) -> np.ndarray:
        """(S,) the expected number of units in each component."""
        component = self.objective.problem.pairs.component
        return np.bincount(component, self.integral.share, self.objective.shape[0])

    @cached_property
    def gradient(self) -> np.ndarray:
        objective, integral, panel = self.objective, self.integral, self._panel
        (n_components, q), pairs = objective.shape, objective.problem.pairs
        beta, phi = self.estimates.beta, self.estimates.phi
        by_alpha, by_root = self._pair_scores
        alpha = [
            np.bincount(pairs.component, integral.share * each, n_components) for each in by_alpha.T
        ]
        by_column = panel.rows.columns @ integral.score
        if panel.condensed:
            rest = np.tensordot(objective.problem.power, panel.rests, 1)
            by_column[q:] += rest[:-1] @ np.append(-beta, 1.0)
        by_phi = []
        if objective.dispersed:
            own = np.bincount(panel.family[pairs.unit], integral.share * integral.scores[:, 0])
        for code in objective.dispersed:
            low, high = (panel.beside(code, beta, phi[code] * np.exp(t)) for t in (-_STEP, _STEP))
            by_phi.append(own[code] + (high - low) / (2 * _STEP))
        parts = [
            np.transpose(alpha).ravel(),
            by_column @ objective.frame.basis.jacobian[:-1, q:-1],
            integral.share @ by_root,
            by_phi,
            self.sizes - len(panel.count) * self.estimates.share if pairs.chance is None else [],
        ]
        return self._pull - 2 * np.concatenate(parts)

    @cached_property
    def moments(self) -> Moments:
        return self.integral.moments(self.objective.frame.like)

    @cached_property
    def _forms(self) -> Forms:
        return gather_evidence(self.moments, self.objective.frame.basis).forms

    def information(self, *, conditional: bool = False) -> np.ndarray:
        """Return the information that the working response gives, were the labels known.

        It has a block for alpha and beta, and one for each other kind of parameter. `conditional`
        takes the random effects as known too.
        """
        objective, pairs, ends = self.objective, self.objective.problem.pairs, self.objective.ends
        (n_components, q), n_units = objective.shape, len(self._panel.count)
        factor = self.estimates.working(objective.frame.basis).factor
        weighted = self._forms.weigh(factor * (not conditional))
        flat = weighted.units[:, :-1].reshape(-1, n_units)
        sums = [
            np.bincount(pairs.component, self.integral.share * each[pairs.unit], n_components)
            for each in flat
        ]
        blocks, matrix = np.transpose(sums).reshape(n_components, q, -1), _PRIOR * np.eye(ends[-1])
        places, beta = np.arange(ends[0]).reshape(n_components, q), slice(ends[0], ends[1])
        matrix[places[:, :, None], places[:, None]] += blocks[:, :, :q]
        matrix[: ends[0], beta] = blocks[:, :, q:].reshape(ends[0], -1)
        matrix[beta, : ends[0]] = matrix[: ends[0], beta].T
        matrix[beta, beta] += weighted.pooled[:-1, :-1]

        # As `factor_metric` has it, for a triangle.
        precision, (a, b) = weighted.precision.mean(axis=2), objective.lower
        reliability = factor.T @ precision @ factor + np.eye(q) / np.sqrt(n_units)
        root = slice(ends[1], ends[2])
        matrix[root, root] += 2 * n_units * precision[np.ix_(a, a)] * reliability[np.ix_(b, b)]
        rest = [self._phi_information(code) for code in objective.dispersed]
        if pairs.chance is None:
            rest += [*(self.sizes + n_units * self.estimates.share + 0.1) / 2]
        matrix[ends[2] :, ends[2] :] += np.diag(rest)
        return matrix

    def _phi_information(self, code: int) -> float:
        panel, held = self._panel, self._panel.held
        own, total = panel.family[held.unit] == code, 0.0
        if code == GAUSSIAN:
            total = np.count_nonzero(own) / 2
        elif own.any():  # the share of the variance that phi gives is expit(log(mean phi))
            eta = held.at(self.integral.centre)[0][own] + np.log(self.estimates.phi[code])
            total = held.values[1, own] @ expit(eta) ** 2 / 2
        # As phi nears 0 the likelihood is linear in it, and so bends in its logarithm by its slope.
        slope = self.gradient[self.objective.ends[2] + self.objective.dispersed.index(code)] / 2
        return total + abs(slope) - (panel.condensed.exact[code, 2] if panel.condensed else 0.0)

    def separated(self, ranges: np.ndarray) -> np.ndarray:
        """Mark (S q + p,) the coefficients that the rows bound on one side only.

        `ranges` (q + p,) are those of the columns.
        """
        frame, (n_subgroups, q) = self.objective.frame, self.objective.shape
        size, constant = self.objective.ends[1], frame.like.columns[:-1] < 0
        steps = frame.basis.errors(directions(self.information(conditional=True)[:size, :size]))
        # A column's variance times that of its coefficient in a plain fit is its collinearity.
        variance = np.sum(np.linalg.inv(frame.basis.matrix)[:, :-1] ** 2, axis=0)
        reach = np.where(constant, 1.0, ranges**2 / variance)
        reach /= np.sum(frame.basis.jacobian[:-1, :-1] ** 2, axis=1)
        reach = np.append(np.tile(reach[:q], n_subgroups), reach[q:])
        return np.sum(steps**2, axis=1) * reach > _RUNAWAY**2

    def metric(self) -> np.ndarray:
        frame, (n_components, q), metric = self.objective.frame, self.objective.shape, self._metric
        if frame.tied is None:
            return metric
        # Every step of the climb is in the range of its metric.
        gaps = np.kron(
            np.diff(np.eye(n_components), axis=0), frame.tied @ frame.basis.jacobian[:q, :q]
        )
        across = gaps @ metric[: n_components * q]
        return metric - across.T @ np.linalg.solve(across[:, : n_components * q] @ gaps.T, across)

    @cached_property
    def _metric(self) -> np.ndarray:
        """Return the inverse of `information`, less what unknown labels lose of it."""
        objective, n_components = self.objective, self.objective.shape[0]
        root = directions(self.information())
        if objective.problem.pairs.chance is not None or n_components == 1:
            return root @ root.T / 2
        share, ends = self.integral.membership().T, objective.ends
        by_alpha, by_root = (each.reshape(*share.shape, -1) for each in self._pair_scores)
        missing, every = np.zeros_like(root), np.eye(n_components)
        unsure = np.flatnonzero(share.max(axis=1) < 1 - 1e-4)
        for units in np.array_split(
            unsure, 1 + len(unsure) * len(root) * n_components // (1 << 18)
        ):
            scores = np.zeros((len(units), n_components, len(root)))
            scores[..., : ends[0]] = (by_alpha[units, :, None] * every[:, :, None]).reshape(
                len(units), n_components, ends[0]
            )
            scores[..., ends[1] : ends[2]], scores[..., ends[3] :] = by_root[units], every
            scores -= share[units, None] @ scores
            flat = (np.sqrt(share[units, :, None]) * scores).reshape(-1, len(root))
            missing += flat.T @ flat
        lost, vectors = np.linalg.eigh(root.T @ missing @ root)
        root = root @ vectors / np.sqrt(np.maximum(np.abs(1 - lost), _LEAST_KNOWN))
        return root @ root.T / 2


def directions(information: np.ndarray) -> np.ndarray:
    """Return the upper triangular steps (D, D) that are each one standard error long."""
    rounding = np.diag(1e-13 * np.diag(information))
    return np.triu(np.linalg.inv(np.linalg.cholesky(information + rounding)).T)
