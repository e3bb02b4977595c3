"""The random search for accuracy, which forms very few of its candidates.

Rows that no candidate can plausibly flip are dropped. A screen then bounds each
candidate's gain from one margin per row, and only those that could beat the best so
far are scored. Candidates keep their order, so the first of the best wins, as in
the paper's loop.
"""

import math
from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from skboost._llboost.device import BLOCK_ENTRIES, Array, block_slices
from skboost._llboost.metrics import Accuracy, predicted_labels
from skboost._llboost.problem import Problem
from skboost._llboost.screen import Screen
from skboost._llboost.sphere import Candidate

# A row is dropped if a candidate moves its decisive margin past 0 less often than this.
NEGLIGIBLE_FLIP_PROBABILITY = 1e-6
CANDIDATES_PER_BLOCK = 2048
ROWS_PER_BLOCK = 512


def search_accuracy(
    problem: Problem, metric: Accuracy, gamma: float, n_candidates: int
) -> Candidate:
    """Return the first best of the candidates, or zero if none beats the head."""
    backend, xp, space = problem.backend, problem.backend.xp, problem.space
    n_outputs = problem.outputs.shape[0]
    n_dimensions = n_outputs * space.n_features
    margins, contrasts, right = _decisive_margins(problem.outputs, metric.labels)

    # A margin moves by gamma * reach * (a coordinate on the unit sphere), and that
    # coordinate has lighter tails than a Gaussian of variance 1 / n_dimensions.
    lengths = np.sqrt(backend.to_host(xp.vecdot(space.features, space.features)))
    reach = gamma * lengths * math.sqrt(min(2, n_outputs))
    limit = min(1.0, -ndtri(NEGLIGIBLE_FLIP_PROBABILITY) / math.sqrt(n_dimensions))
    live = np.flatnonzero(np.abs(margins) < limit * reach)
    # Wrong rows come first, since they bound the gain; then the most fragile ones.
    live = live[np.lexsort((np.abs(margins[live]) / reach[live], right[live]))]

    baseline, total = float(metric.credit @ right), float(metric.credit.sum())
    best = Candidate(0.0, backend.zeros(n_outputs, space.size), 0.0)
    if right[live].all():
        problem.progress(n_candidates)
        return replace(best, score=baseline / total)

    features = xp.take(space.features, backend.asarray(live, "int64"), axis=0)
    stakes = np.where(right, -metric.credit, metric.credit)[live]
    screen = Screen(
        features * backend.asarray(gamma / reach[live, None]),
        contrasts[:, live] * np.where(right[live], -1, 1),
        np.abs(margins[live]) / reach[live],
        stakes,
        n_dimensions,
        backend,
    )
    referee = _Referee(problem, gamma * features, live, metric.labels[live], stakes)
    # Sums of unequal credits round, and rounding must not break a tie.
    tie = 1e-4 * float(np.abs(stakes).mean())
    most = max(1, BLOCK_ENTRIES // (n_outputs * max(space.size, ROWS_PER_BLOCK)))
    for block in block_slices(n_candidates, BLOCK_ENTRIES // CANDIDATES_PER_BLOCK):
        hopefuls = screen.draw(block.stop - block.start, best.score + tie)
        waiting, size = np.arange(len(hopefuls.bounds)), 4
        while len(waiting):
            points, remainders = screen.complete(hopefuls, waiting[:size])
            gains = referee.gains(points, best.score + tie)
            top = int(np.argmax(gains >= gains.max() - tie))
            if gains[top] > best.score + tie:
                coordinates = gamma * xp.astype(points[top, ...], xp.float64)
                best = Candidate(
                    gains[top], coordinates, gamma * float(remainders[top])
                )
            waiting, size = waiting[size:], min(2 * size, most)
            waiting = waiting[hopefuls.bounds[waiting] > best.score + tie]
        problem.progress(block.stop - block.start)
    return replace(best, score=(baseline + float(best.score)) / total)


def _decisive_margins(outputs: Array, labels: Array) -> tuple[Array, Array, Array]:
    """Return each row's margin over its strongest rival, its contrast, and if it wins.

    The contrast maps a change of the row's outputs to the change of that margin.
    """
    rows, single = np.arange(len(labels)), len(outputs) == 1
    logits = np.vstack([np.zeros_like(outputs), outputs]) if single else outputs.copy()
    right, own = logits.argmax(axis=0) == labels, logits[labels, rows]
    logits[labels, rows] = -np.inf
    rivals = logits.argmax(axis=0)
    contrasts = np.zeros(logits.shape, dtype=np.int8)
    contrasts[labels, rows], contrasts[rivals, rows] = 1, -1
    return own - logits[rivals, rows], contrasts[int(single) :], right


class _Referee:
    """Scores candidates on the live rows, and abandons those that cannot win."""

    def __init__(
        self,
        problem: Problem,
        features: Array,
        live: Array,
        labels: Array,
        stakes: Array,
    ) -> None:
        self.backend = backend = problem.backend
        self.features = backend.xp.astype(features, backend.xp.float32)
        outputs = problem.outputs[:, live]
        if len(outputs) > 1:
            outputs = outputs - outputs.max(axis=0)  # keeps margins exact in float32
        self.outputs = backend.asarray(outputs, "float32")
        self.labels = backend.asarray(labels, "int64")
        self.credit = backend.asarray(np.abs(stakes))
        self.most = float(stakes[stakes > 0].sum())

    def gains(self, points: Array, floor: float) -> Array:
        """Return each candidate's gain, or -inf once it cannot pass ``floor``."""
        backend, xp = self.backend, self.backend.xp
        size, n_outputs, n_directions = points.shape
        # Start from every live row being right, and pay for each one that is not.
        bounds, alive = np.full(size, self.most), np.arange(size)
        for rows in block_slices(self.labels.shape[0], BLOCK_ENTRIES // ROWS_PER_BLOCK):
            changes = xp.reshape(points, (-1, n_directions)) @ self.features[rows, :].T
            outputs = xp.reshape(changes, (len(alive), n_outputs, -1))
            outputs += self.outputs[:, rows]
            wrong = predicted_labels(outputs, backend) != self.labels[rows]
            bounds[alive] -= backend.to_host(
                xp.astype(wrong, xp.float64) @ self.credit[rows]
            )
            keep = np.flatnonzero(bounds[alive] > floor)
            alive = alive[keep]
            if not len(alive):
                break
            points = xp.take(points, backend.asarray(keep, "int64"), axis=0)
        return np.where(bounds > floor, bounds, -np.inf)
