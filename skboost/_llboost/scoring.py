"""The user's scorer on the validation rows, batched where we have it in that form."""

import math
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.metrics import get_scorer

from skboost._llboost.device import Array, Backend
from skboost._llboost.heads import AffineHead
from skboost._llboost.inputs import Sample
from skboost._llboost.linear import LinearClassifier
from skboost._llboost.metrics import Metric

# What make_scorer returns: a scorer that sees a model only through its predictions.
_PredictionScorer = type(get_scorer("r2"))


class Scoring:
    """Scores of a head and of its perturbations.

    ``sample`` holds the validation rows as the head takes them, and ``metric`` is
    ``scorer`` in batched form, or None.
    """

    def __init__(
        self,
        scorer: Any,
        metric: Metric | None,
        head: AffineHead,
        sample: Sample,
        backend: Backend,
    ) -> None:
        self.scorer, self.metric = scorer, metric
        self.head, self.sample, self.backend = head, sample, backend

    def of_model(self, model: Any, X: Any = None) -> float:
        """Call the scorer itself, on the validation rows or on ``X`` in their place."""
        if isinstance(model, LinearClassifier):
            model = model.with_sorted_classes()
        sample = self.sample
        weights = {} if sample.weights is None else {"sample_weight": sample.weights}
        # The weights were given for this scorer, so it need not request them.
        with config_context(enable_metadata_routing=False):
            score = self.scorer(
                model, sample.X if X is None else X, sample.y, **weights
            )
        return float(score)

    def of_perturbation(self, perturbation: Array) -> float:
        """Score the head plus ``perturbation``."""
        return self.of_model(self.head.perturbed(self.backend.to_host(perturbation)))

    def of_outputs(self, outputs: Array, restore: Any) -> float:
        """Score outputs of the distinct rows, which ``restore`` maps to all rows."""
        if self.metric is not None:
            return float(self.metric(outputs[None, ...])[0])
        if not isinstance(self.scorer, _PredictionScorer):
            return math.nan
        outputs = np.ascontiguousarray(self.backend.to_host(outputs).T[restore])
        return self.of_model(self.head.identity(), outputs)
