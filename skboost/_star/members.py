"""Fitted members that need no torch, and what all members of an ensemble share.

``Coding`` maps the user's rows to what members take. ``Member`` is the base class of
all that an ensemble trains, and ``NetMember`` is the default net as NumPy arrays. The
other two kinds are in ``trees`` and ``own_net``. ``frozen_outputs`` reads a model that
the user has fitted. The estimators call all of these to predict.

A member's *outputs* have the shape (n_rows, n_outputs). They are values in the units of
y, or log-probabilities.
"""

import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from skboost._migrations import MigratesOnLoad
from skboost._star.columns import ColumnKinds
from skboost._star.features import NetFeatures
from skboost._star.hull import mix_equally
from skboost._star.rows import (
    Array,
    RowArrays,
    as_numbers,
    as_rows,
    in_blocks,
    map_parts,
    parts,
    row_shape,
)

# The size of a block's features, hidden units and members' outputs together.
BLOCK_CELLS = 2**21
# The hidden units of so many rows stay in the CPU's cache.
NET_ROWS = 128
# The least probability that a frozen member may give: 0 has no logarithm.
PROBABILITY_FLOOR = 1e-15


@dataclass(frozen=True)
class Scaling(MigratesOnLoad):
    """The map ``(values - shift) / scale`` on (n_rows, n_outputs); by default, none."""

    shift: Any = 0.0
    scale: Any = 1.0

    @classmethod
    def standardising(cls, y: Array) -> Self:
        """Return the scaling to mean 0 and variance 1, or none for class indices."""
        if y.ndim == 1:
            return cls()
        mean, spread = y.mean(0), y.std(0)
        return cls(mean, np.where(spread > 1e-14 * np.abs(mean), spread, 1.0))

    def apply(self, values: Array) -> Array:
        """Map the user's values to the model's. Class indices stay integers."""
        return (values - self.shift) / self.scale if np.ndim(self.scale) else values

    def undo(self, values: Array) -> Array:
        """Map the model's values to the user's."""
        return values * self.scale + self.shift


@dataclass(frozen=True)
class Coding(MigratesOnLoad):
    """How the user's rows and targets are encoded, for all members of one ensemble.

    A regressor has no ``classes``, and ``flat`` says that its y had one dimension.
    Only the default net has ``columns``, ``features`` and a ``scaling`` of the targets.
    """

    row_shape: tuple[int, ...] | dict[str, tuple[int, ...]]
    n_outputs: int
    classes: Array | None = None
    flat: bool = False
    columns: ColumnKinds | None = None
    features: NetFeatures | None = None
    scaling: Scaling = Scaling()

    @property
    def block_size(self) -> int | None:
        """How many rows to predict at a time. A user's net has batches of its own."""
        if self.features is None:
            return None
        width = len(self.features.centre) + 128 + 8 * self.n_outputs
        return max(BLOCK_CELLS // width, 64)

    def numbers(self, X: RowArrays) -> Any:
        """Return the rows as numbers, if they have the shape that they had in fit."""
        if row_shape(X) != self.row_shape:
            raise ValueError(
                f"X has rows of shape {row_shape(X)}, but had {self.row_shape} in fit."
            )
        return map_parts(self.columns.apply if self.columns else as_numbers, X)

    def net_inputs(self, numbers: Any) -> Any:
        """Return what the nets take: the default net's features, or the numbers."""
        return self.features.apply(numbers) if self.features else numbers

    def shaped(self, values: Array) -> Array:
        """Give values of shape (n_rows, n_outputs, ...) the shape of the user's y."""
        return values[:, 0] if self.flat else values


@dataclass(eq=False, repr=False)
class Member(MigratesOnLoad, BaseEstimator, ABC):
    """A trained member, which is also an estimator of the user's rows by itself."""

    coding: Coding
    # Whether ``run`` takes the coding's ``net_inputs``, or its ``numbers``.
    is_net = True

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Do nothing: the member is trained."""
        return self

    def outputs(self, X: Any) -> Array:
        """Return the outputs for the user's rows."""

        def of_block(block: Any) -> Array:
            numbers = self.coding.numbers(as_rows(block))
            return self.run(self.coding.net_inputs(numbers) if self.is_net else numbers)

        return in_blocks(of_block, X, self.coding.block_size)

    @abstractmethod
    def run(self, X: Any) -> Array:
        """Return the outputs for rows that are already encoded."""

    def __sklearn_is_fitted__(self) -> bool:
        return True


class PredictsValues(RegressorMixin, Member):
    """A member of a Star regressor."""

    def predict(self, X: ArrayLike) -> Array:
        """Return this member's own predictions."""
        return self.coding.shaped(self.outputs(X))


class PredictsClasses(ClassifierMixin, Member):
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


@dataclass(eq=False, repr=False)
class NetMember(Member):
    """The default net of every fold: two hidden layers of ReLUs, plus a linear model.

    Each layer has ``weights`` of the shape (n_folds, n_in, n_out) and ``biases`` of the
    shape (n_folds, 1, n_out). ``linear`` has the shape (n_folds, n_plain, n_outputs).
    """

    weights: list[Array]
    biases: list[Array]
    linear: Array
    mix: str

    @property
    def module(self) -> Any:
        """A copy of the net as a torch module, which takes the coding's features."""
        from skboost._star.torch_modules import FoldNets

        sizes = len(self.linear), self.coding.features, self.coding.n_outputs
        module = FoldNets(*sizes, self.mix, np.random.default_rng(0))
        module.load_arrays(self.weights, self.biases, self.linear)
        return module.eval()

    def run(self, X: Array) -> Array:
        """Return the mean over the folds, for (n_rows, n_features) features."""
        outputs = self.run_folds(X, slice(None))
        return self.coding.scaling.undo(mix_equally(outputs, self.mix))

    def run_folds(self, X: Array, folds: slice) -> Array:
        """Return these folds' scaled outputs: (n_folds, n_rows, n_outputs).

        The folds share their matrix products, which keep the precision of ``X``.
        """
        w1, w2, w3 = (weight[folds].astype(X.dtype) for weight in self.weights)
        b1, b2, b3 = (bias[folds] for bias in self.biases)
        # relu(z + b) is max(z, -b) + b, and the next layer's bias takes in that last b.
        # This saves half the passes over the hidden units.
        b2 = b2 + b1 @ w2
        outputs = X[:, : self.linear.shape[1]] @ self.linear[folds] + (b3 + b2 @ w3)
        # All folds read the same features, so their first layers make one matrix.
        w1, floor1 = np.hstack([*w1]), -np.hstack([*b1], dtype=X.dtype)
        floor2 = np.repeat(-b2, min(len(X), NET_ROWS), axis=1)
        for start in range(0, len(X), NET_ROWS):
            hidden = X[start : start + NET_ROWS] @ w1
            np.maximum(hidden, floor1, out=hidden)
            hidden = hidden.reshape(len(hidden), len(w2), -1).swapaxes(0, 1) @ w2
            np.maximum(hidden, floor2[:, : hidden.shape[1]], out=hidden)
            outputs[:, start : start + NET_ROWS] += hidden @ w3
        return outputs if self.mix == "values" else log_softmax(outputs, axis=2)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self.linear)} fold(s)>"


class NetRegressor(PredictsValues, NetMember):
    """One default net of a Star regressor."""


class NetClassifier(PredictsClasses, NetMember):
    """One default net of a Star classifier."""


def frozen_outputs(
    member: Any, given: Any, X: RowArrays, coding: Coding, index: int
) -> Array:
    """Return the outputs of a ``FrozenEstimator`` around a model of whatever kind.

    ``given`` is the user's own X, and ``X`` is the same as numbers.
    """
    model, name = member.estimator, f"member {index}"
    if (skorch := sys.modules.get("skorch")) and isinstance(model, skorch.NeuralNet):
        from skboost._star.torch_modules import ready_to_predict

        model, given = ready_to_predict(model, X, name)
    if coding.classes is None:
        values = np.asarray(model.predict(given)).reshape(len(parts(X)[0]), -1)
        if values.shape[1] != coding.n_outputs:
            raise ValueError(
                f"{name} has {values.shape[1]} output(s), but y has {coding.n_outputs}."
            )
        values = values if values.dtype.kind == "f" else values.astype(np.float64)
        return check_finite(values, index)
    if not hasattr(model, "predict_proba"):
        raise ValueError(f"{name} has no predict_proba: use CalibratedClassifierCV.")
    classes = np.asarray(model.classes_)
    order = np.argsort(classes)
    if classes[order].tolist() != coding.classes.tolist():
        raise ValueError(
            f"{name} has the classes {classes}, but y has {coding.classes}. "
            "Fit every member on the same classes."
        )
    probabilities = np.asarray(model.predict_proba(given))[:, order]
    return check_finite(np.log(np.maximum(probabilities, PROBABILITY_FLOOR)), index)


def check_finite(outputs: Array, index: int) -> Array:
    """Return the ``outputs`` of member ``index``, or raise if they are not finite."""
    if not np.isfinite(outputs).all():
        raise FloatingPointError(
            f"The predictions of member {index} are not finite. If it diverged in "
            "training, lower lr. Otherwise look for extreme values in X, and scale it."
        )
    return outputs
