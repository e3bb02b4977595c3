"""A fitted estimator, opened to show the affine map inside it."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils import check_array

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.arrays.rows import FEATURE_FORMAT, row_blocks
from skboost._llboost.arrays.stored import is_unread
from skboost._llboost.constraints.base import Outputs
from skboost._llboost.heads.linear.probing import ask, outputs_of
from skboost._llboost.heads.responses import Response


class Opened:
    """An estimator as ``hidden`` layers and an affine ``head``; here, just a head."""

    #: Whether the estimator predicts just as its head does.
    plain = True
    #: The score above which a classifier of two classes predicts the second.
    threshold = 0.0
    #: From a regressor's scores to its predictions, unless they are equal.
    response: Response | None = None

    def __init__(self, estimator: Any, X: Any) -> None:
        self.estimator = self.head = estimator

    def hidden(self, X: Any) -> Any:
        """Return the rows as the head gets them."""
        return X

    def closed(self, head: Any) -> Any:
        """Return an estimator of the original kind, with ``head`` as its head."""
        return head

    def scored(self, head: Any) -> Any:
        """Return what a scorer is given, together with the ``hidden`` rows."""
        return head

    def outputs(self, X: Any) -> Iterator[Outputs]:
        """Run the estimator's own methods on a block of the rows at a time."""
        matrix, features = self._matrices(X)
        for rows in row_blocks(features, len(getattr(self.head, "classes_", "1"))):
            run = partial(self._ask, X=matrix[rows])
            if not is_classifier(self.head):
                predictions = run("predict").astype(np.float64, copy=False)
                yield Outputs(predictions.reshape(len(predictions), -1).T)
                continue
            scores = self._scores(features[rows])
            has_shares = hasattr(self.estimator, "predict_proba")
            yield Outputs(
                scores,
                self._labels(run("predict"), len(scores)),
                partial(run, "predict_proba") if has_shares else None,
            )

    def margins(self, X: Any) -> Iterator[Outputs]:
        """Yield the head's scores alone, for rows that are too many for more."""
        matrix = as_matrix(self.hidden(X), finite=False)
        for rows in row_blocks(matrix, len(getattr(self.head, "classes_", "1"))):
            yield Outputs(self._scores(matrix[rows]))

    def _matrices(self, X: Any) -> tuple[Any, Any]:
        matrix, hidden = as_matrix(X, finite=False), self.hidden(X)
        return matrix, matrix if hidden is X else hidden

    def _ask(self, method: str, X: Any) -> HostArray:
        return ask(self.estimator, method, X)

    def _scores(self, features: Any) -> HostArray:
        return outputs_of(self.head, features).T

    def _labels(self, predictions: HostArray, n_outputs: int) -> HostArray:
        """Lay out what ``predict`` gave as a link does its labels."""
        if predictions.ndim > 1 and predictions.shape[1] == n_outputs > 1:
            return predictions.T == 1
        classes = np.asarray(self.head.classes_)
        if n_outputs == 1:
            return predictions.reshape(1, -1) == classes[-1]
        order = np.argsort(classes)
        return order[np.searchsorted(classes[order], predictions.reshape(1, -1))]


def as_matrix(X: Any, *, finite: bool = True, whole: bool = False) -> Any:
    """Return features as a matrix. Rows elsewhere are left unread, unless ``whole``."""
    if is_unread(X) and not whole:
        return X
    plain = type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.char in "fd"
    if plain and X.dtype.isnative and (not finite or np.isfinite(X).all()):
        return X
    return check_array(X, input_name="X", ensure_all_finite=finite, **FEATURE_FORMAT)
