"""The random search for accuracy, which forms very few of its candidates.

Rows that no candidate can plausibly flip are dropped. A screen then bounds each
candidate's gain from one margin per row, and only those that could beat the best so
far are scored. Candidates keep their order, so the first of the best wins, as in
the paper's loop.
"""

from dataclasses import replace

import numpy as np

from skboost._llboost.device import BLOCK_ENTRIES
from skboost._llboost.flips import ROWS_PER_BLOCK, LiveRows
from skboost._llboost.metrics import Accuracy
from skboost._llboost.problem import Problem
from skboost._llboost.sphere import Candidate


def search_accuracy(
    problem: Problem, metric: Accuracy, gamma: float, n_candidates: int
) -> Candidate:
    """Return the first best of the candidates, or zero if none beats the head."""
    backend, xp, space = problem.backend, problem.backend.xp, problem.space
    n_outputs = problem.outputs.shape[0]
    rows = LiveRows(problem, gamma, metric.labels, metric.credit)
    baseline, total = rows.baseline, float(metric.credit.sum())
    best = Candidate(0.0, backend.zeros(n_outputs, space.size), 0.0)
    if rows.on_offer == 0:
        problem.progress(n_candidates)
        return replace(best, score=baseline / total)

    screen = rows.screen()
    # Sums of unequal credits round, and rounding must not break a tie.
    tie = 1e-4 * float(metric.credit.mean())
    most = max(1, BLOCK_ENTRIES // (n_outputs * max(space.size, ROWS_PER_BLOCK)))
    for start in range(0, n_candidates, screen.block_size):
        n_drawn = min(screen.block_size, n_candidates - start)
        hopefuls = screen.draw(n_drawn, best.score + tie)
        waiting, size = np.arange(len(hopefuls.bounds)), 4
        while len(waiting):
            points, remainders = screen.complete(hopefuls, waiting[:size])
            gains = rows.gains(points, best.score + tie)
            top = int(np.argmax(gains >= gains.max() - tie))
            if gains[top] > best.score + tie:
                coordinates = gamma * xp.astype(points[top, ...], xp.float64)
                best = Candidate(
                    gains[top], coordinates, gamma * float(remainders[top])
                )
            waiting, size = waiting[size:], min(2 * size, most)
            waiting = waiting[hopefuls.bounds[waiting] > best.score + tie]
        problem.progress(n_drawn)
    return replace(best, score=(baseline + float(best.score)) / total)
