"""The coefficients of a long term, told briefly so that they do not bury the others."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from mtl_stream.model.levels import LongTerm, long_terms
from mtl_stream.model.record import Model

_AT_EACH_END = 3  # rows: half of the dozen past which a term is long


class Apart(NamedTuple):
    term: LongTerm
    table: pd.DataFrame  # its rows of `coef_table`

    @property
    def description(self) -> str:
        term, values = self.term, self.table["estimate"]
        against = f", against {' and '.join(term.references)}" * bool(term.references)
        return (
            f"{len(term.rows):,} coefficients for {term.n_levels:,} levels{against}. Their median "
            f"is {values.median():.4g} and their standard deviation {values.std():.4g}. These are "
            "the highest and lowest; beta and coef_table() have all."
        )

    @property
    def extremes(self) -> pd.DataFrame:
        """The rows of the highest and the lowest estimates, in falling order."""
        ranked = self.table.dropna(subset="estimate").sort_values("estimate", ascending=False)
        return ranked.drop(ranked.index[_AT_EACH_END:-_AT_EACH_END])


def set_apart(fit: Model, table: pd.DataFrame) -> tuple[pd.DataFrame, list[Apart]]:
    """Split `coef_table` into the rows to list in full, and those of each long term."""
    terms, listed = long_terms(fit), np.ones(len(table), bool)
    for term in terms:
        listed[term.rows] = False
    return table[listed], [Apart(term, table.iloc[term.rows]) for term in terms]
