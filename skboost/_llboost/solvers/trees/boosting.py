"""Rounds of boosting, in which no leaf takes more room than its protected rows have."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.links.base import DecisionLink, Link
from skboost._llboost.links.quantile import Quantile, robust_spread
from skboost._llboost.solvers.trees.gate import find_gate, hug_protected
from skboost._llboost.solvers.trees.grower import Grower
from skboost._llboost.solvers.trees.problem import TreeProblem
from skboost._llboost.solvers.trees.tree import Round, Tree, rows_in

RATE, MAX_LEAVES, SHARE_OF_COLUMNS = 0.15, 24, 0.5
# In new rows: a leaf's least weight, and its pull to 0. A protected row that cannot
# move weighs enough to fill a leaf alone.
LEAF_WEIGHT, RIDGE, PINNED_WEIGHT = 4.0, 1.0, 4.0
# Rows that block a leaf gain its new rows' weight, up to so much each, and it fades.
MAX_BLOCKED, FADING = 3.0, 0.9
# The most new rows that a tree is grown on, and protected ones beside the sample.
MAX_NEW, MAX_BLOCKERS = 5000, 1000
# A model that is sure and wrong has next to no curvature, and Newton steps explode.
MAX_NEWTON_STEP = 4.0


class Boosting:
    """Adds rounds that learn from some of the new rows.

    ``scores`` follow all the new rows, so the others can judge the rounds.
    """

    def __init__(self, problem: TreeProblem, learned: HostArray, seed: int) -> None:
        self.link, self.new = problem.link, problem.new
        self.scores, self._rng = self.new.scores.copy(), np.random.RandomState(seed)
        new, old, kinds = self.new.table, problem.protected, problem.categorical
        self._gate = find_gate(new[learned], old.table[old.sample()], kinds, self._rng)
        self._inside, new_out = rows_in(self._gate, new)
        near, old_out = rows_in(self._gate, old.table)
        self._left_out = np.add(new_out, old_out).tolist()

        # From here on, rows are counted among those inside the gate.
        self._table, self._learned = (
            new[self._inside],
            learned[self._inside].nonzero()[0],
        )
        self._old = old = old.take(near)
        self._change, self._blocked = np.zeros_like(old.scores), np.zeros(len(near))
        self._sample = old.sample()
        sample = old.table[self._sample]
        self._grower = Grower.of(self._table[self._learned], sample, kinds)
        self._features = self._grower.features(np.vstack([self._table, sample]))
        # A segment's first round is one whole step for all of it.
        self._shifts = bool(self._gate)

    def add_round(self) -> Round:
        """Grow one tree for each output, and return those that add anything."""
        own, extra = self._learned, self._blockers()
        if len(own) > MAX_NEW:
            own = self._rng.choice(own, MAX_NEW, replace=False)
        others = np.r_[self._sample, extra]
        features = self._features[np.r_[own, len(self._table) : len(self._features)]]
        if len(extra):
            features = np.vstack(
                [features, self._grower.features(self._old.table[extra])]
            )

        trees, steps, shared = [], list(self._newton(own, others)), None
        if isinstance(self.link, Quantile):  # trees of their own would make them cross
            targets, weights = np.mean(steps, axis=0)
            shared = self._grow(features, targets, weights, others)
        for output, (targets, weights) in enumerate(steps):
            tree = shared or self._grow(features, targets, weights, others)
            tree = replace(tree, output=output)
            if self._gate and 0 < len(others) < len(own):
                tree = hug_protected(tree, self._table[own], self._old.table[others])
            leaves = tree.apply(self._table), tree.apply(self._old.table)
            size, grown = len(tree.cuts), np.r_[leaves[0][own], leaves[1][others]]
            values = np.bincount(grown, weights * targets, size)
            values *= (1 if self._shifts else RATE) / (
                np.bincount(grown, weights, size) + RIDGE
            )
            n_new = np.bincount(grown[: len(own)], minlength=size)
            # Only new rows are a reason to change a score.
            values = self._shrunk(np.where(n_new, values, 0), output, leaves[1], n_new)
            if values.any():
                self.scores[output, self._inside] += values[leaves[0]]
                self._change[output] += values[leaves[1]]
                counts = np.bincount(np.concatenate(leaves), minlength=size)
                tree = replace(tree, values=values, counts=counts).pruned()
                trees.append(tree.within(self._gate, self._left_out))
        self._blocked *= FADING
        self._shifts = False
        return Round(tuple(trees))

    def _newton(
        self, own: HostArray, others: HostArray
    ) -> Iterator[tuple[HostArray, HostArray]]:
        """Yield each output's targets and weights, for these new and protected rows."""
        rows, old, change = self._inside[own], self._old, self._change[:, others]
        scores, weights = self.scores[:, rows], self.new.weights[rows]
        truth = self.new.targets[:, rows]
        link = self.link
        if isinstance(link, Quantile):  # steps must shrink as the errors do
            link = Quantile(
                np.ravel(link.levels).tolist(), robust_spread(scores - truth, weights)
            )
        slopes = link.loss(scores, truth, np)[1]
        curvatures = _curvatures(link, scores, slopes)
        if isinstance(link, Quantile) and len(link.levels) > 1:
            slopes = slopes + curvatures * _crossing(link, scores)
        if self.link.needs_rows and not isinstance(self.link, DecisionLink):
            for _ in range(4):  # under a log link, a Newton step may pass its target
                beyond = self.link.loss(scores - slopes / curvatures, truth, np)[1]
                curvatures = np.where(beyond * slopes < 0, 1.5, 1.0) * curvatures
        prices = _curvatures(self.link, old.scores[:, others] + change, 0.0)
        for k, curvature in enumerate(curvatures):
            unit = np.average(curvature, weights=weights)
            price = np.where(old.pinned[others], PINNED_WEIGHT, prices[k] / unit)
            masses = weights / weights.mean() * curvature / unit
            # A protected row's target is its old score.
            targets = -np.r_[slopes[k] / curvature, change[k]]
            yield targets, np.r_[masses, price * old.weights[others]]

    def _grow(
        self,
        features: HostArray,
        targets: HostArray,
        weights: HostArray,
        others: HostArray,
    ) -> Tree:
        """Return a tree's shape, which tends to avoid the rows that blocked others."""
        if self._shifts:
            return Tree.leaf(0)
        weights = (
            weights + np.r_[np.zeros(len(weights) - len(others)), self._blocked[others]]
        )
        return self._grower.grow(
            features,
            targets,
            weights,
            max_leaf_nodes=MAX_LEAVES,
            max_features=SHARE_OF_COLUMNS,
            min_weight_fraction_leaf=min(0.5, 0.999 * LEAF_WEIGHT / weights.sum()),
            random_state=self._rng,
        )

    def _shrunk(
        self, values: HostArray, output: int, leaves: HostArray, n_new: HostArray
    ) -> HostArray:
        """Cut each leaf's value down to the room that its protected rows have left."""
        step = np.zeros_like(self._change)
        step[output] = values[leaves]
        overshoot = self._old.overshoot(self._change, step)
        blockers = np.flatnonzero(overshoot > 0)
        blocked, cutback = leaves[blockers], np.zeros(len(values))
        np.maximum.at(cutback, blocked, overshoot[blockers])
        shares = n_new[blocked] / np.bincount(blocked)[blocked]
        self._blocked[blockers] += np.minimum(shares, MAX_BLOCKED)
        # What rounding leaves of a value is not worth a leaf.
        left = np.abs(values) - cutback
        return np.where(left > 1e-3 * np.abs(values), np.sign(values) * left, 0.0)

    def _blockers(self) -> HostArray:
        """Return the rows outside the sample that have blocked the most of late."""
        if len(self._sample) == len(self._blocked):
            return self._sample[:0]
        blocked = self._blocked * (self._old.weights > 0)
        blocked[self._sample] = 0
        rows = np.flatnonzero(blocked > 0.01)
        return rows[np.argsort(-blocked[rows], kind="stable")[:MAX_BLOCKERS]]


def _crossing(link: Quantile, scores: HostArray) -> HostArray:
    """Return the gradient of a penalty on quantiles that cross, or nearly do.

    The old model's quantiles each have their own errors, which the pinball loss alone
    is slow to remove. Two neighbours should be at least 0.6 of their mean distance
    apart.
    """
    order, gradient = np.argsort(np.ravel(link.levels)), np.zeros_like(scores)
    distances = np.diff(scores[order], axis=0)
    least = 0.6 * np.abs(distances.mean(axis=1, keepdims=True))
    lack = 2 * np.maximum(least - distances, 0)
    gradient[order[:-1]] += lack
    gradient[order[1:]] -= lack
    return gradient


def _curvatures(link: Link, scores: HostArray, slopes: HostArray | float) -> HostArray:
    """Return the loss's second derivative in each score, but no less than is safe."""
    if isinstance(link, DecisionLink):
        shares, unit = link.mean(scores, np), link.temperature
        exact = np.maximum(shares * (1 - shares), 1e-6) / unit**2
        return np.maximum(exact, np.abs(slopes) / (MAX_NEWTON_STEP * unit))
    exact = np.broadcast_to(link.curvature(scores, np), scores.shape)
    if not link.needs_rows:  # it is the same everywhere, and scores have any unit
        return exact
    return np.maximum(exact, np.abs(slopes) / MAX_NEWTON_STEP)
