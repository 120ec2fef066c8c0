"""Zarr stores, v2 and v3: ours, xarray's and plain groups of arrays."""

import base64
import itertools
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import zarr

from mtl_stream.errors import StoreError
from mtl_stream.io.atomic import kind_in
from mtl_stream.io.location import Location
from mtl_stream.io.stores import check_version, open_group
from mtl_stream.sources.absent import held_fill_value
from mtl_stream.sources.arrays import ArraySource, Care, Reader, Region, Variable
from mtl_stream.sources.base import Opening, StoredSource
from mtl_stream.sources.cf import missing_marks
from mtl_stream.sources.chunks import PlainChunks, plain_chunks
from mtl_stream.sources.levels import with_levels

Index = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class ZarrVariable(Variable):
    """An array of a store."""

    chunks: tuple[int, ...]
    location: Location
    array: Any
    plain: PlainChunks | None
    complete: bool  # every chunk was written, so an absent one is lost

    def reader(self, care: Care) -> Reader:
        return _ChunkReader(self, care)

    def key(self, index: Index) -> str:
        """Return the name of the file that holds the chunk at `index`."""
        if self.plain is None and (shards := self.array.shards):
            index = tuple(i * c // s for i, c, s in zip(index, self.chunks, shards, strict=True))
        return self.array.metadata.encode_chunk_key(index)

    def fault(self, index: Index, cause: str) -> StoreError:
        return StoreError(
            f"The chunk {self.location / self.key(index)} is {cause}. "
            "Restore it, or write the store again."
        )

    def pieces(self, region: Region) -> Iterator[tuple[Index, Region]]:
        """Yield each chunk of a region that starts on a chunk, and its place in the region."""
        axes = [
            [
                (
                    start // size,
                    slice(start - span.start, min(start + size, span.stop) - span.start),
                )
                for start in range(span.start, span.stop, size)
            ]
            for span, size in zip(region, self.chunks, strict=True)
        ]
        for piece in itertools.product(*axes):
            yield tuple(axis[0] for axis in piece), tuple(axis[1] for axis in piece)


class _ChunkReader:
    """Reads regions by whole chunks, and keeps the last ones read."""

    def __init__(self, variable: ZarrVariable, care: Care) -> None:
        self._variable, self._care = variable, care
        self._cover: Region | None = None
        self._last: Region | None = None  # one that is asked for again is then kept
        self._values = np.empty(0)
        self._dtype = variable.array.dtype
        self._chunk = np.empty(variable.chunks if variable.plain else 0, self._dtype)
        # Fresh memory costs more in page faults than the read itself, so it is all reused.
        self._scratch = np.empty(self._chunk.nbytes * 9 // 8 + 4096, np.uint8)
        self._joined = np.empty(0, self._dtype)
        self._fill = variable.array.fill_value
        self._verdicts: dict[Index, bool] = {}
        self.doubt: Exception | None = None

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
            cover = tuple(
                slice(span.start // size * size, min(-(-span.stop // size) * size, limit))
                for span, size, limit in zip(region, variable.chunks, variable.shape, strict=True)
            )
            with variable.location.guard():
                self._values, self._cover = self._load(cover), cover
        inside = tuple(
            slice(span.start - held.start, span.stop - held.start)
            for span, held in zip(region, cover, strict=True)
        )
        return self._values[inside] if inside else self._values

    def _load(self, cover: Region) -> np.ndarray:
        variable = self._variable
        pieces = list(variable.pieces(cover))
        read = self._through_zarr if variable.plain is None else self._directly
        values, absent = read(cover, pieces)
        if absent and variable.complete:
            raise variable.fault(absent[0][0], "absent")
        lost = [(index, piece) for index, piece in absent if not self._held_fill_value(index)]
        if not lost:
            return values
        self.doubt = StoreError(
            f"The chunk {variable.location / variable.key(lost[0][0])} is absent. Its neighbours "
            f"do not suggest that it held only the fill value {np.asarray(self._fill).item()!r}, "
            "so reading it would invent rows. Restore it; or, if it did hold that value, pass "
            "xarray.open_zarr(path) in place of the path."
        )
        mask = np.zeros(values.shape, bool)
        for _, piece in lost:
            mask[piece] = True
        return np.ma.MaskedArray(values, mask)

    def _held_fill_value(self, index: Index) -> bool:
        variable, fill = self._variable, self._fill
        if not index or fill != fill or fill in missing_marks(variable.attrs):
            return True
        if fill is None:  # zarr v2 leaves the values undefined, and reads zeros
            fill = np.zeros((), self._dtype)[()]
        if index not in self._verdicts:
            verdict, run = held_fill_value(variable.array, index, fill, self._care)
            self._verdicts |= {(place, *index[1:]): verdict for place in run}
        return self._verdicts[index]

    def _directly(self, cover: Region, pieces: list[Any]) -> tuple[np.ndarray, list[Any]]:
        variable, absent = self._variable, []
        assert variable.plain is not None
        shape = tuple(span.stop - span.start for span in cover)
        if len(pieces) != 1 and self._joined.shape != shape:
            self._joined = np.empty(shape, self._dtype)
        values = self._joined
        for index, piece in pieces:
            try:
                chunk = variable.plain.read(
                    variable.location, variable.key(index), self._chunk, self._scratch
                )
            except FileNotFoundError:
                chunk = np.full_like(self._chunk, self._fill or 0)
                absent.append((index, piece))
            except (ValueError, RuntimeError) as error:
                raise variable.fault(index, f"damaged ({error})") from None
            chunk = chunk[tuple(slice(span.stop - span.start) for span in piece)]
            if len(pieces) == 1:
                return chunk, absent
            values[piece] = chunk
        return values, absent

    def _through_zarr(self, cover: Region, pieces: list[Any]) -> tuple[np.ndarray, list[Any]]:
        variable = self._variable
        try:
            values = np.asarray(variable.array[cover])
        except Exception:
            for index, _ in pieces:
                spans = zip(index, variable.chunks, strict=True)
                try:
                    variable.array[tuple(slice(i * size, (i + 1) * size) for i, size in spans)]
                except (ValueError, RuntimeError, EOFError, struct.error) as error:
                    raise variable.fault(index, f"damaged ({error})") from None
            raise
        fill = np.zeros((), self._dtype) if self._fill is None else self._fill

        def is_absent(index: Index, piece: Region) -> bool:
            part = np.asarray(values[piece])
            if part.flat[0] != fill or np.any(part != fill):
                return False
            path = (variable.location / variable.key(index)).path
            return bool(variable.array.shards) or not variable.location.fs.exists(path)

        return values, [piece for piece in pieces if is_absent(*piece)]


def _dims(array: Any) -> tuple[str, ...] | None:
    dims = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return tuple(dims) if dims and all(dims) else None


def _cf_attrs(array: Any) -> Mapping[str, Any]:
    """Return the attributes with `_FillValue` as xarray reads it."""
    attrs = dict(array.attrs)
    if array.metadata.zarr_format == 2 and "_ARRAY_DIMENSIONS" in attrs:
        attrs.setdefault("_FillValue", array.fill_value)
    elif array.dtype.kind == "f" and isinstance(packed := attrs.get("_FillValue"), str):
        attrs["_FillValue"] = struct.unpack("<d", base64.b64decode(packed))[0]
    return {key: value for key, value in attrs.items() if value is not None}


def _variable(location: Location, array: Any, *, ours: bool) -> Variable:
    return ZarrVariable(
        name=location.name,
        dims=_dims(array) or tuple(f"axis{i}_{size}" for i, size in enumerate(array.shape)),
        shape=array.shape,
        chunks=array.chunks,
        attrs=_cf_attrs(array),
        location=location,
        array=array,
        plain=plain_chunks(array),
        # A copy made by xarray keeps our attributes, adds this one, and leaves out chunks of NaN.
        complete=ours and "_FillValue" not in _cf_attrs(array),
    )


class ZarrSource(StoredSource, ArraySource):
    """The arrays at the top of a Zarr group."""

    def __init__(self, location: Location, opening: Opening) -> None:
        StoredSource.__init__(self, location, opening)
        with location.guard():
            try:
                # Consolidated metadata can be older than the arrays; a web server cannot list.
                group = open_group(
                    location,
                    mode="r",
                    use_consolidated=None if "http" in location.fs.protocol else False,
                )
            except (zarr.errors.ContainsArrayError, zarr.errors.NodeTypeValidationError):
                raise StoreError(
                    f"{location} is one Zarr array. Give the group that holds all the columns."
                ) from None
            if (kind := kind_in(group.attrs)) not in (None, "rows"):
                raise StoreError(f"{location} is a saved result and holds no rows. Use load().")
            if ours := kind == "rows":
                check_version(location, group.attrs)
            arrays = self._arrays(group)
            variables = [_variable(location / name, arrays[name], ours=ours) for name in arrays]
        if not variables:
            raise StoreError(
                f"{location} holds no arrays. If they are in a subgroup, give its path."
            )
        grid = group.attrs.get("grid", {}) if ours else {}
        self._axes = {dim: v for v in variables for dim in grid if grid[dim] == v.name}
        variables = with_levels(variables, group.attrs) if ours else variables
        ArraySource.__init__(self, variables, str(location))
        if ours:
            self.names = [variable.name for variable in variables]

    def _arrays(self, group: Any) -> dict[str, Any]:
        if group.metadata.consolidated_metadata:
            return dict(sorted(group.arrays()))
        # zarr's own listing warns of stray files such as .DS_Store.
        self.location.fs.invalidate_cache()
        entries = self.location.fs.ls(self.location.path, detail=True)
        folders = [e["name"] for e in entries if e["type"] != "file" or e.get("islink")]
        names = sorted(folder.rstrip("/").rpartition("/")[2] for folder in folders)
        return {name: node for name in names if isinstance(node := group.get(name), zarr.Array)}

    def require_chunks(self, columns: Iterable[str]) -> None:
        """Refuse a store of ours that lacks a chunk of `columns`, without reading any."""
        for variable in map(self._variables.get, columns):
            if isinstance(variable, ZarrVariable) and variable.complete:
                stored = variable.location.files()
                for index, _ in variable.pieces(tuple(slice(0, n) for n in variable.shape)):
                    if (variable.location / variable.key(index)).path not in stored:
                        raise variable.fault(index, "absent")

    def grid(self, unit_columns: Sequence[str]) -> dict[str, np.ndarray] | None:
        if self._axes and set(unit_columns) <= set(self._axes):
            return {name: self._axes[name].whole() for name in unit_columns}
        return super().grid(unit_columns)
