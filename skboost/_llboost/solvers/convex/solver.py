"""The convex search: the best point in a ball, whose radius may be chosen."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Self

from skboost._llboost.arrays.backend import Array
from skboost._llboost.links.identity import Identity
from skboost._llboost.solvers.convex.ball import minimise_in_ball
from skboost._llboost.solvers.convex.least_squares import LeastSquares
from skboost._llboost.solvers.convex.minimiser import Step
from skboost._llboost.solvers.convex.quadratic import Quadratic
from skboost._llboost.solvers.convex.selection import Choice, choose_step, row_losses
from skboost._llboost.solvers.convex.smooth import SmoothLoss
from skboost._llboost.solvers.problem import FixedRows, Problem


class ConvexSearch:
    """Minimises the loss within radius ``gamma``; None chooses it out of fold."""

    choice: Choice | None = None

    def __init__(self, problem: Problem, gamma: float | None) -> None:
        kind = LeastSquares if isinstance(problem.link, Identity) else SmoothLoss
        self._minimiser: LeastSquares | SmoothLoss = kind(problem)
        self.problem, self.gamma = problem, gamma
        self._radius = math.inf if gamma is None else gamma

    def solve(
        self, record: Callable[[Step, float], object] = lambda step, loss: None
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
        step = Step(self._minimiser.penalty * weight**0.5, start, None)
        return search, search._shortened(search._minimiser.polish(step))

    def constrain(self, rows: FixedRows) -> Array:
        """Return a point that also keeps the constraints of all such rows so far."""
        self._quadratic.constrain(rows)
        # Only an exact model can be trusted at another penalty.
        if self._quadratic is self._minimiser and self.gamma is not None:
            return self._in_ball(self._quadratic)
        return self._shortened(self._quadratic.minimise(self._minimiser.penalty))

    @cached_property
    def _quadratic(self) -> Quadratic:
        return self._minimiser.quadratic()

    def _in_ball(self, minimiser: Quadratic | SmoothLoss) -> Array:
        problem, backend, gamma = self.problem, self.problem.backend, self._radius
        # A penalised minimiser is within penalty * gamma^2 of the best in the ball.
        losses = row_losses(problem, backend.asarray(problem.new.scores))
        negligible = 1e-10 * abs(float(losses @ problem.new.weights))
        least = min(negligible / gamma / gamma, minimiser.eigenbasis.largest)
        return self._shortened(minimise_in_ball(minimiser, gamma, least, backend))

    def _shortened(self, point: Array) -> Array:
        if self._radius == math.inf:
            return point
        # The constraints allow the head itself, and so any share of a step.
        return point * min(1.0, self._radius / (self._length(point) or 1.0))

    def _length(self, point: Array) -> float:
        """Return the norm that a given gamma limits, or else how far the new rows move.

        Constraints may turn a chosen step into one that moves them less, but is longer.
        """
        moves = (
            point if self.gamma is not None else self.problem.new.features.times(point)
        )
        return float(self.problem.backend.xp.linalg.vector_norm(moves))
