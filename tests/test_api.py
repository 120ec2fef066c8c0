"""The entry points of the package."""

import pytest

import mtl_stream as mtl
from tests.support.dense import make_case

DATA = make_case(0, [8] * 12).data


def test_rows_given_to_fuse_are_sent_to_fit():
    with pytest.raises(mtl.MtlError, match="For rows call fit"):
        mtl.fuse(DATA)
