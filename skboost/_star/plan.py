"""What goes into training, and what comes out, for either kind of net."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from skboost._star.coding import Coding
from skboost._star.folds import Fold
from skboost._star.hull import Array
from skboost._star.rows import Rows

History: TypeAlias = list[dict[str, Any]]
# Called with a number of epochs that are done.
Progress: TypeAlias = Callable[[int], object]


@dataclass(frozen=True)
class Plan:
    """The parameters that steer a fit.

    ``members`` is "snapshot", "independent" or "frozen", and ``mix`` is "values" in
    regression. With ``trees``, boosted trees come after the ``n_members`` nets.
    """

    members: str
    n_members: int
    weights: str
    mix: str
    epochs_per_member: int | None
    star_epochs: int | None
    n_jobs: int | None
    verbose: int
    seed: int
    trees: bool = False


@dataclass(frozen=True)
class Sample:
    """What the default net trains on: features and scaled targets of distinct ``rows``.

    ``weight`` has the shape (n_folds, n_rows), and is 0 where a fold does not train.
    ``readable`` has the shape (n_folds, n_features).
    """

    X: Array
    y: Array
    weight: Array
    readable: Array
    rows: Array


@dataclass(frozen=True)
class Data:
    """Checked rows as numbers, with 2-D values or class indices as ``y``.

    ``frozen`` holds the outputs of frozen members, (n_members, n_rows, n_outputs).
    Only the default net has a ``sample``.
    """

    coding: Coding
    X: Rows
    y: Array
    weight: Array
    folds: list[Fold]
    frozen: Array
    groups: Array | None
    sample: Sample | None

    @property
    def holds_out(self) -> bool:
        """Whether the weights come from held-out rows."""
        return len(self.folds[0].held) > 0

    @property
    def scored_rows(self) -> list[Array]:
        """Each fold's rows that set the weights."""
        return [fold.held if self.holds_out else fold.train for fold in self.folds]


@dataclass(frozen=True)
class Trained:
    """The trained members, and their ``outputs`` for the ``rows`` that set the weights.

    Those are each fold's held-out rows in turn, or without ``cv`` the training rows.
    ``weights`` were learned with the star net, and include any frozen members'.
    """

    members: list[Any]
    rows: Array
    outputs: list[Array]
    weights: Array
    history: History
