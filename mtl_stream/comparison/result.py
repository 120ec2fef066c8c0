"""What `compare` returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from mtl_stream.api import Fit


@dataclass(frozen=True)
class Run:
    """One method's result and cost."""

    fit: Fit
    seconds: float  # wall time from opening the data to the finished fit
    peak_bytes: int  # resident, with the interpreter, any data in memory and any workers
    compile_seconds: float  # compiling kernels or loading them; not part of `seconds`


def _coefficients(fit: Fit, terms: pd.Index) -> np.ndarray:
    """Return beta, and each unit's subgroup mean and own coefficients."""
    means = fit.alpha.to_numpy()[fit.solution.units.labels]
    return np.concatenate(
        [fit.beta.reindex(terms), means.ravel(), fit.unit_coefs.to_numpy().ravel()]
    )


@dataclass(frozen=True, repr=False)
class Comparison:
    """The streamed and the full-data (IPD) fit of one model. `str` gives a table."""

    streamed: Run
    ipd: Run

    @property
    def max_abs_difference(self) -> float:
        """The largest difference in a global, a subgroup's or a unit's coefficient."""
        terms = self.ipd.fit.beta.index  # the streamed fit has absorbed ones last
        gaps = _coefficients(self.streamed.fit, terms) - _coefficients(self.ipd.fit, terms)
        return float(np.nanmax(np.abs(gaps)))

    @property
    def same_labels(self) -> bool:
        """Whether the two put every unit in the same subgroup."""
        return self.streamed.fit.labels.equals(self.ipd.fit.labels)

    def to_dict(self) -> dict[str, Any]:
        """Return the figures as plain values, ready for JSON."""
        runs = {"streamed": self.streamed, "ipd": self.ipd}
        return {
            **{
                name: {"seconds": r.seconds, "peak_bytes": r.peak_bytes} for name, r in runs.items()
            },
            "max_abs_difference": self.max_abs_difference,
            "same_labels": self.same_labels,
        }

    def __repr__(self) -> str:
        ours, full = self.streamed, self.ipd

        def row(name: str, *cells: str) -> str:
            return f"{name:<18}" + "".join(f"{cell:>16}" for cell in cells)

        def costs(name: str, streamed: float, ipd: float, form: str) -> str:
            return row(name, f"{streamed:{form}}", f"{ipd:{form}}", f"{ipd / streamed:.1f}x")

        return "\n".join(
            [
                f"{ours.fit.n_rows:,} rows in {ours.fit.n_units:,} units",
                "",
                row("", "streamed", "full data (IPD)", "IPD / streamed"),
                costs("seconds", ours.seconds, full.seconds, ",.2f"),
                costs("peak memory, MB", ours.peak_bytes / 1e6, full.peak_bytes / 1e6, ",.0f"),
                row("subgroups", str(ours.fit.n_subgroups), str(full.fit.n_subgroups)),
                row(
                    "compile, seconds", f"{ours.compile_seconds:.2f}", f"{full.compile_seconds:.2f}"
                ),
                "",
                "Compiling and loading the kernels is not counted in the seconds.",
                f"The labels {'are the same' if self.same_labels else 'differ'}, and the largest "
                f"difference in a coefficient is {self.max_abs_difference:.1e}.",
            ]
        )
