"""The span of the protected rows, and what is left of its orthogonal complement.

The span comes from a singular value decomposition, by way of the Gram matrix where that
is accurate. Only the part of the complement that moves some new row is worth searching,
and a ``SearchSpace`` gives it orthonormal coordinates. ``solver`` and ``problem`` call
this. A vector is a row, of length n_features with any intercept's column, and *energy*
is a squared singular value.
"""

import math
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Self

import numpy as np

from skboost._llboost.linear.summary import Summary
from skboost._utils.backend import Array, Backend, HostArray
from skboost._utils.blocks import block_slices
from skboost._utils.containers import precision_of
from skboost._utils.design_matrix import ScaledRows, Units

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
    columns: ScaledRows | None = None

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
    rows = ScaledRows(summary.rows, backend, intercept, scale, units)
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


def _is_large_sparse(rows: ScaledRows) -> bool:
    return rows.is_sparse and math.prod(rows.shape) > DENSE_ENTRIES


def _factorise(rows: ScaledRows, precision: float, n_samples: int) -> Subspace:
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


def rounding_noise(rows: ScaledRows, precision: float, n_samples: int) -> float:
    """Return the singular value that rounding alone could give ``rows``."""
    # Rounding every entry moves a singular value by at most eps * |X|_F, and the
    # intercept's column is exact.
    stored = precision * np.linalg.norm(rows.lengths[: rows.matrix.shape[1]])
    length = math.sqrt(max(n_samples, rows.shape[1])) * np.linalg.norm(rows.lengths)
    return float(max(stored, 4 * precision_of(float) * length))


def _norm_along(rows: ScaledRows, directions: Array) -> float:
    """Return the Frobenius norm of ``rows @ directions``."""
    norm = rows.backend.xp.linalg.vector_norm
    parts = block_slices(directions.shape[1], rows.shape[0] // 4)
    return math.hypot(*(float(norm(rows.dot(directions[:, part]))) for part in parts))


def _triangle(rows: ScaledRows) -> Array:
    """Return R of ``rows = QR``, updating it with as many rows at a time as it has."""
    xp, width = rows.backend.xp, rows.shape[1]
    stack: list[Array] = []
    for _, block in rows.blocks():
        stack.append(block)
        if sum(part.shape[0] for part in stack) >= 2 * width:
            stack = [xp.linalg.qr(xp.concat(stack))[1]]
    return xp.linalg.qr(xp.concat(stack))[1]


@dataclass(frozen=True)
class SearchSpace:
    """The span of some rows once the protected subspace is removed from them.

    Solvers work in its orthonormal coordinates. Coordinates ``A`` of shape
    (n_outputs, size) stand for the perturbation ``lift(A)``, which has the same
    norm.
    """

    subspace: Subspace
    basis: Basis
    n_features: int

    @property
    def size(self) -> int:
        """The number of directions."""
        return self.basis.size

    def lift(self, coordinates: Array) -> Array:
        """Map rows of coordinates to feature space."""
        return self.subspace.remove_from(self.basis.combine(coordinates))

    def remove_from(self, vectors: Array) -> Array:
        """Project rows of feature space onto the complement of the search space."""
        allowed = self.subspace.remove_from(vectors)
        return vectors - self.lift(self.basis.coordinates(allowed))


def find_search_space(
    rows: ScaledRows, subspace: Subspace, for_draws: bool
) -> tuple[SearchSpace, Array]:
    """Return what a perturbation outside ``subspace`` can reach, and the rows in it.

    Only random draws need a basis that rounding has no say in.
    """
    n_rows, n_features = rows.shape
    if n_features - subspace.basis.size <= n_rows:
        basis, features = _reduce_by_columns(rows, subspace)
    else:
        basis, features = _reduce_by_rows(rows, subspace, for_draws)
    return SearchSpace(subspace, basis, n_features), features


def complement(subspace: Subspace, n_features: int, backend: Backend) -> Array:
    """Return orthonormal columns that span all that ``subspace`` leaves."""
    start = _fixed_gaussian((n_features - subspace.basis.size, n_features), backend)
    return _unique_q(subspace.remove_from(start).T, backend)


def standard_rotation(columns: Array, backend: Backend) -> Array:
    """Return R such that ``columns @ R`` depends only on the orthonormal columns' span.

    An eigensolver picks signs, and bases of repeated eigenvalues, by rounding. This
    takes that choice out of the random draws.
    """
    reference = _fixed_gaussian(columns.shape, backend)
    return _unique_q(columns.T @ reference, backend)


def _reduce_by_columns(rows: ScaledRows, subspace: Subspace) -> tuple[Basis, Array]:
    """Use a basis of the whole complement, which is no larger than ``rows``."""
    backend = rows.backend
    free = complement(subspace, rows.shape[1], backend)
    features = rows.dot(free)
    # If some of the rows use every direction, as is usual, then all of them do.
    for part in (features[: min(4 * features.shape[1], rows.shape[0]), :], features):
        _, used = _significant_eigenpairs(part.T @ part, rows, cancels=False)
        if used.shape[1] == free.shape[1]:
            break
    if used.shape[1] < free.shape[1]:
        used = used @ standard_rotation(used, backend)
        free, features = free @ used, features @ used
    return Basis(free), features


def _reduce_by_rows(
    rows: ScaledRows, subspace: Subspace, for_draws: bool
) -> tuple[Basis, Array]:
    """Use combinations of ``rows``, which are fewer than the free directions."""
    backend, columns = rows.backend, rows.transposed()
    free = (subspace.remove_from(block) for _, block in rows.blocks())
    gram = backend.xp.concat([columns.transposed_dot(block.T).T for block in free])
    energy, vectors = _significant_eigenpairs((gram + gram.T) / 2, rows, cancels=True)
    lengths = backend.xp.sqrt(energy)
    mixing, features = vectors / lengths, vectors * lengths
    if for_draws:
        rotation = standard_rotation(vectors, backend)
        mixing, features = mixing @ rotation, features @ rotation
    return Basis(mixing, columns), features


def _significant_eigenpairs(
    gram: Array, rows: ScaledRows, *, cancels: bool
) -> tuple[Array, Array]:
    """Drop what the projection left of ``rows`` by rounding alone.

    A solver would follow such a direction very far, and the protected rows, which
    carry the same rounding, would drift. ``cancels`` says that one factor of
    ``gram`` was not projected, so that it rounds on the scale of the whole rows.
    """
    if gram.shape[0] == 0:
        return rows.backend.zeros(0), gram
    energy, vectors = rows.backend.xp.linalg.eigh(gram)
    values = rows.backend.to_host(energy)
    stored = float(np.linalg.norm(rows.lengths[: rows.matrix.shape[1]]))
    whole = float(np.linalg.norm(rows.lengths))
    top = math.sqrt(max(values[-1], 0))
    input_noise = max(16 * rows.precision * stored, 1e-10 * whole)
    gram_noise = 1e-13 * top * (whole if cancels else top)
    first = int(np.sum(values <= max(input_noise**2, gram_noise)))
    return energy[first:], vectors[:, first:]


def _fixed_gaussian(shape: tuple[int, int], backend: Backend) -> Array:
    """Return a matrix in general position: the same on every call and device."""
    return backend.asarray(np.random.default_rng(0).standard_normal(shape))


def _unique_q(columns: Array, backend: Backend) -> Array:
    """Return the one Q of ``columns = QR`` whose R has a positive diagonal."""
    if columns.shape[1] == 0:
        return columns
    q, r = backend.xp.linalg.qr(columns)
    return q * backend.xp.sign(backend.xp.linalg.diagonal(r))
