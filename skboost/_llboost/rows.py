"""A dense or sparse matrix on the host that multiplies arrays on a device."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse

from skboost._llboost.device import Array, Backend, HostArray, block_slices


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
        return float(np.finfo(self.matrix.dtype).eps)

    def host(self, rows: slice = slice(None), dtype: str = "float64") -> Any:
        """Form some rows on the host, sparse if the matrix is."""
        part = self.matrix[rows]
        if self.intercept:
            stack = sparse.hstack if self.is_sparse else np.hstack
            part = stack([part, np.ones((part.shape[0], 1), dtype)])
        if self.is_sparse:
            part = sparse.csr_array(part, dtype=dtype)
        return part if self.scale is None else part * self.scale[rows, None]

    def blocks(self, dtype: str = "float64") -> Iterator[tuple[slice, Array]]:
        """Yield each block's place, and its rows as a dense array on the device."""
        for rows in block_slices(*self.shape):
            part = self.host(rows, dtype)
            part = part.toarray() if self.is_sparse else part
            yield rows, self.backend.asarray(part, dtype)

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

    def gram(self, dtype: str = "float64") -> Array:
        """Return ``self.T @ self`` in float64, from dense products in ``dtype``."""
        if self.is_sparse:
            matrix = self.host()
            return self.backend.asarray((matrix.T @ matrix).toarray())
        xp = self.backend.xp
        products = (block.T @ block for _, block in self.blocks(dtype))
        return sum(xp.astype(product, xp.float64) for product in products)


def stack_rows(top: Any, bottom: Any) -> Any:
    """Stack two host matrices, as a sparse one if either is."""
    if sparse.issparse(top) or sparse.issparse(bottom):
        return sparse.vstack([sparse.csr_array(top), sparse.csr_array(bottom)], "csr")
    return np.vstack([top, bottom])
