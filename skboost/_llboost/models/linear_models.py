"""Models that are nothing but their weights.

``make_head`` gives users one. A patch returns one where the user's own model has no
weights that can be written.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.special import expit, softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags, check_array
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import validate_data

from skboost._utils.backend import HostArray, to_host
from skboost._utils.blocks import times_weights
from skboost._utils.containers import FEATURE_FORMAT


def make_head(
    coef: ArrayLike,
    intercept: ArrayLike | None = None,
    classes: ArrayLike | None = None,
) -> FrozenEstimator:
    """Make a frozen head from raw weights.

    Parameters
    ----------
    coef : array-like of shape (n_features,) or (n_outputs, n_features)
        The weights, laid out as in scikit-learn and in ``torch.nn.Linear``. They are
        copied. Tensors and CuPy arrays are accepted.
    intercept : float or array-like of shape (n_outputs,), default=None
        None means that the head has no intercept, and boosting will not add one.
    classes : array-like of shape (n_classes,), default=None
        The label of each output, which makes the head a classifier whose outputs are
        logits. Two classes may share one output, the logit of the second.

    Returns
    -------
    head : FrozenEstimator
        A classifier where ``classes`` is given, else a regressor.

    Examples
    --------
    >>> from skboost import make_head
    >>> make_head([2.0, -1.0], intercept=0.5).predict([[1, 1]])
    array([1.5])
    >>> make_head([2.0, -1.0], classes=["cat", "dog"]).predict([[1, 1], [0, 1]])
    array(['dog', 'cat'], dtype='<U3')
    """
    weights = _copy_weights(coef, "coef")
    n_outputs = len(np.atleast_2d(weights))
    offsets = None
    if intercept is not None:
        offsets = _copy_weights(np.ravel(to_host(intercept)), "intercept")
        if len(offsets) not in (1, n_outputs):
            raise ValueError(
                f"intercept has {len(offsets)} values, but coef has {n_outputs} rows. "
                "coef must have the shape (n_outputs, n_features): is it transposed?"
            )
        offsets = np.resize(offsets, weights.shape[:-1]).astype(weights.dtype)
    if classes is None:
        return FrozenEstimator(LinearRegressor(weights, offsets))

    labels = np.array(to_host(classes))
    if labels.shape != (max(2, n_outputs),) or len(np.unique(labels)) < len(labels):
        raise ValueError(
            f"coef has {n_outputs} rows, so classes must list {max(2, n_outputs)} "
            f"distinct labels, got {labels}. coef must have the shape "
            "(n_outputs, n_features)."
        )
    offsets = None if offsets is None else np.atleast_1d(offsets)
    return FrozenEstimator(
        LinearClassifier(np.atleast_2d(weights), offsets, labels, logistic_link)
    )


def multilabel_head(coef: ArrayLike, intercept: ArrayLike | None) -> "LinearLabels":
    """Make a head with one logit for each label, from raw weights."""
    plain = make_head(coef, intercept).estimator
    return LinearLabels(plain.coef, plain.intercept, probabilities=True)


def logistic_link(scores: HostArray) -> HostArray:
    """Turn rows of logits, or of the second class's one logit, into probabilities."""
    if scores.shape[1] == 1:
        return expit(np.hstack([-scores, scores]))
    return softmax(scores, axis=1)


def _copy_weights(values: ArrayLike, name: str) -> HostArray:
    return check_array(
        to_host(values),
        ensure_2d=False,
        dtype=FEATURE_FORMAT["dtype"],
        copy=True,
        input_name=name,
    )


class _LinearHead(BaseEstimator):
    """The map ``X @ coef.T + intercept``."""

    def __init__(self, coef: HostArray, intercept: HostArray | None) -> None:
        self.coef = coef
        self.intercept = intercept

    @property
    def coef_(self) -> HostArray:
        return self.coef

    @property
    def intercept_(self) -> Any:
        return 0.0 if self.intercept is None else self.intercept[()]

    @property
    def fit_intercept(self) -> bool:
        return self.intercept is not None

    @property
    def n_features_in_(self) -> int:
        return self.coef.shape[-1]

    def fit(self, X: ArrayLike, y: ArrayLike) -> "_LinearHead":
        """Do nothing: the weights are given."""
        return self

    def affine_outputs(self, X: ArrayLike) -> HostArray:
        """Return ``X @ coef.T + intercept``."""
        X = to_host(X)
        rows = check_array(X, input_name="X", **FEATURE_FORMAT)
        # Raw weights name no columns, so a DataFrame is as good as an array.
        named = X if hasattr(self, "feature_names_in_") else rows
        validate_data(self, named, reset=False, skip_check_array=True)
        return times_weights(rows, self.coef) + self.intercept_

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


class LinearRegressor(RegressorMixin, _LinearHead):
    """A regressor with given weights."""

    def predict(self, X: ArrayLike) -> HostArray:
        """Return the affine map's outputs."""
        return self.affine_outputs(X)


class LinearClassifier(ClassifierMixin, _LinearHead):
    """A classifier with given weights; ``link`` maps its scores to probabilities."""

    def __init__(
        self,
        coef: HostArray,
        intercept: HostArray | None,
        classes: HostArray,
        link: Callable[[HostArray], HostArray] | None,
    ) -> None:
        super().__init__(coef, intercept)
        self.classes = classes
        self.link = link

    @property
    def classes_(self) -> HostArray:
        """The class labels."""
        return self.classes

    def decision_function(self, X: ArrayLike) -> HostArray:
        """Return a score per class, or for two classes the second's lead."""
        scores = self.affine_outputs(X)
        if len(self.classes) > 2:
            return scores
        return scores[:, 0] if scores.shape[1] == 1 else scores[:, 1] - scores[:, 0]

    def predict(self, X: ArrayLike) -> HostArray:
        """Return the class with the highest score."""
        scores = self.decision_function(X)
        return self.classes[(scores > 0) * 1 if scores.ndim == 1 else scores.argmax(1)]

    @available_if(lambda self: self.link is not None)
    def predict_proba(self, X: ArrayLike) -> HostArray:
        """Return the probability of each class."""
        assert self.link is not None
        return self.link(self.affine_outputs(X))

    def with_sorted_classes(self) -> "LinearClassifier":
        """Return this classifier in the order that scikit-learn's metrics assume."""
        order = np.argsort(self.classes)
        if (order == np.arange(len(order))).all():
            return self
        coef, intercept = (
            w if w is None else -w if w.shape[0] == 1 else w[order]
            for w in (self.coef, self.intercept)
        )
        assert coef is not None
        return LinearClassifier(coef, intercept, self.classes[order], self.link)


class LinearLabels(ClassifierMixin, _LinearHead):
    """A classifier that gives a row every label whose score is above 0."""

    def __init__(
        self, coef: HostArray, intercept: HostArray | None, probabilities: bool
    ) -> None:
        super().__init__(coef, intercept)
        self.probabilities = probabilities

    @property
    def classes_(self) -> HostArray:
        """The index of each label."""
        return np.arange(len(self.coef))

    def decision_function(self, X: ArrayLike) -> HostArray:
        """Return a score per label."""
        return self.affine_outputs(X)

    def predict(self, X: ArrayLike) -> HostArray:
        """Return 0 or 1 for each label."""
        return (self.affine_outputs(X) > 0) * 1

    @available_if(lambda self: self.probabilities)
    def predict_proba(self, X: ArrayLike) -> HostArray:
        """Return the probability of each label."""
        return expit(self.affine_outputs(X))


def identity_head(n_outputs: int, classes: HostArray | None, link: Any) -> Any:
    """Return a head whose features are its own outputs."""
    eye = np.eye(1) if n_outputs == 1 else sparse.eye_array(n_outputs, format="csr")
    if classes is None:
        return LinearRegressor(eye[0] if n_outputs == 1 else eye, None)
    return LinearClassifier(eye, None, classes, link)
