"""The per-unit statistics that stand in for the rows."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from mtl_stream.errors import CrowdedError, DataError, FormulaError, LimitError, ModelError, suggest
from mtl_stream.formula.absorbing import MAX_ABSORBED, absorbed, absorbing, unabsorbed
from mtl_stream.formula.bases import Constants, check_same, constants_from_json, constants_to_json
from mtl_stream.formula.design import Design, levels_from_json, levels_to_json
from mtl_stream.formula.expressions import TIME
from mtl_stream.formula.features import Feature, Levels, expand, keys_as
from mtl_stream.formula.ranking import only, ranking_to_json, with_ranking
from mtl_stream.formula.terms import Formula, Key, key_name, parse_formula
from mtl_stream.io import stores
from mtl_stream.io.location import Location, PathLike, StorageOptions, locate
from mtl_stream.memory import require_memory
from mtl_stream.options import checked
from mtl_stream.summaries.cells import Cells, pivots
from mtl_stream.summaries.census import TOO_FEW, Census, Losses, add_losses, decode_census
from mtl_stream.summaries.expanding import Expansion, unit_moments
from mtl_stream.summaries.moments import Moments, pair_places

if TYPE_CHECKING:
    import xarray as xr

MAX_TIMES = 5_000_000  # each takes about 150 bytes


def require_for_units(needed: float, names: Sequence[str], n_units: int, n_columns: int) -> None:
    """Refuse units for whose statistics the bytes `needed` are not free."""
    require_memory(
        needed,
        f"{':'.join(names)} has {n_units:,} or more units. With {n_columns} columns, the pass",
        "Check that the unit is an id and not a measurement, or use fewer terms or levels.",
        CrowdedError,
    )


def stored_features(formula: str, levels: Levels) -> list[Feature]:
    """Return the c columns of summaries: every level of every term, and last the response."""
    parsed = parse_formula(formula)
    return [*expand(parsed.terms, levels), Feature(((parsed.response, None),))]


def check_levels(formula: Formula, sizes: Mapping[Key, int]) -> None:
    """Refuse a time or an absorbed factor that has more levels than the limit."""
    for (node, *_), size in sizes.items():
        if node.calls(TIME) and size > MAX_TIMES:
            raise LimitError(
                f"{node.name} has {size:,} or more different times, and the limit is "
                f"{MAX_TIMES:,}. Round them, as to the minute or the day."
            )
    for each in absorbed(formula):
        if (size := sizes[each.key]) > MAX_ABSORBED:
            raise LimitError(
                f"{key_name(each.written)} has {size:,} or more levels, and the limit is "
                f"{MAX_ABSORBED:,}. Check that it is no measurement, or make it a random effect, "
                f"as in (1 | {key_name(each.key)})."
            )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Summaries(Census):
    """The count, means and centred cross-products of c columns for each of M units.

    They are all that `fuse` needs, for the summarised formula or any subset or split of its terms.
    """

    formula: str
    weight: np.ndarray  # (M,) sums of the row weights
    mean: np.ndarray  # (M, c) weighted means; the response is net of any offset
    cross: np.ndarray  # (M, c (c + 1) / 2) in `np.triu_indices(c)` order
    levels: Levels = field(default_factory=dict)
    constants: Constants = field(default_factory=dict)  # of `scale`, `poly`, `ns` and `bs`
    n_passes: int = 1  # over the rows
    weights: str | None = None  # the column of row weights
    log_weight: np.ndarray | None = None  # (M,) sums of their logarithms
    clustered: tuple[str, ...] = ()  # the columns by which errors are to be clustered
    time: str | None = None  # the column that orders the rows
    cells: Cells | None = None  # where there is a time, a further factor or clusters
    digests: tuple[str, ...] = ()  # one for each pass merged in, to notice repeats
    origins: tuple[str, ...] = ()  # hashes that stand for the files read; see `merge.origins`
    loaded_from: frozenset[str] = frozenset()  # addresses of the stores merged in; never saved

    @property
    def nbytes(self) -> int:
        """The size of the statistics in memory."""
        arrays = (self.count, self.weight, self.mean, self.cross, self.log_weight)
        cells = self.cells.bytes_for(self.mean.shape[1]) if self.cells else 0
        return cells + sum(array.nbytes for array in arrays if array is not None)

    @property
    def features(self) -> list[Feature]:
        return stored_features(self.formula, self.levels)

    @property
    def keys(self) -> list[Key]:
        """What the levels of `cells` are of."""
        return parse_formula(self.formula).keys(self.clustered, self.time)

    def __repr__(self) -> str:
        if self.estimates:
            counts = f"{self.n_rows:,} estimates from {self.n_units:,} units"
            return f"Summaries of {self.formula}\n  {counts}"
        weighted = f", weighted by {self.weights}" if self.weights else ""
        weighted += f", over {self.time}" if self.time else ""
        return (
            f"Summaries of {unabsorbed(self.formula)}\n"
            f"  {self.n_rows:,} rows in {self.n_units:,} units{weighted}; "
            f"{self.n_dropped:,} rows dropped\n"
            f"  {self.mean.shape[1]} columns, {self.nbytes / 1e3:,.1f} kB"
        )

    def grouped(self, threads: int = 1) -> "Summaries":
        """Return the summaries with any cells sorted and folded."""
        return replace(self, cells=self.cells and self.cells.grouped(self.n_units, threads))

    def expanded(self, formula: str) -> "Summaries":
        """Return the summaries of a `formula` that absorbs less than ours."""
        ours, theirs = parse_formula(self.formula), parse_formula(formula)
        if not self.cells or set(ours.further) == set(theirs.further):
            return self
        new = Expansion(self.cells, self.keys, set(theirs.factors) - set(ours.factors))
        result = replace(self, formula=formula, levels={**self.levels, **new.levels}, cells=None)
        features, find = result.features, partial(self.places, levels=self.levels)
        piece = new.piece(features, find, self.n_units)
        mean, cross = unit_moments(piece, self.weight)
        old = pair_places(find(features), self.mean.shape[1])[np.triu_indices(len(features))]
        cross[:, old >= 0] = self.cross[:, old[old >= 0]]
        kept = pivots(formula, features, self.clustered)
        cells = replace(self.cells, pieces=[piece], pivots=kept, is_grouped=False)
        cells = cells.keyed(list(map(self.keys.index, result.keys)))
        return replace(result, mean=mean, cross=cross, cells=cells if result.keys else None)

    def check_alike(self, weights: str | None, estimates: bool, others: str) -> None:
        """Refuse to be used with `others`, which have these properties, if ours differ."""
        if self.estimates != estimates:
            raise DataError(f"Of these summaries and {others}, one is of estimates, one of rows.")
        if self.weights != weights:
            raise ModelError(
                f"These summaries and {others} have different weights: {self.weights!r} and "
                f"{weights!r}. Summarize all the data with the same weights."
            )

    def design(self, formula: str | None = None) -> Design:
        """Return the design of the summarised formula, or of a subset or split of its terms."""
        ours = absorbed(parse_formula(self.formula))
        self.check_terms(formula := absorbing(self.formula if formula is None else formula, ours))
        return Design(formula, self.levels, self.weights, constants=self.constants)

    def check_terms(self, formula: str) -> None:
        ours, theirs = parse_formula(self.formula), parse_formula(formula)
        if not ours.same_outcome(theirs):
            raise FormulaError(
                f"{formula!r} must keep the response, offset and unit of {self.formula!r}. "
                "To change them, summarize again."
            )
        for part in theirs.further:
            slopes = {term for each in ours.further if each.key == part.key for term in each.terms}
            if not slopes or not set(part.terms) <= {(), *slopes}:
                raise FormulaError(
                    f"{part.text} needs sums by level, which these summaries lack. To add it, "
                    "summarize again."
                )
        known = {frozenset(term): ":".join(node.text for node in term) for term in ours.terms}
        for term in theirs.terms:
            if frozenset(term) not in known:
                name = ":".join(node.text for node in term)
                raise FormulaError(
                    f"{name} is not among the summarised terms. {suggest(name, known.values())} "
                    "To add a term, summarize again."
                )

    def places(self, features: Sequence[Feature], levels: Levels) -> np.ndarray:
        """Return the stored column of each of `features`, which have these `levels`, or -1."""
        keys = keys_as(self.features, self.levels, levels)
        places = {key: place for place, key in enumerate(keys)}
        return np.array([places.get(each.key, -1) for each in features], int)

    def moments(self, design: Design | None = None) -> Moments:
        """Return the view that the estimators take, for our own design or a fitted model's."""
        design = design or self.design()
        self.check_terms(design.formula)
        design.refuse_unseen(self.levels)
        check_same(design.constants, self.constants, "The fit and these summaries")
        c = self.mean.shape[1]
        columns = np.append(self.places(design.features, design.levels), c - 1)
        mean, cross, intercept = self.mean, self.cross, [not each.parts for each in design.features]
        if np.count_nonzero(columns < 0) > sum(intercept):
            # A level that these rows lack is a column of zeros. Otherwise nothing is copied.
            pairs = pair_places(columns, c)[np.triu_indices(len(columns))]
            mean, cross = mean[:, columns] * (columns >= 0), cross[:, pairs] * (pairs >= 0)
            columns = np.where([*intercept, False], -1, np.arange(len(columns)))
        log_weight = 0.0 if self.log_weight is None else float(self.log_weight.sum())
        names = design.heterogeneous, design.common, design.response
        return Moments(
            *names, columns, self.count, self.weight, log_weight, mean, cross, design.curves
        )

    def to_xarray(self) -> "xr.Dataset":
        """Return the statistics by `unit`, `column` and `pair` of columns."""
        import xarray as xr

        names = np.array([feature.name for feature in self.features], object)
        first, second = np.triu_indices(len(names))
        labels = {"column": names, "left": ("pair", names[first]), "right": ("pair", names[second])}
        variables, coords, attrs = self.contents()
        return xr.Dataset(variables, labels | coords, attrs)

    def contents(self) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        """Return the variables, coordinates and attributes that `from_contents` needs."""
        variables = {
            "count": ("unit", self.count),
            "weight": ("unit", self.weight),
            "mean": (("unit", "column"), self.mean),
            "cross": (("unit", "pair"), self.cross),
        }
        if self.log_weight is not None:
            variables["log_weight"] = ("unit", self.log_weight)
        attrs = {
            "formula": self.formula,
            "levels": levels_to_json(self.levels),
            "ranking": ranking_to_json(self.levels),
            "constants": constants_to_json(self.constants),
            "n_passes": self.n_passes,
            "weights": self.weights,
            "n_dropped": self.n_dropped,
            "bytes_read": self.bytes_read,
            "estimates": self.estimates,
            "digests": list(self.digests),
            "origins": list(self.origins),
            "clustered": list(self.clustered),
            "time": self.time,
        }
        census, dropped = self.encode()
        cells, levels, orders = self.cells.contents() if self.cells else ({}, {}, {})
        return variables | cells, census | levels, attrs | dropped | orders

    @classmethod
    def load(cls, store: Location) -> "Summaries":
        loaded = cls.from_contents(stores.load(store, "summaries"))
        return replace(loaded, loaded_from=frozenset([store.address]))

    @classmethod
    def from_contents(cls, dataset: Any) -> "Summaries":
        """Return the summaries in a Dataset, or in a `Bundle`."""
        arrays = ("count", "weight", "mean", "cross", "log_weight")
        plain = ("formula", "weights", "bytes_read", "estimates")
        return cls(
            **decode_census(dataset, dataset.attrs["n_dropped"]),
            levels=with_ranking(
                levels_from_json(dataset.attrs["levels"]), dataset.attrs.get("ranking", {})
            ),
            constants=constants_from_json(dataset.attrs.get("constants", {})),
            n_passes=dataset.attrs.get("n_passes", 1),
            clustered=tuple(dataset.attrs.get("clustered", ())),
            time=dataset.attrs.get("time"),
            cells=Cells.from_contents(dataset) if "cell_orders" in dataset.attrs else None,
            digests=tuple(dataset.attrs["digests"]),
            origins=tuple(dataset.attrs.get("origins", ())),
            **{name: dataset.attrs[name] for name in plain},
            **{name: dataset[name].data for name in arrays if name in dataset},
        )

    @checked
    def save(
        self,
        path: PathLike,
        *,
        overwrite: bool = False,
        min_unit_size: int = 1,
        storage_options: StorageOptions = None,
    ) -> None:
        """Write a Zarr store that `load` reads.

        The statistics of a very small unit reveal its rows. Units of fewer than `min_unit_size`
        rows are left out of the store, and their rows count there as dropped.
        """
        shared = self._without_units_under(min_unit_size).to_xarray()
        target = locate(path, storage_options)
        # To update a running total, we must hold all the passes that it holds by now.
        keeps = "digests" if target.address in self.loaded_from else None
        stores.save(target, shared, "summaries", overwrite=overwrite, keeps=keeps)

    def _without_units_under(self, size: int) -> "Summaries":
        if size > 1 and self.cells:
            with suppress(LimitError):
                if not (plain := self.expanded(unabsorbed(self.formula))).cells:
                    return plain._without_units_under(size)
            raise ModelError(
                "min_unit_size cannot protect these summaries: they hold sums for each unit and "
                "level, which may be of one row. Summarize without further bars, absorbed terms, "
                "clustered and time."
            )
        kept = self.count >= size
        losses = self.losses if size <= 1 else replace(self.losses, units=None)
        if kept.all():
            return replace(self, losses=losses)
        if not kept.any():
            raise DataError(
                f"No unit has min_unit_size={size} rows; the largest has {self.count.max():,}. "
                "Lower it, or merge more data first."
            )
        mean, cross, features = self.mean[kept], self.cross[kept], self.features
        first, second = np.triu_indices(len(features))

        # A level that only the withheld units have must go with them.
        nonzero = np.count_nonzero(mean, 0) + np.count_nonzero(cross, 0)[first == second]
        seen = {part for place in np.flatnonzero(nonzero) for part in features[place].parts}
        levels = {
            factor: only(labels, [label for label in labels if (factor, label) in seen])
            for factor, labels in self.levels.items()
        }
        withheld, unit = int(self.count[~kept].sum()), ":".join(self.units.names)
        remaining = set(stored_features(self.formula, levels))
        columns = np.array([feature in remaining for feature in features])
        return replace(
            self,
            units=self.units[kept],
            count=self.count[kept],
            weight=self.weight[kept],
            log_weight=None if self.log_weight is None else self.log_weight[kept],
            mean=mean.compress(columns, axis=1),
            cross=cross.compress(columns[first] & columns[second], axis=1),
            levels=levels,
            losses=add_losses([losses, Losses(withheld, {(unit, TOO_FEW): withheld})]),
        )
