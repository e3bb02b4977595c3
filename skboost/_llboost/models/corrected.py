"""Any fitted model, plus a correction of its scores.

A kernel patch returns these, and so do added trees where the model cannot hold them. A
row whose correction is 0 gets the model's own outputs, bit for bit.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.metaestimators import available_if

from skboost._llboost.core.links import Response
from skboost._llboost.models.libraries import library_of, library_scores
from skboost._migrations import MigratesOnLoad
from skboost._utils.backend import HostArray
from skboost._utils.containers import ask, count_rows

# From rows as the last step takes them to what is added to their scores, of shape
# (n_rows, n_outputs). A row that gets 0 keeps the model's own outputs.
AnyCorrection: TypeAlias = Callable[[Any], HostArray]
# Beyond these a float32 probability is 0 or 1, and has no logit.
SHARES = 1e-38, 1 - 2.0**-25


def _also_one_row(method: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Let a method take a single row as a flat list, if the model is CatBoost's."""

    @wraps(method)
    def flexible(self: Any, X: Any) -> Any:
        if library_of(self.uncorrected) == "catboost" and len(np.shape(X)) == 1:
            return method(self, [list(X)])[0]
        return method(self, X)

    return flexible


class Corrected(MigratesOnLoad, BaseEstimator):
    """What the regressor and the classifier share."""

    def __init__(self, model: Any, correction: AnyCorrection | None) -> None:
        self.model = model
        self.correction = correction

    @property
    def uncorrected(self) -> Any:
        """The model under this correction, and under any earlier ones."""
        return getattr(self.model, "uncorrected", self.model)

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Do nothing: the correction is given."""
        return self

    def _changes(self, X: Any) -> HostArray:
        if self.correction is None:
            return np.zeros((count_rows(X), 1))
        return self.correction(X)

    def __sklearn_is_fitted__(self) -> bool:
        return True


class CorrectedRegressor(RegressorMixin, Corrected):
    """Adds a correction to the scores, whose ``response`` a model predicts.

    Predictions are float64, or if ``keeps_type`` of the model's own type.
    """

    def __init__(
        self,
        model: Any,
        correction: AnyCorrection | None,
        response: str = "identity",
        scale: float = 1.0,
        keeps_type: bool = False,
    ) -> None:
        super().__init__(model, correction)
        self.response = response
        self.scale = scale
        self.keeps_type = keeps_type

    @_also_one_row
    def predict(self, X: ArrayLike) -> HostArray:
        """Return the corrected predictions."""
        old, changes = ask(self.model, "predict", X), self._changes(X)
        columns = old.reshape(len(old), -1).astype(np.float64)
        if self.response == "exp":
            new = columns * np.exp(changes)
        else:
            response = Response(self.response, self.scale)
            new = response.predict(self._scores_at(columns) + changes)
            new = np.where(changes == 0, columns, new)
        return new.reshape(old.shape).astype(old.dtype if self.keeps_type else float)

    def scores(self, X: ArrayLike) -> HostArray:
        """Return what the correction is added to, with it: (n_rows, n_outputs)."""
        old = ask(self.model, "predict", X).astype(np.float64)
        return self._scores_at(old.reshape(len(old), -1)) + self._changes(X)

    def _scores_at(self, predictions: HostArray) -> HostArray:
        if self.response == "sigmoid":
            predictions = np.clip(predictions, *SHARES)
        return Response(self.response, self.scale).scores(predictions)


class CorrectedClassifier(ClassifierMixin, Corrected):
    """Adds a correction to the scores that decide a model's labels.

    Parameters
    ----------
    model : classifier
    correction : callable or None
    floor : float
        What is added to probabilities before their logarithm is taken, so that a class
        at 0 can still rise.
    source : {"auto", "raw", "probabilities"}
        The scores. "auto" is ``decision_function``, or else the log-probabilities, and
        "raw" is a boosting library's sums.
    slope : float or None
        By how much the log-odds follow a score. None takes the scores for log-odds.
    proportional : bool
        Whether the log-odds are exactly ``slope`` times the scores.
    threshold : float
        The score above which the second of two classes is predicted.
    """

    def __init__(
        self,
        model: Any,
        correction: AnyCorrection | None,
        floor: float,
        source: str = "auto",
        slope: float | None = None,
        proportional: bool = False,
        threshold: float = 0.0,
    ) -> None:
        super().__init__(model, correction)
        self.floor = floor
        self.source = source
        self.slope = slope
        self.proportional = proportional
        self.threshold = threshold

    @property
    def classes_(self) -> HostArray:
        """The model's classes."""
        return np.asarray(self.model.classes_)

    def scores(self, X: ArrayLike) -> HostArray:
        """Return a score per class, or for two classes the second's lead."""
        return self._old_scores(X) + self._changes(X)

    # Scores of the model that do not decide could not both stay and agree.
    @available_if(
        lambda self: (
            self.source != "probabilities"
            or not hasattr(self.model, "decision_function")
        )
    )
    @_also_one_row
    def decision_function(self, X: ArrayLike) -> HostArray:
        """Return the scores, as a vector for two classes."""
        scores = self.scores(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    @_also_one_row
    def predict(self, X: ArrayLike) -> HostArray:
        """Return the class with the highest score."""
        return self.classes_[self.decide(self.scores(X))]

    def decide(self, scores: HostArray) -> HostArray:
        """Return the index of the class that each row of scores predicts."""
        if scores.shape[1] == 1:
            return (scores[:, 0] > self.threshold) * 1
        return scores.argmax(axis=1)

    @available_if(lambda self: hasattr(self.model, "predict_proba"))
    @_also_one_row
    def predict_proba(self, X: ArrayLike) -> HostArray:
        """Return the model's probabilities, their odds scaled by the correction."""
        old = ask(self.model, "predict_proba", X).astype(np.float64)
        changes = self._changes(X)
        if not (moved := changes.any(axis=1, keepdims=True)).any():
            return old
        logs = np.log(old + self.floor) + (self.slope or 1.0) * per_class(changes)
        if self.slope is None:
            return np.where(moved, self._without_floor(logs), old)
        # The scores still tell apart what the probabilities have rounded to 0 and 1.
        scores = self._old_scores(X) + changes
        if self.proportional:
            return np.where(moved, softmax(self.slope * per_class(scores), 1), old)
        winners = np.arange(len(logs)), self.decide(scores)
        logs[winners] = np.maximum(logs[winners], logs.max(axis=1) + 1e-9)
        return np.where(moved, self._without_floor(logs), old)

    def _without_floor(self, logs: HostArray) -> HostArray:
        raised = softmax(logs, axis=1)
        new = np.maximum(raised * (1 + logs.shape[1] * self.floor) - self.floor, 0)
        return new / new.sum(axis=1, keepdims=True)

    def _old_scores(self, X: ArrayLike) -> HostArray:
        if self.source == "raw":
            return library_scores(self.model, X)
        if self.source == "auto" and hasattr(self.model, "decision_function"):
            scores = ask(self.model, "decision_function", X).astype(np.float64)
            return scores.reshape(len(scores), -1)
        logs = np.log(ask(self.model, "predict_proba", X).astype(float) + self.floor)
        return np.diff(logs) if logs.shape[1] == 2 else logs


def per_class(scores: HostArray) -> HostArray:
    """Give the first of two classes the score 0, if they share one."""
    return (
        np.hstack([np.zeros_like(scores), scores]) if scores.shape[1] == 1 else scores
    )
