"""One array of a Zarr store, read by whole chunks, and what an absent or damaged chunk means.

Writers leave out a chunk that holds only the fill value, so a lost one looks the same. Where the
fill value means missing, either way the rows are dropped. Otherwise only the user can tell.
"""

import itertools
import struct
import zipfile
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import zarr

from mtl_stream.columns.blocks import Column, Role, missing
from mtl_stream.errors import StoreError
from mtl_stream.io.location import Location
from mtl_stream.sources.arrays import Reader, Region, Variable
from mtl_stream.sources.chunks import PlainChunks

Index = tuple[int, ...]
Edges = tuple[Sequence[int], ...]  # along each axis, where the chunks start and the last one ends

# What codecs and archives raise for bytes that they cannot decode.
_DAMAGE = (ValueError, RuntimeError, EOFError, struct.error, zlib.error, zipfile.BadZipFile)


def edges_of(array: Any, *, files: bool = False) -> Edges:
    """Return the edges of the chunks, or of the `files`, which in a sharded array hold several."""
    try:
        sizes = (files and array.shards) or array.chunks
    except NotImplementedError:  # zarr's answer for chunks of unequal sizes
        each = array.write_chunk_sizes if files else array.read_chunk_sizes
        return tuple((0, *itertools.accumulate(sizes or [1])) for sizes in each)
    steps = (max(size, 1) for size in sizes)
    return tuple(range(0, max(n, 1) + s, s) for n, s in zip(array.shape, steps, strict=True))


@dataclass(frozen=True, eq=False)
class ZarrVariable(Variable):
    """An array of a store."""

    chunks: tuple[int, ...]  # the largest, if they differ
    edges: Edges
    location: Location
    array: Any
    plain: PlainChunks | None
    absent: Literal["lost", "error", "fill"]  # "lost": every chunk was written
    unclear_zero: bool  # a 0 may be a value or a mark for a missing one

    def reader(self) -> Reader:
        return _ChunkReader(self)

    def decode(self, stored: np.ndarray, role: Role) -> Column:
        if self.unclear_zero and np.any(stored == self.fill):
            raise StoreError(
                f"{self.location} holds zeros and has the fill value 0, which in Zarr v2 is both "
                "zarr's default and xarray's mark for a missing value. If they are values, pass "
                'absent_chunks="fill". If they are missing, give the array the attribute '
                "missing_value = 0, or pass xarray.open_zarr(path) in place of the path."
            )
        return super().decode(stored, role)

    @cached_property
    def fill(self) -> np.ndarray:
        """What zarr reads in an absent chunk. A v2 array may name none, and then reads zeros."""
        fill, dtype = self.array.fill_value, self.array.dtype
        return np.zeros((), dtype) if fill is None else np.array(fill, dtype)

    @cached_property
    def accepts_absent(self) -> bool:
        if self.absent != "error":
            return self.absent == "fill"
        return bool(np.all(missing(super().decode(self.fill.reshape(1), "id"))))

    def key(self, index: Index) -> str:
        """Return the name of the file that holds the chunk at `index`."""
        if self.plain is None:
            files = zip(edges_of(self.array, files=True), self.corner(index), strict=True)
            index = tuple(bisect_right(edges, span.start) - 1 for edges, span in files)
        return self.array.metadata.encode_chunk_key(index)

    def corner(self, index: Index) -> Region:
        """Return the first cell of the chunk at `index`."""
        starts = (edges[i] for edges, i in zip(self.edges, index, strict=True))
        return tuple(slice(start, start + 1) for start in starts)

    def _named(self, index: Index) -> str:
        path = self.location / self.key(index)
        if self.plain is None and edges_of(self.array, files=True) != self.edges:
            return f"The chunk {list(index)} in the shard {path}"
        return f"The chunk {path}"

    def damage(self, index: Index, error: Exception) -> StoreError:
        return StoreError(
            f"{self._named(index)} is damaged ({error}). Restore it, or write the store again."
        )

    def absence(self, index: Index) -> StoreError:
        if self.absent == "lost":
            return StoreError(
                f"{self._named(index)} is absent. Restore it, or write the store again."
            )
        return StoreError(
            f"{self._named(index)} is absent: it is lost, or it held only the fill value "
            f"{self.fill.item()!r} and was left out. Restore it, or read that value with "
            'absent_chunks="fill". If that value marks a missing one, give it as the array\'s '
            "attribute missing_value."
        )

    def cover(self, region: Region) -> Region:
        """Return the region of the whole chunks that hold `region`."""
        return tuple(
            slice(
                edges[bisect_right(edges, span.start) - 1],
                min(edges[bisect_left(edges, span.stop)], size),
            )
            for span, edges, size in zip(region, self.edges, self.shape, strict=True)
        )

    def pieces(self, cover: Region) -> Iterator[tuple[Index, Region]]:
        """Yield each chunk of a region that starts on a chunk, and its place in the region."""
        axes = [
            [
                (i, slice(edges[i] - span.start, min(edges[i + 1], span.stop) - span.start))
                for i in range(bisect_left(edges, span.start), bisect_left(edges, span.stop))
            ]
            for span, edges in zip(cover, self.edges, strict=True)
        ]
        for piece in itertools.product(*axes):
            yield tuple(axis[0] for axis in piece), tuple(axis[1] for axis in piece)


class _ChunkReader:
    """Reads regions by whole chunks, and keeps the last ones read."""

    def __init__(self, variable: ZarrVariable) -> None:
        self._variable = variable
        self._cover: Region | None = None
        self._last: Region | None = None  # one that is asked for again is then kept
        self._values = np.empty(0)
        self._dtype = variable.array.dtype
        self._chunk = np.empty(variable.chunks if variable.plain else 0, self._dtype)
        # Fresh memory costs more in page faults than the read itself, so it is all reused.
        self._scratch = np.empty(self._chunk.nbytes * 9 // 8 + 4096, np.uint8)
        self._joined = np.empty(0, self._dtype)

    def __call__(self, region: Region) -> np.ndarray:
        variable, cover = self._variable, self._cover
        if variable.plain is not None and len(region) == 1 and region != self._last:
            self._last = region
            # The usual case, one chunk of a column, skips the general bookkeeping.
            (span,), (size,) = region, variable.chunks
            if not span.start % size and span.stop == min(span.start + size, variable.shape[0]):
                key, self._cover, cover = variable.key((span.start // size,)), None, None
                with suppress(Exception):  # the general path meets the fault again, and names it
                    chunk = variable.plain.read(variable.location, key, self._chunk, self._scratch)
                    return chunk[: span.stop - span.start]
        if cover is None or any(
            span.start < held.start or span.stop > held.stop
            for span, held in zip(region, cover, strict=True)
        ):
            cover = variable.cover(region)
            load = self._through_zarr if variable.plain is None else self._directly
            with variable.location.guard():
                self._values, self._cover = load(cover), cover
        inside = tuple(
            slice(span.start - held.start, span.stop - held.start)
            for span, held in zip(region, cover, strict=True)
        )
        return self._values[inside] if inside else self._values

    def _directly(self, cover: Region) -> np.ndarray:
        variable = self._variable
        assert variable.plain is not None
        pieces, shape = list(variable.pieces(cover)), tuple(s.stop - s.start for s in cover)
        if len(pieces) != 1 and self._joined.shape != shape:
            self._joined = np.empty(shape, self._dtype)
        for index, piece in pieces:
            try:
                chunk = variable.plain.read(
                    variable.location, variable.key(index), self._chunk, self._scratch
                )
            except FileNotFoundError:
                if not variable.accepts_absent:
                    raise variable.absence(index) from None
                chunk = np.full_like(self._chunk, variable.fill)
            except _DAMAGE as error:
                raise variable.damage(index, error) from None
            chunk = chunk[tuple(slice(span.stop - span.start) for span in piece)]
            if len(pieces) == 1:
                return chunk
            self._joined[piece] = chunk
        return self._joined

    def _through_zarr(self, cover: Region) -> np.ndarray:
        variable = self._variable
        try:
            values = np.asarray(variable.array[cover])
        except Exception:
            for index, _ in variable.pieces(cover):
                try:
                    variable.array[variable.corner(index)]
                except _DAMAGE as error:
                    raise variable.damage(index, error) from None
            raise
        for index, piece in () if variable.accepts_absent else variable.pieces(cover):
            part = np.asarray(values[piece])
            if self._is_fill(part.flat[0]) and self._is_fill(part) and self._is_absent(index):
                raise variable.absence(index)
        return values

    def _is_fill(self, values: Any) -> bool:
        fill = self._variable.fill
        return bool(np.all(values == fill if fill == fill else values != values))

    def _is_absent(self, index: Index) -> bool:
        """Read a chunk that shows only the fill value again, as if the array had another.

        Only an absent chunk then changes. zarr has no public way to ask a shard what it holds.
        """
        variable, array = self._variable, self._variable.array
        zero, one = (make((), self._dtype)[()] for make in (np.zeros, np.ones))
        metadata = replace(array.metadata, fill_value=one if self._is_fill(zero) else zero)
        other = zarr.Array(zarr.AsyncArray(metadata, array.store_path))
        return not self._is_fill(other[variable.corner(index)])
