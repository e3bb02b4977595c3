"""What a solver is given. Scores and targets have the shape (n_outputs, n_rows)."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from skboost._llboost.arrays.backend import Backend, HostArray
from skboost._llboost.arrays.features import Features
from skboost._llboost.constraints.base import LinearConstraint
from skboost._llboost.links.base import Link


@dataclass(frozen=True)
class NewRows:
    """The rows to learn from, with the head's scores.

    ``groups`` counts from 0, and is shared by rows that must be held out together.
    """

    features: Features
    scores: HostArray
    targets: HostArray
    weights: HostArray
    groups: HostArray

    def take(self, rows: HostArray) -> Self:
        """Return some of the rows, whose groups count from 0 again."""
        return type(self)(
            self.features.subset(rows),
            self.scores[:, rows],
            self.targets[:, rows],
            self.weights[rows],
            np.unique(self.groups[rows], return_inverse=True)[1],
        )


@dataclass(frozen=True)
class PricedRows:
    """Rows whose drift has a price, and may have constraints.

    Without ``scores`` the price is quadratic, and the rows may just stand for the real
    ones, whose Gram matrix they share.
    """

    features: Features
    weights: HostArray
    scores: HostArray | None = None
    constraints: tuple[LinearConstraint, ...] = ()


@dataclass(frozen=True)
class FixedRows:
    """Rows that are there only for their constraints."""

    features: Features
    constraints: tuple[LinearConstraint, ...]


@dataclass(frozen=True)
class Problem:
    """Rows in the same coordinates. ``protected`` is None if no step can move them."""

    link: Link
    new: NewRows
    protected: PricedRows | None = None

    @property
    def backend(self) -> Backend:
        """Where to compute."""
        return self.new.features.backend
