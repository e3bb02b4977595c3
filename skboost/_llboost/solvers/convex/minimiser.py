"""What choosing gamma, and finding a given one, need of an optimiser."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

from skboost._llboost.arrays.backend import Array
from skboost._llboost.solvers.convex.eigenbasis import Eigenbasis
from skboost._llboost.solvers.problem import FixedRows, PricedRows


@dataclass(frozen=True)
class Step:
    """A penalty, its minimiser, and each new row's scores when it is held out."""

    penalty: float
    coordinates: Array
    held_out: Array


class Minimiser(ABC):
    """Minimises a convex objective plus ``penalty / 2`` times the squared norm."""

    eigenbasis: Eigenbasis
    #: The relative error of ``minimise``.
    accuracy: float
    #: That of the last point returned.
    penalty = 0.0
    n_steps = 0
    converged = True

    @abstractmethod
    def minimise(self, penalty: float) -> Array:
        """Return the minimiser under the constraints: (n_outputs, size)."""


def rotated_sets(
    sets: Sequence[PricedRows | FixedRows | None], eigenbasis: Eigenbasis
) -> list[PricedRows | FixedRows]:
    """Return those that are there, in the eigenbasis's coordinates."""
    return [
        replace(rows, features=rows.features.rotated(eigenbasis.rotation))
        for rows in sets
        if rows is not None
    ]
