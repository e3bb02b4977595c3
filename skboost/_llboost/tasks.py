"""All that differs between regression and classification."""

from functools import partial
from typing import Any

import numpy as np
from sklearn.base import is_classifier, is_regressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from skboost._llboost.convex import LossFactory
from skboost._llboost.device import Backend, HostArray
from skboost._llboost.heads import AffineHead
from skboost._llboost.losses import CrossEntropy, SquaredError
from skboost._llboost.metrics import (
    Metric,
    classification_metric,
    one_hot,
    regression_metric,
)


class Regression:
    """Real targets under squared error."""

    kind = "regressor"
    multi_output = True
    needs_rows = False  # squared drift depends on their Gram matrix alone
    default_scoring = "neg_mean_squared_error"
    accepts = staticmethod(is_regressor)

    def default_head(self) -> Any:
        """Return ridge regression, solved as exactly on sparse rows as on dense."""
        return Ridge(tol=1e-12)

    def check_targets(self, y: Any, name: str) -> HostArray:
        """Return finite targets of shape (n_rows,) or (n_rows, n_outputs)."""
        return check_array(y, ensure_2d=False, dtype=np.float64, input_name=name)

    def strata(self, y: HostArray) -> HostArray:
        """Return the groups that a split keeps in proportion."""
        return np.zeros(len(y))

    def check_compatible(self, known: HostArray, y: HostArray) -> None:
        """Raise unless a head that has learnt ``known`` can be validated on ``y``."""
        if y[0].size != known[0].size:
            raise ValueError(
                f"The validation targets have {y[0].size} column(s), but the head has "
                f"{known[0].size} output(s). Give one column for each."
            )

    def encode(self, y: HostArray, head: AffineHead) -> HostArray:
        """Return the targets with one column per output."""
        self.check_compatible(head.coef.T, y)
        return y.reshape(len(y), -1)

    def targets(self, encoded: HostArray, head: AffineHead) -> HostArray:
        """Return the loss's targets, of shape (n_outputs, n_rows)."""
        return encoded.T

    def loss(self, head: AffineHead, keep_labels: bool) -> LossFactory:
        """Return the convex solver's loss."""
        return SquaredError

    def metric(
        self,
        name: str,
        encoded: HostArray,
        weights: HostArray,
        head: AffineHead,
        backend: Backend,
    ) -> Metric | None:
        """Return the scorer ``name`` in batched form, if it has one."""
        return regression_metric(name, encoded.T, weights, backend)


class Classification:
    """One label a row under cross-entropy."""

    kind = "classifier"
    multi_output = False
    needs_rows = True  # for their labels, and their KL divergence
    default_scoring = "accuracy"
    accepts = staticmethod(is_classifier)

    def default_head(self) -> Any:
        """Return logistic regression, with time to converge on unscaled features."""
        return LogisticRegression(max_iter=1000)

    def check_targets(self, y: Any, name: str) -> HostArray:
        """Return labels of shape (n_rows,)."""
        y = column_or_1d(y, warn=True)
        y = check_array(y, ensure_2d=False, dtype=None, input_name=name)
        check_classification_targets(y)
        return y

    def strata(self, y: HostArray) -> HostArray:
        """Return the groups that a split keeps in proportion."""
        return np.unique(y, return_inverse=True)[1]

    def check_compatible(self, known: HostArray, y: HostArray) -> None:
        """Raise unless a head that has learnt ``known`` can be validated on ``y``."""
        classes = np.unique(known).tolist()
        if unknown := set(y.tolist()) - set(classes):
            raise ValueError(
                f"The validation labels {sorted(unknown)} are unknown to the head, "
                f"whose classes are {classes}. LLBoost cannot add a class: drop those "
                "rows, or fit the head on rows of every class."
            )

    def encode(self, y: HostArray, head: AffineHead) -> HostArray:
        """Return the index of each label among the head's classes."""
        classes = head.estimator.classes_
        self.check_compatible(classes, y)
        index = {label: i for i, label in enumerate(classes.tolist())}
        return np.array([index[label] for label in y.tolist()])

    def targets(self, encoded: HostArray, head: AffineHead) -> HostArray:
        """Return the loss's targets, of shape (n_outputs, n_rows)."""
        return one_hot(encoded, len(head.coef))

    def loss(self, head: AffineHead, keep_labels: bool) -> LossFactory:
        """Return the convex solver's loss."""
        return partial(CrossEntropy, logits=head.gives_logits, keep_labels=keep_labels)

    def metric(
        self,
        name: str,
        encoded: HostArray,
        weights: HostArray,
        head: AffineHead,
        backend: Backend,
    ) -> Metric | None:
        """Return the scorer ``name`` in batched form, if it has one."""
        if name == "neg_log_loss" and not head.gives_logits:
            return None
        if name == "f1" and head.estimator.classes_[1] != 1:
            return None
        return classification_metric(name, encoded, weights, len(head.coef), backend)


Task = Regression | Classification
