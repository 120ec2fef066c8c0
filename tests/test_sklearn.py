"""The scikit-learn regressor."""

import pickle

import numpy as np
import pytest
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mtl_stream as mtl
from mtl_stream.sklearn import MutualTransferRegressor
from tests.support.fitted import FORMULA, draw

ROWS = draw()
X, Y = ROWS[["unit", "x", "z"]], ROWS["y"]


def test_it_is_the_library_fit():
    weights = np.linspace(0.5, 2, len(X))
    model = MutualTransferRegressor("x + (1 + z | unit)", n_subgroups=3)
    with pytest.raises(NotFittedError):
        model.predict(X)
    model = pickle.loads(pickle.dumps(model.fit(X, Y, sample_weight=weights)))
    expected = mtl.fit(ROWS.assign(w=weights), FORMULA, weights="w", n_subgroups=3).predict(ROWS)
    np.testing.assert_allclose(model.predict(X), expected)
    assert list(X) == list(model.feature_names_in_) == ["unit", "x", "z"]
    with pytest.raises(mtl.DataError, match="900 rows and y has 10"):
        model.fit(X, Y[:10])


@pytest.mark.parametrize(
    ("output", "formula"), [("pandas", FORMULA), ("default", "x0 + (1 + x1 | x2)")]
)
def test_in_a_pipeline_under_cross_validation(output, formula):
    scale = make_column_transformer(
        (StandardScaler(), ["x", "z"]), remainder="passthrough", verbose_feature_names_out=False
    ).set_output(transform=output)
    pipeline = make_pipeline(scale, MutualTransferRegressor(formula, max_subgroups=4))
    errors = -cross_val_score(pipeline, X, Y, cv=3, scoring="neg_root_mean_squared_error")
    assert errors.max() < 1.2  # the noise alone is 1


def test_held_out_units_get_the_population():
    known = X["unit"] < 30
    model = MutualTransferRegressor(FORMULA).fit(X[known], Y[known])
    expected = model.result_.predict(X[~known], level="population")
    np.testing.assert_allclose(model.predict(X[~known]), expected)
