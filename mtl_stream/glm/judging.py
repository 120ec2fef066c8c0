"""How well a fit predicts other rows: each unit's marginal likelihood, and the squared error.

A unit's density is that of its rows at one theta, which a pass gives exactly, times the mean of
the likelihood ratio over what the fit expects of its theta, which the panel gives.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import logsumexp

from mtl_stream.columns.blocks import Block
from mtl_stream.columns.matching import UnitFinder
from mtl_stream.families import FAMILIES
from mtl_stream.glm.climber import Climber
from mtl_stream.glm.estimates import Centre, Estimates
from mtl_stream.glm.integral import Integral, Pairs
from mtl_stream.glm.passes import RowModel
from mtl_stream.glm.placing import components_of
from mtl_stream.glm.response import by_family, log_density
from mtl_stream.model.solution import Solution
from mtl_stream.model.transfer import HeldOut, expectations
from mtl_stream.predict.predictor import Predictor

_MEANS = {family.code: family.mean for family in FAMILIES.values()}


def _measure(
    model: RowModel, at: Centre, predictor: Predictor | None, blocks: Iterator[Block]
) -> np.ndarray:
    """Return (3, M) each unit's log-likelihood `at` a theta, its weight, and its squared error."""
    assert model.units is not None
    finder, sums = UnitFinder(model.units), np.zeros((3, len(model.units)))
    for rows in model.reader().usable(blocks):
        block = model.block(rows, finder)
        (y, weight, _), (eta, _) = block.values, block.at(at)
        predicted = predictor.linear(rows.block) if predictor else None
        for code, own in by_family(model.family, block.unit):
            with np.errstate(over="ignore"):
                found = [
                    log_density(code, at.phi[code], eta[own], y[own], weight[own]),
                    weight[own],
                ]
                if predicted:
                    errors = y[own] - _MEANS[code](*(each[own] for each in predicted))
                    found.append(weight[own] * errors**2)
            for total, values in zip(sums, found, strict=False):
                np.add.at(total, block.unit[own], values)
    return sums


def _logliks(climber: Climber, at: Centre, means: np.ndarray, roots: np.ndarray) -> np.ndarray:
    """Return (M,) the panel's log-likelihoods, where each unit's theta has a normal of its own."""
    rows, (n_units, q) = climber.panel.rows, means.shape
    z, columns = rows.columns[:q], rows.columns.copy()
    for a in range(q):
        columns[a] = np.einsum("bn,nb->n", z, roots[rows.unit, :, a])
    offset = rows.offset + np.einsum("bn,nb->n", z, means[rows.unit])
    panel = replace(climber.panel, rows=rows._replace(columns=columns, offset=offset))
    problem = replace(climber.problem(Pairs.every(n_units, 1)), panel=panel)
    standard = Estimates(np.zeros((1, q)), at.beta, np.ones(1), np.eye(q), at.phi)
    return Integral(problem, standard).logliks


def judge(
    climber: Climber,
    solution: Solution,
    places: np.ndarray,
    phi: np.ndarray,
    predictor: Predictor | None,
) -> tuple[HeldOut, str]:
    """Return how the panel's rows are predicted, and the iteration that did not converge, if any.

    `places` (M,) are those of its units in the fit, or -1. Only a `predictor` gives an rmse.
    """
    basis, estimates = solution.basis, Estimates.of(components_of(solution), solution.basis, phi)
    pairs = Pairs.every(len(places), len(estimates.alpha))
    found, unconverged = climber.follow(lambda: Integral(climber.problem(pairs), estimates))

    at, (shares, means, doubt) = found.centre, expectations(solution, places)
    values, vectors = np.linalg.eigh((doubt + doubt.mT) / 2)
    roots = basis.jacobian[: basis.q, : basis.q] @ vectors * np.sqrt(values.clip(0))[:, None]
    means = basis.theta(means, solution.population.beta)
    logliks = [_logliks(climber, at, each, roots) for each in means.swapaxes(0, 1)]
    ratio = logsumexp(logliks, b=shares.T, axis=0) - _logliks(climber, at, at.theta, 0 * roots)

    density, weight, squares = climber.passes.run(_measure, partial(np.sum, axis=0), at, predictor)
    rmse = float(np.sqrt(squares.sum() / weight.sum())) if predictor else np.nan
    return HeldOut(density + ratio, rmse, []), unconverged
