"""Which of a regressor's predictions changed, and a bound on the share that does."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

CONFIDENCE = 0.95


def moved_rows(old: ArrayLike, new: ArrayLike) -> NDArray[np.bool_]:
    """Mark the rows in which a prediction differs by more than rounding.

    A prediction is a sum, which rounds by 1e-9 of its terms, or by 1e-5 if either model
    works in float32. The terms are taken to be as large as the prediction, but at least
    a third of its output's median size, for near 0 they cancel. A large constant in all
    predictions, as in a date, is only one term: it counts for two steps of the type,
    and the others are as large as the predictions' spread.
    """
    old, new = (np.reshape(a, (len(a), -1)) for a in map(np.asarray, (old, new)))
    single = min(old.itemsize, new.itemsize) < 8
    rounding, step = (1e-5, 2.0**-23) if single else (1e-9, 2.0**-52)
    old, new = old.astype(np.float64), new.astype(np.float64)
    finite = np.nan_to_num(old, posinf=0, neginf=0)
    deviations = np.abs(finite - np.median(finite, axis=0))
    sizes = np.abs(finite)
    terms = np.minimum(
        np.maximum(sizes, _typical(sizes) / 3),
        10 * np.maximum(deviations, _typical(deviations)),
    )
    tolerance = np.maximum(rounding * terms, 2 * step * sizes)
    with np.errstate(invalid="ignore"):  # of two infinite predictions
        same = (np.abs(new - old) <= tolerance) | (new == old)
    return np.asarray(~(same | (np.isnan(old) & np.isnan(new))).all(axis=1))


def _typical(sizes: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return each column's median among its sizes above 0, which huge ones leave."""
    positive = (column[column > 0] for column in sizes.T)
    return np.array(
        [np.quantile(p, 0.5, method="lower") if len(p) else 0 for p in positive]
    )


def rate_bound(n_changed: int, n_rows: int) -> float:
    """Return the exact 95% upper bound of a rate (Clopper and Pearson)."""
    if n_changed == n_rows:
        return 1.0
    return float(stats.beta.ppf(CONFIDENCE, n_changed + 1, n_rows - n_changed))


def most_changes(n_rows: int, limit: float) -> int:
    """Return how many rows may change, for the rate's bound to be within ``limit``."""
    most = int(stats.binom.ppf(1 - CONFIDENCE, n_rows, limit))
    most -= bool(stats.binom.cdf(most, n_rows, limit) > 1 - CONFIDENCE)
    if most < 0:
        needed = math.ceil(math.log(1 - CONFIDENCE) / math.log1p(-limit))
        raise ValueError(
            f"max_change_rate={limit:g} needs a holdout of at least {needed:,} rows, "
            f"and it has {n_rows:,} unseen ones. Even then no row may change, so give "
            "several times as many, or raise the limit."
        )
    return most
