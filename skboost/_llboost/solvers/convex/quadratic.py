"""A quadratic objective, whose best allowed point is the nearest to its minimum."""

from collections.abc import Sequence

from skboost._llboost.arrays.backend import Array, Backend
from skboost._llboost.solvers.convex.eigenbasis import Eigenbasis
from skboost._llboost.solvers.convex.hessian import InverseHessian
from skboost._llboost.solvers.convex.minimiser import Minimiser, rotated_sets
from skboost._llboost.solvers.convex.projection import Projection
from skboost._llboost.solvers.problem import FixedRows, PricedRows


class Quadratic(Minimiser):
    """Minimises ``energy * point**2 / 2 - pull * point``, in an eigenbasis."""

    accuracy = 1e-7

    def __init__(
        self,
        eigenbasis: Eigenbasis,
        energy: Array,
        pull: Array,
        sets: Sequence[PricedRows | FixedRows | None],
        backend: Backend,
    ) -> None:
        self.eigenbasis, self.backend = eigenbasis, backend
        self.energy, self.pull = energy, pull
        self.project = Projection(rotated_sets(sets, eigenbasis), backend)

    def minimise(self, penalty: float) -> Array:
        hessian = InverseHessian(self.energy, self.backend)
        hessian.set_penalty(penalty)
        self.penalty, self.n_steps = penalty, self.n_steps + 1
        return self.eigenbasis.restore(self.project(hessian.times(self.pull), hessian))

    def constrain(self, rows: FixedRows) -> None:
        """Keep the constraints of these rows too, from now on."""
        self.project.add(*rotated_sets([rows], self.eigenbasis))
