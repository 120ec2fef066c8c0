"""The files of a store of rows: a Zarr v3 group of 1-D arrays with checksummed chunks.

Floats are stored as they are, because they hardly compress and a plain read is the fastest.
Everything else goes through Blosc's LZ4.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numcodecs
import numpy as np
from awscrt.checksums import crc32c

from mtl_stream.sources.location import Location

MAX_CHUNK_ROWS = 1 << 17
_MIN_CHUNK_ROWS = 1 << 15
_BYTES_ACROSS = 48 << 20  # one chunk of every column, which is what a reading thread holds

_TIME_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_LZ4 = numcodecs.Blosc("lz4", 5, numcodecs.Blosc.SHUFFLE)


def chunk_rows(n_columns: int, n_rows: int | None) -> int:
    """Return the rows in a chunk: enough to outweigh its Python time, and few for the cache.

    >>> chunk_rows(9, None), chunk_rows(99, None), chunk_rows(9, 600_000)
    (131072, 63550, 75000)
    """
    rows = min(MAX_CHUNK_ROWS, max(_MIN_CHUNK_ROWS, _BYTES_ACROSS // (8 * n_columns)))
    if n_rows is None or n_rows <= rows:
        return rows
    # Equal chunks leave no padding in the last, and fours divide among the threads.
    return math.ceil(n_rows / (4 * math.ceil(n_rows / rows / 4)))


def _put(place: Location, *pieces: Any) -> None:
    if not place.is_local:
        place.fs.pipe_file(place.path, b"".join(pieces))
        return
    with open(place.path, "wb") as file:
        file.writelines(pieces)


@dataclass(frozen=True)
class ArrayFiles:
    """The folder of one array."""

    place: Location

    def __post_init__(self) -> None:
        if self.place.is_local:
            self.place.fs.makedirs(f"{self.place.path}/c")

    def write(self, chunk: int, values: np.ndarray) -> None:
        if values.dtype.kind == "f":
            payload: Any = values.view(np.uint8)
        elif values.dtype.kind == "O":
            payload = _LZ4.encode(numcodecs.VLenUTF8().encode(values))
        else:
            payload = _LZ4.encode(values.view(f"u{values.itemsize}"))
        checksum = crc32c(payload).to_bytes(4, "little")
        _put(self.place / f"c/{chunk}", payload, checksum)

    def read(self, chunk: int, dtype: np.dtype) -> np.ndarray:
        payload = self.place.fs.cat_file(f"{self.place.path}/c/{chunk}")[:-4]
        if dtype.kind == "O":
            return numcodecs.VLenUTF8().decode(_LZ4.decode(payload))
        return np.frombuffer(payload if dtype.kind == "f" else _LZ4.decode(payload), dtype)

    def describe(
        self, dtype: np.dtype, dim: str, size: int, chunk: int, attrs: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Write the array's metadata, and return it."""
        attrs, text = dict(attrs), dtype.kind == "O"
        if dtype.kind == "M":
            unit, dtype = np.datetime_data(dtype)[0], np.dtype(np.int64)
            attrs |= {"units": f"{_TIME_UNITS[unit]} since 1970-01-01", "datetime_unit": unit}
        raw = {"name": "bytes", "configuration": {"endian": "little"}}
        blosc = {"cname": "lz4", "clevel": 5, "shuffle": "shuffle", "blocksize": 0}
        blosc["typesize"] = 1 if text else dtype.itemsize
        codecs = [{"name": "vlen-utf8", "configuration": {}} if text else raw]
        codecs += [] if dtype.kind == "f" else [{"name": "blosc", "configuration": blosc}]
        metadata = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": [size],
            "data_type": "string" if text else dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [max(chunk, 1)]}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "fill_value": {"f": "NaN", "O": "", "b": False, "u": 0}.get(dtype.kind, -1),
            "codecs": [*codecs, {"name": "crc32c"}],
            "dimension_names": [dim],
            "attributes": attrs,
        }
        _put(self.place / "zarr.json", json.dumps(metadata).encode())
        return metadata


def write_lookup(place: Location, values: np.ndarray) -> dict[str, Any]:
    """Write levels or a coordinate as an array of one chunk, and return its metadata."""
    files = ArrayFiles(place)
    if len(values):
        files.write(0, np.ascontiguousarray(values))
    return files.describe(values.dtype, place.name, len(values), len(values), {})


def write_root(place: Location, attrs: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    """Write the group's metadata, without which the folder is not a store."""
    metadata = {
        "zarr_format": 3,
        "node_type": "group",
        "attributes": attrs,
        "consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": arrays},
    }
    _put(place / "zarr.json", json.dumps(metadata).encode())
