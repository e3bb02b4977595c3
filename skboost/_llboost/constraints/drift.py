"""No protected output moves by more than a limit."""

from collections.abc import Callable

import numpy as np
from array_api_compat import array_namespace

from skboost._llboost.arrays.backend import Array, Backend, HostArray
from skboost._llboost.constraints.base import (
    Constraint,
    Inequalities,
    LinearConstraint,
    Outputs,
)


class MaxDrift(Constraint, LinearConstraint):
    """No score moves by more than ``limit``, even with the model's ``rounding``."""

    def __init__(self, limit: float, rounding: float) -> None:
        self.limit, self.rounding = limit, rounding
        self.cushion = min(rounding + 1e-7 * limit, limit / 2)

    def excess(self, rows: slice, before: Outputs, after: Outputs) -> Array:
        return largest(after.scores - before.scores) - self.limit

    def on_rows(self, scores: HostArray, backend: Backend) -> LinearConstraint:
        return self

    def shortfalls(self, rows: slice, change: Array) -> Array:
        return largest(change) - (self.limit - self.cushion)

    def inequalities(self, rows: HostArray, change: HostArray) -> Inequalities:
        ones = np.ones(len(rows))
        return Inequalities(*pull_back(change), -self.limit * ones, self.cushion * ones)


class MaxResponseDrift(MaxDrift):
    """The same for predictions that are some other function of the scores.

    ``room`` gives how far each score may go, for a limit and a sign.
    """

    def __init__(
        self,
        limit: float,
        rounding: float,
        room: Callable[[HostArray, float, int], HostArray],
    ) -> None:
        super().__init__(limit, rounding)
        self.room = room

    def on_rows(self, scores: HostArray, backend: Backend) -> LinearConstraint:
        down, up = (self.room(scores, self.limit - self.cushion, s) for s in (-1, 1))
        return Within(down, up, backend)


class Within(LinearConstraint):
    """Each score falls by ``down`` at most, and rises by ``up`` at most."""

    def __init__(self, down: HostArray, up: HostArray, backend: Backend) -> None:
        self.down, self.up, self.xp = down, up, backend.xp
        self._down, self._up = backend.asarray(down), backend.asarray(up)

    def shortfalls(self, rows: slice, change: Array) -> Array:
        over, under = change - self._up[:, rows], -change - self._down[:, rows]
        return self.xp.max(self.xp.maximum(over, under), axis=0)

    def inequalities(self, rows: HostArray, change: HostArray) -> Inequalities:
        room = np.where(change > 0, self.up[:, rows], self.down[:, rows])
        up, down = pull_back(change / room)
        bounds = -room[np.maximum(up, down), np.arange(len(rows))]
        return Inequalities(up, down, bounds, np.zeros(len(rows)))


def largest(errors: Array) -> Array:
    """Return each row's largest absolute error."""
    xp = array_namespace(errors)
    return xp.max(xp.abs(errors), axis=0)


def pull_back(errors: HostArray) -> tuple[HostArray, HostArray]:
    """Return for each row the output to raise, or to lower, for its largest error."""
    worst = np.abs(errors).argmax(axis=0)
    low = errors[worst, np.arange(len(worst))] < 0
    return np.where(low, worst, -1), np.where(low, -1, worst)
