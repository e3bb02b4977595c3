"""The convex solver: the best perturbation in a ball, whose radius may be chosen."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from scipy.optimize import brentq

from skboost._llboost.device import Array, Backend, HostArray
from skboost._llboost.losses import Loss, weighted_gram
from skboost._llboost.problem import Problem, Solution

LossFactory: TypeAlias = Callable[..., Loss]

# With fewer distinct validation rows a standard error means nothing.
MIN_ROWS_FOR_EVIDENCE = 5


def solve_convex(
    problem: Problem,
    gamma: float | None,
    make_loss: LossFactory,
) -> Solution:
    """Minimise the loss within radius ``gamma``; None chooses it out of fold."""
    loss = _merged_loss(problem, make_loss)
    if gamma is None:
        return _choose_gamma(problem, loss)
    coordinates = _minimise_in_ball(loss, gamma)
    problem.progress(1)
    table = {"gamma": [gamma], "validation_score": [_score(problem, coordinates)]}
    return Solution(gamma, problem.space.lift(coordinates), table)


def _merged_loss(problem: Problem, make_loss: LossFactory) -> Loss:
    """Build the loss with equal rows as one, so that no fold sees a held-out row."""
    backend, features = problem.backend, problem.space.features
    outputs, targets, weights = problem.outputs, problem.targets, problem.weights
    n_rows, protected, drift = len(weights), problem.protected, None
    if protected is not None and protected.outputs is None:
        drift = weighted_gram(features[n_rows:, :], protected.weights, backend)
        features = features[:n_rows, :]
    rows = np.unique(problem.groups, return_index=True)[1]
    if len(rows) < n_rows:
        outputs, weights = outputs[:, rows], np.add.reduceat(weights, rows)
        targets = np.add.reduceat(targets * problem.weights, rows, axis=1) / weights
        rows = backend.asarray(np.r_[rows, n_rows : features.shape[0]], "int64")
        features = backend.xp.take(features, rows, axis=0)
    if protected is not None and protected.outputs is not None:
        outputs = np.hstack([outputs, protected.outputs])
        weights = np.r_[weights, protected.weights]
    return make_loss(features, outputs, targets, weights, backend, drift)


def _minimise_in_ball(loss: Loss, gamma: float) -> Array:
    """Find the penalty whose minimiser has norm ``gamma``, unless none is that long."""
    penalty = loss.curvature
    coordinates = loss.minimise(penalty)
    norm = _norm(coordinates, loss.backend)
    if norm == 0:
        return coordinates
    # Walk in steps of ten, so that each solve starts close to its answer.
    inside = norm <= gamma
    start = float(loss.row_losses(loss.outputs, loss.targets) @ loss.weights)
    negligible = 1e-10 * start / gamma / gamma
    factor = 0.1 if inside else 10.0
    while (norm <= gamma) == inside:
        # The penalised minimiser is within penalty * gamma^2 of the best in the ball.
        if inside and penalty < max(negligible, 1e-14 * loss.curvature):
            return coordinates
        penalty *= factor
        coordinates = loss.minimise(penalty)
        norm, last_norm = _norm(coordinates, loss.backend), norm
        if inside and norm <= min(gamma, (1 + 1e-10) * last_norm):
            return coordinates

    def excess(log_penalty: float) -> float:
        log_norm = known.get(log_penalty)
        if log_norm is None:
            log_norm = math.log(
                _norm(loss.minimise(math.exp(log_penalty)), loss.backend)
            )
        miss = log_norm - math.log(gamma)
        return miss if abs(miss) > loss.accuracy else 0.0

    # Solving the two ends again could move one of them across the surface.
    known = {
        math.log(penalty): math.log(norm),
        math.log(penalty / factor): math.log(last_norm),
    }
    coordinates = loss.minimise(math.exp(brentq(excess, *known, xtol=1e-8)))
    return coordinates * min(1, gamma / _norm(coordinates, loss.backend))


def _choose_gamma(problem: Problem, loss: Loss) -> Solution:
    """Take the smallest gamma whose out-of-fold loss is not clearly above the least."""
    backend, n = problem.backend, loss.n_validation
    weights, targets = backend.to_host(loss.weights[:n]), loss.targets[:, :n]
    shares, groups = weights / weights.sum(), backend.asarray(problem.groups, "int64")
    penalties, points, losses, rows = [math.inf], [], [], []

    def record(coordinates: Array, held_out_outputs: Array) -> None:
        points.append(coordinates)
        losses.append(backend.to_host(loss.row_losses(held_out_outputs, targets)))
        rows.append(
            {
                "gamma": _norm(coordinates, backend),
                "validation_score": _score(problem, coordinates),
                "out_of_fold_score": problem.score_outputs(
                    backend.xp.take(held_out_outputs, groups, axis=1)
                ),
                "out_of_fold_loss": float(losses[-1] @ shares),
            }
        )

    def best() -> HostArray:
        return min(losses, key=lambda values: values @ shares)

    def worse_than_best(index: int, standard_errors: float) -> bool:
        # Paired: what makes a row hard for every gamma cancels in the difference.
        excess = losses[index] - best()
        mean = excess @ shares
        error = np.linalg.norm(shares * (excess - mean)) * math.sqrt(n / (n - 1))
        return mean > standard_errors * error

    record(backend.zeros(targets.shape[0], problem.space.size), loss.outputs[:, :n])
    chosen = 0
    if n >= MIN_ROWS_FOR_EVIDENCE:
        for penalty, coordinates, held_out_outputs in loss.path():
            penalties.append(penalty)
            record(coordinates, held_out_outputs)
            problem.progress(1)
            if losses[-1] @ shares > loss.hopeless * (best() @ shares):
                break
        evidence = loss.caution * _standard_errors_needed(loss)
        while worse_than_best(chosen, evidence):
            chosen += 1
    perturbation = None
    if chosen:
        coordinates = loss.constrain(penalties[chosen], points[chosen])
        rows[chosen] |= {
            "gamma": _norm(coordinates, backend),
            "validation_score": _score(problem, coordinates),
        }
        perturbation = problem.space.lift(coordinates)
    table = {name: [row[name] for row in rows] for name in rows[0]}
    return Solution(table["gamma"][chosen], perturbation, table)


def _standard_errors_needed(loss: Loss) -> float:
    """Ask for more evidence where a standard error understates the risk.

    If few rows and few directions hold what the projection leaves, as with collinear
    spectra, an unseen row may lie far beyond them all, and a perturbation that looked
    safe out of fold moves it wildly. See docs/llboost-method.md.
    """
    xp, n = loss.backend.xp, loss.n_validation
    features, shares = loss.features[:n, :], loss.weights[:n] / xp.sum(loss.weights[:n])
    energies = xp.vecdot(features, features)
    moments = weighted_gram(features, loss.backend.to_host(shares), loss.backend)
    total = float(energies @ shares) or math.inf
    kurtosis = float((energies / total) ** 2 @ shares)
    concentration = _norm(moments, loss.backend) / total  # 1 / sqrt(effective rank)
    return min(4.0, 3 * kurtosis * concentration)


def _score(problem: Problem, coordinates: Array) -> float:
    if problem.metric is None:
        return problem.score_perturbation(problem.space.lift(coordinates))
    features = problem.space.features[: len(problem.groups), :]
    # Each row's outputs lie together, as an argmax over many classes wants them.
    outputs = (features @ coordinates.T).T
    return problem.score_outputs(outputs + problem.backend.asarray(problem.outputs))


def _norm(coordinates: Array, backend: Backend) -> float:
    return float(backend.xp.linalg.vector_norm(coordinates))
