"""Carrying a fit over to rows that it has not seen: new units, and held-out scores."""

from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mtl_stream.errors import DataError, ModelError, check_options
from mtl_stream.formula.matching import find_units
from mtl_stream.fusion.solution import Solution, Units
from mtl_stream.mixed.forms import Forms, build_forms
from mtl_stream.mixed.gls import dense
from mtl_stream.mixed.scoring import predictive_score
from mtl_stream.summaries.aligned import aligned_moments
from mtl_stream.summaries.combine import unite
from mtl_stream.summaries.merge import unite_grids
from mtl_stream.summaries.summaries import Summaries

if TYPE_CHECKING:
    from mtl_stream.results.fit import Fit


def _summaries(fit: "Fit", data: Any, options: dict[str, Any]) -> Summaries:
    if isinstance(data, Summaries):
        return data
    from mtl_stream.streaming.summarize import summarize

    check_options(options, "Reading other rows", summarize)
    options = {"weights": fit.design.weights} | options
    return summarize(data, fit.formula, **options)


def place_units(fit: "Fit", data: Any, options: dict[str, Any]) -> tuple[Summaries, Units]:
    """Return the summaries of new units, and what `fit` says of them."""
    summaries = _summaries(fit, data, options)
    forms, _ = build_forms(aligned_moments(summaries, fit.design), fit.solution.basis)
    return summaries, fit.solution.place(forms)


def with_units(
    fit: "Fit", summaries: Summaries, new: Units, families: np.ndarray | None = None
) -> "Fit":
    if (known := find_units(fit.units, summaries.units) >= 0).any():
        raise DataError(
            f"Unit {summaries.units[known].tolist()[0]!r} is in the fit already. To add rows to "
            "a unit, fit again on all of them."
        )
    old = replace(fit.solution.units, probabilities=fit.membership.to_numpy())
    joined = {
        field.name: np.concatenate([getattr(old, field.name), getattr(new, field.name)])
        for field in fields(Units)
    }
    units, places = unite([fit.units, summaries.units])
    # The new units took no part in the estimates, so they lend nothing.
    joined["information"][fit.n_units :] = 0.0
    return replace(
        fit,
        solution=replace(fit.solution, units=Units(**joined)),
        units=units[np.concatenate(places)],
        grid=unite_grids([fit.grid, summaries.grid]),
        n_dropped=fit.n_dropped + summaries.n_dropped,
        count=np.append(fit.count, summaries.count),
        unit_family=None if families is None else np.r_[fit.unit_family, families],
    )


def donors(fit: "Fit", place: int) -> pd.Series:
    units = fit.solution.units
    membership = units.membership(fit.n_subgroups)
    lent = dense(membership[:, [place]])[:, 0] / np.maximum(membership @ units.information, 1e-300)
    shares = pd.Series(lent @ membership * units.information, fit.units, name="share")
    shares = shares[np.arange(fit.n_units) != place]
    shares = shares[shares > 1e-6 * shares.max()]
    return (shares / shares.sum()).sort_values(ascending=False, kind="stable")


def held_out(solution: Solution, places: np.ndarray, forms: Forms) -> tuple[np.ndarray, float]:
    """Return each unit's log density, and the squared error of other rows, in working coordinates.

    `places` (m,) is the position of each of their units in the fit, or -1 for a new unit.
    """
    population, units, seen = solution.population, solution.units, places >= 0
    membership = dense(units.membership(len(population.alpha))[:, places]).T
    membership = np.where(seen[:, None], membership, population.share)
    centre = membership @ population.alpha
    theta = np.where(seen[:, None], units.theta[places], centre)
    borrowed = np.where(seen[:, None, None], units.borrowed[places], np.eye(forms.q))
    means = theta[:, None] + (population.alpha - centre[:, None]) @ borrowed.mT
    return predictive_score(
        forms, population.beta, population.sigma2, membership, means, borrowed @ population.psi
    )


def score(fit: "Fit", data: Any, options: dict[str, Any]) -> pd.Series:
    if fit.family != "gaussian":
        raise ModelError("score needs a Gaussian fit. For other families, score fit.predict(data).")
    summaries, basis = _summaries(fit, data, options), fit.solution.basis
    moments = aligned_moments(summaries, fit.design)
    forms, _ = build_forms(moments, basis)
    density, squares = held_out(fit.solution, find_units(fit.units, summaries.units), forms)
    return pd.Series(
        {
            "rmse": np.sqrt(squares / moments.weight.sum()) / basis.y_scale,
            "log_density": (density.sum() + moments.log_weight / 2) / forms.n_rows
            + np.log(basis.y_scale),
        }
    )
