"""The fusion penalties p(t; lam) on the distance t between two units' coefficients."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Shrinkage(NamedTuple):
    """A proximal step: v becomes `gain * ST(v, cut)`, with ST(v, a) = max(0, 1 - a / |v|) v.

    The near pair of values holds for |v| up to `near`, the far pair up to `far`, and beyond
    that v is left alone.
    """

    near: float
    near_cut: float
    near_gain: float
    far: float
    far_cut: float = 0.0
    far_gain: float = 1.0


class Penalty(NamedTuple):
    """A penalty that is flat from t = gamma lam."""

    gamma: float
    # From (lam, rho, gamma) to the minimiser of p(|d|) + rho / 2 |d - v|^2, as a function of v.
    shrinkage: Callable[[float, float, float], Shrinkage]


def _l1(lam: float, rho: float, gamma: float) -> Shrinkage:
    """lam t."""
    return Shrinkage(np.inf, lam / rho, 1.0, np.inf)


def _mcp(lam: float, rho: float, gamma: float) -> Shrinkage:
    """The minimax concave penalty: lam t - t^2 / (2 gamma)."""
    return Shrinkage(gamma * lam, lam / rho, 1 / (1 - 1 / (gamma * rho)), gamma * lam)


def _scad(lam: float, rho: float, gamma: float) -> Shrinkage:
    """The smoothly clipped absolute deviation: lam t - (t - lam)_+^2 / (2 (gamma - 1))."""
    flat, bend = gamma * lam, (gamma - 1) * rho
    return Shrinkage(lam + lam / rho, lam / rho, 1.0, flat, flat / bend, 1 / (1 - 1 / bend))


def _tlp(lam: float, rho: float, gamma: float) -> Shrinkage:
    """The truncated lasso: lam min(t, gamma lam)."""
    edge = gamma * lam + lam / (2 * rho)
    return Shrinkage(edge, lam / rho, 1.0, edge)


PENALTIES = {
    "mcp": Penalty(3.7, _mcp),
    "scad": Penalty(3.7, _scad),
    "tlp": Penalty(1.85, _tlp),
    "l1": Penalty(np.inf, _l1),
}
