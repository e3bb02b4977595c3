"""Protected rows keep their labels."""

import numpy as np
from array_api_compat import array_namespace

from skboost._llboost.arrays.backend import Array, Backend, HostArray
from skboost._llboost.constraints.base import (
    Constraint,
    Inequalities,
    LinearConstraint,
    Outputs,
    contrast,
)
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
        self._labels = backend.asarray(labels, labels.dtype.name)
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
        up, down = self.link.contrasts(scores, labels, worst[0])
        old_leads = leads[worst] - contrast(change, up, down)
        return Inequalities(up, down, least[worst] - old_leads, cushions[worst])


class KeepLabels(Constraint):
    """Each row keeps its label, and its lead up to ``margin``.

    ``rounding`` is what the real model's sums may be off by.
    """

    def __init__(self, link: DecisionLink, margin: float, rounding: float) -> None:
        self.link, self.margin, self.rounding = link, margin, rounding

    def excess(self, rows: slice, before: Outputs, after: Outputs) -> Array:
        xp = array_namespace(before.scores)
        old, new = (
            self.link.leads(o.scores, before.labels, xp) for o in (before, after)
        )
        size = xp.maximum(xp.max(before.scores), -xp.min(before.scores))
        least = xp.minimum(old, self.margin) - (self.rounding + ACCURACY * size)
        return with_wrong(xp.max(least - new, axis=0), after.labels, before.labels)

    def on_rows(self, scores: HostArray, backend: Backend) -> LinearConstraint:
        labels = self.link.decide(scores)
        leads = self.link.leads(scores, labels, np)
        least = np.minimum(leads, self.margin)
        # No row is asked for more than it had, so that no change at all is allowed.
        # Only a tie is: rounding alone would decide it otherwise.
        cushions = np.minimum(leads - least, self.rounding + 1e-5 * self.margin)
        tied = leads <= 1e-12 * np.abs(scores).max()
        cushions[tied] = max(KEPT_MARGIN, self.rounding)
        return Leads(self.link, scores, labels, least, cushions, backend)


def with_wrong(excess: Array, labels: Array, wanted: Array) -> Array:
    """Make the excess positive wherever a label is not the one wanted."""
    xp = array_namespace(excess)
    wrong = xp.any(labels != wanted, axis=0)
    return xp.where(wrong, xp.maximum(excess, 1e-30), excess)
