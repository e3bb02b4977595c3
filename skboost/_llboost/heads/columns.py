"""Signs that some rows do not have the columns that the head takes.

A guarantee for such rows would say nothing about the user's real ones.
"""

from typing import Any

import numpy as np
from sklearn.utils.extmath import row_norms

from skboost._llboost.feature_subspace import FeatureSubspace
from skboost._llboost.heads import wrappers
from skboost._llboost.heads.base import HeadRows
from skboost._llboost.heads.linear.models import LinearClassifier, LinearRegressor
from skboost._llboost.heads.linear.networks import is_skorch
from skboost._llboost.subspace.sources import column_names

OUTER_PIPELINE = (
    "A Pipeline around LLBoost transforms X, but never protect or holdout. Make the "
    "Pipeline the head, as in LLBoostClassifier(FrozenEstimator(pipeline), "
    "protect=rows), or transform those rows yourself, and wrap the outer steps in "
    "FrozenEstimator."
)
# Rows are on another scale if their entries' root mean square differs by this factor.
SCALE_FACTOR = 20
MIN_ROWS, MAX_ROWS = 10, 500  # that are compared


def names_of(X: Any) -> tuple[str, ...] | None:
    """Return the names of the columns of a table or of a summary, if it has any."""
    return X.feature_names if isinstance(X, FeatureSubspace) else column_names(X)


def check_names(head: Any, X: Any, what: str) -> None:
    """Raise if both the head and the rows name their columns, and differently."""
    names, expected = names_of(X), getattr(head, "feature_names_in_", None)
    if names is not None and expected is not None and names != tuple(expected):
        raise ValueError(
            f"{what} and the head have other column names, or another order. Select "
            f"the head's columns in the same order. {OUTER_PIPELINE}"
        )


def check_named_alike(model: Any, protect: Any, X: Any, name: str) -> None:
    """Raise if ``protect`` alone names its columns, as a table before a transformer."""
    first = [*wrappers.transformers(model), wrappers.layers(model)[-1]][0]
    # Raw weights and nets were not fitted on rows, and so say nothing of names.
    if isinstance(first, LinearClassifier | LinearRegressor) or is_skorch(first):
        return
    if names_of(protect) and not (names_of(X) or hasattr(first, "feature_names_in_")):
        raise ValueError(
            f"{name} has column names, but neither X nor the head has any, so it may "
            f"have missed a transformer. {OUTER_PIPELINE} If its columns are the "
            "head's, in the same order, give it as an array."
        )


def check_same_scale(old: HeadRows, new: HeadRows, name: str) -> None:
    """Raise if the new rows' entries have a scaler's size, and the others' do not."""
    if min(len(new.sample), len(old.sample)) < MIN_ROWS:
        return
    # Only all of a summary's rows together stand for the real ones.
    most = MAX_ROWS if getattr(old, "has_rows", True) else len(old.sample)
    old_size, new_size = _size(old, most), _size(new, MAX_ROWS)
    near_one = 1 / 100 < new_size < SCALE_FACTOR
    if (
        near_one
        and old_size
        and not 1 / SCALE_FACTOR < old_size / new_size < SCALE_FACTOR
    ):
        raise ValueError(
            f"{name} is on another scale than X: its entries are about {old_size:.2g} "
            f"in size, and those of X {new_size:.2g}. If it has missed a transformer, "
            f"the guarantee would be for other rows than yours. {OUTER_PIPELINE} If "
            "the scales really differ that much, call fit(X_old, y_old, X_val=..., "
            "y_val=...) in place of protect."
        )


def _size(rows: HeadRows, most: int) -> float:
    some = slice(None, None, -(-rows.matrix.shape[0] // most))
    squares = row_norms(rows.matrix[some].astype(np.float64), squared=True)
    mean = np.average(squares, weights=rows.sample.row_weights[some] + 1e-300)
    return float(np.sqrt(mean / rows.matrix.shape[1]))
