"""No protected output moves by more than a limit."""

import numpy as np

from skboost._llboost.arrays.backend import Array, Backend, HostArray
from skboost._llboost.constraints.base import Inequalities, LinearConstraint, Outputs


class MaxDrift(LinearConstraint):
    """No score moves by more than ``limit``, even with the model's ``rounding``."""

    def __init__(self, limit: float, rounding: float, backend: Backend) -> None:
        self.limit, self.backend = limit, backend
        self.cushion = min(rounding + 1e-7 * limit, limit / 2)

    def shortfalls(self, rows: slice, change: Array) -> Array:
        xp = self.backend.xp
        return xp.max(xp.abs(change), axis=0) - (self.limit - self.cushion)

    def inequalities(self, rows: HostArray, change: HostArray) -> Inequalities:
        ones = np.ones(len(rows))
        return Inequalities(pull_back(change), -self.limit * ones, self.cushion * ones)

    def broken(self, rows: slice, before: Outputs, after: Outputs) -> HostArray:
        return ~(np.abs(after.scores - before.scores) <= self.limit).all(axis=0)


class MaxLogDrift(MaxDrift):
    """The same for predictions whose logarithms are ``scores``."""

    def __init__(
        self, limit: float, rounding: float, scores: HostArray, backend: Backend
    ) -> None:
        super().__init__(limit, rounding, backend)
        room = (limit - self.cushion) * np.exp(-scores)
        self.down, self.up = -np.log1p(-np.minimum(room, 1 - 1e-15)), np.log1p(room)

    def shortfalls(self, rows: slice, change: Array) -> Array:
        down, up = (
            self.backend.asarray(side[:, rows]) for side in (self.down, self.up)
        )
        xp = self.backend.xp
        return xp.max(xp.maximum(change - up, -change - down), axis=0)

    def inequalities(self, rows: HostArray, change: HostArray) -> Inequalities:
        room = np.where(change > 0, self.up[:, rows], self.down[:, rows])
        contrasts = pull_back(change / room)
        bounds = -np.vecdot(np.abs(contrasts), room.T)
        return Inequalities(contrasts, bounds, np.zeros(len(rows)))


def pull_back(errors: HostArray) -> HostArray:
    """Return for each row the contrast that opposes the largest of its errors."""
    largest = np.abs(errors).argmax(axis=0)[:, None] == np.arange(len(errors))
    return -np.sign(errors.T) * largest
