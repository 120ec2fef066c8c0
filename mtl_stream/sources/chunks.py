"""Zarr chunks read straight into reused buffers, at several times the speed of `array[...]`.

Only plain layouts come this way: numbers in C order and native byte order, equal chunks, no
shards or filters, at most one compressor and one checksum. zarr reads all else.
"""

import sys
from dataclasses import dataclass
from typing import Any

import numcodecs
import numpy as np
from awscrt.checksums import crc32c

from mtl_stream.io.location import Location

_COMPRESSORS = {"blosc": numcodecs.Blosc, "zstd": numcodecs.Zstd}

# The checksum is awscrt's: google-crc32c, which zarr brings, holds the GIL and is half as fast.
# The CRC32C of any bytes followed by their own checksum.
_CRC_RESIDUE = 0x48674BC7


@dataclass(frozen=True)
class PlainChunks:
    """How the chunks of one array are stored."""

    compressor: str | None
    checksum: bool

    def read(
        self, location: Location, key: str, out: np.ndarray, scratch: np.ndarray
    ) -> np.ndarray:
        """Return the chunk at `key`, shaped like `out`, in the memory of `out` or `scratch`.

        `scratch` holds bytes, and somewhat more than a chunk has. Raises FileNotFoundError for
        an absent chunk, and ValueError or RuntimeError for a damaged one.
        """
        if location.is_local:
            with open(f"{location.path}/{key}", "rb", buffering=0) as file:
                stored = scratch[: file.readinto(scratch.data)]
        else:
            stored = np.frombuffer(location.fs.cat_file(f"{location.path}/{key}"), np.uint8)
        if self.checksum and crc32c(stored) != _CRC_RESIDUE:
            raise ValueError("its checksum does not match")
        payload = stored[: -4 if self.checksum else None]
        if self.compressor is None:
            return payload.view(out.dtype).reshape(out.shape)
        codec = _COMPRESSORS[self.compressor]()
        if self._decoded_size(payload.data) != out.nbytes:
            # A codec would leave the rest of `out` as it was.
            return np.frombuffer(codec.decode(payload), out.dtype).reshape(out.shape)
        codec.decode(payload, out)
        return out

    def _decoded_size(self, payload: memoryview) -> int | None:
        """Return the size that the compressor's header promises, if it gives one."""
        if self.compressor == "blosc":
            if len(payload) < 16 or int.from_bytes(payload[12:16], "little") != len(payload):
                raise ValueError("it is cut short")
            return int.from_bytes(payload[4:8], "little")
        if len(payload) < 6:
            raise ValueError("it is cut short")
        # RFC 8878, 3.1.1.1: a descriptor, a window unless single-segment, then the size.
        width = (0, 2, 4, 8)[payload[4] >> 6]
        if not width or payload[4] & 3:
            return None
        start = 5 if payload[4] & 32 else 6
        return int.from_bytes(payload[start : start + width], "little") + 256 * (width == 2)


def plain_chunks(array: Any) -> PlainChunks | None:
    """Return how to read the chunks of a zarr array directly, or None to leave them to zarr."""
    if array.dtype.kind not in "fiub" or not array.dtype.isnative or not array.ndim:
        return None
    metadata = array.metadata
    if metadata.zarr_format == 2:
        if metadata.filters or (metadata.order != "C" and array.ndim > 1):
            return None
        names = [metadata.compressor.codec_id] if metadata.compressor else []
        checksum = False
    elif metadata.chunk_grid.to_dict()["name"] != "regular":
        return None
    else:
        first, *rest = (codec.to_dict() for codec in metadata.codecs)
        endian = first.get("configuration", {}).get("endian", sys.byteorder)
        if first["name"] != "bytes" or endian != sys.byteorder:
            return None
        names = [codec["name"] for codec in rest]
        checksum = names[-1:] == ["crc32c"]
        names = names[: len(names) - checksum]
    if len(names) > 1 or not set(names) <= set(_COMPRESSORS):
        return None
    return PlainChunks(names[0] if names else None, checksum)
