"""Optional dependencies."""

from importlib import import_module
from types import ModuleType

from mtl_stream.errors import MtlError


class MissingExtraError(MtlError, ImportError):
    """An optional dependency is not installed."""


def import_extra(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or say which extra `purpose` (such as "Reading NetCDF") needs."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs {module.partition('.')[0]}. "
            f"Install it with: pip install 'mtl-stream[{extra}]'"
        ) from error
