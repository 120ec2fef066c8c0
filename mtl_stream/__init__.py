"""Mutual transfer learning on data of any size.

The examples in the docstrings start from these names:

>>> import mtl_stream as mtl
>>> sizes = {"n_units": 30, "rows_per_unit": 40, "n_subgroups": 2, "p": 1, "q": 1}
>>> rows = mtl.datasets.simulate(**sizes, psi=0.05).data
>>> formula = "y ~ x1 + (0 + z1 | unit)"
>>> fit = mtl.fit(rows, formula)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mtl_stream.errors import (
    ConvergenceWarning,
    DataError,
    FormulaError,
    LimitError,
    ModelError,
    MtlError,
    StoreError,
)

if TYPE_CHECKING:
    from mtl_stream import datasets
    from mtl_stream.api import Fit, fit, fuse, heterogeneity, load, stability
    from mtl_stream.comparison.compare import compare
    from mtl_stream.sources.convert import convert
    from mtl_stream.streaming.summarize import summarize
    from mtl_stream.summaries.estimates import from_estimates
    from mtl_stream.summaries.merge import merge
    from mtl_stream.summaries.summaries import Summaries

__version__ = "0.1.0"

__all__ = [
    "ConvergenceWarning",
    "DataError",
    "Fit",
    "FormulaError",
    "LimitError",
    "ModelError",
    "MtlError",
    "StoreError",
    "Summaries",
    "compare",
    "convert",
    "datasets",
    "fit",
    "from_estimates",
    "fuse",
    "heterogeneity",
    "load",
    "merge",
    "stability",
    "summarize",
]


def __getattr__(name: str) -> Any:
    """Load on first use, so that `mtl-stream --help` does not import the numerical stack."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = {"datasets": "datasets", "compare": "comparison.compare"}.get(name, "api")
    module = import_module(f"{__name__}.{home}")
    return module if name == "datasets" else getattr(module, name)


def __dir__() -> list[str]:
    return list(__all__)
