"""Scores of many candidates at once. Greater is better.

A metric maps outputs of shape (n_candidates, n_outputs, n_rows) to one score per
candidate. A classifier with a single output has the logits ``(0, output)``.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeAlias

import numpy as np

from skboost._llboost.arrays.backend import Array, Backend, HostArray
from skboost._llboost.links.base import Link

Metric: TypeAlias = Callable[[Array], Array]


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

    "neg_log_loss" is the link's loss, and "f1" takes class 1 as positive.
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
        case "f1_macro":
            return partial(_mean_f1, range(len(support)), labels, shares, backend)
        case "f1" if len(support) == 2:
            return partial(_mean_f1, range(1, 2), labels, shares, backend)
        case "roc_auc" if n_outputs == 1 and support.all():
            return partial(_roc_auc, labels, shares / support[labels], backend)
    return None


def _neg_log_loss(
    link: Link, targets: HostArray, shares: HostArray, backend: Backend, outputs: Array
) -> Array:
    losses = link.loss(outputs, backend.asarray(targets), backend.xp)[0]
    most = -float(np.log(np.finfo(np.float64).eps))  # as scikit-learn clips
    return -backend.xp.minimum(losses, most) @ backend.asarray(shares)


def _mean_f1(
    classes: range,
    labels: HostArray,
    shares: HostArray,
    backend: Backend,
    outputs: Array,
) -> Array:
    """Average F1 over those of ``classes`` that are present or predicted."""
    xp, predicted = backend.xp, predicted_labels(outputs, backend)
    total = count = backend.zeros(outputs.shape[0])
    for label in classes:
        actual = shares * (labels == label)
        chosen = xp.astype(predicted == label, xp.float64)
        size = chosen @ backend.asarray(shares) + float(actual.sum())
        hits = chosen @ backend.asarray(actual)
        total = total + 2 * hits / xp.clip(size, 1e-300, None)
        count = count + xp.astype(size > 0, xp.float64)
    return total / xp.clip(count, 1.0, None)


def _roc_auc(
    labels: HostArray, class_shares: HostArray, backend: Backend, outputs: Array
) -> Array:
    xp, area = backend.xp, backend.zeros(outputs.shape[0])
    # A tie counts half: rank once with the negatives first, and once with them last.
    for start in (np.argsort(labels), np.argsort(-labels)):
        scores = xp.take(outputs[:, 0, :], backend.asarray(start, "int64"), axis=1)
        order = xp.reshape(xp.argsort(scores, axis=1, stable=True), (-1,))
        negative, positive = (
            xp.reshape(xp.take(backend.asarray(mass[start]), order), scores.shape)
            for mass in (class_shares * (labels == 0), class_shares * (labels == 1))
        )
        area = area + xp.sum(positive * xp.cumulative_sum(negative, axis=1), axis=1)
    return area / 2


class Scoring(Protocol):
    """A scorer as solvers see it: ``metric`` is its batched form, if it has one."""

    metric: Metric | None

    def of_perturbation(self, perturbation: HostArray) -> float:
        """Score the head plus a perturbation of shape (n_outputs, n_features)."""
