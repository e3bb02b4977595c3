"""Choosing the penalty, and so gamma, from the losses of held-out rows."""

import math
from collections.abc import Callable, Iterable
from functools import cache
from dataclasses import dataclass, replace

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
    errors_needed: float
    n_groups: int


@dataclass(frozen=True)
class Choice:
    """The step chosen and its place on the path, where 0 is the head itself."""

    index: int
    step: Step
    evidence: Evidence


def choose_step(
    problem: Problem, path: Iterable[Step], record: Callable[[Step, float], object]
) -> Choice:
    """Take the smallest step whose held-out loss is not clearly above the least.

    ``record`` is shown each step that is tried, with its mean held-out loss.
    """
    new, backend = problem.new, problem.backend
    shares = np.bincount(new.groups, new.weights) / new.weights.sum()
    steps: list[Step] = []
    losses: list[HostArray] = []
    sharpness = [1.0]

    def take(step: Step) -> None:
        scores = step.held_out
        if isinstance(problem.link, DecisionLink):
            sharpness.append(_best_sharpness(problem, scores, sharpness[-1]))
            scores = sharpness[-1] * scores
        weighted = row_losses(problem, scores) * new.weights / new.weights.sum()
        losses.append(np.bincount(new.groups, weighted))
        record(step, float(losses[-1].sum()))
        steps.append(replace(step, held_out=None))

    def compare(index: int) -> tuple[float, float]:
        """Return a step's excess over the best, and its standard error."""
        # Paired: what makes a row hard for every step cancels in the difference.
        excess, n = losses[index] - min(losses, key=np.sum), max(2, len(shares))
        spread = np.linalg.norm(excess - shares * excess.sum())
        return float(excess.sum()), float(spread * math.sqrt(n / (n - 1)))

    zero = backend.zeros(len(new.scores), new.features.size)
    take(Step(math.inf, zero, backend.asarray(new.scores)))
    squared, needed = isinstance(problem.link, Identity), math.inf
    if len(shares) >= MIN_GROUPS:
        needed = _errors_needed(problem) * (1.0 if squared else 0.5)
        for step in path:
            take(step)
            (rise, _), (gain, error) = compare(-1), compare(0)
            hopeless = rise > (0.1 if squared else 0.02) * abs(losses[-1].sum() - rise)
            # Each step of an iterative solver costs more than the last.
            if hopeless or (not squared and rise > 0 and gain > 2 * error):
                break
    index = 0
    while (found := compare(index))[0] > min(needed, 1e300) * found[1]:
        index += 1
    evidence = Evidence(float(losses[0].sum()), *compare(0), needed, len(shares))
    return Choice(index, steps[index], evidence)


def row_losses(problem: Problem, scores: Array) -> HostArray:
    """Return the loss of each new row at these scores."""
    backend, targets = problem.backend, problem.new.targets
    losses = [
        problem.link.loss(
            scores[:, rows], backend.asarray(targets[:, rows]), backend.xp
        )
        for rows in block_slices(targets.shape[1], len(targets))
    ]
    return backend.to_host(backend.xp.concat([values for values, _ in losses]))


def _best_sharpness(problem: Problem, scores: Array, start: float) -> float:
    """Return the multiple of the scores at which their loss is least.

    A step that only mends a head's confidence lowers the loss, and can cost accuracy
    while it does. Compared at their best multiples, steps show what they decide better.
    """
    backend, xp, new = problem.backend, problem.backend.xp, problem.new
    rows = slice(None, None, -(-new.targets.size // MAX_ENTRIES))
    scores, weights = scores[:, rows], backend.asarray(new.weights[rows])
    # Softened targets keep the answer finite on rows that are all right.
    n_classes, n_groups = max(2, len(new.targets)), new.groups.max() + 1
    targets = backend.asarray((n_groups * new.targets[:, rows] + 1 / n_classes) / (n_groups + 1))

    @cache
    def slope(log_sharpness: float) -> float:
        gradient = problem.link.loss(math.exp(log_sharpness) * scores, targets, xp)[1]
        return float(xp.sum(gradient * scores, axis=0) @ weights)

    here = math.log(start)
    stride = -math.copysign(0.3, slope(here))
    while slope(here + stride) * stride < 0:
        here, stride = here + stride, 2 * stride
        if abs(here) > math.log(MAX_SHARPNESS):
            return math.exp(math.copysign(math.log(MAX_SHARPNESS), here))
    if slope(here) == 0:
        return start
    return math.exp(brentq(slope, here, here + stride, xtol=0.01))


def _errors_needed(problem: Problem) -> float:
    """Ask for more evidence where a standard error understates the risk.

    If few rows and few directions hold what the projection leaves, as with collinear
    spectra, an unseen row may lie far beyond them all, and a perturbation that looked
    safe out of fold moves it wildly. See docs/llboost-method.md.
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
