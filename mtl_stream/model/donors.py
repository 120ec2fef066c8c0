"""The units that a unit borrows from."""

from typing import Any

import numpy as np
import pandas as pd

from mtl_stream.columns.matching import find_units
from mtl_stream.errors import DataError, suggest
from mtl_stream.model.record import Model
from mtl_stream.model.remembering import remembering

# A unit's probabilities are rounded, so that the units that are sure of one subgroup share a list.
_DIGITS = 3
_KEPT_LISTS = 4  # each takes about 30 bytes for a donor
_SLIGHT = 1e-6  # of the largest share


def _lenders(fit: Model, own: tuple[float, ...]) -> tuple[np.ndarray, pd.Series]:
    """Return the places and weights of all who lend to a unit with the probabilities `own`."""
    units = fit.solution.units
    membership = units.membership(fit.n_subgroups)
    lent = np.array(own) / np.maximum(membership @ units.information, 1e-300)
    weights = lent @ membership * units.information
    places = np.flatnonzero(weights > _SLIGHT * weights.max())
    places = places[np.argsort(-weights[places], kind="stable")]
    return places, pd.Series(weights[places], fit.units[places])


_kept_lenders = remembering(_lenders, _KEPT_LISTS)


def donors(fit: Model, unit: Any) -> pd.Series:
    """Return the units that `unit` borrows from, with each one's share of what it borrows.

    >>> print(fit.donors(7).sum().round(6))
    1.0
    """
    wanted = pd.MultiIndex.from_tuples([unit if isinstance(unit, tuple) else (unit,)])
    if wanted.nlevels != fit.units.nlevels or (place := find_units(fit.units, wanted)[0]) < 0:
        hint = suggest(str(unit), map(str, fit.units[:10_000]))
        raise DataError(f"The fit has no unit {unit!r}. {hint}")
    units = fit.solution.units
    if units.probabilities is None:
        own = 1.0 * (np.arange(fit.n_subgroups) == units.labels[place])
    else:
        own = units.probabilities[place].round(_DIGITS)
    places, weights = _kept_lenders(fit, tuple(own))
    [itself] = np.flatnonzero(places == place).tolist() or [len(places)]
    # Slices spare a copy of text ids, which `drop` and `delete` would make.
    others = weights.index[:itself].append(weights.index[itself + 1 :])
    shares = np.delete(weights.to_numpy(), slice(itself, itself + 1))
    shares /= shares.sum()
    return pd.Series(shares, others, name="share", copy=False)
