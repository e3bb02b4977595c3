"""Rows of any kind as standardised points, and the kernel between such points."""

from dataclasses import dataclass
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse

from skboost._llboost.arrays.backend import HostArray, block_slices
from skboost._llboost.heads.objectives import Layout
from skboost._llboost.heads.table import Columns, arranged

# A column of more distinct words than this, such as an id, keeps only the commonest.
MAX_CATEGORIES = 100


@dataclass(frozen=True, repr=False)
class Standardiser:
    """Numbers are centred and scaled, a gap is the centre, and categories become flags.

    ``flagged`` lists the numeric columns whose gaps also get a flag of their own.
    ``categories`` lists the indices that get one, with -1 for a gap. Pickles of format
    2 have no ``columns``: they hold text there, and the columns' ``names``.
    """

    centre: HostArray
    scale: HostArray
    flagged: HostArray
    categories: list[HostArray]
    names: tuple[str, ...] | None = None
    columns: Columns | None = None

    @classmethod
    def fit(cls, layout: Layout, *samples: Any) -> Self:
        """Learn the columns from some sets of rows."""
        columns = Columns.fit(layout, *samples, most=MAX_CATEGORIES)
        columns.check_any_free()
        parts = [_split(columns, X) for X in samples]
        numbers, words = map(np.vstack, zip(*parts, strict=True))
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
        return cls(centre, scale, flagged, categories, columns=columns)

    def __call__(self, X: Any) -> HostArray:
        """Return the rows as points."""
        if self.columns is None:
            numbers, words = _split_by_type(self.names, X)
        else:
            numbers, words = _split(self.columns, X)
        known = np.isfinite(numbers)
        flags = (a[:, None] == b for a, b in zip(words.T, self.categories, strict=True))
        scaled = np.where(known, (numbers - self.centre) / self.scale, 0.0)
        return np.hstack([scaled, ~known[:, self.flagged], *flags])


def _split(columns: Columns, X: Any) -> tuple[HostArray, HostArray]:
    """Return the numbers and the categories of the columns that are not monotone."""
    cells = columns(X, free := columns.free)
    words = np.isin(free, list(columns.categories))
    return cells[:, ~words], np.nan_to_num(cells[:, words], nan=-1)


def _split_by_type(
    names: tuple[str, ...] | None, X: Any
) -> tuple[HostArray, HostArray]:
    """Return the numbers and the text, as pickles of format 2 take them."""
    if not isinstance(table := arranged(X, names), nw.DataFrame):
        numbers = (table.toarray() if sparse.issparse(table) else table).astype(float)
        return numbers, np.zeros((len(numbers), 0), dtype=str)
    numeric, words = [], []
    for column in table.iter_columns():
        if column.dtype.is_numeric() or column.dtype == nw.Boolean:
            numeric.append(column.cast(nw.Float64).to_numpy())
        else:
            gaps = column.is_null().to_numpy()
            words.append(np.where(gaps, "", np.array(column.to_list(), dtype=str)))
    shape = -1, len(table)
    return np.reshape(numeric, shape).T, np.array(words, str).reshape(shape).T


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
