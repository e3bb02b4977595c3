"""Orthonormal functions of a kernel's space that avoid the protected points."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import TypeAlias

import numpy as np
from scipy import linalg

from skboost._llboost.arrays.backend import HostArray, block_slices
from skboost._llboost.subspace.directions import count_directions

Kernel: TypeAlias = Callable[[HostArray, HostArray], HostArray]

# As shares of the kernel's diagonal. A protected point with less left of it than the
# first is a copy of others, and a direction with less than the second is rounding.
COPY, ROUNDING = 1e-14, 1e-9


@dataclass(frozen=True)
class KernelBasis:
    """The functions ``kernel(x, points) @ mixing``.

    They avoid ``n_held`` directions, which if ``exact`` span the protected points.
    """

    kernel: Kernel
    points: HostArray
    mixing: HostArray
    n_held: int = 0
    exact: bool = False

    def __call__(self, points: HostArray) -> HostArray:
        """Return each function's value at these points."""
        values = np.empty((len(points), self.mixing.shape[1]))
        for rows in block_slices(len(points), len(self.points) // 4):
            values[rows] = self.kernel(points[rows], self.points) @ self.mixing
        return values


def free_basis(kernel: Kernel, points: HostArray) -> KernelBasis:
    """Span the kernels around these points."""
    gram = kernel(points, points)
    return KernelBasis(kernel, points, _whiten(gram, gram.diagonal().max()))


def most_exposed(
    kernel: Kernel, protected: HostArray, new: HostArray, most: int
) -> HostArray:
    """Pick the protected points that a correction most needs, to stay off them all.

    This is a Cholesky factorisation whose pivot is the point that has most in common
    with the ``new`` ones, beyond what the points so far explain.
    """
    if len(protected) <= most:
        return protected
    gram, shared = kernel(protected, protected), kernel(protected, new)
    left, floor = gram.diagonal().copy(), ROUNDING * gram.diagonal().max()
    factor, picked = np.zeros((most, len(protected))), []
    for step in range(most):
        if left.max() <= floor:
            break
        exposure = np.vecdot(shared, shared) / np.maximum(left, floor)
        picked.append(pivot := np.where(left > floor, exposure, -1).argmax())
        root = np.sqrt(left[pivot])
        factor[step] = (gram[pivot] - factor[:step, pivot] @ factor[:step]) / root
        shared -= np.outer(factor[step], shared[pivot] / root)
        left -= factor[step] ** 2
    return protected[picked]


def held_basis(
    kernel: Kernel, protected: HostArray, new: HostArray, rank: float | None
) -> KernelBasis:
    """Span what is left of the kernels around ``new`` outside the protected ones.

    ``rank`` holds only the leading directions of the protected points' kernel matrix.
    """
    gram, own = kernel(protected, protected), kernel(new, new)
    size = max(gram.diagonal().max(), own.diagonal().max())
    if rank is not None and not (isinstance(rank, Integral) and rank >= len(gram)):
        half = _leading(gram, rank, size)
        seen = half.T @ kernel(protected, new)
        shadows, exact = half @ seen, False
    else:
        # Pivoting leaves out copies, which would make the matrix singular.
        factor, order, n_held, _ = linalg.lapack.dpstrf(
            gram.T, COPY * size, overwrite_a=1
        )
        protected, cross = (
            protected[order[:n_held] - 1],
            np.zeros((len(gram), len(new))),
        )
        cross[:n_held] = kernel(protected, new)
        # Unit rows in place of the rest spare a copy of the largest array here.
        factor[:, n_held:] = 0
        np.fill_diagonal(factor[n_held:, n_held:], 1)
        seen = linalg.solve_triangular(factor, cross, trans="T", check_finite=False)
        shadows = linalg.solve_triangular(factor, seen, check_finite=False)[:n_held]
        seen, exact = seen[:n_held], True
    mixing = _whiten(own - seen.T @ seen, size)
    points, mixing = np.vstack([new, protected]), np.vstack([mixing, -shadows @ mixing])
    return KernelBasis(kernel, points, mixing, len(seen), exact)


def _whiten(gram: HostArray, size: float) -> HostArray:
    energy, vectors = np.linalg.eigh(gram)
    real = energy > ROUNDING * size
    return vectors[:, real] / np.sqrt(energy[real])


def _leading(gram: HostArray, rank: float, size: float) -> HostArray:
    """Return H such that ``H @ H.T`` inverts ``gram`` along its leading directions."""
    if not isinstance(rank, Integral):
        rank = count_directions(np.sqrt(np.abs(linalg.eigvalsh(gram)[::-1])), rank)
    if rank == 0:
        return np.zeros((len(gram), 0))
    top = len(gram) - int(rank), len(gram) - 1
    energy, vectors = linalg.eigh(gram.T, subset_by_index=top, overwrite_a=True)
    real = energy > ROUNDING * size
    return vectors[:, real] / np.sqrt(energy[real])
