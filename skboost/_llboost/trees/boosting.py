"""Newton boosting in which no leaf moves a protected row farther than it may go.

Each leaf's value is cut back by the ratio test. Rows that cut a leaf back gain weight,
so that later trees avoid them. The number of rounds is chosen by early stopping on
held-out folds. Scores have the shape (n_outputs, n_rows).
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Self

import numpy as np

from skboost._llboost.core.constraints import LinearConstraint
from skboost._llboost.core.held_out import MIN_GROUPS, N_FOLDS, Evidence, assign_folds
from skboost._llboost.core.links import DecisionLink, Link, Quantile, robust_spread
from skboost._llboost.models.tree import Box, Round, Tree, rows_in
from skboost._llboost.trees.grower import TreeGrower, find_gate, hug_protected
from skboost._utils.backend import HostArray
from skboost._utils.containers import evenly_spaced

# The most rows that cuts are chosen on. They are then checked on all.
MAX_SAMPLE = 2000

RATE, MAX_LEAVES = 0.2, 24
# In new rows: a leaf's least weight, and its pull to 0. A protected row that cannot
# move weighs enough to fill a leaf alone.
LEAF_WEIGHT, RIDGE, PINNED_WEIGHT = 4.0, 1.0, 4.0
# Rows that block a leaf gain its new rows' weight, up to so much each, and it fades.
MAX_BLOCKED, FADING = 3.0, 0.9
# The most new rows that a tree is grown on, and protected ones beside the sample.
MAX_NEW, MAX_BLOCKERS = 5000, 1000
# A model that is sure and wrong has next to no curvature, and Newton steps explode.
MAX_NEWTON_STEP = 4.0

# The search ends after so many rounds that gain less than this share of the loss's
# standard error.
PATIENCE, LEAST_GAIN = 13, 0.05
# Without noise it ends once ten rounds bring less than this share of the whole gain.
CONVERGED = 0.01
# The folds promise nothing, so they need not be held back by more rows than this.
MAX_PROTECTED = 50_000


@dataclass(frozen=True)
class NewTable:
    """The rows to learn from."""

    table: HostArray
    scores: HostArray
    targets: HostArray
    weights: HostArray


@dataclass(frozen=True)
class ProtectedTable:
    """Rows with promises, and the room that those leave them.

    A ``pinned`` row has no room at all. ``limits`` takes some of the old scores, and
    gives the constraints on those rows. Of equal rows, one has all their weight.
    """

    table: HostArray
    scores: HostArray
    weights: HostArray
    pinned: HostArray
    limits: Callable[[HostArray], Sequence[LinearConstraint]]

    def take(self, rows: HostArray) -> Self:
        """Return some of the rows, in the order that they have."""
        if len(rows) == len(self.table):
            return self
        return replace(
            self,
            table=np.asfortranarray(self.table[rows]),
            scores=self.scores[:, rows],
            weights=self.weights[rows],
            pinned=self.pinned[rows],
        )

    def sample(self, most: int | None = None) -> HostArray:
        """Return some rows from all over, and no copies."""
        distinct = np.flatnonzero(self.weights)
        return distinct[evenly_spaced(len(distinct), most or MAX_SAMPLE)]

    def overshoot(self, before: HostArray, step: HostArray) -> HostArray:
        """Return by how much a further step is too long for each row; 0 is fine.

        This is the ratio test. Once a constraint binds, its shortfall grows as fast as
        the score that breaks it, so a step that is shorter by this much keeps it.
        """
        length = np.abs(step).max(axis=0)
        if self._rigid.all():
            return np.broadcast_to(length, self.pinned.shape)
        beyond = np.minimum(self._shortfalls(before + step), length)
        return np.where(self._rigid, length, beyond)

    @cached_property
    def _constraints(self) -> Sequence[LinearConstraint]:
        return self.limits(self.scores)

    @cached_property
    def _rigid(self) -> HostArray:
        if self.pinned.all():
            return self.pinned
        # A tie between classes falls short as it is, and is safe only if left alone.
        return self.pinned | (self._shortfalls(np.zeros_like(self.scores)) > 0)

    def _shortfalls(self, change: HostArray) -> HostArray:
        return np.max([c.shortfalls(slice(None), change) for c in self._constraints], 0)


@dataclass(frozen=True)
class TreeProblem:
    """Tables with the same columns, of which some are ``categorical``.

    ``encoded`` has, for each category that is read as numbers, the columns it fills.
    The boxes of rules in force are ``reserved``. A box aims for the writer's
    ``max_cuts``, and a learned tree has half as many levels. If it ``shares_trees``,
    all outputs have the same cuts, for quantiles with trees of their own would cross.
    """

    link: Link
    new: NewTable
    protected: ProtectedTable
    categorical: HostArray
    encoded: list[HostArray]
    reserved: list[Box]
    max_cuts: float
    shares_trees: bool


class Boosting:
    """Adds rounds that learn from some of the new rows.

    ``scores`` follow all the new rows, so the others can judge the rounds.
    """

    def __init__(self, problem: TreeProblem, learned: HostArray, seed: int) -> None:
        self.link, self.new = problem.link, problem.new
        self.scores, self._rng = self.new.scores.copy(), np.random.RandomState(seed)
        new, old = self.new.table, problem.protected
        kinds = problem.categorical, problem.max_cuts / 2
        some = _some(np.flatnonzero(learned))
        self._gate = find_gate(new[some], old.table[old.sample()], *kinds, self._rng)
        self._inside, new_out = rows_in(self._gate, new)
        near, old_out = rows_in(self._gate, old.table)
        self._left_out = np.add(new_out, old_out).tolist()

        # From here on, rows are counted among those inside the gate.
        self._table = new[self._inside]
        self._learned = np.flatnonzero(learned[self._inside])
        self._old = old = old.take(near)
        self._both = np.asfortranarray(np.vstack([self._table, old.table]))
        self._change, self._blocked = np.zeros_like(old.scores), np.zeros(len(near))
        self._sample = old.sample()
        samples = self._table[_some(self._learned)], old.table[self._sample]
        self._grower = TreeGrower(*samples, *kinds)
        self._features = self._grower.features(np.vstack(samples))
        # A segment's first round is one whole step for all of it.
        self._shifts, self._shares_trees = bool(self._gate), problem.shares_trees

    def add_trees(self) -> list[Tree]:
        """Grow one tree for each output, and return those that add anything."""
        own, extra = self._learned, self._blockers()
        others, features = np.concatenate([self._sample, extra]), self._features
        if len(own) > MAX_NEW:
            own = self._rng.choice(own, MAX_NEW, replace=False)
            features = self._grower.features(
                self._both[np.r_[own, len(self._table) + others]]
            )
        elif len(extra):
            more = self._grower.features(self._old.table[extra])
            features = np.hstack([features, more])

        trees, steps, shared = [], list(self._newton(own, others)), None
        if self._shares_trees:
            targets, weights = np.mean(steps, axis=0)
            shared = self._grow(features, targets, weights, others)
        for output, (targets, weights) in enumerate(steps):
            tree = shared or self._grow(features, targets, weights, others)
            if self._gate and 0 < len(others) < len(own):
                tree = hug_protected(tree, self._table[own], self._old.table[others])
            leaves = np.split(tree.apply(self._both), [len(self._table)])
            size = len(tree.cuts)
            grown = np.concatenate([leaves[0][own], leaves[1][others]])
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
                trees.append(Tree(output, tree.cuts, values, counts))
        self._blocked *= FADING
        self._shifts = False
        return trees

    def as_round(self, trees: list[Tree]) -> Round:
        """Return those trees as a model takes them: pruned, and inside the gate."""
        return Round(
            tuple(t.pruned().within(self._gate, self._left_out) for t in trees)
        )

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
            unit = curvature @ weights / weights.sum()
            price = np.where(old.pinned[others], PINNED_WEIGHT, prices[k] / unit)
            masses = weights / weights.mean() * curvature / unit
            # A protected row's target is its old score.
            targets = -np.concatenate([slopes[k] / curvature, change[k]])
            yield targets, np.concatenate([masses, price * old.weights[others]])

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
        weights = weights.copy()
        weights[len(weights) - len(others) :] += self._blocked[others]
        return self._grower.grow(
            features,
            targets,
            weights,
            self._rng,
            max_leaves=MAX_LEAVES,
            least_weight=0.999 * min(LEAF_WEIGHT, weights.sum() / 2),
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


def _some(rows: HostArray) -> HostArray:
    return rows[evenly_spaced(len(rows), MAX_NEW)]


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


def until_converged(
    problem: TreeProblem, rounds: Iterator[HostArray]
) -> Iterator[HostArray]:
    """Pass on each round's scores, until the loss has all but stopped falling."""
    new, losses = problem.new, list[float]()
    for scores in chain([new.scores], rounds):
        losses.append(problem.link.loss(scores, new.targets, np)[0] @ new.weights)
        if len(losses) > 1:
            yield scores
        if len(losses) > 10 and losses[-11] - losses[-1] <= CONVERGED * (
            losses[0] - losses[-1]
        ):
            return


def choose_rounds(
    problem: TreeProblem,
    groups: HostArray,
    most: int,
    seed: int,
    record: Callable[[HostArray, float], object],
) -> tuple[int, Evidence]:
    """Return the best number of rounds, or 0 unless its gain is clear, and that gain.

    Rows of one of the ``groups`` are held out together.
    ``record`` is shown the held-out scores and their loss, first and after each round.
    """
    new, link = problem.new, problem.link
    weights = new.weights / new.weights.sum()
    shares = np.bincount(groups, weights)

    def by_group(scores: HostArray) -> HostArray:
        losses, slopes = link.loss(scores, new.targets, np)
        if isinstance(link, DecisionLink):
            # The Brier score: a few sure mistakes would end the log loss's fall early.
            losses = np.sum((link.temperature * slopes) ** 2, axis=0)
            if link.scoring == "accuracy":
                losses += (link.decide(scores) != new.targets).any(axis=0)
        return np.bincount(groups, losses * weights)

    def error_of(gains: HostArray) -> float:
        n = max(2, len(shares))
        return math.sqrt(n / (n - 1)) * float(
            np.linalg.norm(gains - shares * gains.sum())
        )

    first = best = by_group(new.scores)
    totals, last_gain = [float(first.sum())], 0
    record(new.scores, totals[0])
    if len(shares) >= MIN_GROUPS:
        if len((old := problem.protected).table) > MAX_PROTECTED:
            problem = replace(problem, protected=old.take(old.sample(MAX_PROTECTED)))
        folds = assign_folds(groups, new.targets, N_FOLDS)
        runs = [
            Boosting(problem, folds != fold, seed + fold) for fold in range(N_FOLDS)
        ]
        while len(totals) <= min(most, last_gain + PATIENCE):
            for run in runs:
                run.add_trees()
            losses = by_group(scores := np.choose(folds, [run.scores for run in runs]))
            totals.append(float(losses.sum()))
            record(scores, totals[-1])
            if totals[-1] < best.sum():
                best = losses
            if totals[-1] < totals[last_gain] - LEAST_GAIN * error_of(best):
                last_gain = len(totals) - 1
    gain, error = totals[0] - min(totals), error_of(first - best)
    # All the rows together bear more rounds than a fold's share of them.
    n_rounds = min(int(np.argmin(totals)) * 4 // 3, len(totals) - 1) * (gain > error)
    return n_rounds, Evidence(totals[0], gain, error, len(shares))
