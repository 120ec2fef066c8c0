"""Further factors and clusters for a binary or count response.

The units' likelihood is exact, given the effects. The effects and their variances come from the
working response there, which is Laplace's approximation over the levels. The two take turns.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mtl_stream.columns.blocks import Block
from mtl_stream.columns.matching import UnitFinder
from mtl_stream.fitting.further import FurtherSupplier
from mtl_stream.fitting.members import Grouping, Members, Purpose
from mtl_stream.fitting.options import FitOptions
from mtl_stream.fitting.rivals import Rivals
from mtl_stream.fitting.supplier import naming_confounded
from mtl_stream.fusion.candidates import Candidates
from mtl_stream.glm.estimates import Centre
from mtl_stream.glm.passes import RowModel
from mtl_stream.glm.solver import Solver
from mtl_stream.glm.supplier import GlmSupplier, dispersions
from mtl_stream.glm.working import Link, working_summaries
from mtl_stream.mixed.basis import change_of, square_root
from mtl_stream.mixed.evidence import Evidence
from mtl_stream.mixed.reml import Known
from mtl_stream.mixed.sandwich import Errors
from mtl_stream.mixture.likelihood import Mixture
from mtl_stream.mixture.search import price as price_of
from mtl_stream.model.further import LevelEffects
from mtl_stream.model.solution import Solution
from mtl_stream.streaming.rows import Rows

# The effects' root mean square move, in their standard errors: at which the turns end, and past
# which the search is made again.
_SETTLED, _MOVED = 0.01, 0.05
_MOST_TURNS = 25  # several times what a fit takes
_LONGEST = 2.0  # a step in eta, within which the working response is a fair guide


class _Linear(NamedTuple):
    """Two fits of the working response."""

    joint: Solution
    given: Solution  # with the effects taken as known
    price: float  # what integrating them out adds to the deviance
    supplier: FurtherSupplier


def _link(
    model: RowModel, centre: Centre, rows: Rows, finder: UnitFinder
) -> tuple[np.ndarray, np.ndarray]:
    return model.block(rows, finder).at(centre)


def _sum_levels(
    model: RowModel, number: int, levels: pd.Index, blocks: Iterator[Block]
) -> np.ndarray:
    """Return (1 + p, levels) a further part's sums of 1 and x, without the link's weights."""
    assert model.design is not None
    design, finder = model.design, UnitFinder(levels)
    key = model.request.keys.index(design.parsed.further[number].key)
    sums = np.zeros((1 + len(design.common), len(levels)))
    for rows in model.reader().usable(blocks):
        places, x = finder(rows.keys[key]), design.matrix(rows.factors)[len(design.heterogeneous) :]
        sums += [np.bincount(places, column, len(levels)) for column in (None, *x)]
    return sums


class FurtherGlmSupplier(GlmSupplier):
    _effects: tuple[LevelEffects, ...] = ()
    _unsettled = ""
    _of_one = True  # the effects are those of one subgroup
    _rival: Grouping | None = None  # a mixture that lost narrowly, given those

    def _linear(self, link: Link | None, members: Members, psi: Any) -> _Linear:
        """Fit the linear model of the working response."""
        passes, phi = self._passes, dispersions(self.sample)[0]
        with self.stages.measure("stream"):
            working = working_summaries(passes.rows, passes.model, link, phi)
        linear = FurtherSupplier(working, self.sample.design, self.stages, None, passes.threads)
        linear.prepare_estimable(FitOptions(sigma2=1.0, psi=psi))
        self.drop(linear.sample.design.aliases)
        return _Linear(*linear.both_ways(members), linear.price, linear)

    def _at(self, solution: Solution) -> _Linear:
        basis, beta, belief = (
            solution.basis,
            solution.population.beta,
            solution.belief(exact_alpha=True),
        )
        theta = np.ascontiguousarray(basis.theta(belief.theta, beta))
        centre = Centre(
            theta, basis.psi(belief.covariance), belief.noise, basis.beta(beta), belief.noise
        )
        link = partial(_link, self._passes.model, centre)
        shares = solution.units.membership(len(solution.population.alpha))
        members = replace(
            Members.certain(solution.units.labels, named=True), membership=shares, within=shares
        )
        members = replace(members, subgroup=np.arange(shares.shape[0]))
        return self._linear(link, members, basis.psi(solution.population.psi))

    def _take(self, effects: tuple[LevelEffects, ...], rivals: Rivals | None = None) -> None:
        if self._effects:
            effects = tuple(
                replace(new, values=new.values.clip(old.values - _LONGEST, old.values + _LONGEST))
                for new, old in zip(effects, self._effects, strict=True)
            )
        if rivals:
            effects[rivals.nest.number].values[0] += rivals.jumps()
        self._effects = effects
        self.use_effects(effects)

    def _moved(self, effects: tuple[LevelEffects, ...], least: float) -> bool:
        steps = [
            np.mean(((new.values - old.values) / np.maximum(new.errors, 1e-6)) ** 2)
            for new, old in zip(effects, self._effects, strict=True)
        ]
        return max(steps, default=0.0) > least**2

    def prepare(self, options: FitOptions) -> tuple[Evidence, Known]:
        self._options, one = options, np.zeros(self.sample.n_units, int)
        if not self.sample.design.further:
            return super().prepare(options)
        self._effects = ()
        self._take(self._linear(None, Members.certain(one), None).joint.further)
        return self._take_turns(options)

    def _take_turns(
        self, options: FitOptions, labels: np.ndarray | None = None
    ) -> tuple[Evidence, Known]:
        """Settle the effects for certain `labels`, or for one subgroup."""
        for _ in range(_MOST_TURNS):
            prepared, one = super().prepare(options), np.zeros(self.sample.n_units, int)
            linear = self._at(super().settle(one if labels is None else labels, Purpose())[0]).joint
            if not self._moved(linear.further, _SETTLED):
                return prepared
            self._take(linear.further)
            options = replace(options, noise="common")  # wild rows are sought once
        self._unsettled = "The search for the further effects"
        return super().prepare(options)

    def rescore(self, found: Candidates[Grouping]) -> Candidates[Grouping]:
        """Note any mixture that gains half of its price, where one subgroup wins.

        The effect of a small level that units are nested in then holds part of their subgroups'
        means, and so hides most of that gain.
        """
        found, (evidence, known, _) = super().rescore(found), self._prepared
        criterion, self._rival = found.criterion, None
        ranked = sorted(criterion, key=criterion.__getitem__)[:2]
        if len(ranked) == 2 and ranked[0] == 1 and any(each.nested for each in self._effects):
            one, rival = (found.groupings[size] for size in ranked)
            if isinstance(one, Mixture) and isinstance(rival, Mixture):
                dearer = price_of(rival, evidence.forms, known) - price_of(
                    one, evidence.forms, known
                )
                self._rival = rival if criterion[ranked[1]] - criterion[1] < dearer / 2 else None
        return found

    def improve(self, grouping: Grouping) -> tuple[Evidence, Known] | None:
        """Take a step in the effects, given the mixture. They were first those of one subgroup.

        As in the linear model, the search sees each unit without its own pull on them.
        """
        if self._of_one and self._rival is not None:
            grouping = self._rival
        if not (self._effects and isinstance(grouping, Mixture)):
            return None
        if self._of_one and grouping.n_subgroups == 1:
            return None
        self._of_one = False
        solution = super().settle(grouping, Purpose())[0]
        joint, *_, linear = self._at(solution)
        membership = solution.units.membership(len(solution.population.alpha))
        rivals = linear.rivals_across_valleys(membership)
        if not (self._moved(joint.further, _MOVED) or (rivals and rivals.jumps().any())):
            return None
        self._take(joint.further, rivals)
        if any(each.nested for each in self._effects):
            pull = linear.own_pull(joint.basis)
            self._passes.model = replace(self._passes.model, shifts=(), pull=pull)
        return super().prepare(replace(self._options, noise="common"))

    def _level_means(self, linear: FurtherSupplier, number: int) -> np.ndarray:
        sums = self._passes.run(_sum_levels, sum, number, linear.levels.labels[number])
        return sums[1:] / sums[0]

    def _about_contrasts(self, solution: Solution) -> list[str]:
        return super()._about_contrasts(solution) + self._about_bars

    def _without_pull(self, grouping: Grouping, purpose: Purpose) -> tuple[Solution, str]:
        """Find the members as the search saw them, and estimate with the effects of all units."""
        searcher = self._solver
        with self.stages.measure("variance components"), naming_confounded(searcher.evidence):
            members, _, unconverged = searcher.arrange(grouping, purpose)
            self.use_effects(self._effects)
            solver = Solver(self._passes, self._first, self._options, searcher.evidence.basis)
            return self._estimated(solver.settle(members, None, unconverged))

    def settle(self, grouping: Grouping, purpose: Purpose) -> tuple[Solution, str]:
        if self._effects and not isinstance(grouping, Mixture) and grouping.any():
            self._take_turns(replace(self._options, noise="common"), grouping)
        model = self._passes.model
        solution, unconverged = (super().settle if model.pull is None else self._without_pull)(
            grouping, purpose
        )
        joint, given, price, linear = self._at(solution)
        self._about_bars = linear.about_bars(joint, partial(self._level_means, linear))
        self._passes.model = model  # for any further grouping
        # What the effects and the clusters change in the linear model, they change here.
        change, ours = change_of(joint.basis, solution.basis), solution.population
        kinds: dict[str, Any] = {}
        for name in ("errors", "model", "clustered"):
            exact, wide, narrow = (
                getattr(each, name) for each in (ours, joint.population, given.population)
            )
            root = square_root(
                exact.covariance + change.covariance(wide.covariance - narrow.covariance)
            )
            kinds[name] = Errors(root @ root.T, np.fmin(exact.df, wide.df))
        excess = 1 / dispersions(self.sample)[1].min()
        assert joint.units.carried is not None
        # Laplace's term for random effects has no counterpart where some are absorbed.
        random = [part.random for part in self.sample.design.parsed.further]
        price = 0.0 if not any(random) else price if all(random) else np.nan
        self.sample = replace(self.sample, n_passes=self._passes.rows.count)
        solution = replace(
            solution,
            population=replace(ours, **kinds),
            units=replace(solution.units, carried=change.psi(joint.units.carried)),
            further=tuple(
                replace(new, values=old.values, errors=new.errors * np.sqrt(excess))
                for new, old in zip(joint.further, self._effects, strict=True)
            ),
            loglik=solution.loglik - price / 2,
        )
        return linear.with_rivals(solution, joint), unconverged or self._unsettled
