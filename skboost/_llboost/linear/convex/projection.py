"""The nearest point that meets all constraints, by an active-set method on the dual.

An inequality's normal is a row of features, added for the output ``up`` and taken off
for ``down``. For those that may bind, the dual minimises ``x @ kernel @ x / 2 -
residuals @ x`` over multipliers ``x >= 0``, on the host. The kernel has a unit
diagonal, and may be singular. If no point exists, the multipliers prove which rows
clash (Farkas' lemma). ``quadratic`` and ``smooth`` call this.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.linalg import cho_factor, cho_solve
from scipy.optimize import Bounds, minimize, nnls

from skboost._llboost.core.constraints import Inequalities
from skboost._llboost.linear.convex.lbfgs import InverseHessian
from skboost._llboost.linear.problem import RowSet
from skboost._utils.backend import Array, Backend, HostArray
from skboost._utils.containers import as_dense
from skboost._utils.design_matrix import DesignMatrix

# A pass adds this many inequalities, or twice as many as bind already.
FIRST_BATCH = 128
# Multipliers this many times the largest residual come from a conflict, and not from a
# step.
CONFLICT = 1e7
# What rounding leaves of unit normals that cancel.
NOTHING_LEFT = 1e-9
# With this many outputs and inequalities, the dual is sparse, and slow to factorise.
MANY_OUTPUTS, MANY_INEQUALITIES = 16, 1000

# Makes the kernel definite. An inequality then gives way by this times its multiplier.
RIDGE = 1e-11
MAX_GUESSES = 12
MAX_INTERIOR_STEPS = 100
ITERATION_TOLERANCE, MAX_ITERATIONS = 1e-4, 5000


class Normals:
    """The normals of some inequalities, as a matrix that is never formed.

    This class multiplies every row with every output, which is fastest while those are
    few. ``up`` and ``down`` have the shape (n_rows,), with -1 for no output.
    """

    def __init__(
        self, features: DesignMatrix, up: HostArray, down: HostArray, n_outputs: int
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
        signed = self._signs * self.backend.asarray(weights)
        return self.features.transposed_times(signed)


class NormalsByOutput(Normals):
    """Multiplies each output with the few dense rows that concern it."""

    def __init__(
        self, features: DesignMatrix, up: HostArray, down: HostArray, n_outputs: int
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
        signed = self.backend.asarray(self._signs * weights[self._rows])
        for output, ends, matrix in self._by_output():
            total[output, :] = signed[ends] @ matrix
        return total

    def _by_output(self) -> Iterator[tuple[int, slice, Array]]:
        """Yield each output, its place among the ends, and a copy of its rows."""
        xp, matrix = self.backend.xp, self.features.matrix
        members, start = self.backend.asarray(self._rows, "int64"), 0
        for output, stop in zip(self._outputs.tolist(), self._stops, strict=True):
            ends, start = slice(start, stop), stop
            yield output, ends, xp.take(matrix, members[ends], axis=0)


class Infeasible(Exception):
    """No point meets the constraints. ``rows`` lists for each set those that clash.

    If ``excess`` is finite, one might, but only that many times farther than the
    residuals.
    """

    def __init__(self, rows: list[HostArray], excess: float = math.inf) -> None:
        self.rows, self.excess = rows, excess


@dataclass(frozen=True)
class _Active:
    """The inequalities in the dual problem, with an entry for each in every array.

    The first three say whose it is: the set, the number of its constraint, and the row.
    """

    sets: HostArray
    numbers: HostArray
    rows: HostArray
    up: HostArray
    down: HostArray
    bounds: HostArray
    headroom: HostArray
    multipliers: HostArray

    @classmethod
    def of(cls, index: int, number: int, rows: HostArray, found: Inequalities) -> Self:
        """Take some rows' worst inequalities, marked as likely to bind."""
        owners = np.full(len(rows), index), np.full(len(rows), number), rows
        tiny = np.full(len(rows), np.finfo(float).tiny)
        return cls(*owners, found.up, found.down, found.bounds, found.headroom, tiny)

    def names(self) -> list[tuple[int, ...]]:
        # Equal rows give equal inequalities, but each is named by its own place.
        parts = self.sets, self.numbers, self.rows, self.up, self.down
        return list(zip(*(each.tolist() for each in parts), strict=True))

    def take(self, which: HostArray) -> Self:
        return type(self)(*(getattr(self, f.name)[which] for f in fields(self)))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        columns = ([getattr(part, f.name) for part in parts] for f in fields(cls))
        return cls(*map(np.concatenate, columns))


class Projection:
    """Projects points, and remembers which inequalities bound the last one.

    Each round solves the dual problem on those alone, and then reads all rows to find
    the ones that the answer breaks.
    """

    def __init__(self, sets: Sequence[RowSet], backend: Backend) -> None:
        self.sets, self.backend, self._batch = list(sets), backend, FIRST_BATCH
        self._active: _Active | None = None
        self._normals: Normals

    @property
    def binding_rows(self) -> list[HostArray]:
        """For each set, the rows that held the last point back, the firmest first."""
        return self._rows_by_set(0.0)

    def add(self, rows: RowSet) -> None:
        """Take in rows that were picked for breaking their constraints, or nearly."""
        self.sets.append(rows)
        self._batch = max(FIRST_BATCH, rows.features.n_rows // 4)

    def __call__(self, point: Array, hessian: InverseHessian) -> Array:
        """Return the nearest allowed point, in the metric of ``hessian``."""
        nearest = point if self._active is None else self._solve(point, hessian)
        while self._add_broken(nearest):
            nearest = self._solve(point, hessian)
        return nearest

    def _solve(self, point: Array, hessian: InverseHessian) -> Array:
        """Project onto the active inequalities alone, or raise ``Infeasible``.

        In a conflict their headroom is given up first.
        """
        backend, active, normals = self.backend, self._active, self._normals
        assert active is not None
        kernel = normals.kernel(hessian.diagonal)
        many = len(active.rows) > MANY_INEQUALITIES and self._is_sparse(point)
        if not (iterate := many and not hessian.is_corrected):
            kernel = as_dense(kernel)
        if hessian.is_corrected:
            kernel += backend.to_host(hessian.correction(normals.values))
        # A row that no coordinate moves gets no length from its rounding.
        squares = kernel.diagonal()
        movable = squares > 1e-20 * squares.max()
        lengths = np.sqrt(np.where(movable, squares, squares.max() or 1.0))
        kernel = kernel * (1 / lengths) * (1 / lengths)[:, None]
        values = backend.to_host(normals.values(point[None, ...]))[0]
        while True:
            residuals = (active.bounds + active.headroom - values) / lengths
            if iterate:
                multipliers = iterate_dual(kernel, residuals, active.multipliers)
            else:
                multipliers = solve_dual(kernel, residuals, active.multipliers > 0)
            active.multipliers[:] = multipliers
            if multipliers.max() <= CONFLICT * max(residuals.max(), 0):
                break
            clashing = multipliers > 1e-4 * multipliers.max()
            if not active.headroom[clashing].any():
                active.multipliers[:] = 0
                part = sparse.csr_array(kernel)[np.ix_(clashing, clashing)].toarray()
                active.multipliers[clashing] = smallest_clash(part, residuals[clashing])
                excess = self._excess(hessian, lengths, residuals)
                raise Infeasible(self._rows_by_set(1e-6), excess)
            active.headroom[clashing] = 0
        self._slacks = kernel @ multipliers - residuals
        return point + hessian.times(normals.combine(multipliers / lengths))

    def _excess(
        self, hessian: InverseHessian, lengths: HostArray, residuals: HostArray
    ) -> float:
        """Test the multipliers' proof of a clash on the rows, which round less.

        Their weighted sum says that a step along what is left of the normals must
        close the summed residuals. Only if nothing is left does no step at all.
        """
        assert self._active is not None
        weights = self._active.multipliers
        left = self._normals.combine(weights / lengths)
        norm = abs(float(self.backend.xp.sum(left * hessian.times(left)))) ** 0.5
        if norm <= NOTHING_LEFT * weights.sum():
            return math.inf
        return float(weights @ residuals / norm / residuals.max())

    def _is_sparse(self, point: Array) -> bool:
        """Tell whether the dual may be solved roughly, with some room to spare."""
        pinned = any(c.is_equality for rows in self.sets for c in rows.constraints)
        sparse_rows = any(rows.features.is_sparse for rows in self.sets)
        return point.shape[0] >= MANY_OUTPUTS and not (pinned or sparse_rows)

    def _add_broken(self, point: Array) -> bool:
        """Read all rows, and take in the worst of the inequalities that are broken."""
        active, parts, matrices = self._active, [], []
        known = set() if active is None else set(active.names())
        n_binding = 0 if active is None else int(np.sum(active.multipliers > 0))
        least = self._batch if self._is_sparse(point) else FIRST_BATCH
        batch, n_outputs = max(least, 2 * n_binding), point.shape[0]
        for index, rows in enumerate(self.sets):
            for number, worst in enumerate(self._worst(rows, point, batch + n_binding)):
                if not len(worst):
                    continue
                features = rows.features.subset(worst)
                change = self.backend.to_host(features.times(point))
                inequalities = rows.constraints[number].inequalities(worst, change)
                found = _Active.of(index, number, worst, inequalities)
                new = np.flatnonzero([name not in known for name in found.names()])
                if len(new := new[:batch]):
                    parts.append(found.take(new))
                    matrices.append(features.take(new).matrix)
        if not parts:
            return False
        if active is not None:
            # Inequalities that are far from binding only make the kernel larger.
            order = np.argsort(np.where(active.multipliers > 0, -np.inf, self._slacks))
            kept = order[: n_binding + max(2 * FIRST_BATCH, n_binding)]
            parts.append(active.take(kept))
            matrices.append(self._normals.features.subset(kept).matrix)
        is_sparse = sparse.issparse(matrices[0])
        stack = sparse.vstack if is_sparse else self.backend.xp.concat
        features = DesignMatrix(stack(matrices), self.backend)
        self._active = active = _Active.join(parts)
        many = max(len(active.rows), n_outputs) > MANY_INEQUALITIES
        by_output = many and n_outputs >= MANY_OUTPUTS and not is_sparse
        kind = NormalsByOutput if by_output else Normals
        self._normals = kind(features, active.up, active.down, n_outputs)
        return True

    def _worst(self, rows: RowSet, point: Array, most: int) -> list[HostArray]:
        """Return for each constraint the rows that break it, the worst first."""
        if not rows.constraints:
            return []
        xp = self.backend.xp
        blocks = [
            xp.stack([each.shortfalls(block, change) for each in rows.constraints])
            for block, change in rows.features.changes(point)
        ]
        worst = []
        for shortfalls in self.backend.to_host(xp.concat(blocks, axis=1)):
            broken = np.flatnonzero(shortfalls > 0)
            worst.append(broken[np.argsort(-shortfalls[broken])[:most]])
        return worst

    def _rows_by_set(self, share: float) -> list[HostArray]:
        """List each set's rows whose multiplier is above this share of the largest."""
        if (active := self._active) is None:
            return [np.zeros(0, dtype=int) for _ in self.sets]
        active = active.take(np.argsort(-active.multipliers))
        firm = active.multipliers > share * active.multipliers[0]
        each = (active.rows[firm & (active.sets == i)] for i in range(len(self.sets)))
        return [np.array(list(dict.fromkeys(rows)), dtype=int) for rows in each]


def solve_dual(kernel: HostArray, residuals: HostArray, guess: HostArray) -> HostArray:
    """Return the multipliers; ``guess`` marks those that are likely to be positive."""
    scale = float(residuals.max())
    if scale <= 0:
        return np.zeros(len(residuals))
    residuals = residuals / scale
    multipliers = _correct_guess(kernel, residuals, guess)
    if multipliers is None:
        inside, slack = _interior_point(kernel, residuals)
        # It ends near the boundary, and shows which inequalities are tight on it.
        multipliers = _correct_guess(kernel, residuals, inside > slack)
    if multipliers is None:
        multipliers = np.where(inside > 1e-5 * slack, inside, 0.0)
    return scale * multipliers


def iterate_dual(kernel: Any, residuals: HostArray, start: HostArray) -> HostArray:
    """Return the multipliers for a large, sparse kernel.

    They are only near the optimum, so they aim beyond the residuals by more than they
    miss.
    """
    scale = float(residuals.max())
    if scale <= 0:
        return np.zeros(len(residuals))
    kernel, aims = kernel.tocsr(), residuals / scale + 2 * ITERATION_TOLERANCE

    def objective(x: HostArray) -> tuple[float, HostArray]:
        gradient = kernel @ x - aims
        return float(x @ (gradient - aims)) / 2, gradient

    options = {"gtol": ITERATION_TOLERANCE, "ftol": 0, "maxiter": MAX_ITERATIONS}
    method = {"method": "L-BFGS-B", "bounds": Bounds(0), "options": options}
    return scale * minimize(objective, start / scale, jac=True, **method).x


def _correct_guess(
    kernel: HostArray, residuals: HostArray, active: HostArray
) -> HostArray | None:
    """Hold some inequalities tight, and swap all that are wrong. This may cycle."""
    for _ in range(MAX_GUESSES):
        multipliers = np.zeros(len(residuals))
        if active.any():
            solve = _solver_for(kernel[np.ix_(active, active)], 0.0)
            multipliers[active] = solve(residuals[active])
            if multipliers.max() > 10:  # take back what the ridge gave way
                left = (residuals - kernel @ multipliers)[active]
                multipliers[active] += solve(left)
        violated = (residuals - kernel @ multipliers > 1e-10) & ~active
        if not violated.any() and multipliers.min() >= 0:
            return multipliers
        if np.abs(multipliers).max() > 1e7:  # more inequalities than dimensions
            break
        active = (multipliers > 0) | violated
    return None


def _interior_point(
    kernel: HostArray, residuals: HostArray
) -> tuple[HostArray, HostArray]:
    """Return multipliers and slacks, by Mehrotra's predictor and corrector."""
    n = len(residuals)
    x, slack = np.ones(n), np.maximum(np.abs(residuals), 1.0)
    for _ in range(MAX_INTERIOR_STEPS):
        infeasibility = residuals + slack - kernel @ x - RIDGE * x
        duality_gap, size = x @ slack / n, max(1.0, x.max())
        if duality_gap < 1e-14 * size and np.abs(infeasibility).max() < 1e-11 * size:
            break
        solve, aim = _solver_for(kernel, slack / x), -x * slack
        for corrector in (False, True):
            dx = solve(infeasibility + aim / x)
            dslack = (aim - slack * dx) / x
            steepest = max(1.0, -(dx / x).min(), -(dslack / slack).min())
            if not corrector:
                left = (x + dx / steepest) @ (slack + dslack / steepest) / n
                aim = aim - dx * dslack + duality_gap * (left / duality_gap) ** 3
        x, slack = x + 0.995 * dx / steepest, slack + 0.995 * dslack / steepest
    return x, slack


def _solver_for(kernel: HostArray, extra: HostArray | float) -> Callable[..., Any]:
    """Factorise the kernel plus a diagonal, and return what solves systems with it."""
    ridge = RIDGE
    while True:
        matrix = kernel.copy()
        matrix.flat[:: len(kernel) + 1] += extra + ridge
        try:
            factor = cho_factor(matrix.T, overwrite_a=True, check_finite=False)
            return partial(cho_solve, factor, check_finite=False)
        except np.linalg.LinAlgError:  # the kernel's rounding exceeds the ridge
            if ridge > 1:
                raise
            ridge *= 100


def smallest_clash(kernel: HostArray, residuals: HostArray) -> HostArray:
    """Weigh a few of some inequalities that clash, so that their sum says 0 >= 1.

    Non-negative least squares finds weights of which none can be dropped.
    """
    energy, vectors = np.linalg.eigh(kernel)
    normals = (vectors * np.sqrt(np.maximum(energy, 0)))[:, energy > 1e-9].T
    system = np.vstack([normals, residuals / residuals.max()])
    # Before 1.15, SciPy cycles on rounding above its fixed tolerance, so aim low.
    goal = np.r_[np.zeros(len(normals)), 2.0**-12]
    return nnls(system, goal, maxiter=30 * len(residuals))[0] / goal[-1]
