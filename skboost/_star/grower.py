"""Grow scikit-learn's boosted trees in all folds at one pace."""

from functools import cache
from typing import Any

import numpy as np
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
)
from threadpoolctl import ThreadpoolController

from skboost._star.bins import Bins
from skboost._star.coding import Coding, Scaling
from skboost._star.distinct import Distinct
from skboost._star.inputs import numpy_only
from skboost._star.trees import Trees, TreesClassifier, TreesRegressor

# On fewer rows, threads spend more time waiting for each other than they save.
ROWS_FOR_THREADS = 10_000


class Grower:
    """The ``trees`` of all folds, which ``grow`` extends."""

    def __init__(
        self, sample: Distinct, coding: Coding, mix: str, **settings: Any
    ) -> None:
        categorical = np.zeros(sample.X.shape[1], dtype=bool)
        if coding.categories is not None:  # the table may have more columns after X's
            categorical[: len(coding.categories.levels)] = coding.categories.mask
        bins, self.binned = Bins.fit(sample, categorical)
        self.weight = sample.weight
        # Their own early stopping takes given rows only from scikit-learn 1.7, and
        # would stop each fold on the noise of its few rows.
        settings |= {"early_stopping": False, "warm_start": True}
        if mix == "values":
            scaling = Scaling.standardising(sample.y)
            self.targets = scaling.apply(sample.y).T
            models = [
                [HistGradientBoostingRegressor(**settings) for _ in self.targets]
                for _ in self.weight
            ]
            self.trees: Trees = TreesRegressor(models, bins, scaling, coding, mix)
        else:
            self.targets = sample.y[None]
            models = [
                [
                    HistGradientBoostingClassifier(**settings)
                    if np.ptp(sample.y[weight > 0])
                    else DummyClassifier()
                ]
                for weight in self.weight
            ]
            self.trees = TreesClassifier(models, bins, Scaling(), coding, mix)

    @numpy_only
    def grow(self, n_rounds: int) -> None:
        """Add trees until each model has ``n_rounds``."""
        threads = None if len(self.binned) > ROWS_FOR_THREADS else 1
        for fold, models in enumerate(self.trees.models):
            rows = np.flatnonzero(self.weight[fold])
            X = self.binned[np.ix_(rows, self.trees.bins.columns[fold])]
            X[:, np.isnan(X).all(axis=0)] = 0  # scikit-learn cannot bin an empty column
            weight = self.weight[fold, rows]
            scaled = weight / weight.mean() if np.ptp(weight) else None
            for model, y in zip(models, self.targets, strict=True):
                if not isinstance(model, DummyClassifier):
                    model.set_params(max_iter=n_rounds)
                with _openmp().limit(limits=threads):
                    model.fit(X, y[rows], scaled)


@cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")
