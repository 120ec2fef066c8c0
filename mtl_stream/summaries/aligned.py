"""Put the summaries of other rows in the columns of a model that is fitted already."""

from dataclasses import replace

import numpy as np

from mtl_stream.errors import DataError, suggest
from mtl_stream.formula.design import Design
from mtl_stream.summaries.moments import Moments, pair_places
from mtl_stream.summaries.summaries import Summaries


def aligned_moments(summaries: Summaries, design: Design) -> Moments:
    """Return the moments of other rows in the columns of `design`."""
    for factor, known in design.levels.items():
        if unseen := sorted(set(summaries.levels.get(factor, ())) - set(known)):
            raise DataError(
                f"{factor.name} has the category {unseen[0]!r}, which the model has not seen. "
                f"{suggest(unseen[0], known)} Otherwise leave those rows out, or refit."
            )
    moments = replace(summaries, levels={**summaries.levels, **design.levels}).moments(
        design.formula
    )
    # A level that these rows lack is a column of zeros.
    places = {feature.key: place for place, feature in enumerate(summaries.features)}
    taken = np.array(
        [*(places.get(feature.key, -1) for feature in design.features), len(places) - 1]
    )
    pairs = pair_places(taken, len(places))[np.triu_indices(len(taken))]
    return replace(
        moments,
        columns=np.where(moments.columns < 0, -1, np.arange(len(taken))),
        mean=summaries.mean[:, taken] * (taken >= 0),
        cross=summaries.cross[:, pairs] * (pairs >= 0),
    )
