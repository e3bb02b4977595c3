"""Other units for the columns, so that no column dwarfs the rest or is lost."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from skboost._llboost.arrays.backend import HostArray

# A column is in other units if its size lies outside these multiples of the typical.
SMALL, LARGE = 1 / 30, 10
# The rows that sizes are taken from.
MIN_ROWS, MAX_ROWS = 5, 5000


@dataclass(frozen=True)
class Units:
    """Columns as ``(x - shift) / scale``.

    Both arrays count the intercept's column, which is last. Without one, nothing is
    shifted.
    """

    scale: HostArray
    shift: HostArray

    def convert(self, rows: Any) -> Any:
        """Express dense or sparse rows, or directions among them, in these units."""
        if sparse.issparse(rows):
            shifts = rows[:, [-1]] @ sparse.csr_array(self.shift[None, :])
            return sparse.csr_array((rows - shifts) * (1 / self.scale))
        return (rows - rows[:, -1:] * self.shift) / self.scale

    def restore(self, weights: HostArray) -> HostArray:
        """Return the weights that act on the real rows as these do on converted."""
        weights = weights / self.scale
        weights[:, -1] -= weights @ self.shift
        return weights


def choose_units(
    new: Any, protected: Any, weights: HostArray, intercept: bool
) -> Units | None:
    """Bring outlying columns to the scale of the typical one; None if there are none.

    Standardising every column would inflate rare words and faint pixels. For the same
    reason a column's size is that of its entries which are not zero.
    """
    if new.shape[0] < MIN_ROWS:
        return None
    mean, square, count = _moments(new[:: -(-new.shape[0] // MAX_ROWS)])
    spread = np.sqrt(np.maximum(square - mean**2, 0))
    varies = spread > 1e-6 * np.abs(mean)
    far = varies & (np.abs(mean) > LARGE * spread) & intercept
    shift = np.where(far, mean, 0.0)
    size = np.where(far, spread, np.sqrt(square / np.maximum(count, 1e-300)))
    if not varies.any():
        return None
    typical = np.quantile(size[varies], 0.5, method="lower")
    # What is faint among the new rows may not be among the protected ones.
    faint = np.flatnonzero(far | (varies & (size < SMALL * typical)))
    if len(faint):
        part = protected[:, faint]
        part = (part.toarray() if sparse.issparse(part) else part) - shift[faint]
        size[faint] = np.maximum(
            size[faint], np.sqrt(weights @ part**2 / weights.sum())
        )
    if intercept:
        size, shift, varies = np.r_[size, 1.0], np.r_[shift, 0.0], np.r_[varies, True]
    outlying = (size > LARGE * typical) | (varies & (size < SMALL * typical))
    if not (outlying.any() or far.any()):
        return None
    return Units(np.where(outlying, size / typical, 1.0), shift)


def _moments(rows: Any) -> tuple[HostArray, HostArray, HostArray]:
    """Return each column's mean, its mean square, and its share of non-zero entries."""
    kind = sparse.csr_array if sparse.issparse(rows) else np.asarray
    rows = kind(rows, dtype=np.float64)
    return rows.mean(axis=0), (rows**2).mean(axis=0), (rows != 0).mean(axis=0)
