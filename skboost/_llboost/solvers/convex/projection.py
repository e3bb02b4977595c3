"""The nearest point that meets all constraints, found from the few that bind."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from scipy import sparse

from skboost._llboost.arrays.backend import Array, Backend, HostArray
from skboost._llboost.arrays.features import Features
from skboost._llboost.constraints.base import LinearConstraint
from skboost._llboost.solvers.convex.dual import (
    iterate_dual,
    smallest_clash,
    solve_dual,
)
from skboost._llboost.solvers.convex.hessian import InverseHessian
from skboost._llboost.solvers.convex.kernels import dense_kernel, sparse_kernel
from skboost._llboost.solvers.problem import FixedRows, ProtectedRows

# A pass adds this many inequalities, or twice as many as bind already.
FIRST_BATCH = 128
# Multipliers this many times the largest gap come from a conflict, and not from a step.
CONFLICT = 1e7
# With this many outputs and inequalities, the dual is sparse, and slow to factorise.
MANY_OUTPUTS, MANY_INEQUALITIES = 16, 1000


class Infeasible(Exception):
    """No point meets the constraints. ``rows`` lists for each set those that clash."""

    def __init__(self, rows: list[HostArray]) -> None:
        self.rows = rows


@dataclass(frozen=True)
class _Held:
    """Inequalities ``contrasts @ point @ features >= bounds``, and whose they are."""

    sets: HostArray
    rows: HostArray
    keys: HostArray
    contrasts: HostArray
    bounds: HostArray
    cushions: HostArray
    multipliers: HostArray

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

    def __init__(
        self, sets: Sequence[ProtectedRows | FixedRows], backend: Backend
    ) -> None:
        self.sets, self.backend, self._batch = list(sets), backend, FIRST_BATCH
        self._held: _Held | None = None
        self._features: Features

    @property
    def binding_rows(self) -> list[HostArray]:
        """For each set, the rows that held the last point back, the firmest first."""
        return self._rows_by_set(0.0)

    def add(self, rows: ProtectedRows | FixedRows) -> None:
        """Take in rows that were picked for breaking their constraints, or nearly."""
        self.sets.append(rows)
        self._batch = max(FIRST_BATCH, rows.features.n_rows // 4)

    def __call__(self, point: Array, hessian: InverseHessian) -> Array:
        """Return the nearest allowed point, in the metric of ``hessian``."""
        nearest = point if self._held is None else self._solve(point, hessian)
        while self._add_broken(nearest):
            nearest = self._solve(point, hessian)
        return nearest

    def _solve(self, point: Array, hessian: InverseHessian) -> Array:
        backend, held, features = self.backend, self._held, self._features
        assert held is not None
        many = len(held.rows) > MANY_INEQUALITIES
        if iterate := many and self._is_sparse(point) and not hessian.is_corrected:
            kernel = sparse_kernel(features, hessian.diagonal, held.contrasts)
        else:
            kernel = dense_kernel(features, hessian.diagonal, held.contrasts)
            kernel = backend.to_host(kernel + hessian.correction(self._values))
        # A row that no coordinate moves gets no length from its rounding.
        squares = kernel.diagonal()
        movable = squares > 1e-20 * squares.max()
        lengths = np.sqrt(np.where(movable, squares, squares.max() or 1.0))
        kernel = kernel * (1 / lengths) * (1 / lengths)[:, None]
        values = backend.to_host(self._values(point[None, ...]))[0]
        while True:
            gaps = (held.bounds + held.cushions - values) / lengths
            if iterate:
                multipliers = iterate_dual(kernel.tocsr(), gaps, held.multipliers)
            else:
                multipliers = solve_dual(kernel, gaps, held.multipliers > 0)
            held.multipliers[:] = multipliers
            if multipliers.max() <= CONFLICT * max(gaps.max(), 0):
                break
            clashing = multipliers > 1e-4 * multipliers.max()
            if not held.cushions[clashing].any():
                held.multipliers[:] = 0
                part = sparse.csr_array(kernel)[np.ix_(clashing, clashing)].toarray()
                held.multipliers[clashing] = smallest_clash(part, gaps[clashing])
                raise Infeasible(self._rows_by_set(1e-6))
            held.cushions[clashing] = 0
        self._slacks = kernel @ multipliers - gaps
        forces = held.contrasts.T * (multipliers / lengths).astype(float)
        return point + hessian.times(features.transposed_times(backend.asarray(forces)))

    def _is_sparse(self, point: Array) -> bool:
        """Tell whether the dual may be solved roughly, with some room to spare."""
        pinned = any(c.is_equality for rows in self.sets for c in rows.constraints)
        sparse_rows = any(rows.features.is_sparse for rows in self.sets)
        return point.shape[0] >= MANY_OUTPUTS and not (pinned or sparse_rows)

    def _values(self, points: Array) -> Array:
        """Return the held inequalities' left sides, for a stack of points."""
        assert self._held is not None
        xp, (n_points, n_outputs, size) = self.backend.xp, points.shape
        contrasts = self.backend.asarray(self._held.contrasts.T, "int8")
        parts = [
            xp.sum(
                xp.reshape(change, (n_points, n_outputs, -1))
                * xp.astype(contrasts[:, rows], change.dtype),
                axis=1,
            )
            for rows, change in self._features.changes(xp.reshape(points, (-1, size)))
        ]
        return xp.concat(parts, axis=1)

    def _add_broken(self, point: Array) -> bool:
        """Read all rows, and hold the worst of the inequalities that are broken."""
        held, parts, matrices = self._held, [], []
        known = set() if held is None else set(held.keys.tolist())
        n_binding = 0 if held is None else int(np.sum(held.multipliers > 0))
        batch = max(
            self._batch if self._is_sparse(point) else FIRST_BATCH, 2 * n_binding
        )
        for index, rows in enumerate(self.sets):
            for number, worst in enumerate(self._worst(rows, point, batch + n_binding)):
                if not len(worst):
                    continue
                features = rows.features.subset(worst)
                change = self.backend.to_host(features.times(point))
                found = _hold(index, number, rows.constraints[number], worst, change)
                new = np.flatnonzero([key not in known for key in found.keys.tolist()])
                if len(new := new[:batch]):
                    parts.append(found.take(new))
                    matrices.append(features.take(new).matrix)
        if not parts:
            return False
        if held is not None:
            # Inequalities that are far from binding only make the kernel larger.
            order = np.argsort(np.where(held.multipliers > 0, -np.inf, self._slacks))
            kept = order[: n_binding + max(2 * FIRST_BATCH, n_binding)]
            parts.append(held.take(kept))
            matrices.append(self._features.subset(kept).matrix)
        stack = (
            sparse.vstack if sparse.issparse(matrices[0]) else self.backend.xp.concat
        )
        self._held = _Held.join(parts)
        self._features = Features(stack(matrices), self.backend)
        return True

    def _worst(
        self, rows: ProtectedRows | FixedRows, point: Array, most: int
    ) -> list[HostArray]:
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
        if (held := self._held) is None:
            return [np.zeros(0, dtype=int) for _ in self.sets]
        held = held.take(np.argsort(-held.multipliers))
        firm = held.multipliers > share * held.multipliers[0]
        each = (held.rows[firm & (held.sets == i)] for i in range(len(self.sets)))
        return [np.array(list(dict.fromkeys(rows)), dtype=int) for rows in each]


def _hold(
    index: int,
    number: int,
    constraint: LinearConstraint,
    rows: HostArray,
    change: HostArray,
) -> _Held:
    """Return the worst inequality of each row, marked as likely to bind."""
    found = constraint.inequalities(rows, change)
    contrasts = found.contrasts.astype(np.int8)
    up, down = (
        np.where(marks.any(axis=1), marks.argmax(axis=1), -1)
        for marks in (contrasts > 0, contrasts < 0)
    )
    # Equal rows give equal inequalities, but each is named by its own place.
    keys = np.rec.fromarrays(np.broadcast_arrays(index, number, rows, up, down))
    return _Held(
        np.full(len(rows), index),
        rows,
        keys,
        contrasts,
        found.bounds,
        found.cushions,
        multipliers=np.full(len(rows), np.finfo(float).tiny),
    )
