"""What a unit's quadratic form misses of its likelihood, at each of its possible subgroups.

A form ignores the likelihood's skew. For units with few events that would tilt their membership,
and over many of them it can pass for a subgroup. So the rows give the log-likelihood over each
subgroup's posterior, and its excess over the form's goes into the mixture.
"""

from dataclasses import replace

import numpy as np
from scipy.special import logsumexp

from mtl_stream.glm.belief import Alternatives, Belief
from mtl_stream.mixed.basis import Basis
from mtl_stream.mixed.effects import unit_effects
from mtl_stream.mixed.forms import Forms
from mtl_stream.mixture.likelihood import Mixture, posterior

_UNLIKELY = 1e-4
# An excess is measured at one place and holds only near it. A large one would lure the fit away.
_TRUSTED = 3.0


class Probe:
    """The posterior of theta for each possible pair of unit and subgroup.

    With one node, the excess is averaged over the posterior, which gives the variational lower
    bound. With more, it is integrated by Gauss-Hermite quadrature along the unit's mean z, where
    the skew lies. Without `all_units`, units that have one possible subgroup are left out.
    """

    def __init__(
        self, forms: Forms, basis: Basis, mixture: Mixture, *, all_units: bool, n_nodes: int = 1
    ) -> None:
        self.mixture, q = mixture, forms.q
        membership = posterior(forms, mixture).membership.T
        possible = membership > _UNLIKELY
        self._unlikely = ~possible.T
        if not all_units:
            possible &= possible.sum(axis=1, keepdims=True) > 1
        self.unit, self.subgroup = np.nonzero(possible)
        self._membership = membership.T

        factor = mixture.factor / np.sqrt(1 - 2 * mixture.tail)
        about_zero = unit_effects(forms, np.ones((1, 1)), np.zeros((1, q)), mixture.beta, factor)
        borrowed, pulled, relative = about_zero.borrowed, about_zero.theta, factor @ factor.T
        means = np.einsum("nab,nb->na", borrowed[self.unit], mixture.alpha[self.subgroup])
        self._covariance = mixture.sigma2 * borrowed @ relative

        nodes, weights = np.polynomial.hermite_e.hermegauss(n_nodes)
        along = np.einsum("mab,bm->ma", self._covariance, forms.rows[0, :q]) * (n_nodes > 1)
        along /= np.sqrt(np.maximum(np.einsum("ma,am->m", along, forms.rows[0, :q]), 1e-100))[
            :, None
        ]
        self._covariance -= along[:, :, None] * along[:, None, :]
        self._weights = weights / weights.sum()
        self._theta = (means + pulled[self.unit])[:, None] + nodes[:, None] * along[self.unit, None]
        self.alternatives = Alternatives(
            Belief.of(basis, np.zeros_like(pulled), mixture.beta, self._covariance),
            n_nodes * np.searchsorted(self.unit, np.arange(forms.n_units + 1)),
            self._theta.reshape(-1, q) @ basis.matrix[:q, :q].T / basis.y_scale,
        )

    def corrected(
        self, forms: Forms, logliks: np.ndarray, dispersion: np.ndarray, trusted: float = _TRUSTED
    ) -> Forms:
        """Return `forms` with the excess over their own of the `logliks` at the alternatives.

        Those are first divided by `dispersion` (M,), as the forms are.
        """
        q, mixture, rows = forms.q, self.mixture, forms.rows.transpose(2, 0, 1)
        targets = (rows[:, :, q:] @ np.append(-mixture.beta, 1.0))[self.unit]
        squares = ((targets[:, None] - self._theta @ rows[self.unit, :, :q].mT) ** 2).sum(axis=2)
        squares += ((rows[:, :, :q] @ self._covariance) * rows[:, :, :q]).sum(axis=(1, 2))[
            self.unit, None
        ]
        at_nodes = logliks.reshape(squares.shape) / dispersion[self.unit, None]
        excess = logsumexp(at_nodes + squares / (2 * mixture.sigma2), axis=1, b=self._weights)

        chance = self._membership[self.subgroup, self.unit]
        total = np.bincount(self.unit, chance, forms.n_units)
        usual = np.bincount(self.unit, chance * excess, forms.n_units) / np.maximum(total, 0.5)
        table = np.tile(usual, (mixture.n_subgroups, 1))
        table[self.subgroup, self.unit] += np.minimum(excess - usual[self.unit], trusted)

        # A form says little far from where it was made, so it may not revive an unlikely subgroup.
        now = posterior(replace(forms, excess=table), mixture).membership + 1e-300
        odds = np.log(now) - np.log(now.sum(axis=0, where=~self._unlikely))
        table -= self._unlikely * np.maximum(odds - np.log(self._membership + 1e-300), 0.0)
        return replace(forms, excess=table)

    def loglik(self, forms: Forms, logliks: np.ndarray, dispersion: np.ndarray) -> float:
        """Return the mixture's log-likelihood, for a probe of all units."""
        forms = self.corrected(forms, logliks, dispersion, trusted=np.inf)
        return (
            -posterior(replace(forms, within=0 * forms.within, n_rows=0.0), self.mixture).deviance
            / 2
        )
