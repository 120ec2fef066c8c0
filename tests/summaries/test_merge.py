from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mtl_stream as mtl
from tests.support.summary_checks import FORMULA, Blocks, assert_same, sales, write_zarr


@given(
    st.sampled_from(["day", "kind", "store"]), st.sets(st.integers(1, 2999), min_size=1, max_size=4)
)
def test_merge_equals_one_pass(order, cuts):
    frame, edges = sales().sort_values(order), [0, *sorted(cuts), 3000]
    formulas = [
        "y ~ kind * day + (log(price) | store:kind)",
        "y~day*`kind`+(1+log(price)|store:kind)",
    ]
    parts = [
        mtl.summarize(frame[edges[i] : edges[i + 1]], formulas[i % 2], weights="w")
        for i in range(len(edges) - 1)
    ]
    assert_same(mtl.merge(parts), mtl.summarize(frame, formulas[0], weights="w"))


def test_the_same_data_twice_is_refused_in_any_order_or_format(tmp_path):
    frame = sales()
    first, other = mtl.summarize(frame, FORMULA), mtl.summarize(frame.assign(y=-frame.y), FORMULA)
    mtl.merge([first, other]).save(tmp_path / "both")
    shuffled = frame.sample(frac=1, random_state=1)
    for data in (
        Blocks(shuffled, 77),
        write_zarr(shuffled, tmp_path, 999),
        frame.astype({"store": "f4"}),
    ):
        with pytest.raises(mtl.DataError, match="1 and 2 hold the same data"):
            mtl.merge([tmp_path / "both", mtl.summarize(data, FORMULA)])


def test_data_that_differ_little_are_merged():
    frame = sales()
    changed = frame.copy()
    changed.loc[5, "y"] += 0.01
    versions = [frame, changed, frame.assign(store=frame.store + 100)]
    assert mtl.merge(mtl.summarize(rows, FORMULA) for rows in versions).n_rows == 9000


def test_mismatches_are_refused():
    first, rest = mtl.summarize(sales()[:99], FORMULA), sales()[99:]
    for parts, message in [
        ([first, mtl.summarize(rest, "y ~ day + (1 | store)")], "different models"),
        ([first, mtl.summarize(rest, FORMULA, weights="w")], "different weights"),
        (
            [first, mtl.summarize(rest.assign(store=rest.store.map("0{}".format)), FORMULA)],
            "different types",
        ),
        ([first, rest], "not DataFrame"),
        ([], "nothing to merge"),
        (first, "takes a list"),
    ]:
        with pytest.raises(mtl.MtlError, match=message):
            mtl.merge(parts)


def test_save_and_load(tmp_path):
    frame = sales().assign(when=lambda rows: pd.to_datetime(rows.day % 2, unit="D"))
    frame.loc[0, "y"] = np.nan
    saved = mtl.summarize(frame, "y ~ factor(when) + (price | kind:when)", weights="w")
    saved = replace(
        saved, grid={"kind": np.array(["plain", "bulk"], object), "when": frame.when.values[:2]}
    )
    saved.save(tmp_path / "s")
    loaded = mtl.load(tmp_path / "s")
    assert_same(loaded, saved)
    assert loaded.to_xarray().identical(saved.to_xarray())
    assert loaded.design().common == ("factor(when)[1970-01-02]",)
    assert "2,999 rows in 6 units, weighted by w; 1 rows dropped" in repr(loaded)
    np.testing.assert_equal(loaded.grid, saved.grid)


def test_small_units_leave_no_trace_in_a_shared_store(tmp_path):
    frame = sales()
    small = frame.head(2).assign(store=999, kind="rare-diagnosis")
    whole = mtl.summarize(pd.concat([frame, small]), FORMULA, weights="w")
    whole.save(tmp_path / "s", min_unit_size=10)
    loaded = mtl.load(tmp_path / "s")
    assert_same(loaded, mtl.summarize(frame, FORMULA, weights="w"))
    assert loaded.n_dropped == 2
    assert "rare" not in (tmp_path / "s/zarr.json").read_text()
    with pytest.raises(mtl.DataError, match="No unit has"):
        whole.save(tmp_path / "t", min_unit_size=10_000)


def test_a_file_that_is_merged_in_is_refused_even_if_it_was_corrected(tmp_path):
    frame, file, total = sales(300), tmp_path / "monday.parquet", tmp_path / "total"
    frame.to_parquet(file)
    early, late = (mtl.summarize(file, FORMULA, where=half) for half in ("day < 9", "day >= 9"))
    mtl.merge([early, late]).save(total)
    with pytest.raises(mtl.DataError, match="once with a filter and once without"):
        mtl.merge([early, mtl.summarize(file, FORMULA)], reused_names=True)

    frame.assign(y=frame.y + 1).to_parquet(file)
    (tmp_path / "link.parquet").symlink_to(file)
    again = mtl.summarize(tmp_path / "link.parquet", FORMULA, where="day<9")
    with pytest.raises(mtl.DataError, match=r"1 and 2 read the same file.*reused_names=True"):
        mtl.merge([total, again])
    assert mtl.merge([total, again], reused_names=True).n_rows == 300 + early.n_rows
    with pytest.raises(mtl.DataError, match="hold the same data"):
        mtl.merge([total, early], reused_names=True)
    assert "monday" not in (total / "zarr.json").read_text()

    frame.assign(store=frame.store + 100).to_parquet(file)  # another site's, at the same path
    assert mtl.merge([total, mtl.summarize(file, FORMULA, where="day < 9")]).n_units > 30


def test_a_total_does_not_replace_one_that_has_grown_since_it_was_read(tmp_path):
    days, total = [mtl.summarize(sales()[day::4], FORMULA) for day in range(4)], tmp_path / "total"
    days[0].save(total)
    first, second = mtl.merge([total, days[1]]), mtl.merge([mtl.load(total), days[2]])
    first.save(total, overwrite=True)
    with pytest.raises(mtl.StoreError, match="was saved again after it was read"):
        second.save(total, overwrite=True)
    mtl.merge([first, days[3]]).save(total, overwrite=True)
    assert mtl.load(total).n_rows == 2250
    days[2].save(total, overwrite=True)
    assert mtl.load(total).n_rows == 750
