"""What every constraint offers. Scores have the shape (n_outputs, n_rows)."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from skboost._llboost.arrays.backend import Array, Backend, HostArray


@dataclass(frozen=True)
class Outputs:
    """What a real model gives some rows. A regressor has no ``labels``.

    ``probabilities`` calls its ``predict_proba``, which only some promises need.
    """

    scores: Array
    labels: Array | None = None
    probabilities: Callable[[], HostArray] | None = None


@dataclass(frozen=True)
class Inequalities:
    """For each of some rows, ``change[up] - change[down] >= bounds + cushions``.

    ``up`` and ``down`` are outputs, or -1 for none. A cushion leaves room for the real
    model's rounding. It is given up in a conflict.
    """

    up: HostArray
    down: HostArray
    bounds: HostArray
    cushions: HostArray


def contrast(values: HostArray, up: HostArray, down: HostArray) -> HostArray:
    """Return each row's value at the output ``up``, less that at ``down``."""
    rows = range(len(up))
    return values[up, rows] * (up >= 0) - values[down, rows] * (down >= 0)


class LinearConstraint(ABC):
    """A promise about certain rows, in the form that a solver can keep."""

    #: Whether it pins scores from both sides, and so leaves no room to spare.
    is_equality = False

    @abstractmethod
    def shortfalls(self, rows: slice, change: Array) -> Array:
        """Return by how much each row misses its worst inequality; above 0 is bad."""

    @abstractmethod
    def inequalities(self, rows: HostArray, change: HostArray) -> Inequalities:
        """Return that worst inequality of each of these rows."""


class Constraint(ABC):
    """A promise that the real model can be held to."""

    #: A row whose excess is within this of 0 may be decided by rounding.
    rounding = 0.0

    @abstractmethod
    def excess(self, rows: slice, before: Outputs, after: Outputs) -> Array:
        """Return by how much each row breaks the promise. It holds at 0 or below."""

    def on_rows(self, scores: HostArray, backend: Backend) -> LinearConstraint | None:
        """Return what a solver needs to keep it on rows with these old scores."""
        return None
