"""What the solver is given. Scores and targets have the shape (n_outputs, n_rows)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.constraints.base import LinearConstraint
from skboost._llboost.links.base import Link

# The most rows that cuts are chosen on. They are then checked on all.
MAX_SAMPLE = 2000


@dataclass(frozen=True)
class NewTable:
    """The rows to learn from. Those of one group are held out together."""

    table: HostArray
    scores: HostArray
    targets: HostArray
    weights: HostArray
    groups: HostArray


@dataclass(frozen=True)
class ProtectedTable:
    """Rows with promises, and the room that those leave them.

    A ``pinned`` row has no room at all. ``limits`` takes some of the old scores, and
    gives the constraints on those rows. Of equal rows, one has all their weight.
    """

    table: HostArray
    scores: HostArray
    weights: HostArray
    pinned: HostArray
    limits: Callable[[HostArray], Sequence[LinearConstraint]]

    def take(self, rows: HostArray) -> Self:
        """Return some of the rows, in the order that they have."""
        if len(rows) == len(self.table):
            return self
        return replace(
            self,
            table=np.asfortranarray(self.table[rows]),
            scores=self.scores[:, rows],
            weights=self.weights[rows],
            pinned=self.pinned[rows],
        )

    def sample(self, most: int | None = None) -> HostArray:
        """Return some rows from all over, and no copies."""
        distinct = np.flatnonzero(self.weights)
        return distinct[spread_out(len(distinct), most)]

    def overshoot(self, before: HostArray, step: HostArray) -> HostArray:
        """Return by how much a further step is too long for each row; 0 is fine.

        This is the ratio test. Once a constraint binds, its shortfall grows as fast as
        the score that breaks it, so a step that is shorter by this much keeps it.
        """
        length = np.abs(step).max(axis=0)
        if self._rigid.all():
            return np.broadcast_to(length, self.pinned.shape)
        beyond = np.minimum(self._shortfalls(before + step), length)
        return np.where(self._rigid, length, beyond)

    @cached_property
    def _constraints(self) -> Sequence[LinearConstraint]:
        return self.limits(self.scores)

    @cached_property
    def _rigid(self) -> HostArray:
        if self.pinned.all():
            return self.pinned
        # A tie between classes falls short as it is, and is safe only if left alone.
        return self.pinned | (self._shortfalls(np.zeros_like(self.scores)) > 0)

    def _shortfalls(self, change: HostArray) -> HostArray:
        return np.max([c.shortfalls(slice(None), change) for c in self._constraints], 0)


@dataclass(frozen=True)
class TreeProblem:
    """Tables with the same columns, of which some are ``categorical``.

    ``encoded`` has, for each category that is read as numbers, the columns it fills.
    """

    link: Link
    new: NewTable
    protected: ProtectedTable
    categorical: HostArray
    encoded: list[HostArray]


def spread_out(n_rows: int, most: int | None = None) -> HostArray:
    """Return all the rows, or so many from all over; None is ``MAX_SAMPLE``."""
    size = min(n_rows, most or MAX_SAMPLE)
    return np.linspace(0, n_rows - 1, size).round().astype(int)
