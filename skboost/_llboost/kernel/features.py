"""Rows as standardised points, and orthonormal functions of a kernel on those.

The functions that vanish on the protected points are the kernel's residuals after
interpolation, as in a Gaussian process's posterior. A pivoted Cholesky factorisation
finds them. ``head`` calls this. Points have the shape (n_rows, n_coordinates).
"""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self, TypeAlias

import numpy as np
from scipy import linalg
from scipy.linalg.lapack import dpstrf

from skboost._llboost.core.objectives import Layout
from skboost._llboost.linear.subspace import count_directions
from skboost._llboost.models.columns import ColumnReader
from skboost._migrations import MigratesOnLoad
from skboost._utils.backend import HostArray
from skboost._utils.blocks import block_slices
from skboost._utils.containers import count_rows, take_rows

# A column of more distinct words than this, such as an id, keeps only the commonest.
MAX_CATEGORIES = 100

Kernel: TypeAlias = Callable[[HostArray, HostArray], HostArray]

# As shares of the kernel's diagonal. A protected point with less left of it than the
# first is a copy of others, and a direction with less than the second is rounding.
COPY, ROUNDING = 1e-14, 1e-9


@dataclass(frozen=True, repr=False)
class Standardiser(MigratesOnLoad):
    """Standardises numbers, with the mean for a missing one, and encodes categories.

    ``flagged`` lists the numeric columns whose missing values also get an indicator.
    ``categories`` lists the indices that get one, with -1 for a missing value.
    """

    centre: HostArray
    scale: HostArray
    flagged: HostArray
    categories: list[HostArray]
    columns: ColumnReader

    @classmethod
    def fit(cls, layout: Layout, *samples: Any) -> Self:
        """Learn the columns from some sets of rows."""
        columns = ColumnReader.fit(layout, *samples, most=MAX_CATEGORIES)
        columns.check_any_free()
        parts = [columns.split(X) for X in samples]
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
            commonest = np.argsort(-n_rows, kind="stable")[:MAX_CATEGORIES]
            categories.append(values[commonest])
        flagged = np.flatnonzero(~known.all(axis=0))
        scale = np.where(scale > 0, scale, 1.0)
        return cls(centre, scale, flagged, categories, columns)

    def __call__(self, X: Any) -> HostArray:
        """Return the rows as points."""
        numbers, words = self.columns.split(X)
        known = np.isfinite(numbers)
        flags = (a[:, None] == b for a, b in zip(words.T, self.categories, strict=True))
        scaled = np.where(known, (numbers - self.centre) / self.scale, 0.0)
        return np.hstack([scaled, ~known[:, self.flagged], *flags])


def distances(left: HostArray, right: HostArray) -> HostArray:
    """Return Euclidean distances that are accurate for near copies too."""
    sums = np.vecdot(left, left)[:, None] + np.vecdot(right, right)
    squares = left @ (-2 * right.T)
    squares += sums
    # The product loses a small distance in its rounding, and a root magnifies that.
    close = np.flatnonzero(squares < 1e-3 * sums)  # much faster than nonzero in 2-D
    rows, columns = np.unravel_index(close, squares.shape)
    for block in block_slices(len(rows), left.shape[1]):
        offsets = left[rows[block]] - right[columns[block]]
        squares[rows[block], columns[block]] = np.vecdot(offsets, offsets)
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
            exponents = -scaled if kernel == "laplacian" else scaled**2 / -2
            np.exp(exponents, out=matrix[rows])
    return matrix


@dataclass(frozen=True)
class KernelBasis:
    """The functions ``kernel(x, points) @ mixing``.

    They avoid ``n_held`` directions, which if ``exact`` span the protected points.
    """

    kernel: Kernel
    points: HostArray
    mixing: HostArray
    n_held: int = 0
    exact: bool = False

    def __call__(self, points: HostArray) -> HostArray:
        """Return each function's value at these points: (n_rows, n_functions)."""
        values = np.empty((len(points), self.mixing.shape[1]))
        for rows in block_slices(len(points), len(self.points) // 4):
            values[rows] = self.kernel(points[rows], self.points) @ self.mixing
        return values


def free_basis(kernel: Kernel, points: HostArray) -> KernelBasis:
    """Span the kernels around these points."""
    gram = kernel(points, points)
    mixing = _whiten(np.linalg.eigh(gram), gram.diagonal().max())
    return KernelBasis(kernel, points, mixing)


def most_exposed(
    kernel: Kernel, protected: HostArray, new: HostArray, most: int
) -> HostArray:
    """Pick the protected points that a correction most needs, to stay off them all.

    This is a Cholesky factorisation whose pivot is the point that has most in common
    with the ``new`` ones, beyond what the points so far explain.
    """
    if len(protected) <= most:
        return protected
    gram, shared = kernel(protected, protected), kernel(protected, new)
    left, floor = gram.diagonal().copy(), ROUNDING * gram.diagonal().max()
    factor, picked = np.zeros((most, len(protected))), []
    for step in range(most):
        if left.max() <= floor:
            break
        exposure = np.vecdot(shared, shared) / np.maximum(left, floor)
        picked.append(pivot := np.where(left > floor, exposure, -1).argmax())
        root = np.sqrt(left[pivot])
        factor[step] = (gram[pivot] - factor[:step, pivot] @ factor[:step]) / root
        shared -= np.outer(factor[step], shared[pivot] / root)
        left -= factor[step] ** 2
    return protected[picked]


def held_basis(
    kernel: Kernel, protected: HostArray, new: HostArray, rank: float | None
) -> KernelBasis:
    """Span what is left of the kernels around ``new`` outside the protected ones.

    ``rank`` holds only the leading directions of the protected points' kernel matrix.
    """
    gram, own = kernel(protected, protected), kernel(new, new)
    size = max(gram.diagonal().max(), own.diagonal().max())
    if rank is not None and not (isinstance(rank, Integral) and rank >= len(gram)):
        half = _leading(gram, rank, size)
        seen = half.T @ kernel(protected, new)
        interpolants, exact = half @ seen, False
    else:
        # Pivoting leaves out copies, which would make the matrix singular.
        factor, order, n_held, _ = dpstrf(gram.T, COPY * size, overwrite_a=1)
        protected = protected[order[:n_held] - 1]
        cross = np.zeros((len(gram), len(new)))
        cross[:n_held] = kernel(protected, new)
        # Unit rows in place of the rest spare a copy of the largest array here.
        factor[:, n_held:] = 0
        np.fill_diagonal(factor[n_held:, n_held:], 1)
        seen = linalg.solve_triangular(factor, cross, trans="T", check_finite=False)
        interpolants = linalg.solve_triangular(factor, seen, check_finite=False)
        seen, interpolants, exact = seen[:n_held], interpolants[:n_held], True
    mixing = _whiten(np.linalg.eigh(own - seen.T @ seen), size)
    mixing = np.vstack([mixing, -interpolants @ mixing])
    return KernelBasis(kernel, np.vstack([new, protected]), mixing, len(seen), exact)


def _whiten(eigenpairs: tuple[HostArray, HostArray], size: float) -> HostArray:
    """Scale a Gram matrix's eigenvectors to orthonormal functions, but for rounding."""
    energy, vectors = eigenpairs
    real = energy > ROUNDING * size
    return vectors[:, real] / np.sqrt(energy[real])


def _leading(gram: HostArray, rank: float, size: float) -> HostArray:
    """Return H such that ``H @ H.T`` inverts ``gram`` along its leading directions."""
    if not isinstance(rank, Integral):
        rank = count_directions(np.sqrt(np.abs(linalg.eigvalsh(gram)[::-1])), rank)
    if rank == 0:
        return np.zeros((len(gram), 0))
    top = len(gram) - int(rank), len(gram) - 1
    return _whiten(linalg.eigh(gram.T, subset_by_index=top, overwrite_a=True), size)


@dataclass(frozen=True, repr=False)
class Correction:
    """A weighted sum of kernels around ``points``, which are standardised rows.

    A row whose correction is at most ``negligible`` gets none. So the sum's rounding
    cannot tip a tie between classes, nor turn a probability of 0 into another.
    """

    standardiser: Standardiser
    kernel: Any
    length_scale: float
    points: HostArray
    coefficients: HostArray
    negligible: float

    def __repr__(self) -> str:
        return f"Correction({self.kernel!r}, n_points={len(self.points)})"

    def __call__(self, features: Any) -> HostArray:
        """Return the correction of each row: (n_rows, n_outputs)."""
        n_rows = count_rows(features)
        values = np.empty((n_rows, self.coefficients.shape[1]))
        for rows in block_slices(n_rows, max(self.points.shape) // 4):
            block = take_rows(features, np.arange(rows.start, rows.stop))
            points = self.standardiser(block)
            kernel = kernel_matrix(self.kernel, self.length_scale, points, self.points)
            values[rows] = kernel @ self.coefficients
        values[np.abs(values).max(axis=1) <= self.negligible] = 0
        return values
