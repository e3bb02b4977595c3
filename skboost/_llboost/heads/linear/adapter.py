"""A fitted estimator, opened to show the affine map inside it."""

from collections.abc import Iterator
from typing import Any

from sklearn.utils import check_array

from skboost._llboost.arrays.rows import FEATURE_FORMAT, row_blocks
from skboost._llboost.arrays.stored import is_unread
from skboost._llboost.constraints.base import Outputs
from skboost._llboost.heads.linear.probing import outputs_of


class Opened:
    """An estimator as ``hidden`` layers and an affine ``head``; here, just a head."""

    #: Whether the estimator predicts just as its head does.
    plain = True
    #: The score above which a classifier of two classes predicts the second.
    threshold = 0.0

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
        """Run the estimator on a block of the rows at a time."""
        matrix = as_matrix(self.hidden(X), finite=False)
        for rows in row_blocks(matrix, len(getattr(self.head, "classes_", "1"))):
            yield Outputs(outputs_of(self.head, matrix[rows]).T)


def as_matrix(X: Any, *, finite: bool = True, whole: bool = False) -> Any:
    """Return features as a matrix. Rows elsewhere are left unread, unless ``whole``."""
    if is_unread(X) and not whole:
        return X
    return check_array(X, input_name="X", ensure_all_finite=finite, **FEATURE_FORMAT)
