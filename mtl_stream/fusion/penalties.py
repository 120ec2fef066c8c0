"""The fusion penalties p(t; lam) on the distance t between two units' coefficients."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mtl_stream.errors import ModelError, suggest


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


@dataclass(frozen=True)
class Penalty:
    """A penalty that is flat from t = gamma lam."""

    gamma: float

    def value(self, t: np.ndarray, lam: float) -> np.ndarray:
        raise NotImplementedError

    def shrinkage(self, lam: float, rho: float) -> Shrinkage:
        """Return the minimiser of p(|d|) + rho / 2 |d - v|^2 as a function of v."""
        raise NotImplementedError


class L1(Penalty):
    """lam t."""

    def value(self, t: np.ndarray, lam: float) -> np.ndarray:
        return lam * t

    def shrinkage(self, lam: float, rho: float) -> Shrinkage:
        return Shrinkage(np.inf, lam / rho, 1.0, np.inf)


class Mcp(Penalty):
    """The minimax concave penalty: lam t - t^2 / (2 gamma)."""

    def value(self, t: np.ndarray, lam: float) -> np.ndarray:
        t = np.minimum(t, self.gamma * lam)
        return lam * t - t**2 / (2 * self.gamma)

    def shrinkage(self, lam: float, rho: float) -> Shrinkage:
        flat = self.gamma * lam
        return Shrinkage(flat, lam / rho, 1 / (1 - 1 / (self.gamma * rho)), flat)


class Scad(Penalty):
    """The smoothly clipped absolute deviation: lam t - (t - lam)_+^2 / (2 (gamma - 1))."""

    def value(self, t: np.ndarray, lam: float) -> np.ndarray:
        t = np.minimum(t, self.gamma * lam)
        return lam * t - np.maximum(t - lam, 0.0) ** 2 / (2 * (self.gamma - 1))

    def shrinkage(self, lam: float, rho: float) -> Shrinkage:
        flat, bend = self.gamma * lam, (self.gamma - 1) * rho
        return Shrinkage(lam + lam / rho, lam / rho, 1.0, flat, flat / bend, 1 / (1 - 1 / bend))


class Tlp(Penalty):
    """The truncated lasso: lam min(t, gamma lam)."""

    def value(self, t: np.ndarray, lam: float) -> np.ndarray:
        return lam * np.minimum(t, self.gamma * lam)

    def shrinkage(self, lam: float, rho: float) -> Shrinkage:
        edge = self.gamma * lam + lam / (2 * rho)
        return Shrinkage(edge, lam / rho, 1.0, edge)


PENALTIES = {"mcp": Mcp(3.7), "scad": Scad(3.7), "tlp": Tlp(1.85), "l1": L1(np.inf)}


def get_penalty(name: str) -> Penalty:
    key = str(name).lower()
    if key not in PENALTIES:
        raise ModelError(f"There is no penalty {name!r}. {suggest(key, PENALTIES)}")
    return PENALTIES[key]
