"""Some new rows come out right."""

import numpy as np

from skboost._llboost.arrays.backend import Array, Backend, HostArray
from skboost._llboost.constraints.base import Inequalities, LinearConstraint, Outputs
from skboost._llboost.constraints.drift import pull_back
from skboost._llboost.constraints.labels import KEPT_MARGIN, Leads
from skboost._llboost.links.base import DecisionLink

FIXED_MARGIN = 0.1


class FixLabels(Leads):
    """Each row's true label wins, by that row's entry of ``margins``."""

    def __init__(
        self,
        link: DecisionLink,
        scores: HostArray,
        labels: HostArray,
        margins: HostArray,
        rounding: float,
        backend: Backend,
    ) -> None:
        least = np.broadcast_to(margins, link.leads(scores, labels, np).shape)
        cushions = np.where(least > 0, 1e-3 * least, KEPT_MARGIN) + 4 * rounding
        super().__init__(link, scores, labels, least, cushions, backend)

    def broken(self, rows: slice, before: Outputs, after: Outputs) -> HostArray:
        wrong = np.any(after.labels != self.labels[:, rows], axis=0)
        return wrong | self._misses(rows, after, 0.0)


class FixValues(LinearConstraint):
    """Each row's outputs become ``targets``, which its scores do by ``needed``."""

    def __init__(
        self, needed: HostArray, targets: HostArray, tolerance: float, backend: Backend
    ) -> None:
        self.targets, self.needed = targets, needed
        self.tolerance, self.backend = tolerance, backend

    def shortfalls(self, rows: slice, change: Array) -> Array:
        errors = change - self.backend.asarray(self.needed[:, rows])
        return self.backend.xp.max(self.backend.xp.abs(errors), axis=0)

    def inequalities(self, rows: HostArray, change: HostArray) -> Inequalities:
        needed = self.needed[:, rows]
        contrasts = pull_back(change - needed)
        bounds = np.vecdot(contrasts, needed.T)
        return Inequalities(contrasts, bounds, np.zeros(len(rows)))

    def broken(self, rows: slice, before: Outputs, after: Outputs) -> HostArray:
        errors = np.abs(after.scores - self.targets[:, rows])
        return ~(errors <= self.tolerance).all(axis=0)
