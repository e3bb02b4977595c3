"""The step that fixes some rows, and moves the protected ones least."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from skboost._llboost.arrays.backend import Array, Backend, HostArray
from skboost._llboost.arrays.features import Features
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
    parts: Sequence[tuple[Features, HostArray]],
    floor: float,
    backend: Backend,
) -> Quadratic:
    """Return the squared drift of weighted rows from where ``start`` puts them."""
    plain = Eigenbasis(backend.zeros(start.shape[1]) + 1, None, [], 1.0)
    basis = find_eigenbasis(parts) if parts else plain
    least = floor * float(np.quantile(backend.to_host(basis.energy), 0.9))
    energy = basis.energy + (max(least, 1e-14 * basis.largest) or 1.0)
    return Quadratic(basis, energy, basis.rotate(start) * energy, sets, backend)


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
    sets = [fixed, protected, *others]
    parts = [(r.features, r.weights) for r in (protected, learned) if r and protected]
    try:
        nearest = _drift_from(start, sets, parts, FLOOR, backend)
        point = nearest.minimise(0.0)
    except Infeasible:
        # The floor makes a long step along a faint direction look like a conflict.
        # Without it, and with all rows, the columns' units make no difference.
        parts.append((fixed.features, np.ones(fixed.features.n_rows)))
        nearest = _drift_from(start, sets, parts, 0.0, backend)
        point = nearest.minimise(0.0)
    if gamma is None or float(xp.linalg.vector_norm(point)) <= gamma:
        return point
    binding = nearest.project.binding_rows
    # Aim inside, for this point cannot be shortened afterwards.
    with suppress(Infeasible):  # which the point so far shows to be false
        point = minimise_in_ball(nearest, max(gamma * (1 - 1e-6), 1e-300), 0.0, backend)
        binding = nearest.project.binding_rows
    if (norm := float(xp.linalg.vector_norm(point))) > gamma:
        raise TooFar(binding, norm)
    return point
