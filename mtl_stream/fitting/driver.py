"""From evidence to a fitted model: find the candidate groupings, choose one and settle it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mtl_stream.errors import ModelError
from mtl_stream.fitting.given import named_labels
from mtl_stream.fitting.members import Grouping, Purpose
from mtl_stream.fitting.options import FitOptions, check_size, require_for_fit
from mtl_stream.fitting.progress import counting
from mtl_stream.fitting.supplier import Supplier, warn_unconverged
from mtl_stream.fusion.admm import pair_bytes
from mtl_stream.fusion.candidates import Candidates, FusionPath
from mtl_stream.fusion.paper import fuse_all_pairs
from mtl_stream.fusion.penalties import PENALTIES
from mtl_stream.memory import require_memory
from mtl_stream.mixed.evidence import Evidence
from mtl_stream.mixed.reml import Known
from mtl_stream.mixture.refined import refine
from mtl_stream.model.means import Means
from mtl_stream.model.record import Model
from mtl_stream.model.unit_features import Coding, by_ids, rows_of

_MOST_SEARCHES = 12  # where further effects and the subgroups each depend on the other


def fit_model(supplier: Supplier, options: FitOptions) -> Model:
    design, units = supplier.sample.design, supplier.sample.units
    q = len(design.heterogeneous)
    check_size(len(units), q, ":".join(design.units))
    require_for_fit(len(units), q, len(design.features) + 1, options.n_subgroups or 1)
    searches = options.labels is None and options.limits(len(units)).most > 1
    if searches and options.method == "paper":
        what = f"method='paper' keeps every pair of the {len(units):,} units, which"
        require_memory(pair_bytes(len(units), q), what, "Use method='refined', which does not.")

    grouping, table = options.grouping(design), options.unit_features
    table = None if table is None else by_ids(table, design.units, "unit_features")
    names: list[Any] = []
    with counting(options.search_progress) as advance:
        evidence, known = supplier.prepare_estimable(options)
        units = supplier.sample.units
        coding, features, notes = _coded(table, units)
        advance()
        if searches:
            prepared: tuple[Evidence, Known] | None = evidence, known
            for again in reversed(range(_MOST_SEARCHES)):
                if prepared is None:
                    break
                with supplier.stages.measure("fusion"):
                    found = _find_candidates(*prepared, options, grouping, advance)
                found = supplier.rescore(found)
                best = found.groupings[min(found.criterion, key=found.criterion.__getitem__)]
                prepared = supplier.improve(best) if again else None
        else:
            labels = np.zeros(len(units), int)
            if options.labels is not None:
                labels, names = named_labels(options.labels, units)
            size = int(labels.max()) + 1
            found = Candidates({size: labels}, {size: 0.0}, FusionPath.of([], [], 0, q))

        sizes = sorted(found.groupings)
        scores = np.array([found.criterion[size] for size in sizes])
        chosen = int(scores.argmin())
        most = 0 if options.fixes_the_number else options.max_subgroups or len(units)
        purpose = Purpose(
            most, options.fixes_the_number, options.min_subgroup_size, features, bool(names)
        )
        if options.holdout is not None:
            solutions = (supplier.settle(found.groupings[size], purpose)[0] for size in sizes)
            deviances = np.array(
                [-2 * supplier.held_out(each, options.holdout).density for each in solutions]
            )
            chosen = int(np.where(_as_good_as_the_best(deviances), scores, np.inf).argmin())
            scores = deviances.sum(axis=1)
        solution, unconverged = supplier.settle(found.groupings[sizes[chosen]], purpose)
        advance()
    warn_unconverged(unconverged := found.unconverged.get(sizes[chosen], unconverged))
    plain, size = supplier.plain_moments(), len(solution.population.alpha)
    return Model(
        **vars(supplier.sample),
        solution=replace(solution, converged=not unconverged),
        method=options.method if options.labels is None else "labels",
        penalty=options.penalty.lower(),
        chosen_by=options.chosen_by(size),
        group_on=() if grouping.all() else tuple(np.array(design.heterogeneous)[grouping].tolist()),
        fusion_path=found.path,
        candidates=np.array(sizes),
        criterion=scores - scores[chosen],
        coding=coding,
        names=names,
        means=Means.of(plain, solution.units, size) if plain else None,
        cautions=[*supplier.cautions(solution), *notes],
        stages=supplier.stages.records,
    )


def _coded(
    table: pd.DataFrame | None, units: pd.Index
) -> tuple[Coding | None, np.ndarray | None, list[str]]:
    """Return the coding of the units' features, their matrix, and findings about their ids."""
    if table is None:
        return None, None, []
    rows, notes = rows_of(table, units, "unit_features")
    coding = Coding.of(rows)
    return coding, coding.matrix(rows), notes


def _find_candidates(
    evidence: Evidence,
    known: Known,
    options: FitOptions,
    grouping: np.ndarray,
    advance: Callable[[], None],
) -> Candidates[Grouping]:
    """Return the best grouping for each number of components that the options allow."""
    forms, penalty = evidence.forms, PENALTIES[options.penalty.lower()]
    limits = options.limits(forms.n_units)
    found: Candidates[Grouping]
    if options.method == "paper":
        found = fuse_all_pairs(forms, evidence.basis, known, penalty, limits, options.lam, advance)
    else:
        found = refine(evidence, known, penalty, limits, options.lam, grouping, advance)
        if options.n_subgroups and not found.groupings:  # tiers will be cut to the least size
            found = refine(
                evidence, known, penalty, replace(limits, min_size=1), None, grouping, advance
            )
    if not found.groupings:
        asked = ", ".join(
            f"{name}={value!s}"
            for name, value in vars(options).items()
            if np.isscalar(value) and value != getattr(FitOptions, name)
        )
        sizes = ", ".join(map(str, np.unique(found.path.labels.max(axis=1) + 1)[:12]))
        raise ModelError(
            f"No grouping of the units was found with {asked}. Loosen one of these. The numbers "
            f"of subgroups on the fusion path are {sizes}."
        )
    return found


def _as_good_as_the_best(deviances: np.ndarray) -> np.ndarray:
    """Tell which rows of (candidates, units) are within three standard errors of the lowest."""
    gaps = deviances - deviances[deviances.sum(axis=1).argmin()]
    return gaps.sum(axis=1) <= 3 * gaps.std(axis=1) * np.sqrt(gaps.shape[1])
