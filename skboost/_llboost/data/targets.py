"""How regression and classification differ in their targets."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import is_classifier, is_regressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets, is_multilabel

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.subspace.sources import is_table


class Regression:
    """Real targets."""

    kind = "regressor"
    multi_output = True
    scoring = "neg_mean_squared_error"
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
        encode(y, None, known.size // len(known))


class Classification:
    """One label a row, or several."""

    kind = "classifier"
    multi_output = False
    scoring = "accuracy"
    accepts = staticmethod(is_classifier)

    def default_head(self) -> Any:
        """Return logistic regression, with time to converge on unscaled features."""
        return LogisticRegression(max_iter=1000)

    def check_targets(self, y: Any, name: str) -> HostArray:
        """Return labels of shape (n_rows,), or a column of 0 and 1 for each label."""
        y = y.toarray() if sparse.issparse(y) else np.asarray(y) if is_table(y) else y
        if is_multilabel(y):
            return check_array(y, dtype=None, input_name=name).astype(int)
        y = column_or_1d(y, warn=True)
        y = check_array(y, ensure_2d=False, dtype=None, input_name=name)
        check_classification_targets(y)
        return y

    def strata(self, y: HostArray) -> HostArray:
        """Return the groups that a split keeps in proportion."""
        return np.zeros(len(y)) if y.ndim > 1 else np.unique(y, return_inverse=True)[1]

    def check_compatible(self, known: HostArray, y: HostArray) -> None:
        """Raise unless a head that has learnt ``known`` can be validated on ``y``."""
        encode(
            y, np.unique(known) if known.ndim == 1 else None, known.size // len(known)
        )


Task = Regression | Classification


def encode(y: HostArray, classes: HostArray | None, n_outputs: int) -> HostArray:
    """Return each label's index among ``classes``, or else a column an output."""
    if classes is None:
        if y[0].size != n_outputs:
            raise ValueError(
                f"The new rows' targets have {y[0].size} column(s), but the head has "
                f"{n_outputs} output(s). Give one column for each."
            )
        return y.reshape(len(y), -1)
    if y.ndim > 1:
        raise ValueError(
            f"y has {y.shape[1]} columns, but the head gives a row one class. Give one "
            "label a row."
        )
    index = {label: i for i, label in enumerate(classes.tolist())}
    if unknown := set(y.tolist()) - set(index):
        remedy = "Set new_classes='add' to add them, or drop those rows."
        if isinstance(next(iter(unknown)), str) != isinstance(next(iter(index)), str):
            remedy = "Convert y to the head's labels."
        raise ValueError(
            f"The labels {sorted(unknown)} are unknown to the head, whose classes are "
            f"{classes.tolist()}. {remedy}"
        )
    return np.array([index[label] for label in y.tolist()])
