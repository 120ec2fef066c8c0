"""A Stata file, read in blocks by pandas."""

from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from functools import partial

import pandas as pd

from mtl_stream.columns.blocks import Block, Roles, rows_across
from mtl_stream.columns.conversion import from_pandas
from mtl_stream.errors import DataError
from mtl_stream.io.location import Location
from mtl_stream.sources.base import Opening, Parts, StoredSource
from mtl_stream.sources.file_bytes import random_access


def _frames(
    location: Location, n_rows: int, columns: list[str] | None, *, labels: bool
) -> Generator[pd.DataFrame, None, None]:
    with (
        random_access(location) as file,
        pd.read_stata(file, iterator=True) as reader,
        suppress(StopIteration),
    ):
        while len(frame := reader.read(n_rows, convert_categoricals=labels, columns=columns)):
            yield frame


def _blocks(location: Location, n_rows: int, roles: Roles, labelled: list[str]) -> Iterator[Block]:
    plain = [name for name in roles if name not in labelled]
    readers = [
        _frames(location, n_rows, names, labels=names is labelled)
        for names in (labelled, plain)
        if names
    ]
    for frames in zip(*readers, strict=True):
        yield {
            # Empty text is Stata's missing value.
            name: from_pandas(values.mask(values.isin([""])).array, name, roles[name])
            for frame in frames
            for name, values in frame.items()
        }


class StataSource(StoredSource):
    """One `.dta` file. A column whose values all have labels is a category of those labels."""

    def __init__(self, location: Location, opening: Opening) -> None:
        super().__init__(location, opening)
        with closing(_frames(location, 1, None, labels=True)) as frames:
            if (first := next(frames, None)) is None:
                raise DataError(f"{location} has no rows. Leave it out.")
        self.names, self._labelled = list(first), list(first.select_dtypes("category"))

    def parts(self, roles: Roles, n_parts: int) -> Parts:
        n_rows = rows_across(len(self.names))  # pandas reads every column before it picks some
        labelled = [name for name in self._labelled if name in roles]
        # Labels on only some values, such as the ends of a scale, leave a column numbers.
        for frame in _frames(self.location, n_rows, labelled, labels=True) if labelled else ():
            labelled = [
                name
                for name in labelled
                if all(isinstance(level, str) for level in frame[name].cat.categories)
            ]
        return [partial(_blocks, self.location, n_rows, roles, labelled)]
