"""Mutual transfer learning on data of any size."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Names load on first use, so that `mtl-stream --help` does not import the numerical stack.
_HOMES = {
    "ConvergenceWarning": "errors",
    "DataError": "errors",
    "Fit": "results.fit",
    "FormulaError": "errors",
    "LimitError": "errors",
    "ModelError": "errors",
    "MtlError": "errors",
    "StoreError": "errors",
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

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
