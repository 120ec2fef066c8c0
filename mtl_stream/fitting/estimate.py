"""From a grouping to estimates with their covariance."""

from dataclasses import replace
from typing import TypeAlias

import numpy as np

from mtl_stream.mixed.effects import Effects, unit_effects
from mtl_stream.mixed.evidence import Evidence
from mtl_stream.mixed.gls import Membership, dense, indicator
from mtl_stream.mixed.reml import Known, fit_mixed
from mtl_stream.mixture.likelihood import Mixture, posterior
from mtl_stream.mixture.uncertainty import label_covariance
from mtl_stream.model.solution import Population, Solution, Units

# Each unit's subgroup: (M,) certain labels from 0 to S - 1, or a mixture that gives probabilities.
Grouping: TypeAlias = np.ndarray | Mixture


def estimate(evidence: Evidence, known: Known, grouping: Grouping) -> Solution:
    """Fit the mixed model given each unit's membership. Subgroup 0 is the largest.

    Where membership is certain this is the oracle estimator, whatever found the subgroups.
    """
    forms, mixture = evidence.forms, grouping if isinstance(grouping, Mixture) else None
    if not isinstance(grouping, Mixture):
        labels = np.argsort(_by_size(grouping, grouping.max() + 1))[grouping]
        membership, start = indicator(labels, labels.max() + 1), None
    else:
        found = posterior(forms, grouping)
        order = _by_size(found.membership.argmax(axis=0), grouping.n_subgroups)
        mixture = replace(grouping, alpha=grouping.alpha[order], share=grouping.share[order])
        found = replace(found, membership=found.membership[order])
        membership, labels = found.membership, found.membership.argmax(axis=0)
        start = mixture.factor / np.sqrt(1 - 2 * mixture.tail)

    fitted = fit_mixed(forms, membership, known, start=start)
    gls, sizes = fitted.gls, membership.sum(axis=1)
    covariance = fitted.sigma2 * gls.covariance()
    loglik = fitted.loglik(evidence.basis, forms.n_rows, evidence.log_weight)
    if mixture is not None:
        covariance += label_covariance(forms, known, mixture, found)
        loglik = forms.n_rows * np.log(evidence.basis.y_scale / np.sqrt(2 * np.pi))
        loglik += (evidence.log_weight - found.deviance) / 2

    effects = unit_effects(forms, membership, gls.alpha, gls.beta, fitted.factor)
    meat = _unit_spread(evidence, effects, membership, gls.alpha, gls.beta) / fitted.sigma2**2
    population = Population(
        alpha=gls.alpha,
        beta=gls.beta,
        share=sizes / forms.n_units,
        factor=fitted.factor,
        sigma2=float(fitted.sigma2),
        covariance=covariance,
        clustered=covariance @ meat @ covariance,
        blind=gls.blind,
        precision=effects.precision.mean(axis=2) / fitted.sigma2,
        df=_degrees_of_freedom(evidence, known, len(sizes)),
    )
    plain = Mixture(gls.alpha, gls.beta, population.share, fitted.factor, population.sigma2)
    return Solution(
        basis=evidence.basis,
        population=population,
        mixture=mixture or plain,
        units=Units.of(forms, population, effects, labels, membership if mixture else None),
        loglik=float(loglik),
        singular=fitted.singular,
        converged=fitted.converged,
    )


def _by_size(labels: np.ndarray, n_subgroups: int) -> np.ndarray:
    """Return the subgroups from largest to smallest; of two equals, the one met first."""
    first = np.full(n_subgroups, len(labels))
    first[labels[::-1]] = np.arange(len(labels))[::-1]
    return np.lexsort((first, -np.bincount(labels, minlength=n_subgroups)))


def _degrees_of_freedom(evidence: Evidence, known: Known, n_subgroups: int) -> np.ndarray:
    """Count units for a term that is estimated between units, and rows for one within them."""
    forms = evidence.forms
    rows = np.inf if known.sigma2 else max(forms.within_rows - forms.p, 1.0)
    rows_of = evidence.basis.jacobian[forms.q : -1, forms.q : -1]
    within = np.einsum("ja,ab,jb->j", rows_of, forms.within[:-1, :-1], rows_of)
    between = within < 0.5 * forms.n_rows * (rows_of**2).sum(axis=1)
    if known.root is not None or n_subgroups == forms.n_units:
        return np.full(forms.q + forms.p, rows)
    units = max(forms.n_units - n_subgroups - int(between.sum()), 1)
    return np.append(np.full(forms.q, units), np.where(between, units, rows)).astype(float)


def _unit_spread(
    evidence: Evidence,
    effects: Effects,
    membership: Membership,
    alpha: np.ndarray,
    beta: np.ndarray,
) -> np.ndarray:
    """Return (D, D) the sum over units of the outer product of each one's score, times sigma2^2.

    A subgroup's scores sum to zero, so those of its n units are scaled by sqrt(n / (n - 1)).
    """
    (n_subgroups, q), n_units = alpha.shape, evidence.forms.n_units
    common = evidence.global_scores(effects.theta, beta)
    sizes = membership.sum(axis=1)
    scale = np.sqrt(sizes / np.maximum(sizes - 1, 0.5))
    spread = np.zeros((alpha.size + len(beta),) * 2)
    step = max(64, (1 << 17) // len(spread))
    for start in range(0, n_units, step):
        units = slice(start, start + step)
        shares = dense(membership[:, units])
        precision = effects.precision[:, :, units]
        pulled = effects.score[:, units] + np.einsum("abm,bm->am", precision, alpha.T @ shares)
        scores = (pulled - np.tensordot(alpha, precision, 1)) * shares[:, None]
        scores = np.vstack([scores.reshape(n_subgroups * q, -1), common[units].T]) * (
            scale @ shares
        )
        spread += scores @ scores.T
    return spread
