"""What the protected rows are promised, and what that leaves a solver to search."""

from dataclasses import dataclass

import numpy as np

from skboost._llboost.device import HostArray
from skboost._llboost.features import Features
from skboost._llboost.grouping import merge_copies
from skboost._llboost.judge import Judge
from skboost._llboost.probing import outputs_of, spread_rows, winners
from skboost._llboost.problem import Protected
from skboost._llboost.rows import Rows, stack_rows
from skboost._llboost.search_space import SearchSpace, find_search_space
from skboost._llboost.subspace import empty_subspace, find_subspace

# In an exact null space, the most that an output may move, relative to the largest.
DRIFT_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Guarantee:
    """A search space, and the protected rows if the solver has to watch them."""

    space: SearchSpace
    watched: Protected | None
    keeps_labels: bool


def choose_guarantee(
    judge: Judge, protected: Features, rank: float | None, preserve: str, solver: str
) -> Guarantee:
    """Resolve ``rank`` and ``preserve`` on the given rows."""
    backend, intercept = judge.backend, judge.head.has_intercept
    # Weights decide which directions lead, but not what all of them span.
    weights = None if rank is None else protected.sample.weights
    scale = None if weights is None else np.sqrt(weights)
    rows = Rows(protected.matrix, backend, intercept, scale)
    validation = judge.features.matrix[judge.rows]

    if preserve == "labels" and rank is None:
        subspace = empty_subspace(rows)
    else:
        subspace = find_subspace(rows, rank)
    if subspace.exact or (preserve, solver) == ("outputs", "random"):
        space = find_search_space(Rows(validation, backend, intercept), subspace)
        if preserve != "auto" or space.size or rank is not None:
            return Guarantee(space, None, preserve == "labels")
        subspace = empty_subspace(rows)
    # Outside an exact null space the convex solver pays for the protected rows' drift,
    # and either solver may have to keep their labels.
    order, totals, _, _ = merge_copies(
        protected.matrix, winners(protected.outputs), protected.weights
    )
    both = Rows(stack_rows(validation, protected.matrix[order]), backend, intercept)
    watched, labels = (
        Protected(protected.outputs[order].T, totals),
        preserve != "outputs",
    )
    return Guarantee(find_search_space(both, subspace), watched, labels)


def pull_back(
    perturbation: HostArray, judge: Judge, protected: Features
) -> HostArray | None:
    """Return the perturbation, shortened until the real model flips no protected row.

    Solvers keep the labels themselves. This is for ties, and for rounding in the
    model's own precision.
    """
    labels = winners(protected.outputs)
    for length in (1, 0.999, 0.99, 0.9, 0.7, 0.5, 0.25, 0.1, 0.01):
        model = judge.head.perturbed(length * perturbation)
        if np.array_equal(winners(outputs_of(model, protected.sample.X)), labels):
            return length * perturbation
    return None


def allowed_drift(judge: Judge, protected: Features) -> float:
    """Return the tolerance, or the rounding of the head's own sums if that is more."""
    head, rows = judge.head, spread_rows(protected.matrix)
    terms = np.max(abs(rows) @ np.abs(head.coef.T) + np.abs(head.intercept))
    eps = max(np.finfo(array.dtype).eps for array in (head.coef, protected.matrix))
    # A head of zeros has no scale of its own, but its targets do.
    rounding = 64 * eps * max(terms, 16 * np.abs(judge.targets).max())
    return max(DRIFT_TOLERANCE * np.abs(protected.outputs).max(), rounding)
