"""What a source reads, as a DataFrame to compare with what was written."""

import dask
import numpy as np
import pandas as pd

from mtl_stream.columns.blocks import Coded
from mtl_stream.sources.base import Opening
from mtl_stream.sources.opening import open_source


def _values(column):
    if not isinstance(column, Coded):
        assert column.ndim == 1
        assert column.flags.c_contiguous
        return column.copy()
    assert len(set(column.values.tolist())) == len(column.values)
    return np.array([*column.values, None], object)[column.codes]


def read(data, columns=None, *, ids=(), n_parts=3, **options):
    source = open_source(data, Opening(**options))
    columns = list(source.table_names() if columns is None else columns)
    source.require(columns)
    roles = {name: "id" if name in ids else "value" for name in columns}
    parts = dask.compute(*source.parts(roles, n_parts), traverse=False)
    blocks = [{name: _values(b[name]) for name in columns} for part in parts for b in part()]
    frames = [
        pd.DataFrame({name: pd.Series(v, dtype=v.dtype) for name, v in block.items()})
        for block in blocks
    ]
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=columns)


def cells(column):
    return [None if pd.isna(value) else value for value in column.tolist()]


def assert_same(got, expected):
    assert len(got) == len(expected)
    for name in expected:
        assert cells(got[name]) == cells(expected[name]), name
