"""What decides the order of a category's levels, and so its reference."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from mtl_stream.columns.spelling import plain, respelt
from mtl_stream.errors import DataError, suggest
from mtl_stream.formula.categories import reference
from mtl_stream.formula.features import Factors, Levels, label
from mtl_stream.formula.syntax import Node

# Each order that some part of the data declares, in plain spelling.
Orders: TypeAlias = frozenset[tuple[str, ...]]


class Found(tuple[str, ...]):
    """The sorted labels of a category, with what else the rows say of them."""

    orders: Orders = frozenset()
    strays: frozenset[str] = frozenset()  # the levels of one row, in plain spelling

    @classmethod
    def of(
        cls, labels: Iterable[str], orders: Iterable[Sequence[str]], strays: Iterable[str]
    ) -> "Found":
        found = cls(labels)
        found.orders = frozenset(tuple(dict.fromkeys(map(plain, order))) for order in orders)
        found.strays = frozenset(strays)
        return found

    @classmethod
    def in_all(cls, labels: Iterable[str], parts: Iterable[Sequence[str]]) -> "Found":
        """Return `labels`, which are those of all `parts`, with what the parts say of them."""
        found = list(map(_found, parts))
        holders = Counter(level for part in found for level in set(map(plain, part)))
        strays = (level for part in found for level in part.strays if holders[level] == 1)
        return cls.of(labels, {order for part in found for order in part.orders}, strays)


def _found(labels: Sequence[str]) -> Found:
    return labels if isinstance(labels, Found) else Found(labels)


def only(labels: Sequence[str], kept: Sequence[str]) -> Found:
    """Return the levels `kept`, with no trace of the other `labels`."""
    found, keys = _found(labels), set(map(plain, kept))
    orders = [[level for level in order if level in keys] for order in found.orders]
    return Found.of(kept, orders, found.strays & keys)


def ranking_to_json(levels: Levels) -> dict[str, Any]:
    return {
        factor.text: {"orders": sorted(map(list, labels.orders)), "strays": sorted(labels.strays)}
        for factor, labels in levels.items()
        if isinstance(labels, Found) and (labels.orders or labels.strays)
    }


def with_ranking(levels: Levels, stored: Mapping[str, Any]) -> Levels:
    return {
        factor: Found.of(labels, **stored[factor.text]) if factor.text in stored else labels
        for factor, labels in levels.items()
    }


class Tally:
    """Notes the declared orders in blocks of rows, and counts each level's rows up to two."""

    def __init__(self) -> None:
        self._orders: dict[Node, set[tuple[str, ...]]] = defaultdict(set)
        self._rows: dict[Node, Counter[str]] = defaultdict(Counter)

    def add(self, factors: Factors, usable: Callable[[], np.ndarray]) -> None:
        for factor, order in factors.orders.items():
            self._orders[factor].add(order)
        for factor, labels in factors.labels.items():
            rows = self._rows[factor]
            if any(rows[level] < 2 for level in labels):
                counts = np.bincount(factors.codes[factor][usable()], minlength=len(labels))
                rows.update(dict(zip(labels, counts.tolist(), strict=True)))

    def describe(self, levels: Levels) -> Levels:
        """Return `levels` with what the blocks said of them."""
        described = {}
        for factor, labels in levels.items():
            rows = Counter[str]()
            for level, n_rows in self._rows[factor].items():
                rows[plain(level)] += n_rows
            strays = (level for level, n_rows in rows.items() if n_rows == 1)
            described[factor] = Found.of(labels, self._orders[factor], strays)
        return described


def in_order(name: str, labels: Sequence[str], orders: Iterable[Sequence[str]]) -> list[str]:
    """Arrange `labels` as all `orders` do. Those that no order has come last.

    >>> in_order("dose", ["high", "low", "other"], [("low", "mid"), ("mid", "high")])
    ['low', 'high', 'other']
    """
    spelt, before = {plain(text): text for text in labels}, dict[str, set[str]]()
    for order in orders:
        keys = list(dict.fromkeys(map(plain, order)))
        before |= {key: set() for key in keys if key not in before}
        for lower, higher in pairwise(keys):
            before[higher].add(lower)
    sorter, ranked = TopologicalSorter(before), list[str]()
    try:
        sorter.prepare()
    except CycleError as error:
        raise DataError(
            f"Parts of the data order the categories of {name} in different ways: "
            f"{' < '.join(error.args[1])}. Give every part the same categories."
        ) from None
    while ready := sorter.get_ready():
        ranked += sorted(ready)
        sorter.done(*ready)
    ranked += [key for key in spelt if key not in before]
    return [spelt[key] for key in ranked if key in spelt]


def reference_first(factor: Node, labels: Sequence[str]) -> tuple[str, ...]:
    """Return the levels as a design has them: the reference, and then the others in order."""
    found = _found(labels)
    ranked = in_order(factor.name, found, found.orders) if found.orders else found
    if (wanted := reference(factor)) is None:
        first = min(ranked, key=lambda level: plain(level) in found.strays)
    elif (first := respelt([label(wanted)], ranked)[0]) not in ranked:
        raise DataError(
            f"{factor.name} asks for the reference {first!r}, which no row used has. "
            f"{suggest(first, ranked)}"
        )
    return (first, *(each for each in ranked if each != first))
