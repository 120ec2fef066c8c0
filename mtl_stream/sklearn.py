"""A scikit-learn regressor."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any, Self

import numpy as np
import pandas as pd

from mtl_stream import api
from mtl_stream.errors import DataError
from mtl_stream.extras import import_extra

_base = import_extra("sklearn.base", extra="sklearn", purpose="mtl_stream.sklearn")
_validation = import_module("sklearn.utils.validation")

_RESPONSE, _WEIGHT = "__response__", "__weight__"


def _table(X: Any) -> pd.DataFrame:
    """Return X as a frame of its own. Columns without names are x0, x1 and so on."""
    if hasattr(X, "to_pandas"):
        X = X.to_pandas()
    frame = pd.DataFrame(X.toarray() if hasattr(X, "toarray") else X).infer_objects()
    names = [name if isinstance(name, str) else f"x{j}" for j, name in enumerate(frame.columns)]
    return frame.set_axis(names, axis=1)


def _column(values: Any, name: str, n_rows: int) -> np.ndarray:
    column = _validation.column_or_1d(values, warn=True)
    if len(column) != n_rows:
        raise DataError(f"X has {n_rows:,} rows and {name} has {len(column):,}. Give one a row.")
    return column


class MutualTransferRegressor(_base.RegressorMixin, _base.BaseEstimator):  # type: ignore[name-defined]
    """`mtl.fit` for `Pipeline`, `cross_val_score` and `GridSearchCV`.

    `formula` is the right side, such as "deal + (1 + price | store)", over the columns of X, which
    include the unit's. A left side is ignored, since y is the response. The other parameters are
    those of `mtl.fit`. After `fit`, `result_` is the `Fit`.
    """

    def __init__(
        self,
        formula: str,
        *,
        family: str = "gaussian",
        time: str | None = None,
        penalty: str = "mcp",
        method: str = "refined",
        n_subgroups: int | None = None,
        max_subgroups: int | None = None,
        min_subgroup_size: int = 1,
        noise: str = "auto",
        group_on: str | Sequence[str] | None = None,
        threads: int | None = None,
    ) -> None:
        self.formula = formula
        self.family = family
        self.time = time
        self.penalty = penalty
        self.method = method
        self.n_subgroups = n_subgroups
        self.max_subgroups = max_subgroups
        self.min_subgroup_size = min_subgroup_size
        self.noise = noise
        self.group_on = group_on
        self.threads = threads

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model. `sample_weight` holds precision weights."""
        _validation.validate_data(self, X, skip_check_array=True)
        table, options = _table(X), self.get_params()
        table[_RESPONSE] = _column(y, "y", len(table))
        if sample_weight is not None:
            table[_WEIGHT] = _column(sample_weight, "sample_weight", len(table))
            options["weights"] = _WEIGHT
        right = options.pop("formula").split("~", 1)[-1].strip()
        self.result_ = api.fit(table, f"`{_RESPONSE}` ~ {right}", **options)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's expected response. An unseen unit gets the population's."""
        _validation.check_is_fitted(self)
        _validation.validate_data(self, X, reset=False, skip_check_array=True)
        return self.result_.predict(_table(X), threads=self.threads).to_numpy(copy=True)
