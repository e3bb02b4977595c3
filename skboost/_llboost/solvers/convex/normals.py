"""The left sides of some inequalities, as a linear map from a point.

Each is a row of features, added for the output ``up`` and taken off for ``down``.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from skboost._llboost.arrays.backend import Array, HostArray
from skboost._llboost.arrays.features import Features


class Normals:
    """Multiplies every row with every output, which is fastest while those are few."""

    def __init__(
        self, features: Features, up: HostArray, down: HostArray, n_outputs: int
    ) -> None:
        self.features, self.backend = features, features.backend
        outputs = np.arange(n_outputs)[:, None]
        self._signs = self.backend.asarray(1.0 * (outputs == up) - (outputs == down))

    def kernel(self, diagonal: Array) -> Any:
        """Return their products with each other in this metric, on the host."""
        backend, matrix, signs = self.backend, self.features.matrix, self._signs
        if self.features.is_sparse:
            scaled = sparse.csr_array(matrix * np.sqrt(backend.to_host(diagonal)))
            return (scaled @ scaled.T).toarray() * backend.to_host(signs.T @ signs)
        scaled = matrix * backend.xp.sqrt(diagonal)
        return backend.to_host((scaled @ scaled.T) * (signs.T @ signs))

    def values(self, points: Array) -> Array:
        """Map a stack of points, (n_points, n_outputs, size), to (n_points, n_rows)."""
        xp, (*stack, size) = self.backend.xp, points.shape
        parts = [
            xp.sum(xp.reshape(change, (*stack, -1)) * self._signs[:, rows], axis=1)
            for rows, change in self.features.changes(xp.reshape(points, (-1, size)))
        ]
        return xp.concat(parts, axis=1)

    def combine(self, weights: HostArray) -> Array:
        """Return their weighted sum, in the shape of a point."""
        forces = self._signs * self.backend.asarray(weights)
        return self.features.transposed_times(forces)


class NormalsByOutput(Normals):
    """Multiplies each output with the few dense rows that concern it."""

    def __init__(
        self, features: Features, up: HostArray, down: HostArray, n_outputs: int
    ) -> None:
        self.features, self.backend = features, features.backend
        ends, n_rows = np.r_[up, down], len(up)
        # The ends that are outputs, in their order. The others follow.
        order = np.argsort(np.where(ends < 0, n_outputs, ends), kind="stable")
        self._rows, self._signs = order % n_rows, np.where(order < n_rows, 1.0, -1.0)
        self._outputs, counts = np.unique(ends[ends >= 0], return_counts=True)
        self._stops, self._n_outputs = np.cumsum(counts).tolist(), n_outputs
        self._back = self.backend.asarray(np.argsort(order), "int64")

    def kernel(self, diagonal: Array) -> Any:
        backend, xp = self.backend, self.backend.xp
        roots, products, signs, places = xp.sqrt(diagonal), [], [], []
        for _, ends, matrix in self._by_output():
            matrix *= roots
            products.append(xp.reshape(matrix @ matrix.T, (-1,)))
            rows, sign = self._rows[ends], self._signs[ends]
            signs.append(np.outer(sign, sign).ravel())
            places.append([np.repeat(rows, len(rows)), np.tile(rows, len(rows))])
        values = backend.to_host(xp.concat(products)) * np.concatenate(signs)
        shape = self.features.n_rows, self.features.n_rows
        return sparse.csr_array((values, tuple(np.hstack(places))), shape)

    def values(self, points: Array) -> Array:
        xp, n_rows = self.backend.xp, self.features.n_rows
        parts = [points[:, each, :] @ rows.T for each, _, rows in self._by_output()]
        parts.append(self.backend.zeros(points.shape[0], 2 * n_rows - self._stops[-1]))
        ends = xp.take(xp.concat(parts, axis=1), self._back, axis=1)
        return ends[:, :n_rows] - ends[:, n_rows:]

    def combine(self, weights: HostArray) -> Array:
        total = self.backend.zeros(self._n_outputs, self.features.size)
        forces = self.backend.asarray(self._signs * weights[self._rows])
        for output, ends, matrix in self._by_output():
            total[output, :] = forces[ends] @ matrix
        return total

    def _by_output(self) -> Iterator[tuple[int, slice, Array]]:
        """Yield each output, its place among the ends, and a copy of its rows."""
        xp, matrix = self.backend.xp, self.features.matrix
        members, start = self.backend.asarray(self._rows, "int64"), 0
        for output, stop in zip(self._outputs.tolist(), self._stops, strict=True):
            ends, start = slice(start, stop), stop
            yield output, ends, xp.take(matrix, members[ends], axis=0)
