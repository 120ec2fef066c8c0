"""The evidence of a binary or count response, and its estimates on the marginal likelihood."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mtl_stream.columns.matching import find_units
from mtl_stream.errors import ModelError
from mtl_stream.families import BINOMIAL, DISPERSED, FAMILIES
from mtl_stream.fitting.given import by_unit
from mtl_stream.fitting.heterogeneity import Judged
from mtl_stream.fitting.inspection import Inspection, drop_wild_rows
from mtl_stream.fitting.members import Grouping, Purpose
from mtl_stream.fitting.options import FitOptions
from mtl_stream.fitting.supplier import Supplier, naming_confounded, warn_unconverged
from mtl_stream.formula.design import Aliases, Design
from mtl_stream.formula.terms import key_name, parse_formula
from mtl_stream.fusion.candidates import Candidates
from mtl_stream.glm.climber import Climber
from mtl_stream.glm.drawn import DrawnPasses, first_of
from mtl_stream.glm.judging import judge
from mtl_stream.glm.passes import First, Passes, RowModel
from mtl_stream.glm.placing import hold_others, place_units
from mtl_stream.glm.solver import Settled, Solver
from mtl_stream.glm.survey import covering, survey_scale
from mtl_stream.glm.varying import judge_terms
from mtl_stream.mixed.evidence import Evidence
from mtl_stream.mixed.reml import Known
from mtl_stream.model.further import LevelEffects, refuse_new_levels
from mtl_stream.model.record import Model, Sample
from mtl_stream.model.solution import Solution, Units
from mtl_stream.model.transfer import HeldOut
from mtl_stream.options import check_choice
from mtl_stream.predict.further import LevelTerm
from mtl_stream.predict.predictor import Predictor
from mtl_stream.stages import Stages
from mtl_stream.streaming.passes import Pass
from mtl_stream.streaming.rows import Fences, Request
from mtl_stream.summaries.moments import Moments

# A link bends away from any line, so only values this far out, in mean square, are judged by one.
_LEAST_WILD = 1000.0
_SLIGHT = 1e-9  # a variance of eta that is only rounding
_NAMES = np.array(list(FAMILIES), object)


def unit_families(family: Any, unit_columns: tuple[str, ...]) -> tuple[np.ndarray, pd.Index | None]:
    """Return the family's code (1,), or each unit's (M,) with the units' ids."""
    if isinstance(family, str):
        names, units = pd.Series([family]), None
    else:
        ids = pd.Series(family).index.unique()
        names = by_unit(family, ids, "family")
        if ids.nlevels != len(unit_columns):
            raise ModelError(f"The ids in family must each have {len(unit_columns)} parts.")
        units = ids.set_names(list(unit_columns))
    for name in names.unique():
        check_choice("family", name, FAMILIES)
    return np.array(names.map(lambda name: FAMILIES[name].code), np.int64), units


class GlmSupplier(Supplier):
    """Makes the first pass, for a model of its own or for one `like` a fitted model."""

    holdout: Callable[[Sample], "GlmSupplier"]  # makes the first pass over the held-out rows
    _others: "GlmSupplier | None" = None
    _climber: Climber | None = None  # of rows that are judged
    _scaled: Solution | None = None  # on scaled weights, where the fit takes them as they are

    def __init__(
        self, rows: Pass, request: Request, family: Any, like: Sample | None = None
    ) -> None:
        parsed, self.stages = parse_formula(request.formula), Stages()
        codes, units = unit_families(family, parsed.units)
        if parsed.failures is not None and (codes != BINOMIAL).any():
            raise ModelError("A response cbind(successes, failures) needs the binomial family.")
        self._start = RowModel(request, codes, units, like.outcomes if like else ())
        self._passes, self._like = Passes(rows, self._start, self.stages), like
        self._family = family if units is None else "mixed"
        super().__init__(self.reread(()), self.stages)
        model = self._passes.model
        binary = BINOMIAL in model.family and not (self._first.proportions or parsed.failures)
        if request.weights and binary and (like is None or like.survey):
            self._rescale(survey_scale(self._passes, surely=like is not None))

    def _rescale(self, factors: np.ndarray | None) -> None:
        """Multiply each unit's weights by its factor from now on."""
        if factors is not None or self._start.scale:
            scale = None if factors is None else (self.sample.units, factors)
            self._start = replace(self._start, scale=scale)
            self.reread(self._passes.model.request.fences)

    def reread(self, fences: Fences) -> Sample:
        passes, like, codes, units = self._passes, self._like, self._start.family, self._start.units
        request = replace(self._start.request, fences=fences)
        aliases = passes.model.design.aliases if passes.model.design else None
        kept = {name: getattr(passes.model, name) for name in ("outcomes", "further", "shifts")}
        passes.model = replace(self._start, request=request, **kept)
        self._first = passes.first()
        first = self._first.working
        if not first.n_units:
            raise request.no_rows(first.losses)
        codes = codes[
            np.zeros(first.n_units, int) if units is None else find_units(units, first.units)
        ]
        design = (
            like.design
            if like
            else Design(request.formula, first.levels, request.weights, aliases, request.constants)
        )
        passes.model = replace(passes.model, design=design, units=first.units, family=codes)
        self.sample = replace(
            Sample.summarised(first, design),
            grid=passes.rows.source.grid(design.units),
            family=self._family,
            unit_family=_NAMES[codes] if units is not None or like else None,
            outcomes=passes.model.outcomes,
            survey=passes.model.scale is not None,
        )
        return self.sample

    def drop(self, aliases: Aliases) -> None:
        super().drop(aliases)
        self._passes.model = replace(self._passes.model, design=self.sample.design)

    def moments(self) -> Moments:
        return self._first.working.moments(self.sample.design)

    def plain_moments(self) -> Moments | None:
        return self._first.plain.moments(self.sample.design) if self.has_rows else None

    def use_effects(self, effects: Sequence[LevelEffects]) -> None:
        """Take these effects of the further factors as known."""
        design = self.sample.design
        parts = list(zip(design.parsed.further, design.further, effects, strict=True))
        doubt = np.zeros((len(design.heterogeneous),) * 2)
        for part, features, own in parts:
            if part.random and own.nested:
                # The harmonic mean weighs a level by its units, roughly.
                usual = np.linalg.pinv(np.linalg.pinv(own.spread.T, hermitian=True).mean(axis=0))
                as_z = np.array(
                    [[f.name == name for f in features] for name in design.heterogeneous]
                )
                doubt += as_z @ usual @ as_z.T
        values, vectors = np.linalg.eigh(doubt)
        kept = values > _SLIGHT
        shifts = (vectors[:, kept] * np.sqrt(values[kept] * kept.sum())).T
        further = [LevelTerm(*each, by_level=True) for each in parts]
        self._passes.model = replace(
            self._passes.model, further=further, shifts=[*shifts, *-shifts], pull=None
        )

    def inspect(self, options: FitOptions) -> None:
        if options.noise == "unit":
            raise ModelError("noise='unit' is for the gaussian family only. Leave it out.")
        if options.inspects and self.has_rows:
            self._drop_wild_rows()

    def prepare_estimable(self, options: FitOptions) -> tuple[Evidence, Known]:
        prepared = super().prepare_estimable(options)
        if not (self.sample.survey and options.n_subgroups == 1) or self._start.request.keys:
            return prepared
        # The usual mixed model is glmer's, which takes any weights for trials.
        self._scaled = self.settle(np.zeros(self.sample.n_units, int), Purpose())[0]
        self._rescale(None)
        return self.prepare(replace(options, noise="common"))

    def prepare(self, options: FitOptions) -> tuple[Evidence, Known]:
        self.inspect(options)
        with self.stages.measure("variance components"):
            self._solver = solver = Solver(self._passes, self._first, options)
        self._prepared = solver.evidence, solver.known, None
        return solver.evidence, solver.known

    def _drop_wild_rows(self) -> None:
        """Look for them in a linear model of the response. No 0 or 1 is a wild one."""
        design, passes = self.sample.design, self._passes
        with suppress(ModelError):  # the fit itself names what is wrong with the columns
            found = Inspection.of(self._first.plain.moments(design), _LEAST_WILD)
            response = found.wild[:, -1] & (BINOMIAL not in passes.model.family)
            if response.any():  # a large count is real if it fits on the link's scale
                response &= Inspection.of(self.moments(), _LEAST_WILD).noisy
            self._cautions = (
                drop_wild_rows(found, self.sample, self.reread, response, weighs=False) or []
            )

    def rescore(self, found: Candidates[Grouping]) -> Candidates[Grouping]:
        with self.stages.measure("fusion"):
            return self._solver.rescore(found)

    def settle(self, grouping: Grouping, purpose: Purpose) -> tuple[Solution, str]:
        with self.stages.measure("variance components"), naming_confounded(self._solver.evidence):
            return self._estimated(self._solver.settle(*self._solver.arrange(grouping, purpose)))

    def _estimated(self, settled: Settled) -> tuple[Solution, str]:
        codes = self._passes.model.family
        by_name = {_NAMES[code]: float(settled.dispersion[code]) for code in np.unique(codes)}
        self.sample = replace(self.sample, dispersion=by_name, n_passes=self._passes.rows.count)
        self._settled = settled
        solution = covering(settled.solution, self._scaled) if self._scaled else settled.solution
        return solution, settled.unconverged

    def cautions(self, solution: Solution) -> list[str]:
        found = super().cautions(solution)
        if self._scaled:
            found.append(
                "The weights look like survey weights, and n_subgroups=1 takes them for trials, as "
                "glmer does. The intervals allow for the bias. max_subgroups=1 scales them instead."
            )
        if self._settled.separated:
            found.append(
                "Some outcomes are predicted perfectly (separation), so the coefficient of "
                f"{', '.join(self._settled.separated)} has no finite estimate. Only its sign means "
                "anything; the other terms stand. Drop the term, or join a category that has one "
                "outcome only to another."
            )
        return found

    def _about_contrasts(self, solution: Solution) -> list[str]:
        return self._about_units(self._settled.evidence, solution)

    def _new_levels(self, design: Design, solution: Solution) -> list[str]:
        """Return the further factors of which these rows have a level that the solution lacks."""
        cells, keys = self._first.working.cells, self._first.working.keys
        return [
            key_name(part.key)
            for part, known in zip(design.parsed.further, solution.further, strict=True)
            if cells and (find_units(known.levels, cells.levels[keys.index(part.key)]) < 0).any()
        ]

    def assign(self, model: Model) -> Units:
        refuse_new_levels(self._new_levels(model.design, model.solution))
        self.use_effects(model.solution.further)
        phi, power = dispersions(model)
        units, unconverged = place_units(self._passes, self.moments(), model.solution, phi, power)
        warn_unconverged(unconverged)
        return units

    def judge(self, fitted: Sample, solution: Solution) -> HeldOut:
        """Return how these rows are predicted by the `solution` for others."""
        phi, places = dispersions(fitted)[0], find_units(fitted.units, self.sample.units)
        self.use_effects(solution.further)
        self._climber = self._climber or hold_others(self._passes, self.moments(), solution, phi)
        predictor = (
            Predictor(fitted, "unit", None, "response") if isinstance(fitted, Model) else None
        )
        found, unconverged = judge(self._climber, solution, places, phi, predictor)
        warn_unconverged(unconverged)
        return found._replace(new=self._new_levels(fitted.design, solution))

    def held_out(self, solution: Solution, holdout: Any) -> HeldOut:
        self._others = self._others or self.holdout(self.sample)
        return self._others.judge(self.sample, solution)

    def judge_terms(self) -> Judged:
        """Return, after a fit of one subgroup, which terms differ between units."""
        return judge_terms(self._passes, self._solver.nominal, self._first.proportions)

    def take(self, drawn: np.ndarray) -> Supplier:
        chosen = np.isin(np.arange(self.sample.n_units), drawn)
        passes = DrawnPasses(self._passes, self._solver.panel, chosen)
        return _Drawn(self.sample.of_units(drawn), passes, first_of(self._first, chosen))


class _Drawn(GlmSupplier):
    """Some of a fit's units, for their labels alone. Any further effects are taken as known."""

    has_rows = False

    def __init__(self, sample: Sample, passes: Passes, first: First) -> None:
        Supplier.__init__(self, sample, Stages())
        self._passes, self._first = passes, first

    def cautions(self, solution: Solution) -> list[str]:
        return []


def dispersions(fitted: Sample) -> tuple[np.ndarray, np.ndarray]:
    """Return, by family code, phi and the power of the likelihood that the search took."""
    dispersion = np.array([fitted.dispersion.get(name, 1.0) for name in FAMILIES])
    own = np.isin(np.arange(len(FAMILIES)), DISPERSED)
    return np.where(own, dispersion, 1.0), np.where(own, 1.0, 1 / dispersion)
