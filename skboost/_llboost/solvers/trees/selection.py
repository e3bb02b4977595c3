"""Choosing the number of rounds from the losses of held-out new rows."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from skboost._llboost.arrays.backend import HostArray
from skboost._llboost.links.base import DecisionLink
from skboost._llboost.solvers.convex.folds import N_FOLDS, deal
from skboost._llboost.solvers.convex.selection import MIN_GROUPS, Evidence
from skboost._llboost.solvers.trees.boosting import Boosting
from skboost._llboost.solvers.trees.problem import TreeProblem

# The search ends after so many rounds that gain less than this share of the loss's
# standard error.
PATIENCE, LEAST_GAIN = 20, 0.05
# The folds promise nothing, so they need not be held back by more rows than this.
MAX_PROTECTED = 50_000


def choose_rounds(
    problem: TreeProblem,
    most: int,
    seed: int,
    record: Callable[[HostArray, float], object],
) -> tuple[int, Evidence]:
    """Return the best number of rounds, or 0 unless its gain is clear, and that gain.

    ``record`` is shown the held-out scores and their loss, first and after each round.
    """
    new, link = problem.new, problem.link
    weights = new.weights / new.weights.sum()
    shares = np.bincount(new.groups, weights)

    def by_group(scores: HostArray) -> HostArray:
        losses, slopes = link.loss(scores, new.targets, np)
        if isinstance(link, DecisionLink):
            # The Brier score: a few sure mistakes would end the log loss's fall early.
            losses = np.sum((link.temperature * slopes) ** 2, axis=0)
            if link.scoring == "accuracy":
                losses += (link.decide(scores) != new.targets).any(axis=0)
        return np.bincount(new.groups, losses * weights)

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
        folds = deal(new.groups, new.targets, N_FOLDS)
        runs = [
            Boosting(problem, folds != fold, seed + fold) for fold in range(N_FOLDS)
        ]
        while len(totals) <= min(most, last_gain + PATIENCE):
            for run in runs:
                run.add_round()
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
