"""Setting some rows aside as new ones, where the user has not said which are."""

from dataclasses import replace

import numpy as np

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.data.groups import choose_validation_rows, group_rows
from skboost._llboost.data.samples import Sample
from skboost._llboost.data.targets import Task


def split(
    given: Sample, task: Task, fraction: float, rng: np.random.RandomState
) -> tuple[Sample, Sample, HostArray]:
    """Return the protected rows, the new ones with all to be fixed, and their mask."""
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
    return replace(whole.where(~new), must_fix=None), whole.where(new), mask
