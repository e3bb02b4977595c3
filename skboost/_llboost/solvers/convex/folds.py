"""Which new rows each problem on the path learns from, and which ones judge it."""

import numpy as np

from skboost._llboost.arrays.backend import Array, HostArray
from skboost._llboost.arrays.features import Features
from skboost._llboost.solvers.problem import NewRows

N_FOLDS = 3
# With this many scores and groups, a fifth of the rows is evidence enough.
MANY_SCORES, MANY_GROUPS, N_PARTS = 2**20, 4000, 5


class Folds:
    """Every row is held out once.

    The folds are solved side by side, and last of all the problem on every row.
    """

    def __init__(self, new: NewRows) -> None:
        self.held_out = new
        self._marks = (
            deal(new.groups, new.targets, N_FOLDS) == np.arange(N_FOLDS + 1)[:, None]
        )

    def learned(self) -> tuple[NewRows, HostArray]:
        """Return the rows to learn from, and each problem's weights for them."""
        return self.held_out, ~self._marks * self.held_out.weights

    def changes(self, features: Features, points: Array, last: Array) -> Array:
        """Return the change of each held-out row's scores, by the fold without it."""
        backend, xp, n_outputs = features.backend, features.backend.xp, last.shape[0]
        marks = backend.asarray(self._marks[:-1, None, :], features.dtype)
        parts = [
            xp.sum(
                xp.reshape(each, (N_FOLDS, n_outputs, -1)) * marks[..., rows], axis=0
            )
            for rows, each in features.changes(points[:-n_outputs, :])
        ]
        return xp.concat(parts, axis=1)


class OneSplit:
    """One part of the rows is held out, which costs a fifth of what folds do."""

    def __init__(self, new: NewRows) -> None:
        self._new, self._held = new, deal(new.groups, new.targets, N_PARTS) == 0
        self.held_out = new.take(np.flatnonzero(self._held))

    def learned(self) -> tuple[NewRows, HostArray]:
        """Return the rows to learn from, and weights that sum to those of all rows."""
        rows = self._new.take(np.flatnonzero(~self._held))
        return rows, rows.weights[None, :] * (
            self._new.weights.sum() / rows.weights.sum()
        )

    def changes(self, features: Features, points: Array, last: Array) -> Array:
        """Return the change of the held-out rows' scores."""
        return self.held_out.features.times(last)


def split_for(new: NewRows) -> Folds | OneSplit:
    """Choose between the two by the size of the problem."""
    many = new.scores.size > MANY_SCORES and new.groups.max() >= MANY_GROUPS
    return OneSplit(new) if many else Folds(new)


def deal(groups: HostArray, targets: HostArray, n_parts: int) -> HostArray:
    """Deal the groups to the parts in turn, in the order of their targets."""
    first = np.unique(groups, return_index=True)[1]
    targets = targets[:, first]
    if targets.dtype == bool:  # eight labels to a key, with the last one still foremost
        targets = np.packbits(targets, axis=0, bitorder="little")
    return np.argsort(np.lexsort(targets))[groups] % n_parts
