"""What choosing gamma, and finding a given one, need of an optimiser."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from skboost._llboost.arrays.backend import Array
from skboost._llboost.solvers.convex.metric import Metric
from skboost._llboost.solvers.problem import FixedRows, PricedRows

if TYPE_CHECKING:
    from skboost._llboost.solvers.convex.quadratic import Quadratic


@dataclass(frozen=True)
class Step:
    """A penalty, its minimiser, and each new row's scores when it is held out."""

    penalty: float
    coordinates: Array
    held_out: Array


class Minimiser(ABC):
    """Minimises a convex objective plus ``penalty / 2`` times the squared norm."""

    metric: Metric
    #: The relative error of ``minimise``.
    accuracy: float
    #: That of the last point returned.
    penalty = 0.0
    n_steps = 0
    converged = True

    @abstractmethod
    def minimise(self, penalty: float) -> Array:
        """Return the minimiser under the constraints: (n_outputs, size)."""

    @abstractmethod
    def quadratic(self) -> "Quadratic":
        """Return the objective to second order around the last point returned."""

    def polish(self, step: Step) -> Array:
        """Return the minimiser for a step of the path."""
        return self.minimise(step.penalty)

    def path(self) -> Iterator[Step]:
        """Yield falling penalties. They are solved roughly, and with no constraint."""
        raise NotImplementedError


def rotated_sets(
    sets: Sequence[PricedRows | FixedRows | None], metric: Metric
) -> list[PricedRows | FixedRows]:
    """Return those that are there, in the metric's coordinates."""
    return [
        replace(rows, features=rows.features.rotated(metric.rotation))
        for rows in sets
        if rows is not None
    ]
