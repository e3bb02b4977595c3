"""The step that fixes some rows, and moves the protected ones least."""

import numpy as np

from skboost._llboost.arrays.backend import Array, HostArray
from skboost._llboost.solvers.convex.ball import minimise_in_ball
from skboost._llboost.solvers.convex.hessian import InverseHessian
from skboost._llboost.solvers.convex.metric import Metric, find_metric
from skboost._llboost.solvers.convex.minimiser import Minimiser, rotated_sets
from skboost._llboost.solvers.convex.projection import Infeasible, Projection
from skboost._llboost.solvers.problem import FixedRows, NewRows, ProtectedRows

# What a direction costs even if no row has it, as a share of what the leading ones do.
FLOOR = 1e-3


class TooFar(Infeasible):
    """The constraints can be met, but only at a distance of ``norm``."""

    def __init__(self, rows: list[HostArray], norm: float) -> None:
        super().__init__(rows)
        self.norm = norm


class _Nearest(Minimiser):
    """Minimises the squared drift of some rows from where ``start`` puts them."""

    accuracy = 1e-7

    def __init__(
        self,
        start: Array,
        fixed: FixedRows,
        protected: ProtectedRows | None,
        learned: NewRows | None,
    ) -> None:
        self.backend = backend = fixed.features.backend
        parts = [(rows.features, rows.weights) for rows in (protected, learned) if rows]
        if protected is None:
            self.metric = Metric(backend.zeros(start.shape[1]) + 1, None, [], 1.0)
        else:
            self.metric = find_metric(parts)
        floor = FLOOR * float(np.quantile(backend.to_host(self.metric.energy), 0.9))
        self.energy = self.metric.energy + (
            max(floor, 1e-10 * self.metric.largest) or 1.0
        )
        self.pull = self.metric.rotate(start) * self.energy
        self.project = Projection(
            rotated_sets([fixed, protected], self.metric), backend
        )

    def minimise(self, penalty: float) -> Array:
        hessian = InverseHessian(self.energy, self.backend)
        hessian.set_penalty(penalty)
        return self.metric.restore(self.project(hessian.times(self.pull), hessian))


def fix_rows(
    start: Array,
    fixed: FixedRows,
    protected: ProtectedRows | None,
    learned: NewRows | None,
    gamma: float | None,
) -> Array:
    """Return the point nearest to ``start`` that meets all constraints, within gamma.

    Nearness is the squared drift of the protected rows, and of any rows that ``start``
    was ``learned`` from. Where protected rows cannot move, it is the plain distance.
    ``Infeasible`` lists the fixed rows that clash, and then the protected ones.
    """
    if start.shape[1] == 0:  # nothing can move, so the rows are right already or never
        rows, unchanged = (
            slice(None),
            fixed.features.backend.zeros(start.shape[0], fixed.features.n_rows),
        )
        misses = fixed.constraints[0].shortfalls(rows, unchanged)
        if len(wrong := np.flatnonzero(fixed.features.backend.to_host(misses) > 0)):
            raise Infeasible([wrong])
        return start
    nearest, xp = _Nearest(start, fixed, protected, learned), fixed.features.backend.xp
    point = nearest.minimise(0.0)
    if gamma is None or float(xp.linalg.vector_norm(point)) <= gamma:
        return point
    # Aim inside, for this point cannot be shortened afterwards.
    point = minimise_in_ball(
        nearest, max(gamma * (1 - 1e-6), 1e-300), 0.0, nearest.backend
    )
    if (norm := float(xp.linalg.vector_norm(point))) > gamma:
        raise TooFar(nearest.project.binding_rows, norm)
    return point
