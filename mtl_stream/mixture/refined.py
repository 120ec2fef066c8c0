"""The refined method: the fusion path proposes groupings, and the mixture settles them."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from mtl_stream.fusion.candidates import Candidates, FusionPath, Limits
from mtl_stream.fusion.penalties import Penalty
from mtl_stream.mixed.evidence import Evidence
from mtl_stream.mixed.forms import Forms
from mtl_stream.mixed.minimise import EXACT
from mtl_stream.mixed.reml import Known, first_guess
from mtl_stream.mixture import moves
from mtl_stream.mixture.joining import find_subgroups
from mtl_stream.mixture.likelihood import Likelihood, Mixture, maximise, posterior
from mtl_stream.mixture.proposals import NodePath, UnitEstimates, fuse_nodes
from mtl_stream.mixture.search import FIRST_TAIL, Search
from mtl_stream.mixture.view import choose_view, known_in, lift, look

# Groupings are proposed from this many units, then judged and improved on all of them.
_SAMPLE = 1500
# Subgroups in the first start and, at the least, in the second. Merging finds the answer from
# above far more surely than splitting does from below.
_FIRST_START, _SECOND_START = 36, 12
_STEPS = 2  # of the search on all units, between counts of the subgroups that it has found
MOST_SUBGROUPS = 100  # the search's matrices grow as the square, and its saddles as the cube


def refine(
    evidence: Evidence,
    known: Known,
    penalty: Penalty,
    limits: Limits,
    lam: float | None,
    grouping: np.ndarray,
    advance: Callable[[], None],
) -> Candidates[Mixture]:
    """Return the best mixture found for each number of components.

    `grouping` (q,) marks the heterogeneous terms that have a say. `advance` is called at each step.
    """
    view = choose_view(evidence.forms, evidence.basis, grouping)
    all_q, q = len(grouping), int(grouping.sum())
    forms, known = look(evidence.forms, view, q), known_in(known, view, all_q, q)
    change = _unsettled(forms)
    forms = forms.substitute(change)
    sample, size = forms, max(_SAMPLE, 30 * limits.fewest)
    if forms.n_units > 1.5 * size:
        sample = forms.take(np.sort(np.random.default_rng(0).choice(forms.n_units, size, False)))
    first = Search(
        sample, known, limits if sample is forms else replace(limits, min_size=1), advance
    )
    path = _propose(first, penalty, lam)

    whole = first
    if sample is not forms:
        whole = Search(forms, known, replace(first.limits, min_size=limits.min_size), advance)
        chosen = first.best.mixture.n_subgroups
        for size in sorted({1, chosen}):
            whole.climb(moves.inside(first.found[size].mixture, first.found[size]))
        if chosen not in whole.found:
            whole.descend(first.best.mixture, patience=2)
        # Tails too slight for the sample to show would otherwise cost several components.
        best = whole.best.mixture
        whole.climb(replace(best, tail=0.0 if best.tail else FIRST_TAIL))
        _seek_rare_subgroups(whole)

    scores = {size: first.criterion(fitted) for size, fitted in first.found.items()}
    along_path = [scores.get(step.n_subgroups, np.nan) for step in path.steps]
    allowed = {size: fit for size, fit in whole.found.items() if size >= whole.limits.fewest}
    beta = _restored(first.found[1].mixture, change, view).beta
    steps = [replace(step, theta=lift(step.theta, beta, view, all_q)) for step in path.steps]
    return Candidates(
        {size: _restored(fitted.mixture, change, view) for size, fitted in allowed.items()},
        {size: whole.criterion(fitted) for size, fitted in allowed.items()},
        FusionPath.of(steps, along_path, *steps[0].theta.shape),
    )


def polish(forms: Forms, known: Known, mixture: Mixture) -> tuple[Mixture, bool]:
    """Return the exact maximum near a mixture, and whether the climb to it converged."""
    known = known_in(known, mixture.view, forms.q, mixture.alpha.shape[1])
    change = _unsettled(forms := mixture.sees(forms))
    start = replace(mixture, beta=mixture.beta @ change[:-1, :-1])
    found = maximise(forms.substitute(change), known, start, tolerance=EXACT * forms.n_units)
    return _restored(found.point.mixture, change, mixture.view), found.converged


def _propose(search: Search, penalty: Penalty, lam: float | None) -> NodePath:
    """Fill `search` from the fusion path, and return the first path."""
    forms, limits = search.forms, search.limits
    factor, sigma2 = first_guess(forms, search.known)
    pooled = Mixture(np.zeros((1, forms.q)), forms.within_beta(1e-8)[0], np.ones(1), factor, sigma2)
    units = UnitEstimates(search.climb(pooled, 60))
    search.climb(replace(units.pooled, tail=FIRST_TAIL), 60)

    def descend(metric: np.ndarray, most: int, tail: float = 0.0) -> NodePath:
        most = max(min(most, forms.n_units // 2), limits.fewest + 4)
        path = fuse_nodes(units, metric, penalty, n_nodes=2 * most, most=most, lam=lam)
        start = replace(units.start(path.grouping(most)), tail=tail)
        if lam is not None:
            size = min(start.n_subgroups, limits.most)
            search.limits = replace(limits, fewest=size, most=size)
        search.descend(start)
        return path

    # Distance is first the effect on the response, and then the model's own, (Psi + V)^-1,
    # which shows subgroups that differ only in a slight effect. Heavy tails keep outlying
    # units from steering that second descent.
    most = _FIRST_START
    path = descend(np.eye(forms.q), most)
    if lam is None:
        while most - 4 < search.best.mixture.n_subgroups < min(limits.most, forms.n_units // 2):
            most *= 2
            path = descend(np.eye(forms.q), most)
        again = max(_SECOND_START, search.best.mixture.n_subgroups * 3 // 2)
        descend(search.best.mean_precision, again, FIRST_TAIL)
    search.improve()
    search.try_other_tails()
    return path


def _seek_rare_subgroups(search: Search) -> None:
    """Improve the mixture for as long as that adds subgroups, and does not only refine a tail."""

    @cache
    def count(fitted: Likelihood) -> int:
        labels = posterior(search.forms, fitted.mixture).membership.argmax(axis=0)
        return len(find_subgroups(search.forms, fitted.mixture, labels, MOST_SUBGROUPS).boundaries)

    while True:
        before, settled = search.best, search.improve(_STEPS)
        if search.best.mixture.n_subgroups > before.mixture.n_subgroups:
            search.try_other_tails(1)  # the new components may only hold outlying units
        if settled or count(search.best) <= count(before):
            return


def _unsettled(forms: Forms) -> np.ndarray:
    """Return the `change` that leaves in the forms only the part of beta that labels can move.

    Most of beta is usually settled by the rows within units, whatever the subgroups are. Holding
    that part at its within-unit estimate makes the search cost the same for any p.
    """
    held, free = forms.within_beta(0.8)
    return np.block([[free, -held[:, None]], [np.zeros((1, free.shape[1])), np.ones((1, 1))]])


def _restored(mixture: Mixture, change: np.ndarray, view: np.ndarray) -> Mixture:
    """Return a mixture that was fitted after `change` with the whole of its beta."""
    return replace(mixture, beta=change[:-1] @ np.append(mixture.beta, -1), view=view)
