"""The validation rows and the user's scorer, in the form that solvers take."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.metrics import get_scorer

from skboost._llboost.device import Array, Backend, HostArray
from skboost._llboost.features import Features
from skboost._llboost.grouping import merge_copies
from skboost._llboost.heads import AffineHead
from skboost._llboost.linear import LinearClassifier
from skboost._llboost.probing import outputs_of
from skboost._llboost.problem import Problem, Protected, Solution
from skboost._llboost.search_space import SearchSpace
from skboost._llboost.tasks import Task

# What make_scorer returns: a scorer that sees a model only through its predictions.
_PredictionScorer = type(get_scorer("r2"))


class Judge:
    """Scores a head and its perturbations.

    Solvers and batched metrics see the distinct ``rows``, in an order that their
    content decides. Any other scorer sees the rows as the user gave them.
    """

    def __init__(
        self,
        head: AffineHead,
        features: Features,
        task: Task,
        scoring: Any,
        backend: Backend,
    ) -> None:
        self.head, self.features, self.backend = head, features, backend
        y = task.encode(features.sample.y, head)
        self.rows, self._weights, self._groups, self._restore = merge_copies(
            features.matrix, y, features.weights
        )
        self.targets = task.targets(y[self.rows], head)
        scoring = task.default_scoring if scoring is None else scoring
        self._scorer = get_scorer(scoring)
        self._metric = task.metric(scoring, y[self.rows], self._weights, head, backend)
        self.outputs = self._outputs_of(head.estimator)
        self.baseline = self.score(head.estimator, self.outputs)

    def score(self, model: Any, outputs: HostArray | None = None) -> float:
        """Score ``model``; ``outputs`` are its own on ``self.rows``, if known."""
        if self._metric is None:
            return self._call_scorer(model, self.features.sample.X)
        outputs = self._outputs_of(model) if outputs is None else outputs
        return self._score_outputs(self.backend.asarray(outputs))

    def problem(
        self,
        space: SearchSpace,
        protected: Protected | None,
        progress: Callable[[int], object],
    ) -> Problem:
        """Pose the search in ``space``, whose first rows must be ``self.rows``."""
        return Problem(
            space,
            self.outputs,
            self.targets,
            self._weights,
            self._groups,
            protected,
            self._metric,
            self._score_outputs,
            self._score_perturbation,
            progress,
            self.backend,
        )

    def no_solution(self) -> Solution:
        """Return the record of a search that tried only the head itself."""
        return Solution(
            0.0, None, {"gamma": [0.0], "validation_score": [self.baseline]}
        )

    def _outputs_of(self, model: Any) -> HostArray:
        return outputs_of(model, self.features.sample.X)[self.rows].T

    def _score_perturbation(self, perturbation: Array) -> float:
        model = self.head.perturbed(self.backend.to_host(perturbation))
        return self._call_scorer(model, self.features.sample.X)

    def _score_outputs(self, outputs: Array) -> float:
        if self._metric is not None:
            return float(self._metric(outputs[None, ...])[0])
        if not isinstance(self._scorer, _PredictionScorer):
            return math.nan
        rows = np.ascontiguousarray(self.backend.to_host(outputs).T[self._restore])
        return self._call_scorer(self.head.identity(), rows)

    def _call_scorer(self, model: Any, X: Any) -> float:
        if isinstance(model, LinearClassifier):
            model = model.with_sorted_classes()
        sample = self.features.sample
        weights = {} if sample.weights is None else {"sample_weight": sample.weights}
        # The weights were given for this scorer, so it need not request them.
        with config_context(enable_metadata_routing=False):
            return float(self._scorer(model, X, sample.y, **weights))
