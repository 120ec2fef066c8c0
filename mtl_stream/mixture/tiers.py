"""A number of subgroups that the user asks for, where the units hold fewer."""

import numpy as np

from mtl_stream.mixed.effects import unit_effects
from mtl_stream.mixed.forms import Forms
from mtl_stream.mixture.likelihood import Mixture

_STEPS = 30


def cut_tiers(forms: Forms, mixture: Mixture, membership: np.ndarray) -> np.ndarray:
    """Return (M,) labels of as many tiers as the mixture has components, by k-means.

    Distance is the effect on the response. The tiers start equal, along the widest direction.
    """
    forms, n_tiers = mixture.sees(forms), mixture.n_subgroups
    floor = 0.01 * np.eye(forms.q) / np.sqrt(mixture.sigma2)  # keeps units apart where Psi is zero
    factor = np.linalg.cholesky(mixture.factor @ mixture.factor.T + floor @ floor)
    points = unit_effects(forms, membership, mixture.alpha, mixture.beta, factor).theta
    points = points - points.mean(axis=0)
    widest = np.linalg.eigh(points.T @ points)[1][:, -1]
    ranks = np.argsort(np.argsort(points @ (widest * np.sign(widest.sum() or 1)), kind="stable"))
    labels = ranks * n_tiers // len(points)
    for _ in range(_STEPS):
        sums = np.stack([np.bincount(labels, column) for column in points.T], axis=1)
        means = sums / np.bincount(labels)[:, None]
        nearest = (points @ means.T - (means**2).sum(axis=1) / 2).argmax(axis=1)
        if (nearest == labels).all() or not np.bincount(nearest, minlength=n_tiers).all():
            break
        labels = nearest
    return labels
