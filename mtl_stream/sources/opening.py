"""From whatever a user passes as data to the source that reads it."""

import os
from typing import Any

from mtl_stream.sources.base import Source
from mtl_stream.sources.location import locate
from mtl_stream.storage import Options


def open_source(data: Any, *, storage_options: Options = None) -> Source:
    """Return the source for a path, a glob, a URL or an object in memory."""
    if isinstance(data, Source):
        return data
    if isinstance(data, str | os.PathLike):
        from mtl_stream.sources.zarr_store import ZarrSource

        return ZarrSource(locate(data, storage_options))
    from mtl_stream.sources.pandas_frame import PandasSource

    return PandasSource(data)
