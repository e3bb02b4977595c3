"""The convex solver: the best point in a ball, whose radius may be chosen."""

from collections.abc import Callable
from dataclasses import dataclass

from skboost._llboost.arrays.backend import Array, Backend
from skboost._llboost.links.identity import Identity
from skboost._llboost.solvers.convex.ball import minimise_in_ball
from skboost._llboost.solvers.convex.least_squares import LeastSquares
from skboost._llboost.solvers.convex.minimiser import Step
from skboost._llboost.solvers.convex.selection import Choice, choose_step, row_losses
from skboost._llboost.solvers.convex.smooth import SmoothLoss
from skboost._llboost.solvers.problem import Problem


@dataclass(frozen=True)
class Solution:
    """The point found, or None if no step is worth taking, and how it was chosen."""

    coordinates: Array | None
    n_steps: int
    converged: bool
    choice: Choice | None = None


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
    if gamma is None:
        path = minimiser.path() if minimiser.metric.largest > 0 else ()
        choice = choose_step(problem, path, record)
        if not choice.index:
            return Solution(None, minimiser.n_steps, True, choice)
        coordinates = minimiser.polish(choice.step)
        gamma = choice.share * _norm(choice.step.coordinates, backend)
        if choice.share == 1:
            return Solution(coordinates, minimiser.n_steps, minimiser.converged, choice)
    else:
        # A penalised minimiser is within penalty * gamma^2 of the best in the ball.
        new = problem.new
        losses = row_losses(problem, backend.asarray(new.scores))
        negligible = 1e-10 * abs(float(losses @ new.weights))
        least = min(negligible / gamma / gamma, minimiser.metric.largest)
        coordinates = minimise_in_ball(minimiser, gamma, least, backend)
    # The constraints allow the head itself, and so any share of this step.
    coordinates = coordinates * min(1.0, gamma / (_norm(coordinates, backend) or gamma))
    return Solution(coordinates, minimiser.n_steps, minimiser.converged, choice)


def _norm(coordinates: Array, backend: Backend) -> float:
    return float(backend.xp.linalg.vector_norm(coordinates))
