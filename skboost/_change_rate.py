"""Which of a regressor's predictions changed, and a bound on the share that does."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

CONFIDENCE = 0.95


def moved_rows(old: ArrayLike, new: ArrayLike) -> NDArray[np.bool_]:
    """Mark the rows in which a prediction differs by more than rounding.

    Rounding is 1e-9 of the old prediction, or 1e-5 if either model works in float32.
    A prediction near 0 is the sum of larger terms, and has their rounding. So none
    counts as smaller than a third of its output's median size, which a few huge
    predictions cannot raise.
    """
    old, new = (np.reshape(a, (len(a), -1)) for a in map(np.asarray, (old, new)))
    rounding = 1e-5 if min(old.itemsize, new.itemsize) < 8 else 1e-9
    old, new = old.astype(np.float64), new.astype(np.float64)
    sizes = np.abs(np.nan_to_num(old, posinf=0, neginf=0))
    medians = [
        np.quantile(size[size > 0], 0.5, method="lower") if size.any() else 0.0
        for size in sizes.T
    ]
    tolerance = rounding * np.maximum(sizes, np.divide(medians, 3))
    with np.errstate(invalid="ignore"):  # of two infinite predictions
        same = (np.abs(new - old) <= tolerance) | (new == old)
    return np.asarray(~(same | (np.isnan(old) & np.isnan(new))).all(axis=1))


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
            f"and it has {n_rows:,}. Even then no row may change, so give several "
            "times as many, or raise the limit."
        )
    return most
