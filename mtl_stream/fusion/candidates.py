"""What a method of finding subgroups is asked for, and what it hands on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from mtl_stream.fusion.admm import Fusion

Found = TypeVar("Found", covariant=True)


@dataclass(frozen=True)
class Limits:
    """What the user asks of the subgroups."""

    fewest: int
    most: int
    min_size: int = 1


@dataclass(frozen=True)
class FusionPath:
    """The solutions at each lambda, from the largest down, for n units or nodes."""

    lam: np.ndarray  # (steps,)
    criterion: np.ndarray  # (steps,) 0 at its minimum, NaN where it was not worked out
    iterations: np.ndarray  # (steps,)
    converged: np.ndarray  # (steps,)
    labels: np.ndarray  # (steps, n)
    theta: np.ndarray  # (steps, n, q) in working coordinates

    @classmethod
    def of(cls, steps: list[Fusion], criterion: list[float], n: int, q: int) -> "FusionPath":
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
class Candidates(Generic[Found]):
    """The best grouping that a method found for each number of subgroups."""

    groupings: Mapping[int, Found]
    criterion: dict[int, float]
    path: FusionPath
    unconverged: dict[int, str] = field(default_factory=dict)  # iterations that reached their cap
