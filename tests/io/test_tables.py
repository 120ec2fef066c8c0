"""The writers of tables."""

import csv

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from mtl_stream.io import tables
from tests.support.spreadsheets import is_formula


@given(st.lists(st.text("=+-@'\t \"a1,;\n", min_size=1, max_size=5), min_size=1))
def test_any_text_is_safe_and_can_be_read_back(texts):
    file = pa.BufferOutputStream()
    tables.write_csv([pa.record_batch({texts[0]: texts})], file)
    lines = file.getvalue().to_pybytes().decode().splitlines(keepends=True)
    cells = [cell for [cell] in csv.reader(lines)]
    assert not list(filter(is_formula, cells))
    assert list(map(tables.unescaped, cells)) == [texts[0], *texts]
