"""What sets the subgroups apart: their coefficients, with a level in place of the intercept."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from mtl_stream.model.record import Model


def to_level(fit: Model) -> np.ndarray:
    """Return (q, q) the map that turns an intercept into the level at the features' mean.

    Where a feature's zero is far from its values, the intercept only mirrors the slope.
    """
    basis = fit.solution.basis
    change = np.eye(basis.q)
    if 0 <= basis.intercept < basis.q:
        change[basis.intercept] += (fit.means.overall if fit.means else basis.centre)[: basis.q]
        change[basis.intercept, basis.intercept] = 1.0
    return change


class Traits(NamedTuple):
    values: np.ndarray  # (S, q) the level is the departure from the average unit's
    average: np.ndarray  # (q,) over the units
    spread: np.ndarray  # (q,) the standard deviation of units about their subgroup
    # (S, q) the root mean square distance from the units of other subgroups, in standard
    # deviations of a unit's own estimate. It is 0 for a term that had no say or is not known.
    distance: np.ndarray


def traits(fit: Model) -> Traits:
    basis, population, change = fit.solution.basis, fit.solution.population, to_level(fit)
    values = fit.departures.theta(population.alpha) @ change.T
    unknown = fit.solution.unidentified()
    shares = population.share[:, None] * ~unknown
    average = (shares * values).sum(axis=0) / np.maximum(shares.sum(axis=0), 1e-300)
    if 0 <= basis.intercept < basis.q:
        values[:, basis.intercept] -= average[basis.intercept]
        average[basis.intercept] = 0.0
    spread, own = (
        np.maximum(np.diag(change @ basis.psi(each) @ change.T), 0)
        for each in (population.psi, np.linalg.pinv(population.precision, hermitian=True))
    )
    squares = shares * (values - average) ** 2
    others = np.maximum(shares.sum(axis=0) - shares, 1e-300)
    gaps = (squares.sum(axis=0) + shares.sum(axis=0) * (values - average) ** 2) / others
    terms = pd.Index(fit.design.heterogeneous)
    counts = ~unknown & terms.isin(fit.group_on or terms) & (others > 1e-300) & (own > 0)
    distance = np.sqrt(np.where(counts, gaps, 0) / np.where(own > 0, own, 1))
    return Traits(np.where(unknown, np.nan, values), average, np.sqrt(spread), distance)
