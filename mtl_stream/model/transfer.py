"""Carrying a fit over to other units and rows: new units and held-out scores."""

from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import logsumexp

from mtl_stream.columns.matching import find_units
from mtl_stream.columns.uniting import appended
from mtl_stream.errors import DataError, ModelError
from mtl_stream.mixed.evidence import Evidence, gather_evidence
from mtl_stream.mixed.gls import dense
from mtl_stream.mixed.noise import log_density
from mtl_stream.model.further import net_moments
from mtl_stream.model.record import Model, Sample
from mtl_stream.model.solution import Solution, Units
from mtl_stream.model.unit_features import by_ids, rows_of
from mtl_stream.summaries.census import add_losses
from mtl_stream.summaries.merge import unite_grids
from mtl_stream.summaries.summaries import Summaries


def features_of(fit: Model, table: Any) -> pd.DataFrame | None:
    """Return, by unit, a table of the features that the fit knows."""
    if table is None:
        return None
    if fit.coding is None:
        raise ModelError("unit_features needs a fit that was given some. Fit again with them.")
    return by_ids(table, fit.design.units, "unit_features")


def add_units(
    fit: Model, sample: Sample, new: Units, features: pd.DataFrame | None = None
) -> Model:
    """Return the fit with the units of `sample`. With a time, it may have had some of them."""
    if features is not None and fit.coding:
        rows, notes = rows_of(features, sample.units, "unit_features", spare=False)
        new = fit.solution.informed(new, fit.coding.matrix(rows))
        fit = replace(fit, cautions=[*fit.cautions, *notes])
    places = find_units(fit.units, sample.units)
    if (known := places >= 0).any() and not fit.time:
        raise DataError(
            f"Unit {sample.units[known].tolist()[0]!r} is in the fit already. To add rows to "
            "a unit, fit again on all of them, or give the fit a time."
        )
    old = fit.solution.units
    old = replace(old, probabilities=dense(old.membership(fit.n_subgroups)).T)
    # The new rows took no part in the estimates, so they lend nothing.
    new = replace(new, information=old.information[places] * known)
    if old.carried is not None:
        usual = old.carried.mean(axis=0)
        new = replace(new, carried=np.where(known[:, None, None], old.carried[places], usual))

    def join(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        joined = np.concatenate([ours, theirs[~known]])
        joined[places[known]] = theirs[known]
        return joined

    joined: dict[str, Any] = {
        field.name: join(getattr(old, field.name), getattr(new, field.name))
        for field in fields(Units)
        if getattr(new, field.name) is not None
    }
    units = appended(fit.units, sample.units[~known])
    return replace(
        fit,
        solution=replace(fit.solution, units=replace(old, **joined)),
        units=units,
        grid=unite_grids([fit.grid, sample.grid]),
        losses=add_losses([fit.losses, sample.losses], units),
        count=join(fit.count, sample.count + fit.count[places] * known),
        unit_family=None if fit.unit_family is None else np.r_[fit.unit_family, sample.unit_family],
    )


def expectations(solution: Solution, places: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return what a fit expects of m units' working theta: a mixture of K normals for each.

    These are its shares (m, K), means (m, K, q) and covariance (m, q, q). `places` (m,) is the
    position of each unit in the fit, or -1 for a new unit.
    """
    units, components, seen = solution.units, solution.components, places >= 0
    membership = dense(units.within(len(components.alpha))[:, places]).T
    membership = np.where(seen[:, None], membership, components.share)
    centre = membership @ components.alpha
    theta = np.where(seen[:, None], units.theta[places], centre)
    borrowed = np.where(seen[:, None, None], units.borrowed[places], np.eye(solution.basis.q))
    means = theta[:, None] + (components.alpha - centre[:, None]) @ borrowed.mT
    doubt = borrowed @ components.psi + seen[:, None, None] * solution.outlier_noise()[places]
    return membership, means, doubt


def _held_out(
    solution: Solution, places: np.ndarray, evidence: Evidence
) -> tuple[np.ndarray, float]:
    """Return each unit's log density, and the squared error of other rows, in working terms."""
    population, units = solution.population, solution.units
    forms, seen = evidence.forms, places >= 0
    membership, means, doubt = expectations(solution, places)

    # What the unit's own theta cannot explain is Student's, and tells more of its variance.
    q, sigma2, dof = forms.q, population.sigma2, evidence.within_dof
    ratio = np.where(seen, units.noise[places], population.noise.scale)
    df = np.where(seen, units.noise_df[places], population.noise.df)
    squares = evidence.within_squares(population.beta) / sigma2
    density = log_density(squares, dof, ratio, df) - evidence.count * np.log(sigma2) / 2
    ratio = ratio + (squares - dof * ratio) / (df + dof)

    # In each component, its theta is normal about `means` (m, K, q).
    rows = forms.rows.transpose(2, 0, 1)
    offsets = rows[:, :, q:] @ np.append(-population.beta, 1.0)
    errors = offsets[:, :, None] - rows[:, :, :q] @ means.mT
    variance = sigma2 * ratio[:, None, None]
    spread = np.eye(q) + rows[:, :, :q] @ doubt @ rows[:, :, :q].mT / variance
    distance = (errors * np.linalg.solve(spread, errors) / variance).sum(axis=1)
    density += logsumexp(-distance / 2, b=membership, axis=1) - np.linalg.slogdet(spread)[1] / 2
    density -= forms.rank * np.log(2 * np.pi * ratio) / 2
    return density, float(sigma2 * squares.sum() + np.sum((errors @ membership[:, :, None]) ** 2))


class HeldOut(NamedTuple):
    density: np.ndarray  # (m,) the log density of each unit's rows
    rmse: float
    new: list[str]  # random factors with new levels, whose effects count as zero

    def score(self, n_rows: int) -> pd.Series:
        # A new level's effect ties the units' rows together, so their densities do not add up.
        density = np.nan if self.new else self.density.sum() / n_rows
        return pd.Series({"rmse": self.rmse, "log_density": density})


def held_out(sample: Sample, solution: Solution, summaries: Summaries) -> HeldOut:
    basis, (moments, new) = solution.basis, net_moments(summaries, sample.design, solution.further)
    places = find_units(sample.units, summaries.units)
    density, squares = _held_out(solution, places, gather_evidence(moments, basis))
    density += summaries.count * np.log(basis.y_scale)
    if summaries.log_weight is not None:
        density += summaries.log_weight / 2
    return HeldOut(density, np.sqrt(squares / moments.weight.sum()) / basis.y_scale, new)
