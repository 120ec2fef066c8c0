import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import mtl_stream as mtl

LEVELS = ["none", "low", "mid", "high"]
FORMULA = "y ~ (1 | unit)"


@pytest.fixture
def rows():
    rng = np.random.default_rng(0)
    dose, limit = (pd.Categorical(rng.choice(LEVELS[1:], 300), LEVELS, ordered=True) for _ in "ab")
    table = {"unit": np.arange(300) % 9, "y": rng.normal(size=300), "dose": dose, "limit": limit}
    return pd.DataFrame(table).sort_values("dose", ascending=False, ignore_index=True)


def parquet(rows, folder):
    rows.to_parquet(folder / "rows.parquet", row_group_size=40)
    return folder / "rows.parquet"


def polars(rows, _):
    pl = pytest.importorskip("polars")
    return pl.from_pandas(rows).cast(dict.fromkeys(["dose", "limit"], pl.Enum(LEVELS)))


def polars_parquet(rows, folder):
    polars(rows, folder).write_parquet(folder / "rows.parquet", row_group_size=40)
    return folder / "rows.parquet"


FORMS = {
    "pandas": lambda rows, _: rows,
    "mapping": lambda rows, _: {name: rows[name].array for name in rows},
    "arrow": lambda rows, _: pa.Table.from_pandas(rows),
    "xarray": lambda rows, _: rows.to_xarray(),
    "polars": polars,
    "parquet": parquet,
    "polars parquet": polars_parquet,
    "store": lambda rows, folder: mtl.convert(parquet(rows, folder), folder / "rows.zarr"),
}


@pytest.mark.parametrize("form", FORMS)
def test_an_ordered_category_compares_as_pandas_does(rows, tmp_path, form):
    data = FORMS[form](rows, tmp_path)
    for where in ("dose >= 'mid'", "'none' < dose < 'high'", "dose > limit"):
        assert mtl.summarize(data, FORMULA, where=where).n_rows == len(rows.query(where))


def test_a_level_that_the_order_lacks_is_refused(rows):
    with pytest.raises(mtl.DataError, match="'medium', which is not among its levels: none, low"):
        mtl.summarize(rows, FORMULA, where="dose >= 'medium'")


def test_parts_whose_orders_disagree_are_not_converted(rows, tmp_path):
    other = rows.assign(dose=rows.dose.cat.reorder_categories(LEVELS[::-1]))
    with pytest.raises(mtl.DataError, match="order of the categories of 'dose' changes"):
        mtl.convert([rows, other], tmp_path / "rows.zarr")


BY_DOSE = "y ~ dose + (1 | unit)"


@pytest.mark.parametrize("form", FORMS)
def test_the_lowest_level_in_use_is_the_reference(rows, tmp_path, form):
    design = mtl.summarize(FORMS[form](rows, tmp_path), BY_DOSE).design()
    assert design.common == ("dose[mid]", "dose[high]")


def test_an_unordered_category_is_sorted_as_text(rows):
    design = mtl.summarize(rows.assign(dose=rows.dose.cat.as_unordered()), BY_DOSE).design()
    assert design.common == ("dose[low]", "dose[mid]")


def test_the_order_outlasts_merging_saving_and_a_cache(rows, tmp_path):
    (tmp_path / "data").mkdir()
    for level in LEVELS[1:]:
        part = rows[rows.dose == level]
        part.to_parquet(tmp_path / "data" / f"{level}.parquet")
        mtl.summarize(part, BY_DOSE).save(tmp_path / f"{level}.zarr")
    merged = mtl.merge([tmp_path / f"{level}.zarr" for level in ("high", "low", "mid")])
    cached = [mtl.summarize(tmp_path / "data", BY_DOSE, cache=tmp_path / "cache") for _ in "ab"]
    spelt = mtl.fit(rows, "y ~ I(dose == 'mid') + I(dose == 'high') + (1 | unit)", n_subgroups=1)
    for summaries in (merged, *cached):
        mtl.fuse(summaries, n_subgroups=1).save(tmp_path / "fit.zarr", overwrite=True)
        np.testing.assert_allclose(mtl.load(tmp_path / "fit.zarr").beta, spelt.beta, rtol=1e-5)


def test_orders_that_contradict_are_refused(rows):
    other = rows.assign(dose=rows.dose.cat.reorder_categories(LEVELS[::-1]))
    with pytest.raises(mtl.DataError, match="order the categories of dose in different ways"):
        mtl.fit([rows, other], BY_DOSE)


def test_the_higher_outcome_is_one(rows, tmp_path):
    rows["y"] = pd.Categorical(np.where(rows.y > 0, "high", "low"), LEVELS, ordered=True)
    fit = mtl.fit(parquet(rows, tmp_path), FORMULA, family="binomial", n_subgroups=1)
    assert list(fit.outcomes) == ["low", "high"]


def test_a_level_of_one_row_is_not_the_reference(rows, tmp_path):
    rows["dose"] = ["?", *rows.dose[1:-1], "?"]
    halves = [mtl.summarize(half, BY_DOSE) for half in (rows[:150], rows[150:])]
    halves[0].save(tmp_path / "half.zarr")
    assert mtl.load(tmp_path / "half.zarr").design().common == ("dose[?]", "dose[mid]")
    assert "dose[?]" not in mtl.merge(halves).design().common
    rows.loc[0, "y"] = np.nan
    assert "dose[?]" in mtl.summarize(rows, BY_DOSE).design().common
