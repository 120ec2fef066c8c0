"""Named arrays and attributes as one checksummed run of bytes, quick to read and free of code."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from awscrt.checksums import crc32c

_WORD = 8  # bytes of the checksum and of the header's length; arrays start on multiples of it


@dataclass(frozen=True)
class _Array:
    values: np.ndarray
    attrs: Mapping[str, Any]

    @property
    def data(self) -> np.ndarray:
        return self.values


@dataclass(frozen=True)
class Bundle:
    """Answers as an xarray Dataset does, which takes milliseconds to build."""

    variables: Mapping[str, _Array]
    attrs: Mapping[str, Any]

    def __getitem__(self, name: str) -> _Array:
        return self.variables[name]

    def __contains__(self, name: str) -> bool:
        return name in self.variables


def pack(
    variables: Mapping[str, Any], coords: Mapping[str, Any], attrs: Mapping[str, Any]
) -> bytes:
    """Return the bytes for what `xarray.Dataset` takes: (dims, values[, attrs]) by name."""
    listing, buffers = {}, []
    for name, (_, values, *own) in {**variables, **coords}.items():
        values = np.asarray(values)
        entry = listing[name] = {"shape": values.shape, "attrs": own[0] if own else {}}
        if values.dtype.kind in "OT":
            entry["text"] = values.ravel().tolist()
        else:
            entry["dtype"] = values.dtype.str
            buffers += [values.tobytes(), bytes(-values.nbytes % _WORD)]
    header = json.dumps([listing, attrs]).encode()
    header += b" " * (-len(header) % _WORD)
    body = b"".join([len(header).to_bytes(_WORD, "little"), header, *buffers])
    return body + crc32c(body).to_bytes(_WORD, "little")


def unpack(packed: bytes) -> Bundle | None:
    """Return what `pack` was given, or None if the bytes are damaged or cut short."""
    body = bytearray(memoryview(packed)[:-_WORD])  # the kernels are compiled for writable arrays
    if not body or crc32c(body).to_bytes(_WORD, "little") != packed[-_WORD:]:
        return None
    start = _WORD + int.from_bytes(body[:_WORD], "little")
    listing, attrs = json.loads(body[_WORD:start])
    variables = {}
    for name, entry in listing.items():
        if "text" in entry:
            values = np.array(entry["text"], object).reshape(entry["shape"])
        else:
            flat = np.frombuffer(body, entry["dtype"], np.prod(entry["shape"], dtype=int), start)
            values, start = flat.reshape(entry["shape"]), start + flat.nbytes + -flat.nbytes % _WORD
        variables[name] = _Array(values, entry["attrs"])
    return Bundle(variables, attrs)
