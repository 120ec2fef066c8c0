"""NOAA's nClimDiv: monthly climate of the 344 divisions of the contiguous United States."""

import os
import pathlib

import numpy as np
import pandas as pd

from mtl_stream.columns.blocks import Roles, as_coded
from mtl_stream.errors import DataError
from mtl_stream.sources.opening import open_source

# Column: the part of NOAA's file name, the element code, and the value that means missing.
_ELEMENTS = {
    "tavg": ("tmpc", "02", -99.9),
    "pcpn": ("pcpn", "01", -9.99),
    "pdsi": ("pdsi", "05", -99.99),
    "phdi": ("phdi", "06", -99.99),
    "zndx": ("zndx", "07", -99.99),
}
_KEYS = ["division", "year", "month"]
_SEASONS = {"summer": (6, 7, 8), "fall": (9, 10, 11), "winter": (12, 1, 2)}
_LAST_CONTIGUOUS_STATE = "48"
_RECORD_LENGTH = 94  # a key of 10 characters, and 12 months of 7


def _read_element(folder: pathlib.Path, name: str) -> pd.Series:
    """Read the newest file of one element. A record is one division's twelve months."""
    part, code, missing = _ELEMENTS[name]
    files = sorted(folder.glob(f"climdiv-{part}dv-*"), key=lambda file: file.name.split("-")[-1])
    if not files:
        raise DataError(f"{folder} has no file climdiv-{part}dv-*. Download it from NOAA.")
    keys, values = [], []
    for number, line in enumerate(files[-1].read_text("utf-8-sig", "replace").splitlines(), 1):
        if not (line := line.rstrip()):
            continue
        try:
            if len(line) != _RECORD_LENGTH or line[4:6] != code or not line[:10].isdecimal():
                raise ValueError
            months = [float(line[start : start + 7]) for start in range(10, _RECORD_LENGTH, 7)]
        except ValueError:
            raise DataError(
                f"Line {number} of {files[-1]} is not a divisional record of element {code}: "
                f"{line[:24]!r}. Download the file again."
            ) from None
        if line[:2] <= _LAST_CONTIGUOUS_STATE:
            keys.append((line[:4], int(line[6:10])))
            values.append(months)
    index = pd.MultiIndex.from_tuples(keys, names=_KEYS[:2])
    if index.empty or index.has_duplicates:
        raise DataError(f"{files[-1]} is empty or repeats a record. Download the file again.")
    series = pd.DataFrame(values, index, pd.RangeIndex(1, 13, name="month")).stack()
    return series.mask(series == missing).rename(name)


def _read_table(path: pathlib.Path) -> pd.DataFrame:
    frames = []
    roles: Roles = {name: "id" if name == "division" else "value" for name in (*_KEYS, *_ELEMENTS)}
    for block in open_source(path).blocks(roles):
        division = as_coded(block["division"])
        # A spreadsheet drops the leading zero of the four-digit code.
        codes = np.array([*(str(code).zfill(4) for code in division.values), None])
        frames.append(pd.DataFrame({**block, "division": codes[division.codes]}))
    if not frames:
        raise DataError(f"{path} has no rows.")
    return pd.concat(frames).dropna(subset=_KEYS).astype({"year": int, "month": int})


def read_nclimdiv(path: str | os.PathLike[str]) -> pd.DataFrame:
    """Return one row for each division and month, sorted by division and time.

    `path` is a table with the columns `division, year, month, tavg, pcpn, pdsi, phdi, zndx`, or a
    folder of NOAA's fixed-width files `climdiv-tmpcdv-*`, `-pcpndv-`, `-pdsidv-`, `-phdidv-` and
    `-zndxdv-`, of which Alaska is left out. The result also has the indicators `summer`, `fall`
    and `winter`.
    """
    path = pathlib.Path(path)
    if path.is_dir() and not any(path.glob("climdiv-*")):
        path = max(path.glob("nclimdiv*.csv*"), default=path)
    if path.is_dir():
        frame = pd.concat([_read_element(path, name) for name in _ELEMENTS], axis=1).reset_index()
    else:
        frame = _read_table(path)
    frame = frame.dropna(subset=list(_ELEMENTS), how="all").sort_values(_KEYS, ignore_index=True)
    seasons = {name: frame["month"].isin(months).astype(float) for name, months in _SEASONS.items()}
    return frame.astype({"division": str}).assign(**seasons)
