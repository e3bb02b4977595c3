"""The user's scorer on the new rows, for real models and for arrays of scores.

The commonest scorers also have a batched form, a *metric*, which the random solver
needs to be fast. It maps scores of the shape (n_candidates, n_outputs, n_rows) to one
number for each candidate, and greater is better. Any other scorer is called itself.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypeAlias

import numpy as np
from sklearn import config_context
from sklearn.metrics import get_scorer

from skboost._llboost.core.head import Head, HeadRows, Step
from skboost._llboost.core.held_out import N_COMPARED, find_near_copies
from skboost._llboost.core.links import Link
from skboost._utils.backend import Array, Backend, HostArray
from skboost._utils.containers import every_nth
from skboost._utils.design_matrix import ScaledRows, Units
from skboost._utils.groups import join_groups, merge_copies

Metric: TypeAlias = Callable[[Array], Array]

# What make_scorer returns: a scorer that sees a model only through its predictions.
_PredictionScorer = type(get_scorer("r2"))


def predicted_labels(outputs: Array, backend: Backend) -> Array:
    """Return the index of the winning class; the first one wins a tie."""
    xp = backend.xp
    if outputs.shape[-2] == 1:
        return xp.astype(outputs[..., 0, :] > 0, xp.int64)
    return xp.argmax(outputs, axis=-2)


@dataclass(frozen=True)
class Accuracy:
    """The share of ``credit`` that belongs to the rows classified correctly."""

    labels: HostArray
    credit: HostArray
    backend: Backend

    def __call__(self, outputs: Array) -> Array:
        """Score each candidate."""
        backend, xp = self.backend, self.backend.xp
        labels = backend.asarray(self.labels, "int64")
        right = predicted_labels(outputs, backend) == labels
        earned = xp.astype(right, xp.float64) @ backend.asarray(self.credit)
        return earned / float(self.credit.sum())


@dataclass(frozen=True)
class SquaredError:
    """A function, ``summarise``, of each output's mean squared error."""

    targets: Array
    shares: Array
    summarise: Metric

    def __call__(self, outputs: Array) -> Array:
        """Score each candidate."""
        return self.summarise((outputs - self.targets) ** 2 @ self.shares)


def negative_loss(
    link: Link, targets: HostArray, weights: HostArray, backend: Backend
) -> Metric:
    """Return the link's own mean loss, negated."""
    marks, shares = backend.asarray(targets), backend.asarray(weights / weights.sum())
    return lambda outputs: -link.loss(outputs, marks, backend.xp)[0] @ shares


def regression_metric(
    name: str, targets: HostArray, weights: HostArray, backend: Backend
) -> Metric | None:
    """Return the batched form of the scorer ``name``, if it has one."""
    xp = backend.xp
    truth, shares = backend.asarray(targets), backend.asarray(weights / weights.sum())
    each = backend.asarray(np.full(len(targets), 1 / len(targets)))
    squared = partial(SquaredError, truth, shares)
    match name:
        case "neg_mean_squared_error":
            return squared(lambda errors: -errors @ each)
        case "neg_root_mean_squared_error":
            return squared(lambda errors: -(xp.abs(errors) ** 0.5) @ each)
        case "r2" if np.ptp(targets, axis=1).all():
            variance = (truth - (truth @ shares)[:, None]) ** 2 @ shares
            return squared(lambda errors: 1 - (errors / variance) @ each)
        case "neg_mean_absolute_error":
            return lambda outputs: -(xp.abs(outputs - truth) @ shares) @ each
    return None


def classification_metric(
    name: str,
    labels: HostArray,
    weights: HostArray,
    link: Link,
    n_outputs: int,
    backend: Backend,
) -> Metric | None:
    """Return the batched form of the scorer ``name``, if it has one.

    "neg_log_loss" is the link's loss.
    """
    shares = weights / weights.sum()
    support = np.bincount(labels, shares, minlength=max(2, n_outputs))
    match name:
        case "accuracy":
            return Accuracy(labels, weights, backend)
        case "balanced_accuracy":
            return Accuracy(labels, shares / support[labels], backend)
        case "neg_log_loss":
            targets = link.targets(labels, n_outputs)
            return partial(_neg_log_loss, link, targets, shares, backend)
    return None


def _neg_log_loss(
    link: Link, targets: HostArray, shares: HostArray, backend: Backend, outputs: Array
) -> Array:
    losses = link.loss(outputs, backend.asarray(targets), backend.xp)[0]
    most = -float(np.log(np.finfo(np.float64).eps))  # as scikit-learn clips
    return -backend.xp.minimum(losses, most) @ backend.asarray(shares)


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

    def groups(
        self,
        head: Head,
        backend: Backend,
        intercept: bool = False,
        units: Units | None = None,
        points: Callable[[Any], Any] = lambda matrix: matrix,
    ) -> HostArray:
        """Group the rows: copies, and the user's groups or else near copies.

        ``points`` turns a matrix into one whose distances tell which rows are near.
        """
        if (given := self.given.sample.groups) is not None:
            order = np.argsort(self.places, kind="stable")
            joined = join_groups(self.copies[self.places[order]], given[order])
            return joined[np.unique(self.places[order], return_index=True)[1]]
        targets = np.unique(self.y, axis=0, return_inverse=True)[1].ravel()
        old = head.protected.matrix
        rows, others = (
            ScaledRows(points(matrix), backend, intercept, units=units)
            for matrix in (
                self.given.matrix[self.rows],
                old[every_nth(old.shape[0], N_COMPARED)],
            )
        )
        near = find_near_copies(
            rows,
            targets,
            classes=head.classes is not None,
            others=others if head.protected.has_rows else None,
        )
        return join_groups(self.copies, near)


class Scorer:
    """Scores a head and its perturbations.

    A batched ``metric`` sees the distinct rows, and any other scorer the given ones.
    ``scoring=None`` is the link's own loss, against the labels or other ``targets``.
    """

    def __init__(
        self,
        head: Head,
        new: DistinctRows,
        link: Link,
        scoring: Any,
        backend: Backend,
        targets: HostArray | None = None,
    ) -> None:
        self.head, self.new, self.scoring, self.backend = head, new, scoring, backend
        self._scorer, self._identity = get_scorer(scoring), head.identity()
        self.metric: Metric | None = None
        if scoring is None:
            if targets is None:
                targets = link.targets(new.y, len(new.scores))
            self.metric = negative_loss(link, targets, new.weights, backend)
        elif self._identity is not None:
            self.metric = self._batched(scoring, link)
        self.baseline = self._score(None)
        self._last: tuple[Step | None, float] = None, self.baseline

    def of_model(self, step: Step | None) -> float:
        """Score the real model, in its own precision."""
        if step is not self._last[0]:
            self._last = step, self._score(step)
        return self._last[1]

    def _score(self, step: Step | None) -> float:
        if self.metric is None:
            return self._call(self.head.scored(step), self.new.given.X)
        scores = self.new.scores
        if step is not None:
            scores = self.head.scores(self.new.given, step)[:, self.new.rows]
        return self.of_scores(self.backend.asarray(scores))

    def of_perturbation(self, perturbation: HostArray) -> float:
        """Score the head plus a perturbation by calling the scorer itself."""
        return self._call(self.head.scored(perturbation), self.new.given.X)

    def of_scores(self, scores: Array) -> float:
        """Score the distinct rows' scores; NaN if the scorer needs a real model.

        Those of a training set's extra rows may follow, and do not count.
        """
        scores = scores[:, : len(self.new.rows)]
        if self.metric is not None:
            return float(self.metric(scores[None, ...])[0])
        if self._identity is None or not isinstance(self._scorer, _PredictionScorer):
            return math.nan
        rows = np.ascontiguousarray(self.backend.to_host(scores).T[self.new.places])
        return self._call(self._identity, rows)

    def gains(self, step: Step | None) -> bool:
        """Tell whether a step scores better than the head, by more than rounding."""
        if step is None:
            return False
        score, old = self.of_model(step), self.baseline
        return score > old and not math.isclose(score, old, rel_tol=1e-12)

    def _batched(self, name: Any, link: Link) -> Metric | None:
        new, classes = self.new, self.head.classes
        if classes is None:
            return regression_metric(name, new.y.T, new.weights, self.backend)
        if name == "neg_log_loss" and name != link.loss_scoring:
            return None
        return classification_metric(
            name, new.y, new.weights, link, len(new.scores), self.backend
        )

    def _call(self, model: Any, X: Any) -> float:
        if hasattr(model, "with_sorted_classes"):  # a head of raw weights
            model = model.with_sorted_classes()
        sample = self.new.given.sample
        weights = {} if sample.weights is None else {"sample_weight": sample.weights}
        # The weights were given for this scorer, so it need not request them.
        with config_context(enable_metadata_routing=False):
            return float(self._scorer(model, X, sample.y, **weights))
