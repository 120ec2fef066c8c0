"""A number of subgroups that the user asks for, where the units hold fewer."""

from dataclasses import replace

import numpy as np

from mtl_stream.mixed.basis import square_root
from mtl_stream.mixed.effects import unit_effects
from mtl_stream.mixed.forms import Forms
from mtl_stream.mixed.gls import indicator
from mtl_stream.mixed.reml import Known, fit_mixed
from mtl_stream.mixture.likelihood import Mixture

_STEPS = 30  # of k-means, after which only units on a border still move
_APART = 1e-4  # a variance that keeps units apart where Psi is zero; the response's is 1


def cut_tiers(forms: Forms, mixture: Mixture, least: int) -> np.ndarray:
    """Return (M,) labels of as many tiers as the mixture has components, by k-means.

    Distance is the effect on the response. The tiers start equal, along the widest direction, and
    none gets fewer than `least` units.
    """
    forms, n_tiers = mixture.sees(forms), mixture.n_subgroups
    # Units shrink towards one mean. Towards the components', they would gather into false clumps.
    gaps = mixture.alpha - (mean := mixture.share @ mixture.alpha)
    between = (gaps.T * mixture.share) @ gaps + _APART * np.eye(forms.q)
    factor = square_root(mixture.factor @ mixture.factor.T + between / mixture.sigma2)
    whole = np.ones((1, forms.n_units))
    points = unit_effects(forms, whole, mean[None], mixture.beta, factor).theta
    points = points - points.mean(axis=0)
    widest = np.linalg.eigh(points.T @ points)[1][:, -1]
    ranks = np.argsort(np.argsort(points @ (widest * np.sign(widest.sum() or 1)), kind="stable"))
    labels = ranks * n_tiers // len(points)
    for _ in range(_STEPS):
        sums = np.stack([np.bincount(labels, column) for column in points.T], axis=1)
        means = sums / np.bincount(labels)[:, None]
        nearest = (points @ means.T - (means**2).sum(axis=1) / 2).argmax(axis=1)
        if (nearest == labels).all() or np.bincount(nearest, minlength=n_tiers).min() < least:
            break
        labels = nearest
    return labels


def tier_mixture(forms: Forms, mixture: Mixture, labels: np.ndarray) -> Mixture:
    """Return a component for each tier, in the view of `mixture`, by which to place new units."""
    membership = indicator(labels, mixture.n_subgroups)
    fitted = fit_mixed(mixture.sees(forms), membership, Known(sigma2=mixture.sigma2))
    alpha, beta, share = fitted.gls.alpha, fitted.gls.beta, np.bincount(labels) / len(labels)
    return replace(mixture, alpha=alpha, beta=beta, share=share, factor=fitted.factor, tail=0.0)
