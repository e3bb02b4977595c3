"""Boosted trees from every fold, as one member."""

from typing import Any

import numpy as np
from sklearn.base import is_classifier

from skboost._star.bins import Bins
from skboost._star.coding import Coding, Scaling
from skboost._star.hull import Array, mix_equally
from skboost._star.inputs import numpy_only
from skboost._star.predictor import Predictor, PredictsClasses, PredictsValues

# As for a class that a fold never saw: 0 has no logarithm.
LEAST_PROBABILITY = 1e-6


class Trees(Predictor):
    """``models`` has a list for each fold: one classifier, or a regressor an output."""

    is_net = False

    def __init__(
        self,
        models: list[list[Any]],
        bins: Bins,
        scaling: Scaling,
        coding: Coding,
        mix: str,
    ) -> None:
        self.models = models
        self.bins = bins
        self.scaling = scaling
        self.coding = coding
        self.mix = mix

    def run(self, X: Array) -> Array:
        """Return the mean over the folds, for rows of numbers."""
        binned = self.bins.apply(X.reshape(len(X), -1))
        outputs = [self.run_fold(fold, binned) for fold in range(len(self.models))]
        return mix_equally(outputs, self.mix)

    @numpy_only
    def run_fold(self, fold: int, binned: Array) -> Array:
        """Return one fold's values or log-probabilities."""
        models, X = self.models[fold], binned.compress(self.bins.columns[fold], axis=1)
        if not is_classifier(models[0]):
            return self.scaling.undo(np.column_stack([m.predict(X) for m in models]))
        shares = np.full((len(X), self.coding.n_outputs), LEAST_PROBABILITY)
        shares[:, models[0].classes_] += models[0].predict_proba(X)
        return np.log(shares / shares.sum(axis=1, keepdims=True))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self.models)} fold(s)>"


class TreesRegressor(PredictsValues, Trees):
    """The boosted trees of a Star regressor."""


class TreesClassifier(PredictsClasses, Trees):
    """The boosted trees of a Star classifier."""
