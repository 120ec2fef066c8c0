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

from mtl_stream.io.atomic import MARKER
from mtl_stream.io.location import Location
from mtl_stream.io.stores import time_units

MAX_CHUNK_ROWS = 1 << 17  # larger chunks leave the cache before they are summed
_MIN_CHUNK_ROWS = 1 << 15  # smaller ones cost more to open than to read
_BYTES_ACROSS = 48 << 20  # one chunk of every column, which is what a reading thread holds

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


def _put(location: Location, *pieces: Any) -> None:
    if not location.is_local:
        location.fs.pipe_file(location.path, b"".join(pieces))
        return
    with open(location.path, "wb") as file:
        file.writelines(pieces)


@dataclass(frozen=True)
class ArrayFiles:
    """The folder of one array."""

    location: Location

    def __post_init__(self) -> None:
        if self.location.is_local:
            self.location.fs.makedirs(f"{self.location.path}/c")

    def write(self, chunk: int, values: np.ndarray) -> None:
        if values.dtype.kind == "f":
            payload: Any = values.view(np.uint8)
        elif values.dtype.kind == "O":
            payload = _LZ4.encode(numcodecs.VLenUTF8().encode(values))
        else:
            payload = _LZ4.encode(values.view(f"u{values.itemsize}"))
        checksum = crc32c(payload).to_bytes(4, "little")
        _put(self.location / f"c/{chunk}", payload, checksum)

    def read(self, chunk: int, dtype: np.dtype) -> np.ndarray:
        payload = self.location.fs.cat_file(f"{self.location.path}/c/{chunk}")[:-4]
        if dtype.kind == "O":
            return numcodecs.VLenUTF8().decode(_LZ4.decode(payload))
        return np.frombuffer(payload if dtype.kind == "f" else _LZ4.decode(payload), dtype)

    def describe(self, dtype: np.dtype, dim: str, size: int, chunk: int, attrs: Any) -> Any:
        """Write the array's metadata, and return it."""
        from zarr import codecs, create_array

        if dtype.kind == "M":
            attrs = attrs | {
                "units": time_units(dtype),
                "datetime_unit": np.datetime_data(dtype)[0],
            }
            dtype = np.dtype(np.int64)
        lz4 = codecs.BloscCodec(cname=_LZ4.cname, clevel=_LZ4.clevel, shuffle="shuffle")
        metadata = create_array(
            {},
            shape=(size,),
            dtype=str if dtype.kind == "O" else dtype,
            chunks=(max(chunk, 1),),
            fill_value={"f": np.nan, "O": "", "b": False, "u": 0}.get(dtype.kind, -1),
            compressors=[lz4] * (dtype.kind != "f") + [codecs.Crc32cCodec()],
            dimension_names=[dim],
            attributes=attrs,
            zarr_format=3,
        ).metadata.to_dict()
        _put(self.location / MARKER, json.dumps(metadata).encode())
        return metadata


def write_lookup(location: Location, values: np.ndarray) -> Any:
    """Write levels or a coordinate as an array of one chunk, and return its metadata."""
    files = ArrayFiles(location)
    if len(values):
        files.write(0, np.ascontiguousarray(values))
    return files.describe(values.dtype, location.name, len(values), len(values), {})


def write_root(store: Location, attrs: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    """Write the group's metadata, with that of its `arrays` for servers that cannot list them."""
    from zarr import create_group

    # zarr's own `consolidate_metadata` warns, and a library must leave warning filters alone.
    metadata = create_group({}, attributes=dict(attrs), zarr_format=3).metadata.to_dict()
    listing = {"kind": "inline", "must_understand": False, "metadata": arrays}
    _put(store / MARKER, json.dumps(metadata | {"consolidated_metadata": listing}).encode())
