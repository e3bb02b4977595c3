"""The directions that the protected rows occupy, which a perturbation must avoid."""

import math
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Self

import numpy as np

from skboost._llboost.arrays.backend import Array, Backend, HostArray, block_slices
from skboost._llboost.arrays.rows import Rows, precision_of
from skboost._llboost.arrays.units import Units
from skboost._llboost.subspace.summary import Summary

# A Gram matrix squares the condition number. Its eigenvectors are good enough for
# the guarantee only down to this ratio of singular values.
GRAM_RESOLUTION = 3e-5
# A sparse matrix with more entries than this is never made dense as a whole.
DENSE_ENTRIES = 2**24
# Columns this many times longer than others may hide them in their own rounding.
UNEVEN = 100


@dataclass(frozen=True)
class Basis:
    """Orthonormal columns: ``matrix``, or ``columns @ matrix`` left unformed."""

    matrix: Array
    columns: Rows | None = None

    @property
    def size(self) -> int:
        """The number of directions."""
        return self.matrix.shape[1]

    def coordinates(self, vectors: Array) -> Array:
        """Map rows of feature space to their coordinates in the basis."""
        if self.columns is not None:
            vectors = self.columns.transposed_dot(vectors.T).T
        return vectors @ self.matrix

    def combine(self, coordinates: Array) -> Array:
        """Map rows of coordinates to feature space."""
        vectors = coordinates @ self.matrix.T
        return vectors if self.columns is None else self.columns.dot(vectors.T).T


@dataclass(frozen=True)
class Subspace:
    """The leading right singular vectors of the protected rows.

    ``exact`` says that they span those rows, up to the rounding of the input.
    """

    basis: Basis
    spectrum: HostArray
    exact: bool

    def leading(self, rank: float | None) -> Self:
        """Keep the directions that ``rank`` asks for."""
        held = count_directions(self.spectrum, rank)
        if held == self.basis.size:
            return self
        basis = replace(self.basis, matrix=self.basis.matrix[:, :held])
        return replace(self, basis=basis, exact=False)

    def in_units(self, units: Units, backend: Backend) -> Self:
        """Return the same directions among rows that are converted to ``units``."""
        eye = backend.asarray(np.eye(self.basis.size))
        directions = units.convert(backend.to_host(self.basis.combine(eye)))
        return replace(self, basis=Basis(orthonormalise(directions.T, backend)))

    def remove_from(self, vectors: Array) -> Array:
        """Project rows onto the orthogonal complement."""
        # The second pass removes what rounding left of a large parallel part.
        for _ in range(2):
            vectors = vectors - self.basis.combine(self.basis.coordinates(vectors))
        return vectors


def count_directions(spectrum: HostArray, rank: float | None) -> int:
    """Count the directions that ``rank`` asks for: all, a number or an energy share."""
    if rank is None or len(spectrum) == 0:
        return len(spectrum)
    if isinstance(rank, Integral):
        return min(int(rank), len(spectrum))
    energy = np.cumsum(spectrum**2)
    return int(np.searchsorted(energy, rank * energy[-1])) + 1


def empty_subspace(n_features: int, backend: Backend) -> Subspace:
    """Return the subspace that holds no direction."""
    return Subspace(Basis(backend.zeros(n_features, 0)), np.zeros(0), exact=False)


def find_subspace(
    summary: Summary, backend: Backend, intercept: bool, units: Units | None = None
) -> Subspace:
    """Return all the directions of the summarised rows that lie above their rounding.

    Each column rounds on its own scale, so their number is judged on equal columns.
    """
    scale = None if (summary.weights == 1).all() else np.sqrt(summary.weights)
    rows = Rows(summary.rows, backend, intercept, scale, units)
    subspace = _factorise(rows, summary.precision, summary.n_samples)
    lengths = rows.lengths[rows.lengths > 0]
    complete = subspace.basis.size == min(rows.shape[0], len(lengths))
    if complete or lengths.max() < UNEVEN * lengths.min():
        return subspace
    if _is_large_sparse(rows):  # no basis of it can be formed, so hold all there is
        return _factorise(rows, precision_of(float), summary.n_samples)
    lengths = np.where(rows.lengths > 0, rows.lengths, 1.0)
    units = units or Units(np.ones_like(lengths), np.zeros_like(lengths))
    equal = replace(rows, units=replace(units, scale=units.scale * lengths))
    basis = _factorise(equal, summary.precision, summary.n_samples).basis
    if basis.size <= subspace.basis.size:
        return subspace
    span = orthonormalise(backend.to_host(basis.matrix) * lengths[:, None], backend)
    _, values, right = backend.xp.linalg.svd(rows.dot(span), full_matrices=False)
    return Subspace(Basis(span @ right.T), backend.to_host(values), exact=True)


def orthonormalise(columns: HostArray, backend: Backend) -> Array:
    """Return a basis of columns whose rows may differ in size by many orders."""
    # Householder's QR is accurate for each row if the largest come first.
    order = np.argsort(-np.linalg.norm(columns, axis=1))
    return backend.asarray(np.linalg.qr(columns[order])[0][np.argsort(order)])


def _is_large_sparse(rows: Rows) -> bool:
    return rows.is_sparse and math.prod(rows.shape) > DENSE_ENTRIES


def _factorise(rows: Rows, precision: float, n_samples: int) -> Subspace:
    """Factorise ``rows`` by their Gram matrix where that is accurate, else by QR.

    They stand for ``n_samples`` rows whose entries were rounded to ``precision``.
    """
    backend, xp = rows.backend, rows.backend.xp
    wide = rows.shape[0] < rows.shape[1]
    tall = rows.transposed() if wide else rows
    # Only a large sparse matrix keeps its basis as combinations of its own rows.
    implicit = _is_large_sparse(rows)

    energy, vectors = xp.linalg.eigh(tall.gram())
    spectrum = np.sqrt(np.maximum(backend.to_host(energy)[::-1], 0))
    vectors = xp.flip(vectors, axis=1)
    noise = rounding_noise(rows, precision, n_samples)
    rank = int(np.sum(spectrum > max(GRAM_RESOLUTION * spectrum[0], noise)))
    if _norm_along(tall, vectors[:, rank:]) > noise:
        if wide and not implicit:
            # Directions rebuilt from the rows would lose their orthogonality.
            whole = xp.concat([block for _, block in tall.blocks()])
            vectors, values, _ = xp.linalg.svd(whole, full_matrices=False)
            wide = False
        else:
            _, values, right = xp.linalg.svd(_triangle(tall), full_matrices=False)
            vectors = right.T
        spectrum = backend.to_host(values)
        rank = int(np.sum(spectrum > noise))

    vectors = xp.asarray(vectors[:, :rank], copy=True)  # contiguous, for BLAS
    if wide:
        vectors = vectors / backend.asarray(spectrum[:rank])
        basis = Basis(vectors, tall) if implicit else Basis(tall.dot(vectors))
    else:
        basis = Basis(vectors)
    return Subspace(basis, spectrum[:rank], exact=True)


def rounding_noise(rows: Rows, precision: float, n_samples: int) -> float:
    """Return the singular value that rounding alone could give ``rows``."""
    # Rounding every entry moves a singular value by at most eps * |X|_F, and the
    # intercept's column is exact.
    stored = precision * np.linalg.norm(rows.lengths[: rows.matrix.shape[1]])
    length = math.sqrt(max(n_samples, rows.shape[1])) * np.linalg.norm(rows.lengths)
    return float(max(stored, 4 * precision_of(float) * length))


def _norm_along(rows: Rows, directions: Array) -> float:
    """Return the Frobenius norm of ``rows @ directions``."""
    norm = rows.backend.xp.linalg.vector_norm
    parts = block_slices(directions.shape[1], rows.shape[0] // 4)
    return math.hypot(*(float(norm(rows.dot(directions[:, part]))) for part in parts))


def _triangle(rows: Rows) -> Array:
    """Return R of ``rows = QR``, updating it with as many rows at a time as it has."""
    xp, width = rows.backend.xp, rows.shape[1]
    stack: list[Array] = []
    for _, block in rows.blocks():
        stack.append(block)
        if sum(part.shape[0] for part in stack) >= 2 * width:
            stack = [xp.linalg.qr(xp.concat(stack))[1]]
    return xp.linalg.qr(xp.concat(stack))[1]
