"""Choosing the penalty, and so gamma, from the losses of held-out rows."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy.optimize import brentq

from skboost._llboost.arrays.backend import Array, HostArray, block_slices
from skboost._llboost.links.base import DecisionLink
from skboost._llboost.links.identity import Identity
from skboost._llboost.solvers.convex.minimiser import Step
from skboost._llboost.solvers.problem import Problem

# With fewer groups of new rows a standard error means nothing.
MIN_GROUPS = 5
# The most that held-out scores are scaled by, and how many of them decide that.
MAX_SHARPNESS, MAX_ENTRIES = 30, 2**19


@dataclass(frozen=True)
class Evidence:
    """The held-out loss of the head, the best step's gain, and its standard error."""

    loss: float
    gain: float
    error: float
    n_groups: int


@dataclass(frozen=True)
class Choice:
    """The step chosen, its place on the path, and the share of it that is safe to take.

    Place 0 is the head itself.
    """

    index: int
    step: Step
    share: float
    evidence: Evidence


def choose_step(
    problem: Problem, path: Iterable[Step], record: Callable[[Step, float], object]
) -> Choice:
    """Take the smallest step whose held-out loss is not clearly above the least.

    ``record`` is shown each step that is tried, with its mean held-out loss.
    docs/llboost-method.md gives the reasons for the rule.
    """
    new, backend = problem.new, problem.backend
    weights = new.weights / new.weights.sum()
    shares, classifies = (
        np.bincount(new.groups, weights),
        isinstance(problem.link, DecisionLink),
    )
    steps: list[Step] = []
    losses: list[HostArray] = []
    totals: list[float] = []

    def take(step: Step) -> None:
        measure = _decision_losses if classifies else row_losses
        losses.append(
            np.bincount(new.groups, measure(problem, step.held_out) * weights)
        )
        totals.append(float(losses[-1].sum()))
        record(step, totals[-1])
        steps.append(replace(step, held_out=None))

    def compare(index: int) -> tuple[float, float]:
        """Return a step's excess over the best, and its standard error."""
        # Paired: what makes a row hard for every step cancels in the difference.
        excess = losses[index] - losses[totals.index(min(totals))]
        n = max(2, len(shares))
        spread = np.linalg.norm(excess - shares * excess.sum())
        return float(excess.sum()), float(spread * math.sqrt(n / (n - 1)))

    zero = backend.zeros(len(new.scores), new.features.size)
    take(Step(math.inf, zero, backend.asarray(new.scores)))
    closed_form = isinstance(problem.link, Identity)
    for step in path if len(shares) >= MIN_GROUPS else ():
        take(step)
        rise = totals[-1] - min(totals)
        if rise > (0.1 if closed_form else 0.02) * abs(min(totals)):
            break
        if not closed_form:  # each step of an iterative solver costs more than the last
            gain, error = compare(0)
            if rise > error / 10 and gain > 2 * error:
                break

    risk = 1.0 if classifies else _risk(problem)
    needed = 1.0 if classifies else min(risk, 50 / len(shares))
    index = 0
    while (found := compare(index))[0] > needed * found[1]:
        index += 1
    gain, error = compare(0)
    # The harm of a wild row grows with the square of the step, and the gain does not.
    doubt = min(1.0, 3 * error / (gain or 1.0)) ** 2 * max(0.0, risk - 1) / 3
    evidence = Evidence(totals[0], gain, error, len(shares))
    return Choice(index, steps[index], 1 - 0.4 * doubt, evidence)


def row_losses(problem: Problem, scores: Array) -> HostArray:
    """Return the loss of each new row at these scores."""
    backend, targets = problem.backend, problem.new.targets
    losses = [
        problem.link.loss(
            scores[:, rows], backend.asarray(targets[:, rows]), backend.xp
        )
        for rows in block_slices(targets.shape[1], scores.shape[0])
    ]
    return backend.to_host(backend.xp.concat([values for values, _ in losses]))


def _decision_losses(problem: Problem, scores: Array) -> HostArray:
    """Return each row's loss at the best sharpness, plus a half if it is wrong.

    A step that only makes a timid head more confident lowers the plain loss, and can
    cost much accuracy while it does.
    """
    link, new = problem.link, problem.new
    assert isinstance(link, DecisionLink)
    losses = row_losses(problem, _best_sharpness(problem, scores) * scores)
    if link.scoring != "accuracy":
        return losses
    return (
        losses
        + (link.decide(problem.backend.to_host(scores)) != new.targets).any(0) / 2
    )


def _best_sharpness(problem: Problem, scores: Array) -> float:
    """Return the multiple of the scores, from 1 up, at which their loss is least."""
    backend, xp, new = problem.backend, problem.backend.xp, problem.new
    link, rows = problem.link, slice(None, None, -(-new.scores.size // MAX_ENTRIES))
    assert isinstance(link, DecisionLink)
    scores, weights = scores[:, rows], backend.asarray(new.weights[rows])
    targets = backend.asarray(new.targets[:, rows])
    # Softened targets keep the answer finite on rows that are all right.
    rise = -link.slope(scores, targets, 0.0, xp) / float(new.groups.max() + 2)

    @cache
    def slope(log_sharpness: float) -> float:
        slopes = link.slope(scores, targets, math.exp(log_sharpness), xp)
        return float((slopes + rise) @ weights)

    if slope(0.0) >= 0:
        return 1.0
    if slope(math.log(MAX_SHARPNESS)) <= 0:
        return MAX_SHARPNESS
    return math.exp(brentq(slope, 0.0, math.log(MAX_SHARPNESS), xtol=0.01))


def _risk(problem: Problem) -> float:
    """Return up to 4 where a standard error understates the risk, and else less.

    If few rows and few directions hold what the projection leaves, as with collinear
    spectra, an unseen row may lie far beyond them all, and a perturbation that looked
    safe out of fold moves it wildly.
    """
    new, backend = problem.new, problem.backend
    rows = np.unique(np.linspace(0, len(new.weights) - 1, 256).astype(int))
    features, shares = (
        new.features.take(rows),
        new.weights[rows] / new.weights[rows].sum(),
    )
    kernel = features.matrix @ features.matrix.T
    kernel = kernel.toarray() if features.is_sparse else backend.to_host(kernel)
    kernel = kernel / (kernel.diagonal() @ shares or math.inf)
    kurtosis = kernel.diagonal() ** 2 @ shares
    concentration = math.sqrt(shares @ kernel**2 @ shares)  # 1 / sqrt(effective rank)
    return min(4.0, 3 * kurtosis * concentration)
