"""Some of a fit's units, to be searched again on its panel, with no pass over the rows."""

from dataclasses import replace

import numpy as np

from mtl_stream.glm.estimates import Centre
from mtl_stream.glm.panel import Panel
from mtl_stream.glm.passes import First, Passes
from mtl_stream.stages import Stages
from mtl_stream.summaries.summaries import Summaries


class DrawnPasses(Passes):
    """The stand-ins lie at each unit's own posterior, which a draw of the others hardly moves."""

    frozen = True

    def __init__(self, whole: Passes, panel: Panel, chosen: np.ndarray) -> None:
        model = replace(whole.model, family=whole.model.family[chosen])
        super().__init__(whole.rows, model, Stages())
        self._whole, self._drawn = whole, panel.take(chosen)

    def hold(self, centre: Centre) -> Panel:
        """Return the panel, less any column that is collinear among these units."""
        whole, design = self._whole.model.design, self.model.design
        assert whole is not None
        assert design is not None
        kept = np.isin(whole.heterogeneous + whole.common, design.heterogeneous + design.common)
        self.ranges = self._whole.ranges[kept]
        return self._drawn.with_columns(kept[len(whole.heterogeneous) :])


def first_of(first: First, chosen: np.ndarray) -> First:
    """Return what the first pass found of the units that `chosen` (M,) marks."""

    def take(whole: Summaries) -> Summaries:
        names = "units", "count", "weight", "mean", "cross"
        return replace(whole, log_weight=None, **{n: getattr(whole, n)[chosen] for n in names})

    return replace(first, working=take(first.working), plain=take(first.plain))
