"""The rows whose class a random candidate might change, and what each is worth."""

import math

import numpy as np
from scipy.special import ndtri

from skboost._llboost.arrays.backend import (
    BLOCK_ENTRIES,
    Array,
    HostArray,
    block_slices,
)
from skboost._llboost.links.base import DecisionLink
from skboost._llboost.solvers.metrics import predicted_labels
from skboost._llboost.solvers.random.class_screen import ClassScreen
from skboost._llboost.solvers.random.screen import SHORTEST_STAGE, Screen
from skboost._llboost.solvers.random.setup import Search

# A row is dropped if a candidate moves its decisive margin past 0 less often than this.
NEGLIGIBLE_FLIP_PROBABILITY = 1e-6
ROWS_PER_BLOCK = 512
# From this many classes and such rows on, a basis for each class is the cheaper screen.
MANY_CLASSES, MANY_ROWS = 32, 512


class FlippableRows:
    """Scores points of the unit sphere, scaled by ``gamma``, on the rows they can flip.

    New row i earns ``credit[i]`` if its class is ``labels[i]``. A protected row
    that has to keep its label costs more, if it flips, than all of them can earn.
    """

    def __init__(
        self, search: Search, gamma: float, labels: HostArray, credit: HostArray
    ) -> None:
        self.backend = backend = search.backend
        xp, space, outputs = backend.xp, search.space, search.new.scores
        n_validation, n_outputs = len(labels), len(outputs)
        link = search.problem.link
        assert isinstance(link, DecisionLink)
        if (protected := search.kept_scores) is not None:
            outputs = np.hstack([outputs, protected])
            labels = np.r_[labels, link.decide(protected)[0]]
            credit = np.r_[credit, np.full(protected.shape[1], 2 * credit.sum() or 1.0)]
        targets = link.targets(labels, n_outputs)
        margins = link.leads(outputs, targets, np)[0]
        right = (link.decide(outputs) == targets)[0]
        ends = np.array(link.contrasts(outputs, targets, np.zeros_like(labels)))
        self.baseline = float(credit[:n_validation] @ right[:n_validation])

        # A margin moves by reach * (a coordinate on the unit sphere), and that
        # coordinate has lighter tails than a Gaussian of variance 1 / n_dimensions.
        self._n_dimensions = n_outputs * space.n_features
        lengths = np.sqrt(backend.to_host(xp.vecdot(search.features, search.features)))
        reach = gamma * lengths * math.sqrt(min(2, n_outputs))
        limit = -ndtri(NEGLIGIBLE_FLIP_PROBABILITY) / math.sqrt(self._n_dimensions)
        near = np.flatnonzero((np.abs(margins) < min(1, limit) * reach) & (credit > 0))
        near = near[np.argsort(np.abs(margins[near]) / reach[near], kind="stable")]
        # The most fragile protected rows come first, since one flip rejects. Then the
        # wrong rows, since they bound the gain, and then the most fragile of the rest.
        turn = right[near] * 1
        turn[np.flatnonzero(near >= n_validation)[:SHORTEST_STAGE]] = -1
        near = near[np.argsort(turn, kind="stable")]

        self._stakes = np.where(right, -credit, credit)[near]
        self.on_offer = float(self._stakes[self._stakes > 0].sum())
        self._reach, self._margins = reach[near], np.abs(margins[near])
        self._ends = np.where(right, ends[::-1], ends)[:, near]
        self._features = gamma * xp.take(
            search.features, backend.asarray(near, "int64"), axis=0
        )
        self._rough = xp.astype(self._features, xp.float32)
        outputs = outputs[:, near]
        if n_outputs > 1:
            outputs = outputs - outputs.max(axis=0)  # keeps margins exact in float32
        self._outputs = backend.asarray(outputs, "float32")
        self._labels = backend.asarray(labels[near], "int64")
        self._credit = backend.asarray(credit[near])

    def screen(self) -> Screen | ClassScreen:
        """Return the screen that bounds the gains on these rows."""
        n_classes, n_rows = self._outputs.shape
        by_class = n_classes >= MANY_CLASSES and n_rows >= MANY_ROWS
        return (ClassScreen if by_class else Screen)(
            self._features / self.backend.asarray(self._reach[:, None]),
            self._ends,
            n_classes,
            self._margins / self._reach,
            self._stakes,
            self._n_dimensions,
            self.backend,
        )

    def gains(self, points: Array, floor: float) -> Array:
        """Return each candidate's gain, or -inf once it cannot pass ``floor``."""
        backend, xp = self.backend, self.backend.xp
        size = points.shape[0]
        # Start from every row being right, and pay for each one that is not.
        bounds, alive = np.full(size, self.on_offer), np.arange(size)
        for rows in block_slices(
            self._labels.shape[0], BLOCK_ENTRIES // ROWS_PER_BLOCK
        ):
            outputs = backend.times(points, self._rough[rows, :].T)
            outputs += self._outputs[:, rows]
            wrong = predicted_labels(outputs, backend) != self._labels[rows]
            bounds[alive] -= backend.to_host(
                xp.astype(wrong, xp.float64) @ self._credit[rows]
            )
            keep = np.flatnonzero(bounds[alive] > floor)
            alive = alive[keep]
            if not len(alive):
                break
            points = xp.take(points, backend.asarray(keep, "int64"), axis=0)
        return np.where(bounds > floor, bounds, -np.inf)
