"""Every input format, as lazily read blocks of columns."""

from mtl_stream.sources.base import Source
from mtl_stream.sources.opening import open_source

__all__ = ["Source", "open_source"]
