"""Running a solver on a posed problem, and keeping the table of what it tried."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from tqdm.auto import tqdm

from skboost._llboost.arrays.backend import Array, HostArray
from skboost._llboost.data.settings import Settings
from skboost._llboost.fit.problem import Posed
from skboost._llboost.fit.scoring import Scorer
from skboost._llboost.heads.base import Head
from skboost._llboost.solvers.convex.minimiser import Step
from skboost._llboost.solvers.convex.selection import Evidence
from skboost._llboost.solvers.convex.solver import solve_convex
from skboost._llboost.solvers.problem import FixedRows
from skboost._llboost.solvers.random.search import solve_random
from skboost._llboost.solvers.random.setup import Search
from skboost._warnings import warn

TABLE_COLUMNS = ("gamma", "validation_score", "out_of_fold_score", "out_of_fold_loss")
# With more, scoring every step for the table would take a quarter of the search.
MAX_SCORES = 2**24


@dataclass(frozen=True)
class Found:
    """A solver's perturbation, if it has one, and a row for each gamma that it tried.

    ``point`` is the same in the convex solver's coordinates, and ``constrain`` moves it
    to keep the constraints of more rows.
    """

    gamma: float
    rows: list[tuple[float, ...]]
    perturbation: HostArray | None = None
    point: Array | None = None
    n_iter: int = 0
    evidence: Evidence | None = None
    constrain: Callable[[FixedRows], Array] | None = None

    @property
    def table(self) -> dict[str, HostArray]:
        """The rows as columns; what a solver does not measure is NaN."""
        padded = [
            row + (math.nan,) * (len(TABLE_COLUMNS) - len(row)) for row in self.rows
        ]
        return dict(zip(TABLE_COLUMNS, np.array(padded).T.copy(), strict=True))


def starting_gamma(head: Head, gamma: float | str) -> float:
    """Return the radius that ``gamma`` stands for, or that "auto" starts from."""
    if not isinstance(gamma, str):
        return float(gamma)
    if gamma == "auto" and head.scale == 0:
        return 1 / math.sqrt(head.weights.shape[1])
    return head.scale


def search(posed: Posed, scorer: Scorer, gamma: float, settings: Settings) -> Found:
    """Run the solver within ``gamma``, or from there if it is to be chosen."""
    random = settings.solver == "random"
    with tqdm(
        desc="LLBoost",
        total=settings.n_candidates if random and settings.gamma != "auto" else None,
        unit=" candidates" if random else " gammas",
        disable=not settings.verbose,
    ) as bar:
        if random:
            return _search_at_random(posed, scorer, gamma, settings, bar.update)
        radius = None if settings.chooses_gamma else gamma
        return _search_convex(posed, scorer, radius, bar.update)


def _search_at_random(
    posed: Posed,
    scorer: Scorer,
    gamma: float,
    settings: Settings,
    progress: Callable[[int], object],
) -> Found:
    assert posed.coordinates.space is not None
    setup = Search(posed.problem, posed.coordinates.space, scorer, progress)
    adapt = settings.gamma == "auto"
    winner = solve_random(setup, gamma, settings.n_candidates, adapt=adapt)
    rows: list[tuple[float, ...]] = list(zip(winner.gammas, winner.scores, strict=True))
    perturbation = setup.backend.fetch(winner.perturbation)
    return Found(winner.gamma, rows, perturbation, n_iter=len(rows))


def _search_convex(
    posed: Posed, scorer: Scorer, gamma: float | None, progress: Callable[[int], object]
) -> Found:
    new, backend, lift = (
        posed.problem.new,
        posed.problem.backend,
        posed.coordinates.lift,
    )
    rows: list[tuple[float, ...]] = []

    def score_of(point: Array) -> float:
        if scorer.metric is None:
            return scorer.of_perturbation(lift(point))
        return scorer.of_scores(new.features.times(point) + backend.asarray(new.scores))

    def record(step: Step, loss: float) -> None:
        progress(1)
        point = step.coordinates
        same = backend.to_host(point) if posed.coordinates.keeps_norm else lift(point)
        norm = float(np.linalg.norm(same))
        skip = norm > 0 and new.scores.size > MAX_SCORES
        described = norm, math.nan if skip else score_of(point)
        whole = step.held_out.shape == new.scores.shape
        rows.append(
            (*described, scorer.of_scores(step.held_out) if whole else math.nan, loss)
        )

    solution = solve_convex(posed.problem, gamma, record)
    if not solution.converged:
        warn(
            f"The convex solver stopped after {solution.n_steps} steps, short of the "
            "optimum. The guarantee holds, but the gain may be less than it could be. "
            "Give a smaller gamma, or put the features on equal scales.",
            ConvergenceWarning,
        )
    point, choice = solution.coordinates, solution.choice
    evidence = None if choice is None else choice.evidence
    if point is None:
        return Found(0.0, rows, n_iter=solution.n_steps, evidence=evidence)
    perturbation = lift(point)
    norm, score = float(np.linalg.norm(perturbation)), score_of(point)
    progress(1)
    if choice is None:
        rows.append((gamma or 0.0, score))
    else:
        rows[choice.index] = (norm, score, *rows[choice.index][2:])
    return Found(
        gamma or norm,
        rows,
        perturbation,
        point,
        solution.n_steps,
        evidence,
        solution.constrain,
    )
