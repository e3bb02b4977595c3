"""The nearest point that meets all constraints, found from the few that bind."""

import math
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
from skboost._llboost.solvers.convex.normals import Normals, NormalsByOutput
from skboost._llboost.solvers.problem import FixedRows, PricedRows

# A pass adds this many inequalities, or twice as many as bind already.
FIRST_BATCH = 128
# Multipliers this many times the largest gap come from a conflict, and not from a step.
CONFLICT = 1e7
# What rounding leaves of unit normals that cancel.
NOTHING_LEFT = 1e-9
# With this many outputs and inequalities, the dual is sparse, and slow to factorise.
MANY_OUTPUTS, MANY_INEQUALITIES = 16, 1000


class Infeasible(Exception):
    """No point meets the constraints. ``rows`` lists for each set those that clash.

    If ``excess`` is finite, one might, but only that many times farther than the gaps.
    """

    def __init__(self, rows: list[HostArray], excess: float = math.inf) -> None:
        self.rows, self.excess = rows, excess


@dataclass(frozen=True)
class _Active:
    """The inequalities in the dual problem, and whose they are."""

    sets: HostArray
    numbers: HostArray
    rows: HostArray
    up: HostArray
    down: HostArray
    bounds: HostArray
    cushions: HostArray
    multipliers: HostArray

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

    def __init__(
        self, sets: Sequence[PricedRows | FixedRows], backend: Backend
    ) -> None:
        self.sets, self.backend, self._batch = list(sets), backend, FIRST_BATCH
        self._active: _Active | None = None
        self._normals: Normals

    @property
    def binding_rows(self) -> list[HostArray]:
        """For each set, the rows that held the last point back, the firmest first."""
        return self._rows_by_set(0.0)

    def add(self, rows: PricedRows | FixedRows) -> None:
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
        backend, active, normals = self.backend, self._active, self._normals
        assert active is not None
        kernel = normals.kernel(hessian.diagonal)
        many = len(active.rows) > MANY_INEQUALITIES and self._is_sparse(point)
        if not (iterate := many and not hessian.is_corrected):
            kernel = kernel.toarray() if sparse.issparse(kernel) else kernel
        if hessian.is_corrected:
            kernel += backend.to_host(hessian.correction(normals.values))
        # A row that no coordinate moves gets no length from its rounding.
        squares = kernel.diagonal()
        movable = squares > 1e-20 * squares.max()
        lengths = np.sqrt(np.where(movable, squares, squares.max() or 1.0))
        kernel = kernel * (1 / lengths) * (1 / lengths)[:, None]
        values = backend.to_host(normals.values(point[None, ...]))[0]
        while True:
            gaps = (active.bounds + active.cushions - values) / lengths
            if iterate:
                multipliers = iterate_dual(kernel.tocsr(), gaps, active.multipliers)
            else:
                multipliers = solve_dual(kernel, gaps, active.multipliers > 0)
            active.multipliers[:] = multipliers
            if multipliers.max() <= CONFLICT * max(gaps.max(), 0):
                break
            clashing = multipliers > 1e-4 * multipliers.max()
            if not active.cushions[clashing].any():
                active.multipliers[:] = 0
                part = sparse.csr_array(kernel)[np.ix_(clashing, clashing)].toarray()
                active.multipliers[clashing] = smallest_clash(part, gaps[clashing])
                excess = self._excess(hessian, lengths, gaps)
                raise Infeasible(self._rows_by_set(1e-6), excess)
            active.cushions[clashing] = 0
        self._slacks = kernel @ multipliers - gaps
        return point + hessian.times(normals.combine(multipliers / lengths))

    def _excess(
        self, hessian: InverseHessian, lengths: HostArray, gaps: HostArray
    ) -> float:
        """Test the multipliers' proof of a clash on the rows, which round less.

        Their weighted sum says that a step along what is left of the normals must
        close the summed gaps. Only if nothing is left does no step at all.
        """
        assert self._active is not None
        weights = self._active.multipliers
        left = self._normals.combine(weights / lengths)
        norm = abs(float(self.backend.xp.sum(left * hessian.times(left)))) ** 0.5
        if norm <= NOTHING_LEFT * weights.sum():
            return math.inf
        return float(weights @ gaps / norm / gaps.max())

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
        batch = max(
            self._batch if self._is_sparse(point) else FIRST_BATCH, 2 * n_binding
        )
        for index, rows in enumerate(self.sets):
            for number, worst in enumerate(self._worst(rows, point, batch + n_binding)):
                if not len(worst):
                    continue
                features = rows.features.subset(worst)
                change = self.backend.to_host(features.times(point))
                found = _activate(
                    index, number, rows.constraints[number], worst, change
                )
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
        stack = (
            sparse.vstack if sparse.issparse(matrices[0]) else self.backend.xp.concat
        )
        self._active = active = _Active.join(parts)
        features, n_outputs = Features(stack(matrices), self.backend), point.shape[0]
        many = max(len(active.rows), n_outputs) > MANY_INEQUALITIES
        by_output = many and n_outputs >= MANY_OUTPUTS and not features.is_sparse
        kind = NormalsByOutput if by_output else Normals
        self._normals = kind(features, active.up, active.down, n_outputs)
        return True

    def _worst(
        self, rows: PricedRows | FixedRows, point: Array, most: int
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
        if (active := self._active) is None:
            return [np.zeros(0, dtype=int) for _ in self.sets]
        active = active.take(np.argsort(-active.multipliers))
        firm = active.multipliers > share * active.multipliers[0]
        each = (active.rows[firm & (active.sets == i)] for i in range(len(self.sets)))
        return [np.array(list(dict.fromkeys(rows)), dtype=int) for rows in each]


def _activate(
    index: int,
    number: int,
    constraint: LinearConstraint,
    rows: HostArray,
    change: HostArray,
) -> _Active:
    """Return the worst inequality of each row, marked as likely to bind."""
    found = constraint.inequalities(rows, change)
    return _Active(
        np.full(len(rows), index),
        np.full(len(rows), number),
        rows,
        found.up,
        found.down,
        found.bounds,
        found.cushions,
        multipliers=np.full(len(rows), np.finfo(float).tiny),
    )
