"""The rows in the coordinates of what is left to search, and the way back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from skboost._llboost.arrays.backend import Array, Backend, HostArray
from skboost._llboost.arrays.features import Features
from skboost._llboost.arrays.rows import Rows, stack_rows
from skboost._llboost.arrays.units import Units
from skboost._llboost.subspace.directions import Subspace
from skboost._llboost.subspace.search_space import (
    SearchSpace,
    complement,
    find_search_space,
)

# Up to this many rows or columns, a dense Gram matrix serves sparse rows best.
SMALL_SPARSE_SIDE = 512


@dataclass(frozen=True)
class Coordinates:
    """Each named matrix as features, and the map from a point to a perturbation."""

    features: dict[str, Features]
    lift: Callable[[Array], HostArray]
    size: int
    space: SearchSpace | None = None
    #: Whether a point is as long as its perturbation.
    keeps_norm: bool = False


@dataclass(frozen=True)
class Reduction:
    """Three ways to give the named ``matrices`` coordinates outside ``held``."""

    matrices: dict[str, Any]
    held: Subspace
    intercept: bool
    units: Units | None
    backend: Backend
    for_draws: bool

    def cheapest(self, *, iterative: bool) -> Coordinates:
        """Return coordinates for many protected rows, without copying them if possible.

        An ``iterative`` solver needs no Gram matrix.
        """
        shapes = [matrix.shape for matrix in self.matrices.values()]
        n_rows, width = sum(n for n, _ in shapes), shapes[0][1]
        large_sparse = sparse.issparse(self.matrices["protected"]) and (
            min(n_rows, width) > SMALL_SPARSE_SIDE
        )
        if large_sparse and iterative and self.held.basis.size == 0:
            return self.columns()
        return self.whole_complement() if n_rows > width else self.span()

    def span(self) -> Coordinates:
        """Use the span of the rows, which are formed in it."""
        backend, stack = self.backend, stack_rows(*self.matrices.values())
        rows = Rows(stack, backend, self.intercept, units=self.units)
        space, formed = find_search_space(rows, self.held, for_draws=self.for_draws)
        features, start = {}, 0
        for name, matrix in self.matrices.items():
            stop = start + matrix.shape[0]
            features[name], start = Features(formed[start:stop, :], backend), stop

        if "fixed" in features:
            features["fixed"] = self._without_rounding(
                features["fixed"], rows.precision
            )

        def lift(point: Array) -> HostArray:
            return self._restore(backend.to_host(space.lift(point)))

        return Coordinates(features, lift, space.size, space, self.units is None)

    def whole_complement(self) -> Coordinates:
        """Use every direction that is not held, and leave the rows as they are."""
        backend, basis = self.backend, None
        size = width = self.held.basis.matrix.shape[0]
        if self.held.basis.size or self.units is not None:
            width = self.matrices["protected"].shape[1] + self.intercept
            free = backend.to_host(complement(self.held, width, backend)).T
            basis, size = backend.asarray(self._restore(free)), len(free)
        elif any(map(sparse.issparse, self.matrices.values())):
            basis = backend.asarray(np.eye(size))  # which asks for a Gram matrix
        features = {
            name: Features.of(matrix, backend, basis=basis, intercept=self.intercept)
            for name, matrix in self.matrices.items()
        }

        def lift(point: Array) -> HostArray:
            return backend.to_host(point if basis is None else point @ basis)

        return Coordinates(features, lift, size)

    def columns(self) -> Coordinates:
        """Use the columns that are not zero, so that sparse rows stay sparse."""
        backend = self.backend
        formed = {
            name: Rows(
                sparse.csr_array(m), backend, self.intercept, units=self.units
            ).host()
            for name, m in self.matrices.items()
        }
        width = formed["protected"].shape[1]
        counts = sum(np.bincount(m.indices, minlength=width) for m in formed.values())
        used = np.flatnonzero(counts)
        features = {name: Features(m[:, used], backend) for name, m in formed.items()}

        def lift(point: Array) -> HostArray:
            perturbation = np.zeros((point.shape[0], width))
            perturbation[:, used] = backend.to_host(point)
            return self._restore(perturbation)

        return Coordinates(features, lift, len(used))

    def _without_rounding(self, fixed: Features, precision: float) -> Features:
        """Clear what rounding left of rows in the held span, or a step would use it."""
        backend, xp = self.backend, self.backend.xp
        whole = Rows(
            self.matrices["fixed"], backend, self.intercept, units=self.units
        ).host()
        noise = max(1e-9, 16 * precision) ** 2 * backend.asarray((whole**2).sum(axis=1))
        real = xp.sum(fixed.matrix**2, axis=1) > noise
        return Features(xp.where(real[:, None], fixed.matrix, 0.0), backend)

    def _restore(self, weights: HostArray) -> HostArray:
        return weights if self.units is None else self.units.restore(weights)
