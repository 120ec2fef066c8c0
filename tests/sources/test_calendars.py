"""CF times on every calendar, against dates worked out by hand and against cftime."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import mtl_stream as mtl
from mtl_stream.formula.expressions import evaluate, parse_filter
from mtl_stream.sources.opening import open_source
from tests.support.source_rows import cells, read

CALENDARS = ["standard", "proleptic_gregorian", "julian", "noleap", "all_leap", "360_day"]


def times(counts, units, calendar="standard"):
    return xr.Dataset({"time": ("row", np.array(counts), {"units": units, "calendar": calendar})})


def spelt(data):
    return [value and str(value) for value in cells(read(data, ids=["time"])["time"])]


@pytest.mark.parametrize(
    ("count", "units", "calendar", "date"),
    [
        (59, "days since 2004-01-01", "noleap", "2004-03-01 00:00:00"),
        (365 * 3, "days since 0001-01-01", "365_day", "0004-01-01 00:00:00"),
        (59.5, "days since 2001-1-1", "360_day", "2001-02-30 12:00:00"),
        (13, "months since 2001-01-16", "360_day", "2002-02-16 00:00:00"),
        (59, "days since 2001-01-01", "all_leap", "2001-02-29 00:00:00"),
        (59, "days since 1900-01-01", "julian", "1900-02-29 00:00:00"),
        (1, "days since 1582-10-04", "gregorian", "1582-10-15 00:00:00"),
        (17_067_072, "hours since 1-1-1 00:00:0.0", "standard", "1948-01-01 00:00:00"),
        (2_451_545, "days since -4713-01-01 12:00", "standard", "2000-01-01 12:00:00"),
        (0, "days since 2300-01-01", "standard", "2300-01-01 00:00:00"),
        (1, "Hours Since 2000-01-01T00:00:00 -6:30", "Standard", "2000-01-01 07:30:00"),
        (1, "s since 20000102 UTC", "standard", "2000-01-02 00:00:01"),
        (1, "days since 01-01-1970", "standard", "1970-01-02 00:00:00"),
        (54_787 + 1 / 24, "days since 1850-01-01", "standard", "2000-01-02 01:00:00"),
    ],
)
def test_dates(count, units, calendar, date):
    assert spelt(times([count], units, calendar)) == [date]
    assert spelt(times([np.nan, count], units, calendar)) == [None, date]


@pytest.mark.parametrize("calendar", CALENDARS)
def test_counts_and_cftime_objects_give_the_dates_of_cftime(calendar):
    cftime = pytest.importorskip("cftime")
    counts = np.random.default_rng(0).integers(-(10**7), 10**7, 300) / 24
    units = "days since 1850-03-01 06:00"
    dates = cftime.num2date(counts, units, calendar)
    assert spelt(times(counts, units, calendar)) == list(map(str, dates))
    assert spelt(xr.Dataset({"time": ("row", dates)})) == list(map(str, dates))


def test_a_dataset_that_xarray_decoded_has_the_ids_of_its_file():
    stored = times([*(54_787 + np.arange(48) / 24), np.nan], "days since 1850-01-01")
    hours = [*map(str, pd.date_range("2000-01-02", periods=48, freq="h")), None]
    assert spelt(stored) == spelt(xr.decode_cf(stored)) == hours


@pytest.mark.parametrize(
    ("units", "calendar"),
    [
        ("months since 1960-01-01", "standard"),
        ("days since admission", "standard"),
        ("days since 2000-01-01", "none"),
    ],
)
def test_times_that_are_no_dates_stay_numbers(units, calendar):
    assert read(times([0.5, 1.5], units, calendar))["time"].tolist() == [0.5, 1.5]


@pytest.mark.parametrize(
    ("count", "units", "calendar", "message"),
    [
        (0, "days since 2000-01-01", "lunar", "unknown calendar 'lunar'"),
        (0, "days since 2000-02-29", "noleap", "no such day"),
        (1e20, "days since 2000-01-01", "noleap", "missing_value"),
        (59, "days since 1500-01-01", "standard", "29 February 1500"),
    ],
)
def test_impossible_times_are_refused(count, units, calendar, message):
    with pytest.raises(mtl.DataError, match=message):
        read(times([count], units, calendar))


@pytest.mark.parametrize(("calendar", "n_days"), [("noleap", 365), ("360_day", 360)])
def test_yearly_files_count_from_their_own_year(calendar, n_days, tmp_path):
    (run := tmp_path / "run").mkdir()
    for year in (2003, 2004):
        dataset = times(np.arange(n_days), f"days since {year}-01-01", calendar)
        dataset["y"] = ("row", np.random.default_rng(year).normal(size=n_days))
        dataset.to_netcdf(run / f"{year}.nc", engine="h5netcdf")
    for data in (run, mtl.convert(run, tmp_path / "rows.zarr")):
        units = mtl.summarize(data, "y ~ (1 | time)").units
        assert (len(units), units[n_days]) == (2 * n_days, "2004-01-01 00:00:00")


@pytest.mark.parametrize(
    ("calendar", "n_days", "february"),
    [("noleap", 365, 28), ("all_leap", 366, 29), ("360_day", 360, 30)],
)
@pytest.mark.parametrize("year", ["0000", "2003"])
def test_filters_and_fields_follow_the_calendar(calendar, n_days, february, year):
    dataset = times(np.arange(2 * n_days) + 0.5, f"days since {year}-01-01", calendar)
    dataset["y"] = ("row", np.random.default_rng(0).normal(size=2 * n_days))
    expected = {
        "month(time) == 2": 2 * february,
        f"year(time) == {int(year) + 1}": n_days,
        "quarter(time) == 1": 2 * (n_days - 275 if february < 30 else 90),
        f"month(time) == 2 and day(time) == {february} and hour(time) == 12": 2,
        f"time >= '{year}-02-01' and time < '{year}-03-01'": february,
        f"time > '{year}-02-27' and time <= '{year}-02-30 12:00'": february - 26,
        f"time in ['{year}-02-{february}T12:00']": 1,
    }
    for where, n_rows in expected.items():
        assert mtl.summarize(dataset, "y ~ (1 | time)", where=where).n_rows == n_rows, where


def computed(data, expression):
    blocks = open_source(data).blocks({"time": "value"})
    return np.concatenate([evaluate(parse_filter(expression), block) for block in blocks]).tolist()


@pytest.mark.parametrize("calendar", CALENDARS[2:])
def test_the_day_of_the_year_follows_the_calendar(calendar, tmp_path):
    counts, units = np.arange(0, 800, 13), "days since 1899-01-01"
    dates = pytest.importorskip("cftime").num2date(counts, units, calendar)
    dataset, frame = times(counts, units, calendar), pd.DataFrame({"time": dates})
    store = mtl.convert(dataset, tmp_path / "rows.zarr")
    for data in (
        *(dataset, xr.Dataset({"time": ("row", dates)}), [dataset]),
        *(store, xr.open_zarr(store, consolidated=False)),
        *(frame, frame.astype("category"), {"time": frame["time"], "y": counts}),
    ):
        assert computed(data, "dayofyear(time)") == [date.dayofyr for date in dates]
        with pytest.raises(mtl.DataError, match=rf"weekday\(time\) .* {calendar} calendar"):
            computed(data, "weekday(time)")


def test_a_store_of_two_calendars_has_no_day_of_the_year(tmp_path):
    runs = [times([60], "days since 2004-01-01", calendar) for calendar in ("noleap", "360_day")]
    assert computed(runs, "dayofyear(time)") == [61, 61]
    with pytest.raises(mtl.DataError, match="mixed calendar"):
        computed(mtl.convert(runs, tmp_path / "rows.zarr"), "dayofyear(time)")
