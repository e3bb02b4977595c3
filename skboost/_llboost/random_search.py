"""The random solver: the paper's Algorithm 1, in as few dimensions as it allows."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np

from skboost._llboost.accuracy_search import search_accuracy
from skboost._llboost.device import Array, block_slices
from skboost._llboost.flips import LiveRows
from skboost._llboost.metrics import Accuracy, Metric, Quadratic
from skboost._llboost.problem import Problem, Solution
from skboost._llboost.sphere import Candidate, reveal

# A round's best score, and the perturbation that reached it, formed only if asked.
Round: TypeAlias = tuple[float, Callable[[], Array | None]]

MAX_DOUBLINGS = 16
MAX_HALVINGS = 10
# The best of a round is noisy, so one fall does not end the walk.
PATIENCE = 2


def solve_random(
    problem: Problem, gamma: float, n_candidates: int, *, adapt: bool
) -> Solution:
    """Search the sphere of radius ``gamma``; ``adapt`` also doubles and halves it."""
    rounds = {gamma: _search(problem, gamma, n_candidates)}

    def leader() -> float:
        return max(sorted(rounds), key=lambda radius: rounds[radius][0])

    def walk(factor: float, n_steps: int) -> None:
        falls = 0
        for step in range(1, n_steps + 1):
            radius = gamma * factor**step
            rounds[radius] = _search(problem, radius, n_candidates)
            falls = falls + 1 if rounds[radius][0] < rounds[leader()][0] else 0
            if falls == PATIENCE:
                break

    if adapt:
        walk(2.0, MAX_DOUBLINGS)
        if leader() == gamma:
            walk(0.5, MAX_HALVINGS)
    radii = sorted(rounds)
    # A round has no score if every candidate flipped a protected row.
    scores = [score if (score := rounds[r][0]) > -math.inf else math.nan for r in radii]
    table = {"gamma": radii, "validation_score": scores}
    return Solution(leader(), rounds[leader()][1](), table)


def _search(problem: Problem, gamma: float, n_candidates: int) -> Round:
    metric = problem.metric
    if metric is None:
        return _search_one_by_one(problem, gamma, n_candidates)
    if isinstance(metric, Accuracy):
        best = search_accuracy(problem, metric, gamma, n_candidates)
    else:
        best = _search_in_blocks(problem, metric, gamma, n_candidates)
    return best.score, partial(_lift, problem, best)


def _search_in_blocks(
    problem: Problem, metric: Metric, gamma: float, n_candidates: int
) -> Candidate:
    """Draw only the coordinates that the validation rows feel."""
    backend, xp, space = problem.backend, problem.backend.xp, problem.space
    n_outputs, n_rows = problem.outputs.shape
    if isinstance(metric, Quadratic):
        score, width = _quadratic_scorer(problem, metric, gamma), space.size
    else:
        score, width = _output_scorer(problem, metric, gamma), n_rows

    guard = _guard(problem, gamma)
    best = Candidate(-math.inf, backend.zeros(n_outputs, space.size), 0.0)
    for block in block_slices(n_candidates, 8 * n_outputs * width):
        size = block.stop - block.start
        points, remainders = reveal(
            backend.zeros(size, dtype="float32") + 1,
            n_outputs * space.size,
            n_outputs * space.n_features,
            backend,
        )
        points = xp.reshape(points, (size, n_outputs, -1))
        scores = score(points)
        if guard is not None:
            allowed = backend.asarray(guard.gains(points, -0.5) == 0, "bool")
            scores = xp.where(allowed, scores, xp.full_like(scores, -math.inf))
        top = int(xp.argmax(scores))
        if float(scores[top]) > best.score:
            coordinates = gamma * xp.astype(points[top, ...], xp.float64)
            best = Candidate(
                float(scores[top]), coordinates, gamma * float(remainders[top])
            )
        problem.progress(size)
    return best


def _quadratic_scorer(problem: Problem, metric: Quadratic, gamma: float) -> Metric:
    """Score points of the unit sphere through the rows' second moments alone."""
    backend, xp, features = problem.backend, problem.backend.xp, problem.space.features
    weighted = features * metric.shares[:, None]
    errors = backend.asarray(problem.outputs) - metric.targets
    constant = errors**2 @ metric.shares
    unit = float(xp.max(constant)) or 1.0  # keeps squares within float32's range
    linear = xp.astype(2 * gamma / unit * errors @ weighted, xp.float32)
    matrix = xp.astype(gamma**2 / unit * weighted.T @ features, xp.float32)

    def score(points: Array) -> Array:
        change = xp.vecdot(points, backend.times(points, matrix) + linear)
        return metric.summarise(constant + unit * xp.astype(change, xp.float64))

    return score


def _output_scorer(problem: Problem, metric: Metric, gamma: float) -> Metric:
    """Score points of the unit sphere by the outputs that they give."""
    backend, xp, features = problem.backend, problem.backend.xp, problem.space.features
    # Copies of a row are computed once, so that rounding cannot rank them.
    first = backend.asarray(np.unique(problem.groups, return_index=True)[1], "int64")
    matrix = xp.astype(gamma * xp.take(features, first, axis=0).T, xp.float32)
    outputs = backend.asarray(problem.outputs)
    groups = backend.asarray(problem.groups, "int64")

    def score(points: Array) -> Array:
        return metric(outputs + xp.take(backend.times(points, matrix), groups, axis=2))

    return score


def _search_one_by_one(problem: Problem, gamma: float, n_candidates: int) -> Round:
    """Form every candidate whole, for a scorer that may look at any part of it."""
    backend, xp, space = problem.backend, problem.backend.xp, problem.space
    n_outputs = problem.outputs.shape[0]
    n_dimensions = n_outputs * space.n_features
    best_score, best, guard = -math.inf, None, _guard(problem, gamma)

    def allowed(perturbation: Array) -> bool:
        if guard is None:
            return True
        point = xp.astype(space.basis.coordinates(perturbation) / gamma, xp.float32)
        return bool(guard.gains(point[None, ...], -0.5)[0] == 0)

    for block in block_slices(n_candidates, 8 * n_dimensions):
        ones = backend.zeros(block.stop - block.start, dtype="float32") + 1
        points, _ = reveal(ones, n_dimensions, n_dimensions, backend)
        points = xp.reshape(xp.astype(points, xp.float64), (-1, space.n_features))
        points = gamma * space.subspace.remove_from(points)
        for start in range(0, points.shape[0], n_outputs):
            perturbation = points[start : start + n_outputs, :]
            score = problem.score_perturbation(perturbation)
            if score > best_score and allowed(perturbation):
                best_score, best = score, xp.asarray(perturbation, copy=True)
            problem.progress(1)
    return best_score, lambda: best


def _guard(problem: Problem, gamma: float) -> LiveRows | None:
    """Return rows whose gain is 0 unless a protected label flips, if any can."""
    if problem.protected is None:
        return None
    nothing = np.zeros(len(problem.groups), dtype=int)
    return LiveRows(problem, gamma, nothing, nothing)


def _lift(problem: Problem, winner: Candidate) -> Array:
    """Draw the part of the winner that no validation row felt, and project it all."""
    backend, xp, space = problem.backend, problem.backend.xp, problem.space
    perturbation = space.lift(winner.coordinates)
    if winner.remainder > 0:
        normal = xp.astype(backend.normal(*perturbation.shape), xp.float64)
        unseen = space.remove_from(normal)
        unseen = unseen * (winner.remainder / xp.linalg.vector_norm(unseen))
        perturbation = perturbation + unseen
    return space.subspace.remove_from(perturbation)
