"""Any fitted model, plus a correction. Pickles name these classes."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.metaestimators import available_if

from skboost._llboost.arrays.backend import HostArray, block_slices
from skboost._llboost.data.samples import count_rows, take_rows
from skboost._llboost.heads import wrappers
from skboost._llboost.heads.kernel.points import Standardiser, kernel_matrix
from skboost._llboost.heads.linear.networks import as_net_input


@dataclass(frozen=True, repr=False)
class Correction:
    """A weighted sum of kernels around ``points``, which are standardised rows.

    A row whose correction is at most ``negligible`` gets none. So the sum's rounding
    cannot tip a tie between classes, nor turn a probability of 0 into another.
    """

    standardiser: Standardiser
    kernel: Any
    length_scale: float
    points: HostArray
    coefficients: HostArray
    negligible: float

    def __repr__(self) -> str:
        return f"Correction({self.kernel!r}, n_points={len(self.points)})"

    def __call__(self, features: Any) -> HostArray:
        """Return the correction of each row: (n_rows, n_outputs)."""
        n_rows = count_rows(features)
        values = np.empty((n_rows, self.coefficients.shape[1]))
        for rows in block_slices(n_rows, max(self.points.shape) // 4):
            block = take_rows(features, np.arange(rows.start, rows.stop))
            points = self.standardiser(block)
            kernel = kernel_matrix(self.kernel, self.length_scale, points, self.points)
            values[rows] = kernel @ self.coefficients
        values[np.abs(values).max(axis=1) <= self.negligible] = 0
        return values


def last_inputs(model: Any, X: Any) -> Any:
    """Return the rows as the model's last step takes them, under any corrections."""
    X, last = wrappers.transform(model, X), wrappers.layers(model)[-1]
    return last_inputs(last.model, X) if isinstance(last, _Corrected) else X


def original_of(model: Any) -> Any:
    """Return the model's last step, under any corrections."""
    last = wrappers.layers(model)[-1]
    return original_of(last.model) if isinstance(last, _Corrected) else last


class _Corrected(BaseEstimator):
    def __init__(self, model: Any, correction: Correction | None) -> None:
        self.model = model
        self.correction = correction

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Do nothing: the correction is given."""
        return self

    def _ask(self, method: str, X: Any) -> HostArray:
        return np.asarray(getattr(self.model, method)(as_net_input(self.model, X)))

    def _changes(self, X: Any) -> HostArray:
        if self.correction is None:
            return np.zeros((count_rows(X), 1))
        return self.correction(last_inputs(self.model, X))

    def __sklearn_is_fitted__(self) -> bool:
        return True


class CorrectedRegressor(RegressorMixin, _Corrected):
    """Adds a correction to a model's predictions, or if ``log`` to their logarithm."""

    def __init__(self, model: Any, correction: Correction | None, log: bool) -> None:
        super().__init__(model, correction)
        self.log = log

    def predict(self, X: ArrayLike) -> HostArray:
        """Return the corrected predictions."""
        old, changes = self._ask("predict", X), self._changes(X)
        columns = old.reshape(len(old), -1)
        new = columns * np.exp(changes) if self.log else columns + changes
        return new.reshape(old.shape)

    def scores(self, X: ArrayLike) -> HostArray:
        """Return what the correction is added to, with it: (n_rows, n_outputs)."""
        predictions = self.predict(X).reshape(count_rows(X), -1)
        return np.log(predictions) if self.log else predictions


class CorrectedClassifier(ClassifierMixin, _Corrected):
    """Adds a correction to a model's scores, or else to its log-probabilities.

    ``floor`` is added to probabilities first, so that a class at 0 can still rise.
    """

    def __init__(self, model: Any, correction: Correction | None, floor: float) -> None:
        super().__init__(model, correction)
        self.floor = floor

    @property
    def classes_(self) -> HostArray:
        """The model's classes."""
        return np.asarray(self.model.classes_)

    def scores(self, X: ArrayLike) -> HostArray:
        """Return a score per class, or for two classes the second's lead."""
        return self._old_scores(X) + self._changes(X)

    def decision_function(self, X: ArrayLike) -> HostArray:
        """Return the scores, as a vector for two classes."""
        scores = self.scores(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: ArrayLike) -> HostArray:
        """Return the class with the highest score."""
        scores = self.decision_function(X)
        return self.classes_[(scores > 0) * 1 if scores.ndim == 1 else scores.argmax(1)]

    @available_if(lambda self: hasattr(self.model, "predict_proba"))
    def predict_proba(self, X: ArrayLike) -> HostArray:
        """Return the model's probabilities, their odds scaled by the correction."""
        old, changes = (
            self._ask("predict_proba", X).astype(np.float64),
            self._changes(X),
        )
        if changes.shape[1] == 1:
            changes = changes * (np.arange(old.shape[1]) == 1)
        raised = softmax(np.log(old + self.floor) + changes, axis=1)
        new = np.maximum(raised * (1 + old.shape[1] * self.floor) - self.floor, 0)
        moved = changes.any(axis=1, keepdims=True)
        return np.where(moved, new / new.sum(axis=1, keepdims=True), old)

    def _old_scores(self, X: ArrayLike) -> HostArray:
        if hasattr(self.model, "decision_function"):
            scores = self._ask("decision_function", X).astype(np.float64)
            return scores.reshape(len(scores), -1)
        logs = np.log(self._ask("predict_proba", X).astype(np.float64) + self.floor)
        return np.diff(logs) if logs.shape[1] == 2 else logs
