"""Rows of any kind as standardised points, and the kernel between such points."""

from dataclasses import dataclass
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse

from skboost._llboost.arrays.backend import HostArray, block_slices, to_host
from skboost._llboost.subspace.sources import column_names, is_table

# A column of more distinct words than this, such as an id, keeps only the commonest.
MAX_CATEGORIES = 100


@dataclass(frozen=True, repr=False)
class Standardiser:
    """Numbers are centred and scaled, a gap is the centre, and words become flags.

    ``flagged`` lists the numeric columns whose gaps also get a flag of their own.
    """

    centre: HostArray
    scale: HostArray
    flagged: HostArray
    categories: list[HostArray]
    names: tuple[str, ...] | None

    @classmethod
    def fit(cls, *samples: Any) -> Self:
        """Learn the columns from some sets of rows."""
        numbers, words = map(np.vstack, zip(*map(_columns, samples), strict=True))
        known = np.isfinite(numbers)
        counts = np.maximum(known.sum(axis=0), 1)
        centre = np.sum(numbers, axis=0, where=known) / counts
        offsets = np.where(known, numbers - centre, 0.0)
        low, high = offsets.min(axis=0), offsets.max(axis=0)
        two_valued = ((offsets == low) | (offsets == high) | ~known).all(axis=0)
        # By its deviation alone, a rare flag or a faint pixel would decide distances.
        least = (high - low) / np.where(two_valued, 1, 20)
        scale = np.maximum(np.sqrt(np.sum(offsets**2, axis=0) / counts), least)
        categories = []
        for column in words.T:
            values, n_rows = np.unique(column, return_counts=True)
            categories.append(
                values[np.argsort(-n_rows, kind="stable")[:MAX_CATEGORIES]]
            )
        flagged = np.flatnonzero(~known.all(axis=0))
        scale = np.where(scale > 0, scale, 1.0)
        return cls(centre, scale, flagged, categories, column_names(samples[0]))

    def __call__(self, X: Any) -> HostArray:
        """Return the rows as points."""
        if self.names and (given := column_names(X)) and given != self.names:
            if missing := [name for name in self.names if name not in given]:
                raise ValueError(f"X lacks the columns {missing}, which fit was given.")
            X = nw.from_native(X).select(self.names).to_native()
        numbers, words = _columns(X)
        known = np.isfinite(numbers)
        flags = (a[:, None] == b for a, b in zip(words.T, self.categories, strict=True))
        scaled = np.where(known, (numbers - self.centre) / self.scale, 0.0)
        return np.hstack([scaled, ~known[:, self.flagged], *flags])


def _columns(X: Any) -> tuple[HostArray, HostArray]:
    """Split rows into their numeric columns, with NaN for a gap, and their words."""
    if not is_table(X):
        values = X.toarray() if sparse.issparse(X) else np.asarray(to_host(X))
        if values.dtype.kind in "OUS" and values.ndim < 2:
            raise ValueError(
                "A kernel needs columns, and these rows are text or objects. Make the "
                "steps that turn them into features part of a Pipeline."
            )
        numbers = values.reshape(len(values), -1).astype(np.float64)
        return numbers, np.zeros((len(numbers), 0), dtype=str)
    numbers, words = [], []
    for column in nw.from_native(X, eager_only=True).iter_columns():
        if column.dtype.is_numeric() or column.dtype == nw.Boolean:
            numbers.append(column.cast(nw.Float64).to_numpy())
        else:
            gaps = column.is_null().to_numpy()
            words.append(np.where(gaps, "", np.array(column.to_list(), dtype=str)))
    shape = -1, X.shape[0]
    numeric, other = np.array(numbers, float), np.array(words, str)
    return numeric.reshape(shape).T, other.reshape(shape).T


def distances(left: HostArray, right: HostArray) -> HostArray:
    """Return Euclidean distances that are accurate for near copies too."""
    sums = np.vecdot(left, left)[:, None] + np.vecdot(right, right)
    squares = left @ (-2 * right.T)
    squares += sums
    # The product loses a small distance in its rounding, and a root magnifies that.
    rows, columns = np.nonzero(squares < 1e-3 * sums)
    for block in block_slices(len(rows), left.shape[1]):
        gaps = left[rows[block]] - right[columns[block]]
        squares[rows[block], columns[block]] = np.vecdot(gaps, gaps)
    return np.sqrt(squares, out=squares)


def kernel_matrix(
    kernel: Any, length_scale: float, left: HostArray, right: HostArray
) -> HostArray:
    """Return the kernel between two sets of points, formed a block at a time."""
    matrix = np.empty((len(left), len(right)))
    for rows in block_slices(len(left), len(right)):
        if callable(kernel):
            values = np.asarray(kernel(left[rows] / length_scale, right / length_scale))
            if values.shape != matrix[rows].shape or not np.isfinite(values).all():
                raise ValueError(
                    "A kernel must take two matrices of rows, and return a finite "
                    f"matrix with a value for each pair, not the shape {values.shape}."
                )
            matrix[rows] = values
        else:
            scaled = distances(left[rows], right) / length_scale
            np.exp(
                -scaled if kernel == "laplacian" else scaled**2 / -2, out=matrix[rows]
            )
    return matrix
