"""Standard errors, intervals and tests."""

import numpy as np
import pandas as pd
from scipy.special import chdtrc, fdtrc, stdtr, stdtrit

from mtl_stream.errors import ModelError
from mtl_stream.model.record import Model
from mtl_stream.options import checked


def check_level(level: float) -> None:
    if isinstance(level, str) or not 0 < level < 1:
        raise ModelError(f"An interval's level lies between 0 and 1, such as 0.95, not {level!r}.")


def check_clustered(clustered: object) -> None:
    if not isinstance(clustered, bool | np.bool_):
        raise ModelError(f"clustered is True, for errors by unit, or False, and not {clustered!r}.")


def _covariance(fit: Model, clustered: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the covariance (D, D) of alpha and beta, and their degrees of freedom (D,)."""
    check_clustered(clustered)
    population, q = fit.solution.population, fit.solution.basis.q
    if not clustered:
        df = np.append(np.tile(population.df[:q], fit.n_subgroups), population.df[q:])
        return fit.solution.basis.covariance(population.covariance), df
    covariance = fit.solution.basis.covariance(population.clustered)
    n_units = np.count_nonzero(fit.solution.units.information)  # not those added since
    df = np.append(np.repeat(population.share, q), np.ones(len(population.beta))) * n_units - 1
    # The spread between units says nothing of a subgroup of one.
    covariance[df < 0.5], covariance[:, df < 0.5] = np.nan, np.nan
    return covariance, np.maximum(df, 0.5)


def _t_columns(
    estimate: np.ndarray, variance: np.ndarray, df: np.ndarray, level: float
) -> dict[str, np.ndarray]:
    check_level(level)
    error = np.sqrt(np.where(np.isnan(estimate) | (variance <= 0), np.nan, variance))
    margin = stdtrit(df, (1 + level) / 2) * error
    return {
        "estimate": estimate,
        "std_error": error,
        "p_value": 2 * stdtr(df, -np.abs(estimate / error)),
        "ci_low": estimate - margin,
        "ci_high": estimate + margin,
    }


@checked
def coef_table(fit: Model, *, level: float = 0.95, clustered: bool = False) -> pd.DataFrame:
    """Return a row for every coefficient, with its standard error, p-value and interval.

    `clustered` takes standard errors from the spread between units, which holds when rows
    are serially correlated or noise differs between units.

    >>> fit.coef_table(level=0.9).columns.tolist()
    ['term', 'subgroup', 'estimate', 'std_error', 'p_value', 'ci_low', 'ci_high']
    """
    alpha, beta = fit.alpha, fit.beta
    covariance, df = _covariance(fit, clustered)
    subgroup = [*np.repeat(alpha.index, alpha.shape[1]), *[None] * len(beta)]
    columns = {
        "term": [*alpha.columns] * len(alpha) + [*beta.index],
        "subgroup": pd.array(subgroup, "Int64"),
        **_t_columns(np.append(alpha, beta), np.diag(covariance), df, level),
    }
    global_first = np.roll(np.arange(len(df)), len(beta))
    return pd.DataFrame(columns).iloc[global_first].reset_index(drop=True)


@checked
def compare_subgroups(fit: Model, *, level: float = 0.95, clustered: bool = False) -> pd.DataFrame:
    """Return Wald tests of the difference between each pair of subgroups, a row for each term.

    They are valid only for a grouping chosen without these data (`labels=`). Subgroups that
    were found here differ by construction; the column `valid` says which case holds.

    >>> fit.compare_subgroups().valid.tolist()
    [False]
    """
    if fit.n_subgroups == 1:
        raise ModelError("The fit has one subgroup, so there is no pair to compare.")
    alpha, (n_subgroups, q) = fit.alpha.to_numpy(), fit.alpha.shape
    covariance, df = _covariance(fit, clustered)
    blocks = covariance[: alpha.size, : alpha.size].reshape(n_subgroups, q, n_subgroups, q)
    a, b = np.triu_indices(n_subgroups, 1)
    gap = alpha[a] - alpha[b]
    spread = blocks[a, :, a] + blocks[b, :, b] - blocks[a, :, b] - blocks[b, :, a]
    pair_df, variance = np.minimum(df[a * q], df[b * q]), np.einsum("naa->na", spread)

    # All terms at once: Hotelling's form of the Wald statistic, on scaled terms.
    usable = np.isfinite(gap + variance).all(axis=1) & (pair_df >= q)
    scale = np.sqrt(variance[usable])
    scaled, wald = gap[usable] / scale, np.full(len(a), np.nan)
    inverse = np.linalg.pinv(spread[usable] / scale[:, :, None] / scale[:, None], hermitian=True)
    wald[usable] = np.einsum("na,nab,nb->n", scaled, inverse, scaled)
    finite = np.clip(pair_df, q, 1e12)
    hotelling = fdtrc(q, finite - q + 1, wald * (finite - q + 1) / (q * finite))
    return pd.DataFrame(
        {
            "subgroup": np.repeat(a, q),
            "other": np.repeat(b, q),
            "term": [*fit.design.heterogeneous] * len(a),
            **_t_columns(gap.ravel(), variance.ravel(), np.repeat(pair_df, q), level),
            "wald": np.repeat(wald, q),
            "wald_p_value": np.repeat(np.where(pair_df > 1e6, chdtrc(q, wald), hotelling), q),
            "valid": fit.method == "labels",
        }
    )
