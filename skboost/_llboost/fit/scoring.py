"""The user's scorer on some new rows, for real models and for arrays of scores."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn import config_context
from sklearn.metrics import get_scorer

from skboost._llboost.arrays.backend import Array, Backend, HostArray
from skboost._llboost.data.groups import merge_copies
from skboost._llboost.heads.base import Head, HeadRows
from skboost._llboost.heads.linear.models import LinearClassifier
from skboost._llboost.links.base import Link
from skboost._llboost.solvers import metrics

# What make_scorer returns: a scorer that sees a model only through its predictions.
_PredictionScorer = type(get_scorer("r2"))


@dataclass(frozen=True)
class DistinctRows:
    """Each distinct pair of a row and a target once, in an order set by their content.

    ``rows[places]`` equal the given rows. Rows of equal features share ``copies``.
    """

    given: HeadRows
    rows: HostArray
    places: HostArray
    copies: HostArray
    y: HostArray
    weights: HostArray
    scores: HostArray

    @classmethod
    def of(cls, head: Head, given: HeadRows) -> Self:
        """Merge the copies among some new rows."""
        y = head.encode(given.sample.y)
        rows, weights, copies, places = merge_copies(
            given.matrix, y, given.sample.row_weights
        )
        scores = head.scores(given)[:, rows]
        return cls(given, rows, places, copies, y[rows], weights, scores)

    def reweighted(self, factors: HostArray | None) -> Self:
        """Return the rows with their weights multiplied by these, if there are any."""
        if factors is None:
            return self
        weights = self.given.sample.row_weights * factors[self.places]
        given = replace(self.given, sample=replace(self.given.sample, weights=weights))
        return replace(self, given=given, weights=self.weights * factors)


class Scorer:
    """Scores a head and its perturbations.

    A batched ``metric`` sees the distinct rows, and any other scorer the given ones.
    ``scoring=None`` is the link's own loss.
    """

    def __init__(
        self, head: Head, new: DistinctRows, link: Link, scoring: Any, backend: Backend
    ) -> None:
        self.head, self.new, self.backend = head, new, backend
        self._scorer, self._identity = get_scorer(scoring), head.identity()
        self.metric: metrics.Metric | None = None
        if scoring is None:
            targets = link.targets(new.y, len(new.scores))
            self.metric = metrics.negative_loss(link, targets, new.weights, backend)
        elif self._identity is not None:
            self.metric = self._batched(scoring, link)
        self.baseline = self.of_model(None)

    def of_model(self, perturbation: HostArray | None) -> float:
        """Score the real model, in its own precision."""
        if self.metric is None:
            return self._call(self.head.scored(perturbation), self.new.given.X)
        scores = self.new.scores
        if perturbation is not None:
            scores = self.head.scores(self.new.given, perturbation)[:, self.new.rows]
        return self.of_scores(self.backend.asarray(scores))

    def of_perturbation(self, perturbation: HostArray) -> float:
        """Score the head plus a perturbation by calling the scorer itself."""
        return self._call(self.head.scored(perturbation), self.new.given.X)

    def of_scores(self, scores: Array) -> float:
        """Score the distinct rows' scores; NaN if the scorer needs a real model."""
        if self.metric is not None:
            return float(self.metric(scores[None, ...])[0])
        if self._identity is None or not isinstance(self._scorer, _PredictionScorer):
            return math.nan
        rows = np.ascontiguousarray(self.backend.to_host(scores).T[self.new.places])
        return self._call(self._identity, rows)

    def beats_head(self, score: float) -> bool:
        """Tell whether a score is better than the head's, by more than rounding."""
        tied = math.isclose(score, self.baseline, rel_tol=1e-12)
        return score > self.baseline and not tied

    def _batched(self, name: Any, link: Link) -> metrics.Metric | None:
        new, classes = self.new, self.head.classes
        if classes is None:
            return metrics.regression_metric(name, new.y.T, new.weights, self.backend)
        if name == "neg_log_loss" and name != link.loss_scoring:
            return None
        if name == "f1" and classes[1] != 1:
            return None
        return metrics.classification_metric(
            name, new.y, new.weights, link, len(new.scores), self.backend
        )

    def _call(self, model: Any, X: Any) -> float:
        if isinstance(model, LinearClassifier):
            model = model.with_sorted_classes()
        sample = self.new.given.sample
        weights = {} if sample.weights is None else {"sample_weight": sample.weights}
        # The weights were given for this scorer, so it need not request them.
        with config_context(enable_metadata_routing=False):
            return float(self._scorer(model, X, sample.y, **weights))
