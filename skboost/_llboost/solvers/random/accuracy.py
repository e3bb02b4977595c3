"""The random search for accuracy, which forms very few of its candidates.

Rows that no candidate can plausibly flip are dropped. A screen then bounds each
candidate's gain from one margin per row, and only those that could beat the best so
far are scored. Candidates keep their order, so the first of the best wins, as in
the paper's loop.
"""

from dataclasses import replace

import numpy as np

from skboost._llboost.arrays.backend import BLOCK_ENTRIES
from skboost._llboost.solvers.metrics import Accuracy
from skboost._llboost.solvers.random.flips import ROWS_PER_BLOCK, FlippableRows
from skboost._llboost.solvers.random.setup import Search
from skboost._llboost.solvers.random.sphere import Candidate


def search_accuracy(
    search: Search, metric: Accuracy, gamma: float, n_candidates: int
) -> Candidate:
    """Return the first best of the candidates, or zero if none beats the head."""
    backend, xp, space = search.backend, search.backend.xp, search.space
    n_outputs = search.new.scores.shape[0]
    rows = FlippableRows(search, gamma, metric.labels, metric.credit)
    baseline, total = rows.baseline, float(metric.credit.sum())
    best = Candidate(0.0, backend.zeros(n_outputs, space.size), 0.0)
    if rows.on_offer == 0:
        search.progress(n_candidates)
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
        search.progress(n_drawn)
    return replace(best, score=(baseline + float(best.score)) / total)
