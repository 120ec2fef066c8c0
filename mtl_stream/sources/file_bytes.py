"""The bytes of a file: at any offset, or from the start, unpacked and as UTF-8."""

import codecs
import io
import lzma
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import pyarrow as pa

from mtl_stream.errors import DataError, MtlError
from mtl_stream.io.location import Location
from mtl_stream.sources.file_names import CODECS, endings, is_hidden, is_note

# aiohttp allows a whole request this long. A download of any size gets it for each wait instead.
_STALL_SECONDS = 300


def text_options(read_options: Mapping[str, str] | None) -> tuple[str, str | None]:
    """Return the encoding and any separator, checked."""
    encoding, separator = ((read_options or {}).get(name) for name in ("encoding", "sep"))
    encoding = "utf-8" if encoding is None else encoding
    try:
        "".encode(encoding)  # unlike a look-up, this refuses codecs such as hex
    except (LookupError, TypeError, ValueError):
        raise MtlError(
            f"The encoding {encoding!r} is unknown. Give one such as 'cp1252' or 'utf-16'."
        ) from None
    separator = "\t" if separator == r"\t" else separator  # as a shell passes it
    if separator is not None and not (
        isinstance(separator, str)
        and len(separator) == 1
        and separator.isascii()
        and not (separator.isalnum() or separator in '"\r\n\0')
    ):
        raise MtlError(f"sep is one ASCII mark, such as ';' or '\\t', and cannot be {separator!r}.")
    return codecs.lookup(encoding).name.removesuffix("-sig"), separator


def serves_ranges(location: Location) -> bool:
    """Return whether a file can be read from any offset, which some HTTP servers do not allow."""
    if not location.is_web:
        return True
    with location.guard(), location.fs.open(location.path, cache_type="none") as file:
        try:
            file.seek(1)
            file.read(1)
        except ValueError:
            return False
    return True


def _download(location: Location) -> io.BufferedReader:
    from aiohttp import ClientTimeout

    patience = ClientTimeout(sock_connect=_STALL_SECONDS, sock_read=_STALL_SECONDS)
    # A stream's size is never used, and giving one spares the request for it.
    file = location.fs.open(location.path, block_size=0, size=1, timeout=patience)
    return io.BufferedReader(file)


@contextmanager
def random_access(location: Location) -> Iterator[pa.NativeFile]:
    """Open a file to read at any offset: in place, or else as a temporary copy."""
    with location.guard(), ExitStack() as stack:
        if serves_ranges(location):
            yield stack.enter_context(location.open())
            return
        copy = stack.enter_context(tempfile.TemporaryFile())
        shutil.copyfileobj(stack.enter_context(_download(location)), copy)
        copy.seek(0)
        yield pa.PythonFile(copy, "r")


@contextmanager
def in_order(location: Location) -> Iterator[pa.NativeFile]:
    """Open a file to read from its start."""
    with location.guard():
        ranges = serves_ranges(location)
        with location.open() if ranges else pa.PythonFile(_download(location), "r") as stream:
            yield stream


@contextmanager
def open_zip(location: Location) -> Iterator[zipfile.ZipFile]:
    with random_access(location) as file, zipfile.ZipFile(file) as archive:
        yield archive


def _only_table(archive: zipfile.ZipFile, location: Location) -> str:
    files = [name for name in archive.namelist() if not name.endswith("/")]
    names = [name for name in files if not is_hidden(name) and not is_note(name)] or files
    if len(names) != 1:
        listed = f", among them {names[0]} and {names[1]}" if names else ""
        raise DataError(
            f"{location} holds {len(names)} files{listed}. A ZIP file is read only if it holds "
            "one table. Unpack it, and give the folder."
        )
    return names[0]


@dataclass(frozen=True)
class TextFile:
    """A file of text, compressed or not."""

    location: Location
    encoding: str = "utf-8"

    @property
    def _codec(self) -> str | None:
        return CODECS.get(endings(self.location.name)[2])

    def is_divisible(self) -> bool:
        """Return whether reading can start at any byte."""
        return not self._codec and self.encoding == "utf-8" and serves_ranges(self.location)

    def undecodable(self) -> DataError:
        """Return the error for bytes that are not in the file's encoding."""
        return DataError(
            f"{self.location} is not {self.encoding.upper()} text. Name its encoding, as in "
            "read_options={'encoding': 'cp1252'} or --encoding cp1252. Windows programs mostly "
            "write cp1252 (Windows-1252) or utf-16."
        )

    def _unpacked(self, stack: ExitStack) -> pa.NativeFile:
        if self._codec == "zip":
            archive = stack.enter_context(open_zip(self.location))
            member = archive.open(_only_table(archive, self.location))
            return pa.PythonFile(stack.enter_context(member), "r")
        stream = stack.enter_context(in_order(self.location))
        if self._codec == "xz":
            return pa.PythonFile(stack.enter_context(lzma.open(stream)), "r")
        return pa.CompressedInputStream(stream, self._codec) if self._codec else stream

    @contextmanager
    def open(self, start: int = 0, stop: int | None = None) -> Iterator[pa.NativeFile]:
        """Open the text as UTF-8, from the byte `start`. Only a divisible file has a `stop`."""
        with self.location.guard(), ExitStack() as stack:
            stream = pa.transcoding_input_stream(self._unpacked(stack), self.encoding, "utf-8")
            try:
                if stop is None:
                    stream.read(start)
                yield stream if stop is None else stream.get_stream(start, stop - start)
            except UnicodeError:
                raise self.undecodable() from None

    def head(self, n_bytes: int) -> bytes:
        """Return the start of the text."""
        with self.open() as stream:
            head = stream.read(n_bytes)
        # UTF-16 that is taken for another encoding has a zero beside every letter.
        if b"\0" in head[:1024]:
            raise self.undecodable()
        return head
