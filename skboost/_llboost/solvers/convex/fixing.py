"""The step that fixes some rows, and moves the protected ones least."""

from collections.abc import Sequence

import numpy as np

from skboost._llboost.arrays.backend import Array, Backend, HostArray
from skboost._llboost.solvers.convex.ball import minimise_in_ball
from skboost._llboost.solvers.convex.eigenbasis import Eigenbasis, find_eigenbasis
from skboost._llboost.solvers.convex.projection import Infeasible
from skboost._llboost.solvers.convex.quadratic import Quadratic
from skboost._llboost.solvers.problem import FixedRows, NewRows, PricedRows

# What a direction costs even if no row has it, as a share of what the leading ones do.
FLOOR = 1e-3


class TooFar(Infeasible):
    """The constraints can be met, but only at a distance of ``norm``."""

    def __init__(self, rows: list[HostArray], norm: float) -> None:
        super().__init__(rows)
        self.norm = norm


def _drift_from(
    start: Array,
    sets: Sequence[FixedRows | PricedRows | None],
    protected: PricedRows | None,
    learned: NewRows | None,
    backend: Backend,
) -> Quadratic:
    """Return the squared drift of some rows from where ``start`` puts them."""
    parts = [(rows.features, rows.weights) for rows in (protected, learned) if rows]
    if protected is None:
        eigenbasis = Eigenbasis(backend.zeros(start.shape[1]) + 1, None, [], 1.0)
    else:
        eigenbasis = find_eigenbasis(parts)
    floor = FLOOR * float(np.quantile(backend.to_host(eigenbasis.energy), 0.9))
    energy = eigenbasis.energy + (max(floor, 1e-10 * eigenbasis.largest) or 1.0)
    return Quadratic(
        eigenbasis, energy, eigenbasis.rotate(start) * energy, sets, backend
    )


def fix_rows(
    start: Array,
    fixed: FixedRows,
    protected: PricedRows | None,
    learned: NewRows | None,
    gamma: float | None,
    others: Sequence[FixedRows] = (),
) -> Array:
    """Return the point nearest to ``start`` that meets all constraints, within gamma.

    Nearness is the squared drift of the protected rows, and of any rows that ``start``
    was ``learned`` from. Where protected rows cannot move, it is the plain distance.
    ``Infeasible`` lists the fixed rows that clash, then the protected ones, and then
    those of each of the ``others``, which are more rows with constraints.
    """
    backend, xp = fixed.features.backend, fixed.features.backend.xp
    if start.shape[1] == 0:  # nothing can move, so the rows are right already or never
        unchanged = backend.zeros(start.shape[0], fixed.features.n_rows)
        misses = fixed.constraints[0].shortfalls(slice(None), unchanged)
        if len(wrong := np.flatnonzero(backend.to_host(misses) > 0)):
            raise Infeasible([wrong])
        return start
    nearest = _drift_from(
        start, [fixed, protected, *others], protected, learned, backend
    )
    point = nearest.minimise(0.0)
    if gamma is None or float(xp.linalg.vector_norm(point)) <= gamma:
        return point
    # Aim inside, for this point cannot be shortened afterwards.
    point = minimise_in_ball(nearest, max(gamma * (1 - 1e-6), 1e-300), 0.0, backend)
    if (norm := float(xp.linalg.vector_norm(point))) > gamma:
        raise TooFar(nearest.project.binding_rows, norm)
    return point
