"""Protected rows keep their labels."""

import numpy as np

from skboost._llboost.arrays.backend import Array, Backend, HostArray
from skboost._llboost.constraints.base import Inequalities, LinearConstraint, Outputs
from skboost._llboost.links.base import DecisionLink

# Far above float32's rounding of a logit, and too little to cost any accuracy.
KEPT_MARGIN = 2e-3
# The share of the largest score to which a solver keeps a lead.
ACCURACY = 1e-8


class Leads(LinearConstraint):
    """Each of ``labels`` leads by ``least``, where the old scores were ``scores``.

    ``least`` and ``cushions`` have the shape of the link's leads.
    """

    def __init__(
        self,
        link: DecisionLink,
        scores: HostArray,
        labels: HostArray,
        least: HostArray,
        cushions: HostArray,
        backend: Backend,
    ) -> None:
        self.link, self.scores, self.labels = link, scores, labels
        self.least, self.cushions, self.backend = least, cushions, backend
        self._scores = backend.asarray(scores)
        self._labels = backend.asarray(labels, "bool")
        self._aims = backend.asarray(least + cushions)

    def shortfalls(self, rows: slice, change: Array) -> Array:
        xp, scores = self.backend.xp, self._scores[:, rows] + change
        leads = self.link.leads(scores, self._labels[:, rows], xp)
        return xp.max(self._aims[:, rows] - leads, axis=0)

    def inequalities(self, rows: HostArray, change: HostArray) -> Inequalities:
        scores, labels = self.scores[:, rows] + change, self.labels[:, rows]
        least, cushions = self.least[:, rows], self.cushions[:, rows]
        leads = self.link.leads(scores, labels, np)
        worst = np.argmax(least + cushions - leads, axis=0), np.arange(len(rows))
        contrasts = self.link.contrasts(scores, labels, worst[0])
        old_leads = leads[worst] - np.vecdot(contrasts, change.T)
        return Inequalities(contrasts, least[worst] - old_leads, cushions[worst])

    def _misses(self, rows: slice, after: Outputs, tolerance: float) -> HostArray:
        leads = self.link.leads(after.scores, self.labels[:, rows], np)
        return ~(leads >= self.least[:, rows] - tolerance).all(axis=0)


class KeepLabels(Leads):
    """Each row keeps its label, and its lead up to ``margin``.

    ``rounding`` is what the real model's sums may be off by.
    """

    def __init__(
        self,
        link: DecisionLink,
        scores: HostArray,
        margin: float,
        rounding: float,
        backend: Backend,
    ) -> None:
        labels = link.decide(scores)
        leads = link.leads(scores, labels, np)
        least = np.minimum(leads, margin)
        # No row is asked for more than it had, so that no change at all is allowed.
        # Only a tie is: rounding alone would decide it otherwise.
        cushions = np.minimum(leads - least, rounding + 1e-5 * margin)
        cushions[leads <= 1e-12 * np.abs(scores).max()] = max(KEPT_MARGIN, rounding)
        super().__init__(link, scores, labels, least, cushions, backend)
        self.tolerance = rounding + ACCURACY * np.abs(scores).max()

    def broken(self, rows: slice, before: Outputs, after: Outputs) -> HostArray:
        flipped = np.any(after.labels != before.labels, axis=0)
        return flipped | self._misses(rows, after, self.tolerance)
