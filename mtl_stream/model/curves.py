"""Each subgroup's linear predictor along one variable, with the other features at their means."""

from dataclasses import replace
from typing import Any

import numpy as np

from mtl_stream.errors import ModelError, suggest
from mtl_stream.formula.bases import call_of, is_basis, read_basis, row_wise
from mtl_stream.formula.expressions import evaluate_numbers
from mtl_stream.formula.features import Feature
from mtl_stream.formula.syntax import Node
from mtl_stream.model.means import Means
from mtl_stream.model.record import Model

_STEPS = 201  # at which a spline's range is tried
_AXIS = Node("column", value="\0", text="\0")  # stands for the variable; no column has this name


def columns_in(*nodes: Node) -> set[str]:
    return {each.value for node in nodes for each in node.walk() if each.op == "column"}


def variable_of(factor: Node) -> Node:
    """Return what a spline, polynomial or `scale` is of, and any other factor itself."""
    return read_basis(call_of(factor).text).x if is_basis(factor) else factor


def variables(fit: Model, features: list[Feature]) -> list[Node]:
    """Return the numeric variables of `features`, less those that are made from another."""
    factors = (node for each in features for node in each.term if node not in fit.design.levels)
    found = list(dict.fromkeys(map(variable_of, factors)))
    return [each for each in found if not set(each.walk()) & (set(found) - {each})]


def means_of(fit: Model) -> Means:
    if fit.means is None:
        raise ModelError(lack_of_means(fit))
    return fit.means


def lack_of_means(fit: Model) -> str:
    if fit.estimates:
        return "A fit of estimates has no rows, and so no means of the response and features."
    return "This fit was saved by 0.1.0, without the means of the response and features. Fit again."


def find_variable(fit: Model, name: str) -> Node:
    """Return the numeric column, or the expression in the formula, that has this name."""
    numeric = [node for node in fit.design.parsed.factors if node not in fit.design.levels]
    inner = [each for node in numeric for each in node.walk() if each.op == "column"]
    known = {each.name: each for each in (*inner, *map(variable_of, numeric))}
    for spelt, node in known.items():
        if spelt.replace(" ", "") == str(name).replace(" ", ""):
            return node
    raise ModelError(
        f"The formula has no numeric feature {name!r}. {suggest(str(name), known)} "
        "For a category, use plot.coefficients()."
    )


def _substituted(node: Node, variable: Node) -> Node:
    if node == variable:
        return _AXIS
    return replace(node, args=tuple(_substituted(arg, variable) for arg in node.args))


def _settled(fit: Model, factor: Node) -> Any:
    call = call_of(factor)
    return read_basis(fit.design.constants.get(call, call).text)


def _factor(fit: Model, factor: Node, variable: Node, grid: np.ndarray) -> np.ndarray:
    """Return a factor's values where the variable has those of `grid`."""
    constants = fit.design.constants
    inner = _substituted(row_wise(variable_of(factor), constants), row_wise(variable, constants))
    if factor in fit.design.levels or columns_in(inner) != {_AXIS.value}:
        raise ModelError(
            f"{factor.name} moves with {variable.name}, but is not a numeric function of it alone, "
            "so there is no one curve. Use predict on rows of your own."
        )
    with np.errstate(all="ignore"):
        values = np.array(evaluate_numbers(inner, {_AXIS.value: grid}), float)
        if is_basis(factor):
            values = _settled(fit, factor).values(values)[
                factor.value - 1 if factor.op == "[]" else 0
            ]
    return np.where(np.isfinite(values), values, np.nan)


def _mean(fit: Model, feature: Feature) -> float:
    """Return the mean of a column, or of one that the model lacks but its others make."""
    if not feature.parts:
        return 1.0
    means = zip(fit.design.features, means_of(fit).overall[:-1], strict=True)
    same = {each.key: float(mean) for each, mean in means if set(each.term) == set(feature.term)}
    if feature.key in same:
        return same[feature.key]
    if len(feature.term) > 1:
        return float(np.prod([_mean(fit, Feature((part,))) for part in feature.parts]))
    if len(same) + 1 == len(fit.design.levels.get(feature.term[0], ())):
        return 1 - sum(same.values())
    raise ModelError(
        f"{feature.term[0].name} is no term of its own in the fit, so its mean is not known. Add "
        "it to the formula, or use predict on rows of your own."
    )


def columns_along(
    fit: Model, features: list[Feature], variable: Node, grid: np.ndarray
) -> np.ndarray:
    """Return (n, features) the values of these columns along `grid` (n,)."""
    found = np.empty((len(grid), len(features)))
    for column, feature in zip(found.T, features, strict=True):
        moving = [node for node in feature.term if columns_in(node) & columns_in(variable)]
        column[:] = _mean(fit, Feature(tuple(p for p in feature.parts if p[0] not in moving)))
        for node in moving:
            column *= _factor(fit, node, variable, grid)
    return found


def usual_range(fit: Model, variable: Node) -> np.ndarray:
    """Return (2, S) the ends between which most of each subgroup's values lie."""
    ranges, splines = means_of(fit).ranges, {}
    for j, feature in enumerate(fit.design.features):
        if len(feature.term) != 1 or variable_of(factor := feature.term[0]) != variable:
            continue
        if call_of(factor).calls("ns", "bs"):
            splines[j] = factor
        elif factor.op != "[]" or factor.value == 1:  # it is a straight function of the variable
            at_0, at_1 = _factor(fit, factor, variable, np.array([0.0, 1.0]))
            return np.sort((ranges[:, :, j] - at_0) / (at_1 - at_0), axis=0)
    if not splines:
        raise ModelError(
            f"The fit does not hold the range of {variable.name}. Give it, as over=(low, high)."
        )
    # Between its outer knots, a subgroup reaches as far as its values of the spline's columns do.
    first, last = _settled(fit, next(iter(splines.values()))).ends
    grid = np.linspace(first, last, _STEPS)
    values = np.array([_factor(fit, factor, variable, grid) for factor in splines.values()])
    low, high = ranges[:, :, list(splines), None]
    inside = ((low <= values) & (values <= high)).all(axis=1)  # (S, steps)
    inside |= inside.sum(axis=1, keepdims=True) < 2
    return np.array([grid[inside.argmax(axis=1)], grid[::-1][inside[:, ::-1].argmax(axis=1)]])


def absorbed_terms(fit: Model) -> tuple[list[Feature], np.ndarray]:
    """Return the columns that absorbed terms multiply, and their mean effect over the levels."""
    parts = [(columns, own) for part, columns, own in fit.further if not part.random]
    effects = [np.nanmean(values) for _, own in parts for values in own.values]
    return [each for columns, _ in parts for each in columns], np.array(effects)


def usual_level(fit: Model) -> float:
    """Return what the terms outside the bar add to the linear predictor, at their means."""
    basis, (features, effects) = fit.solution.basis, absorbed_terms(fit)
    level = basis.beta(fit.solution.population.beta) @ means_of(fit).overall[basis.q : -1]
    return float(level + effects @ [_mean(fit, each) for each in features])


def along(fit: Model, variable: Node, grid: np.ndarray, place: int) -> tuple[np.ndarray, ...]:
    """Return (n,) the linear predictor of the subgroup at `place`, and its standard error."""
    basis, population = fit.solution.basis, fit.solution.population
    columns, q = columns_along(fit, fit.design.features, variable, grid), basis.q
    alpha = basis.theta(population.alpha[place], population.beta)
    eta = columns @ np.append(alpha, basis.beta(population.beta))
    features, effects = absorbed_terms(fit)
    eta += columns_along(fit, features, variable, grid) @ effects
    own = np.r_[place * q : (place + 1) * q, population.alpha.size : len(population.errors.df)]
    covariance = basis.covariance(population.errors.covariance[np.ix_(own, own)])
    return eta, np.sqrt(np.maximum(((columns @ covariance) * columns).sum(axis=1), 0))
