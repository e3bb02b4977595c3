"""One boost of a fitted head: subspace, search, and the check of the guarantee."""

import copy
import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse
from tqdm.auto import tqdm

from skboost._llboost.convex import solve_convex
from skboost._llboost.device import HostArray, choose_device, open_backend
from skboost._llboost.features import Features
from skboost._llboost.guarantee import (
    Guarantee,
    allowed_drift,
    choose_guarantee,
    pull_back,
)
from skboost._llboost.heads import AffineHead
from skboost._llboost.judge import Judge
from skboost._llboost.probing import outputs_of, winners
from skboost._llboost.problem import Solution
from skboost._llboost.random_search import solve_random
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
    keeps_labels: bool
    device: str
    baseline_score: float
    best_score: float
    table: dict[str, HostArray]
    searched: bool
    drift: float = 0.0
    n_flips: int = 0


def boost(
    estimator: Any,
    protected: Features,
    validation: Features,
    task: Task,
    settings: Settings,
) -> Outcome:
    """Search for a better head that gives the protected rows the same outputs."""
    head = AffineHead(estimator, protected.matrix, validation.matrix)
    flops = _estimate_flops(head, protected, validation, settings)
    device = choose_device(settings.device, settings.data_gpu, flops)
    with open_backend(device, settings.seed) as backend:
        judge = Judge(head, validation, task, settings.scoring, backend)
        guarantee = choose_guarantee(
            judge, protected, settings.rank, settings.preserve, settings.solver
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
    if kept.keeps_labels:
        if (shortened := pull_back(perturbation, judge, protected)) is None:
            _warn(
                "Every step found would flip a tied protected row, so the head is kept."
            )
            return kept
        perturbation = shortened
    boosted = copy.deepcopy(head.perturbed(perturbation))
    best = judge.score(boosted, outputs_of(boosted, judge.features.sample.X))
    if not best > judge.baseline or math.isclose(best, judge.baseline, rel_tol=1e-12):
        return kept

    moved = outputs_of(boosted, protected.sample.X)
    drift = float(np.abs(moved - protected.outputs).max())
    if exact and drift > allowed_drift(judge, protected):
        _warn(
            f"Rounding would move a protected output by {drift:.3g}, so the head is "
            "kept. Standardise the features, use float64, or give a smaller gamma."
        )
        return kept
    coef, intercept = head.perturbed_weights(perturbation)
    return replace(
        kept,
        head=boosted,
        coef=coef,
        intercept=intercept,
        perturbation=perturbation,
        gamma=solution.gamma,
        best_score=best,
        drift=drift,
        n_flips=int(np.sum(winners(moved) != winners(protected.outputs))),
    )


def _starting_gamma(head: AffineHead, settings: Settings) -> float:
    if not isinstance(settings.gamma, str):
        return float(settings.gamma)
    norm = float(np.linalg.norm(head.weights))
    if settings.gamma == "auto" and norm == 0:
        norm = 1.0
    return norm / math.sqrt(head.weights.shape[1])


def _estimate_flops(
    head: AffineHead, protected: Features, validation: Features, settings: Settings
) -> float:
    """Estimate the work that a GPU would take over, which is none of the sparse."""
    if sparse.issparse(protected.matrix):
        return 0.0
    (n_outputs, width), n_rows = head.coef.shape, len(validation.outputs)
    n_protected = len(protected.outputs)
    n_products = settings.n_candidates / 10 if settings.solver == "random" else 1000
    search = n_products * n_outputs * n_rows * min(n_rows, width)
    return 2.0 * (n_protected * width * min(n_protected, width) + search)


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
