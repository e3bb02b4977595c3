"""A dense or sparse matrix on the host that multiplies arrays on a device."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse

from skboost._llboost.device import Array, Backend, HostArray, block_slices

# What check_array makes of features.
FEATURE_FORMAT: dict[str, Any] = {
    "accept_sparse": "csr",
    "dtype": [np.float64, np.float32],
}


@dataclass(frozen=True)
class Rows:
    """The float64 matrix ``scale[:, None] * [matrix, 1]``, formed a block at a time.

    Dense blocks go to the device. Sparse products stay with SciPy, on the host.
    """

    matrix: Any
    backend: Backend
    intercept: bool = False
    scale: HostArray | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """The number of rows, and of columns with the intercept's."""
        return self.matrix.shape[0], self.matrix.shape[1] + self.intercept

    @property
    def is_sparse(self) -> bool:
        """Whether the matrix is SciPy's."""
        return sparse.issparse(self.matrix)

    @property
    def precision(self) -> float:
        """The relative rounding error that the stored entries carry."""
        return precision_of(self.matrix.dtype)

    def host(self, rows: slice = slice(None)) -> Any:
        """Form some rows on the host, sparse if the matrix is."""
        part = self.matrix[rows]
        if self.intercept:
            stack = sparse.hstack if self.is_sparse else np.hstack
            part = stack([part, np.ones((part.shape[0], 1))])
        if self.is_sparse:
            part = sparse.csr_array(part, dtype=np.float64)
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


def precision_of(dtype: Any) -> float:
    """Return the relative rounding of a type, once in ``FEATURE_FORMAT``."""
    return float(np.finfo(np.float32 if dtype == np.float32 else np.float64).eps)


def count_entries(matrix: Any) -> int:
    """Count the entries that a dense or sparse matrix stores."""
    return matrix.nnz if sparse.issparse(matrix) else math.prod(matrix.shape)


def stack_rows(top: Any, bottom: Any) -> Any:
    """Stack two host matrices, as a sparse one if either is."""
    if sparse.issparse(top) or sparse.issparse(bottom):
        return sparse.vstack([sparse.csr_array(top), sparse.csr_array(bottom)], "csr")
    return np.vstack([top, bottom])
