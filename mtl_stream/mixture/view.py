"""The forms as `group_on` sees them: each unit has the other terms' coefficients to itself.

A view (k, k') changes the working columns. Its first r columns are the free terms, which are then
projected out of each unit's rows. The rest are the new z, x and y, whitened. An empty view changes
nothing.
"""

from dataclasses import replace

import numpy as np

from mtl_stream.errors import ModelError
from mtl_stream.mixed.basis import Basis, square_root
from mtl_stream.mixed.evidence import gram_of
from mtl_stream.mixed.forms import Forms
from mtl_stream.mixed.reml import Known

EVERYTHING = np.empty((0, 0))
_LOST = 1e-9  # the share of a unit's z, or of a column's squares, that is only rounding


def choose_view(forms: Forms, basis: Basis, grouping: np.ndarray) -> np.ndarray:
    """Return the view of the heterogeneous terms that `grouping` (q,) marks."""
    if grouping.all():
        return EVERYTHING
    q, kept = forms.q, int(grouping.sum())
    terms = np.linalg.inv(basis.jacobian[:q, :q])[:, np.argsort(grouping, kind="stable")]
    view = np.eye(forms.rows.shape[1])
    view[:q, :q] = np.linalg.qr(terms)[0]
    seen = look(forms, view, kept)
    gram = gram_of(seen.rows, seen.within) / seen.n_rows
    if np.linalg.eigvalsh(gram[:kept, :kept])[0] < _LOST:
        raise ModelError(
            "A term of group_on does not vary within units, once each has its own coefficients "
            "for the other terms. Group on another term."
        )
    # Global terms that the free ones explain, as those of whole units, drop out.
    rest = gram[kept:-1, kept:-1] - gram[kept:-1, :kept] @ np.linalg.solve(
        gram[:kept, :kept], gram[:kept, kept:-1]
    )
    values, vectors = np.linalg.eigh(rest)
    change = np.zeros((len(gram), kept + np.count_nonzero(values > _LOST) + 1))
    change[:kept, :kept], change[-1, -1] = np.eye(kept), 1.0
    change[kept:-1, kept:-1] = vectors[:, values > _LOST]
    white = np.linalg.inv(np.linalg.cholesky(change.T @ gram @ change)).T
    return np.hstack([view[:, : q - kept], view[:, q - kept :] @ change @ np.triu(white)])


def look(forms: Forms, view: np.ndarray, q: int) -> Forms:
    """Return the forms in a view that keeps `q` heterogeneous terms."""
    if not view.size:
        return forms
    free, rows = forms.q - q, view.T @ forms.rows
    size = np.einsum("ajm,ajm->m", forms.rows[:, : forms.q], forms.rows[:, : forms.q])
    upper = np.zeros_like(rows)
    for a in range(forms.q):  # Gram-Schmidt, for all units at once
        squares = np.einsum("am,am->m", rows[:, a], rows[:, a])
        has_rank = squares > _LOST**2 * size * (view[:, a] @ view[:, a])
        unit = rows[:, a] * has_rank / np.sqrt(squares + 1e-300)
        upper[a, a:] = np.einsum("am,ajm->jm", unit, rows[:, a:])
        rows[:, a:] -= unit[:, None] * upper[a, a:]
    tail = view[forms.q :, forms.q :]
    n_free = np.count_nonzero(np.einsum("aam->am", upper[:free, :free]))
    rows = np.ascontiguousarray(upper[free:, free:])
    return Forms(rows, tail.T @ forms.within @ tail, forms.n_rows - n_free)


def known_in(known: Known, view: np.ndarray, all_q: int, q: int) -> Known:
    """Return what is known of the variances, in a view's coordinates."""
    if not view.size:
        return known
    root = known.root
    if root is not None:
        root = np.linalg.solve(view[:all_q, :all_q], root)[all_q - q :] * view[-1, -1]
        root = square_root(root @ root.T)
    return replace(known, root=root, sigma2=known.sigma2 and known.sigma2 * view[-1, -1] ** 2)


def lift(theta: np.ndarray, beta: np.ndarray, view: np.ndarray, all_q: int) -> np.ndarray:
    """Return a view's `theta` (..., q) as working coefficients. Only the kept terms mean much."""
    if not view.size:
        return theta
    kept, rest = view[:all_q, all_q - theta.shape[-1] : all_q], view[:all_q, all_q:]
    return (theta @ kept.T + rest @ np.append(beta, -1.0)) / view[-1, -1]
