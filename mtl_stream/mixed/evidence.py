"""The one seam between the rows, however they were read, and the estimators."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mtl_stream.mixed.basis import Basis
from mtl_stream.mixed.effects import residual_products
from mtl_stream.mixed.forms import Forms, build_forms
from mtl_stream.summaries.moments import Moments


@dataclass(frozen=True)
class Evidence:
    """All that the estimators know of the rows."""

    forms: Forms
    basis: Basis
    terms: tuple[str, ...]  # the names of z and x
    log_weight: float
    # From theta (M, q) and beta (p,) to each unit's x'(y - x beta - z theta_i), (M, p).
    global_scores: Callable[[np.ndarray, np.ndarray], np.ndarray]


def gather_evidence(moments: Moments, basis: Basis | None = None) -> Evidence:
    """Return the evidence in `moments`, in a given basis or in the one that whitens them."""
    forms, used = build_forms(moments, basis)

    def global_scores(theta: np.ndarray, beta: np.ndarray) -> np.ndarray:
        return residual_products(moments, used, theta, beta)[:, forms.q : -1]

    terms = moments.heterogeneous + moments.common
    return Evidence(forms, used, terms, moments.log_weight, global_scores)
