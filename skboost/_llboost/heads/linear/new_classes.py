"""A classifier with outputs for classes that it has not seen, and never predicts."""

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression

from skboost._llboost.arrays.backend import block_slices
from skboost._llboost.arrays.stored import fetch_rows, is_unread
from skboost._llboost.data.samples import Sample
from skboost._llboost.feature_subspace import FeatureSubspace
from skboost._llboost.heads import wrappers
from skboost._llboost.heads.linear.adapter import Opened, as_matrix
from skboost._llboost.heads.linear.affine import AffineHead
from skboost._llboost.heads.linear.head import open_estimator
from skboost._llboost.heads.linear.models import LinearClassifier, logistic_link

# How far a new class starts below the mean of the old scores, in logits.
HANDICAP = 2.0


def with_classes(model: Any, new: Sample, protected: Sample | FeatureSubspace) -> Any:
    """Return ``model`` with an output for each label that it lacks; None if none.

    A new score starts below the mean of the old ones, so it cannot be the highest.
    """
    last = wrappers.layers(model)[-1]
    if new.y.ndim > 1:
        raise ValueError("new_classes='add' cannot add a label to a multilabel head.")
    old = np.asarray(last.classes_)
    added = np.array(sorted(set(new.y.tolist()) - set(old.tolist())))
    if not len(added):
        return None
    X = wrappers.transform(model, new.X)
    if type(open_estimator(last, X)) is not Opened:
        raise ValueError(
            f"new_classes='add' cannot grow a {type(last).__name__}. Give its last "
            "weights to make_head, or a torch model to skboost.nn.boost_model."
        )
    if isinstance(added.tolist()[0], str) != isinstance(old.tolist()[0], str):
        raise ValueError(
            f"The labels {added.tolist()} are of another type than the head's classes, "
            f"{old.tolist()}. Convert y to the head's type."
        )
    matrix = as_matrix(X, whole=True)
    affine = AffineHead(last, matrix, matrix)
    weights = affine.weights
    if len(weights) == 1:
        weights = np.vstack([-weights, weights]) / 2
    start = weights.mean(axis=0)
    start[-1] -= HANDICAP * affine.has_intercept * _spread(affine, matrix)
    weights = np.vstack([weights, np.tile(start, (len(added), 1))]).astype(
        affine.coef.dtype
    )
    classes = np.concatenate([old, added])
    if (old[:-1] < old[1:]).all():
        order = np.argsort(classes)
        weights, classes = weights[order], classes[order]

    coef = np.ascontiguousarray(weights[:, : matrix.shape[1]])
    intercept = weights[:, -1].copy() if affine.has_intercept else None
    if type(last) is LogisticRegression and affine.gives_logits:
        head = copy.copy(last)
        head.coef_, head.classes_ = coef, classes
        head.intercept_ = np.zeros_like(coef[:, 0]) if intercept is None else intercept
    else:
        link = logistic_link if hasattr(last, "predict_proba") else None
        head = LinearClassifier(coef, intercept, classes, link)
        if hasattr(last, "feature_names_in_"):
            head.feature_names_in_ = last.feature_names_in_
    grown = wrappers.with_head(model, head)
    # Without an intercept, a row whose old scores all tie has the new one tie too.
    if not affine.has_intercept and isinstance(protected, Sample):
        parts: Iterable[Any] = [protected.X]
        if is_unread(X := protected.X):
            blocks = block_slices(X.shape[0], max(X.shape[1], len(classes)))
            parts = (fetch_rows(X, rows) for rows in blocks)
        n_flips = sum(np.sum(grown.predict(p) != model.predict(p)) for p in parts)
        if n_flips:
            raise ValueError(
                f"{n_flips} protected row(s) have equal scores for all classes, and a "
                "new class would take them. Protect no such rows, or give the head an "
                "intercept."
            )
    return grown


def _spread(affine: AffineHead, matrix: Any) -> float:
    """Return the size of a logit, for scores that are none."""
    if affine.gives_logits:
        return 1.0
    return float(np.std(matrix @ affine.coef.T)) / 4
