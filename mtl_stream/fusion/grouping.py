"""What a method of finding subgroups hands on."""

from dataclasses import dataclass, field

import numpy as np

from mtl_stream.fusion.admm import Fusion
from mtl_stream.fusion.mixture import Mixture


@dataclass(frozen=True)
class Path:
    """The solutions at each lambda, from the largest down, for n units or nodes."""

    lam: np.ndarray  # (steps,)
    criterion: np.ndarray  # (steps,) 0 at its minimum, NaN where it was not worked out
    iterations: np.ndarray  # (steps,)
    converged: np.ndarray  # (steps,)
    labels: np.ndarray  # (steps, n)
    theta: np.ndarray  # (steps, n, q) in working coordinates

    @classmethod
    def of(cls, steps: list[Fusion], criterion: list[float], n: int, q: int) -> "Path":
        scores = np.where(np.isfinite(criterion), criterion, np.nan)
        return cls(
            np.array([step.lam for step in steps], float),
            scores - np.min(scores, where=np.isfinite(scores), initial=np.inf),
            np.array([step.iterations for step in steps], int),
            np.array([step.converged for step in steps], bool),
            np.array([step.labels for step in steps], int).reshape(len(steps), n),
            np.array([step.theta for step in steps], float).reshape(len(steps), n, q),
        )


@dataclass(frozen=True)
class Grouping:
    """Each unit's subgroup: certain `labels`, or a mixture that gives probabilities."""

    labels: np.ndarray | None = None  # (M,) from 0 to S - 1
    mixture: Mixture | None = None
    unconverged: str = ""  # the iteration that reached its cap, if one did


@dataclass(frozen=True)
class Candidates:
    """The best grouping that a method found for each number of subgroups."""

    groupings: dict[int, Grouping]
    criterion: dict[int, float] = field(default_factory=dict)
    path: Path | None = None

    @classmethod
    def only(cls, labels: np.ndarray) -> "Candidates":
        size = int(labels.max()) + 1
        return cls({size: Grouping(labels)}, {size: 0.0})
