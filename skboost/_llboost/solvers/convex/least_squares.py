"""Squared error in closed form, with every group of rows held out in turn."""

from collections.abc import Iterator

import numpy as np

from skboost._llboost.arrays.backend import Array, block_slices
from skboost._llboost.solvers.convex.eigenbasis import find_eigenbasis
from skboost._llboost.solvers.convex.minimiser import Step
from skboost._llboost.solvers.convex.quadratic import Quadratic
from skboost._llboost.solvers.problem import Problem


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
        pull = -(self._errors * self._weights) @ self._features
        super().__init__(eigenbasis, eigenbasis.energy, pull, [protected], backend)

    def polish(self, step: Step) -> Array:
        """Return the minimiser for a step of the path."""
        return self.minimise(step.penalty)

    def quadratic(self) -> Quadratic:
        """Return the objective, which is its own second order."""
        return self

    def path(self) -> Iterator[Step]:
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
            points = self.pull * inverse
            errors = (self._errors + backend.times(points, self._features.T)) * roots
            parts = [
                self._held_out(
                    block, inverse[:, None, ...], _gather(errors.mT, rows, xp)
                )
                for block, rows in zip(blocks, batches, strict=True)
            ]
            held_out = (
                targets + xp.take(xp.concat(parts, axis=1), back, axis=1).mT / roots
            )
            for i, penalty in enumerate(penalties[some].tolist()):
                yield Step(
                    penalty, self.eigenbasis.restore(points[i, ...]), held_out[i, ...]
                )

    def _held_out(self, rows: Array, inverse: Array, errors: Array) -> Array:
        """Return the errors that each group would have, had it been left out.

        ``rows`` has the shape (n_groups, n_rows, size). ``errors`` has a first axis for
        penalties, and a last for outputs. Of two equal forms this solves the smaller.
        """
        backend, xp, (_, n_rows, size) = self.backend, self.backend.xp, rows.shape
        eye = xp.eye(min(n_rows, size), dtype=xp.float64, device=backend.device)
        if n_rows == 1:
            errors = (
                errors
                / (1 - inverse[:, 0, 0, :] @ (rows[:, 0, :] ** 2).T)[..., None, None]
            )
        elif n_rows <= size:
            errors = xp.linalg.solve(eye - (rows * inverse) @ rows.mT, errors)
        else:
            rows = rows * xp.sqrt(inverse)
            errors = errors + rows @ xp.linalg.solve(
                eye - rows.mT @ rows, rows.mT @ errors
            )
        return xp.reshape(errors, (errors.shape[0], -1, errors.shape[-1]))


def _gather(matrix: Array, rows: Array, xp: Array) -> Array:
    taken = xp.take(matrix, xp.reshape(rows, (-1,)), axis=-2)
    return xp.reshape(taken, (*matrix.shape[:-2], *rows.shape, -1))
