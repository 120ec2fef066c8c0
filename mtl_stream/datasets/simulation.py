"""The generator of section 5 of Cheng, Qiao and Cheng (2020), at any size."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mtl_stream.columns.blocks import BLOCK_ROWS, Block, Roles
from mtl_stream.errors import ModelError
from mtl_stream.fitting.given import check_psi, psi_matrix
from mtl_stream.io.location import PathLike, StorageOptions
from mtl_stream.options import checked
from mtl_stream.sources.base import Parts, Source, split
from mtl_stream.sources.convert import convert

_CORRELATION = 0.3  # of every two features, as in the paper


@dataclass(frozen=True)
class Simulation:
    """Simulated rows and the truth behind them. Subgroup 0 is the largest, as in a fit."""

    data: Any = field(repr=False)
    """A DataFrame, or the path of the store."""
    formula: str
    labels: pd.Series = field(repr=False)
    """The subgroup of each unit."""
    beta: pd.Series = field(repr=False)
    alpha: pd.DataFrame = field(repr=False)
    """Subgroup x term."""
    theta: pd.DataFrame = field(repr=False)
    """Unit x term: the mean of the unit's subgroup plus its random effect."""
    psi: pd.DataFrame = field(repr=False)
    sigma2: float


class _Rows(Source):
    """Each block has its own random stream, so the rows do not depend on how they are split."""

    def __init__(
        self, truth: Simulation, rows_per_unit: int, interleaved: bool, entropy: int
    ) -> None:
        self.names = ["unit", "y", *truth.beta.index, *truth.theta.columns]
        self.n_rows: int = len(truth.theta) * rows_per_unit
        self._beta, self._theta = truth.beta.to_numpy(), truth.theta.to_numpy().T.copy()
        self._sigma, self._entropy = truth.sigma2**0.5, entropy
        self._rows_per_unit, self._interleaved = rows_per_unit, interleaved

    def _blocks(self, numbers: range) -> Iterator[Block]:
        p, (q, n_units) = len(self._beta), self._theta.shape
        for number in numbers:
            rng = np.random.Generator(np.random.SFC64([self._entropy, number]))
            rows = np.arange(number * BLOCK_ROWS, min((number + 1) * BLOCK_ROWS, self.n_rows))
            unit = rows % n_units if self._interleaved else rows // self._rows_per_unit
            features = rng.standard_normal((p + q, len(rows)))
            # A factor shared by all the features gives them equal correlations.
            shared = rng.standard_normal(len(rows)) * _CORRELATION**0.5
            y = rng.standard_normal(len(rows)) * self._sigma
            for j, feature in enumerate(features):
                feature *= (1 - _CORRELATION) ** 0.5
                feature += shared
                y += feature * (self._beta[j] if j < p else self._theta[j - p][unit])
            yield dict(zip(self.names, [unit, y, *features], strict=True))

    def parts(self, roles: Roles, n_parts: int) -> Parts:
        n_blocks = -(-self.n_rows // BLOCK_ROWS)
        return [partial(self._blocks, numbers) for numbers in split(n_blocks, n_parts)]

    def to_frame(self) -> pd.DataFrame:
        blocks = self._blocks(range(-(-self.n_rows // BLOCK_ROWS)))
        return pd.concat(map(pd.DataFrame, blocks), ignore_index=True)


@checked
def simulate(
    path: PathLike | None = None,
    *,
    n_units: int = 50,
    rows_per_unit: int = 1024,
    n_subgroups: int = 3,
    seed: int | None = 0,
    p: int = 5,
    q: int = 3,
    psi: ArrayLike = 0.3,
    sigma2: float = 1.0,
    interleaved: bool = False,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
    progress: Callable[[int, int | None], None] | None = None,
) -> Simulation:
    """Draw rows of `unit, y, x1..xp, z1..zq`, as a DataFrame or into a store at `path`.

    The result holds them and the truth. `psi` is the covariance of the random effects, or one
    variance for all of them. Rows are sorted by unit unless `interleaved`, when the units take
    turns. The other options are those of `convert`.

    >>> simulate(n_units=4, rows_per_unit=10, n_subgroups=2, p=1, q=2).formula
    'y ~ 0 + x1 + (0 + z1 + z2 | unit)'
    """
    for name, value, least in [
        ("n_subgroups", n_subgroups, 1),
        ("n_units", n_units, n_subgroups),
        ("rows_per_unit", rows_per_unit, 1),
        ("p", p, 0),
        ("q", q, 1),
        ("sigma2", sigma2, 0),
        ("seed", seed or 0, 0),
    ]:
        if not value >= least:
            raise ModelError(f"{name} must be at least {least}, and is {value}.")
    rng = np.random.default_rng(seed)
    x, z = [f"x{j + 1}" for j in range(p)], [f"z{j + 1}" for j in range(q)]

    check_psi(psi)
    psi = psi_matrix(psi, tuple(z))
    sizes = 1 + rng.multinomial(n_units - n_subgroups, np.full(n_subgroups, 1 / n_subgroups))
    grid = np.linspace(-1, 1, n_subgroups) * n_subgroups**1.4 / 2
    alpha = np.column_stack([np.roll(grid, j) for j in range(q)]) + n_subgroups % 2
    order = np.argsort(-sizes, kind="stable")
    alpha, labels = alpha[order], rng.permutation(np.repeat(np.arange(n_subgroups), sizes[order]))
    beta = pd.Series(rng.uniform(-2, 2, p), x)
    effects = rng.multivariate_normal(np.zeros(q), psi, n_units, method="eigh")
    units = pd.Index(np.arange(n_units), name="unit")
    theta = pd.DataFrame(alpha[labels] + effects, units, z)

    truth = Simulation(
        data=None,
        formula=f"y ~ 0 + {' + '.join([*x, '(0', *z])} | unit)",
        labels=pd.Series(labels, units, name="subgroup"),
        beta=beta,
        alpha=pd.DataFrame(alpha, pd.RangeIndex(n_subgroups, name="subgroup"), z),
        theta=theta,
        psi=pd.DataFrame(psi, z, z),
        sigma2=float(sigma2),
    )
    rows = _Rows(truth, rows_per_unit, interleaved, int(rng.integers(2**63)))
    if path is None:
        return replace(truth, data=rows.to_frame())
    convert(rows, path, overwrite=overwrite, storage_options=storage_options, progress=progress)
    return replace(truth, data=os.fspath(path))
