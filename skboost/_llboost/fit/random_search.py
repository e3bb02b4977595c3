"""The paper's random search, as a solver of the loop."""

import math

from tqdm.auto import tqdm

from skboost._llboost.arrays.features import Features
from skboost._llboost.data.groups import merge_copies
from skboost._llboost.fit.job import Job
from skboost._llboost.fit.problem import WeightsSolver, within
from skboost._llboost.fit.solve import Patch
from skboost._llboost.heads.linear.adapter import as_matrix
from skboost._llboost.links.base import DecisionLink
from skboost._llboost.solvers.problem import PricedRows
from skboost._llboost.solvers.random.search import solve_random
from skboost._llboost.solvers.random.setup import Search

_REFUSAL = 'The random solver does not support {}. Use solver="convex".'
_OPTIONS = "must_fix", "max_drift", "margin", "new_classes='add'", "max_change_rate"


class RandomSolver(WeightsSolver):
    """Keeps the best of many random steps. It can only reject those that flip a row."""

    is_convex = False
    ways_to_gain = ("solver='convex', which needs no lucky draw",)
    refuses = {option: _REFUSAL.format(option) for option in _OPTIONS} | {
        "stay_right": _REFUSAL.format("keeping the rows of earlier rounds right")
    }

    def __init__(self, job: Job) -> None:
        if job.head.classes is not None and job.link.scoring is None:
            raise ValueError(_REFUSAL.format("a threshold, or several labels a row"))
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
            search = Search(self.problem, space, job.judge, bar.update)
            winner = solve_random(search, start, settings.n_candidates, adapt=adapt)
        step = job.backend.fetch(winner.perturbation)
        return Patch(
            None if step is None else within(step, winner.gamma),
            gamma=winner.gamma,
            trials=list(zip(winner.gammas, winner.scores, strict=True)),
            n_iter=len(winner.gammas),
        )

    def _protected(self) -> PricedRows | None:
        job, rows = self.job, self.head.protected
        if not self.guarantee.keeps_labels:
            return None
        assert isinstance(job.link, DecisionLink)
        # The draws depend on the order of the rows, and on their copies.
        matrix, scores = as_matrix(rows.matrix, whole=True), self.head.scores(rows)
        labels, weights = job.link.decide(scores).T, rows.sample.row_weights
        order, totals, _, _ = merge_copies(matrix, labels, weights)
        features = Features(matrix[order], job.backend)
        return PricedRows(features, totals, scores[:, order])
