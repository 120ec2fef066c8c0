"""Which terms differ between units: backward elimination in the one-subgroup model."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import chdtrc

from mtl_stream.mixed.effects import unit_effects
from mtl_stream.mixed.evidence import gather_evidence
from mtl_stream.mixed.reml import Known, fit_mixed
from mtl_stream.summaries.moments import Moments

# A term varies if that is both unlikely to be chance and large enough to matter for prediction.
# Shrinkage makes a needless random slope cheap and a missing one is dear, so the level is the
# liberal one that Matuschek et al. (2017) use for this backward selection.
SIGNIFICANCE = 0.2
LEAST_SHARE = 0.001  # of the noise


@dataclass(frozen=True)
class Verdict:
    """The comparison of a model in which a term varies with one in which it is global."""

    sd: float  # of its coefficients between units (root mean square over its columns)
    variance_explained: float  # the share of the noise variance that its varying removes
    statistic: float  # of the likelihood ratio
    p_value: float

    @classmethod
    def of(cls, gain: float, variances: np.ndarray, n_others: int, explained: float) -> "Verdict":
        """Test by the even mixture of two chi-squares that a variance on its boundary gives.

        The log-likelihood's `gain` is from columns of these `variances`, beside others that vary.
        """
        statistic, extra = max(2 * gain, 0.0), len(variances)
        df = extra * n_others + extra * (extra + 1) // 2
        fewer = chdtrc(df - 1, statistic) if df > 1 else float(statistic < 1e-6)
        p_value = float(chdtrc(df, statistic) + fewer) / 2
        return cls(float(np.sqrt(variances.mean())), max(explained, 0.0), statistic, p_value)

    @property
    def varies(self) -> bool:
        return self.p_value < SIGNIFICANCE and self.variance_explained >= LEAST_SHARE


def resplit(moments: Moments, inside: list[int]) -> tuple[Moments, list[int]]:
    """Return the moments with the columns `inside` heterogeneous, and the columns' new order.

    With nothing inside, one column is there all the same. Its variance is to be held at zero.
    """
    names = moments.heterogeneous + moments.common
    order, q = [*inside, *(j for j in range(len(names)) if j not in inside)], max(len(inside), 1)
    z, x = (tuple(names[j] for j in side) for side in (order[:q], order[q:]))
    return replace(moments, heterogeneous=z, common=x, columns=moments.columns[[*order, -1]]), order


class _Model:
    """The one-subgroup fit in which the columns `inside` are heterogeneous."""

    def __init__(self, moments: Moments, inside: list[int]) -> None:
        self.inside, evidence = inside, gather_evidence(resplit(moments, inside)[0])
        self.forms, self.basis = evidence.forms, evidence.basis
        self.together = np.ones((1, len(moments.count)))
        known = Known(None if inside else np.zeros((1, 1)))
        self.fitted = fit_mixed(self.forms, self.together, known, tolerance=1e-4)
        self.loglik = self.fitted.loglik(self.basis, self.forms.n_rows, 0.0)
        self.sigma2 = self.fitted.sigma2 / self.basis.y_scale**2

    def coefficients(self) -> np.ndarray:
        gls = self.fitted.gls
        effects = unit_effects(self.forms, self.together, gls.alpha, gls.beta, self.fitted.factor)
        return self.basis.theta(effects.theta, gls.beta)

    def against(self, reduced: "_Model") -> Verdict:
        extra = [place for place, j in enumerate(self.inside) if j not in reduced.inside]
        variances = np.diag(self.basis.psi(self.fitted.psi))[extra]
        gain, explained = self.loglik - reduced.loglik, 1 - self.sigma2 / reduced.sigma2
        return Verdict.of(gain, variances, len(reduced.inside), explained)


def eliminate(
    moments: Moments, terms: dict[str, list[int]], kept: set[str]
) -> tuple[dict[str, Verdict], list[str], np.ndarray]:
    """Start with all `terms` heterogeneous, and make global, one at a time, the least varying.

    `terms` gives each one's columns among z and x; those in `kept` are tested but never moved.
    Returns each term's verdict when it left or at the end, the terms that remain, and the units'
    coefficients (M, columns of `terms`) in the first model.
    """

    def model(names: list[str]) -> _Model:
        return _Model(moments, [j for name in names for j in terms[name]])

    remaining, verdicts = list(terms), dict[str, Verdict]()
    current = model(remaining)
    coefficients = current.coefficients()
    while remaining:
        without = {
            name: model([other for other in remaining if other != name]) for name in remaining
        }
        verdicts |= {name: current.against(reduced) for name, reduced in without.items()}
        weak = [name for name in remaining if not verdicts[name].varies and name not in kept]
        if not weak:
            break
        leaving = min(weak, key=lambda name: verdicts[name].statistic)
        remaining.remove(leaving)
        current = without[leaving]
    return verdicts, remaining, coefficients
