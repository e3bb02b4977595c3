"""The convex solver: the best point in a ball, whose radius may be chosen."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from skboost._llboost.arrays.backend import Array, Backend
from skboost._llboost.links.identity import Identity
from skboost._llboost.solvers.convex.ball import minimise_in_ball
from skboost._llboost.solvers.convex.least_squares import LeastSquares
from skboost._llboost.solvers.convex.minimiser import Step
from skboost._llboost.solvers.convex.selection import Choice, choose_step, row_losses
from skboost._llboost.solvers.convex.smooth import SmoothLoss
from skboost._llboost.solvers.problem import FixedRows, Problem


@dataclass(frozen=True)
class Solution:
    """The point found, or None if no step is worth taking, and how it was chosen.

    ``constrain`` takes more rows with constraints, and returns a point that keeps
    those of all its calls so far.
    """

    coordinates: Array | None
    n_steps: int
    converged: bool
    choice: Choice | None = None
    constrain: Callable[[FixedRows], Array] | None = None


def solve_convex(
    problem: Problem,
    gamma: float | None,
    record: Callable[[Step, float], object] = lambda step, loss: None,
) -> Solution:
    """Minimise the loss within radius ``gamma``; None chooses it out of fold.

    ``record`` is then shown each step that is tried, with its mean held-out loss.
    """
    kind = LeastSquares if isinstance(problem.link, Identity) else SmoothLoss
    minimiser, backend, choice = kind(problem), problem.backend, None
    radius, least = math.inf if gamma is None else gamma, None
    if gamma is None:
        path = minimiser.path() if minimiser.metric.largest > 0 else ()
        choice = choose_step(minimiser.held_out, path, record)
        if not choice.index:
            return Solution(None, minimiser.n_steps, True, choice)
        coordinates = minimiser.polish(choice.step)
        if choice.share < 1:
            radius = choice.share * _norm(choice.step.coordinates, backend)
    else:
        # A penalised minimiser is within penalty * gamma^2 of the best in the ball.
        new = problem.new
        losses = row_losses(problem, backend.asarray(new.scores))
        negligible = 1e-10 * abs(float(losses @ new.weights))
        least = min(negligible / gamma / gamma, minimiser.metric.largest)
        coordinates = minimise_in_ball(minimiser, gamma, least, backend)

    def within_radius(point: Array) -> Array:
        # The constraints allow the head itself, and so any share of a step.
        return point * min(1.0, radius / (_norm(point, backend) or 1.0))

    quadratic = cache(minimiser.quadratic)

    def constrain(rows: FixedRows) -> Array:
        (model := quadratic()).constrain(rows)
        # Only an exact model can be trusted at another penalty.
        if model is minimiser and least is not None:
            return within_radius(minimise_in_ball(model, radius, least, backend))
        return within_radius(model.minimise(minimiser.penalty))

    steps, converged = minimiser.n_steps, minimiser.converged
    return Solution(within_radius(coordinates), steps, converged, choice, constrain)


def _norm(coordinates: Array, backend: Backend) -> float:
    return float(backend.xp.linalg.vector_norm(coordinates))
