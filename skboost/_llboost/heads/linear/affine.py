"""A fitted head as an affine map, and a copy of it with other weights."""

import copy
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import expit
from sklearn.base import is_classifier

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.arrays.rows import stack_rows, times_weights
from skboost._llboost.heads.linear import probing
from skboost._llboost.heads.linear.models import (
    LinearClassifier,
    LinearLabels,
    LinearRegressor,
    logistic_link,
)


class AffineHead:
    """The weights of ``estimator``, verified on rows of the given feature matrices.

    Attributes
    ----------
    estimator : estimator
        The head itself, which is never changed.
    coef : ndarray of shape (n_outputs, n_features)
    intercept : ndarray of shape (n_outputs,)
        Its outputs are ``X @ coef.T + intercept``.
    has_intercept : bool
        Whether a perturbation has a last column for the intercept.
    """

    def __init__(self, estimator: Any, protected: Any, validation: Any) -> None:
        self.estimator = estimator
        self._rows = rows = stack_rows(
            *map(probing.spread_rows, (protected, validation))
        )
        if sparse.issparse(rows) and not sparse.issparse(protected):
            self._rows = rows = rows.toarray()
        self.intercept = probing.output_at_origin(estimator, rows)
        declared = self._declared_coef()
        self.coef = (
            probing.measure_coef(estimator, rows, protected, validation)
            if declared is None
            else declared
        )
        self.multilabel = is_classifier(estimator) and probing.is_multilabel(
            estimator, rows
        )
        if is_classifier(estimator) and not self.multilabel:
            probing.check_decisions(estimator, rows)
        self.has_intercept = bool(
            getattr(estimator, "fit_intercept", False) or self.intercept.any()
        )
        self._writable = declared is not None and self._takes_new_weights()

    @property
    def weights(self) -> HostArray:
        """The matrix W: ``coef`` in float64, then the intercept if there is one."""
        last = [self.intercept[:, None]] * self.has_intercept
        return np.hstack([self.coef, *last], dtype=np.float64)

    @cached_property
    def terms(self) -> float:
        """The size of the sums that make an output, which their rounding follows."""
        return float(
            np.max(
                times_weights(abs(self._rows), np.abs(self.coef)) + abs(self.intercept)
            )
        )

    @cached_property
    def gives_logits(self) -> bool:
        """Whether the head's probabilities are the softmax of its outputs."""
        if not hasattr(self.estimator, "predict_proba"):
            return False
        # Rows whose scores saturate every link would make all links look alike.
        rows = stack_rows(self._rows, 0.01 * self._rows)
        scores = probing.outputs_of(self.estimator, rows)
        expected = expit(scores) if self.multilabel else logistic_link(scores)
        actual = probing.ask(self.estimator, "predict_proba", rows)
        return probing.agree(actual, expected, 1.0, 1e-6)

    def perturbed_weights(self, perturbation: HostArray) -> tuple[HostArray, Any]:
        """Return the new coef and intercept, in the head's own shapes and precision."""
        n_outputs, n_features = self.coef.shape
        # Summed in float64, but with no such copy of a large head.
        coef = np.empty(self.coef.shape, self.coef.dtype)
        np.add(self.coef, perturbation[:, :n_features], out=coef)
        if self._coef_is_flat:
            coef = coef[0]
        own = getattr(self.estimator, "intercept_", np.zeros(coef.shape[:-1]))
        if not self.has_intercept:
            return coef, np.zeros(np.shape(own), coef.dtype)[()]
        shape = np.shape(own) if np.size(own) == n_outputs else (n_outputs,)
        intercept = (self.intercept + perturbation[:, -1]).astype(coef.dtype)
        return coef, intercept.reshape(shape)[()]

    def perturbed(self, perturbation: HostArray) -> Any:
        """Return a head with the new weights, which may share state with the old."""
        coef, intercept = self.perturbed_weights(perturbation)
        if self._writable:
            return self._rewritten(coef, intercept)
        offsets = np.ravel(intercept) if self.has_intercept else None
        head: LinearClassifier | LinearLabels | LinearRegressor
        if self.multilabel:
            head = LinearLabels(coef, offsets, self.gives_logits)
        elif is_classifier(self.estimator):
            classes = self.estimator.classes_
            head = LinearClassifier(np.atleast_2d(coef), offsets, classes, self._link)
        else:
            shape = probing.ask(self.estimator, "predict", self._rows[:1]).shape[1:]
            offsets = offsets if offsets is None else offsets.reshape(shape)
            head = LinearRegressor(coef.reshape(*shape, -1), offsets)
        if hasattr(self.estimator, "feature_names_in_"):
            head.feature_names_in_ = self.estimator.feature_names_in_
        return head

    def identity(self) -> Any:
        """Return a head of the same kind whose features are its own outputs."""
        if not is_classifier(self.estimator):
            return identity_head(len(self.coef), None, None)
        return identity_head(len(self.coef), self.estimator.classes_, self._link)

    @cached_property
    def _coef_is_flat(self) -> bool:
        if len(self.coef) > 1:
            return False
        if hasattr(self.estimator, "coef_"):
            return np.ndim(self.estimator.coef_) == 1
        return not is_classifier(self.estimator)

    @cached_property
    def _link(self) -> Any:
        if not hasattr(self.estimator, "predict_proba"):
            return None
        if self.gives_logits:
            return logistic_link
        return probing.borrow_link(
            self.estimator, self.coef, self.intercept, self._rows
        )

    def _declared_coef(self) -> HostArray | None:
        """Return ``coef_`` as a matrix, if it does give the head's outputs."""
        coef = getattr(self.estimator, "coef_", None)
        if coef is None:
            return None
        coef = np.atleast_2d(coef.toarray() if sparse.issparse(coef) else coef)
        if coef.shape != (len(self.intercept), self._rows.shape[1]):
            return None
        coef = coef.astype(np.result_type(coef, np.float32), copy=False)
        return (
            coef
            if probing.has_weights(self.estimator, coef, self.intercept, self._rows)
            else None
        )

    def _takes_new_weights(self) -> bool:
        """Try whether setting ``coef_`` and ``intercept_`` moves the outputs."""
        coef, intercept = self.perturbed_weights(self.weights / 2 + 1)
        try:
            trial = self._rewritten(coef, intercept)
        except AttributeError:
            return False
        return probing.has_weights(
            trial, np.atleast_2d(coef), np.ravel(intercept), self._rows
        )

    def _rewritten(self, coef: HostArray, intercept: Any) -> Any:
        head = copy.copy(self.estimator)
        head.coef_ = coef
        if self.has_intercept:
            head.intercept_ = intercept
            if self._centres_features:
                head.intercept_ = 2 * intercept - probing.output_at_origin(
                    head, self._rows
                )
        return head

    @cached_property
    def _centres_features(self) -> bool:
        """Whether, as in PLS, ``intercept_`` is not the output at the origin."""
        return bool(np.any(self.estimator.intercept_ != self.intercept))


def identity_head(n_outputs: int, classes: HostArray | None, link: Any) -> Any:
    """Return a head whose features are its own outputs."""
    eye = np.eye(1) if n_outputs == 1 else sparse.eye_array(n_outputs, format="csr")
    if classes is None:
        return LinearRegressor(eye[0] if n_outputs == 1 else eye, None)
    return LinearClassifier(eye, None, classes, link)
