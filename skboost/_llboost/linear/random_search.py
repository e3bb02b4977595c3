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
from typing import Any, TypeAlias

import numpy as np
from tqdm.auto import tqdm

from skboost._llboost.core.job import Job, Patch
from skboost._llboost.core.links import DecisionLink
from skboost._llboost.core.refusals import refuse
from skboost._llboost.core.scoring import Accuracy, Metric, SquaredError
from skboost._llboost.linear import screens
from skboost._llboost.linear.adapters import as_matrix
from skboost._llboost.linear.problem import PenalisedRows, Problem
from skboost._llboost.linear.solver import WeightsSolver, within
from skboost._llboost.linear.subspace import SearchSpace
from skboost._utils.backend import Array, HostArray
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
        job, space = self.job, self.coordinates.space
        assert space is not None
        with tqdm(
            desc="LLBoost",
            total=None if job.gamma is None else job.settings.n_candidates,
            unit=" candidates",
            disable=not job.settings.verbose,
        ) as bar:
            search = RandomSearch(job, self.problem, space, bar)
            start = job.gamma or self.head.scale or 1 / math.sqrt(space.n_features)
            rounds = {start: search.run(start)} if job.gamma else search.walk(start)
        gamma = _leader(rounds)
        step = job.backend.fetch(rounds[gamma][1]())
        step = None if step is None else within(step, gamma)
        # A round has no score if every candidate flipped a protected row.
        scores = sorted((radius, score) for radius, (score, _) in rounds.items())
        trials = [(r, math.nan if score == -math.inf else score) for r, score in scores]
        return Patch(step, gamma=gamma, trials=trials, n_iter=len(rounds))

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
class Candidate:
    """A score, and the point of the unit sphere that has it.

    ``point`` has the coordinates in the search space, of shape (n_outputs, size), and
    ``remainder`` is the length of all the others.
    """

    score: float
    point: Array
    remainder: float = 0.0


class RandomSearch:
    """Finds the best of ``n_candidates`` uniform draws from a sphere.

    The problem's features are formed in ``space``, and its new rows' groups are their
    exact copies. Its only constraint is that any protected rows keep their labels.
    The progress ``bar`` counts the candidates.
    """

    def __init__(
        self, job: Job, problem: Problem, space: SearchSpace, bar: Any
    ) -> None:
        self.problem, self.space, self.progress = problem, space, bar.update
        self.judge, self.n_candidates = job.judge, job.settings.n_candidates
        self.backend, self.xp, self.new = job.backend, job.backend.xp, problem.new
        self.n_outputs = len(self.new.scores)
        self.n_dimensions = n_dimensions = self.n_outputs * space.n_features
        self._zero = job.backend.zeros(self.n_outputs, space.size)
        rows = self.new.features.matrix
        if problem.protected is not None:
            rows = self.xp.concat([rows, problem.protected.features.matrix])
        self._flippable = partial(screens.FlippableRows, problem, rows, n_dimensions)

    def walk(self, start: float) -> dict[float, BestDraw]:
        """Double the radius until the score falls. If none gains, halve it instead."""
        rounds = {start: self.run(start)}
        for factor, n_steps in (2.0, MAX_DOUBLINGS), (0.5, MAX_HALVINGS):
            falls = 0
            for radius in (start * factor**step for step in range(1, n_steps + 1)):
                rounds[radius] = self.run(radius)
                is_lower = rounds[radius][0] < rounds[_leader(rounds)][0]
                if (falls := falls + 1 if is_lower else 0) == PATIENCE:
                    break
            if _leader(rounds) != start:
                break
        return rounds

    def run(self, gamma: float) -> BestDraw:
        """Search the sphere of this radius, in the fastest way that the scorer has."""
        if (metric := self.judge.metric) is None:
            return self._one_by_one(gamma)
        if isinstance(metric, Accuracy):
            best = self._screened(metric, gamma)
        else:
            best = self._in_blocks(metric, gamma)
        return best.score, partial(self._lift, best, gamma)

    def _screened(self, metric: Accuracy, gamma: float) -> Candidate:
        """Return the first best of the candidates, or zero if none beats the head."""
        rows = self._flippable(gamma, metric.labels, metric.credit)
        best, total = Candidate(0.0, self._zero), float(metric.credit.sum())
        if rows.on_offer == 0:
            self.progress(self.n_candidates)
            return replace(best, score=rows.baseline / total)

        screen = rows.screen()
        # Sums of unequal credits round, and rounding must not break a tie.
        tie = 1e-4 * float(metric.credit.mean())
        width = self.n_outputs * max(self.space.size, screens.ROWS_PER_BLOCK)
        most = max(1, BLOCK_ENTRIES // width)
        for start in range(0, self.n_candidates, screen.block_size):
            n_drawn = min(screen.block_size, self.n_candidates - start)
            survivors = screen.draw(n_drawn, best.score + tie)
            # A better best rules out more, so begin with small batches.
            waiting, size = np.arange(len(survivors.bounds)), 4
            while len(waiting):
                points, remainders = screen.complete(survivors, waiting[:size])
                gains = rows.gains(points, best.score + tie)
                top = int(np.argmax(gains >= gains.max() - tie))
                if gains[top] > best.score + tie:
                    best = self._pick(top, gains, points, remainders)
                waiting, size = waiting[size:], min(2 * size, most)
                waiting = waiting[survivors.bounds[waiting] > best.score + tie]
            self.progress(n_drawn)
        return replace(best, score=(rows.baseline + best.score) / total)

    def _in_blocks(self, metric: Metric, gamma: float) -> Candidate:
        """Score every candidate, but draw only the coordinates that move new rows."""
        xp, size = self.xp, self.space.size
        if isinstance(metric, SquaredError):
            score, width = self._quadratic_scorer(metric, gamma), size
        else:
            score, width = self._output_scorer(metric, gamma), len(self.new.groups)
        best, keeps_labels = Candidate(-math.inf, self._zero), self._label_test(gamma)
        for block in block_slices(self.n_candidates, 8 * self.n_outputs * width):
            points, remainders = self._draw(block, self.n_outputs * size)
            scores = score(points)
            if keeps_labels is not None:
                allowed = self.backend.asarray(keeps_labels(points), "bool")
                scores = xp.where(allowed, scores, xp.full_like(scores, -math.inf))
            if float(scores[top := int(xp.argmax(scores))]) > best.score:
                best = self._pick(top, scores, points, remainders)
            self.progress(block.stop - block.start)
        return best

    def _one_by_one(self, gamma: float) -> BestDraw:
        """Form every candidate whole, for a scorer that may look at any part of it."""
        xp, space, keeps_labels = self.xp, self.space, self._label_test(gamma)
        best_score, best = -math.inf, None

        def allowed(step: Array) -> bool:
            point = xp.astype(space.basis.coordinates(step) / gamma, xp.float32)
            return keeps_labels is None or keeps_labels(point[None, ...])[0]

        for block in block_slices(self.n_candidates, 8 * self.n_dimensions):
            points = xp.astype(self._draw(block, self.n_dimensions)[0], xp.float64)
            points = xp.reshape(points, (-1, space.n_features))
            points = gamma * space.subspace.remove_from(points)
            for start in range(0, points.shape[0], self.n_outputs):
                step = points[start : start + self.n_outputs, :]
                score = self.judge.of_perturbation(self.backend.to_host(step))
                if score > best_score and allowed(step):
                    best_score, best = score, xp.asarray(step, copy=True)
                self.progress(1)
        return best_score, lambda: best

    def _quadratic_scorer(self, metric: SquaredError, gamma: float) -> Metric:
        """Score points of the unit sphere through the rows' second moments alone."""
        backend, xp, features = self.backend, self.xp, self.new.features.matrix
        weighted = features * metric.shares[:, None]
        errors = backend.asarray(self.new.scores) - metric.targets
        constant = errors**2 @ metric.shares
        unit = float(xp.max(constant)) or 1.0  # keeps squares within float32's range
        linear = xp.astype(2 * gamma / unit * errors @ weighted, xp.float32)
        matrix = xp.astype(gamma**2 / unit * weighted.T @ features, xp.float32)

        def score(points: Array) -> Array:
            change = xp.vecdot(points, backend.times(points, matrix) + linear)
            return metric.summarise(constant + unit * xp.astype(change, xp.float64))

        return score

    def _output_scorer(self, metric: Metric, gamma: float) -> Metric:
        """Score points of the unit sphere by the outputs that they give."""
        backend, xp, new = self.backend, self.xp, self.new
        # Copies of a row are computed once, so that rounding cannot rank them.
        first = np.unique(new.groups, return_index=True)[1]
        distinct = backend.take(new.features.matrix, first)
        matrix = xp.astype(gamma * distinct.T, xp.float32)
        old, groups = backend.asarray(new.scores), backend.asarray(new.groups, "int64")

        def score(points: Array) -> Array:
            return metric(old + xp.take(backend.times(points, matrix), groups, axis=2))

        return score

    def _draw(self, block: slice, width: int) -> tuple[Array, Array]:
        """Return ``width`` coordinates of each point in a block, and the length left.

        The shapes are (n_points, n_outputs, width / n_outputs) and (n_points,).
        """
        radii = screens.unit_radii(block.stop - block.start, self.backend)
        points, left = screens.reveal(radii, width, self.n_dimensions, self.backend)
        return self.xp.reshape(points, (radii.shape[0], self.n_outputs, -1)), left

    def _pick(self, i: int, scores: Array, points: Array, left: Array) -> Candidate:
        point = self.xp.astype(points[i, ...], self.xp.float64)
        return Candidate(float(scores[i]), point, float(left[i]))

    def _label_test(self, gamma: float) -> Callable[[Array], HostArray] | None:
        """Return a function that marks the points which flip no protected label."""
        if self.problem.protected is None:
            return None
        # If the new rows earn nothing, a gain is 0 unless such a label flips.
        nothing = np.zeros(len(self.new.groups), dtype=int)
        rows = self._flippable(gamma, nothing, nothing)
        return lambda points: rows.gains(points, -0.5) == 0

    def _lift(self, winner: Candidate, gamma: float) -> Array:
        """Draw the part of the winner that affects no new row, and project it all."""
        xp, space = self.xp, self.space
        step = space.lift(gamma * winner.point)
        if winner.remainder > 0:
            normal = xp.astype(self.backend.normal(*step.shape), xp.float64)
            unseen = space.remove_from(normal)
            length = gamma * winner.remainder
            step = step + unseen * (length / xp.linalg.vector_norm(unseen))
        return space.subspace.remove_from(step)


def _leader(rounds: dict[float, BestDraw]) -> float:
    """Return the least of the radii that have the best score."""
    return max(sorted(rounds), key=lambda radius: rounds[radius][0])
