"""A dense or sparse matrix on the host that multiplies arrays on a device."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse

from skboost._llboost.arrays.backend import Array, Backend, HostArray, block_slices
from skboost._llboost.arrays.units import Units

# What check_array makes of features.
FEATURE_FORMAT: dict[str, Any] = {
    "accept_sparse": "csr",
    "dtype": [np.float64, np.float32],
}


@dataclass(frozen=True)
class Rows:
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


def times_weights(rows: Any, coef: Any) -> HostArray:
    """Return ``rows @ coef.T``, with no float64 copy of large float32 weights."""
    blocks = list(block_slices(coef.shape[0], math.prod(coef.shape[1:])))
    if coef.ndim == 1 or len(blocks) == 1 or coef.dtype in (rows.dtype, np.float64):
        return rows @ coef.T
    return np.hstack([rows @ coef[some].astype(np.float64).T for some in blocks])


def precision_of(dtype: Any) -> float:
    """Return the relative rounding of a type, once in ``FEATURE_FORMAT``."""
    return float(np.finfo(np.float32 if dtype == np.float32 else np.float64).eps)


def count_entries(matrix: Any) -> int:
    """Count the entries that a dense or sparse matrix stores."""
    return matrix.nnz if sparse.issparse(matrix) else math.prod(matrix.shape)


def stack_rows(*parts: Any) -> Any:
    """Stack host matrices, as a sparse one if any is."""
    if any(map(sparse.issparse, parts)):
        return sparse.vstack(list(map(sparse.csr_array, parts)), "csr")
    return np.vstack(parts) if len(parts) > 1 else parts[0]


def row_blocks(matrix: Any, n_outputs: int = 1) -> Iterator[slice]:
    """Cut a dense or sparse matrix into blocks that leave room for their outputs."""
    n_rows = matrix.shape[0]
    return block_slices(n_rows, max(n_outputs, count_entries(matrix) // n_rows))


def is_mapped(X: Any) -> bool:
    """Tell whether ``X`` is a matrix of numbers in a file, to be read in blocks."""
    return isinstance(X, np.memmap) and X.ndim == 2 and X.dtype.kind in "biuf"


def column_range(matrix: Any) -> tuple[HostArray, HostArray]:
    """Return each column's least and greatest entry."""
    ends = matrix.min(axis=0), matrix.max(axis=0)
    low, high = (end.toarray() if sparse.issparse(end) else end for end in ends)
    return np.ravel(low).astype(np.float64), np.ravel(high).astype(np.float64)
