"""Rows as a linear map from a solver's coordinates to the change of their scores."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse

from skboost._llboost.arrays.backend import Array, Backend, HostArray, block_slices
from skboost._llboost.arrays.rows import count_entries

# Smaller matrices gain too little from float32 to give up digits for it.
SINGLE_PRECISION_ENTRIES = 2**18


@dataclass(frozen=True)
class Features:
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
        owner = self.backend.xp if self.backend.owns(self.matrix) else np
        return "float32" if self.matrix.dtype == owner.float32 else "float64"

    def changes(self, point: Array) -> Iterator[tuple[slice, Array]]:
        """Yield each block's place, and the change of its scores."""
        weights = self._weights(point)
        for rows, block in self._blocks(point.shape[0]):
            yield rows, self._times(weights, block, point.dtype)

    def times(self, point: Array) -> Array:
        """Return the change of all scores."""
        parts = [change for _, change in self.changes(point)]
        return parts[0] if len(parts) == 1 else self.backend.xp.concat(parts, axis=1)

    def transposed_times(self, forces: Array) -> Array:
        """Return ``forces @ features``."""
        blocks = self._blocks(forces.shape[0])
        return self._reduce(sum(self._pull(forces[:, r], block) for r, block in blocks))

    def total(
        self, point: Array, loss: Callable[[slice, Array], tuple[Array, Array]]
    ) -> tuple[float, Array]:
        """Sum a loss over the blocks, and its gradient, reading each block once.

        ``loss`` maps a block's place and change to its value and its gradient there.
        """
        weights, value, pull = self._weights(point), 0.0, 0.0
        for rows, block in self._blocks(point.shape[0]):
            part, forces = loss(rows, self._times(weights, block, point.dtype))
            value, pull = value + part, pull + self._pull(forces, block)
        return float(value), self._reduce(pull)

    def gram(self, weights: HostArray) -> Array:
        """Return ``features.T @ diag(weights) @ features``, in float64."""
        backend, xp, roots = self.backend, self.backend.xp, np.sqrt(weights)
        gram = sums = backend.zeros()
        for rows, block in self._blocks(1):
            if self.is_sparse:
                scaled = sparse.csr_array(block) * roots[rows, None]
                gram = gram + backend.asarray((scaled.T @ scaled).toarray())
                sums = sums + backend.asarray(roots[rows] @ scaled)
            else:
                scale = backend.asarray(roots[rows])
                scaled = block * scale[:, None]
                gram, sums = gram + scaled.T @ scaled, sums + scale @ scaled
        if self.intercept:
            last = xp.concat([sums, backend.asarray([weights.sum()])])
            gram = xp.concat([xp.concat([gram, sums[:, None]], axis=1), last[None, :]])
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
        return type(self)(
            xp.reshape(xp.concat(parts), (self.n_rows, self.size)), backend
        )

    def subset(self, rows: HostArray) -> Self:
        """Return some of the rows, as they are."""
        backend, matrix = self.backend, self.matrix
        if backend.owns(matrix):
            matrix = backend.xp.take(matrix, backend.asarray(rows, "int64"), axis=0)
        else:
            matrix = matrix[rows]
        return replace(self, matrix=matrix)

    def take(self, rows: HostArray) -> Self:
        """Return some of the rows, formed, in float64."""
        matrix = self.subset(rows).matrix
        matrix = (
            matrix.astype(float) if self.is_sparse else self.backend.asarray(matrix)
        )
        return replace(self, matrix=matrix).formed()

    def _blocks(self, n_outputs: int) -> Iterator[tuple[slice, Any]]:
        if self.is_sparse:  # cutting would copy, and the entries are held anyway
            for rows in block_slices(self.n_rows, n_outputs):
                whole = rows.stop - rows.start == self.n_rows
                yield rows, self.matrix if whole else self.matrix[rows]
            return
        width = count_entries(self.matrix) // max(1, self.n_rows)
        # However many outputs there are, a block has rows enough to keep BLAS busy.
        for rows in block_slices(self.n_rows, max(width, min(4 * n_outputs, 2048))):
            yield rows, self.backend.asarray(self.matrix[rows, :], self.dtype)

    def _weights(self, point: Array) -> Array:
        weights = point if self.basis is None else point @ self.basis
        return self.backend.asarray(weights, self.dtype)

    def _times(self, weights: Array, block: Any, dtype: Any) -> Array:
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

    def _pull(self, forces: Array, block: Any) -> Array:
        backend, xp = self.backend, self.backend.xp
        cast = backend.asarray(forces, self.dtype)
        if self.is_sparse:
            product = np.ascontiguousarray((block.T @ backend.to_host(cast).T).T)
            pull = backend.asarray(product, self.dtype)
        else:
            pull = cast @ block
        if self.intercept:
            pull = xp.concat([pull, xp.sum(forces, axis=1, keepdims=True)], axis=1)
        return xp.astype(pull, forces.dtype, copy=False)

    def _reduce(self, pull: Array) -> Array:
        return pull if self.basis is None else pull @ self.basis.T
