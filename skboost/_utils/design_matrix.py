"""Rows as a matrix that is multiplied block by block, and never copied as a whole.

``ScaledRows`` is the float64 matrix that gets factorised: the rows with an intercept's
column, their weights, and rescaled columns (``Units``). ``DesignMatrix`` is what an
iterative solver multiplies: the rows in their own precision, times a basis. All
weighted Gram matrices come from ``gram_with_ones``. ``linear`` is the main user.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse

from skboost._utils.backend import Array, Backend, HostArray
from skboost._utils.blocks import block_slices
from skboost._utils.containers import as_dense, as_float64, every_nth, precision_of

# A column is in other units if its size lies outside these multiples of the typical.
SMALL, LARGE = 1 / 30, 10
# The rows that sizes are taken from.
MIN_ROWS, MAX_ROWS = 5, 5000

# Smaller matrices gain too little from float32 to give up digits for it.
SINGLE_PRECISION_ENTRIES = 2**18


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
    rows = as_float64(new[every_nth(new.shape[0], MAX_ROWS)])
    mean, square, count = (each.mean(axis=0) for each in (rows, rows**2, rows != 0))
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
        part = as_dense(protected[:, faint]) - shift[faint]
        among_protected = np.sqrt(weights @ part**2 / weights.sum())
        size[faint] = np.maximum(size[faint], among_protected)
    if intercept:
        size, shift, varies = np.r_[size, 1.0], np.r_[shift, 0.0], np.r_[varies, True]
    outlying = (size > LARGE * typical) | (varies & (size < SMALL * typical))
    if not (outlying.any() or far.any()):
        return None
    return Units(np.where(outlying, size / typical, 1.0), shift)


@dataclass(frozen=True)
class ScaledRows:
    """The float64 matrix ``scale[:, None] * [matrix, 1]``, formed a block at a time.

    It is in ``units``, if there are any. Dense blocks go to the device. Sparse products
    stay with SciPy, on the host.
    """

    matrix: Any
    backend: Backend
    intercept: bool = False
    scale: HostArray | None = None
    units: Units | None = None

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The number of rows, and of columns with the intercept's."""
        return self.matrix.shape[0], self.matrix.shape[1] + self.intercept

    @cached_property
    def is_sparse(self) -> bool:
        """Whether the matrix is SciPy's."""
        return sparse.issparse(self.matrix)

    @property
    def precision(self) -> float:
        """The relative rounding error that the stored entries carry."""
        return precision_of(self.matrix.dtype)

    @cached_property
    def lengths(self) -> HostArray:
        """The columns' lengths before any shift, which their rounding follows."""
        weights = np.ones(self.shape[0]) if self.scale is None else self.scale**2
        if self.is_sparse:
            squares = weights @ self.matrix.astype(np.float64).power(2)
        else:
            squares = sum(
                weights[rows] @ np.square(self.matrix[rows], dtype=np.float64)
                for rows in block_slices(*self.shape)
            )
        lengths = np.sqrt(np.r_[squares, [weights.sum()] * self.intercept])
        return lengths if self.units is None else lengths / self.units.scale

    def host(self, rows: slice = slice(None)) -> Any:
        """Form some rows on the host, sparse if the matrix is."""
        part = self.matrix[rows]
        if self.intercept:
            stack = sparse.hstack if self.is_sparse else np.hstack
            part = stack([part, np.ones((part.shape[0], 1))])
        if self.is_sparse:
            part = sparse.csr_array(part, dtype=np.float64)
        if self.units is not None:
            part = self.units.convert(part)
        return part if self.scale is None else part * self.scale[rows, None]

    def host_blocks(self) -> Iterator[tuple[slice, HostArray]]:
        """Yield each block's place, and its rows as a dense array."""
        for rows in block_slices(*self.shape):
            part = self.host(rows)
            yield rows, part.toarray() if self.is_sparse else part

    def blocks(self) -> Iterator[tuple[slice, Array]]:
        """Yield the same on the device."""
        for rows, part in self.host_blocks():
            yield rows, self.backend.asarray(part)

    def transposed(self) -> Self:
        """Return the transpose."""
        matrix = self.host().T.astype(np.float64, copy=False)
        return type(self)(matrix.tocsr() if self.is_sparse else matrix, self.backend)

    def dot(self, other: Array) -> Array:
        """Return ``self @ other``."""
        if self.is_sparse:
            return self.backend.asarray(self.host() @ self.backend.to_host(other))
        return self.backend.xp.concat([block @ other for _, block in self.blocks()])

    def transposed_dot(self, other: Array) -> Array:
        """Return ``self.T @ other``."""
        if self.is_sparse:
            return self.backend.asarray(self.host().T @ self.backend.to_host(other))
        return sum(block.T @ other[rows, :] for rows, block in self.blocks())

    def gram(self) -> Array:
        """Return ``self.T @ self``."""
        if self.is_sparse:
            matrix = self.host()
            return self.backend.asarray((matrix.T @ matrix).toarray())
        return sum(block.T @ block for _, block in self.blocks())


def gram_with_ones(
    rows: Any, weights: Array, backend: Backend, dtype: str = "float64"
) -> Array:
    """Return the weighted Gram matrix of ``[rows, 1]``: (n_columns + 1, n_columns + 1).

    Dense rows are multiplied in ``dtype``. The result is float64, on the device.
    """
    xp, weights = backend.xp, backend.asarray(weights)
    gram = backend.zeros(rows.shape[1] + 1, rows.shape[1] + 1)
    if sparse.issparse(rows):
        roots = np.sqrt(backend.to_host(weights))
        scaled = sparse.csr_array(rows) * roots[:, None]
        gram[:-1, :-1] = backend.asarray((scaled.T @ scaled).toarray())
        sums = backend.asarray(roots @ scaled)
    else:
        if bool(xp.any(weights != 1)):
            # The product converts the rows too, so that they are copied only once.
            roots = backend.asarray(xp.sqrt(weights), dtype)
            scaled = backend.asarray(rows, backend.float_type(rows)) * roots[:, None]
            sums = backend.asarray(roots @ scaled)
        else:
            scaled = backend.asarray(rows, dtype)
            sums = xp.sum(scaled, axis=0, dtype=xp.float64)
        gram[:-1, :-1] += scaled.T @ scaled
    gram[-1, :-1], gram[:-1, -1], gram[-1, -1] = sums, sums, xp.sum(weights)
    return gram


@dataclass(frozen=True)
class DesignMatrix:
    """The matrix ``[matrix, 1] @ basis.T``, which is not formed unless asked.

    ``matrix`` is on the device, or it is SciPy's or in a file. A point has the shape
    (n_outputs, size), and changes the scores by ``point @ features.T``.
    """

    matrix: Any
    backend: Backend
    basis: Array | None = None
    intercept: bool = False

    @classmethod
    def of(cls, matrix: Any, backend: Backend, **layout: Any) -> Self:
        """Take a host matrix, without a copy where it is large."""
        if not (sparse.issparse(matrix) or isinstance(matrix, np.memmap)):
            large = matrix.size > SINGLE_PRECISION_ENTRIES
            matrix = backend.asarray(matrix, matrix.dtype.name if large else "float64")
        return cls(matrix, backend, **layout)

    @property
    def n_rows(self) -> int:
        """The number of rows."""
        return self.matrix.shape[0]

    @property
    def size(self) -> int:
        """The number of coordinates."""
        if self.basis is None:
            return self.matrix.shape[1] + self.intercept
        return self.basis.shape[0]

    @cached_property
    def is_sparse(self) -> bool:
        """Whether the matrix is SciPy's."""
        return sparse.issparse(self.matrix)

    @cached_property
    def dtype(self) -> str:
        """The precision of products."""
        return self.backend.float_type(self.matrix)

    def changes(self, point: Array) -> Iterator[tuple[slice, Array]]:
        """Yield each block's place, and the change of its scores."""
        weights = self._weights(point)
        for rows, block in self._blocks(point.shape[0]):
            yield rows, self._times(weights, block, point.dtype)

    def times(self, point: Array) -> Array:
        """Return the change of all scores, of shape (n_outputs, n_rows)."""
        parts = [change for _, change in self.changes(point)]
        return parts[0] if len(parts) == 1 else self.backend.xp.concat(parts, axis=1)

    def transposed_times(self, slopes: Array) -> Array:
        """Map a gradient in the scores, (n_outputs, n_rows), to one in the point."""
        blocks = self._blocks(slopes.shape[0])
        return self._in_basis(sum(self._gradient(slopes[:, r], X) for r, X in blocks))

    def total(
        self, point: Array, loss: Callable[[slice, Array], tuple[Array, Array]]
    ) -> tuple[float, Array]:
        """Sum a loss over the blocks, and its gradient, reading each block once.

        ``loss`` maps a block's place and change to its value and its gradient there.
        """
        weights, value, total = self._weights(point), 0.0, 0.0
        for rows, block in self._blocks(point.shape[0]):
            part, slopes = loss(rows, self._times(weights, block, point.dtype))
            value, total = value + part, total + self._gradient(slopes, block)
        return float(value), self._in_basis(total)

    def gram(self, weights: HostArray) -> Array:
        """Return ``features.T @ diag(weights) @ features``, in float64."""
        backend, blocks = self.backend, self._blocks(1)
        gram: Array = sum(gram_with_ones(X, weights[r], backend) for r, X in blocks)
        gram = gram if self.intercept else gram[:-1, :-1]
        return gram if self.basis is None else self.basis @ gram @ self.basis.T

    def rotated(self, rotation: Array | None) -> Self:
        """Return the same rows in the coordinates ``point @ rotation``."""
        if rotation is None:
            return self
        basis = rotation.T if self.basis is None else rotation.T @ self.basis
        return replace(self, basis=basis)

    def formed(self, dtype: str = "float64", unit: float = 1.0) -> Self:
        """Multiply the matrix out, and divide it by ``unit``."""
        backend, xp, basis = self.backend, self.backend.xp, self.basis
        if basis is None and self.is_sparse:
            return type(self)((self.matrix / unit).astype(dtype, copy=False), backend)
        if basis is not None and dtype == self.dtype:
            basis = backend.asarray(basis, dtype)
        parts, kind = [], getattr(xp, dtype)
        for _, block in self._blocks(self.size // 4):
            if basis is not None:
                block = self._times(basis, block, basis.dtype).T
            elif self.intercept:
                block = xp.concat([block, 1 + backend.zeros(block.shape[0], 1)], axis=1)
            # Flattening lays each row out in one piece, for products and taking rows.
            parts.append(xp.reshape(xp.astype(block / unit, kind, copy=False), (-1,)))
        matrix = xp.reshape(xp.concat(parts), (self.n_rows, self.size))
        return type(self)(matrix, backend)

    def subset(self, rows: HostArray) -> Self:
        """Return some of the rows, as they are."""
        backend, matrix = self.backend, self.matrix
        matrix = backend.take(matrix, rows) if backend.owns(matrix) else matrix[rows]
        return replace(self, matrix=matrix)

    def take(self, rows: HostArray) -> Self:
        """Return some of the rows, formed, in float64."""
        backend, matrix = self.backend, self.subset(rows).matrix
        matrix = matrix.astype(float) if self.is_sparse else backend.asarray(matrix)
        return replace(self, matrix=matrix).formed()

    def _blocks(self, n_outputs: int) -> Iterator[tuple[slice, Any]]:
        """Yield each block's place and rows, with room for so many scores a row."""
        if self.is_sparse:  # cutting would copy, and the entries are held anyway
            for rows in block_slices(self.n_rows, n_outputs):
                whole = rows.stop - rows.start == self.n_rows
                yield rows, self.matrix if whole else self.matrix[rows]
            return
        width = self.matrix.shape[1]
        # However many outputs there are, a block has rows enough to keep BLAS busy.
        for rows in block_slices(self.n_rows, max(width, min(4 * n_outputs, 2048))):
            yield rows, self.backend.asarray(self.matrix[rows, :], self.dtype)

    def _weights(self, point: Array) -> Array:
        weights = point if self.basis is None else point @ self.basis
        return self.backend.asarray(weights, self.dtype)

    def _times(self, weights: Array, block: Any, dtype: Any) -> Array:
        """Multiply weights, (n_outputs, n_columns), by a block: (n_outputs, n_rows)."""
        backend, width = self.backend, block.shape[1]
        if self.is_sparse:
            product = block @ backend.to_host(weights[:, :width]).T
            change = backend.asarray(np.ascontiguousarray(product.T), self.dtype)
        elif backend.name == "cpu" and 1 < weights.shape[0] < 64:
            # For few outputs OpenBLAS is twice as fast this way round.
            change = (block @ weights[:, :width].T.copy()).T.copy()
        else:
            change = weights[:, :width] @ block.T
        if self.intercept:
            change += weights[:, width:]
        return backend.xp.astype(change, dtype, copy=False)

    def _gradient(self, slopes: Array, block: Any) -> Array:
        """Map a gradient in a block's scores to one in the weights of its columns."""
        backend, xp = self.backend, self.backend.xp
        cast = backend.asarray(slopes, self.dtype)
        if self.is_sparse:
            product = np.ascontiguousarray((block.T @ backend.to_host(cast).T).T)
            total = backend.asarray(product, self.dtype)
        else:
            total = cast @ block
        if self.intercept:
            total = xp.concat([total, xp.sum(slopes, axis=1, keepdims=True)], axis=1)
        return xp.astype(total, slopes.dtype, copy=False)

    def _in_basis(self, total: Array) -> Array:
        return total if self.basis is None else total @ self.basis.T
