"""The stored format of a fit. Its names are fixed, whatever the fields are called."""

from operator import attrgetter
from typing import Any

import numpy as np

from mtl_stream.drift.shared import Shared
from mtl_stream.drift.states import Drift, Knots
from mtl_stream.drift.timeline import Ends, Law
from mtl_stream.formula.bases import constants_from_json, constants_to_json
from mtl_stream.formula.design import Design, levels_from_json, levels_to_json
from mtl_stream.fusion.candidates import FusionPath
from mtl_stream.io import stores
from mtl_stream.io.indexes import decode_index, encode_index
from mtl_stream.io.location import Location, PathLike, StorageOptions, locate
from mtl_stream.mixed.basis import Basis
from mtl_stream.mixed.noise import Noise, UnitNoise
from mtl_stream.mixed.sandwich import Errors
from mtl_stream.mixture.covariates import Regression
from mtl_stream.mixture.likelihood import Mixture
from mtl_stream.mixture.view import EVERYTHING
from mtl_stream.model.further import LevelEffects
from mtl_stream.model.means import Means
from mtl_stream.model.record import Model
from mtl_stream.model.solution import Components, Population, Solution, Units
from mtl_stream.model.unit_features import Coding
from mtl_stream.options import checked
from mtl_stream.summaries.census import decode_census

# Each stored name: where the `Model` holds it, and then its dimensions if it is an array.
_SCHEMA = {
    "basis_centre": "solution.basis.centre column",
    "basis_matrix": "solution.basis.matrix column column2",
    "population_alpha": "solution.population.alpha subgroup z",
    "population_beta": "solution.population.beta x",
    "population_share": "solution.population.share subgroup",
    "population_factor": "solution.population.factor z z2",
    "population_default": "solution.population.errors.covariance coefficient coefficient2",
    "population_default_df": "solution.population.errors.df coefficient",
    "population_covariance": "solution.population.model.covariance coefficient coefficient2",
    "population_covariance_df": "solution.population.model.df coefficient",
    "population_clustered": "solution.population.clustered.covariance coefficient coefficient2",
    "population_clustered_df": "solution.population.clustered.df coefficient",
    "noise_scale": "solution.population.noise.scale",
    "noise_df": "solution.population.noise.df",
    "noise_fence": "solution.population.noise.fence",
    "population_blind": "solution.population.blind subgroup z z2",
    "population_precision": "solution.population.precision z z2",
    "population_spreads": "solution.population.spreads subgroup z z2",
    "population_boundaries": "solution.population.boundaries boundary fact",
    "components_alpha": "solution.components.alpha component z",
    "components_share": "solution.components.share component",
    "components_psi": "solution.components.psi z z2",
    "components_error": "solution.components.error component z z2",
    "components_subgroup": "solution.components.subgroup component",
    "mixture_alpha": "solution.mixture.alpha component seen_z",
    "mixture_beta": "solution.mixture.beta seen_x",
    "mixture_share": "solution.mixture.share component",
    "mixture_factor": "solution.mixture.factor seen_z seen_z2",
    "mixture_view": "solution.mixture.view viewed_column seen_column",
    "units_labels": "solution.units.labels unit",
    "units_probabilities": "solution.units.probabilities unit subgroup",
    "units_components": "solution.units.components unit component",
    "units_outlying": "solution.units.outlying unit",
    "fit_group_on": "group_on",
    "units_theta": "solution.units.theta unit z",
    "units_borrowed": "solution.units.borrowed unit z z2",
    "units_own": "solution.units.own unit z",
    "units_information": "solution.units.information unit",
    "units_noise": "solution.units.noise unit",
    "units_noise_df": "solution.units.noise_df unit",
    "units_carried": "solution.units.carried unit z z2",
    "fit_clustered": "clustered",
    "fit_time": "time",
    "fit_names": "names",
    "fit_cautions": "cautions",
    "path_lam": "fusion_path.lam step",
    "path_criterion": "fusion_path.criterion step",
    "path_iterations": "fusion_path.iterations step",
    "path_converged": "fusion_path.converged step",
    "path_labels": "fusion_path.labels step node",
    "path_theta": "fusion_path.theta step node z",
    "solution_sizes": "candidates candidate",
    "solution_criterion": "criterion candidate",
    "fit_count": "count unit",
    "fit_unit_family": "unit_family unit",
    "basis_q": "solution.basis.q",
    "basis_intercept": "solution.basis.intercept",
    "population_sigma2": "solution.population.sigma2",
    "mixture_sigma2": "solution.mixture.sigma2",
    "mixture_tail": "solution.mixture.tail",
    "solution_loglik": "solution.loglik",
    "solution_singular": "solution.singular",
    "solution_converged": "solution.converged",
    "solution_seeks_outliers": "solution.seeks_outliers",
    "fit_method": "method",
    "fit_penalty": "penalty",
    "fit_chosen_by": "chosen_by",
    "fit_family": "family",
    "fit_outcomes": "outcomes",
    "fit_survey": "survey",
    "fit_dispersion": "dispersion",
    "fit_estimates": "estimates",
    "fit_n_passes": "n_passes",
    "fit_bytes_read": "bytes_read",
    "fit_bytes_kept": "bytes_kept",
    "fit_stages": "stages",
}
_DRIFT = {  # of a fit with a time
    "drift_ratio": "solution.drift.law.ratio",
    "drift_reach": "solution.drift.law.reach",
    "drift_dated": "solution.drift.dated",
    "drift_gram": "solution.drift.gram unit drift_pair",
    "drift_state": "solution.drift.ends.state unit drift_column",
    "drift_variance": "solution.drift.ends.variance unit",
    "drift_last": "solution.drift.ends.last unit",
    "knots_bounds": "solution.drift.knots.bounds knot_bound",
    "knots_time": "solution.drift.knots.time knot",
    "knots_level": "solution.drift.knots.level knot",
    "knots_variance": "solution.drift.knots.variance knot",
    "shared_spans": "solution.drift.shared.spans end period",
    "shared_values": "solution.drift.shared.values period",
    "shared_noise": "solution.drift.shared.noise period",
    "shared_reaches": "solution.drift.shared.reaches reach",
    "shared_drifts": "solution.drift.shared.drifts smoothness reach",
    "shared_season": "solution.drift.shared.season season_fact",
    "shared_shock": "solution.drift.shared.shock",
    "shared_own": "solution.drift.shared.own own_fact",
}
_REGRESSION = {  # of a fit with features of units
    "features_shrunk": "solution.regression.shrunk feature feature_target",
    "features_free": "solution.regression.free feature feature_target",
    "features_covariance": "solution.regression.covariance feature_entry feature_entry2",
    "features_left": "solution.regression.left left_z left_z2",
}
_MEANS = {  # of a fit to rows
    "means_mean": "means.mean subgroup column",
    "means_error": "means.error subgroup column",
    "means_overall": "means.overall column",
    "means_ranges": "means.ranges end subgroup column",
}
# The arrays of each further part n, which are stored as `further{n}_values` and so on.
_FURTHER = {
    "values": "term level",
    "errors": "term level",
    "spread": "term term2 level",
    "variance": "term term2",
    "nested": "",
}
_RECORDS = {  # inner ones first
    **{"solution.drift.law": Law, "solution.drift.ends": Ends, "solution.drift.knots": Knots},
    **{"solution.drift.shared": Shared, "solution.drift": Drift},
    "solution.regression": Regression,
    "solution.basis": Basis,
    **{f"solution.population.{name}": Errors for name in ("errors", "model", "clustered")},
    "solution.population.noise": Noise,
    "solution.population": Population,
    "solution.components": Components,
    "solution.mixture": Mixture,
    "solution.units": Units,
    "solution": Solution,
    "fusion_path": FusionPath,
    "means": Means,
}


@checked
def save(
    fit: Model, path: PathLike, *, overwrite: bool = False, storage_options: StorageOptions = None
) -> None:
    """Write a Zarr store that `load` reads.

    >>> fit.save("fit.zarr")
    """
    import xarray as xr

    design = {
        "formula": fit.design.formula,
        "weights": fit.design.weights,
        "aliases": fit.design.aliases,
        "constants": constants_to_json(fit.design.constants),
    }
    arrays, attrs = {}, {"design": design | {"levels": levels_to_json(fit.design.levels)}}
    attrs |= {"coding": fit.coding.to_json()} if fit.coding else {}
    schema = _SCHEMA | (_DRIFT if fit.time else {}) | (_REGRESSION if fit.coding else {})
    schema |= _MEANS if fit.means else {}
    for name, (field, *dims) in zip(schema, map(str.split, schema.values()), strict=True):
        if isinstance(value := attrgetter(field)(fit), np.ndarray):
            arrays[name] = dims, value
        elif isinstance(value, float) and not np.isfinite(value):  # which JSON lacks
            arrays[name] = [], np.array(value)
        else:
            attrs[name] = value
    census, dropped = fit.encode()
    for number, effects in enumerate(fit.solution.further):
        census |= encode_index(effects.levels, f"further{number}_level")
        for name, own in _FURTHER.items():
            dims = [f"further{number}_{dim}" for dim in own.split()]
            arrays[f"further{number}_{name}"] = dims, np.asarray(getattr(effects, name))
    dataset = xr.Dataset(arrays, census, attrs | dropped | {"fit_n_dropped": fit.n_dropped})
    stores.save(locate(path, storage_options), dataset, "fit", overwrite=overwrite)


def _added_since_version_1(old: Any) -> dict[str, Any]:
    """Return what makes such a fit give the tables that it gave: one noise, the model's errors."""
    (n_subgroups, q), df = old["population_alpha"].shape, old["population_df"]
    df = np.append(np.tile(df[:q], n_subgroups), df[q:])
    noise = UnitNoise.common(len(old["fit_count"]))
    shares = np.append(old["population_share"].repeat(q), np.ones(len(old["population_beta"])))
    spare = shares * np.count_nonzero(old["units_information"]) - 1
    psi = old["population_sigma2"] * old["population_factor"] @ old["population_factor"].T
    places = np.arange(n_subgroups * q).reshape(n_subgroups, q)
    return {
        "population_spreads": np.tile(psi, (n_subgroups, 1, 1)),
        "population_boundaries": np.empty((0, 4)),
        "components_alpha": old["population_alpha"],
        "components_share": old["population_share"],
        "components_psi": psi,
        "components_error": old["population_covariance"][places[:, :, None], places[:, None]],
        "components_subgroup": np.arange(n_subgroups),
        "mixture_view": EVERYTHING,
        "units_components": None,
        "units_outlying": np.zeros(len(noise.ratio), bool),
        "solution_seeks_outliers": False,
        "fit_group_on": (),
        "population_default": old["population_covariance"],
        "population_default_df": df,
        "population_covariance_df": df,
        "population_clustered_df": np.where(spare < 0.5, np.nan, spare),
        **{f"noise_{name}": value for name, value in vars(Noise()).items()},
        "units_noise": noise.ratio,
        "units_noise_df": noise.df,
        "fit_cautions": (),
        "fit_clustered": (),
        "fit_time": None,
        "fit_names": (),
        "fit_survey": False,
        "units_carried": None,
    }


def load(store: Location) -> Model:
    dataset = stores.load(store, "fit")
    stored: Any = dataset.attrs | {
        name: array.values[()] for name, array in dataset.data_vars.items()
    }
    if "population_df" in stored:
        stored |= _added_since_version_1(stored)
    schema = _SCHEMA | (_DRIFT if stored["fit_time"] else {})
    schema |= _REGRESSION if "coding" in stored else {}
    schema |= _MEANS if "means_mean" in stored else {}
    fields: dict[str, Any] = {entry.split()[0]: stored[name] for name, entry in schema.items()}
    fields["coding"] = Coding.from_json(stored["coding"]) if "coding" in stored else None
    given = dataset.attrs["design"]
    design = Design(
        given["formula"],
        levels_from_json(given["levels"]),
        given["weights"],
        given.get("aliases"),
        constants_from_json(given.get("constants", {})),
    )
    fields["solution.further"] = tuple(
        LevelEffects(
            decode_index(dataset, f"further{number}_level"),
            **{name: stored[f"further{number}_{name}"] for name in _FURTHER},
        )
        for number in range(len(design.further))
    )
    for record, kind in _RECORDS.items():
        if inner := [field for field in fields if field.rpartition(".")[0] == record]:
            fields[record] = kind(
                **{field.rpartition(".")[2]: fields.pop(field) for field in inner}
            )
    return Model(design=design, **decode_census(dataset, dataset.attrs["fit_n_dropped"]), **fields)
