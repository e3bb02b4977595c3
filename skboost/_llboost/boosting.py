"""One boost of a fitted head: subspace, search, and the check of the guarantee."""

import copy
import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse
from tqdm.auto import tqdm

from skboost._llboost.budget import Job, check_job_fits
from skboost._llboost.convex import solve_convex
from skboost._llboost.device import HostArray, choose_device, open_backend
from skboost._llboost.drift import allowed_drift, bound_drift, measure, pull_back
from skboost._llboost.features import Features
from skboost._llboost.guarantee import Guarantee, choose_guarantee
from skboost._llboost.heads import AffineHead
from skboost._llboost.judge import Judge
from skboost._llboost.problem import Solution
from skboost._llboost.random_search import solve_random
from skboost._llboost.rows import count_entries
from skboost._llboost.subspace import Subspace, count_directions
from skboost._llboost.tasks import Task

TABLE_COLUMNS = ("gamma", "validation_score", "out_of_fold_score", "out_of_fold_loss")


@dataclass(frozen=True)
class Settings:
    """The estimator's parameters that steer a boost."""

    solver: str
    gamma: float | str
    rank: float | None
    preserve: str
    n_candidates: int
    scoring: Any
    device: str
    data_gpu: int | None
    verbose: int
    seed: int


@dataclass(frozen=True)
class Outcome:
    """What a boost did. ``searched`` is False if no direction was left."""

    head: Any
    coef: HostArray
    intercept: Any
    perturbation: HostArray
    gamma: float
    rank: int
    spectrum: HostArray | None
    keeps_labels: bool
    device: str
    baseline_score: float
    best_score: float
    table: dict[str, HostArray]
    searched: bool
    drift: float = 0.0
    n_flips: int | None = 0


def boost(
    estimator: Any,
    protected: Features,
    validation: Features,
    task: Task,
    settings: Settings,
) -> Outcome:
    """Search for a better head that gives the protected rows the same outputs."""
    validation = validation.whole()
    head = AffineHead(estimator, protected.matrix, validation.matrix)
    row_by_row = task.needs_rows and protected.subspace is None
    job = _size_up(head, protected, validation, settings, task, row_by_row)
    device = choose_device(settings.device, settings.data_gpu, job.flops)
    with open_backend(device, settings.seed) as backend:
        check_job_fits(job, backend)
        judge = Judge(head, validation, task, settings.scoring, backend)
        guarantee = choose_guarantee(
            judge,
            protected,
            settings.rank,
            settings.preserve,
            settings.solver,
            row_by_row=row_by_row,
        )
        found = _search(judge, guarantee, task, settings)
        solution = found or judge.no_solution()
        zero = np.zeros_like(head.weights)
        kept = Outcome(
            copy.deepcopy(estimator),
            *head.perturbed_weights(zero),
            perturbation=zero,
            gamma=0.0 if settings.gamma == "auto" else solution.gamma,
            rank=guarantee.space.subspace.basis.size,
            spectrum=guarantee.spectrum,
            keeps_labels=guarantee.keeps_labels,
            device=backend.name,
            baseline_score=judge.baseline,
            best_score=judge.baseline,
            table=_as_columns(solution.table),
            searched=found is not None,
        )
        return _accept(solution, kept, judge, protected, guarantee.space.subspace.exact)


def _search(
    judge: Judge, guarantee: Guarantee, task: Task, settings: Settings
) -> Solution | None:
    """Run the solver; None means that no direction is left for it."""
    head, space, watched = judge.head, guarantee.space, guarantee.watched
    if space.size == 0:
        _warn_nothing_left(space.subspace, space.n_features)
        return None
    if math.isnan(judge.baseline):
        _warn("The scorer gives NaN on the validation rows, so the head is kept.")
        return judge.no_solution()
    gamma, adapt = _starting_gamma(head, settings), settings.gamma == "auto"
    if gamma == 0:
        return judge.no_solution()
    with _progress_bar(settings) as bar:
        problem = judge.problem(space, watched, bar.update)
        if settings.solver == "random":
            return solve_random(problem, gamma, settings.n_candidates, adapt=adapt)
        loss = task.loss(head, watched is not None and guarantee.keeps_labels)
        return solve_convex(problem, None if adapt else gamma, loss)


def _accept(
    solution: Solution, kept: Outcome, judge: Judge, protected: Features, exact: bool
) -> Outcome:
    """Take the solution if the real model, in its own precision, bears it out."""
    if solution.perturbation is None:
        return kept
    head, perturbation = judge.head, judge.backend.to_host(solution.perturbation)
    if (norm := np.linalg.norm(perturbation)) > solution.gamma:  # by rounding
        perturbation = perturbation * (solution.gamma / norm)
    rows = protected.matrix
    if kept.keeps_labels:
        perturbation, movement = pull_back(head, perturbation, rows)
        if movement.n_flips:
            _warn(
                "Every step found would flip a tied protected row, so the head is kept."
            )
            return kept
    boosted = copy.deepcopy(head.perturbed(perturbation))
    best = judge.score(boosted)
    if not best > judge.baseline or math.isclose(best, judge.baseline, rel_tol=1e-12):
        return kept

    if not kept.keeps_labels:
        movement = measure(head, perturbation, rows)
    drift, n_flips = movement.drift, movement.n_flips
    largest = movement.largest, float(np.abs(judge.targets).max())
    if exact and drift > allowed_drift(head, rows, *largest):
        _warn(
            f"Rounding would move a protected output by {drift:.3g}, so the head is "
            "kept. Standardise the features, use float64, or give a smaller gamma."
        )
        return kept
    coef, intercept = head.perturbed_weights(perturbation)
    accepted = replace(
        kept,
        head=boosted,
        coef=coef,
        intercept=intercept,
        perturbation=perturbation,
        gamma=solution.gamma,
        best_score=best,
    )
    if protected.subspace is None:
        return replace(accepted, drift=drift, n_flips=n_flips)
    drift = bound_drift(head, perturbation, protected.subspace)
    return replace(accepted, drift=drift, n_flips=0 if exact else None)


def _starting_gamma(head: AffineHead, settings: Settings) -> float:
    if not isinstance(settings.gamma, str):
        return float(settings.gamma)
    norm = float(np.linalg.norm(head.weights))
    if settings.gamma == "auto" and norm == 0:
        norm = 1.0
    return norm / math.sqrt(head.weights.shape[1])


def _size_up(
    head: AffineHead,
    protected: Features,
    validation: Features,
    settings: Settings,
    task: Task,
    row_by_row: bool,
) -> Job:
    """Foresee the job from shapes alone, taking the rows to be of full rank."""
    (n_protected, width), rank = protected.matrix.shape, settings.rank
    convex = settings.solver == "convex"
    keeps_labels = settings.preserve == "labels" or (
        settings.preserve == "auto" and (rank is not None or n_protected > width)
    )
    watched = row_by_row and (keeps_labels or (convex and rank is not None))
    if rank is None:
        n_held = 0 if keeps_labels else n_protected
    else:
        n_held = min(int(rank), n_protected)
    return Job(
        n_protected=n_protected,
        n_entries=count_entries(protected.matrix),
        n_watched=n_protected if watched else 0,
        n_validation=validation.matrix.shape[0],
        n_features=width,
        n_held=n_held,
        n_outputs=len(head.coef),
        is_sparse=sparse.issparse(protected.matrix),
        solver=settings.solver,
        in_folds=convex and settings.gamma == "auto" and task.needs_rows,
        keeps_labels=keeps_labels,
        n_candidates=settings.n_candidates,
    )


def _progress_bar(settings: Settings) -> Any:
    random = settings.solver == "random"
    return tqdm(
        desc="LLBoost",
        total=settings.n_candidates if random and settings.gamma != "auto" else None,
        unit=" candidates" if random else " gammas",
        disable=not settings.verbose,
    )


def _as_columns(table: dict[str, list[float]]) -> dict[str, HostArray]:
    missing = [math.nan] * len(table["gamma"])
    return {name: np.array(table.get(name, missing)) for name in TABLE_COLUMNS}


def _warn_nothing_left(subspace: Subspace, n_features: int) -> None:
    held = subspace.basis.size
    advice = "Give rows that are not all zero."
    if held:
        rank = min(count_directions(subspace.spectrum, 0.99), held - 1)
        advice = f"Try rank={rank}, which lets the protected outputs move."
    _warn(
        f"Nothing is left to search, so the head is kept: the {held} protected "
        f"directions (of {n_features}) span the validation rows. {advice}"
    )


def _warn(message: str) -> None:
    warnings.warn(message, UserWarning, stacklevel=2)
