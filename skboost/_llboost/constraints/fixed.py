"""Some new rows come out right."""

import numpy as np

from skboost._llboost.arrays.backend import Array, Backend, HostArray
from skboost._llboost.constraints.base import (
    Constraint,
    Inequalities,
    LinearConstraint,
    Outputs,
    contrast,
)
from skboost._llboost.constraints.drift import largest, pull_back
from skboost._llboost.constraints.labels import KEPT_MARGIN, Leads, with_wrong
from skboost._llboost.links.base import DecisionLink

FIXED_MARGIN = 0.1


class FixLabels(Leads, Constraint):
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

    def excess(self, rows: slice, before: Outputs, after: Outputs) -> Array:
        labels = self.labels[:, rows]
        misses = self.least[:, rows] - self.link.leads(after.scores, labels, np)
        return with_wrong(misses.max(axis=0), after.labels, labels)


class FixValues(LinearConstraint, Constraint):
    """Each row's outputs become ``targets``, which its scores do by ``needed``."""

    is_equality = True

    def __init__(
        self, needed: HostArray, targets: HostArray, tolerance: float, backend: Backend
    ) -> None:
        self.targets, self.needed = targets, needed
        self.tolerance, self.backend = tolerance, backend

    def shortfalls(self, rows: slice, change: Array) -> Array:
        return largest(change - self.backend.asarray(self.needed[:, rows]))

    def inequalities(self, rows: HostArray, change: HostArray) -> Inequalities:
        needed = self.needed[:, rows]
        up, down = pull_back(change - needed)
        return Inequalities(up, down, contrast(needed, up, down), np.zeros(len(rows)))

    def excess(self, rows: slice, before: Outputs, after: Outputs) -> Array:
        return largest(after.scores - self.targets[:, rows]) - self.tolerance
