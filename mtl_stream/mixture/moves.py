"""Ways from a fitted mixture to a start with one subgroup fewer or more."""

from dataclasses import replace

import numpy as np
from scipy.special import xlogy

from mtl_stream.mixed.basis import square_root
from mtl_stream.mixture.likelihood import Likelihood, Mixture, posterior

_OUTLIERS = 300  # units that are tried as sites, at a cost that grows as their square


def merge(fitted: Likelihood, *, tries: int = 1, must: int | None = None) -> Mixture:
    """Join the two subgroups that the likelihood misses least, one of them `must` if given.

    Psi takes up the distance between them. The pairs are ranked by what that costs where labels
    are certain, and the first `tries` by the likelihood itself.
    """
    mixture, n_units = fitted.mixture, fitted.forms.n_units
    first, second = np.nonzero(np.arange(mixture.n_subgroups)[:, None] < range(len(fitted.size)))
    one, other = fitted.size[first] + 1e-9, fitted.size[second] + 1e-9
    both = one + other
    gap = mixture.alpha[first] - mixture.alpha[second]
    growth = one * other / both / n_units / mixture.sigma2
    distance = ((gap @ fitted.mean_precision) * gap).sum(axis=1)
    # Overlapping subgroups pay little for their labels, so little is saved by joining them.
    apart = 1 - np.exp(-distance / mixture.sigma2 / 5)
    saved = -2 * apart * (xlogy(one, one / both) + xlogy(other, other / both))
    cost = n_units * np.log1p(growth * distance) - saved
    if must is not None:
        cost[(first != must) & (second != must)] = np.inf
        if mixture.tail:
            # Its units become outliers, which move neither their new subgroup nor Psi.
            growth, gap = 0 * growth, gap * ((first == must) * both / other)[:, None]

    def joined(pair: int) -> Mixture:
        kept, lost = first[pair], second[pair]
        alpha, share = mixture.alpha.copy(), mixture.share.copy()
        alpha[kept] -= gap[pair] * other[pair] / both[pair]
        share[kept] += share[lost]
        rest = np.arange(len(share)) != lost
        factor = mixture.factor
        if fitted.known.root is None:
            factor = square_root(factor @ factor.T + growth[pair] * np.outer(gap[pair], gap[pair]))
        return replace(mixture, alpha=alpha[rest], share=share[rest], factor=factor)

    starts = [joined(pair) for pair in np.argsort(cost)[:tries] if np.isfinite(cost[pair])]
    if len(starts) == 1:
        return starts[0]
    return min(starts, key=lambda start: Likelihood(fitted.forms, fitted.known, start).deviance)


def split(fitted: Likelihood) -> Mixture:
    """Cut in two the subgroup that most exceeds the common Psi, along that direction."""
    mixture = fitted.mixture
    values, vectors = np.linalg.eigh(fitted.precision + fitted.mean_precision)
    root = vectors / np.sqrt(values)[:, None]
    excess, directions = np.linalg.eigh(
        root.mT @ (fitted.outer / mixture.sigma2 - fitted.precision) @ root
    )
    chosen = int(np.argmax(excess[:, -1] * np.sqrt(fitted.size)))
    length = np.sqrt((fitted.size[chosen] + 1) * mixture.sigma2 * max(excess[chosen, -1], 0.4))
    step = length * root[chosen] @ directions[chosen, :, -1]
    alpha = np.vstack([mixture.alpha, mixture.alpha[chosen] + step])
    alpha[chosen] -= step
    share = np.append(mixture.share, mixture.share[chosen] / 2)
    share[chosen] /= 2
    return replace(mixture, alpha=alpha, share=share)


def birth(fitted: Likelihood, price: float = np.inf, most: int = 1) -> Mixture:
    """Add a component where the worst explained units crowd together.

    Up to `most` in all are added, for as long as the next would gain `price` in the deviance.
    """
    forms, mixture = fitted.forms, fitted.mixture
    found = posterior(forms, mixture)
    count = min(_OUTLIERS, forms.n_units // 4 + 1)
    worst = np.sort(np.argpartition(found.log_density, count - 1)[:count])
    weighted = forms.take(worst).weigh(mixture.factor)
    precision = weighted.precision.transpose(2, 0, 1)
    sites = weighted.own_estimates(mixture.alpha.T @ found.membership[:, worst], mixture.beta, 0.01)

    # The gain in log-likelihood, were each site in turn a subgroup of a few units.
    gaps = sites[None] - sites[:, None]
    distance = ((gaps @ precision) * gaps).sum(axis=2) / mixture.sigma2
    cost = distance
    if mixture.tail:
        cost = (1 / mixture.tail + forms.rank[worst, None]) * np.log1p(mixture.tail * distance)
    odds = -cost / 2 - found.log_density[worst, None] + np.log(2 / forms.n_units)
    chosen: list[int] = []
    sizes = []
    while len(chosen) < most:
        gains = np.logaddexp(0.0, odds)
        site = int(np.argmax(gains.sum(axis=0)))
        if chosen and 2 * gains[:, site].sum() < price:
            break
        chosen.append(site)
        sizes.append(max(np.exp(odds[:, site] - gains[:, site]).sum(), 1.0))
        odds = odds - gains[:, site, None]
    share = np.array(sizes) / max(forms.n_units, 2 * sum(sizes))
    return replace(
        mixture,
        alpha=np.vstack([mixture.alpha, sites[chosen]]),
        share=np.append(mixture.share * (1 - share.sum()), share),
    )


def inside(start: Mixture, fitted: Likelihood) -> Mixture:
    """Move Psi off the boundary, from where its gradient cannot be seen."""
    floor = 0.01 * np.linalg.inv(fitted.mean_precision)
    return replace(start, factor=square_root(start.factor @ start.factor.T + floor))
