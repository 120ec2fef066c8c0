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
