"""The columns of our own stores, where text is held as codes into an array of levels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mtl_stream.errors import StoreError
from mtl_stream.sources.arrays import Variable


def with_levels(variables: Sequence[Variable], attrs: Mapping[str, Any]) -> list[Variable]:
    """Return the columns among the arrays of a store with root `attrs`, named and in order."""
    by_name = {variable.name: variable for variable in variables}
    lookups = {v.attrs.get("levels") for v in variables} | set(attrs.get("grid", {}).values())
    columns = []
    for variable in variables:
        if variable.name in lookups:
            continue
        if (levels := variable.attrs.get("levels")) and levels not in by_name:
            raise StoreError(
                f"{variable.name!r} holds codes, and their array {levels!r} is absent. Restore it."
            )
        name = variable.attrs.get("column", variable.name)
        columns.append(replace(variable, name=name, levels=by_name[levels] if levels else None))
    order = {name: place for place, name in enumerate(attrs.get("column_names", ()))}
    return sorted(columns, key=lambda variable: order.get(variable.name, len(order)))
