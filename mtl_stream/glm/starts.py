"""Where a climb starts."""

from dataclasses import replace

import numpy as np

from mtl_stream.families import DISPERSED, FAMILIES, GAUSSIAN
from mtl_stream.glm.estimates import Estimates
from mtl_stream.glm.objective import Frame
from mtl_stream.mixed.basis import square_root
from mtl_stream.mixed.evidence import Evidence
from mtl_stream.mixed.gls import Membership, solve_gls
from mtl_stream.mixed.reml import Known, fit_mixed
from mtl_stream.mixture.likelihood import Mixture
from mtl_stream.mixture.search import CLOSE
from mtl_stream.summaries.moments import Moments

_FIRST_SPREAD = 0.3  # of eta, added to a start: from Psi = 0 no gradient leads away


def first_phi(plain: Moments, family: np.ndarray) -> np.ndarray:
    """Return, by family code, a dispersion that puts all variance within units down to it."""
    phi, y = np.ones(len(FAMILIES)), plain.mean[:, -1]
    for code in DISPERSED:
        if (own := family == code).any():
            squares, spare = plain.cross[own, -1].sum(), plain.count[own] - 1
            if code == GAUSSIAN:
                phi[code] = squares / spare.sum() if squares > 0 else y[own].var() or 1.0
            else:
                phi[code] = np.clip(squares / (spare @ y[own] ** 2 + 1), 0.1, 1.0)
    return phi


def widened(estimates: Estimates, frame: Frame) -> Estimates:
    """Widen Psi a little in every direction, unless it is known."""
    if frame.root is not None:
        return replace(estimates, root=frame.root)
    at = estimates.working(frame.basis)
    factor = square_root(at.factor @ at.factor.T + _FIRST_SPREAD**2 * np.eye(len(at.factor)))
    return Estimates.of(replace(at, factor=factor), frame.basis, estimates.phi)


def start_given(
    evidence: Evidence, known: Known, membership: Membership, frame: Frame, phi: np.ndarray
) -> Estimates:
    """Return where to climb from: the fit of the forms, given each unit's `membership`."""
    fitted = fit_mixed(evidence.forms, membership, known, tolerance=CLOSE)
    return widened(Estimates.of(Mixture.of(fitted, membership), evidence.basis, phi), frame)


def first_estimates(rough: Evidence, frame: Frame, factor: np.ndarray) -> Estimates:
    """Return one subgroup's least-squares estimates, from the first pass's working response."""
    gls = solve_gls(rough.forms.weigh(factor), np.ones((1, rough.forms.n_units)))
    mixture = Mixture(gls.alpha, gls.beta, np.ones(1), factor, gls.rss / rough.forms.n_rows)
    return widened(Estimates.of(mixture, rough.basis, frame.phi), frame)
