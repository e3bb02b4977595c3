"""Quadratic objectives, which are diagonal in the eigenbasis of a Gram matrix.

Squared error is one. Its ridge path and its leave-one-group-out errors have closed
forms. The best point under constraints is a projection of the free minimum.
``search`` calls this. An eigenvalue is called *energy*.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from skboost._llboost.linear.convex.lbfgs import InverseHessian
from skboost._llboost.linear.convex.projection import Projection
from skboost._llboost.linear.problem import (
    ConstrainedRows,
    Problem,
    RowSet,
)
from skboost._utils.backend import Array, Backend, HostArray
from skboost._utils.blocks import block_slices
from skboost._utils.design_matrix import DesignMatrix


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


def find_eigenbasis(parts: Sequence[tuple[DesignMatrix, HostArray]]) -> Eigenbasis:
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


@dataclass(frozen=True)
class PathPoint:
    """A penalty, its minimiser, and each new row's scores when it is held out."""

    penalty: float
    coordinates: Array
    held_out: Array


class Minimiser(ABC):
    """Minimises a convex objective plus ``penalty / 2`` times the squared norm."""

    eigenbasis: Eigenbasis
    #: The relative error of ``minimise``.
    accuracy: float
    #: That of the last point returned.
    penalty = 0.0
    n_steps = 0
    converged = True

    @abstractmethod
    def minimise(self, penalty: float) -> Array:
        """Return the minimiser under the constraints: (n_outputs, size)."""


def rotated_sets(sets: Sequence[RowSet | None], eigenbasis: Eigenbasis) -> list[RowSet]:
    """Return those that are there, in the eigenbasis's coordinates."""
    return [
        replace(rows, features=rows.features.rotated(eigenbasis.rotation))
        for rows in sets
        if rows is not None
    ]


class Quadratic(Minimiser):
    """Minimises ``energy * point**2 / 2 - linear * point``, in an eigenbasis."""

    accuracy = 1e-7

    def __init__(
        self,
        eigenbasis: Eigenbasis,
        energy: Array,
        linear: Array,
        sets: Sequence[RowSet | None],
        backend: Backend,
    ) -> None:
        self.eigenbasis, self.backend = eigenbasis, backend
        self.energy, self.linear = energy, linear
        self.project = Projection(rotated_sets(sets, eigenbasis), backend)

    def minimise(self, penalty: float) -> Array:
        hessian = InverseHessian(self.energy, self.backend)
        hessian.set_penalty(penalty)
        self.penalty, self.n_steps = penalty, self.n_steps + 1
        nearest = self.project(hessian.times(self.linear), hessian)
        return self.eigenbasis.restore(nearest)

    def constrain(self, rows: ConstrainedRows) -> None:
        """Keep the constraints of these rows too, from now on."""
        self.project.add(*rotated_sets([rows], self.eigenbasis))


class LeastSquares(Quadratic):
    """Minimises the squared error of new rows plus the squared drift of protected."""

    accuracy = 1e-9

    def __init__(self, problem: Problem) -> None:
        backend, new, protected = problem.backend, problem.new, problem.protected
        parts = [(rows.features, rows.weights) for rows in (new, protected) if rows]
        self.problem = self.held_out = problem
        eigenbasis = find_eigenbasis(parts)
        self._features = new.features.rotated(eigenbasis.rotation).formed().matrix
        self._errors = backend.asarray(new.scores - new.targets)
        self._weights = backend.asarray(new.weights)
        # Protected rows start with no error, so they count only in the Gram matrix.
        linear = -(self._errors * self._weights) @ self._features
        super().__init__(eigenbasis, eigenbasis.energy, linear, [protected], backend)

    def polish(self, step: PathPoint) -> Array:
        """Return the minimiser for a step of the path."""
        return self.minimise(step.penalty)

    def second_order(self) -> Quadratic:
        """Return the objective, which is its own second order."""
        return self

    def path(self) -> Iterator[PathPoint]:
        """Yield falling penalties, solved with no constraint."""
        backend, xp, energy = self.backend, self.backend.xp, self.energy
        roots, largest = xp.sqrt(self._weights), self.eigenbasis.largest
        scaled, groups = self._features * roots[:, None], self.problem.new.groups
        # Groups of one size are held out side by side.
        sizes = np.bincount(groups)[groups]
        order = np.lexsort([groups, sizes])
        batches = [
            backend.asarray(order[sizes[order] == size].reshape(-1, size), "int64")
            for size in np.unique(sizes)
        ]
        blocks = [_gather(scaled, rows, xp) for rows in batches]
        back = backend.asarray(np.argsort(order), "int64")
        targets = backend.asarray(self.problem.new.targets)
        least = max(float(energy[0]) / 100, 1e-10 * largest)
        penalties = 10 ** np.arange(np.log10(30 * largest), np.log10(least), -0.25)
        # So are the penalties of a small problem.
        for some in block_slices(len(penalties), 4 * (scaled.size + targets.size)):
            inverse = 1 / (energy + backend.asarray(penalties[some, None, None]))
            points = self.linear * inverse
            errors = (self._errors + backend.times(points, self._features.T)) * roots
            parts = [
                self._held_out(block, inverse, _gather(errors.mT, rows, xp))
                for block, rows in zip(blocks, batches, strict=True)
            ]
            errors = xp.take(xp.concat(parts, axis=1), back, axis=1).mT / roots
            for i, penalty in enumerate(penalties[some].tolist()):
                point = self.eigenbasis.restore(points[i, ...])
                yield PathPoint(penalty, point, targets + errors[i, ...])

    def _held_out(self, rows: Array, inverse: Array, errors: Array) -> Array:
        """Return the errors that each group would have, had it been left out.

        The shapes are (n_groups, n_rows, size), (n_penalties, 1, size) and
        (n_penalties, n_groups, n_rows, n_outputs). Of two forms that Woodbury's
        identity makes equal, this solves the smaller.
        """
        backend, xp, (_, n_rows, size) = self.backend, self.backend.xp, rows.shape
        eye = xp.eye(min(n_rows, size), dtype=xp.float64, device=backend.device)
        if n_rows == 1:
            leverages = inverse[:, 0, :] @ (rows[:, 0, :] ** 2).T
            errors = errors / (1 - leverages)[..., None, None]
        elif n_rows <= size:
            hat = (rows * inverse[:, None, ...]) @ rows.mT
            errors = xp.linalg.solve(eye - hat, errors)
        else:
            rows = rows * xp.sqrt(inverse[:, None, ...])
            change = xp.linalg.solve(eye - rows.mT @ rows, rows.mT @ errors)
            errors = errors + rows @ change
        return xp.reshape(errors, (errors.shape[0], -1, errors.shape[-1]))


def _gather(matrix: Array, rows: Array, xp: Array) -> Array:
    """Take rows in groups: (..., n, width) to (..., n_groups, n_rows, width)."""
    taken = xp.take(matrix, xp.reshape(rows, (-1,)), axis=-2)
    return xp.reshape(taken, (*matrix.shape[:-2], *rows.shape, -1))
