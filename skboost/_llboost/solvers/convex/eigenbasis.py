"""Coordinates in which a weighted Gram matrix is diagonal."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from skboost._llboost.arrays.backend import Array, HostArray
from skboost._llboost.arrays.features import Features


@dataclass(frozen=True)
class Eigenbasis:
    """The eigenvalues and eigenvectors of the sum of some ``grams``.

    Sparse rows with no basis are too wide for that. They keep their own coordinates,
    with the diagonal as ``energy``, and have no ``rotation`` and no ``grams``.
    """

    energy: Array
    rotation: Array | None
    grams: list[Array]
    largest: float

    def rotate(self, coordinates: Array) -> Array:
        """Map a point from the problem's coordinates to these."""
        return coordinates if self.rotation is None else coordinates @ self.rotation

    def restore(self, point: Array) -> Array:
        """Map a point back."""
        return point if self.rotation is None else point @ self.rotation.T


def find_eigenbasis(parts: Sequence[tuple[Features, HostArray]]) -> Eigenbasis:
    """Diagonalise the summed Gram matrices of some weighted rows."""
    first = parts[0][0]
    backend, xp = first.backend, first.backend.xp
    if first.is_sparse and first.basis is None:
        energy = sum(weights @ rows.matrix.power(2) for rows, weights in parts)
        # Sparse rows are seldom negative, so their mean is near the leading direction.
        mean = sum(weights @ rows.matrix for rows, weights in parts)
        along = sum(weights @ (rows.matrix @ mean) ** 2 for rows, weights in parts)
        largest = max(np.max(energy), along / (np.sum(mean**2) or 1.0))
        return Eigenbasis(backend.asarray(energy), None, [], float(largest))
    grams = [rows.gram(weights) for rows, weights in parts]
    energy, rotation = xp.linalg.eigh(sum(grams))
    return Eigenbasis(xp.abs(energy), rotation, grams, float(energy[-1]))
