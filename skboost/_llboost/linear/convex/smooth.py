"""Any link's loss by L-BFGS: roughly in folds, and then exactly for one penalty.

The folds are solved side by side as one problem, with warm starts along the path.
``search`` calls this for every loss but squared error.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from skboost._llboost.core.held_out import N_FOLDS, assign_folds
from skboost._llboost.linear.convex import quadratic
from skboost._llboost.linear.convex.lbfgs import Descent, InverseHessian, LossFunction
from skboost._llboost.linear.convex.projection import Projection
from skboost._llboost.linear.problem import NewRows, Problem
from skboost._utils.backend import Array, HostArray
from skboost._utils.blocks import block_slices
from skboost._utils.containers import count_entries, every_nth
from skboost._utils.design_matrix import SINGLE_PRECISION_ENTRIES, DesignMatrix

# With this many scores and groups, a fifth of the rows is evidence enough.
MANY_SCORES, MANY_GROUPS, N_PARTS = 2**20, 4000, 5

PATH_TOLERANCE = 5e-2
POLISH_TOLERANCE = 2e-2
# With more terms in the scores than this, every digit of the optimum costs seconds.
LARGE_PROBLEM = 1e7
# The number of protected scores that show how the outputs are coupled. With more pairs
# of outputs than that, they cannot.
COUPLING_ENTRIES = 2**22


class Folds:
    """Every row is held out once.

    The folds are solved side by side, and last of all the problem on every row.
    """

    def __init__(self, new: NewRows) -> None:
        self.held_out = new
        folds = assign_folds(new.groups, new.targets, N_FOLDS)
        self._marks = folds == np.arange(N_FOLDS + 1)[:, None]

    def learned(self) -> tuple[NewRows, HostArray]:
        """Return the rows to learn from, and each problem's weights for them."""
        return self.held_out, ~self._marks * self.held_out.weights

    def changes(self, features: DesignMatrix, points: Array, last: Array) -> Array:
        """Return the change of each held-out row's scores, by the fold without it."""
        backend, xp, n_outputs = features.backend, features.backend.xp, last.shape[0]
        marks = backend.asarray(self._marks[:-1, None, :], features.dtype)
        parts = []
        for rows, change in features.changes(points[:-n_outputs, :]):
            by_fold = xp.reshape(change, (N_FOLDS, n_outputs, -1))
            parts.append(xp.sum(by_fold * marks[..., rows], axis=0))
        return xp.concat(parts, axis=1)


class OneSplit:
    """One part of the rows is held out, which costs a fifth of what folds do."""

    def __init__(self, new: NewRows) -> None:
        self._new, self._held = new, assign_folds(new.groups, new.targets, N_PARTS) == 0
        self.held_out = new.take(np.flatnonzero(self._held))

    def learned(self) -> tuple[NewRows, HostArray]:
        """Return the rows to learn from, and weights that sum to those of all rows."""
        rows = self._new.take(np.flatnonzero(~self._held))
        factor = self._new.weights.sum() / rows.weights.sum()
        return rows, factor * rows.weights[None, :]

    def changes(self, features: DesignMatrix, points: Array, last: Array) -> Array:
        """Return the change of the held-out rows' scores."""
        return self.held_out.features.times(last)


class SmoothLoss(quadratic.Minimiser):
    """Minimises the link's loss on new rows plus the protected ones' divergence.

    It works where the Gram matrix of all rows, each weighted by its curvature, is
    diagonal. That diagonal is L-BFGS's first guess at the Hessian.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, self.backend = problem, problem.backend
        link, new, protected = problem.link, problem.new, problem.protected
        curvature = self._curvature(new.scores)
        # A row that is confidently wrong has no curvature yet, but soon will.
        floor = link.drift_curvature / (100 * len(new.scores))
        curvature += np.average(curvature, weights=new.weights) + floor
        parts = [(new.features, new.weights * curvature / 2)]
        if protected is not None:
            scores = protected.scores
            each = link.drift_curvature if scores is None else self._curvature(scores)
            self._drift_weights = protected.weights * each
            parts.append((protected.features, self._drift_weights))
        self.eigenbasis = quadratic.find_eigenbasis(parts)
        self._new = new.features.rotated(self.eigenbasis.rotation)
        self._sets = quadratic.rotated_sets([protected], self.eigenbasis)
        self._descent: Descent | None = None

        n_entries = sum(count_entries(rows.matrix) for rows, _ in parts)
        large = n_entries * len(new.scores) > LARGE_PROBLEM
        single = any(rows.dtype == "float32" for rows, _ in parts)
        constrained = protected is not None and protected.constraints
        self.accuracy = 1e-3 if large or single else 1e-4 if constrained else 1e-7

    def minimise(self, penalty: float) -> Array:
        start = self.backend.zeros(len(self.problem.new.scores), self._new.size)
        return self._descend(start, penalty, self.accuracy)

    def polish(self, step: quadratic.PathPoint) -> Array:
        """Return the minimiser for a step of the path."""
        start = self.eigenbasis.rotate(step.coordinates)
        return self._descend(start, step.penalty, POLISH_TOLERANCE)

    def second_order(self) -> quadratic.Quadratic:
        """Return the objective to second order around the last point returned."""
        assert self._descent is not None
        energy = 1 / self._descent.hessian.diagonal - self.penalty
        linear = self._descent.point * (energy + self.penalty)
        sets = [self.problem.protected]
        return quadratic.Quadratic(self.eigenbasis, energy, linear, sets, self.backend)

    def path(self) -> Iterator[quadratic.PathPoint]:
        """Yield falling penalties, solved roughly and with no constraint."""
        backend, new = self.backend, self.problem.new
        large = count_entries(new.features.matrix) > SINGLE_PRECISION_ENTRIES
        dtype = "float32" if large else "float64"
        # In these units weights, rows and curvature are near 1, as float32 needs.
        weight, largest = float(new.weights.mean()), self.eigenbasis.largest
        unit = (largest / weight / len(new.weights)) ** 0.5
        split, scale = self._split, weight * unit**2
        learned, shares = split.learned()
        rotated = learned.features.rotated(self.eigenbasis.rotation)
        features = rotated.formed(dtype, unit)
        rows = learned.scores, learned.targets, shares / weight
        loss = self._loss(features, *rows, dtype)
        n_outputs, energy = len(new.scores), self.eigenbasis.energy / scale
        descent = Descent(
            _add(loss, self._drift_penalty(dtype, unit, weight)),
            backend.zeros(len(shares) * n_outputs, features.size, dtype=dtype),
            InverseHessian(backend.asarray(energy, dtype), backend),
        )
        scores = backend.asarray(self.held_out.new.scores)
        easy = False
        tolerance = PATH_TOLERANCE / (10 if self.problem.link.has_corner else 1)
        for penalty in map(float, largest * 10 ** np.arange(0, -8.1, -0.5)):
            before = descent.n_steps
            if easy:  # one step sufficed last time, so take this one on trust
                points = descent.guess(penalty / scale)
            else:
                points = descent.minimise(penalty / scale, tolerance)
                if descent.n_steps == before and penalty < largest:
                    return  # the divergence holds the step back now, and not the ridge
            easy = descent.n_steps == before + 1
            self.n_steps += descent.n_steps - before
            on_all_rows = backend.asarray(points[-n_outputs:, :]) / unit
            last = self.eigenbasis.restore(on_all_rows)
            held_out = scores + split.changes(features, points, last)
            yield quadratic.PathPoint(penalty, last, held_out)

    def _descend(self, start: Array, penalty: float, tolerance: float) -> Array:
        """Solve the exact problem; ``start`` counts only on the first call."""
        if self._descent is None:
            hessian = InverseHessian(self.eigenbasis.energy, self.backend)
            hessian.set_penalty(penalty)
            project = Projection(self._sets, self.backend)
            start = project(start, hessian)
            self._descent = Descent(self._objective, start, hessian, project)
        before = self._descent.n_steps
        point = self._descent.minimise(penalty, tolerance)
        self.n_steps += self._descent.n_steps - before
        self.penalty, self.converged = penalty, self._descent.converged
        return self.eigenbasis.restore(point)

    @cached_property
    def _objective(self) -> LossFunction:
        """The exact loss on all rows, in the eigenbasis and without the ridge."""
        new, protected = self.problem.new, self.problem.protected
        loss = self._loss(self._new, new.scores, new.targets, new.weights[None, :])
        if protected is None or protected.scores is None:
            return _add(loss, self._drift_penalty("float64", 1.0, 1.0))
        features, scores = self._sets[0].features, protected.scores
        means = self.problem.link.mean(self.backend.asarray(scores), self.backend.xp)
        divergence = self._loss(features, scores, means, protected.weights[None, :])
        return _add(loss, divergence)

    def _loss(
        self,
        features: DesignMatrix,
        scores: HostArray,
        targets: Array,
        weights: HostArray,
        dtype: str = "float64",
    ) -> LossFunction:
        """Return the summed loss of one problem for each row of ``weights``."""
        backend, xp, link = self.backend, self.backend.xp, self.problem.link
        offsets, shares = (backend.asarray(a, dtype) for a in (scores, weights))
        marks = backend.asarray(targets, dtype)

        def of_block(rows: slice, change: Array) -> tuple[Array, Array]:
            moved = xp.reshape(change, (len(weights), len(scores), -1))
            moved += offsets[:, rows]
            losses, gradient = link.loss(moved, marks[:, rows], xp)
            gradient *= shares[:, None, rows]
            value = xp.sum(losses * shares[:, rows], dtype=xp.float64)
            return value, xp.reshape(gradient, change.shape)

        return lambda point: features.total(point, of_block)

    def _drift_penalty(
        self, dtype: str, unit: float, weight: float
    ) -> LossFunction | None:
        """Return the divergence to second order, with a Kronecker-factored Hessian."""
        backend, xp, protected = self.backend, self.backend.xp, self.problem.protected
        if protected is None:
            return None
        times_gram, coupling = self._drift_gram(dtype, unit, weight), None
        scores, link = protected.scores, self.problem.link
        if scores is not None and len(scores) ** 2 <= COUPLING_ENTRIES:
            some = every_nth(scores.size, COUPLING_ENTRIES)
            coupling = link.coupling(scores[:, some], protected.weights[some])
        mixing = None if coupling is None else backend.asarray(coupling, dtype)

        def penalty(point: Array) -> tuple[float, Array]:
            gradient = times_gram(point)
            if mixing is not None:
                each = xp.reshape(gradient, (-1, mixing.shape[0], point.shape[1]))
                gradient = xp.reshape(mixing @ each, point.shape)
            return float(xp.sum(point * gradient)) / 2, gradient

        return penalty

    def _drift_gram(
        self, dtype: str, unit: float, weight: float
    ) -> Callable[[Array], Array]:
        """Return the product with the protected rows' Gram matrix, by curvature."""
        backend, rotation = self.backend, self.eigenbasis.rotation
        if rotation is not None:
            gram = rotation.T @ self.eigenbasis.grams[1] @ rotation / (weight * unit**2)
            matrix = backend.asarray(gram, dtype)
            return lambda point: point @ matrix
        features = self._sets[0].features.formed(dtype, unit)
        weights = backend.asarray(self._drift_weights / weight, dtype)
        return lambda point: features.total(point, lambda r, x: (0, x * weights[r]))[1]

    def _curvature(self, scores: HostArray) -> HostArray:
        """Map scores, (n_outputs, n_rows), to each row's mean second derivative."""
        blocks = block_slices(scores.shape[1], len(scores))
        link = self.problem.link
        return np.concatenate([link.curvature(scores[:, rows], np) for rows in blocks])

    @cached_property
    def _split(self) -> Folds | OneSplit:
        """How rows are held out, which depends on the size of the problem."""
        new = self.problem.new
        many = new.scores.size > MANY_SCORES and new.groups.max() >= MANY_GROUPS
        return OneSplit(new) if many else Folds(new)

    @property
    def held_out(self) -> Problem:
        """The problem on those new rows that the path holds out."""
        return replace(self.problem, new=self._split.held_out)


def _add(first: LossFunction, second: LossFunction | None) -> LossFunction:
    """Return the sum of two losses, of which the second may be missing."""
    if second is None:
        return first

    def total(point: Array) -> tuple[float, Array]:
        (a, da), (b, db) = first(point), second(point)
        return a + b, da + db

    return total
