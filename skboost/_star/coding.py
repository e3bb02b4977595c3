"""How the user's rows and targets map to a net's, and back."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from skboost._star.columns import Columns
from skboost._star.features import Features
from skboost._star.hull import Array
from skboost._star.inputs import as_numbers
from skboost._star.rows import Rows, each, row_shape


@dataclass(frozen=True)
class Scaling:
    """The map ``(values - shift) / scale``; by default, none."""

    shift: Any = 0.0
    scale: Any = 1.0

    @classmethod
    def standardising(cls, values: Array) -> "Scaling":
        """Return the scaling to mean 0 and variance 1, which leaves constants at 0."""
        mean, spread = values.mean(0), values.std(0)
        return cls(mean, np.where(spread > 1e-14 * np.abs(mean), spread, 1.0))

    def apply(self, values: Any) -> Any:
        """Map the user's values to the net's."""
        return (values - self.shift) / self.scale if np.ndim(self.scale) else values

    def undo(self, values: Array) -> Array:
        """Map the net's values to the user's."""
        return values * self.scale + self.shift


@dataclass(frozen=True)
class Coding:
    """What every member of one ensemble shares.

    A regressor has no ``classes``, and ``flat`` says that its y had one dimension.
    Only the default net has ``categories``, and features or a scaling as ``inputs``.
    """

    row_shape: tuple[int, ...] | dict[str, tuple[int, ...]]
    n_outputs: int
    classes: Array | None = None
    flat: bool = False
    inputs: Scaling | Features = Scaling()
    outputs: Scaling = Scaling()
    categories: Columns | None = None

    def numbers(self, X: Rows) -> Any:
        """Return the rows as numbers, if they have the shape that they had in fit."""
        if row_shape(X) != self.row_shape:
            raise ValueError(
                f"X has rows of shape {row_shape(X)}, but had {self.row_shape} in fit."
            )
        return each(self.categories.apply if self.categories else as_numbers, X)

    def shaped(self, values: Array) -> Array:
        """Give values of shape (n_rows, n_outputs) the shape of the user's y."""
        return values[:, 0] if self.flat else values
