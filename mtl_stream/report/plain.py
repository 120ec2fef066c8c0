"""The answer of a fit in plain sentences, for a reader who does not know the model."""

from contextlib import suppress

import numpy as np

from mtl_stream.errors import ModelError
from mtl_stream.formula.bases import call_of, is_basis, is_curve
from mtl_stream.formula.features import Feature
from mtl_stream.formula.syntax import Node
from mtl_stream.model.curves import columns_along, columns_in, usual_range, variable_of
from mtl_stream.model.record import Model
from mtl_stream.model.traits import Traits, to_level, traits

MOST_TOLD = 12  # subgroups that are told one by one
_AT_THE_MEANS = " (at the features' means)"
_POINTS = 21  # at which curves are compared
_MOST_TRAITS = 2  # in a sentence
_MINOR = 1 / 3  # a term is left out if it parts a subgroup less than this share of the best one
SURE = 0.9  # the probability of a unit that is placed with confidence
_CLEAR = 20.0  # evidence of a valley. Up to about 8 can be chance
_NO_SPREAD = 1e-3  # of the response's deviation: less is a variance of zero
_FEW_DOUBTS = 0.05  # the share of misplaced units up to which a grouping is called clear


def number(value: float, digits: int = 3) -> str:
    """Return a few significant digits, or a whole number."""
    is_whole = 10**digits - 0.5 <= abs(value) < 1e15
    return f"{value:,.0f}" if is_whole else f"{value + 0.0:.{digits}g}"


def percent(share: float) -> str:
    """Return a share that rounds to 0% or 100% only if it is."""
    return "under 1%" if 0 < share < 0.005 else "over 99%" if 0.995 <= share < 1 else f"{share:.0%}"


def p_value(value: float) -> str:
    return "<0.001" if value < 0.001 else f"{value:.3f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def name_of(fit: Model, place: int) -> str:
    """Return how a sentence starts about the subgroup at this place."""
    name = fit.subgroups[place]
    return f"Subgroup {name!r}" if isinstance(name, str) else f"Subgroup {name}"


class _Words:
    """Says what a coefficient means on the scale of the response."""

    def __init__(self, fit: Model) -> None:
        self._fit, response = fit, fit.design.response
        self._times = fit.family in ("binomial", "poisson", "negative_binomial")
        self._is, self.subject = "is", response
        if fit.family == "binomial":
            outcome = f"{response} being {fit.outcomes[1]!r}" if fit.outcomes else response
            self._is, self.subject = "are", f"the odds of {outcome}"
        elif self._times:
            self.subject = f"the {'rate of' if fit.design.parsed.offsets else 'mean of'} {response}"
        elif fit.estimates:
            self.subject = "the intercept"
        elif fit.family == "mixed":
            self.subject = f"{response}, on its link's scale,"

    def _ratio(self, value: float) -> str:
        return number(np.exp(min(value, 700)))

    def _gap(self, value: float) -> str:
        """Return words to go before what is compared with."""
        if self._times:
            return f"{self._ratio(value)} times as high as"
        return f"{number(abs(value))} {'higher' if value > 0 else 'lower'} than"

    def _is_alone(self, feature: Feature) -> bool:
        """Tell whether a coefficient is the whole effect of one number or one category."""
        fit = self._fit
        others = [each.term for each in fit.design.features if each.term != feature.term]
        return (
            len(feature.parts) == 1
            and not fit.estimates
            and feature.name not in fit.departures.terms
            and not columns_in(*feature.term)
            & columns_in(*(node for term in others for node in term))
        )

    def curve_of(self, feature: Feature) -> Node | None:
        """Return the variable of the spline or polynomial that a column belongs to."""
        if len(feature.term) != 1 or not is_basis(node := feature.term[0]):
            return None
        parts = (each for other in self._fit.design.features for each in other.term)
        bends = any(is_curve(each) and call_of(each) == call_of(node) for each in parts)
        return variable_of(node) if bends else None

    def effect(self, feature: Feature, value: float, average: float) -> str:
        """Return a clause about a coefficient, beside the `average` one."""
        start = f"{self.subject} {self._is}"
        if not feature.parts:
            is_placed = len(self._fit.design.heterogeneous) > 1 and not self._fit.estimates
            return f"{start} {self._gap(value)} in the average unit" + _AT_THE_MEANS * is_placed
        if not self._is_alone(feature):
            if feature.name in self._fit.departures.terms:
                return f"the coefficient of {feature.name} is {value:+.3g} from the average unit's"
            return (
                f"the coefficient of {feature.name} is {number(value)} ({number(average)} overall)"
            )
        plain = f"{'+' if average > 0 else ''}{number(average)}"
        overall = f" ({self._ratio(average) if self._times else plain} overall)"
        [(node, level)] = feature.parts
        if level is not None:
            if not any(not each.parts for each in self._fit.design.features):
                return f"the coefficient of {feature.name} is {number(value)}"
            reference = self._fit.design.levels[node][0]
            where = f"where {node.name} is {level}, {start} {self._gap(value)}"
            return f"{where} where it is {reference}{overall}"
        change = f"{'rises' if value > 0 else 'falls'} by {number(abs(value))}"
        change = f"{self._is} multiplied by {self._ratio(value)}" if self._times else change
        return f"{self.subject} {change} when {node.name} rises by 1{overall}"

    def bend(self, variable: Node, gaps: np.ndarray, place: int) -> str:
        """Say where a curve is furthest from the average one. `gaps` (q,) are of its terms."""
        fit, features = self._fit, self._fit.design.features[: len(gaps)]
        with suppress(ModelError):  # the fit may lack the means that a curve needs
            low, high = usual_range(fit, variable)[:, place]
            grid, gaps = np.linspace(low, high, _POINTS), np.linalg.solve(to_level(fit), gaps)
            curve = columns_along(fit, features, variable, grid) @ gaps
            if np.isfinite(curve).all():
                far = np.abs(curve).argmax()
                where = f"{variable.name} = {number(grid[far], 2)}"
                gap = f"{self.subject} {self._is} {self._gap(curve[far])} in the average unit"
                return f"its curve differs most near {where}, where {gap}"
        return f"it has a curve of its own in {variable.name}"

    def variation(self, feature: Feature, average: float, spread: float) -> str:
        """Return a clause about the range of a coefficient that holds most units."""
        low, high = average - 2 * spread, average + 2 * spread
        if curve := self.curve_of(feature):
            return f"they differ in their curves in {curve.name}"
        if not feature.parts:
            reach = f"a factor of {self._ratio(high)}" if self._times else number(high)
            return f"{self.subject} {self._is} within {reach} of the average unit's"
        if self._is_alone(feature) and feature.parts[0][1] is None:
            change = f"changes by {number(low)} to {number(high)}"
            if self._times:
                change = f"{self._is} multiplied by {self._ratio(low)} to {self._ratio(high)}"
            return f"{self.subject} {change} when {feature.name} rises by 1"
        return f"the coefficient of {feature.name} is from {number(low)} to {number(high)}"

    def joined(self, clauses: list[str]) -> str:
        """Join distinct clauses, without saying a subject twice."""
        first, *others = list(dict.fromkeys(clauses)) or [""]
        subject = f"{self.subject} " * first.startswith(f"{self.subject} ")
        return ", and ".join([first, *(each.removeprefix(subject) for each in others)])


def _subgroup(fit: Model, found: Traits, place: int, size: int) -> str:
    words, distance, features = _Words(fit), found.distance[place], fit.design.features
    values, gaps = found.values[place], found.values[place] - found.average
    best = [
        j for j in np.argsort(-distance, kind="stable") if distance[j] > _MINOR * distance.max()
    ]
    # A subgroup between two others is apart in a term in which it is also like the average.
    best = [j for j in best if abs(gaps[j]) > found.spread[j]] or best[:1]
    bent = {j: variable for j in best if (variable := words.curve_of(features[j]))}
    clauses = [
        words.bend(bent[j], gaps, place)
        if j in bent
        else words.effect(features[j], values[j], found.average[j])
        for j in [j for j in best if features[j].parts or not bent][:_MOST_TRAITS]
    ]
    start = f"{name_of(fit, place)} has {counted(size, 'unit')} ({percent(size / fit.n_units)})"
    return f"{start}: {words.joined(clauses) or 'no term sets it apart'}."


def _population(fit: Model, found: Traits) -> list[str]:
    words, basis = _Words(fit), fit.solution.basis
    # A term matters as much as it moves the response over its feature's usual range.
    reach = found.spread * np.linalg.norm(np.linalg.inv(basis.matrix[: basis.q, : basis.q]), axis=0)
    clauses = [
        words.variation(fit.design.features[j], found.average[j], found.spread[j])
        for j in np.argsort(-reach, kind="stable")[:_MOST_TRAITS]
        if reach[j] * basis.y_scale > _NO_SPREAD
    ]
    differ = f"In most of them, {words.joined(clauses)}."
    if not clauses:
        differ = "They differ no more than noise would make them."
    if fit.chosen_by in ("user", "limit"):
        first = f"The {fit.n_units:,} units were fitted as one population, as asked."
        return [f"{first} {differ}", "No subgroups were looked for."]
    shape = ", though not along a bell curve" * (fit.n_components > 1)
    trust = (
        f"The units differ by degree{shape}, with no gap between kinds of unit. Subgroups that are "
        "small or overlap much would not show."
    )
    if not clauses:
        trust = "More rows for each unit might show differences that these do not."
    return [f"The {fit.n_units:,} units form one population, with no subgroups. {differ}", trust]


def _trust(fit: Model) -> str:
    if fit.method == "labels":
        return "These subgroups were given, not found, so the fit does not say that they are real."
    placed, wrong = "Each unit's subgroup is taken as certain", 0.0
    if (probabilities := fit.solution.units.probabilities) is not None:
        best = probabilities.max(axis=1)
        wrong = 1 - best.mean()
        sure = percent((best >= SURE).mean()).replace("100%", "all").capitalize()
        placed = f"{sure} of the units are placed with a probability of {SURE:.0%} or more"
        if (misplaced := round(wrong * fit.n_units)) > 0:
            placed += f", and about {misplaced:,} may be misplaced"
    if fit.chosen_by == "user":
        return f"These subgroups were asked for, and may be slices of one population. {placed}."
    if not len(evidence := fit.boundaries["evidence"]):
        return f"These subgroups were not tested for gaps: they may be one population. {placed}."
    if evidence.min() < _CLEAR:
        one, other = (fit.boundaries[side][evidence.idxmin()] for side in ("subgroup", "other"))
        return (
            f"Treat the grouping with care: the gap between subgroups {one} and {other} is slight, "
            f"and other data may not show it. {placed}."
        )
    if wrong > _FEW_DOUBTS:
        return f"The gaps between the subgroups are clear, but many units lie in them. {placed}."
    return f"The grouping is clear: gaps part the subgroups. {placed}."


def answer(fit: Model) -> list[str]:
    """Return an entry for each subgroup in order, up to twelve, and last one on trust.

    Between them may stand one each for further subgroups, outliers and drift.
    """
    found, sizes = traits(fit), fit.sizes.to_numpy()
    if fit.n_subgroups == 1:
        *sentences, trust = _population(fit, found)
    else:
        sentences = [_subgroup(fit, found, *each) for each in enumerate(sizes[:MOST_TOLD])]
        trust = _trust(fit)
    if len(rest := sizes[MOST_TOLD:]):
        sentences.append(f"The other subgroups, {len(rest):,} of them, hold {rest.sum():,} units.")
    if count := len(fit.outliers):
        sentences.append(
            f"{counted(count, 'unit')} {'is an outlier' if count == 1 else 'are outliers'}, unlike "
            "the rest, and had no say in these figures."
        )
    if fit.solution.drift is not None and fit.drift.unit:
        sentences.append(
            f"Units also drift as {fit.time} goes on. These figures are of the long run."
        )
    if not fit.converged:
        trust = f"The fit did not converge, so all of this may be off. {trust}"
    return [*sentences, trust]
