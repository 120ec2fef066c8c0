"""Each unit's place in the components and the subgroups, with subgroup 0 the largest."""

from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from mtl_stream.mixed.forms import Forms
from mtl_stream.mixed.gls import Membership, dense, indicator, solve_gls
from mtl_stream.mixture.covariates import Regression, fit_membership
from mtl_stream.mixture.joining import Partition, find_subgroups
from mtl_stream.mixture.likelihood import Mixture, Posterior, posterior
from mtl_stream.mixture.tiers import cut_tiers, tier_mixture

# Each unit's subgroup: (M,) certain labels from 0 to S - 1, or a mixture that gives probabilities.
Grouping: TypeAlias = np.ndarray | Mixture

_SURE = 0.75  # a subgroup that was asked for is a mixture's if some unit is this likely to be in it


class Purpose(NamedTuple):
    """What becomes of a mixture's components. By default they stay as they are."""

    most: int = 0  # they are joined into the subgroups that valleys part, at most this many
    asked: bool = False  # the user asked for as many subgroups, so none may be empty
    least: int = 1  # nor hold fewer units than this
    features: np.ndarray | None = None  # (1 + F, M) of the units, which predict their membership
    named: bool = False  # the user gave the subgroups, so they keep their order


@dataclass(frozen=True)
class Members:
    labels: np.ndarray  # (M,) the most probable subgroup
    membership: Membership  # (S, M)
    within: Membership  # (K, M) the probabilities of the components
    subgroup: np.ndarray  # (K,) of each component
    outliers: np.ndarray  # (M,)
    boundaries: np.ndarray  # as in `Partition`
    mixture: Mixture | None = None  # with its components in the order of `within`
    found: Posterior | None = None  # None where the labels are certain
    seeks_outliers: bool = False
    features: np.ndarray | None = None  # as in `Purpose`
    regression: Regression | None = None  # of the membership on them

    @property
    def is_joined(self) -> bool:
        return len(self.subgroup) > self.membership.shape[0]

    @property
    def is_plain(self) -> bool:
        """Whether a mixture of the subgroups themselves, in all terms, gave the membership."""
        return self.mixture is not None and not self.mixture.view.size and not self.is_joined

    @property
    def is_described(self) -> bool:
        """Whether the mixture's likelihood is that of the rows."""
        return self.mixture is not None and not self.mixture.view.size

    @classmethod
    def certain(cls, labels: np.ndarray, *, named: bool = False) -> "Members":
        size = int(labels.max()) + 1
        labels = labels if named else np.argsort(_by_size(labels, size))[labels]
        membership = indicator(labels, size)
        return cls(labels, membership, membership, *Partition.unjoined(size, len(labels)))

    @classmethod
    def of(
        cls, forms: Forms, grouping: Grouping, purpose: Purpose, found: Posterior | None = None
    ) -> "Members":
        """`found` is the mixture's posterior, where more than the forms is known of it."""
        members = cls._from_rows(forms, grouping, purpose, found)
        if (features := purpose.features) is None or members.membership.shape[0] == 1:
            return replace(members, features=features)
        regression, change, gain = fit_membership(features, dense(members.membership))
        if members.found and members.mixture:
            within, deviance = members.within * change[members.subgroup], members.found.deviance
            found = replace(members.found, membership=within, deviance=deviance - 2 * gain)
            partition = Partition(members.subgroup, members.outliers, members.boundaries)
            informed, order = _arranged(members.mixture, found, partition, drop=False)
            # The rows say which subgroups there are, and features may not empty one.
            if (np.bincount(informed.labels, minlength=len(change)) > 0).all():
                regression = regression.reordered(order)
                members = replace(informed, seeks_outliers=members.seeks_outliers)
        return replace(members, features=features, regression=regression)

    @classmethod
    def _from_rows(
        cls, forms: Forms, grouping: Grouping, purpose: Purpose, found: Posterior | None
    ) -> "Members":
        if not isinstance(grouping, Mixture):
            return cls.certain(grouping, named=purpose.named)
        shape = grouping
        if found and purpose.most:  # the forms may see a component's units nearer than they are
            slopes = solve_gls(forms.weigh(grouping.factor), found.membership).slopes
            shape = replace(grouping, alpha=slopes @ np.append(-grouping.beta, 1.0))
        found, size = found or posterior(forms, grouping), grouping.n_subgroups
        partition = Partition.unjoined(size, forms.n_units)
        labels = found.membership.argmax(axis=0)
        if purpose.most:
            partition = find_subgroups(grouping.sees(forms), shape, labels, purpose.most)
        elif purpose.asked and (
            found.membership.max(axis=1).min() < _SURE
            or np.bincount(labels, minlength=size).min() < purpose.least
        ):
            tiers = cls.certain(cut_tiers(forms, grouping, purpose.least))
            if not grouping.view.size:
                return tiers
            return replace(tiers, mixture=tier_mixture(forms, grouping, tiers.labels))
        return _arranged(grouping, found, partition, drop=purpose.most > 0)[0]


def _arranged(
    mixture: Mixture, found: Posterior, partition: Partition, *, drop: bool
) -> tuple[Members, np.ndarray]:
    """Order subgroups by size, and return that order too.

    With `drop`, components that hold only outliers go.
    """
    subgroup, outliers, boundaries = partition
    n_subgroups, within = int(subgroup.max()) + 1, found.membership
    membership = within if n_subgroups == len(within) else indicator(subgroup, n_subgroups) @ within
    labels = membership.argmax(axis=0)
    rank = np.argsort(order := _by_size(labels, n_subgroups))
    subgroup, boundaries = rank[subgroup], boundaries.copy()
    boundaries[:, :2] = np.sort(rank[boundaries[:, :2].astype(int)], axis=1)

    sizes = within @ ~outliers
    places = np.lexsort((-sizes, subgroup))
    largest = places[np.searchsorted(subgroup[places], subgroup)]  # of each one's subgroup
    heir = np.where((sizes < 0.5) & drop, largest, np.arange(len(sizes)))
    kept = places[heir[places] == places]
    fold = 1.0 * (kept[:, None] == heir)
    mixture = replace(mixture, alpha=mixture.alpha[kept], share=fold @ mixture.share)
    membership = membership[order]
    return Members(
        rank[labels],
        membership,
        membership if len(kept) == n_subgroups else fold @ within,
        subgroup[kept],
        outliers,
        boundaries[np.lexsort(boundaries[:, 1::-1].T)],
        mixture,
        None if len(within) == 1 and not outliers.any() else found,
        drop,
    ), order


def _by_size(labels: np.ndarray, n_subgroups: int) -> np.ndarray:
    """Return the subgroups from largest to smallest; of two equals, the one met first."""
    first = np.full(n_subgroups, len(labels))
    first[labels[::-1]] = np.arange(len(labels))[::-1]
    return np.lexsort((first, -np.bincount(labels, minlength=n_subgroups)))
