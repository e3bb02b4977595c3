"""Signs that some rows do not have the columns that the head takes.

A guarantee for such rows would say nothing about the user's real ones.
"""

from typing import Any

import numpy as np
from scipy import sparse

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.arrays.rows import column_range
from skboost._llboost.feature_subspace import FeatureSubspace
from skboost._llboost.heads import wrappers
from skboost._llboost.heads.base import Head, HeadRows
from skboost._llboost.heads.linear.models import LinearClassifier, LinearRegressor
from skboost._llboost.heads.linear.networks import is_skorch
from skboost._llboost.subspace.sources import column_names

OUTER_PIPELINE = (
    "A Pipeline around LLBoost transforms X, but never protect. Make the Pipeline the "
    "head, as in LLBoostClassifier(FrozenEstimator(pipeline), protect=rows), or "
    "transform protect yourself, and wrap the outer steps in FrozenEstimator."
)
MAX_ROWS = MAX_COLUMNS = 500  # that are compared
MIN_ROWS = 10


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


def check_named_alike(model: Any, protect: Any, X: Any) -> None:
    """Raise if ``protect`` alone names its columns, as a table before a transformer."""
    first = [*wrappers.transformers(model), wrappers.layers(model)[-1]][0]
    # Raw weights and nets were not fitted on rows, and so say nothing of names.
    if isinstance(first, LinearClassifier | LinearRegressor) or is_skorch(first):
        return
    if names_of(protect) and not (names_of(X) or hasattr(first, "feature_names_in_")):
        raise ValueError(
            "protect has column names, but neither X nor the head has any, so it may "
            f"have missed a transformer. {OUTER_PIPELINE} If its columns are the "
            "head's, in the same order, give it as an array."
        )


def check_scaled_alike(head: Head) -> None:
    """Raise if the new rows look transformed, and the protected ones do not.

    New rows may well come from another domain, so a difference alone is no sign.
    """
    if head.new.matrix.shape[0] < MIN_ROWS:
        return
    new, old = _sample(head.new), _sample(head.protected)
    (new_mean, new_spread), (old_mean, old_spread) = _moments(*new), _moments(*old)
    varying = (new_spread > 0) & (old_spread > 0)
    if not varying.any() or old[1].sum() < 3:
        return
    ratios = old_spread[varying] / new_spread[varying]
    shifts = np.abs(old_mean - new_mean)[varying] / new_spread[varying]
    apart = (ratios > 2.5) | (ratios < 0.1) | (shifts > 5)
    # No scaler leaves columns of these sizes. One suffices if it is far beyond them.
    sizes = np.hypot(old_mean, old_spread)[varying]
    raw = apart & ((sizes > 2.5) | (sizes < 0.1))
    unscaled = raw.mean() > 0.5 or (apart & (sizes > 100)).any()
    normalised = _has_unit_rows(new[0]) and not _has_unit_rows(old[0])
    suspect = (unscaled and _looks_scaled(new[0], new_mean, new_spread)) or (
        apart.mean() > 0.5 and (normalised or _explodes(head, new, old))
    )
    if suspect and not _raises_rank(new, old, np.flatnonzero(varying)[:MAX_COLUMNS]):
        raise ValueError(
            "protect is on another scale than X, as if it had missed a transformer. "
            f"{OUTER_PIPELINE} If the rows are right as they are, pass them as "
            "fit(X_old, y_old, X_val=X_new, y_val=y_new), which makes no such check."
        )


def _sample(rows: HeadRows) -> tuple[Any, HostArray]:
    """Return some rows from all over, or all those of a summary, with weights."""
    step = 1 if rows.subspace else -(-rows.matrix.shape[0] // MAX_ROWS)
    matrix = rows.matrix[::step].astype(np.float64)
    weights = rows.sample.row_weights if rows.subspace else np.ones(matrix.shape[0])
    return sparse.csr_array(matrix) if sparse.issparse(matrix) else matrix, weights


def _moments(matrix: Any, weights: HostArray) -> tuple[HostArray, HostArray]:
    mean, squares = (weights @ part / weights.sum() for part in (matrix, matrix**2))
    variance = squares - mean**2
    return mean, np.sqrt(np.where(variance > 1e-14 * squares, variance, 0.0))


def _looks_scaled(matrix: Any, mean: HostArray, spread: HostArray) -> bool:
    """Tell whether most columns are near mean 0 and variance 1, or fill [0, 1]."""
    low, high = column_range(matrix)
    standard = (np.abs(mean) < 1) & (spread > 0.6) & (spread < 1.6)
    filled = ((low > -0.2) & (high > 0.5) & (high < 1.5)) | (np.fmax(high, -low) == 1)
    scaled = (standard | filled)[spread > 0]
    return bool(scaled.mean() > 0.7 and np.hypot(mean, spread).max() < 30)


def _has_unit_rows(matrix: Any) -> bool:
    return np.allclose((matrix**2).sum(axis=1), 1, atol=1e-4)


def _raises_rank(
    new: tuple[Any, HostArray], old: tuple[Any, HostArray], columns: HostArray
) -> bool:
    """Tell whether the new rows fill far more directions, as no scaler makes them."""
    ranks = []
    for matrix, weights in (new, old):
        rows = sparse.csr_array(matrix[:, columns]).toarray()
        mean, spread = _moments(rows, weights)
        ranks.append(np.linalg.matrix_rank((rows - mean) / spread, rtol=1e-5))
    n_old = len(np.unique(rows, axis=0)) if np.all(weights == 1) else weights.sum()
    return bool(min(ranks[0], n_old) > 2 * (ranks[1] + 1))


def _explodes(head: Head, *samples: tuple[Any, HostArray]) -> bool:
    """Tell whether protected rows get scores out of all proportion to the new rows'."""
    sizes = []
    for matrix, weights in samples:
        width = matrix.shape[1]
        scores = matrix @ head.weights[:, :width].T + head.weights[:, width:].sum(
            axis=1
        )
        sizes.append(np.sqrt(weights @ scores**2 / weights.sum()).max())
    usual = 10.0 if head.classes is not None else np.abs(head.new.sample.y).max()
    return bool(sizes[1] > 30 * max(sizes[0], usual))
