"""Finding a point: by cross-validating a ridge, within a ball, or to fix some rows.

The ridge is chosen by the one-standard-error rule. The best point in a ball minimises
the objective plus the ridge that puts it on the surface, which Brent's method finds. A
fix is the projection of a point onto the constraints. ``solver`` calls all three, and
``boost_model`` the last. A point has the shape (n_outputs, size).
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Self

import numpy as np
from scipy.optimize import brentq

from skboost._llboost.core.held_out import MIN_GROUPS, Evidence
from skboost._llboost.core.links import DecisionLink, Identity
from skboost._llboost.linear.convex.projection import Infeasible
from skboost._llboost.linear.convex.quadratic import (
    Eigenbasis,
    LeastSquares,
    Minimiser,
    PathPoint,
    Quadratic,
    find_eigenbasis,
)
from skboost._llboost.linear.convex.smooth import SmoothLoss
from skboost._llboost.linear.problem import (
    ConstrainedRows,
    NewRows,
    PenalisedRows,
    Problem,
    RowSet,
)
from skboost._utils.backend import Array, Backend, HostArray
from skboost._utils.blocks import block_slices
from skboost._utils.containers import as_dense, evenly_spaced, every_nth
from skboost._utils.design_matrix import DesignMatrix

# The most that held-out scores are scaled by, and how many of them decide that.
MAX_SHARPNESS, MAX_ENTRIES = 30, 2**19

# Past this multiple of the largest curvature, a penalty only scales the minimiser.
LARGEST_PENALTY = 1e8

# What a direction costs even if no row has it, as a share of what the leading ones do.
FLOOR = 1e-3


@dataclass(frozen=True)
class Choice:
    """The step chosen, its place on the path, and the share of it that is safe to take.

    Place 0 is the head itself.
    """

    index: int
    step: PathPoint
    share: float
    evidence: Evidence


def choose_step(
    problem: Problem,
    path: Iterable[PathPoint],
    record: Callable[[PathPoint, float], object],
) -> Choice:
    """Take the smallest step whose held-out loss is not clearly above the least.

    ``record`` is shown each step that is tried, with its mean held-out loss.
    docs/method.md gives the reasons for the rule.
    """
    new, backend = problem.new, problem.backend
    weights = new.weights / new.weights.sum()
    shares = np.bincount(new.groups, weights)
    classifies = isinstance(problem.link, DecisionLink)
    measure = _decision_losses if classifies else row_losses
    steps: list[PathPoint] = []
    losses: list[HostArray] = []
    totals: list[float] = []

    def take(step: PathPoint) -> None:
        by_row = measure(problem, step.held_out) * weights
        losses.append(np.bincount(new.groups, by_row))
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
    take(PathPoint(math.inf, zero, backend.asarray(new.scores)))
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
    """Return the loss of each new row, from scores of shape (n_outputs, n_rows)."""
    backend, xp, targets = problem.backend, problem.backend.xp, problem.new.targets
    losses = [
        problem.link.loss(scores[:, rows], backend.asarray(targets[:, rows]), xp)[0]
        for rows in block_slices(targets.shape[1], scores.shape[0])
    ]
    return backend.to_host(xp.concat(losses))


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
    labels = link.decide(problem.backend.to_host(scores))
    return losses + (labels != new.targets).any(axis=0) / 2


def _best_sharpness(problem: Problem, scores: Array) -> float:
    """Return the multiple of the scores, from 1 up, at which their loss is least."""
    backend, xp, new = problem.backend, problem.backend.xp, problem.new
    link, rows = problem.link, every_nth(new.scores.size, MAX_ENTRIES)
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
    rows = evenly_spaced(len(new.weights), 256)
    shares = new.weights[rows] / new.weights[rows].sum()
    matrix = new.features.take(rows).matrix
    kernel = backend.to_host(as_dense(matrix @ matrix.T))
    kernel = kernel / (kernel.diagonal() @ shares or math.inf)
    kurtosis = kernel.diagonal() ** 2 @ shares
    concentration = math.sqrt(shares @ kernel**2 @ shares)  # 1 / sqrt(effective rank)
    return min(4.0, 3 * kurtosis * concentration)


def minimise_in_ball(
    minimiser: Minimiser, gamma: float, least: float, backend: Backend
) -> Array:
    """Find the penalty, from ``least`` up, whose minimiser has the norm ``gamma``.

    If even the largest penalty leaves it longer, that minimiser is returned.
    """
    xp, largest = backend.xp, minimiser.eigenbasis.largest or 1.0
    points: dict[float, Array] = {}

    def excess(log_penalty: float) -> float:
        # Solving an end of the bracket again could move it across the surface.
        if log_penalty not in points:
            points[log_penalty] = minimiser.minimise(math.exp(log_penalty))
        norm = float(xp.linalg.vector_norm(points[log_penalty]))
        miss = math.log(norm) - math.log(gamma) if norm else -math.inf
        return miss if abs(miss) > minimiser.accuracy else 0.0

    # Walk in steps of ten, so that each solve starts close to its answer.
    here = math.log(max(largest, least))
    miss, lowest = excess(here), math.log(max(least, 1e-14 * largest))
    stride = math.copysign(math.log(10), miss)
    while miss * stride > 0:
        last, last_miss = here, miss
        here = max(here + stride, lowest)
        if here == last or here > math.log(LARGEST_PENALTY * largest):
            return points[last]
        points = {last: points[last]}
        miss = excess(here)
        if stride < 0 and miss < 0 and not miss > last_miss + 1e-10:
            return points[here]  # it has stopped growing, inside the ball
    if miss != 0:
        here = brentq(excess, here, last, xtol=1e-8)
        excess(here)
    return points[here]


class ConvexSearch:
    """Minimises the loss within radius ``gamma``; None chooses it out of fold."""

    choice: Choice | None = None

    def __init__(self, problem: Problem, gamma: float | None) -> None:
        kind = LeastSquares if isinstance(problem.link, Identity) else SmoothLoss
        self._minimiser: LeastSquares | SmoothLoss = kind(problem)
        self.problem, self.gamma = problem, gamma
        self._radius = math.inf if gamma is None else gamma

    def solve(
        self, record: Callable[[PathPoint, float], object] = lambda step, loss: None
    ) -> Array | None:
        """Return the point, or None if no step is worth taking.

        ``record`` is shown each step that is tried, with its mean held-out loss.
        """
        minimiser, point = self._minimiser, None
        if self.gamma is not None:
            point = self._in_ball(minimiser)
        else:
            path = minimiser.path() if minimiser.eigenbasis.largest > 0 else ()
            self.choice = choice = choose_step(minimiser.held_out, path, record)
            if choice.index:
                if choice.share < 1:
                    self._radius = choice.share * self._length(choice.step.coordinates)
                point = self._shortened(minimiser.polish(choice.step))
        self.n_steps, self.converged = minimiser.n_steps, minimiser.converged
        self._point: Array = point
        return point

    def weighted(self, weight: float) -> tuple[Self, Array]:
        """Return a search with heavier protected rows, and its point."""
        problem, old = self.problem, self.problem.protected
        assert old is not None
        heavier = replace(problem, protected=replace(old, weights=weight * old.weights))
        search = type(self)(heavier, self.gamma)
        search._radius, start = self._radius, self._point * (1 / weight)
        # With the ridge as it was, the step would hide between the protected rows.
        step = PathPoint(self._minimiser.penalty * weight**0.5, start, None)
        return search, search._shortened(search._minimiser.polish(step))

    def constrain(self, rows: ConstrainedRows) -> Array:
        """Return a point that also keeps the constraints of all such rows so far."""
        self._quadratic.constrain(rows)
        # Only an exact model can be trusted at another penalty.
        if self._quadratic is self._minimiser and self.gamma is not None:
            return self._in_ball(self._quadratic)
        return self._shortened(self._quadratic.minimise(self._minimiser.penalty))

    @cached_property
    def _quadratic(self) -> Quadratic:
        return self._minimiser.second_order()

    def _in_ball(self, minimiser: Quadratic | SmoothLoss) -> Array:
        """Return the best point whose norm is at most gamma."""
        problem, backend, gamma = self.problem, self.problem.backend, self._radius
        # A penalised minimiser is within penalty * gamma^2 of the best in the ball.
        losses = row_losses(problem, backend.asarray(problem.new.scores))
        negligible = 1e-10 * abs(float(losses @ problem.new.weights))
        least = min(negligible / gamma / gamma, minimiser.eigenbasis.largest)
        return self._shortened(minimise_in_ball(minimiser, gamma, least, backend))

    def _shortened(self, point: Array) -> Array:
        """Scale a point back to the radius, if it lies beyond."""
        if self._radius == math.inf:
            return point
        # The constraints allow the head itself, and so any share of a step.
        return point * min(1.0, self._radius / (self._length(point) or 1.0))

    def _length(self, point: Array) -> float:
        """Return the norm that a given gamma limits, or else how far the new rows move.

        Constraints may turn a chosen step into one that moves them less, but is longer.
        """
        moves = self.problem.new.features.times(point) if self.gamma is None else point
        return float(self.problem.backend.xp.linalg.vector_norm(moves))


class TooFar(Infeasible):
    """The constraints can be met, but only at a distance of ``norm``."""

    def __init__(self, rows: list[HostArray], norm: float) -> None:
        super().__init__(rows)
        self.norm = norm


def _drift_from(
    start: Array,
    sets: Sequence[RowSet | None],
    parts: Sequence[tuple[DesignMatrix, HostArray]],
    floor: float,
    backend: Backend,
) -> Quadratic:
    """Return the squared drift of weighted rows from where ``start`` puts them."""
    plain = Eigenbasis(backend.zeros(start.shape[1]) + 1, None, [], 1.0)
    basis = find_eigenbasis(parts) if parts else plain
    least = floor * float(np.quantile(backend.to_host(basis.energy), 0.9))
    energy = basis.energy + (max(least, 1e-14 * basis.largest) or 1.0)
    return Quadratic(basis, energy, basis.rotate(start) * energy, sets, backend)


def fix_rows(
    start: Array,
    fixed: ConstrainedRows,
    protected: PenalisedRows | None,
    learned: NewRows | None,
    gamma: float | None,
    others: Sequence[ConstrainedRows] = (),
) -> Array:
    """Return the point nearest to ``start`` that meets all constraints, within gamma.

    Nearness is the squared drift of the protected rows, and of any rows that ``start``
    was ``learned`` from. Where protected rows cannot move, it is the plain distance.
    ``Infeasible`` lists the fixed rows that clash, then the protected ones, and then
    those of each of the ``others``, which are more rows with constraints.
    """
    backend, xp = fixed.features.backend, fixed.features.backend.xp
    if start.shape[1] == 0:  # nothing can move, so the rows are right already or never
        unchanged = backend.zeros(start.shape[0], fixed.features.n_rows)
        misses = fixed.constraints[0].shortfalls(slice(None), unchanged)
        if len(wrong := np.flatnonzero(backend.to_host(misses) > 0)):
            raise Infeasible([wrong])
        return start
    sets = [fixed, protected, *others]
    parts = [(r.features, r.weights) for r in (protected, learned) if r and protected]
    try:
        nearest = _drift_from(start, sets, parts, FLOOR, backend)
        point = nearest.minimise(0.0)
    except Infeasible:
        # The floor makes a long step along a faint direction look like a conflict.
        # Without it, and with all rows, the columns' units make no difference.
        parts.append((fixed.features, np.ones(fixed.features.n_rows)))
        nearest = _drift_from(start, sets, parts, 0.0, backend)
        point = nearest.minimise(0.0)
    if gamma is None or float(xp.linalg.vector_norm(point)) <= gamma:
        return point
    binding = nearest.project.binding_rows
    # Aim inside, for this point cannot be shortened afterwards.
    with suppress(Infeasible):  # which the point so far shows to be false
        point = minimise_in_ball(nearest, max(gamma * (1 - 1e-6), 1e-300), 0.0, backend)
        binding = nearest.project.binding_rows
    if (norm := float(xp.linalg.vector_norm(point))) > gamma:
        raise TooFar(binding, norm)
    return point
