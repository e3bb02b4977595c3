"""One boost of a fitted head: subspace, search, and the check of the guarantee."""

import copy
import math
import warnings
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.metrics import get_scorer
from sklearn.utils import check_array
from tqdm.auto import tqdm

from skboost._llboost.convex import solve_convex
from skboost._llboost.device import Backend, HostArray, choose_device, open_backend
from skboost._llboost.grouping import merge_copies
from skboost._llboost.heads import AffineHead
from skboost._llboost.inputs import FEATURE_FORMAT, Sample
from skboost._llboost.probing import outputs_of, spread_rows, winners
from skboost._llboost.problem import Problem, Solution
from skboost._llboost.random_search import solve_random
from skboost._llboost.rows import Rows, stack_rows
from skboost._llboost.scoring import Scoring
from skboost._llboost.search_space import find_search_space
from skboost._llboost.subspace import Subspace, count_directions, find_subspace
from skboost._llboost.tasks import Task
from skboost._llboost.wrappers import layers, transformers

# In an exact null space, the most that an output may move, relative to the largest.
DRIFT_TOLERANCE = 1e-9
TABLE_COLUMNS = ("gamma", "validation_score", "out_of_fold_score", "out_of_fold_loss")


@dataclass(frozen=True)
class Settings:
    """The estimator's parameters that steer a boost."""

    solver: str
    gamma: float | str
    rank: float | None
    n_candidates: int
    scoring: Any
    device: str
    data_gpu: int | None
    verbose: int
    seed: int


@dataclass(frozen=True)
class Features:
    """A sample at the head's door: as the head takes it, as a matrix, and its outputs."""

    sample: Sample
    matrix: Any
    outputs: HostArray

    @property
    def weights(self) -> HostArray:
        """The sample's weights, or ones."""
        given = self.sample.weights
        return np.ones(len(self.outputs)) if given is None else given


@dataclass(frozen=True)
class Outcome:
    """What a boost did. ``searched`` is False if no direction was left."""

    head: Any
    coef: HostArray
    intercept: Any
    perturbation: HostArray
    gamma: float
    rank: int
    device: str
    baseline_score: float
    best_score: float
    table: dict[str, HostArray]
    searched: bool
    drift: float = 0.0
    n_flips: int = 0


def features_of(model: Any, sample: Sample) -> Features:
    """Pass a sample through the model's transformers, and then through its head."""
    X = sample.X
    for transformer in transformers(model):
        X = transformer.transform(X)
    # Rows that went through no transformer have been checked already.
    finite = bool(transformers(model))
    matrix = check_array(X, ensure_all_finite=finite, input_name="X", **FEATURE_FORMAT)
    outputs = outputs_of(layers(model)[-1], X)
    return Features(replace(sample, X=X), matrix, outputs)


def boost(
    estimator: Any,
    protected: Features,
    validation: Features,
    task: Task,
    settings: Settings,
) -> Outcome:
    """Search for a better head that gives the protected rows the same outputs."""
    head = AffineHead(estimator, protected.matrix, validation.matrix)
    labels = task.encode(validation.sample.y, head)
    rows, weights, groups, restore = merge_copies(
        validation.matrix, labels, validation.weights
    )
    flops = _estimate_flops(head, protected, validation, settings)
    device = choose_device(settings.device, settings.data_gpu, flops)
    with open_backend(device, settings.seed) as backend:
        name = task.default_scoring if settings.scoring is None else settings.scoring
        metric = task.metric(name, labels[rows], weights, head, backend)
        scoring = Scoring(get_scorer(name), metric, head, validation.sample, backend)
        score_outputs = partial(scoring.of_outputs, restore=restore)

        def score(model: Any, outputs: HostArray) -> float:
            if metric is None:
                return scoring.of_model(model)
            return score_outputs(backend.asarray(outputs[rows].T))

        baseline = score(estimator, validation.outputs)
        subspace = find_subspace(
            _protected_rows(protected, head, settings, backend), settings.rank
        )
        # Outside an exact null space the convex solver pays for the protected rows' drift.
        charged = settings.solver == "convex" and not subspace.exact
        felt = validation.matrix[rows]
        felt = stack_rows(felt, protected.matrix) if charged else felt
        space = find_search_space(Rows(felt, backend, head.has_intercept), subspace)

        solution = Solution(0.0, None, {"gamma": [0.0], "validation_score": [baseline]})
        if space.size == 0:
            _warn_nothing_left(subspace, space.n_features)
        elif math.isnan(baseline):
            _warn("The scorer gives NaN on the validation rows, so the head is kept.")
        elif (gamma := _starting_gamma(head, settings)) > 0:
            with _progress_bar(settings) as bar:
                problem = Problem(
                    space,
                    validation.outputs[rows].T,
                    task.targets(labels[rows], head),
                    weights,
                    groups,
                    metric,
                    score_outputs,
                    scoring.of_perturbation,
                    bar.update,
                    backend,
                )
                adapt = settings.gamma == "auto"
                if settings.solver == "random":
                    solution = solve_random(
                        problem, gamma, settings.n_candidates, adapt=adapt
                    )
                else:
                    drifting = (
                        (protected.outputs.T, protected.weights) if charged else None
                    )
                    solution = solve_convex(
                        problem, None if adapt else gamma, task.loss(head), drifting
                    )

        zero = np.zeros_like(head.weights)
        kept = Outcome(
            copy.deepcopy(estimator),
            *head.perturbed_weights(zero),
            perturbation=zero,
            gamma=0.0 if settings.gamma == "auto" else solution.gamma,
            rank=subspace.basis.size,
            device=backend.name,
            baseline_score=baseline,
            best_score=baseline,
            table=_as_columns(solution.table),
            searched=space.size > 0,
        )
        if solution.perturbation is None:
            return kept
        perturbation = backend.to_host(solution.perturbation)
        if (norm := np.linalg.norm(perturbation)) > solution.gamma:  # by rounding
            perturbation = perturbation * (solution.gamma / norm)
        # The verdict is on the real model, in its own precision.
        boosted = copy.deepcopy(head.perturbed(perturbation))
        new_outputs = outputs_of(boosted, validation.sample.X)
        best = score(boosted, new_outputs)
    if not best > baseline or math.isclose(best, baseline, rel_tol=1e-12):
        return kept

    moved = outputs_of(boosted, protected.sample.X)
    drift = float(np.abs(moved - protected.outputs).max())
    if subspace.exact and drift > _allowed_drift(head, protected, new_outputs):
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


def _protected_rows(
    protected: Features, head: AffineHead, settings: Settings, backend: Backend
) -> Rows:
    # Weights decide which directions lead, but not what all of them span.
    weights = None if settings.rank is None else protected.sample.weights
    scale = None if weights is None else np.sqrt(weights)
    return Rows(protected.matrix, backend, head.has_intercept, scale)


def _starting_gamma(head: AffineHead, settings: Settings) -> float:
    if not isinstance(settings.gamma, str):
        return float(settings.gamma)
    norm = float(np.linalg.norm(head.weights))
    if settings.gamma == "auto" and norm == 0:
        norm = 1.0
    return norm / math.sqrt(head.weights.shape[1])


def _allowed_drift(
    head: AffineHead, protected: Features, new_outputs: HostArray
) -> float:
    """Return the tolerance, or the head's own rounding error if that is larger."""
    largest = max(np.abs(protected.outputs).max(), np.abs(new_outputs).max())
    terms = abs(spread_rows(protected.matrix)) @ np.abs(head.coef.T) + np.abs(
        head.intercept
    )
    eps = max(np.finfo(array.dtype).eps for array in (head.coef, protected.matrix))
    return max(
        DRIFT_TOLERANCE * np.abs(protected.outputs).max(),
        64 * eps * max(terms.max(), 4 * largest),
    )


def _estimate_flops(
    head: AffineHead, protected: Features, validation: Features, settings: Settings
) -> float:
    """Estimate the work that a GPU would take over; sparse products stay on the host."""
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
