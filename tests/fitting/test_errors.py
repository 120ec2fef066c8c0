"""Each mistake gets an error that names its cause."""

import numpy as np
import pandas as pd
import pytest

import mtl_stream as mtl
from tests.support.dense import FORMULA, make_case

CASE = make_case(0, [8] * 12)
DATA = CASE.data


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (DATA.assign(z=0.1), "'z' has the same value"),
        (DATA.assign(y=1e8 + 0.1), "'y' has the same value"),
        (DATA.assign(y=DATA.x1 * 2), "'y' is an exact function of 'x1'"),
        (DATA.assign(y=DATA.unit**2), "varies within units"),
        (DATA.assign(unit=1), "one unit only.*'unit'"),
        (DATA.assign(unit=DATA.index), "Every unit has one row"),
        (DATA.iloc[[0, 1, 9]], "3 rows cannot fit"),
        (DATA.iloc[:0], "no rows"),
        (DATA.assign(x1=DATA.x1.mask(DATA.index == 5, np.inf)), "x1.*infinite"),
        (DATA.rename(columns={"x2": "x_2"}), "no column 'x2'. Did you mean 'x_2'"),
    ],
)
def test_bad_data(data, message):
    with pytest.raises(mtl.MtlError, match=message):
        mtl.fit(data, FORMULA)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"penalty": "mpc"}, "Did you mean 'mcp'"),
        ({"method": "papers"}, "Did you mean 'paper'"),
        ({"n_subgroup": 2}, "Did you mean 'n_subgroups'"),
        ({"n_subgroups": 0}, "whole number"),
        ({"n_subgroups": 13}, "12 units cannot fill 13"),
        ({"n_subgroups": 2, "lam": 1}, "Give one"),
        ({"lam": -1}, "lam must be"),
        ({"sigma2": 0}, "must be positive"),
        ({"psi": np.eye(3)}, r"\['Intercept', 'z'\]"),
        ({"psi": [[1, 2], [2, 1]]}, "positive semi-definite"),
        ({"psi": [[1, np.nan], [np.nan, 1]]}, "positive semi-definite"),
        ({"labels": CASE.labels[1:]}, "no value for unit 0"),
        ({"labels": CASE.labels.rename("u{}".format)}, r"look like \['u0'\]"),
        ({"labels": pd.concat([CASE.labels, 1 - CASE.labels])}, "two different values"),
        ({"labels": [0, 1] * 6}, "has no ids"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(mtl.MtlError, match=message):
        mtl.fit(DATA, FORMULA, **options)


def test_a_feature_that_the_labels_explain_is_named():
    with pytest.raises(mtl.ModelError, match="'x2' does not vary within the subgroups"):
        mtl.fit(DATA.assign(x2=DATA.unit % 2), FORMULA, labels=CASE.labels)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_labels_do_not_go_with_a_number_of_subgroups(family):
    with pytest.raises(mtl.ModelError, match="labels fixes the subgroups"):
        mtl.fit(
            DATA.assign(y=DATA.y > 3), FORMULA, family=family, labels=CASE.labels, n_subgroups=1
        )
