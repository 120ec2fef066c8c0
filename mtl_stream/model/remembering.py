"""Tables that are slow to build from a fit, kept for as long as the fit lives."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, proxy

from mtl_stream.model.record import Model

Result = TypeVar("Result")


def remembering(build: Callable[..., Result], most: int) -> Callable[..., Result]:
    """Return `build(fit, *arguments)`, which keeps each fit's `most` latest results.

    They stand outside the fit, so that none is saved, pickled or handed on to another fit.
    """
    kept: WeakKeyDictionary[Model, Callable[..., Result]] = WeakKeyDictionary()

    def recall(fit: Model, *arguments: Any) -> Result:
        if fit not in kept:
            kept[fit] = lru_cache(most)(partial(build, proxy(fit)))
        return kept[fit](*arguments)

    return recall
