"""Which rows are protected and which are new, under each way to give them."""

from dataclasses import dataclass, replace

import numpy as np

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.data.groups import choose_validation_rows, group_rows
from skboost._llboost.data.samples import Sample
from skboost._llboost.data.targets import Task
from skboost._llboost.feature_subspace import FeatureSubspace


@dataclass(frozen=True)
class Roles:
    """The rows in their roles. If they were split from ``whole``, a mask marks new."""

    protected: Sample | FeatureSubspace
    new: Sample
    whole: Sample | None = None
    mask: HostArray | None = None


def split(
    given: Sample, task: Task, fraction: float, rng: np.random.RandomState
) -> Roles:
    """Set some rows aside as new ones, and with them all that have to be fixed."""
    whole = given.present()
    new = choose_validation_rows(
        whole.X, task.strata(whole.y), whole.groups, fraction, rng
    )
    if (fixed := whole.marks("must_fix")).any():
        if fixed.all():
            raise ValueError(
                "must_fix marks every row of X, which leaves none to fit the head on. "
                "Pass the rows to fix as X_val, or use a frozen head with protect."
            )
        copies = group_rows(whole.X)
        new |= np.isin(copies, copies[fixed])
    mask = np.zeros(len(given), dtype=bool)
    mask[whole.places(np.flatnonzero(new))] = True
    return Roles(
        replace(whole.where(~new), must_fix=None), whole.where(new), whole, mask
    )
