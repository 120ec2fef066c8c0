"""Data and comparisons shared by the tests of the streaming pass."""

from functools import partial

import numpy as np
import pandas as pd
import xarray as xr

from mtl_stream.sources.base import Source, split
from mtl_stream.sources.opening import open_source

FORMULA = "y ~ kind * day + (log(price) | store)"


def sales(n=3000):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "store": rng.integers(30, size=n),
            "kind": rng.choice(["plain", "deal", "bulk"], n),
            "day": rng.integers(28, size=n),
            "price": rng.uniform(1, 5, n),
            "w": rng.uniform(0.5, 2, n),
            "y": rng.normal(size=n),
        }
    )


def write_zarr(frame, folder, rows=100):
    columns = {name: ("row", frame[name].to_numpy()) for name in frame}
    encoding = {name: {"chunks": (rows,)} for name in frame}
    xr.Dataset(columns).to_zarr(folder / "rows.zarr", consolidated=False, encoding=encoding)
    return folder / "rows.zarr"


def as_block(frame):
    return next(open_source(frame).blocks(dict.fromkeys(frame, "value")))


class Blocks(Source):
    """A source of chosen blocks: `Blocks(frame, rows_in_each)` or `Blocks(frame, frame, ...)`."""

    def __init__(self, *frames):
        if isinstance(size := frames[-1], int):
            frames = [frames[0][start : start + size] for start in range(0, len(frames[0]), size)]
        self.frames, self.names, self.reads = frames, list(frames[0]), 0

    def parts(self, roles, n_parts):
        return [partial(self.read, list(roles), run) for run in split(len(self.frames), n_parts)]

    def read(self, columns, run):
        for place in run:
            self.reads += 1
            yield as_block(self.frames[place][columns])


def assert_same(found, expected):
    pd.testing.assert_index_equal(found.units, expected.units)
    assert found.levels == expected.levels
    np.testing.assert_array_equal(found.count, expected.count)
    for name in ("weight", "mean", "cross"):
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), 1e-10, 1e-8)
    np.testing.assert_allclose(found.moments().log_weight, expected.moments().log_weight, 1e-10)


def assert_matches_rows(summaries, frame, names, units, weights=None):
    """Compare with two-pass sums in NumPy."""
    rows = frame.assign(_w=frame[weights] if weights else 1.0)
    rows = rows.dropna(subset=[*names, *units, "_w"]).query("_w > 0")
    groups = rows.groupby(units)
    assert summaries.units.tolist() == groups.size().index.tolist()
    assert summaries.units.names == units
    assert summaries.n_dropped == len(frame) - len(rows)
    np.testing.assert_array_equal(summaries.count, groups.size())

    unit, w, values = groups.ngroup().to_numpy(), rows._w.to_numpy(), rows[names].to_numpy(float)
    total = np.bincount(unit, w)
    mean = np.stack([np.bincount(unit, w * column) / total for column in values.T], 1)
    gaps = (values - mean[unit]).T
    pairs = zip(*np.triu_indices(len(names)), strict=True)
    cross = np.stack([np.bincount(unit, w * gaps[j] * gaps[k]) for j, k in pairs], 1)
    for found, expected in zip(
        (summaries.weight, summaries.mean, summaries.cross, summaries.moments().log_weight),
        (total, mean, cross, np.log(w).sum()),
        strict=True,
    ):
        np.testing.assert_allclose(found, expected, rtol=1e-10, atol=1e-9)
