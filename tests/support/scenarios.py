"""Simulated rows with known subgroups, for the studies of the default fit."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.spatial.distance import pdist


@dataclass(frozen=True)
class Scenario:
    """The paper's generator, except as the fields say."""

    n_units: int
    n_subgroups: int
    rows: int | tuple[int, int]  # a pair is the range of a log-uniform size
    q: int = 3
    p: int = 5
    psi: float = 0.3
    psi_correlation: float = 0.0
    sigma2: float = 1.0
    shares: tuple[float, ...] | None = None
    df: float | None = None  # random effects from Student's t
    intercept: bool = False  # the first heterogeneous feature is constant
    binary: bool = False  # the others are 0 or 1, at a rate that differs between units
    tiny: float = 0.0  # this share of the units has one or two rows
    scatter: float | None = None  # subgroup means are normal with this deviation, not on a grid
    least_gap: float = 0.0  # and are drawn again until no two are closer than this
    stretch: float = 1.0  # multiplies the subgroup means
    slight: float = 1.0  # scales the effects of all but the first feature, which has no subgroups
    unit_feature: bool = False  # the first global feature is constant within a unit

    @property
    def heterogeneous(self) -> list[str]:
        return ["Intercept"] * self.intercept + [f"z{j}" for j in range(self.intercept, self.q)]

    @property
    def formula(self) -> str:
        inside = ["1" if self.intercept else "0", *self.heterogeneous[self.intercept :]]
        outside = ["1" if self.intercept else "0", *(f"x{j}" for j in range(self.p))]
        return f"y ~ {' + '.join(outside)} + ({' + '.join(inside)} | unit)"


@dataclass(frozen=True)
class Draw:
    scenario: Scenario
    data: pd.DataFrame
    labels: np.ndarray
    alpha: np.ndarray
    beta: np.ndarray
    psi: np.ndarray
    shares: np.ndarray

    def unit_sums(self) -> tuple[np.ndarray, np.ndarray]:
        """Return z'z (M, q, q) and z'(y - x beta) (M, q), at the true beta."""
        data, scenario = self.data, self.scenario
        z = data.assign(Intercept=1.0)[scenario.heterogeneous].to_numpy()
        rest = data["y"].to_numpy() - data.filter(like="x").to_numpy() @ self.beta
        starts = np.flatnonzero(np.diff(data["unit"], prepend=-1))
        gram = np.stack([np.add.reduceat(z * column[:, None], starts) for column in z.T], axis=1)
        return gram, np.add.reduceat(z * rest[:, None], starts)

    def best_labels(self) -> np.ndarray:
        """Return each unit's most probable subgroup under the true parameters."""
        scenario, (gram, moment) = self.scenario, self.unit_sums()
        inverse = np.linalg.inv(scenario.sigma2 * np.eye(scenario.q) + gram @ self.psi)
        precision, score = inverse @ gram, np.einsum("mab,mb->ma", inverse, moment)
        distance = np.einsum("sa,mab,sb->ms", self.alpha, precision, self.alpha)
        distance -= 2 * score @ self.alpha.T
        if scenario.df:
            own = np.einsum("ma,mab,mb->m", score, np.linalg.pinv(precision), score)
            distance = (scenario.df + scenario.q) * np.log1p(
                (distance + own[:, None]) / scenario.df
            )
        return np.argmax(np.log(self.shares) - distance / 2, axis=1)


def draw(scenario: Scenario, seed: int) -> Draw:
    rng = np.random.default_rng(seed)
    n_units, n_subgroups, q, p = scenario.n_units, scenario.n_subgroups, scenario.q, scenario.p
    if scenario.shares is None:
        shares = np.full(n_subgroups, 1 / n_subgroups)
        sizes = 1 + rng.multinomial(n_units - n_subgroups, shares)
    else:
        shares = np.array(scenario.shares)
        sizes = np.diff(np.round(shares.cumsum() * n_units), prepend=0).astype(int)
    labels = rng.permutation(np.repeat(np.arange(n_subgroups), sizes))

    grid = np.linspace(-1, 1, n_subgroups) * n_subgroups**1.4 / 2
    alpha = np.stack([np.roll(grid, j) for j in range(q)], axis=1) + n_subgroups % 2
    while scenario.scatter:
        alpha = rng.normal(0, scenario.scatter, alpha.shape)
        if pdist(alpha).min() >= scenario.least_gap:
            break
    alpha *= scenario.stretch
    beta = rng.uniform(-2, 2, p)
    psi = scenario.psi * ((1 - scenario.psi_correlation) * np.eye(q) + scenario.psi_correlation)
    if scenario.slight != 1:
        scale = np.append(1.0, np.full(q - 1, scenario.slight))
        alpha, psi = alpha * scale * (np.arange(q) > 0), psi * np.outer(scale, scale)
    effects = rng.standard_normal((n_units, q)) @ np.linalg.cholesky(psi + 1e-30 * np.eye(q)).T
    if scenario.df:
        effects /= np.sqrt(rng.chisquare(scenario.df, (n_units, 1)) / scenario.df)

    low, high = np.broadcast_to(scenario.rows, 2)
    counts = np.round(np.exp(rng.uniform(np.log(low), np.log(high), n_units))).astype(int)
    counts = np.where(rng.random(n_units) < scenario.tiny, rng.integers(1, 3, n_units), counts)
    unit = np.repeat(np.arange(n_units), counts)
    features = rng.standard_normal((p + q, len(unit))) * np.sqrt(0.7)
    features += np.sqrt(0.3) * rng.standard_normal(len(unit))
    x, z = features[:p], features[p:]
    if scenario.unit_feature:
        x[0] = rng.standard_normal(n_units)[unit]
    if scenario.binary:
        z[:] = rng.random(z.shape) < rng.beta(0.7, 0.7, (q, n_units))[:, unit]
    if scenario.intercept:
        z[0] = 1.0
    y = beta @ x + np.sqrt(scenario.sigma2) * rng.standard_normal(len(unit))
    for column, theta in zip(z, (alpha[labels] + effects).T, strict=True):
        y += column * theta[unit]
    columns = {"unit": unit, "y": y} | {f"x{j}": x[j] for j in range(p)}
    columns |= {f"z{j}": z[j] for j in range(scenario.intercept, q)}
    return Draw(scenario, pd.DataFrame(columns, copy=False), labels, alpha, beta, psi, shares)


MESSY = {
    "overlap": Scenario(150, 5, 256, psi=1.0, sigma2=2.0),
    "ragged": Scenario(200, 5, (4, 2000), sigma2=9.0),
    "unbalanced": Scenario(200, 3, 512, shares=(0.9, 0.08, 0.02)),
    "heavy tails": Scenario(200, 3, 512, df=4),
    "no subgroups": Scenario(150, 1, 2048),
}

# None of these was run while the method was being tuned.
FRESH = {
    "q 1": Scenario(120, 4, 80, q=1, p=2, psi=0.2),
    "q 2, 20 units": Scenario(20, 2, 300, q=2, stretch=2.0),
    "q 5": Scenario(250, 6, (20, 400), q=5, scatter=2.0, least_gap=3.0),
    "q 10": Scenario(300, 4, 80, q=10, p=3, scatter=1.0, least_gap=3.5),
    "S 12": Scenario(360, 12, 120, q=3, scatter=4.0, least_gap=3.0),
    "S 20": Scenario(800, 20, 60, q=5, scatter=3.0, least_gap=3.0),
    "S 20, any gaps": Scenario(800, 20, 60, q=5, scatter=3.0),
    "correlated Psi": Scenario(180, 4, 150, q=4, psi=1.5, psi_correlation=0.8),
    "intercept": Scenario(160, 3, 50, q=2, intercept=True, unit_feature=True, stretch=1.3),
    "slight slopes": Scenario(200, 3, 3000, q=3, p=1, intercept=True, slight=0.1, sigma2=0.5),
    "binary features": Scenario(400, 4, 30, q=4, intercept=True, binary=True),
    "half of 1-2 rows": Scenario(500, 3, (10, 200), tiny=0.5),
    "all of 1-2 rows": Scenario(3000, 2, 2, q=2, tiny=1.0, intercept=True, stretch=1.5),
}

MANY = {"100,000 small units": Scenario(100_000, 3, 5, sigma2=4.0)}

_TABLE_1 = [
    (1024, 50, 2),
    (1024, 50, 3),
    (2048, 50, 2),
    (2048, 50, 3),
    (2048, 100, 2),
    (2048, 100, 3),
    (2048, 100, 5),
    (2048, 150, 5),
    (2048, 150, 7),
]
PAPER = {
    f"case {number}": Scenario(n_units, n_subgroups, rows)
    for number, (rows, n_units, n_subgroups) in enumerate(_TABLE_1, 1)
}
