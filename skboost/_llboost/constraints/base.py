"""What every constraint offers. Scores have the shape (n_outputs, n_rows)."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from skboost._llboost.arrays.backend import Array, HostArray


@dataclass(frozen=True)
class Outputs:
    """What a real model gives some rows. A regressor has no ``labels``."""

    scores: HostArray
    labels: HostArray | None = None


@dataclass(frozen=True)
class Inequalities:
    """For each of some rows, ``contrasts @ change >= bounds + cushions``.

    A cushion leaves room for the real model's rounding. It is given up in a conflict.
    """

    contrasts: HostArray
    bounds: HostArray
    cushions: HostArray


class Constraint(ABC):
    """A promise about some rows, which the real model can be held to."""

    @abstractmethod
    def broken(self, rows: slice, before: Outputs, after: Outputs) -> HostArray:
        """Mark those of these rows on which the promise does not hold."""


class LinearConstraint(Constraint):
    """A promise that a solver can keep, for it is linear in the change of scores."""

    @abstractmethod
    def shortfalls(self, rows: slice, change: Array) -> Array:
        """Return by how much each row misses its worst inequality; above 0 is bad."""

    @abstractmethod
    def inequalities(self, rows: HostArray, change: HostArray) -> Inequalities:
        """Return that worst inequality of each of these rows."""
