"""The random solver: the paper's Algorithm 1, in as few dimensions as it allows.

Only the coordinates that move some new row are drawn for each candidate. For accuracy,
a screen bounds each candidate's gain, and only those that could beat the best so far
are scored. Candidates keep their order, so the first of the best wins, as in the
paper's loop.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np
from tqdm.auto import tqdm

from skboost._llboost.core.job import Job, Patch
from skboost._llboost.core.links import DecisionLink
from skboost._llboost.core.refusals import refuse
from skboost._llboost.core.scoring import Accuracy, Metric, SquaredError
from skboost._llboost.linear import screens
from skboost._llboost.linear.adapters import as_matrix
from skboost._llboost.linear.problem import PenalisedRows
from skboost._llboost.linear.solver import WeightsSolver, within
from skboost._utils.backend import Array
from skboost._utils.blocks import BLOCK_ENTRIES, block_slices
from skboost._utils.design_matrix import DesignMatrix
from skboost._utils.groups import merge_copies

# A round's best score, and the perturbation that reached it, formed only if asked.
BestDraw: TypeAlias = tuple[float, Callable[[], Array | None]]

MAX_DOUBLINGS = 16
MAX_HALVINGS = 10
# The best of a round is noisy, so one fall does not end the walk.
PATIENCE = 2


class RandomSolver(WeightsSolver):
    """Keeps the best of many random steps. It can only reject those that flip a row."""

    is_convex = False
    ways_to_gain = ("solver='convex', which needs no lucky draw",)

    def __init__(self, job: Job) -> None:
        if job.head.classes is not None and job.link.scoring is None:
            refuse("random", "a threshold, or several labels a row")
        super().__init__(job)

    def learn(self) -> Patch:
        job, settings, space = self.job, self.job.settings, self.coordinates.space
        assert space is not None
        adapt = job.gamma is None
        start = job.gamma or self.head.scale or 1 / math.sqrt(space.n_features)
        with tqdm(
            desc="LLBoost",
            total=None if adapt else settings.n_candidates,
            unit=" candidates",
            disable=not settings.verbose,
        ) as bar:
            search = screens.RandomSearch(self.problem, space, job.judge, bar.update)
            winner = solve_random(search, start, settings.n_candidates, adapt=adapt)
        step = job.backend.fetch(winner.perturbation)
        return Patch(
            None if step is None else within(step, winner.gamma),
            gamma=winner.gamma,
            trials=list(zip(winner.gammas, winner.scores, strict=True)),
            n_iter=len(winner.gammas),
        )

    def _protected(self) -> PenalisedRows | None:
        job, rows = self.job, self.head.protected
        if not self.guarantee.keeps_labels:
            return None
        assert isinstance(job.link, DecisionLink)
        # The draws depend on the order of the rows, and on their copies.
        matrix, scores = as_matrix(rows.matrix, whole=True), self.head.scores(rows)
        labels, weights = job.link.decide(scores).T, rows.sample.row_weights
        order, totals, _, _ = merge_copies(matrix, labels, weights)
        features = DesignMatrix(matrix[order], job.backend)
        return PenalisedRows(features, totals, scores[:, order])


@dataclass(frozen=True)
class Winner:
    """The best gamma and its perturbation, if any; then each gamma's best score."""

    gamma: float
    perturbation: Array | None
    gammas: list[float]
    scores: list[float]


def solve_random(
    search: screens.RandomSearch, gamma: float, n_candidates: int, *, adapt: bool
) -> Winner:
    """Search the sphere of radius ``gamma``; ``adapt`` also doubles and halves it."""
    rounds = {gamma: _search(search, gamma, n_candidates)}

    def leader() -> float:
        return max(sorted(rounds), key=lambda radius: rounds[radius][0])

    def walk(factor: float, n_steps: int) -> None:
        falls = 0
        for step in range(1, n_steps + 1):
            radius = gamma * factor**step
            rounds[radius] = _search(search, radius, n_candidates)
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
    return Winner(leader(), rounds[leader()][1](), radii, scores)


def _search(search: screens.RandomSearch, gamma: float, n_candidates: int) -> BestDraw:
    metric = search.scoring.metric
    if metric is None:
        return _search_one_by_one(search, gamma, n_candidates)
    if isinstance(metric, Accuracy):
        best = search_accuracy(search, metric, gamma, n_candidates)
    else:
        best = _search_in_blocks(search, metric, gamma, n_candidates)
    return best.score, partial(_lift, search, best)


def _search_in_blocks(
    search: screens.RandomSearch, metric: Metric, gamma: float, n_candidates: int
) -> screens.Candidate:
    """Draw only the coordinates that affect the new rows."""
    backend, xp, space = search.backend, search.backend.xp, search.space
    n_outputs, n_rows = search.new.scores.shape
    if isinstance(metric, SquaredError):
        score, width = _quadratic_scorer(search, metric, gamma), space.size
    else:
        score, width = _output_scorer(search, metric, gamma), n_rows

    guard = _guard(search, gamma)
    best = screens.Candidate(-math.inf, backend.zeros(n_outputs, space.size), 0.0)
    for block in block_slices(n_candidates, 8 * n_outputs * width):
        size = block.stop - block.start
        points, remainders = screens.reveal(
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
            best = screens.Candidate(
                float(scores[top]), coordinates, gamma * float(remainders[top])
            )
        search.progress(size)
    return best


def _quadratic_scorer(
    search: screens.RandomSearch, metric: SquaredError, gamma: float
) -> Metric:
    """Score points of the unit sphere through the rows' second moments alone."""
    backend, xp, features = (
        search.backend,
        search.backend.xp,
        search.new.features.matrix,
    )
    weighted = features * metric.shares[:, None]
    errors = backend.asarray(search.new.scores) - metric.targets
    constant = errors**2 @ metric.shares
    unit = float(xp.max(constant)) or 1.0  # keeps squares within float32's range
    linear = xp.astype(2 * gamma / unit * errors @ weighted, xp.float32)
    matrix = xp.astype(gamma**2 / unit * weighted.T @ features, xp.float32)

    def score(points: Array) -> Array:
        change = xp.vecdot(points, backend.times(points, matrix) + linear)
        return metric.summarise(constant + unit * xp.astype(change, xp.float64))

    return score


def _output_scorer(
    search: screens.RandomSearch, metric: Metric, gamma: float
) -> Metric:
    """Score points of the unit sphere by the outputs that they give."""
    backend, xp, features = (
        search.backend,
        search.backend.xp,
        search.new.features.matrix,
    )
    # Copies of a row are computed once, so that rounding cannot rank them.
    first = backend.asarray(np.unique(search.new.groups, return_index=True)[1], "int64")
    matrix = xp.astype(gamma * xp.take(features, first, axis=0).T, xp.float32)
    outputs = backend.asarray(search.new.scores)
    groups = backend.asarray(search.new.groups, "int64")

    def score(points: Array) -> Array:
        return metric(outputs + xp.take(backend.times(points, matrix), groups, axis=2))

    return score


def _search_one_by_one(
    search: screens.RandomSearch, gamma: float, n_candidates: int
) -> BestDraw:
    """Form every candidate whole, for a scorer that may look at any part of it."""
    backend, xp, space = search.backend, search.backend.xp, search.space
    n_outputs = search.new.scores.shape[0]
    n_dimensions = n_outputs * space.n_features
    best_score, best, guard = -math.inf, None, _guard(search, gamma)

    def allowed(perturbation: Array) -> bool:
        if guard is None:
            return True
        point = xp.astype(space.basis.coordinates(perturbation) / gamma, xp.float32)
        return bool(guard.gains(point[None, ...], -0.5)[0] == 0)

    for block in block_slices(n_candidates, 8 * n_dimensions):
        ones = backend.zeros(block.stop - block.start, dtype="float32") + 1
        points, _ = screens.reveal(ones, n_dimensions, n_dimensions, backend)
        points = xp.reshape(xp.astype(points, xp.float64), (-1, space.n_features))
        points = gamma * space.subspace.remove_from(points)
        for start in range(0, points.shape[0], n_outputs):
            perturbation = points[start : start + n_outputs, :]
            score = search.scoring.of_perturbation(backend.to_host(perturbation))
            if score > best_score and allowed(perturbation):
                best_score, best = score, xp.asarray(perturbation, copy=True)
            search.progress(1)
    return best_score, lambda: best


def _guard(search: screens.RandomSearch, gamma: float) -> screens.FlippableRows | None:
    """Return rows whose gain is 0 unless a protected label flips, if any can."""
    if search.kept_scores is None:
        return None
    nothing = np.zeros(len(search.new.groups), dtype=int)
    return screens.FlippableRows(search, gamma, nothing, nothing)


def _lift(search: screens.RandomSearch, winner: screens.Candidate) -> Array:
    """Draw the part of the winner that affects no new row, and project it all."""
    backend, xp, space = search.backend, search.backend.xp, search.space
    perturbation = space.lift(winner.coordinates)
    if winner.remainder > 0:
        normal = xp.astype(backend.normal(*perturbation.shape), xp.float64)
        unseen = space.remove_from(normal)
        unseen = unseen * (winner.remainder / xp.linalg.vector_norm(unseen))
        perturbation = perturbation + unseen
    return space.subspace.remove_from(perturbation)


def search_accuracy(
    search: screens.RandomSearch, metric: Accuracy, gamma: float, n_candidates: int
) -> screens.Candidate:
    """Return the first best of the candidates, or zero if none beats the head."""
    backend, xp, space = search.backend, search.backend.xp, search.space
    n_outputs = search.new.scores.shape[0]
    rows = screens.FlippableRows(search, gamma, metric.labels, metric.credit)
    baseline, total = rows.baseline, float(metric.credit.sum())
    best = screens.Candidate(0.0, backend.zeros(n_outputs, space.size), 0.0)
    if rows.on_offer == 0:
        search.progress(n_candidates)
        return replace(best, score=baseline / total)

    screen = rows.screen()
    # Sums of unequal credits round, and rounding must not break a tie.
    tie = 1e-4 * float(metric.credit.mean())
    most = max(
        1, BLOCK_ENTRIES // (n_outputs * max(space.size, screens.ROWS_PER_BLOCK))
    )
    for start in range(0, n_candidates, screen.block_size):
        n_drawn = min(screen.block_size, n_candidates - start)
        survivors = screen.draw(n_drawn, best.score + tie)
        waiting, size = np.arange(len(survivors.bounds)), 4
        while len(waiting):
            points, remainders = screen.complete(survivors, waiting[:size])
            gains = rows.gains(points, best.score + tie)
            top = int(np.argmax(gains >= gains.max() - tie))
            if gains[top] > best.score + tie:
                coordinates = gamma * xp.astype(points[top, ...], xp.float64)
                best = screens.Candidate(
                    gains[top], coordinates, gamma * float(remainders[top])
                )
            waiting, size = waiting[size:], min(2 * size, most)
            waiting = waiting[survivors.bounds[waiting] > best.score + tie]
        search.progress(n_drawn)
    return replace(best, score=(baseline + float(best.score)) / total)
