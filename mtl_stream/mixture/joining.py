"""From components to subgroups: sets of components with no real valley between them.

A mixture adds components for any skew. They are linked into a tree by the highest saddles of their
density, and each link is then tested, with all that has been joined on either side of it.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from mtl_stream.mixed.basis import square_root
from mtl_stream.mixed.forms import Forms
from mtl_stream.mixed.reml import Known
from mtl_stream.mixture.likelihood import Likelihood, Mixture
from mtl_stream.mixture.valley import CELLS, find_valley

# A dip to this share of the lower peak is no valley. Two equal normals 3 deviations apart have it.
_SHALLOW = 0.62
_BLUR = 0.1  # a valley must survive this share of the subgroups' variance, as a floor's does not
_FINEST = 0.05  # Psi may be singular, but nothing finer than this share of Psi + V can be seen
# Evidence is twice the log-likelihood that a valley gains. A flat top gains up to this by chance.
_CONVINCING = 8.0
# Components of one spread are likely to be subgroups, and lend each other evidence. Each boundary
# then needs this much of its own: in all, and for each unit, as a valley of 3.5 deviations gives.
_SUGGESTIVE, _FOR_EACH_UNIT = 3.0, 0.08
_ALIKE = 0.02  # the chance at which spreads count as different
_FAR = 8.0  # deviations from its subgroup at which a unit is an outlier
_REACH = 4.0  # deviations beyond a side's mean that its distribution is fitted to
_MARGIN = 1.5  # the log odds at which another component starts to take a side's units


class Partition(NamedTuple):
    subgroup: np.ndarray  # (K,) of each component, from 0 to S - 1
    outliers: np.ndarray  # (M,) whether a unit is far from its subgroup
    boundaries: np.ndarray  # (S - 1, 4) two neighbouring subgroups, evidence, the valley's height

    @classmethod
    def unjoined(cls, n_components: int, n_units: int) -> "Partition":
        return cls(np.arange(n_components), np.zeros(n_units, bool), np.empty((0, 4)))


def find_subgroups(forms: Forms, mixture: Mixture, labels: np.ndarray, most: int) -> Partition:
    """Join the components into at most `most`. `labels` (M,) are the units' most probable ones."""
    landscape, size = _Landscape(forms, mixture, labels), mixture.n_subgroups
    subgroup, core, boundaries = np.arange(size), np.ones(size, bool), []
    if size > 1:
        boundaries = landscape.plain_boundaries()
    if size > 1 and not boundaries:
        subgroup, core, boundaries = landscape.join()
    outliers = find_outliers(forms, mixture, subgroup[labels], np.where(core, subgroup, -1))
    boundaries.sort(key=lambda boundary: -boundary[2])
    while len(boundaries) >= most:
        a, b, *_ = boundaries.pop()
        subgroup[subgroup == subgroup[b]] = subgroup[a]
    subgroup = np.unique(subgroup, return_inverse=True)[1]
    table = np.array([(subgroup[a], subgroup[b], *found) for a, b, *found in boundaries], float)
    return Partition(subgroup, outliers, table.reshape(-1, 4))


def _moments(mixture: Mixture, side: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean (q,) and the covariance (q, q) of theta in the components `side` (K,)."""
    alpha, weight = mixture.alpha[side], mixture.share[side] + 1e-300
    gaps = alpha - (mean := np.average(alpha, 0, weight))
    psi = mixture.sigma2 * mixture.factor @ mixture.factor.T
    return mean, psi + (gaps.T * weight) @ gaps / weight.sum()


def find_outliers(
    forms: Forms, mixture: Mixture, labels: np.ndarray, subgroup: np.ndarray
) -> np.ndarray:
    """Return (M,) whether each unit is far from its subgroup, for its own precision.

    `labels` (M,) are the units' subgroups, and `subgroup` (K,) the components', or -1.
    """
    far = np.zeros(len(labels), bool)
    for number in np.flatnonzero(np.bincount(labels)):
        units = np.flatnonzero(labels == number)
        mean, spread = _moments(mixture, subgroup == number)
        white = forms.take(units).whiten(square_root(spread / mixture.sigma2))
        errors = np.concatenate([-mean, -mixture.beta, [1.0]]) @ white
        distance = np.sqrt((errors**2).sum(axis=0) / mixture.sigma2)
        far[units] = distance > _FAR + np.sqrt(forms.q) - 1
    return far


class _Landscape:
    """A mixture's density, and its units. A side is (K,) whether each component is in it."""

    def __init__(self, forms: Forms, mixture: Mixture, labels: np.ndarray) -> None:
        self._forms, self._mixture, self._labels = forms, mixture, labels
        self._fitted = Likelihood(forms, Known(), mixture)
        self._precision = self._fitted.mean_precision / mixture.sigma2
        self._floor = _FINEST * np.linalg.pinv(self._precision, hermitian=True)
        self._psi = mixture.sigma2 * mixture.factor @ mixture.factor.T
        self._metric = np.linalg.pinv(self._psi + self._floor, hermitian=True)
        self._counts = np.bincount(labels, minlength=mixture.n_subgroups)
        self._saddles, self._tested = self._find_saddles(), dict[bytes, tuple[float, float]]()

    def _find_saddles(self) -> np.ndarray:
        """Return (K, K) the lowest log density on the line between each two components' means."""
        gaps = self._mixture.alpha[:, None] - self._mixture.alpha
        squares, lowest = ((gaps @ self._metric) * gaps).sum(axis=2), np.inf
        for t in np.linspace(0, 1, 17):
            far = (1 - t) * squares[:, None] + t * squares - t * (1 - t) * squares[:, :, None]
            logs = np.log(self._mixture.share + 1e-300) - far / 2
            lowest = np.minimum(lowest, np.logaddexp.reduce(logs, axis=2))
        # Two with a third between them are no neighbours, though their line has the same saddle.
        between = (squares[:, None] + squares < squares[:, :, None] * (1 - 1e-9)).any(axis=2)
        return np.where(between, -np.inf, lowest)

    def _links(self) -> list[tuple[int, int]]:
        """Return the pairs that link all components by the highest saddles, the highest first."""
        first, second = np.triu_indices(len(self._counts), 1)
        linked, pairs = np.arange(len(self._counts)), []
        for pair in np.argsort(-self._saddles[first, second], kind="stable"):
            if linked[a := first[pair]] != linked[b := second[pair]]:
                linked[linked == linked[b]] = linked[a]
                pairs.append((int(a), int(b)))
        return pairs

    def _have_one_spread(self) -> bool:
        """Test that the units scatter alike about every component, as Box's M does."""
        fitted, q = self._fitted, self._forms.q
        values, vectors = np.linalg.eigh(fitted.precision + 1e-9 * fitted.mean_precision)
        root = vectors / np.sqrt(np.maximum(values, 1e-300))[:, None]
        excess = root.mT @ (fitted.outer / self._mixture.sigma2 - fitted.precision) @ root
        # One unit goes on the component's mean, and one of the common spread takes its place.
        sizes = np.maximum(fitted.size, 1.0)[:, None]
        ratios = np.maximum(1 + np.linalg.eigvalsh(excess), 0.0) + 1 / sizes
        statistic = np.sum(sizes * (ratios - 1 - np.log(ratios)))
        return bool(chdtrc((len(sizes) - 1) * q * (q + 1) / 2, statistic) > _ALIKE)

    def plain_boundaries(self) -> list[tuple[int, int, float, float]]:
        """Return a boundary for every link if the components, judged together, are subgroups."""
        if not self._have_one_spread():
            return []
        sides, boundaries = np.eye(len(self._counts), dtype=bool), []
        for a, b in self._links():
            evidence, height = self._valley(a, b, sides[a], sides[b])
            least = _FOR_EACH_UNIT * min(self._counts[a], self._counts[b])
            if evidence < np.clip(least, _SUGGESTIVE, _CONVINCING):
                return []
            boundaries.append((a, b, evidence, height))
        spare = sum(each[2] - _SUGGESTIVE for each in boundaries)
        return boundaries if spare > _CONVINCING - _SUGGESTIVE else []

    def join(self) -> tuple[np.ndarray, np.ndarray, list[tuple[int, int, float, float]]]:
        """Join across each link whose valley is not convincing.

        Returns (K,) a number for each component's subgroup, (K,) whether it is of that subgroup's
        core and not far from it, and the boundaries that are left.
        """
        subgroup, links = np.arange(len(self._counts)), self._links()
        core, boundaries = np.ones(len(subgroup), bool), list[tuple[int, int, float, float]]()
        while len(boundaries) < len(links):
            a, b = links[len(boundaries)]
            one, other = (core & (subgroup == subgroup[end]) for end in (a, b))
            # Among components that only describe a shape, any pair may show a valley by chance.
            least = _CONVINCING + 2 * np.log((len(subgroup) - len(links)) ** 2)
            if (found := self._valley(a, b, one, other))[0] >= least:
                boundaries.append((a, b, *found))
                continue
            subgroup[subgroup == subgroup[b]] = subgroup[a]
            joined = subgroup == subgroup[a]
            core[joined] = self._core(joined)[joined]
            links.remove((a, b))
            boundaries = []  # one side of some has grown
        return subgroup, core, boundaries

    def _core(self, members: np.ndarray) -> np.ndarray:
        """Return those of a subgroup's components that grow from its largest with no far leap."""
        alpha = self._mixture.alpha
        core = np.arange(len(members)) == np.where(members, self._counts, -1).argmax()
        while True:
            mean, spread = _moments(self._mixture, core)
            metric = np.linalg.pinv(spread - self._psi + self._floor / _FINEST, hermitian=True)
            near = members & ((((alpha - mean) @ metric) * (alpha - mean)).sum(axis=1) < _FAR**2)
            if not (near & ~core).any():
                return core
            core = core | near

    def _valley(self, a: int, b: int, one: np.ndarray, other: np.ndarray) -> tuple[float, float]:
        """Return the evidence for a valley on the link from `a` to `b`, and its height."""
        peaks = np.diag(self._saddles)
        if self._saddles[a, b] > min(peaks[one].max(), peaks[other].max()) + np.log(_SHALLOW):
            return 0.0, 1.0
        if (key := (one + 2 * other).tobytes()) not in self._tested:
            found = [self._test(one, other)]
            if (one | other).sum() > 2:  # a skewed side's tail can hide a gap along its edge
                gap = self._mixture.alpha[b] - self._mixture.alpha[a]
                found.append(self._test(one, other, self._metric @ gap))
            self._tested[key] = max(found)
        return self._tested[key]

    def _test(
        self, one: np.ndarray, other: np.ndarray, reader: np.ndarray | None = None
    ) -> tuple[float, float]:
        """Look for a valley in t, which is 0 at one side's mean and 1 at the other's.

        t is a multiple of `reader` (q,) times theta: by default the one that best parts the means.

        With theta = start + t line + u, where u is the part of the spread that lies across the
        line, each unit has a normal likelihood for t, whatever its size or rank.
        """
        mixture, sizes = self._mixture, np.array([self._counts @ one, self._counts @ other])
        if sizes.min() < 2:
            return 0.0, 1.0
        (start, first), (end, second) = _moments(mixture, one), _moments(mixture, other)
        pooled = (sizes[0] * first + sizes[1] * second) / sizes.sum()
        pooled += self._floor  # or a chance gap in a term that does not vary would set the line
        if reader is None:
            reader = np.linalg.pinv(pooled, hermitian=True) @ (end - start)
        if (length := reader @ (end - start)) <= 0:
            return 0.0, 1.0
        reader = reader / length
        variance = reader @ pooled @ reader
        line = pooled @ reader / variance
        forms = self._forms.take(np.flatnonzero((one | other)[self._labels]))
        weighted = forms.weigh(square_root(pooled / mixture.sigma2))
        precision = np.maximum(line @ (line @ weighted.precision), 1e-12 * mixture.sigma2)
        t = line @ weighted.scores(start[:, None], mixture.beta) / precision
        noise = np.maximum(mixture.sigma2 / precision - variance, 0.0)

        left, right = (
            _REACH * np.sqrt(reader @ (s + self._floor) @ reader) for s in (first, second)
        )
        low = min(-left, 1 - right)
        width = (max(left, 1 + right) - low) / CELLS
        # The cut leaves each side the number of units that it has.
        around = np.partition(t, [sizes[0] - 1, sizes[0]])[sizes[0] - 1 : sizes[0] + 1]
        cut = int(np.clip(np.rint((np.clip(around.mean(), 0.2, 0.8) - low) / width), 1, CELLS - 1))
        window = (self._window(one | other, start, line) - low) / width
        gain, height = find_valley(
            (t - low) / width, noise / width**2, window, cut, _BLUR * variance / width**2
        )
        # One unit of the smaller side only tells where that side is.
        return gain * (1 - 1 / sizes.min()) * (height < _SHALLOW), height

    def _window(self, ours: np.ndarray, start: np.ndarray, line: np.ndarray) -> np.ndarray:
        """Return (2,) how far the line runs, beyond 0 and 1, before others take its units."""
        steps = np.linspace(0, 2, 41)
        t = np.array([-steps, 1 + steps])
        gaps = (start + t[..., None] * line)[:, :, None] - self._mixture.alpha
        logs = np.log(self._mixture.share + 1e-300) - ((gaps @ self._precision) * gaps).sum(3) / 2
        taken = logs[..., ~ours].max(2, initial=-np.inf) > logs[..., ours].max(2) - _MARGIN
        return np.where(taken.any(axis=1), t[[0, 1], taken.argmax(axis=1)], [-np.inf, np.inf])
