"""The directions in which a perturbation is allowed, and moves some row."""

import math
from dataclasses import dataclass

import numpy as np

from skboost._llboost.arrays.backend import Array, Backend
from skboost._llboost.arrays.rows import Rows
from skboost._llboost.subspace.directions import Basis, Subspace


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
    rows: Rows, subspace: Subspace, *, for_draws: bool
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
    return _orthonormalise(subspace.remove_from(start).T, backend)


def standard_rotation(columns: Array, backend: Backend) -> Array:
    """Return R such that ``columns @ R`` depends only on the orthonormal columns' span.

    An eigensolver picks signs, and bases of repeated eigenvalues, by rounding. This
    takes that choice out of the random draws.
    """
    reference = _fixed_gaussian(columns.shape, backend)
    return _orthonormalise(columns.T @ reference, backend)


def _reduce_by_columns(rows: Rows, subspace: Subspace) -> tuple[Basis, Array]:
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
    rows: Rows, subspace: Subspace, for_draws: bool
) -> tuple[Basis, Array]:
    """Use combinations of ``rows``, which are fewer than the free directions."""
    backend, columns = rows.backend, rows.transposed()
    kernel = backend.xp.concat(
        [
            columns.transposed_dot(subspace.remove_from(block).T).T
            for _, block in rows.blocks()
        ]
    )
    energy, vectors = _significant_eigenpairs(
        (kernel + kernel.T) / 2, rows, cancels=True
    )
    lengths = backend.xp.sqrt(energy)
    mixing, features = vectors / lengths, vectors * lengths
    if for_draws:
        rotation = standard_rotation(vectors, backend)
        mixing, features = mixing @ rotation, features @ rotation
    return Basis(mixing, columns), features


def _significant_eigenpairs(
    gram: Array, rows: Rows, *, cancels: bool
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


def _orthonormalise(columns: Array, backend: Backend) -> Array:
    """Return the one Q of ``columns = QR`` whose R has a positive diagonal."""
    if columns.shape[1] == 0:
        return columns
    q, r = backend.xp.linalg.qr(columns)
    return q * backend.xp.sign(backend.xp.linalg.diagonal(r))
