"""The published method: fuse all pairs of units, and choose lambda by the modified BIC."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from mtl_stream.fusion.admm import Fusion, Problem, Solver
from mtl_stream.fusion.candidates import Candidates, FusionPath, Limits
from mtl_stream.fusion.penalties import Penalty
from mtl_stream.mixed.basis import Basis
from mtl_stream.mixed.forms import Forms
from mtl_stream.mixed.gls import ConfoundedError, indicator
from mtl_stream.mixed.reml import Known, MixedFit, fit_mixed


def unit_problem(forms: Forms, basis: Basis, pooled: MixedFit) -> Problem:
    """Return the loss of equation (8), with W from the one-subgroup fit `pooled`.

    Its theta is the working one scaled to the user's units, so distances are the user's.
    """
    q, weighted = forms.q, forms.weigh(pooled.factor)
    beta, unseen = forms.within_beta(1e-8)
    beta += unseen @ (pooled.gls.beta @ unseen)
    start = weighted.own_estimates(pooled.gls.alpha.T, beta, ridge=1e-10)

    scale = basis.jacobian[:q, :q]
    back, total = np.linalg.inv(scale), pooled.sigma2 * forms.n_rows
    units = back.T @ weighted.units.transpose(2, 0, 1) / total
    units[:, :, :q] = units[:, :, :q] @ back
    return Problem(units, weighted.pooled / total, np.ones(forms.n_units), start @ scale.T)


def modified_bic(forms: Forms, fitted: MixedFit) -> float:
    """Return -2 loglik + C_N log(N) (p + S q), with C_N = log log (p + S q).

    With the variance components known, the first term is the weighted RSS plus a constant.
    Below p + S q = 5, where log log is no longer a fair price, C_N stays at its value there.
    """
    size = fitted.gls.alpha.size + forms.p
    return fitted.full_deviance + np.log(np.log(max(size, 5))) * np.log(forms.n_rows) * size


def fuse_all_pairs(
    forms: Forms,
    basis: Basis,
    known: Known,
    penalty: Penalty,
    limits: Limits,
    lam: float | None,
    advance: Callable[[], None],
) -> Candidates[np.ndarray]:
    """Return the path's best grouping for each number of subgroups. Each lambda calls `advance`."""
    n_units, q = forms.n_units, forms.q
    pooled = fit_mixed(forms, np.ones((1, n_units)), known)
    solver = Solver(unit_problem(forms, basis, pooled), penalty)
    steps: list[Fusion] = []
    scores: dict[bytes, float] = {}

    def score(step: Fusion) -> float:
        key, size = step.labels.tobytes(), step.n_subgroups
        if key not in scores:
            scores[key] = np.inf
            if size <= limits.most and np.bincount(step.labels).min() >= limits.min_size:
                with suppress(ConfoundedError):
                    fitted = fit_mixed(forms, indicator(step.labels, size), known, tolerance=1e-3)
                    scores[key] = modified_bic(forms, fitted)
        return scores[key]

    for step in solver.path(0.9) if lam is None else [solver.solve(lam)]:
        steps.append(step)
        advance()
        # The rest of the path, which shatters the subgroups, is the slowest and is never chosen.
        enough = min(3 * min(steps, key=score).n_subgroups + 20, n_units // 2)
        if step.n_subgroups > min(max(enough, limits.fewest), limits.most):
            break
    if limits.fewest == limits.most:
        _bisect(solver, steps, limits.most, advance)

    best: dict[int, Fusion] = {}
    for step in sorted(steps, key=lambda step: (score(step), not step.converged)):
        if step.n_subgroups >= limits.fewest and score(step) < np.inf:
            best.setdefault(step.n_subgroups, step)
    back = np.linalg.inv(basis.jacobian[:q, :q])
    working = [replace(step, theta=step.theta @ back.T) for step in steps]
    return Candidates(
        {size: step.labels for size, step in best.items()},
        {size: score(step) for size, step in best.items()},
        FusionPath.of(working, [*map(score, steps)], n_units, q),
        {size: f"ADMM at lam={step.lam:.4g}" for size, step in best.items() if not step.converged},
    )


def _bisect(solver: Solver, steps: list[Fusion], wanted: int, advance: Callable[[], None]) -> None:
    """Add lambdas to `steps` where the path has jumped over `wanted` subgroups."""
    for _ in range(25):
        sizes = np.array([step.n_subgroups for step in steps])
        if wanted in sizes or sizes.max() < wanted:
            return
        place = int(np.argmax(sizes > wanted))
        steps.insert(place, solver.solve(float(np.sqrt(steps[place - 1].lam * steps[place].lam))))
        advance()
