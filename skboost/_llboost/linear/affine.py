"""An estimator's weights, checked against its outputs, and a copy with other weights.

``coef_`` is believed only if it reproduces the outputs. Otherwise the weights are
measured by finite differences along each axis, and a model that is not affine is
refused. ``head`` and ``adapters`` call this.
"""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import linalg, sparse
from scipy.special import expit
from sklearn import config_context
from sklearn.base import is_classifier

from skboost._llboost.models.linear_models import (
    LinearClassifier,
    LinearLabels,
    LinearRegressor,
    identity_head,
    logistic_link,
)
from skboost._utils.backend import HostArray
from skboost._utils.blocks import block_slices, row_blocks, times_weights
from skboost._utils.containers import as_dense, evenly_spaced, stack_rows

MAX_PROBE_ROWS = 64
# Far above float64's rounding of a sum, and far below any curvature that matters.
AFFINE_TOLERANCE = 1e-9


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

    def __init__(self, estimator: Any, *matrices: Any) -> None:
        self.estimator, rows = estimator, stack_rows(*map(spread_rows, matrices))
        # The head is known to take rows in the form of the first matrix.
        self._rows = rows = rows if sparse.issparse(matrices[0]) else as_dense(rows)
        self.intercept = output_at_origin(estimator, rows)
        coef = declared = self._declared_coef()
        self.coef = measure_coef(estimator, rows, *matrices) if coef is None else coef
        self.multilabel = is_classifier(estimator) and is_multilabel(estimator, rows)
        if is_classifier(estimator) and not self.multilabel:
            check_decisions(estimator, rows)
        fits_intercept = getattr(estimator, "fit_intercept", False)
        self.has_intercept = bool(fits_intercept or self.intercept.any())
        self._writable = declared is not None and self._takes_new_weights()

    @property
    def weights(self) -> HostArray:
        """The matrix W: ``coef`` in float64, then the intercept if there is one."""
        last = [self.intercept[:, None]] * self.has_intercept
        return np.hstack([self.coef, *last], dtype=np.float64)

    @cached_property
    def terms(self) -> float:
        """The size of the sums that make an output, which their rounding follows."""
        return _size_of_terms(self._rows, self.coef, self.intercept)

    @cached_property
    def gives_logits(self) -> bool:
        """Whether the head's probabilities are the softmax of its outputs."""
        if not hasattr(self.estimator, "predict_proba"):
            return False
        # Rows whose scores saturate every link would make all links look alike.
        rows = stack_rows(self._rows, 0.01 * self._rows)
        scores = outputs_of(self.estimator, rows)
        expected = expit(scores) if self.multilabel else logistic_link(scores)
        actual = call_unnamed(self.estimator, "predict_proba", rows)
        return agree(actual, expected, 1e-6)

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
            shape = call_unnamed(self.estimator, "predict", self._rows[:1]).shape[1:]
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
        """Whether ``coef_`` has the shape (n_features,), and not (1, n_features)."""
        if len(self.coef) > 1:
            return False
        if hasattr(self.estimator, "coef_"):
            return np.ndim(self.estimator.coef_) == 1
        return not is_classifier(self.estimator)

    @cached_property
    def _link(self) -> Any:
        """The function from scores to probabilities, or None if there are none."""
        if not hasattr(self.estimator, "predict_proba"):
            return None
        if self.gives_logits:
            return logistic_link
        # The head lends its own link, through the columns that steer its scores best.
        head, coef, is_sparse = self.estimator, self.coef, sparse.issparse(self._rows)
        columns = linalg.qr(coef, mode="r", pivoting=True)[1][: len(coef)]
        if np.linalg.matrix_rank(coef[:, columns]) < len(coef):
            raise ValueError(
                f"{type(head).__name__} has no coef_ to change, and its probabilities "
                "cannot be carried over because its scores are linearly dependent. Use "
                "LogisticRegression, or give raw weights to make_head."
            )
        inverse = np.linalg.pinv(coef[:, columns].T.astype(np.float64))
        return BorrowedLink(head, columns, inverse, self.intercept, is_sparse)

    def _declared_coef(self) -> HostArray | None:
        """Return ``coef_`` as a matrix, if it does give the head's outputs."""
        coef = getattr(self.estimator, "coef_", None)
        if coef is None:
            return None
        coef = np.atleast_2d(as_dense(coef))
        if coef.shape != (len(self.intercept), self._rows.shape[1]):
            return None
        coef = coef.astype(np.result_type(coef, np.float32), copy=False)
        is_true = has_weights(self.estimator, coef, self.intercept, self._rows)
        return coef if is_true else None

    def _takes_new_weights(self) -> bool:
        """Try whether setting ``coef_`` and ``intercept_`` moves the outputs."""
        coef, intercept = self.perturbed_weights(self.weights / 2 + 1)
        try:
            trial = self._rewritten(coef, intercept)
        except AttributeError:
            return False
        return has_weights(trial, np.atleast_2d(coef), np.ravel(intercept), self._rows)

    def _rewritten(self, coef: HostArray, intercept: Any) -> Any:
        """Return a shallow copy of the head, with these weights as its attributes."""
        head = copy.copy(self.estimator)
        head.coef_ = coef
        if self.has_intercept:
            head.intercept_ = intercept
            if self._centres_features:
                head.intercept_ = 2 * intercept - output_at_origin(head, self._rows)
        return head

    @cached_property
    def _centres_features(self) -> bool:
        """Whether, as in PLS, ``intercept_`` is not the output at the origin."""
        return bool(np.any(self.estimator.intercept_ != self.intercept))


def call_unnamed(head: Any, method: str, X: Any) -> HostArray:
    """Call a method on rows that are known to be finite, but may have no names."""
    with config_context(assume_finite=True):
        values = getattr(_unnamed(head), method)(X)
    return np.asarray(as_dense(values))


def _unnamed(part: Any) -> Any:
    """Return an estimator, or a list of them, that expects no names of columns.

    Silencing its warning would change the filters of every thread.
    """
    if isinstance(part, list) and part and hasattr(part[0], "fit"):
        return list(map(_unnamed, part))
    if "feature_names_in_" not in getattr(part, "__dict__", ()):
        return part
    twin = copy.copy(part)
    del vars(twin)["feature_names_in_"]
    vars(twin).update({name: _unnamed(value) for name, value in vars(twin).items()})
    return twin


def output_method(head: Any) -> str:
    """Name the method whose outputs have to be affine."""
    if not is_classifier(head):
        return "predict"
    for method in ("affine_outputs", "decision_function", "predict_joint_log_proba"):
        if hasattr(head, method):
            return method
    raise refusal(head, "it has no decision_function, so no scores to perturb")


def outputs_of(head: Any, X: Any) -> HostArray:
    """Return the head's outputs in float64, of shape (n_rows, n_outputs)."""
    outputs = call_unnamed(head, output_method(head), X)
    return outputs.astype(np.float64, copy=False).reshape(len(outputs), -1)


def refusal(head: Any, reason: str) -> ValueError:
    """Return the error for a head that LLBoost cannot work on."""
    return ValueError(
        f"LLBoost needs an affine head, and {type(head).__name__} is not one: "
        f"{reason}. Set trees=True or kernel='laplacian' to patch any model. Or use a "
        "linear model after any non-linear steps in a Pipeline, or give raw weights to "
        "make_head."
    )


def spread_rows(X: Any) -> Any:
    """Return a few rows from all over ``X``, in float64."""
    return X[evenly_spaced(X.shape[0], MAX_PROBE_ROWS // 2)].astype(np.float64)


def mix(weights: HostArray, rows: Any) -> Any:
    """Return ``weights @ rows``, sparse if the rows are."""
    return (sparse.csr_matrix(weights) if sparse.issparse(rows) else weights) @ rows


def _check_affine(head: Any, rows: Any) -> None:
    """Refuse a head whose outputs do not mix as its inputs do."""
    n = rows.shape[0]
    # Points between the rows, the origin, and points beyond the rows.
    between = 0.3 * np.eye(n) + 0.7 * np.roll(np.eye(n), 1, axis=1)
    weights = np.vstack([np.zeros(n), between, 3 * np.eye(n)])
    try:
        real, mixed = outputs_of(head, rows), outputs_of(head, mix(weights, rows))
    except (ValueError, IndexError) as error:
        raise refusal(head, f"it rejects mixtures of its rows ({error})") from error
    expected = mixed[0] + weights @ (real - mixed[0])
    if not agree(mixed, expected, 1e-6 * np.abs(expected).max()):
        method, reason = output_method(head), "is not a linear function of its features"
        if hasattr(head, "decision_function_shape") and len(head.classes_) > 2:
            reason += ", for its classes vote one against one (LinearSVC's do not)"
        raise refusal(head, f"its {method} {reason}")


def is_multilabel(head: Any, rows: Any) -> bool:
    """Tell whether a classifier gives a row every label whose score is above 0."""
    scores, predicted = outputs_of(head, rows), call_unnamed(head, "predict", rows)
    if predicted.ndim < 2:
        return False
    if not np.array_equal(predicted, scores > 0):
        raise refusal(head, "its labels do not follow from the signs of its scores")
    return True


def check_decisions(head: Any, rows: Any) -> None:
    """Refuse a classifier that does not predict the class with the top score."""
    scores = outputs_of(head, rows)
    n_outputs, n_classes = scores.shape[1], len(head.classes_)
    reason = (
        "it does not predict the class with the highest score (its scores are one "
        "against one, or it has a threshold of its own)"
    )
    if max(2, n_outputs) != n_classes:
        raise refusal(head, reason)
    # A moved threshold shows only near the boundary, so look on both sides of it.
    weights = [np.eye(len(scores))]
    if n_outputs == 1 and (span := np.ptp(scores)) > 0:
        low, high = weights[0][scores.argmin()], weights[0][scores.argmax()]
        steps = -scores.min() / span + np.array([[-1e-6], [1e-6]])
        weights.append(low + steps * (high - low))
    points = mix(np.vstack(weights), rows)
    predicted, scores = call_unnamed(head, "predict", points), outputs_of(head, points)
    logits = np.hstack([0 * scores, scores]) if n_outputs == 1 else scores
    decided = np.diff(np.sort(logits)[:, -2:]).ravel() > 1e-9 * np.abs(logits).max()
    if (predicted != head.classes_[logits.argmax(axis=1)])[decided].any():
        raise refusal(head, reason)


def agree(actual: HostArray, expected: HostArray, tolerance: float) -> bool:
    """Tell whether two arrays have one shape, and differ by ``tolerance`` at most."""
    same_shape = actual.shape == expected.shape
    return same_shape and bool(np.abs(actual - expected).max() <= tolerance)


def _size_of_terms(rows: Any, coef: HostArray, intercept: HostArray) -> float:
    return float(np.max(times_weights(abs(rows), np.abs(coef)) + np.abs(intercept)))


def has_weights(head: Any, coef: HostArray, intercept: HostArray, rows: Any) -> bool:
    """Tell whether the head's outputs on ``rows`` are ``rows @ coef.T + intercept``."""
    share = max(AFFINE_TOLERANCE, 16 * float(np.finfo(coef.dtype).eps))
    tolerance = share * _size_of_terms(rows, coef, intercept)
    expected = times_weights(rows, coef) + intercept
    return agree(outputs_of(head, rows), expected, tolerance)


def output_at_origin(head: Any, rows: Any) -> HostArray:
    """Return the true intercept, which differs from ``intercept_`` if X is centred."""
    return outputs_of(head, 0 * rows[:1])[0]


def measure_coef(head: Any, rows: Any, *all_rows: Any) -> HostArray:
    """Read the weights off the outputs along each axis, and verify them on all rows."""
    _check_affine(head, rows)
    n_features, origin = rows.shape[1], output_at_origin(head, rows)
    # A long step keeps the intercept's rounding out of the slope.
    step = 1024 * max(float(abs(rows).max()), 1.0)
    axes = step * sparse.identity(n_features, format="csr")
    is_sparse = sparse.issparse(rows)
    outputs = [
        outputs_of(head, axes[block] if is_sparse else axes[block].toarray())
        for block in block_slices(n_features, 1 if is_sparse else n_features)
    ]
    coef = (np.vstack(outputs) - origin).T / step
    for X in all_rows:
        for block in row_blocks(X):
            if not has_weights(head, coef, origin, X[block].astype(np.float64)):
                raise refusal(head, "no weights reproduce its outputs on these rows")
    return coef


@dataclass(frozen=True)
class BorrowedLink:
    """A head's own map from scores to probabilities, for scores it never gave.

    The head is shown rows that are 0 except in ``columns``, where they hold what
    makes it give those scores. So Platt scaling, one-vs-rest and the like carry over.
    """

    head: Any
    columns: HostArray
    inverse: HostArray
    intercept: HostArray
    is_sparse: bool

    def __call__(self, scores: HostArray) -> HostArray:
        """Return the head's probabilities for ``scores``."""
        values = (scores - self.intercept) @ self.inverse
        axes = sparse.identity(self.head.n_features_in_, format="csr")[self.columns]
        rows = sparse.csr_matrix(values) @ axes
        rows = rows if self.is_sparse else rows.toarray()
        return call_unnamed(self.head, "predict_proba", rows)
