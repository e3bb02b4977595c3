"""What trained members have in common, whatever they are made of."""

from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from skboost._star.coding import Coding
from skboost._star.features import Features
from skboost._star.hull import Array
from skboost._star.inputs import as_rows, in_blocks

# Of a block's features, hidden units and the members' outputs together.
BLOCK_CELLS = 2**21


class Predictor(BaseEstimator, ABC):
    """A trained member, which takes the user's rows."""

    coding: Coding
    # Whether ``run`` takes the rows as a net does, or as plain numbers.
    is_net = True

    @property
    def block_size(self) -> int | None:
        """How many rows to predict at a time, or None for all."""
        if not isinstance(features := self.coding.inputs, Features):
            return None
        width = len(features.centre) + 128 + 8 * self.coding.n_outputs
        return max(BLOCK_CELLS // width, 64)

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Do nothing: the member is trained."""
        return self

    def outputs(self, X: Any) -> Array:
        """Return values or log-probabilities, of shape (n_rows, n_outputs)."""

        def of_block(block: Any) -> Array:
            rows = self.coding.numbers(as_rows(block))
            return self.run(self.coding.inputs.apply(rows) if self.is_net else rows)

        return in_blocks(of_block, X, self.block_size)

    @abstractmethod
    def run(self, X: Any) -> Array:
        """Return ``outputs`` for rows that the coding has made ready."""

    def __sklearn_is_fitted__(self) -> bool:
        return True


class PredictsValues(RegressorMixin, Predictor):
    """A member of a Star regressor."""

    def predict(self, X: ArrayLike) -> Array:
        """Return this member's own predictions."""
        return self.coding.shaped(self.outputs(X))


class PredictsClasses(ClassifierMixin, Predictor):
    """A member of a Star classifier."""

    @property
    def classes_(self) -> Any:
        """The class labels."""
        return self.coding.classes

    def predict_proba(self, X: ArrayLike) -> Array:
        """Return this member's own probabilities."""
        return np.exp(self.outputs(X))

    def predict(self, X: ArrayLike) -> Array:
        """Return this member's most probable class."""
        return self.classes_[self.outputs(X).argmax(axis=1)]


def check_finite(outputs: Array, name: str) -> Array:
    """Return the ``outputs`` of a member, or raise if they are not finite."""
    if not np.isfinite(outputs).all():
        raise FloatingPointError(
            f"The predictions of {name} are not finite. If it diverged in training, "
            "lower lr. Otherwise look for extreme values in X, and scale it."
        )
    return outputs
