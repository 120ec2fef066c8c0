"""Mutual transfer learning on data of any size."""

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
    from mtl_stream.api import fit, fuse, load
    from mtl_stream.ipd.compare import compare
    from mtl_stream.results.fit import Fit
    from mtl_stream.results.heterogeneity import heterogeneity
    from mtl_stream.streaming.convert import convert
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
    "summarize",
]

# These load on first use, so that `mtl-stream --help` does not import the numerical stack.
_HOMES = {
    "Fit": "results.fit",
    "Summaries": "summaries.summaries",
    "compare": "ipd.compare",
    "convert": "streaming.convert",
    "fit": "api",
    "from_estimates": "summaries.estimates",
    "fuse": "api",
    "heterogeneity": "results.heterogeneity",
    "load": "api",
    "merge": "summaries.merge",
    "summarize": "streaming.summarize",
}


def __getattr__(name: str) -> Any:
    if name == "datasets":
        return import_module(f"{__name__}.datasets")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
